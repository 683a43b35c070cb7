//! The known ways in which replication loses or exposes records, each staged on purpose.

use std::time::Duration;

use sortie_client::Acks;
use sortie_protocol::{ErrorCode, Offset};
use tokio::time::timeout;

use crate::harness::{CONTROL, Cluster, Load, Log, Node, REPLICATION, Setup, UNSYNCED, millis, run, seconds, topic};

/// Followers that stall leave the ISR soon.
fn impatient() -> Setup {
    Setup::nodes(3).set("replica.lag.time.max.ms", "2000")
}

/// Nor is any node fenced for its silence, so a leader stays one while it is cut off from the controller.
fn never_fencing() -> Setup {
    impatient().set("broker.session.timeout.ms", "600000")
}

/// Goes straight to the leader. A client might wait on a paused node for so long that this one gives up by itself.
async fn write_at(log: &Log, leader: &Node, acks: Acks, count: usize) {
    for _ in 0..count {
        log.offer(leader, acks).await.answer().await.unwrap();
    }
}

/// Commits a record of which only the leader knows that it is committed. It stays so until the links heal.
async fn commit_in_secret(cluster: &Cluster, log: &Log, leader: &Node, followers: &[&Node]) {
    followers.iter().for_each(|follower| cluster.hold(REPLICATION, follower, &[leader]));
    let mut offer = log.offer(leader, Acks::All).await;
    cluster.sleep(millis(300)).await;
    cluster.hold(REPLICATION, leader, followers);
    followers.iter().for_each(|follower| cluster.world.heal(follower, leader));
    offer.answer().await.unwrap();
}

async fn drop_from_isr(cluster: &Cluster, log: &Log, leader: &Node, follower: &Node) {
    cluster.hold(REPLICATION, leader, &[follower]);
    write_at(log, leader, Acks::Leader, 1).await;
    leader.sees(log, |state| !state.isr.contains(&follower.id())).await;
}

fn hold_all_replication(cluster: &Cluster) {
    cluster.nodes.iter().for_each(|node| cluster.hold(REPLICATION, node, &Vec::from_iter(&cluster.nodes)));
}

/// Waits until `witness` knows of a leader other than `old`, and that one knows it too.
async fn successor<'a>(cluster: &'a Cluster, log: &Log, old: &Node, witness: &Node) -> &'a Node {
    let state = witness.sees(log, |state| state.leader.is_some_and(|leader| leader != old.id())).await;
    let leader = cluster.node(state.leader.unwrap());
    leader.leads(log).await;
    leader
}

async fn assert_not_acknowledged(log: &Log, leader: &Node, wait: Duration) {
    let answer = timeout(wait, log.offer(leader, Acks::All).await.answer()).await;
    assert!(!matches!(answer, Ok(Ok(_))), "{leader} acknowledged a write: {answer:?}");
}

#[test]
fn r1_followers_that_restart_before_learning_the_high_watermark_keep_the_record() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        commit_in_secret(cluster, &log, a, &[b, c]).await;
        [a, b, c].iter().for_each(|node| node.cut_power());
        [b, c].iter().for_each(|node| node.start());
        log.write(1).await;
        assert_eq!(log.known_end(), Offset(5));
        cluster.verify().await;
    });
}

#[test]
fn r2_replicas_agree_after_four_leaders_each_kept_its_writes_to_itself() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [mut leader, ..]) = cluster.trio(&[]).await;
        log.write(3).await;
        hold_all_replication(cluster);
        // The third epoch is the longest, so that the fourth leader's log could pass for a prefix of it.
        for writes in [1, 1, 3, 1] {
            write_at(&log, leader, Acks::Leader, writes).await;
            leader.kill();
            let witness = cluster.nodes.iter().find(|node| node.is_running()).unwrap();
            let next = successor(cluster, &log, leader, witness).await;
            leader.serving().await;
            leader = next;
        }
        cluster.verify().await;
    });
}

