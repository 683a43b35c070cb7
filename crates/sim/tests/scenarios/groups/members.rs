//! Joining, committing and failover.

use std::cell::Cell;

use sortie_protocol::messages::{CreateTopicsRequest, DeleteTopicsRequest};
use tokio::join;

use super::*;
use crate::harness::{CONTROL, REPLICATION, Setup, millis, run};

#[test]
fn a_group_forms_commits_and_shrinks_at_every_version() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let template = Member::first(cluster).await;
        for version in 0..=NEWEST {
            let mut a = Member { version, group: GroupId(format!("v{version}").into()), ..template.another() };
            let mut b = a.another();
            assert_eq!(join!(a.enter(), b.enter()), (1, 1));
            assert_eq!((a.heartbeat().await, a.fetch().await), (Ok(()), Ok(-1)));

            let positions = vec![position(0, 7, "note"), position(1, 7, &"x".repeat(4097)), position(2, 7, "")];
            let outcomes = a.commit_all(positions).await.unwrap();
            assert_eq!(outcomes, [Ok(()), Err(OffsetMetadataTooLarge), Err(UnknownTopicOrPartition)]);
            let stored = (7, if version >= 6 { 4 } else { -1 }, "note".to_owned());
            assert_eq!(b.fetch_of(Some(vec![0, 1])).await.unwrap(), [stored.clone(), (-1, -1, String::new())]);
            if version >= 2 {
                assert_eq!(b.fetch_of(None).await.unwrap(), [stored]);
            }

            assert_eq!((b.leave().await, b.leave().await), (Ok(()), Err(UnknownMemberId)));
            assert_eq!((a.heartbeat().await, b.commit(8).await), (Err(RebalanceInProgress), Err(UnknownMemberId)));
            assert_eq!(a.enter().await, 2);

            b.group = GroupId("nobody's".into());
            let coordinator = b.connect().await;
            assert_eq!(b.commit(1).await, Err(if version >= 9 { GroupIdNotFound } else { IllegalGeneration }));
            b.connection = Some(others(cluster, coordinator)[0].connect().await);
            assert_eq!([b.heartbeat().await, b.leave().await, b.commit(1).await], [Err(NotCoordinator); 3]);
            assert_eq!((b.fetch().await, b.join().await.err()), (Err(NotCoordinator), Some(NotCoordinator)));
        }
    });
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_its_twin_is_fenced() {
    run(Setup::nodes(3), async |cluster| {
        let mut old = Member { instance: Some("pod-0".into()), ..Member::first(cluster).await };
        old.enter().await;
        let mut new = old.another();
        let coordinator = new.connect().await;
        let joined = new.join().await.unwrap();
        assert!(joined.generation_id == 1 && joined.skip_assignment);
        assert_eq!(new.sync(&joined).await.unwrap(), old.id, "it has its predecessor's assignment");

        coordinator.cut_power();
        join!(old.connect(), new.connect());
        assert_eq!((old.commit(1).await, new.commit(2).await), (Err(FencedInstanceId), Ok(())));
        let mut operator = Member { connection: old.connection.take(), ..old.another() };
        assert_eq!((operator.leave().await, new.heartbeat().await), (Ok(()), Err(UnknownMemberId)));
    });
}

#[test]
fn t6_a_group_outlives_its_coordinator_and_no_generation_comes_twice() {
    run(Setup::nodes(3), async |cluster| {
        let mut a = Member::first(cluster).await;
        let mut b = a.another();
        join!(a.enter(), b.enter());
        a.connect().await.cut_power();
        join!(a.connect(), b.connect());
        for _ in 0..20 {
            assert_eq!((a.heartbeat().await, b.heartbeat().await), (Ok(()), Ok(())));
            cluster.sleep(seconds(1)).await;
        }

        cluster.settle().await;
        b.connect().await;
        b.leave().await.unwrap();
        let coordinator = a.connect().await;
        assert_eq!(a.join().await.unwrap().generation_id, 2);
        coordinator.cut_power();
        assert_eq!(a.enter().await, 3);
    });
}

#[test]
fn t8_offsets_never_go_back_through_failovers() {
    run(Setup::nodes(3), async |cluster| {
        let mut member = Member::first(cluster).await;
        let mut watcher = member.another();
        let done = Cell::new(false);
        let commit_and_fetch = async {
            let (mut sent, mut known) = (-1, -1);
            member.connect().await;
            while !done.get() {
                sent += 1;
                // Bulky, so that the log is soon loaded in several pieces.
                match member.commit_all(vec![position(0, sent, &"x".repeat(4000))]).await.as_deref() {
                    Ok([Ok(())]) => known = sent,
                    Ok([Err(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress)]) | Err(_) => {
                        member.connect().await;
                    }
                    other => panic!("{other:?}"),
                }
                if let Ok(fetched) = member.fetch().await {
                    assert!((known..=sent).contains(&fetched), "{fetched} is outside {known}..={sent}");
                    known = fetched;
                }
                cluster.sleep(millis(10)).await;
            }
            assert!(known > 100, "only {known} commits got through");
        };
        let faults = async {
            for round in 0..5 {
                cluster.sleep(seconds(1)).await;
                let coordinator = watcher.connect().await;
                match round {
                    0 => coordinator.kill(),
                    1 => coordinator.stop().await,
                    2 => cluster.isolate(coordinator),
                    3 => coordinator.cut_power(),
                    _ => cluster.nodes.iter().for_each(|node| node.cut_power()),
                }
                cluster.sleep(seconds(5)).await;
                cluster.settle().await;
            }
            cluster.sleep(seconds(1)).await;
            done.set(true);
        };
        join!(commit_and_fetch, faults);
    });
}

