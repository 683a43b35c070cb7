//! The controller and its quorum, as clients feel them.

use sortie_host::Queue;
use sortie_protocol::{ErrorCode, Offset};

use crate::harness::{Cluster, Load, Log, Node, REPLICATION, Setup, UNSYNCED, eventually, millis, run, seconds, topic};

/// How many of the partitions each node leads.
async fn leader_counts(cluster: &Cluster, logs: &[Log]) -> Vec<usize> {
    let mut leaders = Vec::new();
    for log in logs {
        leaders.push(cluster.nodes[0].sees(log, |_| true).await.leader);
    }
    cluster.nodes.iter().map(|node| leaders.iter().filter(|&&leader| leader == Some(node.id())).count()).collect()
}

async fn assert_stays_leaderless(cluster: &Cluster, log: &Log, witness: &Node) {
    witness.sees(log, |state| state.leader.is_none()).await;
    cluster.sleep(seconds(10)).await;
    assert_eq!(witness.state(log).await.unwrap().leader, None);
}

#[test]
fn founders_are_numbered_by_their_addresses_and_share_the_leaders() {
    run(Setup::nodes(3), async |cluster| {
        assert_eq!(Vec::from_iter(cluster.nodes.iter().map(|node| node.id().0)), [1, 2, 3]);
        let logs = cluster.create(topic("orders", 6, &[])).await;
        assert_eq!(leader_counts(cluster, &logs).await, [2, 2, 2]);
        cluster.verify().await;
    });
}

#[test]
fn writes_go_on_when_the_controller_is_killed_frozen_or_cut_off() {
    let faults: [fn(&Cluster, &Node); 3] = [|_, node| node.kill(), |_, node| node.pause(), Cluster::isolate];
    run(Setup::nodes(3), async |cluster| {
        let logs = cluster.create(topic("orders", 3, &[])).await;
        let load = Load::on(cluster, &logs);
        for fault in faults {
            fault(cluster, cluster.controller().await);
            for log in &logs {
                log.write(1).await;
            }
            cluster.settle().await;
        }
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn leaders_are_even_again_after_all_nodes_restart() {
    run(Setup::nodes(3), async |cluster| {
        let logs = cluster.create(topic("orders", 6, &[])).await;
        logs[0].write(3).await;
        for clean in [true, false] {
            for node in &cluster.nodes {
                if clean { node.stop().await } else { node.cut_power() }
            }
            cluster.settle().await;
            eventually(async || match leader_counts(cluster, &logs).await[..] {
                [2, 2, 2] => Ok(()),
                ref counts => Err(format!("the nodes lead {counts:?}")),
            })
            .await;
        }
        cluster.verify().await;
    });
}

#[test]
fn c2_r10_every_disk_can_be_replaced_in_turn() {
    run(Setup::nodes(3), async |cluster| {
        let logs = cluster.create(topic("orders", 3, &[])).await;
        let load = Load::on(cluster, &logs);
        for node in &cluster.nodes {
            cluster.sleep(seconds(1)).await;
            node.wipe();
            cluster.settle().await;
        }
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn r10_a_wiped_sole_replica_serves_again_empty() {
    run(Setup::nodes(3), async |cluster| {
        let node = &cluster.nodes[1];
        let log = cluster.create_on("orders", &[node], &[]).await;
        log.write(3).await;
        node.wipe();
        node.serving().await;
        node.leads(&log).await;
        let read = node.connect().await.fetch(&log.partition, Offset(0), 0).await.unwrap();
        assert_eq!(read.high_watermark, Offset(0));
    });
}

#[test]
fn r11_a_partition_waits_for_its_eligible_replica_rather_than_take_one_that_lags() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[UNSYNCED]).await;
        cluster.hold(REPLICATION, a, &[c]);
        log.write(3).await;
        b.stop().await;
        a.cut_power();
        a.serving().await;
        assert_stays_leaderless(cluster, &log, c).await;
        b.serving().await;
        b.leads(&log).await;
        cluster.verify().await;
    });
}

#[test]
fn r12_with_no_safe_candidate_the_election_waits_for_the_one_log_that_survived() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[UNSYNCED]).await;
        log.write(20).await;
        c.kill();
        [a, b].iter().for_each(|node| node.cut_power());
        [a, b].iter().for_each(|node| node.start());
        b.serving().await;
        assert_stays_leaderless(cluster, &log, b).await;
        cluster.verify().await;
    });
}

