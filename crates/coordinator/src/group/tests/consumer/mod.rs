//! Groups under the consumer protocol.

mod churn;
mod migration;

use sortie_metadata::{self as metadata, Scope};
use sortie_protocol::{BrokerId, PartitionEpoch, PartitionId, ProducerId};

use super::*;
use crate::SUPERSEDED;

impl Bench {
    /// With a topic "t" of four partitions, and no wait between assignments.
    fn consumers(settings: Settings) -> Self {
        let mut bench = Self::with(Settings { consumer_assignment_interval: Duration::ZERO, ..settings });
        bench.create("t", 4);
        bench
    }

    fn alter(&mut self, record: metadata::Record) {
        Arc::make_mut(&mut self.image.lock()).apply(&record);
    }

    /// The first gets the id [`TOPIC`].
    fn create(&mut self, name: &str, partitions: usize) -> TopicId {
        let id = TopicId(Uuid::from_u128(u128::from(self.image.lock().version()) + 1));
        self.alter(metadata::Record::CreateTopic(metadata::Topic {
            id,
            name: name.to_owned(),
            replication_factor: 1,
            placed_by_hand: false,
            overrides: Default::default(),
            min_insync: 1,
            syncs: true,
            ever_unsynced: false,
            inherited_producers: ProducerId(0),
            partitions: vec![partition(); partitions].into_iter().collect(),
        }));
        id
    }

    fn beat(&mut self, beat: Beat) -> Result<Standing, ErrorCode> {
        self.step(|machine, step| machine.beat(GROUP, &beat, step)).map_err(ErrorCode::from)
    }

    /// The epoch, and the numbers of the partitions if it is told them.
    #[track_caller]
    fn told(&mut self, beat: Beat) -> (i32, Option<Vec<i32>>) {
        let standing = self.beat(beat).unwrap();
        (standing.epoch, standing.assignment.map(|all| all.iter().map(|it| it.index).collect()))
    }

    fn group(&self) -> ConsumerDescription {
        self.machine.describe_consumer(GROUP).unwrap()
    }

    /// "a" has partitions 0 and 1 since epoch 2, and "b" the others since epoch 3.
    fn pair() -> Self {
        let mut bench = Self::consumers(Settings::default());
        assert_eq!(bench.told(Beat { assignor: Some("range"), ..joining("a") }), (2, Some(vec![0, 1, 2, 3])));
        assert_eq!(bench.told(joining("b")), (3, Some(vec![])));
        assert_eq!(bench.told(idle("a", 2)), (2, Some(vec![0, 1])));
        assert_eq!(bench.told(owning("a", 2, &[0, 1, 2])), (2, None));
        assert_eq!((bench.told(idle("b", 3)), bench.group().state), ((3, None), State::Reconciling));
        assert_eq!(bench.told(owning("a", 2, &[0, 1])), (3, None));
        assert_eq!((bench.told(idle("b", 3)), bench.group().state), ((3, Some(vec![2, 3])), State::Stable));
        bench
    }

    #[track_caller]
    fn assert_refused(&mut self, beat: Beat, error: ErrorCode) {
        let before = (self.records().len(), self.machine.describe_consumer(GROUP), self.machine.describe(GROUP));
        assert_eq!(self.beat(beat), Err(error));
        assert_eq!((self.records().len(), self.machine.describe_consumer(GROUP), self.machine.describe(GROUP)), before);
    }

    fn causes(&self) -> Vec<(Cause, Option<String>)> {
        self.machine.rebalances(GROUP).unwrap().into_iter().map(|it| (it.trigger.cause, it.trigger.member)).collect()
    }
}

fn partition() -> metadata::Partition {
    metadata::Partition {
        replicas: [BrokerId(1)][..].into(),
        isr: Default::default(),
        elr: Default::default(),
        unverified: Default::default(),
        torn: Default::default(),
        leader: None,
        leader_epoch: LeaderEpoch(0),
        epoch: PartitionEpoch(0),
    }
}