#[test]
fn t8_an_offset_that_is_not_replicated_is_not_shown() {
    run(Setup::nodes(3), async |cluster| {
        let mut writer = Member::first(cluster).await;
        // Old enough not to ask for a confirmation of leadership.
        let mut reader = Member { version: 6, ..writer.another() };
        let (coordinator, _) = join!(writer.connect(), reader.connect());
        writer.commit(1).await.unwrap();
        cluster.hold(REPLICATION, coordinator, &others(cluster, coordinator));
        let read_meanwhile = async {
            cluster.sleep(millis(100)).await;
            reader.fetch().await
        };
        assert_eq!(
            join!(writer.commit(2), read_meanwhile),
            (Err(CoordinatorNotAvailable), Err(CoordinatorNotAvailable))
        );
        cluster.isolate(coordinator);
        coordinator.cut_power();
        reader.connect().await;
        assert_eq!(reader.fetch().await, Ok(1));
    });
}

#[test]
fn with_too_few_replicas_members_stay_and_commits_wait_their_turn() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let mut member = Member::first(cluster).await;
        member.enter().await;
        let coordinator = member.connect().await;
        cluster.hold(REPLICATION, coordinator, &others(cluster, coordinator));
        for offset in 0..15 {
            assert_eq!((member.commit(offset).await, member.heartbeat().await), (Err(CoordinatorNotAvailable), Ok(())));
            cluster.sleep(seconds(1)).await;
        }
        cluster.world.heal_all();
        eventually(async || member.commit(20).await.map_err(|error| error.to_string())).await;
        assert_eq!(member.fetch().await, Ok(20));
    });
}

#[test]
fn r14_a_deposed_coordinator_gives_no_stable_offset() {
    run(Setup::nodes(3), async |cluster| {
        let mut stranded = Member::first(cluster).await;
        let coordinator = stranded.connect().await;
        stranded.commit(1).await.unwrap();
        cluster.isolate(coordinator);
        let mut other = stranded.another();
        other.connect().await;
        other.commit(2).await.unwrap();
        assert!(matches!(stranded.fetch().await, Err(NotCoordinator | CoordinatorNotAvailable)));
        let is_sent_away =
            async || stranded.heartbeat().await.err().filter(|&error| error == NotCoordinator).ok_or("no".into());
        eventually(is_sent_away).await;
    });
}

#[test]
fn c4_a_topic_that_is_created_again_has_no_offsets() {
    run(Setup::nodes(3), async |cluster| {
        let mut member = Member { version: 9, ..Member::first(cluster).await };
        let coordinator = member.connect().await;
        member.commit(7).await.unwrap();
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(TOPIC)]).with_timeout_ms(5000);
        let deleted = others(cluster, coordinator)[0].connect().await.call_at(5, &delete).await.unwrap();
        outcome(deleted.responses[0].error_code).unwrap();
        let new_id = create_topic(cluster).await;
        assert_eq!((member.fetch().await, member.fetch_of(None).await), (Ok(-1), Ok(vec![])));

        member.version = NEWEST;
        assert_eq!((member.commit(8).await, member.fetch().await), (Err(UnknownTopicId), Err(UnknownTopicId)));
        member.topic_id = new_id;
        coordinator.cut_power();
        member.connect().await;
        assert_eq!((member.fetch().await, member.commit(1).await, member.fetch().await), (Ok(-1), Ok(()), Ok(1)));
    });
}

#[test]
fn c4_a_commit_for_a_topic_that_is_created_again_is_not_lost_with_the_old_one() {
    let setup = Setup::nodes(3).set("broker.session.timeout.ms", "20000");
    run(setup, async |cluster| {
        let mut member = Member { version: 9, ..Member::first(cluster).await };
        let controller = cluster.controller().await;
        let mut coordinator = member.connect().await;
        while coordinator.id() == controller.id() {
            member.group = GroupId(format!("{}+", member.group.as_str()).into());
            coordinator = member.connect().await;
        }
        let mut admin = controller.connect().await;
        // The coordinator hears of it a little late, and then too late.
        for (offset, delay, expected) in [(7, millis(100), Ok(())), (8, seconds(3), Err(CoordinatorNotAvailable))] {
            cluster.hold(CONTROL, controller, &[coordinator]);
            let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(TOPIC)]).with_timeout_ms(5000);
            outcome(admin.call_at(5, &delete).await.unwrap().responses[0].error_code).unwrap();
            let create = CreateTopicsRequest::default().with_topics(vec![topic(TOPIC, 2, &[])]).with_timeout_ms(5000);
            outcome(admin.call_at(7, &create).await.unwrap().topics[0].error_code).unwrap();
            let heal = async {
                cluster.sleep(delay).await;
                cluster.world.heal_all();
            };
            assert_eq!(join!(member.commit(offset), heal).0, expected);
            cluster.settle().await;
            member.connect().await;
            assert_eq!(member.fetch().await, Ok(expected.map_or(-1, |()| offset)));
        }
    });
}
