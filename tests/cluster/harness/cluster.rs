//! A cluster of real processes.

use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use tempfile::TempDir;

use super::{Ports, Process, http, sortie, wait_until};

pub struct Cluster {
    pub nodes: Vec<Node>,
    _ports: Ports,
    _dir: TempDir,
}

pub struct Node {
    pub address: String,
    pub peer_address: String,
    pub http_address: String,
    pub data_dir: PathBuf,
    pub secret: &'static str,
    peers: String,
    /// Earlier runs are kept for their logs.
    runs: Vec<Process>,
}

impl Cluster {
    /// One to three nodes, all ready.
    pub fn start(size: usize) -> Self {
        let mut cluster = Self::plan(size);
        cluster.start_all();
        cluster
    }

    /// One to three nodes, none started.
    pub fn plan(size: usize) -> Self {
        let (ports, dir) = (Ports::claim(), TempDir::new().unwrap());
        let peers = Vec::from_iter((0..size).filter(|_| size > 1).map(|node| ports.address(3 * node + 1))).join(",");
        let nodes = Vec::from_iter((0..size).map(|node| Node {
            address: ports.address(3 * node),
            peer_address: ports.address(3 * node + 1),
            http_address: ports.address(3 * node + 2),
            data_dir: dir.path().join(node.to_string()),
            secret: "the secret of the tests",
            peers: peers.clone(),
            runs: Vec::new(),
        }));
        Self { nodes, _ports: ports, _dir: dir }
    }

    pub fn start_all(&mut self) {
        self.nodes.iter_mut().for_each(Node::start);
        self.nodes.iter_mut().for_each(Node::wait_until_ready);
    }

    pub fn kill_all(&mut self) {
        self.nodes.iter_mut().for_each(|node| node.process().signal(Signal::KILL));
        self.nodes.iter_mut().for_each(|node| _ = node.process().wait());
    }

    pub fn bootstrap(&self) -> String {
        Vec::from_iter(self.nodes.iter().map(|node| node.address.as_str())).join(",")
    }
}

impl Node {
    pub fn command(&self) -> Command {
        let mut command = sortie();
        // Being supervised, a node ends even if the tests are killed.
        command.args(["serve", "--supervised", "--data-dir"]).arg(&self.data_dir);
        command.args(["--listen", &self.address, "--peer-listen", &self.peer_address]);
        command.args(["--http-listen", &self.http_address, "--peers", &self.peers]);
        command.env("SORTIE_CLUSTER_SECRET", self.secret).env("SORTIE_GROUP_INITIAL_REBALANCE_DELAY_MS", "200ms");
        command
    }

    pub fn start(&mut self) {
        self.start_as(&mut self.command());
    }

    pub fn start_as(&mut self, command: &mut Command) {
        self.runs.push(Process::spawn(command));
    }

    pub fn process(&mut self) -> &mut Process {
        self.runs.last_mut().expect("the node was started")
    }

    /// Hands over its processes, with their logs.
    pub fn take_runs(&mut self) -> Vec<Process> {
        std::mem::take(&mut self.runs)
    }

    pub fn kill(&mut self) {
        self.process().kill();
    }

    pub fn terminate(&mut self) {
        self.process().stop(Signal::TERM);
    }

    pub fn restart(&mut self) {
        self.start();
        self.wait_until_ready();
    }

    pub fn wait_until_ready(&mut self) {
        self.wait_for_http("/health/ready", 200);
    }

    /// Returns the body.
    pub fn wait_for_http(&mut self, path: &str, status: u16) -> String {
        let mut last = LastAnswer(String::new());
        wait_until(&format!("{status} from {}{path}", self.http_address), || {
            assert!(self.process().is_running(), "the node on {} has ended", self.address);
            last.0 = http::request(&self.http_address, "GET", path, "").unwrap_or_else(|error| error.to_string());
            last.0.starts_with(&format!("HTTP/1.1 {status}"))
        });
        last.0.split_once("\r\n\r\n").unwrap().1.to_owned()
    }
}

/// Shown if the test fails, since it says why a node is not ready.
struct LastAnswer(String);

impl Drop for LastAnswer {
    fn drop(&mut self) {
        if std::thread::panicking() {
            eprintln!("--- the last answer: {}", self.0);
        }
    }
}
