//! What a workload is given: topics, workers, and three moments at which to check what they saw.

use futures_util::future::LocalBoxFuture;
use sortie_copier::Pace;
use sortie_protocol::PartitionId;
use sortie_sim::Rng;

use crate::harness::{Cluster, Load, Log, Stored, UNSYNCED, Worker, promptly, topic};

pub struct Stage<'a> {
    pub cluster: &'a Cluster,
    pub rng: Rng,
    /// Every topic must sync, because all nodes may lose power at once.
    pub all_synced: bool,
    load: Load,
    once_healed: Vec<LocalBoxFuture<'a, ()>>,
    once_stopped: Vec<LocalBoxFuture<'a, ()>>,
    once_down: Vec<DiskCheck>,
    unchecked: Vec<PartitionId>,
}

type DiskCheck = Box<dyn FnOnce(&[Stored])>;

impl<'a> Stage<'a> {
    pub(super) fn new(cluster: &'a Cluster) -> Self {
        let mut rng = cluster.world.rng("workloads");
        let (all_synced, (load, once_healed, once_stopped, once_down, unchecked)) =
            (rng.u32(..5) < 3, Default::default());
        Self { cluster, rng, all_synced, load, once_healed, once_stopped, once_down, unchecked }
    }

    /// Creates a topic in either durability mode. At the end its logs are held against their histories.
    pub async fn topic(&mut self, name: &str, partitions: i32, configs: &[(&str, &str)]) -> Vec<Log> {
        let unsynced = (!self.all_synced && self.rng.u32(..3) > 0).then_some(UNSYNCED);
        self.cluster.create(topic(name, partitions, &Vec::from_iter(configs.iter().copied().chain(unsynced)))).await
    }

    /// Starts a client, which should return soon after [`Worker::rest`] says so.
    pub fn spawn<F: Future<Output = ()> + Send + 'static>(&mut self, log: &Log, client: impl FnOnce(Worker) -> F) {
        self.load.add(self.cluster, log, client);
    }

    /// The same for one of `sortie_copier`'s.
    pub fn spawn_paced<F: Future<Output = ()> + Send + 'static>(&mut self, log: &Log, client: impl FnOnce(Pace) -> F) {
        let host = self.cluster.clients.host();
        self.spawn(log, |worker| client(worker.into_pace(host)));
    }

    /// Starts an idempotent producer, one that never retries, a reader and a watcher of the log's ends.
    pub fn spawn_usual(&mut self, log: &Log) {
        self.load.add_usual(self.cluster, log);
    }

    /// Runs a check after the last fault has been healed, while the clients are still at work.
    pub fn once_healed(&mut self, check: impl Future<Output = ()> + 'a) {
        self.once_healed.push(Box::pin(check));
    }

    /// Runs a check after the clients have stopped.
    pub fn once_stopped(&mut self, check: impl Future<Output = ()> + 'a) {
        self.once_stopped.push(Box::pin(check));
    }

    /// Runs a check last, on the replicas of logs that have a history of their own.
    pub fn once_down(&mut self, logs: Vec<PartitionId>, check: impl FnOnce(&[Stored]) + 'static) {
        self.unchecked.extend(logs);
        self.once_down.push(Box::new(check));
    }

    pub(super) async fn finish(self) {
        for check in self.once_healed {
            check.await;
        }
        self.load.finish().await;
        for check in self.once_stopped {
            promptly("a workload's last check", check).await;
        }
        let stored = self.cluster.verify_all_but(&self.unchecked).await;
        self.once_down.into_iter().for_each(|check| check(&stored));
    }
}
