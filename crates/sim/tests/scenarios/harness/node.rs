//! One node: its machine, and the real broker that runs there.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, future};

use parking_lot::Mutex;
use sortie_client::{Client, Connection, Error, Fetched};
use sortie_config::Settings;
use sortie_host::{FileRange, Host};
use sortie_protocol::{BrokerId, LeaderEpoch, PartitionId};
use sortie_sim::Machine;
use sortie_storage::{Options, Read, Storage};

use super::log::{Replica, Values};
use super::{Log, eventually, promptly, seconds};

const DISK_ERRORS: [&str; 2] = ["input/output error", "no storage space"];

/// Dereferences to its machine, which has the faults: `kill`, `cut_power`, `pause` and so on.
pub struct Node {
    machine: Machine,
    settings: Arc<Settings>,
    /// Outwaits whatever a scenario stages.
    patient: Client,
    process: Arc<Mutex<Process>>,
    has_bad_disk: Cell<bool>,
}

#[derive(Default)]
struct Process {
    broker: Option<sortie_broker::Node>,
    serving: bool,
    id: Option<BrokerId>,
}

/// Paths, parents first, with the contents of those that are files.
#[derive(Default, PartialEq)]
pub struct Backup(Vec<(String, Option<Vec<u8>>)>);

/// A partition as one node's metadata has it.
#[derive(Debug)]
pub struct State {
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub replicas: Vec<BrokerId>,
    pub isr: Vec<BrokerId>,
}

impl Node {
    pub(super) fn new(machine: Machine, settings: &Settings, clients: &Machine) -> Self {
        let patient = Client::new(clients.host(), vec![format!("{machine}:9092")], seconds(120));
        Self {
            machine,
            settings: Arc::new(settings.clone()),
            patient,
            process: Arc::default(),
            has_bad_disk: Cell::new(false),
        }
    }

    pub fn id(&self) -> BrokerId {
        self.process.lock().id.expect("the node has served")
    }

    /// Starts the broker unless it is running. A refusal to start counts as a halt.
    pub fn start(&self) {
        if self.is_running() {
            return;
        }
        self.assert_no_halt();
        let (host, settings, process) = (self.host(), self.settings.clone(), self.process.clone());
        let id = process.lock().id;
        *process.lock() = Process { id, ..Process::default() };
        let main = async move {
            let serve = async {
                let broker = sortie_broker::Node::start(host.clone(), settings).await?;
                process.lock().broker = Some(broker.clone());
                broker.serving().await
            };
            match serve.await.map_err(|error| format!("cannot start: {error}")) {
                Ok(id) => process.lock().serve_as(id),
                Err(reason) => host.halt(reason).await,
            }
            future::pending().await
        };
        self.host().spawn(main).detach();
    }

    /// SIGTERM. Returns when the process has ended.
    pub async fn stop(&self) {
        tracing::info!(target: "sortie_sim", "stopping {self}");
        let broker = self.process.lock().broker.clone();
        if let Some(broker) = broker.filter(|_| self.is_running()) {
            promptly("a clean stop", self.run(async move |_| broker.stop().await)).await;
        }
        self.kill();
    }

    /// Starts the broker if need be, and waits until it answers clients.
    pub async fn serving(&self) {
        self.start();
        let is_serving = async || {
            self.assert_no_halt();
            if self.process.lock().serving { Ok(()) } else { Err(format!("{self} does not serve")) }
        };
        eventually(is_serving).await;
    }

    pub async fn ready(&self) {
        self.serving().await;
        eventually(async || self.readiness().map_err(|why| format!("{self} is not ready: {why}"))).await;
    }

    /// What `/health/ready` would say.
    pub fn readiness(&self) -> Result<(), String> {
        self.assert_no_halt();
        let broker = self.process.lock().broker.clone();
        broker.ok_or("it has not started")?.readiness()
    }

    /// Copies the data directory in one instant, as a snapshot of the machine would.
    pub fn back_up(&self) -> Backup {
        let (disk, mut backup, mut paths) = (self.disk(), Backup::default(), vec![String::new()]);
        while let Some(path) = paths.pop() {
            if let Ok(names) = disk.list(&path) {
                paths.extend(names.iter().map(|name| format!("{path}/{name}").trim_start_matches('/').to_owned()));
                backup.0.push((path, None));
            } else {
                let file = disk.open(&path).unwrap();
                let bytes = FileRange { range: 0..file.size().unwrap(), file }.read().unwrap();
                backup.0.push((path, Some(bytes)));
            }
        }
        backup
    }

