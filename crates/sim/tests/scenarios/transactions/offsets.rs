//! Offsets that are committed in transactions, while members and coordinators change.

use std::cell::Cell;
use std::pin::pin;

use futures_util::join;
use sortie_client::{Connection, Membership, Role};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::Offset;
use sortie_protocol::batch::Outcome::{Abort, Commit};
use sortie_protocol::messages::leave_group_request::MemberIdentity;
use sortie_protocol::messages::{ConsumerGroupHeartbeatRequest, LeaveGroupRequest, SyncGroupRequest};

use super::{ID, SESSION_MS, Stage, coded, described, end, is_held_up, join_request, setup, staged};
use crate::harness::{REPLICATION, Setup, millis, promptly, seconds};

#[derive(Clone, Copy)]
enum GroupType {
    Classic,
    Consumer,
}

fn with_groups() -> Setup {
    setup().seeds(1).set("group.initial.rebalance.delay.ms", "0")
}

/// Joins a group that has no other member.
async fn join(it: &Stage<'_>, kind: GroupType, name: &'static str) -> Membership {
    let (mut coordinator, group) = (it.leader.connect().await, it.group.group.clone());
    let (member, generation) = match kind {
        GroupType::Classic => {
            let joined = coordinator.call_at(3, &join_request(&it.group)).await.unwrap();
            let sync = SyncGroupRequest::default().with_group_id(group).with_member_id(joined.member_id.clone());
            assert_eq!(
                coordinator.call_at(3, &sync.with_generation_id(joined.generation_id)).await.unwrap().error_code,
                0
            );
            (joined.member_id, joined.generation_id)
        }
        GroupType::Consumer => {
            let request = ConsumerGroupHeartbeatRequest::default()
                .with_group_id(group)
                .with_member_id(name.into())
                .with_rebalance_timeout_ms(SESSION_MS)
                .with_subscribed_topic_names(Some(vec![it.near.partition.topic_name()]))
                .with_topic_partitions(Some(Vec::new()));
            let joined = coordinator.call(&request).await.unwrap();
            assert_eq!(joined.error_code, 0);
            (name.into(), joined.member_epoch)
        }
    };
    Membership { member, generation, ..it.group.clone() }
}

async fn expel(coordinator: &mut Connection, member: &Membership) {
    let members = vec![MemberIdentity::default().with_member_id(member.member.clone())];
    let request = LeaveGroupRequest::default().with_group_id(member.group.clone()).with_members(members);
    assert_eq!(coordinator.call(&request).await.unwrap().members[0].error_code, 0);
}

async fn commit_as(it: &mut Stage<'_>, member: &Membership, offset: i64) -> Result<(), ErrorCode> {
    coded(promptly("TxnOffsetCommit", it.producer.send_offset(member, &it.near.partition, Offset(offset))).await)
}

#[test]
fn t6_a_member_that_slept_through_a_rebalance_cannot_commit_in_a_transaction() {
    for kind in [GroupType::Classic, GroupType::Consumer] {
        staged(with_groups(), &[], async |it| {
            let zombie = join(it, kind, "zombie").await;
            commit_as(it, &zombie, 1).await.unwrap();
            it.end(Commit).await;
            it.cluster.sleep(millis(SESSION_MS as u64) + seconds(1)).await;
            let heir = join(it, kind, "heir").await;

            assert_eq!(commit_as(it, &zombie, 2).await, Err(UnknownMemberId));
            let stale = Membership { generation: zombie.generation, ..heir.clone() };
            assert_eq!(commit_as(it, &stale, 2).await, Err(IllegalGeneration));
            it.finish(Commit).await;
            assert_eq!(it.offset().await, Some(1));
            // Older clients name no member.
            for (member, offset) in [(heir, 3), (it.group.clone(), 4)] {
                commit_as(it, &member, offset).await.unwrap();
                it.end(Commit).await;
                assert_eq!(it.offset().await, Some(offset));
            }
        });
    }
}

#[test]
fn t6_a_member_that_is_replaced_while_its_commit_is_verified_is_refused() {
    for kind in [GroupType::Classic, GroupType::Consumer] {
        staged(with_groups(), &[], async |it| {
            let zombie = join(it, kind, "zombie").await;
            commit_as(it, &zombie, 1).await.unwrap();
            it.finish(Commit).await;
            it.hold_answers();
            let (mut producer, partition) =
                (it.cluster.transactional(ID, it.protocol).await, it.near.partition.clone());
            {
                let mut commit = pin!(producer.send_offset(&zombie, &partition, Offset(2)));
                is_held_up(commit.as_mut()).await;
                expel(&mut it.leader.connect().await, &zombie).await;
                join(it, kind, "heir").await;
                assert_eq!(it.offset_now().await, Ok(Some(1)));
                it.cluster.heal();
                assert_eq!(coded(commit.await), Err(UnknownMemberId));
            }
            end(&mut producer, Commit).await;
            it.reaches("CompleteCommit").await;
            assert_eq!(it.offset().await, Some(1));
        });
    }
}

