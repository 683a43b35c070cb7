//! The checks of `groups.rs`, `consumer_protocol.rs` and `transactions.rs` with other languages' clients.
//! `tests/clients/run` builds their programs and runs these.
//!
//! - `PROGRAM write BOOTSTRAP TOPIC CODEC` writes the `KEY VALUE` lines of its input.
//! - `PROGRAM read BOOTSTRAP TOPIC GROUP [SETTING=VALUE]...` prints such lines until SIGTERM, and then leaves the group.
//! - `PROGRAM copy BOOTSTRAP TOPIC GROUP [SETTING=VALUE]...` is a [`Copier`]. Each line of its input is a count of
//!   records, `commit` or `abort`, and it answers with `ok` or `fenced`.

use std::process::Command;
use std::time::{Duration, Instant};

use rustix::process::Signal;

use crate::consumer_protocol::{check_consumer_protocol, check_migration};
use crate::groups::{Client, Member, check_client};
use crate::harness::librdkafka::{Settings, TOPIC};
use crate::harness::{Process, Record};
use crate::transactions::{Copier, Fenced, Protocol, check_transactions};

/// Gives the start of a command line.
struct Program(fn() -> Command);

const KCAT: Program = Program(|| Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients/kcat")));
const JAVA: Program = Program(|| java_class(&[], "Client"));
const FRANZ_GO: Program = Program(|| Command::new(built("franz-go")));

impl Program {
    fn spawn(&self, arguments: [&str; 4], settings: Settings) -> Process {
        Process::spawn(self.0().args(arguments).args(settings.iter().map(|(name, value)| format!("{name}={value}"))))
    }

    fn check_transactions(&self) {
        check_transactions(Protocol::Version2, |bootstrap, group, settings| {
            self.spawn(["copy", bootstrap, TOPIC, group], settings)
        });
    }
}

impl Client for Program {
    fn write(&self, bootstrap: &str, codec: &str, records: &[Record]) {
        let mut writer = self.spawn(["write", bootstrap, TOPIC, codec], &[]);
        writer.feed(&String::from_iter(records.iter().map(|(key, value)| format!("{key} {value}\n"))));
        assert!(writer.wait().success());
    }

    fn subscribe(&self, bootstrap: &str, topic: &str, group: &str, settings: Settings) -> Box<dyn Member> {
        Box::new(self.spawn(["read", bootstrap, topic, group], settings))
    }
}

impl Member for Process {
    fn read(&mut self) -> Vec<Record> {
        assert!(self.is_running(), "a member has ended by itself");
        parse_records(&self.stdout())
    }

    fn leave(mut self: Box<Self>) -> Vec<Record> {
        self.stop(Signal::TERM);
        parse_records(&self.stdout())
    }
}

impl Copier for Process {
    fn copy(&mut self, count: usize) {
        assert_eq!(self.ask(&count.to_string()), "ok");
    }

    fn commit(&mut self) -> Result<(), Fenced> {
        if self.ask("commit") == "ok" { Ok(()) } else { Err(Fenced) }
    }

    fn abort(&mut self) {
        assert_eq!(self.ask("abort"), "ok");
    }
}

pub fn parse_records(lines: &str) -> Vec<Record> {
    let record = |line: &str| line.split_once(' ').map(|(key, value)| (key.into(), value.trim_end().into())).unwrap();
    lines.lines().map(record).collect()
}

fn built(path: &str) -> String {
    format!("{}/{path}", std::env::var("CLIENT_PROGRAMS").expect("tests/clients/run sets CLIENT_PROGRAMS"))
}

/// The command that runs a class of `tests/clients/java`, or of its jars, in a small JVM that starts quickly.
pub fn java_class(options: &[&str], name: &str) -> Command {
    let mut command = Command::new("java");
    command.args(["-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-XX:-UsePerfData", "-Xmx384M"]).args(options);
    command.args(["-cp", &format!("{}:{}", built("java"), built("java/*")), name]);
    command
}

/// The rounds of faults that an application is dealt: one, and more until `SORTIE_APP_SECONDS` have passed.
pub fn rounds() -> impl Iterator<Item = usize> {
    let seconds =
        std::env::var("SORTIE_APP_SECONDS").map_or(0, |text| text.parse().expect("SORTIE_APP_SECONDS is a number"));
    let end = Instant::now() + Duration::from_secs(seconds);
    (0..).take_while(move |&round| round == 0 || Instant::now() < end)
}

#[test]
#[ignore = "needs kcat; run tests/clients/run"]
fn kcat() {
    check_client(&KCAT);
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn java() {
    check_client(&JAVA);
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn java_transactions() {
    JAVA.check_transactions();
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn java_on_the_consumer_protocol() {
    check_consumer_protocol(&JAVA);
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn java_migrates_a_live_group_both_ways() {
    check_migration(&JAVA);
}

#[test]
#[ignore = "needs Go; run tests/clients/run"]
fn franz_go() {
    check_client(&FRANZ_GO);
}

#[test]
#[ignore = "needs Go; run tests/clients/run"]
fn franz_go_transactions() {
    FRANZ_GO.check_transactions();
}

#[test]
#[ignore = "needs Go; run tests/clients/run"]
fn franz_go_on_the_consumer_protocol() {
    check_consumer_protocol(&FRANZ_GO);
}