fn idle(id: &str, epoch: i32) -> Beat<'_> {
    Beat {
        who: who(id),
        epoch,
        client_id: "c",
        client_host: Ipv4Addr::LOCALHOST.into(),
        connected_at: *CONNECTED_AT,
        rack: None,
        rebalance_timeout: None,
        topics: None,
        pattern: None,
        assignor: None,
        owned: None,
    }
}

fn owning<'a>(id: &'a str, epoch: i32, indexes: &[i32]) -> Beat<'a> {
    Beat { owned: Some(indexes.iter().map(|&index| PartitionId { topic: TOPIC, index }).collect()), ..idle(id, epoch) }
}

fn joining(id: &str) -> Beat<'_> {
    Beat { rebalance_timeout: Some(Duration::from_secs(REBALANCE)), topics: Some(vec!["t"]), ..owning(id, 0, &[]) }
}

fn on<'a>(instance: &'a str, beat: Beat<'a>) -> Beat<'a> {
    Beat { who: Identity { instance_id: Some(instance), ..beat.who }, ..beat }
}

#[test]
fn a_heartbeat_that_is_out_of_order_or_wrong_changes_nothing() {
    let mut bench = Bench::consumers(Settings::default());
    bench.assert_refused(idle("a", 1), GroupIdNotFound);
    bench.assert_refused(Beat { pattern: Some("("), ..joining("a") }, InvalidRegularExpression);
    let mut bench = Bench::pair();
    let long = "x".repeat(40_000);
    for (beat, error) in [
        (idle("a", 4), FencedMemberEpoch),
        (idle("a", 2), FencedMemberEpoch),
        (owning("a", 2, &[0, 2]), FencedMemberEpoch),
        (owning("a", 1, &[]), FencedMemberEpoch),
        (idle("c", 3), UnknownMemberId),
        (idle("c", -1), UnknownMemberId),
        (on("i", idle("a", 3)), UnknownMemberId),
        (Beat { assignor: Some("sticky"), ..idle("a", 3) }, UnsupportedAssignor),
        (Beat { pattern: Some("("), topics: Some(vec![]), ..idle("a", 3) }, InvalidRegularExpression),
        (joining(&long), InvalidRequest),
    ] {
        bench.assert_refused(beat, error);
    }
}

#[test]
fn a_member_that_misses_two_answers_in_a_row_is_not_fenced() {
    let mut bench = Bench::consumers(Settings::default());
    let (first, _) = bench.told(joining("a"));
    bench.told(idle("a", first));
    for other in ["b", "c"] {
        bench.told(Beat { topics: Some(vec!["elsewhere"]), ..joining(other) });
        assert!(bench.told(owning("a", first, &[0, 1, 2, 3])).0 > first);
    }
    bench.fail_over();
    assert_eq!(bench.told(owning("a", first, &[0, 1, 2, 3])).0, first + 2);
}

#[test]
fn a_late_heartbeat_on_an_abandoned_connection_releases_nothing() {
    let mut bench = Bench::pair();
    bench.told(Beat { connected_at: *CONNECTED_AT + Duration::from_secs(1), ..idle("b", 3) });
    bench.told(joining("c"));
    for late in [joining("b"), owning("b", 3, &[]), idle("b", -1)] {
        bench.assert_refused(late, SUPERSEDED);
    }
}

