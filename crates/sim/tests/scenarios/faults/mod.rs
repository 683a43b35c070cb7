//! Every workload at once, under faults and settings that the seed draws.

mod nemesis;
mod stage;
mod tally;
mod workloads;

use std::cell::RefCell;
use std::panic::{AssertUnwindSafe, catch_unwind};

use sortie_sim::World;

use self::nemesis::{Nemesis, SCRUB_INTERVAL};
use self::stage::Stage;
use self::tally::Tally;
use crate::harness::{Cluster, Load, Log, Setup, millis, run, run_seed, seconds, topic};

/// A run goes on until it has had both.
const LEAST_FAULTS: usize = 15;
const LEAST_RECORDS: u64 = 1000;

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
        let trace = |seed| run_seed(seed, draw_setup, async |cluster| _ = suffer(cluster).await);
        let [first, again, other] = [seed, seed, seed + 1].map(trace);
        assert!(first.deliveries > 1000 && first.disk_operations > 100, "{first:?}");
        assert_eq!(first, again, "seed {seed}");
        assert_ne!(first.hash, other.hash);
    }
}

/// This is also the soak, which `docs/testing.md` describes.
#[test]
fn random_faults_lose_and_repeat_nothing() {
    let tally = RefCell::new(Tally::default());
    for seed in sortie_sim::soak_seeds(4) {
        let scenario = async |cluster: &Cluster| {
            let faults = suffer(cluster).await;
            tally.borrow_mut().add(cluster, faults, acknowledged(cluster));
        };
        if catch_unwind(AssertUnwindSafe(|| run_seed(seed, draw_setup, scenario))).is_err() {
            tally.borrow_mut().failed.push(seed);
        }
    }
    tally.into_inner().judge();
}

/// Small limits make rolls, evictions, checkpoints and compactions common.
fn draw_setup(world: &World) -> Setup {
    let mut rng = world.rng("settings");
    let mut setup = Setup::nodes(rng.choice([1, 2, 3, 3, 3, 3, 3, 3, 4, 5]).unwrap());
    let settings = &mut setup.settings;
    settings.controller_voters = rng.choice([3, 3, 5]).unwrap();
    settings.journal_bytes = rng.choice([1 << 20, 1 << 20, 4 << 20]).unwrap();
    settings.tail_bytes = rng.choice([256 << 10, 1 << 20, 16 << 20]).unwrap();
    settings.topic_defaults.segment_bytes = rng.choice([4 << 10, 100 << 10, 1 << 30]).unwrap();
    settings.replica_lag_time_max = rng.choice([millis(500), seconds(2), seconds(10)]).unwrap();
    settings.retention_check_interval = seconds(2);
    settings.cleaner_backoff = rng.choice([millis(200), seconds(2)]).unwrap();
    settings.cleaner_map_bytes = rng.choice([1 << 10, 1 << 20]).unwrap();
    settings.cleaner_bytes_per_second = rng.choice([None, Some(200_000)]).unwrap();
    settings.scrub_interval = SCRUB_INTERVAL;
    settings.transactions_topic_partitions = 2;
    settings.group_min_session_timeout = seconds(1);
    settings.consumer_session_timeout = millis(sortie_copier::TIMEOUT_MS as u64);
    settings.consumer_assignment_interval = rng.choice([millis(0), seconds(1)]).unwrap();
    settings.group_initial_rebalance_delay = millis(200);
    // A node whose clock is a day behind would refuse every record.
    settings.topic_defaults.timestamp_after_max_ms = i64::MAX;
    setup
}

/// Returns the number of faults.
async fn suffer(cluster: &Cluster) -> usize {
    let mut stage = Stage::new(cluster);
    workloads::start(&mut stage).await;
    let mut nemesis = Nemesis::new(cluster, stage.all_synced);
    while nemesis.faults() < LEAST_FAULTS {
        nemesis.strike().await;
    }
    while acknowledged(cluster) < LEAST_RECORDS {
        nemesis.recover().await;
        nemesis.strike().await;
    }
    nemesis.recover().await;
    stage.finish().await;
    nemesis.faults()
}

fn acknowledged(cluster: &Cluster) -> u64 {
    cluster.logs().iter().map(Log::acknowledged_records).sum()
}
