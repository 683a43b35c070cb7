//! Between the two protocols.

use bytes::{Buf, BufMut};
use sortie_config::Migration;
use sortie_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, TopicName, consumer_protocol_assignment,
    consumer_protocol_subscription,
};
use sortie_protocol::wire::{Decodable, Encodable};

use super::*;

fn embedded(message: &impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(3);
    message.encode(&mut bytes, 3).unwrap();
    bytes.into()
}

/// A cooperative reader of "t".
pub(super) fn guest<'a>(id: &'a str, owned: &[i32]) -> Join<'a> {
    let owned = consumer_protocol_subscription::TopicPartition::default()
        .with_topic(TopicName("t".into()))
        .with_partitions(owned.to_vec());
    let subscription =
        ConsumerProtocolSubscription::default().with_topics(vec!["t".into()]).with_owned_partitions(vec![owned]);
    Join { protocols: vec![Protocol { name: "range".into(), metadata: embedded(&subscription) }], ..member(id) }
}

fn assignment(indexes: &[i32]) -> ConsumerProtocolAssignment {
    let partitions = consumer_protocol_assignment::TopicPartition::default().with_topic(TopicName("t".into()));
    ConsumerProtocolAssignment::default().with_assigned_partitions(vec![partitions.with_partitions(indexes.to_vec())])
}

impl Bench {
    /// A stable classic group in generation 1, of one member.
    fn classic(settings: Settings, join: Join, assignment: &ConsumerProtocolAssignment) -> (Self, String) {
        let mut bench = Self::consumers(Settings { group_initial_rebalance_delay: Duration::ZERO, ..settings });
        let id = joined(bench.join(join).unwrap()).member_id;
        let bytes = embedded(assignment);
        let sync = SyncUp { who: who(&id), generation: 1, assignments: vec![(&id, &bytes)], ..SyncUp::default() };
        bench.step(|machine, step| machine.sync(GROUP, sync, step)).unwrap();
        (bench, id)
    }

    pub(super) fn synced(&mut self, id: &str, generation: i32) -> Result<Vec<i32>, ErrorCode> {
        let mut bytes = answer(self.sync(id, generation, &[])?)?.assignment;
        let version = bytes.get_i16();
        let topics = ConsumerProtocolAssignment::decode(&mut bytes, version).unwrap().assigned_partitions;
        Ok(topics.into_iter().flat_map(|topic| topic.partitions).collect())
    }
}

#[test]
fn what_a_cooperative_member_has_yet_to_give_up_is_still_its_own_after_an_upgrade() {
    let all = [0, 1, 2, 3];
    for has_rejoined in [false, true] {
        let (mut bench, old) = Bench::classic(Settings::default(), guest("", &all), &assignment(&[0]));
        if has_rejoined {
            joined(bench.join(guest(&old, &all)).unwrap());
        }
        let (epoch, assigned) = bench.told(joining("new"));
        bench.fail_over();
        assert_eq!((assigned, bench.told(idle("new", epoch))), (Some(vec![]), (epoch, None)));
        assert_eq!(joined(bench.join(guest(&old, &[])).unwrap()).number, epoch);
        assert_eq!(bench.told(idle("new", epoch)).1.unwrap().len(), 2);
    }
}

#[test]
fn members_that_wait_for_a_classic_rebalance_are_told_to_ask_again() {
    let (mut bench, old) = Bench::classic(Settings::default(), guest("", &[]), &assignment(&[0, 1, 2, 3]));
    let waiting = bench.join(guest("", &[])).unwrap();
    bench.told(joining("new"));
    assert_eq!((answer(waiting), bench.heartbeat(&old, 1)), (Err(RebalanceInProgress), Err(RebalanceInProgress)));
}

#[test]
fn an_upgrade_that_is_refused_leaves_the_group_as_it_was() {
    let (plain, defaults) = (assignment(&[0]), Settings::default);
    let custom = plain.clone().with_user_data(Some("tasks".into()));
    for (settings, join, assignment, error) in [
        (Settings { consumer_migration: Migration::Downgrade, ..defaults() }, guest("", &[]), &plain, GroupIdNotFound),
        (Settings { consumer_max_size: 1, ..defaults() }, guest("", &[]), &plain, GroupMaxSizeReached),
        (defaults(), Join { protocol_type: "connect", ..guest("", &[]) }, &plain, GroupIdNotFound),
        (defaults(), newcomer(), &plain, GroupIdNotFound),
        (defaults(), guest("", &[]), &custom, GroupIdNotFound),
    ] {
        let (mut bench, old) = Bench::classic(settings, join, assignment);
        bench.assert_refused(joining("new"), error);
        assert_eq!(bench.heartbeat(&old, 1), Ok(()));
    }
}

