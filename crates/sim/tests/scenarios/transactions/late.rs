//! Writes, ends and markers that arrive after their transaction is over.

use std::pin::pin;

use sortie_client::Protocol;
use sortie_protocol::ErrorCode::*;
use sortie_protocol::Offset;
use sortie_protocol::batch::Outcome::{Abort, Commit};

use super::{NOTHING, coded, group_at, is_held_up, join_request, opposite, produce, setup, staged, whole, written};
use crate::harness::{TRANSACTIONS, millis, seconds};

#[test]
fn t1_a_write_that_arrives_after_the_abort_is_refused() {
    staged(setup(), &[], async |it| {
        it.write_near("1").await;
        it.write_offset(1).await;
        it.producer.add_partition(&it.far.partition).await.unwrap();
        let mut late = it.copy();
        it.finish(Abort).await;

        let refusal = it.by_protocol(TransactionAbortable, InvalidProducerEpoch);
        assert_eq!(produce(&mut late, it.leader, &it.far, "1").await, Err(refusal));
        let mut leader = it.leader.connect().await;
        assert_eq!(
            coded(late.commit_offset(&mut leader, &it.group, &it.near.partition, Offset(1)).await),
            Err(refusal)
        );
        assert_eq!(written(it.leader, &it.far).await, NOTHING);
        assert_eq!((it.state().await.as_str(), it.offset_now().await), ("CompleteAbort", Ok(None)));
    });
}

#[test]
fn t1_a_write_is_refused_if_the_abort_overtakes_the_coordinators_consent() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        it.finish(Commit).await;
        it.producer.add_partition(&it.far.partition).await.unwrap();
        it.hold_answers();
        let (mut late, far) = (it.copy(), it.far.clone());
        let mut write = pin!(produce(&mut late, it.leader, &far, "2"));
        is_held_up(write.as_mut()).await;
        assert_eq!(it.reaches("Ongoing").await.topics.len(), 1);
        it.finish(Abort).await;

        it.cluster.heal();
        assert_eq!(write.await, Err(it.by_protocol(InvalidTxnState, InvalidProducerEpoch)));
        assert_eq!(written(it.leader, &it.far).await, ["1"]);
        it.write_all(3).await;
        it.end(Commit).await;
        it.has_committed(&[1, 3]).await;
    });
}

#[test]
fn t1_an_offset_is_refused_if_the_abort_overtakes_the_coordinators_consent() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        it.finish(Commit).await;
        let (late, group, partition) = (it.copy(), it.group.clone(), it.near.partition.clone());
        if it.protocol == Protocol::Older {
            late.add_group(&mut it.coordinator.connect().await, &group.group).await.unwrap();
            // The connection that ends a transaction must be no older than the one that opened it.
            drop(it.producer.take_connection(&it.producer.coordinator()).await);
        }
        it.hold_answers();
        let mut leader = it.leader.connect().await;
        let mut commit = pin!(late.commit_offset(&mut leader, &group, &partition, Offset(2)));
        is_held_up(commit.as_mut()).await;
        it.reaches("Ongoing").await;
        it.finish(Abort).await;

        it.cluster.heal();
        assert_eq!(coded(commit.await), Err(it.by_protocol(InvalidTxnState, InvalidProducerEpoch)));
        assert_eq!(it.offset_now().await, Ok(Some(1)));
    });
}

#[test]
fn t2_a_late_end_does_not_end_the_next_transaction() {
    staged(setup(), &[], async |it| {
        for (first, outcome) in [(1, Commit), (3, Abort)] {
            it.write_all(first).await;
            // The producer gives up on this connection, with its request still on the way, and tries another.
            let (mut late, mut old) =
                (it.copy(), it.producer.take_connection(&it.producer.coordinator()).await.unwrap());
            it.end(outcome).await;
            it.write_near(&(first + 1).to_string()).await;

            assert_eq!(coded(late.end(&mut old, outcome).await), Err(it.by_protocol(NotCoordinator, ProducerFenced)));
            assert_eq!(it.state().await, "Ongoing");
            it.write_far(&(first + 1).to_string()).await;
            it.write_offset(first + 1).await;
            it.end(opposite(outcome)).await;
        }
        it.has_committed(&[1, 4]).await;
    });
}

#[test]
fn t2_a_late_end_does_not_end_the_next_transaction_at_a_new_coordinator() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        let (mut late, mut old) = (it.copy(), [it.leader.connect().await, it.third.connect().await]);
        it.end(Commit).await;
        it.write_all(2).await;
        it.coordinator.kill();

        let old = &mut old[usize::from(it.successor().await.id() == it.third.id())];
        assert_eq!(coded(late.end(old, Commit).await), Err(it.by_protocol(NotCoordinator, ProducerFenced)));
        assert_eq!(it.state().await, "Ongoing");
        it.end(Abort).await;
        it.has_committed(&[1]).await;
    });
}

