//! A Kafka Connect cluster of two workers, with exactly-once sources on, runs `CountingSource` and `FileSink` of
//! `tests/clients/java` while its workers are restarted.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::clients::{java_class, parse_records, rounds};
use crate::harness::librdkafka::{TOPIC, create_topic};
use crate::harness::reader::{read_committed, read_uncommitted, wait_until_decided};
use crate::harness::{Cluster, Ports, Process, Record, http, wait_for, wait_until};

const COUNTERS: usize = 4;

struct Connect {
    workers: Vec<Process>,
    /// Earlier runs are kept for their logs.
    ended: Vec<Process>,
    bootstrap: String,
    ports: Ports,
    dir: TempDir,
}

impl Connect {
    fn start(bootstrap: &str) -> Self {
        let (ports, dir) = (Ports::claim(), TempDir::new().unwrap());
        let mut connect = Self { workers: Vec::new(), ended: Vec::new(), bootstrap: bootstrap.into(), ports, dir };
        connect.workers = vec![connect.spawn(0), connect.spawn(1)];
        connect
    }

    fn spawn(&self, worker: usize) -> Process {
        let settings = format!(
            "bootstrap.servers={}
            listeners=http://{}
            group.id=connect
            exactly.once.source.support=enabled
            config.storage.topic=connect-configs
            offset.storage.topic=connect-offsets
            status.storage.topic=connect-statuses
            config.storage.replication.factor=-1
            offset.storage.replication.factor=-1
            status.storage.replication.factor=-1
            key.converter=org.apache.kafka.connect.storage.StringConverter
            value.converter=org.apache.kafka.connect.storage.StringConverter
            consumer.isolation.level=read_committed
            plugin.discovery=service_load
            # Tasks and partitions leave a dead worker soon.
            scheduled.rebalance.max.delay.ms=0
            consumer.session.timeout.ms=10000
            offset.flush.interval.ms=1000",
            self.bootstrap,
            self.ports.address(worker),
        );
        let file = self.dir.path().join(format!("{worker}.properties"));
        std::fs::write(&file, settings).unwrap();
        Process::spawn(java_class(&[], "org.apache.kafka.connect.cli.ConnectDistributed").arg(file))
    }

    fn restart(&mut self, worker: usize) {
        let new = self.spawn(worker);
        self.ended.push(std::mem::replace(&mut self.workers[worker], new));
    }

    /// Asks again until it succeeds, since a worker refuses while it starts and while the cluster rebalances.
    #[track_caller]
    fn call(&mut self, worker: usize, method: &str, path: &str, body: &str) -> Value {
        wait_for(&format!("worker {worker} to take {method} {path}"), || {
            assert!(self.workers[worker].is_running(), "worker {worker} has ended by itself");
            let response = http::request(&self.ports.address(worker), method, path, body).ok()?;
            let (_, body) = response.strip_prefix("HTTP/1.1 20")?.split_once("\r\n\r\n")?;
            Some(serde_json::from_str(body).unwrap_or_default())
        })
    }

    /// The worker of each running task of a connector. None may have failed.
    #[track_caller]
    fn placement(&mut self, asked: usize, connector: &str) -> Vec<usize> {
        let status = self.call(asked, "GET", &format!("/connectors/{connector}/status"), "");
        assert!(!status.to_string().contains("FAILED"), "{status:#}");
        let running = status["tasks"].as_array().unwrap().iter().filter(|task| task["state"] == "RUNNING");
        running.map(|task| usize::from(task["worker_id"] == self.ports.address(1))).collect()
    }

    /// Waits until the source's tasks run on just these workers, and the sink has more from each, written there.
    #[track_caller]
    fn assert_progress(&mut self, workers: &[usize]) {
        let before = self.sunk().len();
        wait_until(&format!("every counter to go on, on workers {workers:?}"), || {
            let [source, _] = ["source", "sink"].map(|connector| self.placement(workers[0], connector));
            let news = self.sunk().split_off(before);
            let goes_on = |(counter, worker): (usize, &usize)| {
                let (counter, process) = (counter.to_string(), format!(" {}", self.workers[*worker].id()));
                news.iter().any(|(key, value)| *key == counter && value.ends_with(&process))
            };
            source.len() == COUNTERS
                && BTreeSet::from_iter(&source) == BTreeSet::from_iter(workers)
                && source.iter().enumerate().all(goes_on)
        });
    }

    fn sink_file(&self) -> PathBuf {
        self.dir.path().join("sink")
    }

    fn sunk(&self) -> Vec<Record> {
        parse_records(&std::fs::read_to_string(self.sink_file()).unwrap_or_default())
    }
}

#[test]
#[ignore = "needs Java; run tests/clients/run"]
fn kafka_connect_writes_each_source_record_once_through_restarts() {
    let mut cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 4, &[]);
    let mut connect = Connect::start(bootstrap);
    // Long transactions, so that a kill finds records in an open one.
    let source = json!({
        "connector.class": "CountingSource", "tasks.max": COUNTERS, "exactly.once.support": "required",
        "transaction.boundary": "interval", "transaction.boundary.interval.ms": 1000,
    });
    let sink = json!({ "connector.class": "FileSink", "tasks.max": 2, "topics": TOPIC, "file": connect.sink_file() });
    connect.call(1, "GET", "/health", "");
    connect.call(0, "PUT", "/connectors/source/config", &source.to_string());
    connect.call(1, "PUT", "/connectors/sink/config", &sink.to_string());
    connect.assert_progress(&[0, 1]);

    for round in rounds() {
        let (node, worker) = (&mut cluster.nodes[round % 3], round % 2);
        // Every third time, the worker gets to hand its tasks over.
        connect.workers[worker].signal(if round % 3 == 2 { Signal::TERM } else { Signal::KILL });
        node.kill();
        connect.workers[worker].wait();
        connect.assert_progress(&[1 - worker]);
        node.restart();
        connect.restart(worker);
        connect.assert_progress(&[1 - worker, worker]);
        println!("round {round}: {} records so far", connect.sunk().len());
    }

    connect.call(0, "PUT", "/connectors/source/stop", "");
    wait_until("the source to stop", || connect.placement(0, "source").is_empty());
    wait_until_decided(bootstrap, TOPIC);
    let committed = read_committed(bootstrap, TOPIC);
    let aborted = read_uncommitted(bootstrap, TOPIC).len() - committed.len();
    println!("{} records were committed, and {aborted} aborted", committed.len());
    let mut counts = BTreeMap::<&str, u64>::new();
    for (counter, value) in &committed {
        let next = counts.entry(counter).or_default();
        assert_eq!(value.split_once(' ').unwrap().0.parse(), Ok(*next), "the next record of counter {counter}");
        *next += 1;
    }
    let stored = connect.call(1, "GET", "/connectors/source/offsets", "");
    let stored = stored["offsets"].as_array().unwrap().iter();
    let stored =
        stored.map(|it| (it["partition"]["counter"].as_str().unwrap(), it["offset"]["next"].as_u64().unwrap()));
    assert_eq!(BTreeMap::from_iter(stored), counts, "the source's offsets, and its records");

    // A sink may repeat records, but has none that was aborted.
    let committed = BTreeSet::from_iter(committed);
    let sunk = wait_for("the sink to have every record", || {
        Some(BTreeSet::from_iter(connect.sunk())).filter(|sunk| sunk.is_superset(&committed))
    });
    assert_eq!(sunk.difference(&committed).next(), None);
}
