//! The group machine, driven by requests and a clock. Its log is a list of batches.

mod consumer;
mod lifecycle;

use std::collections::BTreeSet;
use std::fmt::Debug;
use std::net::Ipv4Addr;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use sortie_config::Settings;
use sortie_host::Instant;
use sortie_metadata::Image;
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::batch::{self, Builder};
use sortie_protocol::{LeaderEpoch, Offset, Timestamp, TopicId, Uuid};

use super::classic::Pending;
use super::record::Record;
use super::*;
use crate::runtime::{Machine, Malformed};

const GROUP: &str = "g";
const SESSION: u64 = 10;
const REBALANCE: u64 = 30;
const TOPIC: TopicId = TopicId(Uuid::from_u128(1));
static CONNECTED_AT: LazyLock<Instant> = LazyLock::new(Instant::now);

struct Bench {
    settings: Arc<Settings>,
    machine: GroupMachine,
    image: Arc<Mutex<Arc<Image>>>,
    log: Vec<Builder>,
    memory: Memory,
    now: Instant,
    wall: Timestamp,
    nonces: u128,
}

impl Bench {
    fn new() -> Self {
        Self::with(Settings::default())
    }

    fn with(settings: Settings) -> Self {
        let (settings, memory) = (Arc::new(settings), Memory::default());
        let mut bench = Self {
            machine: GroupMachine::new(settings.clone(), &memory, Arc::default),
            image: Arc::default(),
            settings,
            memory,
            log: Vec::new(),
            now: Instant::now(),
            wall: Timestamp(0x0102),
            nonces: 0,
        };
        bench.fail_over();
        bench
    }

    /// A stable group in generation 1, led by the first member. Each is assigned its own id.
    fn stable<const N: usize>(joins: [Join; N]) -> (Self, [String; N]) {
        let mut bench = Self::new();
        let pending = joins.map(|join| bench.join(join).unwrap());
        bench.advance(6);
        let ids = pending.map(|pending| joined(pending).member_id);
        for id in &ids {
            assert_eq!(answer(bench.sync(id, 1, &ids).unwrap()).unwrap().assignment, id);
        }
        (bench, ids)
    }

    fn step<T>(&mut self, decision: impl FnOnce(&mut GroupMachine, &mut Step) -> T) -> T {
        decision(&mut self.machine, &mut Step::new(self.now, self.wall, &mut self.log))
    }

    fn advance(&mut self, seconds: u64) {
        let end = self.now + Duration::from_secs(seconds);
        self.step(GroupMachine::expire);
        while let Some(deadline) = self.machine.next_deadline().filter(|&deadline| deadline <= end) {
            self.pass_to(deadline);
            self.step(GroupMachine::expire);
        }
        self.pass_to(end);
    }

    fn pass_to(&mut self, time: Instant) {
        self.wall = self.wall + (time - self.now).as_millis() as i64;
        self.now = self.now.max(time);
    }

    /// Advances while `ids` send a heartbeat each second.
    fn advance_alive(&mut self, seconds: u64, generation: i32, ids: &[&str]) {
        for _ in 0..seconds {
            ids.iter().for_each(|id| _ = self.heartbeat(id, generation));
            self.advance(1);
        }
    }

    fn records(&self) -> Vec<(Vec<u8>, Option<Vec<u8>>)> {
        let mut records = Vec::new();
        for batch in &self.log {
            let collect = |record: batch::Record| {
                records.push((record.key.unwrap().to_vec(), record.value.map(Vec::from)));
                ControlFlow::Continue(())
            };
            batch::for_each_record(&batch.clone().finish().bytes, collect).unwrap();
        }
        records
    }

    fn blank(&self) -> GroupMachine {
        let image = self.image.clone();
        GroupMachine::new(self.settings.clone(), &self.memory, move || image.lock().clone())
    }

    fn fail_over(&mut self) {
        self.machine = self.blank();
        for (key, value) in self.records() {
            self.machine.replay(&key, value.as_deref()).unwrap();
        }
        self.step(GroupMachine::resume);
    }

    fn join(&mut self, join: Join) -> Result<Pending<Admission>, ErrorCode> {
        self.nonces += 1;
        let join = Join { nonce: Uuid::from_u128(self.nonces), ..join };
        self.step(|machine, step| machine.join(GROUP, join, step))
    }

    fn sync(&mut self, id: &str, generation: i32, ids: &[String]) -> Result<Pending<Assigned>, ErrorCode> {
        let assignments = ids.iter().map(|id| (id.as_str(), id.as_bytes())).collect();
        let sync = SyncUp { who: who(id), generation, assignments, ..SyncUp::default() };
        self.step(|machine, step| machine.sync(GROUP, sync, step))
    }