#[test]
fn r3_an_old_leaders_long_tail_counts_for_nothing() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        cluster.hold(REPLICATION, a, &[b, c]);
        write_at(&log, a, Acks::Leader, 30).await;
        a.cut_power();
        b.leads(&log).await;
        log.write(2).await;

        // With only the diverged replica to lean on, the leader can commit nothing until that has truncated.
        cluster.world.heal_all();
        cluster.hold(REPLICATION, b, &[c]);
        let load = Load::on(cluster, std::slice::from_ref(&log));
        a.serving().await;
        log.write(2).await;
        b.cut_power();
        log.write(2).await;
        cluster.settle().await;
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn r4_records_held_across_two_elections_are_not_appended() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        cluster.hold(REPLICATION, a, &[b, c]);
        write_at(&log, a, Acks::Leader, 1).await;
        a.pause();
        b.leads(&log).await;
        a.resume();
        a.sees(&log, |state| state.leader == Some(b.id())).await;
        b.stop().await;
        c.leads(&log).await;
        cluster.verify().await;
        assert_eq!(log.known_end(), Offset(4));
    });
}

#[test]
fn r4_an_order_to_truncate_that_is_carried_out_two_elections_later_cuts_nothing() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        cluster.hold(REPLICATION, a, &[b, c]);
        write_at(&log, a, Acks::Leader, 1).await;
        a.stop().await;
        b.leads(&log).await;
        log.write(1).await;
        a.serving().await;
        cluster.sleep(seconds(1)).await;

        // `b` tells `a` where to cut, and `a` takes at least half a minute to find that place on its disk.
        a.slow_disk(seconds(60));
        cluster.world.heal_all();
        cluster.sleep(millis(300)).await;
        a.mend();
        b.stop().await;
        a.leads(&log).await;
        log.write(3).await;
        cluster.sleep(seconds(60)).await;
        cluster.verify().await;
    });
}

#[test]
fn r5_a_reader_is_told_of_truncation_after_an_unclean_election_only() {
    for clean in [true, false] {
        run(impatient(), async |cluster| {
            let configs = [("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
            let (log, [a, b, c]) = cluster.trio(&configs).await;
            log.write(3).await;
            if !clean {
                cluster.hold(REPLICATION, a, &[b, c]);
            }
            log.write(2).await;
            let epoch = a.leads(&log).await.leader_epoch;
            a.cut_power();
            let leader = successor(cluster, &log, a, b).await;
            write_at(&log, leader, Acks::Leader, 1).await;
            let end = log.end_of_epoch(&mut leader.connect().await, epoch).await.unwrap();
            assert_eq!(end, Some(Offset(if clean { 5 } else { 3 })));
        });
    }
}

#[test]
fn r6_a_new_leader_does_not_report_its_stale_high_watermark() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        commit_in_secret(cluster, &log, a, &[b, c]).await;
        cluster.hold(REPLICATION, c, &[b]);
        a.cut_power();
        b.leads(&log).await;

        let mut connection = b.connect().await;
        assert!(log.end_offset(&mut connection).await.unwrap_err().is_retriable());
        match connection.fetch(&log.partition, log.known_end(), 0).await {
            Ok(fetched) => assert_eq!(fetched.records, []),
            Err(error) => assert_eq!(error.code(), Some(ErrorCode::OffsetNotAvailable)),
        }
        cluster.verify().await;
    });
}

/// The controller adds `b` to the ISR and the leader is not told. `b` is then the next in line to lead.
async fn add_to_isr_unbeknown_to_the_leader(cluster: &Cluster, silence: Duration) {
    let (log, [a, b, c]) = cluster.trio(&[]).await;
    log.write(3).await;
    drop_from_isr(cluster, &log, a, b).await;
    [b, c].iter().for_each(|node| cluster.hold(CONTROL, node, &[a]));
    cluster.world.heal(a, b);
    c.sees(&log, |state| state.isr.contains(&b.id())).await;
    cluster.sleep(silence).await;

    cluster.hold(REPLICATION, a, &[b]);
    assert_not_acknowledged(&log, a, seconds(1)).await;
    a.kill();
    b.leads(&log).await;
    cluster.verify().await;
}

#[test]
fn r7_a_follower_counts_from_the_moment_that_it_is_proposed() {
    run(never_fencing(), async |cluster| add_to_isr_unbeknown_to_the_leader(cluster, Duration::ZERO).await);
}

#[test]
fn r7_a_follower_counts_until_its_removal_is_confirmed() {
    run(never_fencing(), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        cluster.hold(CONTROL, a, &[c]);
        cluster.world.cut(a, b);
        assert_not_acknowledged(&log, a, seconds(8)).await;
        cluster.verify().await;
    });
}

#[test]
fn r8_a_proposal_that_is_never_answered_is_not_rolled_back() {
    run(never_fencing(), async |cluster| add_to_isr_unbeknown_to_the_leader(cluster, seconds(20)).await);
}

