//! Disks that report errors, or lose what was not synced.

use sortie_client::Acks;
use sortie_sim::DiskFault;

use crate::harness::{Load, Setup, UNSYNCED, eventually, run, topic};

#[test]
fn d1_nothing_is_acknowledged_after_a_failed_sync_and_the_cached_tail_is_not_trusted() {
    run(Setup::nodes(1).seeds(6), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[]).await;
        log.write(3).await;
        node.plant(DiskFault::FailSync, "journal", 0);
        assert!(log.offer(node, Acks::All).await.answer().await.is_err());
        assert!(node.take_halts()[0].contains("input/output error"));

        // The next process finds the record in the cache. If it serves the record, it must first have stored it.
        cluster.settle().await;
        log.write(3).await;
        log.read_all().await;
        node.cut_power();
        cluster.verify().await;
    });
}

#[test]
fn d2_a_write_or_sync_that_fails_anywhere_stops_that_node_and_loses_nothing() {
    let mut setup = Setup::nodes(3).seeds(6);
    (setup.settings.tail_bytes, setup.settings.topic_defaults.segment_bytes) = (256 << 10, 16 << 10);
    run(setup, async |cluster| {
        let logs = cluster.create(topic("orders", 2, &[])).await;
        let (load, mut rng) = (Load::on(cluster, &logs), cluster.world.rng("faults"));
        let node = rng.choice(&cluster.nodes).unwrap();
        let fault = rng.choice([DiskFault::FailWrite, DiskFault::FailSync]).unwrap();
        node.plant(fault, rng.choice(["journal", ".log"]).unwrap(), rng.u32(..3));
        eventually(async || node.take_halts().pop().ok_or(format!("{node} goes on"))).await;

        logs[0].write(3).await;
        cluster.settle().await;
        cluster.nodes.iter().for_each(|node| node.cut_power());
        cluster.settle().await;
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn d2_a_node_whose_disk_fills_up_stops_and_goes_on_once_there_is_room() {
    for nodes in [1, 3] {
        run(Setup::nodes(nodes), async |cluster| {
            let logs = cluster.create(topic("orders", 2, &[])).await;
            let (load, node) = (Load::on(cluster, &logs), &cluster.nodes[0]);
            node.limit_disk(Some(cluster.world.rng("room").u64(..300_000)));
            let halt = eventually(async || node.take_halts().pop().ok_or(format!("{node} goes on"))).await;
            assert!(halt.contains("no storage space"), "{halt}");
            cluster.settle().await;
            load.finish().await;
            cluster.verify().await;
        });
    }
}

#[test]
fn d3_a_journal_that_loses_unsynced_rounds_from_before_a_checkpoint_is_not_damaged() {
    run(Setup::nodes(1).seeds(6), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[UNSYNCED]).await;
        // A block for each round, so a checkpoint comes while the file is still growing.
        for _ in 0..160 {
            log.offer(node, Acks::Leader).await.answer().await.unwrap();
        }
        node.cut_power();
        cluster.verify().await;
    });
}