#[test]
fn the_policy_decides_whether_guests_are_admitted_and_whether_they_get_their_protocol_back() {
    use Migration::*;
    for (consumer_migration, kind) in
        [(Downgrade, Some(Kind::Classic)), (Upgrade, Some(Kind::Consumer)), (Disabled, None)]
    {
        let mut bench = Bench::consumers(Settings { consumer_migration, ..Settings::default() });
        bench.told(joining("new"));
        let (Some(kind), Ok(pending)) = (kind, bench.join(guest("", &[]))) else {
            assert_eq!((kind, bench.join(guest("", &[])).err()), (None, Some(InconsistentGroupProtocol)));
            continue;
        };
        let old = joined(pending).member_id;
        bench.told(idle("new", -1));
        bench.fail_over();
        assert_eq!((bench.machine.list(|_| true)[0].kind, bench.heartbeat(&old, 3)), (kind, Err(RebalanceInProgress)));
        assert_eq!(joined(bench.join(guest(&old, &[])).unwrap()).number, 4);
    }
}

#[test]
fn a_static_member_changes_protocol_both_ways_and_only_the_way_back_takes_a_rebalance() {
    let restart = || Join { who: instance("i").who, ..guest("", &[]) };
    let (mut bench, _) = Bench::classic(Settings::default(), restart(), &assignment(&[0, 1, 2, 3]));
    assert_eq!(bench.told(on("i", joining("new"))), (1, Some(vec![0, 1, 2, 3])));
    bench.told(on("i", idle("new", -2)));
    let back = joined(bench.join(restart()).unwrap());
    bench.fail_over();
    assert_eq!((back.number, bench.synced(&back.member_id, 1)), (1, Err(RebalanceInProgress)));
    assert_eq!(
        joined(
            bench.join(Join { who: Identity { member_id: &back.member_id, ..restart().who }, ..restart() }).unwrap()
        )
        .leader,
        back.member_id
    );
}

#[test]
fn an_upgrade_assigns_what_the_classic_leader_had_not_noticed() {
    let join = Join { who: instance("i").who, ..guest("", &[]) };
    let (mut bench, _) = Bench::classic(Settings::default(), join, &assignment(&[0, 1]));
    assert_eq!(bench.told(on("i", joining("new"))), (2, Some(vec![0, 1, 2, 3])));
}

#[test]
fn t6_a_late_join_of_a_guest_releases_nothing() {
    let (mut bench, old) = Bench::classic(Settings::default(), guest("", &[]), &assignment(&[0, 1, 2, 3]));
    let (epoch, _) = bench.told(joining("new"));
    joined(
        bench
            .join(Join { connected_at: *CONNECTED_AT + Duration::from_secs(1), ..guest(&old, &[0, 1, 2, 3]) })
            .unwrap(),
    );
    assert_eq!(bench.join(guest(&old, &[])).err(), Some(crate::SUPERSEDED));
    assert_eq!(bench.told(idle("new", epoch)), (epoch, None));
}

#[test]
fn a_guest_that_does_not_join_or_sync_in_time_is_dropped() {
    for has_joined in [false, true] {
        let (mut bench, old) = Bench::classic(Settings::default(), guest("", &[]), &assignment(&[0, 1, 2, 3]));
        bench.told(joining("new"));
        let generation = if has_joined { joined(bench.join(guest(&old, &[])).unwrap()).number } else { 1 };
        bench.advance_alive(REBALANCE - 1, generation, &[&old]);
        assert_eq!(bench.group().members.len(), 2);
        bench.advance(1);
        assert_eq!(bench.told(idle("new", 2)), (3, Some(vec![0, 1, 2, 3])));
        assert_eq!(bench.join(guest(&old, &[0])).err(), Some(UnknownMemberId));
    }
}

#[test]
fn an_empty_group_takes_either_protocol_and_keeps_its_offsets_and_history() {
    let mut bench = Bench::consumers(Settings::default());
    bench.commit(who(""), -1, 7).unwrap();
    bench.told(joining("new"));
    bench.told(idle("new", -1));
    assert_eq!(bench.join(member("unknown")).err(), Some(UnknownMemberId));
    assert_eq!(bench.group().epoch, 3);

    let pending = bench.join(newcomer()).unwrap();
    bench.advance(3);
    bench.sync(&joined(pending).member_id, 1, &[]).unwrap();
    let endings = bench.machine.rebalances(GROUP).unwrap().into_iter().map(|it| it.ending.unwrap());
    let endings = Vec::from_iter(endings.map(|it| (it.kind, it.generation, it.took.as_secs())));
    assert_eq!(endings, [(Kind::Consumer, 2, 0), (Kind::Consumer, 3, 0), (Kind::Classic, 1, 3)]);
    bench.fail_over();
    assert_eq!((bench.machine.describe(GROUP).unwrap().state, bench.offset(TOPIC)), (State::Stable, Some(7)));
}

#[test]
fn a_guest_that_is_behind_at_a_downgrade_may_commit_until_the_next_generation() {
    let (mut bench, old) = Bench::classic(Settings::default(), guest("", &[]), &assignment(&[0, 1, 2, 3]));
    for beat in [joining("a"), joining("b"), idle("a", -1), idle("b", -1), joining("c"), idle("c", -1)] {
        bench.told(beat);
    }
    assert_eq!((bench.heartbeat(&old, 1), bench.commit(who(&old), 1, 7)), (Err(RebalanceInProgress), Ok(())));
    assert_eq!(joined(bench.join(guest(&old, &[])).unwrap()).number, 6);
    assert_eq!(bench.commit(who(&old), 1, 8), Err(IllegalGeneration));
}
