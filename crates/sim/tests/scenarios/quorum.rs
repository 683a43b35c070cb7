//! The metadata log keeps what it has committed, through crashes and lost disks.

use sortie_sim::DiskFault;

use crate::harness::{Setup, run, seconds, topic};

#[test]
fn c1_a_created_topic_survives_a_power_cut_at_each_write_of_the_raft_log() {
    run(Setup::nodes(3).seeds(2), async |cluster| {
        let mut rng = cluster.world.rng("victims");
        for skip in 0..6 {
            // The elections that follow are struck too.
            cluster
                .nodes
                .iter()
                .filter(|_| rng.u32(..4) > 0)
                .for_each(|it| it.plant(DiskFault::PowerCut, "raft", skip));
            let mut created = Vec::new();
            for attempt in 0..3 {
                created.extend(cluster.client.create_topic(topic(&format!("t{skip}-{attempt}"), 1, &[])).await);
            }
            cluster.nodes.iter().for_each(|node| node.cut_power());
            created.into_iter().for_each(|partitions| _ = cluster.track(partitions, &[]));
            cluster.settle().await;
        }
        assert!(cluster.world.logged("PowerCut strikes") >= 6 && !cluster.logs().is_empty());
        cluster.verify().await;
    });
}

#[test]
fn c2_a_wiped_voter_does_not_help_one_that_lags_to_take_over() {
    run(Setup::nodes(3), async |cluster| {
        let controller = cluster.controller().await;
        let mut others = cluster.nodes.iter().filter(|node| node.id() != controller.id());
        let (wiped, lagging) = (others.next().unwrap(), others.next().unwrap());
        lagging.kill();
        cluster.create(topic("orders", 1, &[])).await[0].write(3).await;
        controller.cut_power();
        wiped.wipe();

        let elections = cluster.world.logged("is now the controller");
        [wiped, lagging].iter().for_each(|node| node.start());
        cluster.sleep(seconds(20)).await;
        assert_eq!(cluster.world.logged("is now the controller"), elections);
        cluster.verify().await;
    });
}
