//! Whole quorums on the simulator, with no brokers on top.

mod failover;
mod starting;

use std::cell::RefCell;
use std::ops::Deref;
use std::sync::atomic::{AtomicBool, Ordering};

use sortie_config::Secret;
use sortie_protocol::LeaderEpoch;
use sortie_sim::{Machine, World};

use super::*;

const fn millis(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn simulate(seeds: u64, test: impl AsyncFn(&World)) {
    for seed in sortie_sim::seeds(seeds) {
        sortie_sim::run(seed, async |world| promptly(600_000, test(&world)).await);
    }
}

/// The limit is in simulated milliseconds.
async fn promptly<T>(limit: u64, work: impl Future<Output = T>) -> T {
    tokio::time::timeout(millis(limit), work).await.unwrap_or_else(|_| panic!("not done in {limit} ms"))
}

#[derive(Default)]
struct Logs {
    held: AtomicBool,
}

impl LocalLogs for Logs {
    fn end(&self, _: PartitionId) -> Option<LogEnd> {
        Some(LogEnd::default())
    }

    fn has_damaged(&self) -> bool {
        false
    }

    fn is_empty(&self) -> bool {
        !self.held.load(Ordering::Relaxed)
    }
}

struct Member {
    machine: Machine,
    settings: RefCell<Settings>,
    logs: Arc<Logs>,
    cluster: RefCell<Option<Cluster>>,
}

impl Member {
    /// A machine `n<number>`, which lists those in `peers`.
    fn new(world: &World, number: usize, peers: &[usize]) -> Self {
        let settings = Settings {
            listen: "0.0.0.0:9092".into(),
            peer_listen: "0.0.0.0:9093".into(),
            cluster_secret: Some(Secret::new("secret")),
            ..Settings::default()
        };
        let machine = world.machine(&format!("n{number}"));
        let member = Self { machine, settings: settings.into(), logs: Arc::default(), cluster: RefCell::default() };
        member.list(peers, 9093);
        member
    }

    /// Three that have founded a cluster.
    async fn three(world: &World) -> [Self; 3] {
        let members = [1, 2, 3].map(|number| Self::new(world, number, &[1, 2, 3]));
        start_together(&members).await;
        members
    }

    fn list(&self, peers: &[usize], port: u16) {
        let mut settings = self.settings.borrow_mut();
        settings.peers = peers.iter().map(|number| format!("n{number}:{port}")).collect();
        settings.peer_listen = format!("0.0.0.0:{port}");
    }

    /// `None` if the process died meanwhile.
    async fn try_start(&self) -> Option<Result<(), StartError>> {
        self.kill();
        let (settings, logs) = (Arc::new(self.settings.borrow().clone()), self.logs.clone());
        let started = self.run(async move |host| {
            let peer_listener = host.listen(&settings.peer_listen).await.unwrap();
            let client_address = settings.listen.parse().unwrap();
            Cluster::start(&host, settings, Startup { peer_listener, client_address, last_stop: LastStop::Crash, logs })
                .await
        });
        Some(started.await?.map(|cluster| *self.cluster.borrow_mut() = Some(cluster)))
    }

    async fn start(&self) {
        self.try_start().await.unwrap().unwrap();
    }

    async fn join(&self) -> Result<Me, StartError> {
        self.try_start().await.unwrap()?;
        self.cluster().joined().await
    }

    fn cluster(&self) -> Cluster {
        self.cluster.borrow().clone().unwrap()
    }

    fn image(&self) -> Arc<Image> {
        self.cluster().node.image()
    }

    fn id(&self) -> BrokerId {
        self.image().broker_with_disk(self.cluster().node.disk).unwrap().id
    }

    async fn sees(&self, wanted: impl Fn(&Image) -> bool) {
        self.cluster().images().wait_for(|image| wanted(image)).await.unwrap();
    }

    async fn create(&self, name: &str, partitions: i32, limit: u64) -> Result<CreatedTopic, sortie_protocol::ApiError> {
        let topic = NewTopic { partitions: Some(partitions), ..NewTopic::named(name) };
        self.cluster().create_topics(vec![Ok(topic)], false, Instant::now() + millis(limit)).await.remove(0)
    }
}

impl Deref for Member {
    type Target = Machine;

    fn deref(&self) -> &Machine {
        &self.machine
    }
}

async fn start_together(members: &[Member]) {
    for member in members {
        member.start().await;
    }
    for member in members {
        member.cluster().joined().await.unwrap();
    }
    for member in members {
        member.cluster().catch_up().await.unwrap();
    }
}

/// The controller first.
fn by_role(members: &[Member; 3]) -> [&Member; 3] {
    let mut members = members.each_ref();
    members.sort_by_key(|member| !member.cluster().node.raft.is_leader());
    members
}