    fn heartbeat(&mut self, id: &str, generation: i32) -> Result<(), ErrorCode> {
        self.step(|machine, step| machine.heartbeat(GROUP, who(id), generation, step))
    }

    fn leave(&mut self, who: &[Identity]) -> Vec<Result<(), ErrorCode>> {
        self.step(|machine, step| machine.leave(GROUP, who, step))
    }

    fn commit(&mut self, who: Identity, generation: i32, offset: i64) -> Result<(), ErrorCode> {
        self.step(|machine, step| machine.commit(GROUP, who, generation, &[commit(offset)], step))
    }

    fn offset(&self, topic: TopicId) -> Option<i64> {
        self.machine.offsets(GROUP).get("t", topic, 3).map(|committed| committed.offset.0)
    }
}

fn who(member_id: &str) -> Identity<'_> {
    Identity { member_id, instance_id: None }
}

fn member(id: &str) -> Join<'_> {
    Join {
        who: who(id),
        client_id: "c",
        client_host: Ipv4Addr::LOCALHOST.into(),
        connected_at: *CONNECTED_AT,
        session_timeout: Duration::from_secs(SESSION),
        rebalance_timeout: Duration::from_secs(REBALANCE),
        protocol_type: "consumer",
        protocols: protocols(&["range"]),
        nonce: Uuid::nil(),
        can_fetch_id: false,
        can_skip_assignment: true,
        reason: None,
    }
}

fn newcomer() -> Join<'static> {
    member("")
}

fn instance(id: &str) -> Join<'_> {
    Join { who: Identity { member_id: "", instance_id: Some(id) }, can_fetch_id: true, ..newcomer() }
}

fn protocols(names: &[&'static str]) -> Vec<Protocol> {
    names.iter().map(|&name| Protocol { name: name.into(), metadata: Bytes::from(name) }).collect()
}

fn commit(offset: i64) -> Commit<'static> {
    let leader_epoch = Some(LeaderEpoch(5));
    Commit {
        topic: "t",
        topic_id: TOPIC,
        partition: 3,
        offset: Offset(offset),
        leader_epoch,
        metadata: "m",
        retention: None,
    }
}

#[track_caller]
fn answer<T: Debug>(mut pending: Pending<T>) -> Result<T, ErrorCode> {
    pending.try_recv().expect("the request has been answered")
}

#[track_caller]
fn joined(pending: Pending<Admission>) -> Generation {
    match answer(pending) {
        Ok(Admission::Joined(generation)) => generation,
        other => panic!("not joined: {other:?}"),
    }
}

#[track_caller]
fn invitation(bench: &mut Bench) -> String {
    match answer(bench.join(Join { can_fetch_id: true, ..newcomer() }).unwrap()) {
        Ok(Admission::IdRequired(id)) => id,
        other => panic!("not invited: {other:?}"),
    }
}

#[test]
fn the_first_rebalance_waits_for_as_long_as_members_keep_coming() {
    let mut bench = Bench::new();
    let first = bench.join(newcomer()).unwrap();
    bench.advance(2);
    let second = bench.join(newcomer()).unwrap();
    bench.advance(3);
    assert!(first.is_empty());
    bench.advance(1);
    let (first, second) = (joined(first), joined(second));
    assert_eq!((first.number, first.members.len(), second.members.len()), (1, 2, 0));
    assert_eq!(second.leader, first.member_id);

    let mut bench = Bench::new();
    let first = bench.join(newcomer()).unwrap();
    for _ in 0..REBALANCE {
        assert!(first.is_empty());
        bench.join(newcomer()).unwrap();
        bench.advance(1);
    }
    assert_eq!(joined(first).members.len() as u64, REBALANCE + 1, "but no longer than the rebalance timeout");
}

#[test]
fn without_an_initial_delay_the_first_member_joins_at_once() {
    let mut bench = Bench::with(Settings { group_initial_rebalance_delay: Duration::ZERO, ..Settings::default() });
    assert_eq!(joined(bench.join(newcomer()).unwrap()).number, 1);
}

#[test]
fn an_issued_id_holds_up_a_rebalance_until_it_is_used_or_lapses() {
    let (mut bench, [a]) = Bench::stable([newcomer()]);
    let (used, unused) = (invitation(&mut bench), invitation(&mut bench));
    assert_eq!(bench.heartbeat(&a, 1), Ok(()));
    let pending = [&used, &a].map(|id| bench.join(member(id)).unwrap());
    bench.advance(SESSION - 1);
    assert!(pending[0].is_empty());
    bench.advance(1);
    assert_eq!(pending.map(|pending| joined(pending).number), [2, 2]);
    assert_eq!(bench.join(member(&unused)).err(), Some(UnknownMemberId));
}