#[test]
fn t6_an_earlier_epoch_commits_only_for_partitions_that_were_owned_ever_since() {
    let mut bench = Bench::pair();
    let mut attempt = |id, epoch, partition| {
        bench.step(|machine, step| machine.commit(GROUP, who(id), epoch, &[Commit { partition, ..commit(1) }], step))
    };
    assert_eq!([attempt("a", 3, 0), attempt("a", 2, 1), attempt("b", 3, 3)], [Ok(()); 3]);
    let stale = [attempt("a", 2, 3), attempt("a", 1, 0), attempt("a", 4, 0), attempt("b", 2, 3)];
    assert_eq!(stale, [Err(StaleMemberEpoch); 4]);
    assert_eq!([attempt("c", 3, 0), attempt("", -1, 0)], [Err(UnknownMemberId); 2]);

    let group = bench.machine.consumer(GROUP).unwrap();
    assert_eq!(group.admit_commit(who(""), -1, true, &[commit(1)]), Ok(()));
    assert_eq!([group.admit_fetch(None, -1), group.admit_fetch(Some("a"), 3)], [Ok(()); 2]);
    assert_eq!(group.admit_fetch(Some("a"), 2), Err(StaleMemberEpoch));
}

#[test]
fn members_that_are_silent_or_do_not_let_go_are_dropped_and_the_history_says_so() {
    let mut bench = Bench::pair();
    bench.advance(44);
    bench.fail_over();
    bench.advance(44);
    assert_eq!(bench.told(idle("a", 3)), (3, None));
    bench.advance(1);
    assert_eq!(bench.told(idle("a", 3)), (4, Some(vec![0, 1, 2, 3])));

    bench.told(joining("c"));
    for _ in 0..REBALANCE {
        assert_eq!((bench.told(idle("a", 4)).0, bench.told(idle("c", 5))), (4, (5, None)));
        bench.advance(1);
    }
    assert_eq!(bench.told(idle("c", 5)), (6, Some(vec![0, 1, 2, 3])));
    assert_eq!(bench.beat(idle("a", 4)), Err(UnknownMemberId));

    assert_eq!(bench.causes(), [(Cause::SessionExpired, Some("b".into())), (Cause::Joined, Some("c".into()))]);
    let last = bench.machine.rebalances(GROUP).unwrap().remove(1);
    let ending = Ending { took: Duration::from_secs(REBALANCE), kind: Kind::Consumer, generation: 6, members: 1 };
    assert_eq!((last.ending, last.to_string()), (Some(ending), "member \"c\" joined, the first of 2 changes".into()));
}

#[test]
fn a_classic_group_remembers_only_its_latest_rebalances_and_keeps_text_on_one_line() {
    let (mut bench, [a, b]) = Bench::stable([newcomer(), newcomer()]);
    bench.leave(&[who(&b)]);
    assert_eq!(bench.causes(), [(Cause::Joined, Some(a.clone())), (Cause::Left, Some(b))]);
    for generation in 2..30 {
        joined(bench.join(Join { reason: Some("new\nline"), ..member(&a) }).unwrap());
        bench.sync(&a, generation, &[]).unwrap();
    }
    let recent = bench.machine.rebalances(GROUP).unwrap();
    assert_eq!((recent.len(), recent[15].ending.unwrap().generation), (16, 29));
    assert_eq!(recent[15].to_string(), format!("member {a:?} asked for a new assignment (\"new\\nline\")"));
}

#[test]
fn a_static_member_may_repeat_its_join_and_its_place_waits_for_one_session() {
    let mut bench = Bench::consumers(Settings::default());
    let all = Some(vec![0, 1, 2, 3]);
    assert_eq!(
        [bench.told(on("i", joining("a"))), bench.told(on("i", joining("a")))],
        [(2, all.clone()), (2, all.clone())]
    );
    bench.assert_refused(on("i", joining("b")), UnreleasedInstanceId);
    bench.told(on("i", idle("a", -2)));
    bench.assert_refused(owning("a", 2, &[]), FencedMemberEpoch);
    assert_eq!(bench.told(on("i", joining("b"))), (2, all));
    bench.assert_refused(on("i", idle("a", 2)), FencedInstanceId);
    bench.told(on("i", idle("b", -2)));
    bench.advance(45);
    assert_eq!(bench.group().state, State::Empty);
}

