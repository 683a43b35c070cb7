//! Real nodes on the simulator, and the words that scenarios are written in.

mod bounds;
mod load;
mod log;
mod node;
mod transactions;
mod writers;

use std::cell::RefCell;
use std::time::Duration;

use sortie_client::{Client, Partition};
use sortie_config::{Secret, Settings};
use sortie_protocol::messages::MetadataRequest;
use sortie_protocol::messages::create_topics_request::{
    CreatableReplicaAssignment, CreatableTopic, CreatableTopicConfig,
};
use sortie_protocol::{BrokerId, PartitionId};
use sortie_sim::{Machine, Trace, Traffic, World};

pub use sortie_copier::assert_retriable;

pub use self::load::{Load, Worker, read, watch_the_ends, write_idempotently};
pub use self::log::{Log, Replica, Shape, assert_no_anomaly};
pub use self::node::Node;
pub use self::transactions::texts;
pub use self::writers::{Offer, Writer};

/// Where the peer handshake names its service: after the greeting and a length.
const SERVICE_AT: usize = 30;
/// Raft, heartbeats and requests to the controller.
pub const CONTROL: Traffic = Traffic::Opening(|bytes| is_peer(bytes, 1));
/// Records, and followers' reports.
pub const REPLICATION: Traffic = Traffic::Opening(|bytes| is_peer(bytes, 2));
/// Markers, and leaders' questions to transaction coordinators.
pub const TRANSACTIONS: Traffic = Traffic::Opening(|bytes| is_peer(bytes, 3));
/// The topic setting with which an acknowledgement does not wait for a sync.
pub const UNSYNCED: (&str, &str) = ("flush.messages", "9223372036854775807");
/// How long anything may take once it is possible.
const PATIENCE: Duration = Duration::from_secs(60);

fn is_peer(opening: &[u8], service: u8) -> bool {
    opening.starts_with(b"sortie") && opening.get(SERVICE_AT) == Some(&service)
}

pub const fn seconds(count: u64) -> Duration {
    Duration::from_secs(count)
}

pub const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

#[derive(Clone)]
pub struct Setup {
    nodes: usize,
    seeds: u64,
    pub settings: Settings,
}

impl Setup {
    pub fn nodes(nodes: usize) -> Self {
        let settings = Settings {
            listen: "0.0.0.0:9092".into(),
            peer_listen: "0.0.0.0:9093".into(),
            peers: (1..=nodes).filter(|_| nodes > 1).map(|number| format!("n{number}:9093")).collect(),
            cluster_secret: Some(Secret::new("simulated")),
            offsets_topic_partitions: 3,
            transactions_topic_partitions: 3,
            journal_bytes: 1 << 20,
            ..Settings::default()
        };
        Self { nodes, seeds: 3, settings }
    }

    /// Gives every node a setting, by the name that `--set` takes.
    pub fn set(mut self, name: &str, value: &str) -> Self {
        self.settings.set(name, value).unwrap();
        self
    }

    /// How many seeds to run, unless `SORTIE_SEED` says otherwise.
    pub fn seeds(self, seeds: u64) -> Self {
        Self { seeds, ..self }
    }
}

/// Runs the scenario on a settled cluster, once for each seed.
pub fn run(setup: Setup, scenario: impl AsyncFn(&Cluster)) {
    for seed in sortie_sim::seeds(setup.seeds) {
        run_seed(seed, |_| setup.clone(), &scenario);
    }
}

/// Runs the scenario on a settled cluster, whose setup may be drawn from the seed.
pub fn run_seed(seed: u64, setup: impl FnOnce(&World) -> Setup, scenario: impl AsyncFn(&Cluster)) -> Trace {
    sortie_sim::run(seed, async |world| {
        let cluster = Cluster::new(&world, &setup(&world));
        cluster.settle().await;
        scenario(&cluster).await;
        cluster.nodes.iter().for_each(Node::assert_no_halt);
    })
}