    /// Kills the node, and puts the copy in place of its data directory.
    pub fn restore(&self, backup: &Backup) {
        self.wipe();
        let disk = self.disk();
        for (path, bytes) in &backup.0 {
            match bytes {
                Some(bytes) => disk.open_or_create(path).and_then(|file| file.write_at(0, bytes)).unwrap(),
                None => disk.create_dir(path).unwrap(),
            }
        }
    }

    /// Ends a pause, and whatever makes the disk hang, crawl or refuse to grow.
    pub fn mend(&self) {
        self.stall(&[]);
        self.slow_disk(Duration::ZERO);
        self.limit_disk(None);
        self.resume();
    }

    /// From now on the node may halt because a write or a sync has failed.
    pub fn excuse_disk_errors(&self) {
        self.has_bad_disk.set(true);
    }

    pub fn assert_no_halt(&self) {
        let mut halts = self.take_halts();
        halts.retain(|why| !(self.has_bad_disk.get() && DISK_ERRORS.iter().any(|error| why.contains(error))));
        assert!(halts.is_empty(), "{self} halted: {halts:?}");
    }

    pub async fn connect(&self) -> Connection {
        self.patient.connect(&format!("{self}:9092")).await.unwrap()
    }

    /// Waits until this node's view of the partition is as wanted.
    pub async fn sees(&self, log: &Log, wanted: impl Fn(&State) -> bool) -> State {
        let look = async || {
            self.assert_no_halt();
            match self.state(log).await {
                Ok(state) if wanted(&state) => Ok(state),
                other => Err(format!("{self} sees {} as {other:?}", log.partition)),
            }
        };
        eventually(look).await
    }

    /// Waits until this node sees the partition with a leader and with every replica in sync.
    pub async fn sees_recovered(&self, log: &Log) {
        let look = async || {
            self.assert_no_halt();
            let state = self.state(log).await.map_err(|error| format!("{self} says of {}: {error}", log.partition))?;
            sortie_history::recovered(state.leader.is_some(), state.isr.len(), state.replicas.len())
                .map_err(|anomaly| format!("the checker found {anomaly:?} in {}: {self} sees {state:?}", log.partition))
        };
        eventually(look).await;
    }

    /// Waits until this node knows that it leads the partition.
    pub async fn leads(&self, log: &Log) -> State {
        self.sees(log, |state| state.leader == Some(self.id())).await
    }

    pub async fn state(&self, log: &Log) -> Result<State, Error> {
        let topic = self.patient.call(&Client::metadata_request(&log.partition.topic)).await?.topics.remove(0);
        Error::check(topic.error_code, None)?;
        let partition = &topic.partitions[log.partition.index as usize];
        let ids = |ids: &[sortie_protocol::messages::BrokerId]| ids.iter().map(|id| BrokerId(id.0)).collect();
        Ok(State {
            leader: BrokerId::from_wire(partition.leader_id.0),
            leader_epoch: LeaderEpoch(partition.leader_epoch),
            replicas: ids(&partition.replica_nodes),
            isr: ids(&partition.isr_nodes),
        })
    }

    /// Recovers the disk of a node that is down, and reads every log on it.
    pub async fn stored(&self) -> BTreeMap<PartitionId, Values> {
        self.replicas().await.into_iter().map(|(id, replica)| (id, replica.values())).collect()
    }

    /// The same, with each log's start and each record's key.
    pub async fn replicas(&self) -> BTreeMap<PartitionId, Replica> {
        assert!(!self.is_running());
        let options = Options::fixed(self.settings.journal_bytes, self.settings.tail_bytes);
        let logs = self.run(|host| read_logs(host, options)).await;
        self.assert_no_halt();
        self.kill();
        logs.expect("nothing kills the reader")
    }
}

impl Process {
    fn serve_as(&mut self, id: BrokerId) {
        assert_eq!(*self.id.get_or_insert(id), id, "a node keeps its id, even with a new disk");
        self.serving = true;
    }
}

async fn read_logs(host: Host, options: Options) -> BTreeMap<PartitionId, Replica> {
    let storage = Storage::open(&host, options).await.unwrap();
    let mut copies = BTreeMap::new();
    for log in storage.logs() {
        let start = log.lock().start();
        let below = log.lock().end();
        let mut read = Fetched { next: start, ..Fetched::default() };
        while read.next < below {
            let from = read.next;
            let bytes = log.read_bytes(Read { from, below, max_bytes: 1 << 20, oversized: true }).await.unwrap();
            assert!(!bytes.is_empty(), "{} has nothing at {from}, and ends at {below}", log.partition());
            read.add(&bytes).unwrap_or_else(|error| panic!("{} from {from}: {error}", log.partition()));
        }
        copies.insert(log.partition(), Replica { start, records: read.records, markers: read.markers });
    }
    copies
}

impl Deref for Node {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

impl fmt::Display for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.machine.fmt(f)
    }
}