#[test]
fn r9_reaching_a_stale_high_watermark_is_not_enough_to_join_the_isr() {
    run(impatient(), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        // This opens the connection on which `c` will later report to `b` without hearing from it.
        cluster.create_on("other", &[b, c], &[]).await.write(1).await;
        log.write(3).await;
        cluster.sleep(seconds(1)).await;
        c.stop().await;
        commit_in_secret(cluster, &log, a, &[b]).await;
        cluster.hold(REPLICATION, a, &[c]);
        c.serving().await;
        cluster.sleep(seconds(1)).await;
        cluster.hold(REPLICATION, b, &[c]);
        a.kill();
        b.leads(&log).await;

        cluster.sleep(seconds(1)).await;
        assert_eq!(b.leads(&log).await.isr, [b.id()]);
        b.kill();
        cluster.world.heal_all();
        a.start();
        log.write(1).await;
        cluster.verify().await;
    });
}

#[test]
fn r10_a_replica_that_comes_back_empty_is_not_elected() {
    run(impatient(), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        drop_from_isr(cluster, &log, a, c).await;
        log.write(3).await;
        cluster.hold(REPLICATION, a, &[b]);
        b.wipe();
        b.serving().await;
        cluster.sleep(seconds(3)).await;
        a.kill();
        b.sees(&log, |state| state.leader.is_none()).await;
        cluster.sleep(seconds(5)).await;
        assert_eq!(b.state(&log).await.unwrap().leader, None);
        cluster.verify().await;
    });
}

#[test]
fn r11_the_last_replica_standing_commits_nothing_and_may_lose_its_tail() {
    run(impatient(), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[UNSYNCED]).await;
        drop_from_isr(cluster, &log, a, c).await;
        log.write(3).await;
        let committed = log.known_end();
        drop_from_isr(cluster, &log, a, b).await;

        let refusal = log.offer(a, Acks::All).await.answer().await.unwrap_err();
        assert_eq!(refusal.code(), Some(ErrorCode::NotEnoughReplicas));
        let fetched = a.connect().await.fetch(&log.partition, committed, 500).await.unwrap();
        assert_eq!((fetched.records.len(), fetched.high_watermark), (0, committed));
        a.cut_power();
        cluster.verify().await;
    });
}

#[test]
fn r12_an_unsynced_topic_survives_killing_every_node() {
    run(Setup::nodes(3), async |cluster| {
        let logs = cluster.create(topic("orders", 2, &[UNSYNCED])).await;
        let load = Load::on(cluster, &logs);
        cluster.sleep(seconds(2)).await;
        cluster.nodes.iter().for_each(|node| node.kill());
        cluster.settle().await;
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn r13_a_write_that_waits_on_a_deposed_leader_fails_though_the_log_passes_its_offset() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        cluster.hold(REPLICATION, a, &[b, c]);
        let mut waiting = log.offer(a, Acks::All).await;
        cluster.sleep(millis(200)).await;
        a.pause();
        b.leads(&log).await;
        write_at(&log, b, Acks::All, 5).await;
        cluster.settle().await;
        assert_eq!(waiting.answer().await.unwrap_err().code(), Some(ErrorCode::NotLeaderOrFollower));
        cluster.verify().await;
    });
}

#[test]
fn r14_an_isolated_leader_does_not_answer_with_an_old_end_offset() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        log.write(3).await;
        let mut attached = a.connect().await;
        assert_eq!(log.end_offset(&mut attached).await.unwrap(), Offset(3));
        a.pause();
        cluster.isolate(a);
        b.leads(&log).await;
        write_at(&log, b, Acks::All, 2).await;
        a.resume();
        assert!(log.end_offset(&mut attached).await.unwrap_err().is_retriable());

        cluster.sleep(seconds(10)).await;
        let refusal = log.offer(a, Acks::Leader).await.answer().await.unwrap_err();
        assert_eq!(refusal.code(), Some(ErrorCode::NotLeaderOrFollower), "it has resigned");
        cluster.verify().await;
    });
}

#[test]
fn with_two_nodes_down_nothing_is_acknowledged_until_one_returns() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        [b, c].iter().for_each(|node| node.kill());
        assert_not_acknowledged(&log, a, seconds(20)).await;
        c.start();
        log.write(3).await;
        cluster.verify().await;
    });
}