#[test]
fn a_group_that_nobody_joined_leaves_nothing_behind() {
    let mut bench = Bench::new();
    invitation(&mut bench);
    bench.advance(SESSION);
    assert!(bench.log.is_empty() && bench.machine.list(|_| true).is_empty());
    assert_eq!(bench.commit(who("x"), 1, 0), Err(GroupIdNotFound));
}

#[test]
fn the_protocol_is_the_favourite_among_those_that_all_support() {
    let offering = |names| Join { protocols: protocols(names), ..newcomer() };
    let (mut bench, [_, b, _]) =
        Bench::stable([offering(&["x", "y", "z"]), offering(&["w", "z", "y", "z"]), offering(&["x", "z", "y"])]);
    let again = joined(bench.join(Join { who: who(&b), ..offering(&["w", "z", "y"]) }).unwrap());
    assert_eq!((again.number, again.protocol.as_str()), (1, "z"));
    for misfit in [offering(&["x"]), offering(&[]), Join { protocol_type: "connect", ..offering(&["z"]) }] {
        assert_eq!(bench.join(misfit).err(), Some(InconsistentGroupProtocol));
    }
}

#[test]
fn followers_wait_for_the_assignment_unless_another_rebalance_starts() {
    let (mut bench, ids) = Bench::stable([newcomer(), newcomer()]);
    let [a, b] = &ids;
    let leader = bench.join(member(a)).unwrap();
    assert_eq!(bench.sync(b, 1, &[]).err(), Some(RebalanceInProgress));
    joined(bench.join(member(b)).unwrap());
    assert_eq!(joined(leader).number, 2);
    let follower = bench.sync(b, 2, &[]).unwrap();
    bench.advance_alive(2 * SESSION, 2, &[a]);
    assert!(follower.is_empty(), "a member that waits does not expire");
    bench.join(newcomer()).unwrap();
    assert_eq!(answer(follower), Err(RebalanceInProgress));
}

#[test]
fn a_silent_member_expires_and_the_last_one_empties_the_group() {
    let (mut bench, [a, b]) = Bench::stable([newcomer(), newcomer()]);
    bench.advance_alive(SESSION - 1, 1, &[&b]);
    assert_eq!(bench.heartbeat(&b, 1), Ok(()));
    bench.advance(1);
    assert_eq!((bench.heartbeat(&a, 1), bench.heartbeat(&b, 1)), (Err(UnknownMemberId), Err(RebalanceInProgress)));
    assert_eq!(joined(bench.join(member(&b)).unwrap()).leader, b);
    bench.advance(REBALANCE);
    assert_eq!(bench.machine.describe(GROUP).unwrap().state, State::Empty);
    assert_eq!(bench.commit(who(""), -1, 1), Ok(()));
}

#[test]
fn a_member_that_only_sends_heartbeats_is_dropped_at_the_rebalance_timeout() {
    let (mut bench, [a, b]) = Bench::stable([newcomer(), newcomer()]);
    let pending = bench.join(member(&a)).unwrap();
    bench.advance_alive(REBALANCE, 1, &[&b]);
    assert_eq!(joined(pending).members.len(), 1);

    // The leader now never hands in an assignment.
    bench.advance_alive(REBALANCE - 1, 2, &[&a]);
    assert_eq!(bench.heartbeat(&a, 2), Ok(()));
    bench.advance(1);
    assert_eq!(bench.heartbeat(&a, 2), Err(UnknownMemberId));
}

#[test]
fn a_restarted_static_member_keeps_its_assignment_and_fences_its_predecessor() {
    let (mut bench, [a, b]) = Bench::stable([instance("a"), instance("b")]);
    let successor = joined(bench.join(instance("a")).unwrap());
    assert!(successor.number == 1 && successor.skip_assignment && successor.leader == successor.member_id);
    bench.fail_over();
    assert_eq!(answer(bench.sync(&successor.member_id, 1, &[]).unwrap()).unwrap().assignment, a);
    assert_eq!(bench.commit(Identity { member_id: &a, instance_id: Some("a") }, 1, 0), Err(FencedInstanceId));

    let older = joined(bench.join(Join { can_skip_assignment: false, ..instance("a") }).unwrap());
    assert!(!older.skip_assignment && older.leader == successor.member_id && older.members.is_empty());
    assert_eq!(bench.heartbeat(&b, 1), Ok(()));
}

