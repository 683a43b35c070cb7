//! Coordinators that die, producers that are replaced, and partitions that vanish, all in mid-transaction.

use std::pin::pin;

use futures_util::join;
use sortie_client::{Role, TransactionalProducer, Transactor};
use sortie_protocol::ErrorCode::*;
use sortie_protocol::Offset;
use sortie_protocol::batch::Outcome::{Abort, Commit};
use sortie_protocol::messages::DeleteTopicsRequest;
use tokio::time::Instant;

use super::{ID, NOTHING, Stage, coded, end, is_held_up, produce, send, setup, staged, written};
use crate::harness::{REPLICATION, seconds};

#[test]
fn t4_a_commit_survives_losing_its_coordinator_between_two_markers() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        it.hold_markers(it.leader);
        let retry = it.copy();
        it.end(Commit).await;
        assert_eq!(it.near.committed_once_stable().await, ["1"]);
        assert_eq!(it.far.committed().await, NOTHING);

        it.coordinator.cut_power();
        let mut successor = it.successor().await.connect().await;
        it.has_committed(&[1]).await;
        assert_eq!(coded(retry.clone().end(&mut successor, Abort).await), Err(InvalidTxnState));
        let mut retry = retry;
        retry.end(&mut successor, Commit).await.unwrap();
        assert_eq!((retry.producer, retry.epoch), (it.copy().producer, it.copy().epoch));
    });
}

/// Holds what the coordinator replicates, but not its reports on the logs that it follows.
fn stall_the_coordinators_logs(it: &Stage) {
    for follower in [it.leader, it.third] {
        it.cluster.world.hold_dialled(it.coordinator, follower, follower, REPLICATION);
    }
}

#[test]
fn t4_a_decision_that_is_not_replicated_has_no_marker_and_no_answer() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        stall_the_coordinators_logs(it);
        is_held_up(pin!(it.copy().end(&mut it.coordinator.connect().await, Commit))).await;
        assert_eq!((it.far.committed().await.len(), it.offset_now().await), (0, Err(UnstableOffsetCommit)));

        it.coordinator.cut_power();
        it.successor().await;
        assert_eq!(it.state().await, "Ongoing");
        it.end(Abort).await;
        it.has_committed(&[]).await;
    });
}

#[test]
fn t4_nothing_is_written_to_a_partition_until_its_place_in_the_transaction_is_replicated() {
    staged(setup(), &[], async |it| {
        stall_the_coordinators_logs(it);
        let mut producer = it.copy();
        if it.by_protocol(true, false) {
            is_held_up(pin!(producer.add_partition(&mut it.coordinator.connect().await, &it.far.partition))).await;
        }
        is_held_up(pin!(produce(&mut producer, it.leader, &it.far, "1"))).await;
        assert_eq!(written(it.leader, &it.far).await, NOTHING);
    });
}

#[test]
fn t4_a_transaction_is_all_or_nothing_whenever_its_coordinator_loses_power() {
    const ROUNDS: u32 = 12;
    staged(setup().seeds(1), &[], async |it| {
        let (cluster, mut committed) = (it.cluster, Vec::new());
        for round in 1..=ROUNDS {
            // An undisturbed transaction shows how long one takes, from the first write to the last marker.
            let (number, began) = (2 * i64::from(round), Instant::now());
            it.write_all(number).await;
            it.end(Commit).await;
            let (length, outcome) = (began.elapsed() * 4 / 3, if round % 3 == 0 { Abort } else { Commit });
            it.reaches("CompleteCommit").await;

            let coordinator = cluster.coordinator(Role::Transaction, ID).await;
            let strike = async {
                cluster.sleep(length * round / ROUNDS).await;
                coordinator.cut_power();
            };
            let transact = async {
                it.write_all(number + 1).await;
                it.end(outcome).await;
            };
            join!(strike, transact);
            committed.push(number);
            committed.extend((outcome == Commit).then_some(number + 1));
            it.has_committed(&committed).await;
            cluster.settle().await;
        }
        assert!(it.producer.retries > 0);
    });
}

#[test]
fn t5_a_producer_that_was_replaced_can_neither_write_nor_commit() {
    staged(setup(), &[], async |it| {
        it.write_far("zombie").await;
        it.write_offset(7).await;
        let mut zombie = it.copy();
        it.hold_markers(it.leader);
        let mut twin = TransactionalProducer::new(&it.cluster.client, Transactor::new(ID, it.protocol, 60_000));
        let mut start = Box::pin(twin.init());
        is_held_up(start.as_mut()).await;
        assert_eq!(it.state().await, "PrepareAbort");
        // The leader has not heard yet, but whatever it takes goes with the abort.
        produce(&mut zombie, it.leader, &it.far, "unaware").await.unwrap();
        it.cluster.heal();
        start.await.unwrap();
        it.producer = twin;
        it.write_all(1).await;

        let (mut coordinator, mut leader) = (it.coordinator.connect().await, it.leader.connect().await);
        assert_eq!(produce(&mut zombie, it.leader, &it.far, "fenced").await, Err(InvalidProducerEpoch));
        assert_eq!(produce(&mut zombie, it.coordinator, &it.near, "fenced").await, Err(InvalidProducerEpoch));
        let offset = zombie.commit_offset(&mut leader, &it.group, &it.near.partition, Offset(8)).await;
        assert_eq!(coded(offset), Err(InvalidProducerEpoch));
        assert_eq!(coded(zombie.add_partition(&mut coordinator, &it.far.partition).await), Err(ProducerFenced));
        assert_eq!(coded(zombie.end(&mut coordinator, Commit).await), Err(ProducerFenced));
        assert_eq!(coded(zombie.end(&mut coordinator, Abort).await), Err(ProducerFenced));
        assert_eq!(coded(zombie.init(&mut coordinator).await), Err(ProducerFenced));
        it.end(Commit).await;
        it.has_committed(&[1]).await;
    });
}