#[test]
fn only_members_that_wait_report_more_often_and_an_interval_that_is_set_holds_for_all() {
    let mut bench = Bench::with(Settings::default());
    bench.create("t", 4);
    let interval = |bench: &mut Bench, beat| bench.beat(beat).unwrap().interval.as_millis();
    assert_eq!(interval(&mut bench, joining("a")), 1000);
    bench.pass_to(bench.now + Duration::from_millis(700));
    assert_eq!((interval(&mut bench, joining("b")), bench.group().state), (300, State::Assigning));
    bench.pass_to(bench.now + Duration::from_millis(300));
    assert_eq!((interval(&mut bench, idle("b", 2)), interval(&mut bench, idle("a", 2))), (50, 1000));
    bench.advance(2);
    assert_eq!(interval(&mut bench, idle("b", 3)), 250);

    let own = [("consumer.heartbeat.interval.ms", "5000"), ("consumer.session.timeout.ms", "60000")];
    let own = own.map(|(name, value)| (name.to_owned(), value.to_owned()));
    bench.alter(metadata::Record::SetConfigs(Scope::Group(GROUP.into()), own.into()));
    assert_eq!(interval(&mut bench, idle("b", 3)), 5000);
    bench.advance(59);
    assert_eq!(bench.group().members.len(), 1);
}

#[test]
fn a_group_keeps_to_its_limits_and_gives_all_its_memory_back() {
    let mut bench =
        Bench::consumers(Settings { consumer_max_size: 1, group_memory_bytes: 64 << 10, ..Settings::default() });
    bench.create("huge", 1000);
    bench.assert_refused(Beat { pattern: Some("h.*"), ..joining("a") }, GroupMaxSizeReached);
    bench.told(Beat { pattern: Some("t"), ..joining("a") });
    bench.assert_refused(Beat { topics: Some(vec!["huge"]), ..idle("a", 2) }, GroupMaxSizeReached);
    bench.assert_refused(joining("b"), GroupMaxSizeReached);
    bench.told(idle("a", -1));
    bench.step(|machine, step| machine.delete(GROUP, step)).unwrap();
    assert_eq!(bench.memory.share(usize::MAX, "").room(false), usize::MAX);

    let mut bench = Bench::consumers(Settings::default());
    for name in (0..100).map(|number| number.to_string()) {
        bench.told(Beat { pattern: Some(&name), ..joining(&name) });
    }
    bench.assert_refused(Beat { pattern: Some("t"), ..joining("a") }, InvalidRegularExpression);
}

#[test]
fn t8_offsets_expire_only_once_the_group_has_been_empty_for_their_retention() {
    let (retention, check) = (Duration::from_secs(60), Duration::from_secs(1));
    let mut bench = Bench::consumers(Settings {
        offsets_retention: retention,
        offsets_retention_check: check,
        ..Settings::default()
    });
    bench.told(Beat { topics: None, pattern: Some("t"), ..joining("a") });
    bench.commit(who("a"), 2, 7).unwrap();
    for _ in 0..3 {
        bench.advance(40);
        bench.told(idle("a", 2));
    }
    assert_eq!(bench.step(|machine, step| machine.delete(GROUP, step)), Err(NonEmptyGroup));
    bench.told(idle("a", -1));
    bench.fail_over();
    bench.advance(59);
    assert_eq!(bench.offset(TOPIC), Some(7));
    bench.advance(2);
    bench.fail_over();
    assert!(bench.machine.list(|_| true).is_empty());
}

#[test]
fn a_record_that_is_cut_short_is_malformed() {
    let mut bench = Bench::pair();
    bench.told(Beat { pattern: Some("t"), ..joining("c") });
    bench.join(migration::guest("", &[])).unwrap();
    for (key, value) in bench.records() {
        let value = value.unwrap();
        assert!((0..value.len()).all(|cut| bench.blank().replay(&key, Some(&value[..cut])) == Err(Malformed)));
    }
}
