//! Load under faults that the seed draws.

use sortie_client::Acks;
use sortie_host::Queue;
use sortie_protocol::Timestamp;
use sortie_protocol::batch::{Builder, Codec};
use sortie_protocol::messages::DeleteTopicsRequest;
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_sim::{DiskFault, EPOCH_MS, Rng, World};

use crate::harness::{
    CONTROL, Cluster, Load, Node, REPLICATION, Setup, UNSYNCED, Worker, millis, run, run_seed, seconds, topic,
    topic_name,
};

#[test]
fn a_power_cut_on_all_nodes_loses_and_repeats_nothing() {
    run(Setup::nodes(3), async |cluster| {
        let logs = cluster.create(topic("orders", 3, &[])).await;
        let (load, mut rng) = (Load::on(cluster, &logs), cluster.world.rng("moments"));
        for _ in 0..2 {
            let before = logs[0].known_end();
            cluster.sleep(millis(rng.u64(2000..3000))).await;
            assert!(logs[0].known_end() > before, "the load is running");
            cluster.nodes.iter().for_each(|node| node.cut_power());
            cluster.settle().await;
            logs[0].write(1).await;
        }
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
#[cfg_attr(not(tokio_unstable), ignore = "tokio's own random choices can be seeded only under --cfg tokio_unstable")]
fn a_seed_gives_the_same_trace_twice_and_another_seed_another() {
    for seed in sortie_sim::seeds(1) {
        let [first, again, other] = [seed, seed, seed + 1].map(|seed| run_seed(seed, draw_setup, suffer));
        assert!(first.deliveries > 1000 && first.disk_operations > 100, "{first:?}");
        assert_eq!(first, again, "seed {seed}");
        assert_ne!(first.hash, other.hash);
    }
}

#[test]
fn random_faults_lose_and_repeat_nothing() {
    for seed in sortie_sim::seeds(12) {
        run_seed(seed, draw_setup, suffer);
    }
}

/// Small limits make rolls, evictions and checkpoints common.
fn draw_setup(world: &World) -> Setup {
    let mut rng = world.rng("settings");
    let mut setup = Setup::nodes(rng.choice([1, 3, 3, 3, 3, 3, 4, 5]).unwrap());
    setup.settings.controller_voters = rng.choice([3, 3, 5]).unwrap();
    setup.settings.journal_bytes = rng.choice([1 << 20, 1 << 20, 4 << 20]).unwrap();
    setup.settings.tail_bytes = rng.choice([256 << 10, 1 << 20, 16 << 20]).unwrap();
    setup.settings.topic_defaults.segment_bytes = rng.choice([4 << 10, 100 << 10, 1 << 30]).unwrap();
    setup.settings.replica_lag_time_max = rng.choice([millis(500), seconds(2), seconds(10)]).unwrap();
    setup.settings.retention_check_interval = seconds(2);
    setup
}

async fn suffer(cluster: &Cluster) {
    let mut rng = cluster.world.rng("topics");
    let all_synced = rng.u32(..3) > 0;
    let mut logs = cluster.create(topic("synced", rng.i32(1..3), &[])).await;
    let configs = [(!all_synced).then_some(UNSYNCED), rng.bool().then_some(("retention.bytes", "20000"))];
    logs.extend(cluster.create(topic("other", 1, &Vec::from_iter(configs.into_iter().flatten()))).await);

    let mut load = Load::on(cluster, &logs);
    load.add(cluster, &logs[0], churn);
    let mut nemesis = Nemesis { cluster, rng: cluster.world.rng("faults"), all_synced, forgetful: None };
    for _ in 0..20 {
        nemesis.strike().await;
    }
    cluster.settle().await;
    load.finish().await;
    cluster.verify().await;
}

/// Creates a topic, writes to it and deletes it, again and again, so that faults find logs coming and going.
async fn churn(mut worker: Worker) {
    let client = worker.log.client.clone();
    let deletion = DeleteTopicState::default().with_name(Some(topic_name("churn")));
    let deletion = DeleteTopicsRequest::default().with_topics(vec![deletion]).with_timeout_ms(2000);
    while worker.rest(3000).await {
        for partition in client.create_topic(topic("churn", 2, &[])).await.unwrap_or_default() {
            let Ok(mut leader) = client.connect_to_leader(&partition).await else { continue };
            let mut batch = Builder::new(Codec::None);
            batch.push(Timestamp(EPOCH_MS), None, Some(&vec![0; worker.rng.usize(..200_000)]), &[]);
            _ = leader.send_batch(&partition, batch.finish().bytes, Acks::Leader, 2000).await;
        }
        worker.rest(1000).await;
        _ = client.call(&deletion).await;
    }
}

/// Deals out only the faults that the topics' durability promises to survive.
struct Nemesis<'a> {
    cluster: &'a Cluster,
    rng: Rng,
    all_synced: bool,
    /// The one node that may have lost acknowledged records since the cluster last settled.
    forgetful: Option<usize>,
}

impl Nemesis<'_> {
    async fn strike(&mut self) {
        let Self { cluster, .. } = *self;
        let index = self.rng.usize(..cluster.nodes.len());
        let (node, other) = (&cluster.nodes[index], self.rng.choice(&cluster.nodes).unwrap());
        match self.rng.u32(..18) {
            0 => node.kill(),
            1 => node.plant(DiskFault::Kill, self.rng.choice(PATHS).unwrap(), self.rng.u32(..12)),
            2 if self.may_lose_power(index) => node.cut_power(),
            3 | 4 if self.may_lose_power(index) => {
                node.plant(DiskFault::PowerCut, self.rng.choice(PATHS).unwrap(), self.rng.u32(..12));
            }
            5 if self.all_synced => cluster.nodes.iter().for_each(|node| node.cut_power()),
            5 => cluster.nodes.iter().for_each(|node| node.kill()),
            6 if self.may_forget(index) => node.wipe(),
            7 => node.pause(),
            8 => {
                revive(node);
                node.stop().await;
            }
            9 => cluster.isolate(node),
            10 if !std::ptr::eq(node, other) => cluster.world.cut(node, other),
            11 if !std::ptr::eq(node, other) => {
                cluster.hold(self.rng.choice([CONTROL, REPLICATION]).unwrap(), node, &[other]);
            }
            12 => cluster.world.cut(node, &cluster.clients),
            13 => node.stall(&[self.rng.choice([Queue::Journal, Queue::Write, Queue::Metadata]).unwrap()]),
            14 => self.recover().await,
            // Far less than the hour by which a record's timestamp may be ahead.
            15 => node.shift_clock(self.rng.i64(-60_000..60_000)),
            // Dying again in the middle of recovery.
            _ => {
                let fault = if self.all_synced { DiskFault::PowerCut } else { DiskFault::Kill };
                node.kill();
                node.plant(fault, "", self.rng.u32(..30));
                node.start();
            }
        }
        let longest_ms = self.rng.choice([30, 500, 4000]).unwrap();
        cluster.sleep(millis(self.rng.u64(..longest_ms))).await;
        // Most faults end soon, or the cluster would rarely have a quorum and little would be written.
        cluster.nodes.iter().filter(|_| self.rng.u32(..3) > 0).for_each(revive);
        if self.rng.u32(..3) == 0 {
            cluster.world.heal_all();
        }
        let longest_ms = self.rng.choice([100, 2000]).unwrap();
        cluster.sleep(millis(self.rng.u64(..longest_ms))).await;
    }

    async fn recover(&mut self) {
        self.cluster.settle().await;
        if self.forgetful.take().is_some() {
            // A wiped node gets its vote back a little after it is ready.
            self.cluster.sleep(seconds(3)).await;
        }
    }

    fn may_lose_power(&mut self, node: usize) -> bool {
        self.all_synced || self.may_forget(node)
    }

    fn may_forget(&mut self, node: usize) -> bool {
        self.cluster.nodes.len() >= 3 && *self.forgetful.get_or_insert(node) == node
    }
}

/// Parts of paths, so that faults find the files that change rarely too.
const PATHS: [&str; 6] = ["", "", "journal", "manifest", "logs", "raft"];

fn revive(node: &Node) {
    node.stall(&[]);
    node.resume();
    node.start();
}