#[test]
fn t5_a_deposed_coordinator_does_nothing_for_a_zombie() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        let (mut zombie, mut deposed) = (it.copy(), it.coordinator.connect().await);
        it.coordinator.pause();
        it.cluster.isolate(it.coordinator);
        it.producer = it.cluster.transactional(ID, it.protocol).await;
        it.write_all(2).await;

        it.coordinator.resume();
        let commit = coded(zombie.end(&mut deposed, Commit).await);
        assert!(matches!(commit, Err(NotCoordinator | CoordinatorNotAvailable)), "{commit:?}");
        let init = coded(Transactor::new(ID, it.protocol, 1000).init(&mut deposed).await);
        assert!(matches!(init, Err(NotCoordinator | CoordinatorNotAvailable)), "{init:?}");
        it.cluster.settle().await;
        it.end(Commit).await;
        it.has_committed(&[2]).await;
    });
}

#[test]
fn c4_a_transaction_ends_without_touching_a_topic_that_was_created_again() {
    staged(setup(), &[], async |it| {
        it.write_near("kept").await;
        it.write_far("deleted").await;
        it.producer.send_offset(&it.group, &it.far.partition, Offset(5)).await.unwrap();
        it.third.kill();
        it.leader.sees(&it.far, |state| state.isr.len() == 2).await;
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![it.far.partition.topic_name()]);
        let deleted = it.leader.connect().await.call_at(5, &delete.with_timeout_ms(30_000)).await.unwrap();
        assert_eq!(deleted.responses[0].error_code, 0);
        it.cluster.forget(&it.far);
        it.far = it.cluster.create_on("far", &[it.leader, it.coordinator], &[]).await;

        it.finish(Commit).await;
        it.cluster.settle().await;
        assert_eq!(it.near.committed().await, ["kept"]);
        let mut leader = it.cluster.coordinator(Role::Group, &it.group.group).await.connect().await;
        assert_eq!(leader.stable_offset(&it.group.group, &it.far.partition).await.unwrap(), None);
        assert_eq!(it.write_far("new").await, Offset(0));
        it.end(Commit).await;
        assert_eq!(it.far.committed_once_stable().await, ["new"]);
    });
}

#[test]
fn a_transaction_whose_marker_is_lost_in_an_unclean_election_is_aborted_and_a_slow_one_is_not() {
    let configs = [("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
    staged(setup().set("replica.lag.time.max.ms", "2000"), &configs, async |it| {
        let first = it.write_far("orphan").await;
        let mut slow = it.cluster.transactional_within(600_000, "slow", it.protocol).await;
        send(&mut slow, &it.far, "slow").await;
        it.cluster.hold(REPLICATION, it.leader, &[it.third, it.coordinator]);
        it.finish(Commit).await;
        it.leader.cut_power();
        let elected = it.third.sees(&it.far, |state| state.leader.is_some_and(|id| id != it.leader.id())).await.leader;
        let elected = it.cluster.node(elected.unwrap());
        elected.leads(&it.far).await;
        assert_eq!(it.far.committed().await, NOTHING);
        let stable = async || elected.connect().await.last_stable_offset(&it.far.partition).await.unwrap();
        assert_eq!(stable().await, first);

        it.cluster.sleep(seconds(45)).await;
        assert_eq!(stable().await, first + 1);
        end(&mut slow, Commit).await;
        assert_eq!(it.far.committed_once_stable().await, ["slow"]);
        it.write_far("next").await;
        it.end(Commit).await;
        assert_eq!(it.far.committed_once_stable().await, ["slow", "next"]);
    });
}

#[test]
fn a_transaction_whose_marker_is_lost_does_not_take_the_outcome_of_the_next() {
    let configs = [("unclean.leader.election.enable", "true"), ("min.insync.replicas", "1")];
    staged(setup().set("replica.lag.time.max.ms", "2000"), &configs, async |it| {
        it.write_far("aborted").await;
        it.cluster.hold(REPLICATION, it.leader, &[it.third, it.coordinator]);
        it.finish(Abort).await;
        it.leader.cut_power();
        // Without a new epoch, nothing tells the next write from one more of the same transaction.
        if it.by_protocol(true, false) {
            it.producer.init().await.unwrap();
        }
        it.write_far("next").await;
        it.end(Commit).await;
        assert_eq!(it.far.committed_once_stable().await, ["next"]);
    });
}