#[test]
fn a_fourth_node_takes_replicas_and_keeps_its_id_with_a_new_disk() {
    let mut setup = Setup::nodes(4);
    setup.settings.peers.pop();
    run(setup, async |cluster| {
        let fourth = &cluster.nodes[3];
        let logs = cluster.create(topic("orders", 4, &[])).await;
        assert_eq!((fourth.id().0, leader_counts(cluster, &logs).await), (4, vec![1; 4]));
        let load = Load::on(cluster, &logs);
        cluster.sleep(seconds(1)).await;
        fourth.wipe();
        cluster.settle().await;
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn r10_a_node_on_an_old_copy_of_its_disk_does_not_cut_the_others_back() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        let backup = a.back_up();
        log.write(3).await;
        [b, c].iter().for_each(|node| node.kill());
        a.restore(&backup);
        [a, b].iter().for_each(|node| node.start());
        log.write(1).await;
        assert_eq!(log.known_end(), Offset(7));
        cluster.verify().await;
    });
}

#[test]
fn c1_a_follower_whose_metadata_log_went_back_is_sent_it_again() {
    for entries in [3, 340] {
        run(Setup::nodes(3).seeds(2), async |cluster| {
            let (log, [a, ..]) = cluster.trio(&[]).await;
            let backup = a.back_up();
            for number in 0..entries {
                cluster.client.create_topic(topic(&format!("t{number}"), 1, &[])).await.unwrap();
            }
            log.write(3).await;
            a.restore(&backup);
            cluster.verify().await;
        });
    }
}

#[test]
fn a_node_is_not_ready_while_its_metadata_lags() {
    run(Setup::nodes(3), async |cluster| {
        let (_, [a, b, _]) = cluster.trio(&[]).await;
        a.stall(&[Queue::Metadata]);
        // The first may be applied from memory, while its write hangs.
        for name in ["one", "two"] {
            crate::admin::create(&mut b.connect().await, topic(name, 1, &[])).await;
        }
        cluster.sleep(seconds(1)).await;
        assert_eq!(a.readiness().unwrap_err(), "the node's metadata is behind the controller's");
        cluster.verify().await;
    });
}

#[test]
fn c2_the_next_disk_can_go_the_moment_that_a_replaced_one_is_ready() {
    run(Setup::nodes(3).seeds(5), async |cluster| {
        for node in &cluster.nodes {
            node.wipe();
            node.start();
            let ready = async {
                while node.readiness().is_err() {
                    cluster.sleep(millis(1)).await;
                }
            };
            crate::harness::promptly("a refill", ready).await;
        }
        cluster.verify().await;
    });
}

#[test]
fn connections_past_the_limit_are_closed_and_the_others_go_on() {
    run(Setup::nodes(1).set("max.connections", "3").seeds(1), async |cluster| {
        let connect = async || cluster.client.connect("n1:9092").await.map_err(|error| error.to_string());
        let mut open = vec![connect().await.unwrap(), connect().await.unwrap(), connect().await.unwrap()];
        assert!(connect().await.is_err());
        assert_eq!(crate::admin::create(&mut open[0], topic("orders", 1, &[])).await.error_code, 0);
        open.pop();
        eventually(connect).await;
    });
}

#[test]
fn without_a_quorum_a_node_serves_only_the_partitions_that_nobody_else_can_lead() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (shared, [a, b, c]) = cluster.trio(&[]).await;
        let own = cluster.create_on("own", &[a], &[]).await;
        shared.write(2).await;
        own.write(2).await;
        [b, c].into_iter().for_each(|node| node.kill());
        cluster.sleep(seconds(10)).await;
        let (mut connection, start) = (a.connect().await, Offset(0));
        assert_eq!(a.state(&shared).await.unwrap().replicas.len(), 3);
        assert_eq!(connection.fetch(&own.partition, start, 0).await.unwrap().records.len(), 2);
        let refused = connection.fetch(&shared.partition, start, 0).await.unwrap_err();
        assert_eq!(refused.code(), Some(ErrorCode::NotLeaderOrFollower));
        cluster.verify().await;
    });
}
