//! Three nodes behind the proxy, and the record of all that was done to them.

use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use fastrand::Rng;
use rustix::process::Signal;
use tempfile::TempDir;

use super::NODES;
use super::proxy::Proxy;
use crate::harness::Cluster;

/// No fault that the nemesis deals is a reason to log any of these.
const ALARMS: [&str; 4] = [" ERROR ", "panicked", "loses committed records", "that had no coordinator"];

pub struct Rig {
    pub proxy: Proxy,
    cluster: Cluster,
    states: [State; NODES],
    settings: [Vec<String>; NODES],
    /// The faults, each node's log and, after a failure, its data.
    evidence: TempDir,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Down,
    Running,
    Paused,
}

impl Rig {
    pub fn new(rng: &mut Rng) -> Self {
        let cluster = Cluster::plan(NODES);
        let settings = std::array::from_fn(|_| draw_settings(rng));
        let evidence = TempDir::with_prefix("sortie-faults-").unwrap();
        Self { proxy: Proxy::start(&cluster.nodes), cluster, states: [State::Down; NODES], settings, evidence }
    }

    pub fn is_up(&self, node: usize) -> bool {
        self.states[node] != State::Down
    }

    pub fn data_dir(&self, node: usize) -> &Path {
        &self.cluster.nodes[node].data_dir
    }

    /// Does nothing to a node that is up.
    pub fn start(&mut self, node: usize) {
        if self.is_up(node) {
            return;
        }
        let mut command = self.cluster.nodes[node].command();
        command.args(["--advertise", &self.proxy.address(node), "--peer-advertise", &self.proxy.peer_address(node)]);
        command.args(["--peers", &self.proxy.peers().join(",")]);
        command.args(self.settings[node].iter().flat_map(|setting| ["--set", setting]));
        self.proxy.refuse(node, false);
        self.cluster.nodes[node].start_as(&mut command);
        self.states[node] = State::Running;
    }

    /// Unless their ports are `refusing`, the others find out only by their timeouts, as when a machine dies.
    pub fn kill(&mut self, nodes: &[usize], refusing: bool) {
        for &node in nodes {
            self.cluster.nodes[node].process().signal(Signal::KILL);
            self.proxy.refuse(node, refusing);
        }
        for &node in nodes {
            let status = self.cluster.nodes[node].process().wait();
            assert_eq!(status.code(), None, "node {} has ended by itself", node + 1);
            self.bury(node);
        }
    }

    /// The node must stop cleanly, whatever state the others are in.
    pub fn terminate(&mut self, node: usize) {
        self.resume(node);
        // By then it catches the signal.
        self.cluster.nodes[node].wait_for_http("/health/live", 200);
        self.cluster.nodes[node].terminate();
        self.proxy.refuse(node, true);
        self.bury(node);
    }

    pub fn pause(&mut self, node: usize) {
        self.cluster.nodes[node].process().signal(Signal::STOP);
        self.states[node] = State::Paused;
    }

    fn resume(&mut self, node: usize) {
        self.cluster.nodes[node].process().signal(Signal::CONT);
        self.states[node] = State::Running;
    }

    pub fn heal(&mut self) {
        self.note("heal");
        self.proxy.mend_all();
        for node in 0..NODES {
            self.start(node);
            self.resume(node);
        }
    }

    /// Heals, and waits until every node says that it is in sync.
    pub fn settle(&mut self) {
        self.heal();
        self.cluster.nodes.iter_mut().for_each(|node| node.wait_until_ready());
        self.note("settled");
    }

    /// With the time as the nodes log it.
    pub fn note(&self, event: &str) {
        self.append("faults.log", &format!("{} {event}\n", humantime::format_rfc3339_micros(SystemTime::now())));
    }

    fn bury(&mut self, node: usize) {
        self.states[node] = State::Down;
        let log = self.save_log(node);
        let alarm = log.lines().find(|line| ALARMS.iter().any(|alarm| line.contains(alarm)));
        assert_eq!(alarm, None, "in the log of node {}", node + 1);
    }

    fn save_log(&mut self, node: usize) -> String {
        let log = String::from_iter(self.cluster.nodes[node].take_runs().iter().map(|run| run.stderr()));
        self.append(&format!("node{}.log", node + 1), &format!("{log}--- ended\n"));
        log
    }

    fn append(&self, name: &str, text: &str) {
        let mut file = File::options().create(true).append(true).open(self.kept(name)).unwrap();
        file.write_all(text.as_bytes()).unwrap();
    }

    fn kept(&self, name: &str) -> PathBuf {
        self.evidence.path().join(name)
    }
}

impl Drop for Rig {
    fn drop(&mut self) {
        if std::thread::panicking() {
            for node in 0..NODES {
                self.save_log(node);
                _ = std::fs::rename(self.data_dir(node), self.kept(&format!("node{}", node + 1)));
            }
            self.evidence.disable_cleanup(true);
            eprintln!("--- the faults, the logs and the data are in {}", self.evidence.path().display());
        }
    }
}

/// Small limits make checkpoints, evictions and reads from the disk common.
fn draw_settings(rng: &mut Rng) -> Vec<String> {
    let choices: [(&str, &[&str]); _] = [
        ("journal.bytes", &["1MiB", "1MiB", "4MiB"]),
        ("tail.bytes", &["256KiB", "1MiB", "4MiB"]),
        ("num.network.threads", &["1", "2", "3"]),
        ("replica.lag.time.max.ms", &["1s", "3s", "10s"]),
        ("log.retention.check.interval.ms", &["1s"]),
        ("log.cleaner.backoff.ms", &["1s"]),
        ("offsets.topic.num.partitions", &["3"]),
        ("transaction.state.log.num.partitions", &["3"]),
        ("group.consumer.session.timeout.ms", &["4s"]),
        ("group.consumer.heartbeat.interval.ms", &["500ms"]),
        ("group.min.session.timeout.ms", &["1s"]),
    ];
    choices.map(|(name, values)| format!("{name}={}", rng.choice(values).unwrap())).into()
}