#[test]
fn t7_a_new_owner_gets_no_offset_until_the_old_owners_marker_is_in() {
    for (kind, outcome) in [(GroupType::Classic, Commit), (GroupType::Consumer, Commit), (GroupType::Classic, Abort)] {
        staged(with_groups(), &[], async |it| {
            it.write_offset(1).await;
            it.finish(Commit).await;
            let old = join(it, kind, "old").await;
            commit_as(it, &old, 2).await.unwrap();
            it.hold_markers(it.leader);
            it.end(outcome).await;
            expel(&mut it.leader.connect().await, &old).await;
            join(it, kind, "new").await;

            assert_eq!(it.offset_now().await, Err(UnstableOffsetCommit));
            it.cluster.heal();
            assert_eq!(it.offset().await, Some(if outcome == Commit { 2 } else { 1 }));
        });
    }
}

#[test]
fn t7_a_pending_offset_stays_hidden_through_a_failover_and_while_its_marker_is_not_replicated() {
    staged(setup(), &[], async |it| {
        it.write_offset(1).await;
        it.finish(Commit).await;
        it.write_offset(2).await;
        it.leader.cut_power();
        let mut answers = Vec::new();
        while answers.last() != Some(&Err(UnstableOffsetCommit)) {
            answers.push(it.offset_now().await);
            assert!(answers.last().unwrap().is_err() && answers.len() < 1000, "{answers:?}");
            it.cluster.sleep(millis(20)).await;
        }

        it.cluster.settle().await;
        it.cluster.sleep(seconds(10)).await;
        assert_eq!(it.cluster.coordinator(Role::Group, &it.group.group).await.id(), it.leader.id());
        assert_eq!(it.offset_now().await, Err(UnstableOffsetCommit));
        for follower in [it.coordinator, it.third] {
            it.cluster.world.hold_dialled(it.leader, follower, follower, REPLICATION);
        }
        it.end(Commit).await;
        it.cluster.sleep(millis(300)).await;
        assert!(it.offset_now().await.is_err());
        it.cluster.heal();
        assert_eq!(it.offset().await, Some(2));
    });
}

#[test]
fn t8_neither_coordinator_answers_from_less_than_its_whole_log_through_failovers() {
    staged(setup().seeds(1), &[], async |it| {
        it.write_offset(0).await;
        it.end(Commit).await;
        let mut producer = it.cluster.transactional(ID, it.protocol).await;
        let (it, cluster, done, committed) = (&*it, it.cluster, Cell::new(false), Cell::new(0));
        let epoch = Cell::new(producer.transactor.epoch.0);
        // The odd offsets are aborted.
        let transact = async {
            for offset in (1..).take_while(|_| !done.get()) {
                let send = producer.send_offset(&it.group, &it.near.partition, Offset(offset));
                promptly("TxnOffsetCommit", send).await.unwrap();
                end(&mut producer, if offset % 2 == 0 { Commit } else { Abort }).await;
                committed.set(offset - offset % 2);
                epoch.set(producer.transactor.epoch.0);
                cluster.sleep(millis(100)).await;
            }
        };
        let watch_the_offset = async {
            let mut answers = 0;
            while !done.get() {
                let floor = committed.get();
                if let Ok(offset) = it.offset_now().await {
                    assert!(offset.is_some_and(|it| it >= floor && it % 2 == 0), "{offset:?} after {floor}");
                    answers += 1;
                }
                cluster.sleep(millis(20)).await;
            }
            assert!(answers > 20 && committed.get() > 10, "{answers} answers, and {committed:?} committed");
        };
        let watch_the_epoch = async {
            while !done.get() {
                let floor = epoch.get();
                assert!(described(cluster, ID).await.unwrap().producer_epoch >= floor);
                cluster.sleep(millis(50)).await;
            }
        };
        let faults = async {
            for round in 0..5 {
                cluster.sleep(seconds(1)).await;
                let of_group = cluster.coordinator(Role::Group, &it.group.group).await;
                let of_producer = cluster.coordinator(Role::Transaction, ID).await;
                match round {
                    0 => of_group.kill(),
                    1 => of_producer.cut_power(),
                    2 => cluster.isolate(of_group),
                    3 => cluster.isolate(of_producer),
                    _ => cluster.nodes.iter().for_each(|node| node.cut_power()),
                }
                cluster.sleep(seconds(5)).await;
                cluster.settle().await;
            }
            cluster.sleep(seconds(1)).await;
            done.set(true);
        };
        join!(transact, watch_the_offset, watch_the_epoch, faults);
        assert_eq!(it.offset().await, Some(committed.get()));
    });
}