#[test]
fn a_static_member_is_fenced_while_it_waits_and_outlives_a_rebalance_that_it_misses() {
    let (mut bench, [_, b]) = Bench::stable([instance("a"), instance("b")]);
    bench.join(newcomer()).unwrap();
    let twins = [bench.join(instance("a")).unwrap(), bench.join(instance("a")).unwrap()];
    bench.advance_alive(REBALANCE, 1, &[&b]);
    let [first, second] = twins;
    assert_eq!(answer(first), Err(FencedInstanceId));
    assert!(joined(second).members.iter().any(|member| member.member_id == b));
}

#[test]
fn members_leave_by_member_id_or_instance_id() {
    let (mut bench, [a, b, _, d]) = Bench::stable([newcomer(), instance("b"), instance("c"), newcomer()]);
    let by_instance = |member_id, instance| Identity { member_id, instance_id: Some(instance) };
    let who = [who(&a), who(&a), who(""), by_instance("x", "b"), by_instance(&b, "b"), by_instance("", "c")];
    let unknown = Err(UnknownMemberId);
    assert_eq!(bench.leave(&who), [Ok(()), unknown, unknown, Err(FencedInstanceId), Ok(()), Ok(())]);
    assert_eq!(joined(bench.join(member(&d)).unwrap()).members.len(), 1);
}

#[test]
fn limits_are_enforced() {
    let (mut bench, [a, b, c]) = Bench::stable([newcomer(), newcomer(), newcomer()]);
    let long = "x".repeat(40_000);
    let bulky = vec![Protocol { name: "range".into(), metadata: vec![0; 33 << 20].into() }];
    assert_eq!(bench.join(Join { session_timeout: Duration::ZERO, ..newcomer() }).err(), Some(InvalidSessionTimeout));
    assert_eq!(bench.join(instance(&long)).err(), Some(InvalidRequest));
    assert_eq!(bench.join(Join { protocols: bulky, ..newcomer() }).err(), Some(GroupMaxSizeReached));
    let mut outsider = |group, commits| bench.step(|machine, step| machine.commit(group, who(""), -1, commits, step));
    let many = Vec::from_iter((0..200).map(|partition| Commit { partition, ..commit(0) }));
    assert_eq!(outsider(&long, &many), Err(InvalidGroupId));
    assert_eq!(outsider(&long[..30_000], &many), Err(InvalidCommitOffsetSize));

    bench.settings = Arc::new(Settings { group_max_size: 2, ..Settings::default() });
    bench.fail_over();
    let seated = [&c, &b].map(|id| bench.join(member(id)).unwrap());
    assert_eq!(bench.join(member(&a)).err(), Some(GroupMaxSizeReached));
    assert_eq!(seated.map(|pending| joined(pending).number), [2, 2]);
    assert_eq!(bench.join(newcomer()).err(), Some(GroupMaxSizeReached));
}

#[test]
fn t6_only_a_current_member_commits() {
    let (mut bench, [a, b]) = Bench::stable([newcomer(), newcomer()]);
    assert_eq!(bench.commit(who(""), -1, 1), Err(UnknownMemberId));
    let pending = bench.join(member(&a)).unwrap();
    assert_eq!(bench.commit(who(&b), 1, 2), Ok(()), "what it is about to give up");
    bench.advance(SESSION);
    assert_eq!(joined(pending).number, 2);
    assert_eq!(bench.commit(who(&b), 1, 3), Err(UnknownMemberId));
    assert_eq!(bench.commit(who(&a), 1, 4), Err(IllegalGeneration));
    assert_eq!(bench.commit(who(&a), 2, 5), Err(RebalanceInProgress));
    assert_eq!(bench.offset(TOPIC), Some(2));
}

#[test]
fn t6_a_generation_without_its_assignment_is_not_handed_out_again() {
    let (mut bench, [a]) = Bench::stable([newcomer()]);
    assert_eq!(joined(bench.join(member(&a)).unwrap()).number, 2);
    bench.fail_over();
    assert_eq!(bench.sync(&a, 2, &[]).err(), Some(RebalanceInProgress));
    assert_eq!(joined(bench.join(member(&a)).unwrap()).number, 3);
}

#[test]
fn d6_a_stable_group_survives_failover_with_full_sessions() {
    let (mut bench, [a, b]) = Bench::stable([newcomer(), newcomer()]);
    bench.commit(who(&a), 1, 7).unwrap();
    bench.advance(SESSION - 1);
    bench.fail_over();
    bench.advance(SESSION - 1);
    assert_eq!((bench.heartbeat(&a, 1), bench.offset(TOPIC)), (Ok(()), Some(7)));
    bench.advance(1);
    assert_eq!(bench.heartbeat(&b, 1), Err(UnknownMemberId));
}