/// A replica of a log, and whose it is.
pub type Stored = (PartitionId, String, Replica);

pub struct Cluster {
    pub world: World,
    pub nodes: Vec<Node>,
    /// The machine that all clients run on.
    pub clients: Machine,
    pub client: Client,
    logs: RefCell<Vec<Log>>,
}

impl Cluster {
    fn new(world: &World, setup: &Setup) -> Self {
        let machines = Vec::from_iter((1..=setup.nodes).map(|number| world.machine(&format!("n{number}"))));
        let clients = world.machine("clients");
        let bootstrap = machines.iter().map(|machine| format!("{machine}:9092")).collect();
        let client = Client::new(clients.host(), bootstrap, seconds(4));
        let nodes = machines.into_iter().map(|machine| Node::new(machine, &setup.settings, &clients)).collect();
        Self { world: world.clone(), nodes, clients, client, logs: RefCell::default() }
    }

    pub fn node(&self, id: BrokerId) -> &Node {
        self.nodes.iter().find(|node| node.id() == id).expect("a node has this id")
    }

    pub async fn controller(&self) -> &Node {
        let metadata = self.client.call(&MetadataRequest::default()).await.unwrap();
        self.node(BrokerId(metadata.controller_id.0))
    }

    /// A topic of one partition with a replica on each of the first three nodes to be returned, led by the first.
    /// That one is not the controller, so that it can be cut off from the controller.
    pub async fn trio(&self, configs: &[(&str, &str)]) -> (Log, [&Node; 3]) {
        let controller = self.controller().await;
        let mut nodes = Vec::from_iter(&self.nodes);
        self.world.rng("roles").shuffle(&mut nodes);
        if nodes[0].id() == controller.id() {
            nodes.swap(0, 1);
        }
        let trio = [nodes[0], nodes[1], nodes[2]];
        (self.create_on("orders", &trio, configs).await, trio)
    }

    /// A topic of one partition, led by the first of its replicas.
    pub async fn create_on(&self, name: &str, replicas: &[&Node], configs: &[(&str, &str)]) -> Log {
        let ids = replicas.iter().map(|node| node.id().0.into()).collect();
        let assignment = CreatableReplicaAssignment::default().with_broker_ids(ids);
        let log = self.create(topic(name, -1, configs).with_assignments(vec![assignment])).await.remove(0);
        for node in replicas {
            node.sees(&log, |state| state.leader.is_some()).await;
        }
        log
    }

    /// Creates a topic whose partitions [`Cluster::verify`] will check.
    pub async fn create(&self, topic: CreatableTopic) -> Vec<Log> {
        self.track(self.client.create_topic(topic.clone()).await.unwrap(), &topic.configs)
    }

    /// The same for partitions that exist already.
    pub fn track(&self, partitions: Vec<Partition>, configs: &[CreatableTopicConfig]) -> Vec<Log> {
        let logs = Vec::from_iter(partitions.into_iter().map(|it| Log::new(it, &self.client, &self.world, configs)));
        self.logs.borrow_mut().extend(logs.clone());
        logs
    }

    /// Those that [`Cluster::verify`] will check.
    pub fn logs(&self) -> Vec<Log> {
        self.logs.borrow().clone()
    }

    /// Leaves a log out of the checks, because it was deleted or was allowed to lose records.
    pub fn forget(&self, log: &Log) {
        self.logs.borrow_mut().retain(|kept| kept.partition != log.partition);
    }

    pub async fn sleep(&self, duration: Duration) {
        self.world.sleep(duration).await;
    }

    /// Holds what `from` sends to each of `to`.
    pub fn hold(&self, traffic: Traffic, from: &Node, to: &[&Node]) {
        to.iter().for_each(|to| self.world.hold(from, to, traffic));
    }

