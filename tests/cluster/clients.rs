//! The checks of `groups.rs` with other languages' clients. `tests/clients/run` builds their programs and runs these.
//!
//! `PROGRAM write BOOTSTRAP TOPIC CODEC` writes the `KEY VALUE` lines of its input.
//! `PROGRAM read BOOTSTRAP TOPIC GROUP` prints such lines until SIGTERM, and then leaves the group.

use std::process::Command;

use rustix::process::Signal;

use crate::groups::{Client, Member, check_client};
use crate::harness::librdkafka::TOPIC;
use crate::harness::{Process, Record};

/// The start of a command line.
struct Program(Vec<String>);

impl Program {
    fn spawn(&self, arguments: [&str; 4]) -> Process {
        Process::spawn(Command::new(&self.0[0]).args(&self.0[1..]).args(arguments))
    }
}

impl Client for Program {
    fn write(&self, bootstrap: &str, codec: &str, records: &[Record]) {
        let mut writer = self.spawn(["write", bootstrap, TOPIC, codec]);
        writer.feed(&String::from_iter(records.iter().map(|(key, value)| format!("{key} {value}\n"))));
        assert!(writer.wait().success());
    }

    fn join(&self, bootstrap: &str, group: &str) -> Box<dyn Member> {
        Box::new(self.spawn(["read", bootstrap, TOPIC, group]))
    }
}

impl Member for Process {
    fn read(&mut self) -> Vec<Record> {
        assert!(self.is_running(), "a member has ended by itself");
        let record = |line: &str| line.split_once(' ').map(|(key, value)| (key.into(), value.into())).unwrap();
        self.stdout().lines().map(record).collect()
    }

    fn leave(mut self: Box<Self>) {
        self.stop(Signal::TERM);
    }
}

fn built(path: &str) -> String {
    format!("{}/{path}", std::env::var("CLIENT_PROGRAMS").expect("tests/clients/run sets CLIENT_PROGRAMS"))
}

/// The command that runs a class of `tests/clients/java`.
pub fn java_class(name: &str) -> Vec<String> {
    let classes = format!("{}:{}", built("java"), built("java/*"));
    ["java", "-XX:TieredStopAtLevel=1", "-cp", &classes, name].map(String::from).into()
}

#[test]
#[ignore = "needs kcat; run tests/clients/run"]
fn kcat() {
    check_client(&Program(vec![concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kcat").into()]));
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn java() {
    check_client(&Program(java_class("Client")));
}

#[test]
#[ignore = "needs Go; run tests/clients/run"]
fn franz_go() {
    check_client(&Program(vec![built("franz-go")]));
}