#[test]
fn c4_offsets_belong_to_one_life_of_a_topic() {
    let mut bench = Bench::new();
    bench.commit(who(""), -1, 7).unwrap();
    assert_eq!((bench.offset(TOPIC), bench.offset(TopicId(Uuid::from_u128(2)))), (Some(7), None));
    bench.step(|machine, step| machine.forget_deleted_topics(&|_| true, step));
    assert_eq!(bench.offset(TOPIC), Some(7));
    bench.step(|machine, step| machine.forget_deleted_topics(&|_| false, step));
    bench.fail_over();
    assert_eq!(bench.machine.offsets(GROUP).topics().count(), 0);
}

#[test]
fn an_offset_is_stored_in_kafka_s_format() {
    let mut bench = Bench::new();
    bench.commit(who(""), -1, 7).unwrap();
    let key = b"\0\x01\0\x01g\0\x01t\0\0\0\x03";
    let fields = b"\0\x04\0\0\0\0\0\0\0\x07\0\0\0\x05\x02m\0\0\0\0\0\0\x01\x02\x01\0\x10";
    assert_eq!(bench.records(), [(key.to_vec(), Some([&fields[..], TOPIC.0.as_bytes()].concat()))]);
}

#[test]
fn a_record_that_is_cut_short_is_an_error() {
    let (mut bench, [a]) = Bench::stable([instance("a")]);
    let metadata = "m".repeat(200);
    let commits = [Commit { metadata: &metadata, retention: Some(Duration::ZERO), ..commit(1) }];
    bench.step(|machine, step| machine.commit(GROUP, who(&a), 1, &commits, step)).unwrap();
    for (key, value) in bench.records() {
        let value = value.unwrap();
        assert!(Record::parse(&key, Some(&value)).is_ok());
        (0..key.len()).for_each(|cut| assert_eq!(Record::parse(&key[..cut], Some(&value)), Err(Malformed)));
        (0..value.len()).for_each(|cut| assert_eq!(Record::parse(&key, Some(&value[..cut])), Err(Malformed)));
    }
}

/// Members act at random and the coordinator fails over now and then. Then all fall silent.
#[test]
fn t6_whatever_happens_generations_rise_and_every_request_is_answered() {
    for seed in 1..=200_u64 {
        let mut state = seed;
        let mut pick = |below: usize| {
            state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (state >> 33) as usize % below
        };
        let mut bench = Bench::new();
        let (mut ids, mut joins, mut syncs) = (vec![String::new()], Vec::new(), Vec::new());
        let (mut generation, mut protocols_used) = (0, BTreeSet::new());
        for _ in 0..150 {
            let id = ids[ids.len() - 1 - pick(ids.len().min(4))].clone();
            let offer = protocols([&["x", "y"][..], &["y", "x"], &["y"]][pick(3)]);
            match pick(12) {
                0 => joins.extend(bench.join(Join { protocols: offer, can_fetch_id: pick(2) == 0, ..newcomer() })),
                1 => joins.extend(bench.join(Join { protocols: offer, ..instance(["a", "b"][pick(2)]) })),
                2..=4 => joins.extend(bench.join(Join { protocols: offer, ..member(&id) })),
                5..=6 => syncs.extend(bench.sync(&id, generation, &ids)),
                7 => _ = bench.heartbeat(&id, generation),
                8 => _ = bench.leave(&[who(&id)]),
                9..=10 => bench.advance(pick(12) as u64),
                _ => {
                    (joins, syncs) = Default::default();
                    bench.fail_over();
                }
            }
            for pending in joins.extract_if(.., |pending| !pending.is_empty()) {
                match answer(pending) {
                    Ok(Admission::IdRequired(id)) => ids.push(id),
                    Ok(Admission::Joined(joined)) => {
                        assert!(joined.number >= generation, "seed {seed}");
                        generation = joined.number;
                        protocols_used.insert((generation, joined.protocol));
                        ids.push(joined.member_id);
                    }
                    Err(_) => {}
                }
            }
        }
        let generations: BTreeSet<_> = protocols_used.iter().map(|(generation, _)| generation).collect();
        assert_eq!(generations.len(), protocols_used.len(), "seed {seed}: one number for two generations");
        bench.advance(3600);
        assert!(joins.iter().all(|it| !it.is_empty()) && syncs.iter().all(|it| !it.is_empty()), "seed {seed}");
        assert_eq!((bench.machine.next_deadline(), bench.commit(who(""), -1, 0)), (None, Ok(())), "seed {seed}");
    }
}