    /// Cuts the node off from the other nodes. Clients still reach it.
    pub fn isolate(&self, node: &Node) {
        for other in self.nodes.iter().filter(|other| !std::ptr::eq(*other, node)) {
            self.world.cut(node, other);
            self.world.cut(other, node);
        }
    }

    /// Ends every fault. Nodes that are down stay down.
    pub fn heal(&self) {
        self.world.heal_all();
        for node in &self.nodes {
            node.defuse();
            node.mend();
        }
    }

    /// Heals every fault, and waits until every node is ready and sees every replica in sync.
    pub async fn settle(&self) {
        self.heal();
        self.nodes.iter().for_each(Node::start);
        for node in &self.nodes {
            node.serving().await;
        }
        // A node may lag behind the metadata, and is sure to have caught up only when it is ready.
        for _ in 0..2 {
            for node in &self.nodes {
                for log in self.logs() {
                    node.sees_recovered(&log).await;
                }
            }
            for node in &self.nodes {
                node.ready().await;
            }
        }
    }

    /// Ends a scenario: settles, demands progress, and checks each history against the log as a client reads it and
    /// as each replica has it on disk.
    pub async fn verify(&self) {
        self.verify_all_but(&[]).await;
    }

    /// The same, but the replicas of some logs are returned for the caller to check.
    pub async fn verify_all_but(&self, unchecked: &[PartitionId]) -> Vec<Stored> {
        self.settle().await;
        let logs = self.logs();
        for log in logs.iter().filter(|log| log.has_history() && !unchecked.contains(&log.id())) {
            log.write(1).await;
        }
        self.settle().await;
        let mut seen = Vec::new();
        for log in &logs {
            let given = if unchecked.contains(&log.id()) { None } else { Some(log.read_copy().await) };
            if let Some(given) = given.as_ref().filter(|_| log.has_history()) {
                log.check_copy("the leader's answers", given);
            }
            seen.push((log, given, self.nodes[0].sees(log, |_| true).await.replicas));
        }
        self.nodes.iter().for_each(|node| node.kill());
        let mut left = Vec::new();
        for node in &self.nodes {
            let mut stored = node.replicas().await;
            for (log, given, _) in seen.iter().filter(|(.., replicas)| replicas.contains(&node.id())) {
                let (name, copy) = (format!("the disk of {node}"), stored.remove(&log.id()).unwrap_or_default());
                match given {
                    None => left.push((log.id(), name, copy)),
                    Some(_) if log.has_history() => log.check_copy(&name, &copy),
                    Some(given) => log.compare_committed(&name, given, &copy),
                }
            }
        }
        left
    }
}

/// A topic with the default replication factor.
pub fn topic(name: &str, partitions: i32, configs: &[(&str, &str)]) -> CreatableTopic {
    let configs = configs.iter().map(|&(name, value)| {
        CreatableTopicConfig::default().with_name(name.to_owned().into()).with_value(Some(value.to_owned().into()))
    });
    CreatableTopic::default()
        .with_name(topic_name(name))
        .with_num_partitions(partitions)
        .with_replication_factor(-1)
        .with_configs(configs.collect())
}

pub fn topic_name(name: &str) -> sortie_protocol::messages::TopicName {
    sortie_protocol::StrBytes::from(name.to_owned()).into()
}

/// Repeats `attempt` until it succeeds. Fails the run with its last excuse if that takes too long.
pub async fn eventually<T>(mut attempt: impl AsyncFnMut() -> Result<T, String>) -> T {
    let deadline = tokio::time::Instant::now() + PATIENCE;
    loop {
        match attempt().await {
            Ok(done) => return done,
            Err(excuse) => assert!(tokio::time::Instant::now() < deadline, "no progress in {PATIENCE:?}: {excuse}"),
        }
        tokio::time::sleep(millis(50)).await;
    }
}

/// Fails the run if `work` takes too long.
pub async fn promptly<T>(what: &str, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(PATIENCE, work).await.unwrap_or_else(|_| panic!("{what} took over {PATIENCE:?}"))
}