#[test]
fn t2_an_end_that_is_queued_on_a_closed_connection_is_dropped() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        // A group's first member waits three seconds for others, and so does whatever is behind it on its connection.
        let slow = join_request(&group_at(it.cluster, |node| node.id() == it.coordinator.id()).await.0);
        // This one is newer than the producer's own, so its age does not give it away.
        let (mut late, mut closed) = (it.copy(), it.coordinator.connect().await);
        closed.send_at(3, &slow).await.unwrap();
        is_held_up(pin!(late.end(&mut closed, Commit))).await;
        drop(closed);
        it.cluster.sleep(millis(300)).await;
        assert_eq!(it.state().await, "Ongoing");
        it.end(Commit).await;

        it.write_all(2).await;
        it.cluster.sleep(seconds(5)).await;
        assert_eq!(it.state().await, "Ongoing");
        it.end(Abort).await;
        it.has_committed(&[1]).await;
    });
}

#[test]
fn t2_a_late_offset_does_not_join_the_next_transaction() {
    staged(setup(), &[], async |it| {
        let (late, mut old) = (it.copy(), it.leader.connect().await);
        it.write_all(1).await;
        it.end(Commit).await;
        it.write_all(2).await;

        let answer = late.commit_offset(&mut old, &it.group, &it.near.partition, Offset(1)).await;
        assert_eq!(coded(answer), Err(it.by_protocol(NotCoordinator, InvalidProducerEpoch)));
        it.end(Commit).await;
        it.has_committed(&[1, 2]).await;
    });
}

/// The older protocol gives no way to tell, which is the limit that `docs/guarantees.md` states.
#[test]
fn t2_a_late_write_joins_the_next_transaction_only_under_the_older_protocol() {
    staged(setup(), &[], async |it| {
        it.write_far("first").await;
        let mut late = it.copy();
        it.finish(Abort).await;
        it.write_near("second").await;
        it.producer.add_partition(&it.far.partition).await.unwrap();

        let answer = produce(&mut late, it.leader, &it.far, "late").await;
        assert_eq!(answer, it.by_protocol(Ok(Offset(2)), Err(InvalidProducerEpoch)));
        it.end(Commit).await;
        assert_eq!(it.far.committed_once_stable().await, it.by_protocol(vec!["late"], vec![]));
    });
}

#[test]
fn t3_a_marker_that_is_sent_again_is_accepted_and_changes_nothing() {
    staged(setup(), &[], async |it| {
        it.write_all(1).await;
        it.finish(Abort).await;
        it.write_all(2).await;
        it.cluster.world.hold_dialled(it.leader, it.coordinator, it.coordinator, TRANSACTIONS);
        it.finish(Commit).await;

        let markers = whole(it.leader, &it.far).await.markers;
        assert_eq!(Vec::from_iter(markers.iter().map(|(_, marker)| marker.outcome)), [Abort, Commit, Commit]);
        it.write_all(3).await;
        it.end(Abort).await;
        it.has_committed(&[2]).await;
    });
}

#[test]
fn t3_a_late_copy_of_a_marker_does_not_end_the_next_transaction() {
    for (outcome, is_deposed) in [(Commit, false), (Abort, false), (Commit, true)] {
        staged(setup().seeds(1), &[], async |it| {
            it.write_all(1).await;
            it.finish(Commit).await;
            it.write_all(2).await;
            it.cluster.world.hold_dialled(it.coordinator, it.leader, it.coordinator, TRANSACTIONS);
            it.end(outcome).await;
            it.cluster.sleep(seconds(1)).await;
            assert_eq!(it.state().await, format!("Prepare{outcome:?}"));
            if is_deposed {
                it.coordinator.kill();
            }
            it.reaches(&format!("Complete{outcome:?}")).await;
            let first = it.write_far("3").await;
            it.write_offset(3).await;

            it.cluster.heal();
            it.cluster.sleep(seconds(1)).await;
            if it.protocol == Protocol::Older && !is_deposed {
                assert_eq!(it.cluster.world.logged("is too late"), 2, "both copies have arrived");
            }
            let fetched = it.leader.connect().await.fetch(&it.far.partition, first, 0).await.unwrap();
            assert_eq!((fetched.last_stable_offset, fetched.high_watermark), (first, first + 1));
            assert_eq!(it.offset_now().await, Err(UnstableOffsetCommit));
            it.write_near("3").await;
            it.end(opposite(outcome)).await;
            it.has_committed(if outcome == Commit { &[1, 2] } else { &[1, 3] }).await;
        });
    }
}
