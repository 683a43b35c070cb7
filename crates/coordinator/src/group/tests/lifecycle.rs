//! Deletion, expiry, limits, and loading what compaction has left.

use std::collections::BTreeMap;

use sortie_protocol::batch::Codec;

use super::*;
use crate::runtime::replay;

const HOUR: u64 = 3600;
const DAY: u64 = 24 * HOUR;
const YEAR_MS: i64 = 365 * DAY as i64 * 1000;

/// A consumer of these topics whose session outlasts any test.
fn reader_of(topics: &[&str]) -> Join<'static> {
    let mut metadata = vec![0, 3, 0, 0, 0, topics.len() as u8];
    for topic in topics {
        metadata.extend([&[0, topic.len() as u8], topic.as_bytes()].concat());
    }
    metadata.extend([0xff; 4]);
    let protocols = vec![Protocol { name: "range".into(), metadata: metadata.into() }];
    Join { protocols, session_timeout: Duration::from_secs(30 * 60), ..newcomer() }
}

impl Bench {
    fn store(&mut self, group: &str, commits: &[Commit]) -> Result<(), ErrorCode> {
        self.step(|machine, step| machine.commit(group, who(""), -1, commits, step))
    }

    fn store_as(&mut self, id: &str, topics: &[&str]) {
        let commits = Vec::from_iter(topics.iter().map(|&topic| Commit { topic, ..commit(1) }));
        self.step(|machine, step| machine.commit(GROUP, who(id), 1, &commits, step)).unwrap();
    }

    fn stay(&mut self, seconds: u64, id: &str) {
        for _ in 0..seconds / 1200 {
            self.heartbeat(id, 1).unwrap();
            self.advance(1200);
        }
    }

    fn topics(&self) -> Vec<&str> {
        self.machine.offsets(GROUP).topics().map(|(name, _)| name).collect()
    }

    fn groups(&self) -> Vec<String> {
        self.machine.list(|_| true).into_iter().map(|group| group.id).collect()
    }

    fn delete(&mut self, group: &str) -> Result<(), ErrorCode> {
        self.step(|machine, step| machine.delete(group, step))
    }

    fn delete_offsets(&mut self, topics: &[&str]) -> Result<Vec<Result<(), ErrorCode>>, ErrorCode> {
        let partitions = Vec::from_iter(topics.iter().map(|&topic| (topic, 3)));
        self.step(|machine, step| machine.delete_offsets(GROUP, &partitions, step))
    }

    /// The keys that compaction would keep for good.
    fn live_keys(&self) -> usize {
        BTreeMap::from_iter(self.records()).values().flatten().count()
    }
}

#[test]
fn a_description_follows_the_rebalance() {
    let (mut bench, [a]) = Bench::stable([newcomer()]);
    let seen = |bench: &Bench| {
        let Description { state, protocol, members, .. } = bench.machine.describe(GROUP).unwrap();
        (state, protocol, members[0].metadata.clone(), members[0].assignment.len())
    };
    assert_eq!(seen(&bench), (State::Stable, "range".into(), "range".into(), a.len()));
    bench.join(newcomer()).unwrap();
    assert_eq!(seen(&bench), (State::PreparingRebalance, "".into(), "".into(), a.len()));
    bench.join(member(&a)).unwrap();
    assert_eq!(seen(&bench), (State::CompletingRebalance, "".into(), "".into(), 0));
    assert!(bench.machine.list(|state| state == State::Stable).is_empty());
}

#[test]
fn t6_only_an_empty_group_is_deleted_and_its_members_are_strangers_to_the_next() {
    let (mut bench, [a]) = Bench::stable([instance("a")]);
    bench.store_as(&a, &["t", "u"]);
    assert_eq!((bench.delete(GROUP), bench.delete("other")), (Err(NonEmptyGroup), Err(GroupIdNotFound)));
    bench.advance(SESSION);
    assert_eq!((bench.delete(GROUP), bench.delete(GROUP), bench.live_keys()), (Ok(()), Err(GroupIdNotFound), 0));
    bench.fail_over();
    assert!(bench.groups().is_empty());

    let pending = bench.join(instance("a")).unwrap();
    bench.advance(3);
    bench.sync(&joined(pending).member_id, 1, &[]).unwrap();
    assert_eq!(bench.commit(who(&a), 1, 0), Err(UnknownMemberId));
    assert_eq!(bench.commit(Identity { member_id: &a, instance_id: Some("a") }, 1, 0), Err(FencedInstanceId));
}

#[test]
fn offsets_are_deleted_unless_members_may_be_using_them() {
    assert_eq!(Bench::new().delete_offsets(&["t"]), Err(GroupIdNotFound));
    let (mut bench, [a]) = Bench::stable([reader_of(&["t"])]);
    bench.store_as(&a, &["t", "u"]);
    let before = bench.records().len();
    let outcomes = bench.delete_offsets(&["t", "u", "u", "v"]).unwrap();
    assert_eq!(outcomes, [Err(GroupSubscribedToTopic), Ok(()), Ok(()), Ok(())]);
    assert_eq!((bench.topics(), bench.records().len()), (vec!["t"], before + 1));
    bench.leave(&[who(&a)]);
    assert_eq!((bench.delete_offsets(&["t"]), bench.topics().len()), (Ok(vec![Ok(())]), 0));

    let (mut unreadable, _) = Bench::stable([newcomer()]);
    assert_eq!(unreadable.delete_offsets(&["t"]), Ok(vec![Err(GroupSubscribedToTopic)]));
    let (mut connect, _) = Bench::stable([Join { protocol_type: "connect", ..reader_of(&[]) }]);
    assert_eq!(connect.delete_offsets(&["t"]), Err(NonEmptyGroup));
}

#[test]
fn t8_a_live_group_keeps_what_it_reads_and_an_empty_one_keeps_it_for_a_week() {
    let (mut bench, [a, b]) = Bench::stable([reader_of(&["t"]), reader_of(&["u"])]);
    bench.store_as(&a, &["t", "u", "v"]);
    let stay = |bench: &mut Bench, hours| {
        for _ in 0..3 * hours {
            bench.heartbeat(&b, 1).unwrap();
            bench.stay(1200, &a);
        }
    };
    stay(&mut bench, 7 * 24 - 1);
    assert_eq!(bench.topics(), ["t", "u", "v"]);
    bench.fail_over();
    stay(&mut bench, 4 * 24);
    assert_eq!(bench.topics(), ["t", "u"]);

    bench.leave(&[who(&a), who(&b)]);
    bench.advance(DAY);
    bench.store(GROUP, &[Commit { topic: "u", ..commit(2) }]).unwrap();
    bench.fail_over();
    bench.advance(6 * DAY - HOUR);
    assert_eq!(bench.topics(), ["t", "u"]);
    bench.advance(2 * HOUR);
    assert_eq!(bench.topics(), ["u"]);
    bench.advance(DAY);
    assert_eq!((bench.groups().len(), bench.live_keys(), bench.machine.next_deadline()), (0, 0, None));
}

#[test]
fn t8_a_live_group_whose_topics_are_not_known_keeps_everything() {
    let unreadable = Join { protocols: protocols(&["range"]), ..reader_of(&[]) };
    for join in [unreadable, Join { protocol_type: "connect", ..reader_of(&[]) }] {
        let (mut bench, [a]) = Bench::stable([join]);
        bench.store_as(&a, &["t"]);
        bench.stay(20 * DAY, &a);
        assert_eq!(bench.topics(), ["t"]);
    }
}

#[test]
fn each_offset_of_a_group_without_members_has_its_own_time() {
    let mut bench = Bench::new();
    let kept_for = |topic, days| Commit { topic, retention: Some(Duration::from_secs(days * DAY)), ..commit(1) };
    bench.store(GROUP, &[commit(1), kept_for("brief", 1), kept_for("long", 30)]).unwrap();
    bench.fail_over();
    bench.advance(2 * DAY);
    bench.store(GROUP, &[Commit { topic: "u", ..commit(1) }]).unwrap();
    assert_eq!(bench.topics(), ["long", "t", "u"]);
    bench.advance(6 * DAY);
    assert_eq!(bench.topics(), ["long", "u"]);
    bench.advance(23 * DAY);
    assert_eq!((bench.groups().len(), bench.live_keys()), (0, 0));
}

#[test]
fn t6_an_empty_group_without_offsets_goes_once_no_session_can_last() {
    let (mut bench, [a]) = Bench::stable([newcomer()]);
    bench.leave(&[who(&a)]);
    bench.advance(25 * 60);
    assert_eq!(bench.groups(), [GROUP]);
    bench.advance(20 * 60);
    assert_eq!((bench.groups().len(), bench.live_keys()), (0, 0));
}

#[test]
fn d6_a_jump_of_the_clock_expires_nothing_early_and_keeps_nothing_for_ever() {
    let cases: [fn(&mut Bench); 3] = [
        |bench| {
            bench.store(GROUP, &[commit(1)]).unwrap();
            bench.wall = bench.wall + YEAR_MS;
        },
        |bench| {
            bench.wall = bench.wall + -YEAR_MS;
            bench.store(GROUP, &[commit(1)]).unwrap();
            bench.wall = bench.wall + YEAR_MS;
        },
        |bench| {
            bench.wall = bench.wall + YEAR_MS;
            bench.store(GROUP, &[commit(1)]).unwrap();
        },
    ];
    for case in cases {
        let mut bench = Bench::new();
        case(&mut bench);
        bench.advance(7 * DAY - HOUR);
        assert_eq!(bench.offset(TOPIC), Some(1));
        bench.advance(8 * DAY);
        assert_eq!(bench.offset(TOPIC), None, "it takes up to twice the retention to believe a jump");
    }
}

#[test]
fn d6_a_coordinator_whose_clock_is_ahead_grants_half_the_retention() {
    let mut bench = Bench::new();
    bench.store(GROUP, &[commit(1)]).unwrap();
    bench.wall = bench.wall + YEAR_MS;
    bench.fail_over();
    bench.advance(3 * DAY);
    assert_eq!(bench.offset(TOPIC), Some(1));
    bench.advance(DAY);
    assert_eq!(bench.offset(TOPIC), None);
}

#[test]
fn a_partition_that_is_named_many_times_is_written_once() {
    let mut bench = Bench::new();
    bench.store(GROUP, &Vec::from_iter((0..100_000).map(commit))).unwrap();
    assert_eq!((bench.records().len(), bench.offset(TOPIC)), (1, Some(99_999)));
}

#[test]
fn unused_member_ids_make_way_for_new_ones() {
    let mut bench = Bench::new();
    let (first, second) = (invitation(&mut bench), invitation(&mut bench));
    bench.advance(1);
    (0..9_999).for_each(|_| _ = invitation(&mut bench));
    assert_eq!(bench.join(member(&first)).err(), Some(UnknownMemberId));
    assert!(bench.join(member(&second)).is_ok());
}

#[test]
fn at_the_limit_of_memory_only_growth_is_refused_and_new_groups_first() {
    let mut bench = Bench::with(Settings { group_memory_bytes: 64 << 10, ..Settings::default() });
    let fill = |bench: &mut Bench| (0..100).take_while(|n| bench.store(&n.to_string(), &[commit(1)]).is_ok()).count();
    let groups = fill(&mut bench);
    assert!((10..30).contains(&groups), "{groups}");
    assert_eq!(bench.store("new", &[commit(1)]), Err(InvalidCommitOffsetSize));
    assert_eq!(bench.join(newcomer()).err(), Some(GroupMaxSizeReached));
    let grown = (4..1000).take_while(|&partition| bench.store("0", &[Commit { partition, ..commit(1) }]).is_ok());
    assert!((50..200).contains(&grown.count()));
    bench.fail_over();
    assert_eq!(
        (bench.store("1", &[commit(2)]), bench.store("new", &[commit(1)])),
        (Ok(()), Err(InvalidCommitOffsetSize))
    );

    let mut other_shard = bench.blank();
    assert!(bench.step(|_, step| other_shard.commit("new", who(""), -1, &[commit(1)], step)).is_err());

    bench.groups().iter().for_each(|group| bench.delete(group).unwrap());
    assert_eq!(fill(&mut bench), groups, "all of it was given back");
}

type KeyAndValue = (Vec<u8>, Option<Vec<u8>>);

/// A batch that spans `offsets` and holds only these of them.
fn compacted(offsets: std::ops::Range<usize>, kept: &[(usize, &KeyAndValue)]) -> Vec<u8> {
    let mut header = Builder::new(Codec::None);
    header.push(Timestamp(0), None, None, &[]);
    let mut bytes = header.finish().bytes[..batch::HEADER_LEN].to_vec();
    for (offset, (key, value)) in kept {
        let mut one = Builder::new(Codec::None);
        one.push(Timestamp(0), Some(key), value.as_deref(), &[]);
        let mut record = one.finish().bytes[batch::HEADER_LEN..].to_vec();
        // The offset follows the length, the attributes and the time.
        let delta_at = record.iter().position(|byte| byte & 0x80 == 0).unwrap() + 3;
        record[delta_at] = 2 * (offset - offsets.start) as u8;
        bytes.extend(record);
    }
    let length = bytes.len() as i32 - 12;
    bytes[..8].copy_from_slice(&(offsets.start as i64).to_be_bytes());
    bytes[8..12].copy_from_slice(&length.to_be_bytes());
    bytes[23..27].copy_from_slice(&(offsets.len() as i32 - 1).to_be_bytes());
    bytes[57..61].copy_from_slice(&(kept.len() as i32).to_be_bytes());
    let crc = sortie_host::checksum(&bytes[21..]);
    bytes[17..21].copy_from_slice(&crc.to_be_bytes());
    bytes
}

#[test]
fn a_compacted_log_loads_to_the_same_state() {
    let (mut bench, [a]) = Bench::stable([reader_of(&["t"])]);
    for round in 0..9 {
        bench.store_as(&a, &["t", "u", "v"]);
        bench.store("gone", &[commit(round)]).unwrap();
        bench.store("back", &[commit(round)]).unwrap();
        bench.delete(["gone", "back"][round as usize % 2]).unwrap();
    }
    bench.delete_offsets(&["v"]).unwrap();
    let records = bench.records();
    let newest = BTreeMap::from_iter(records.iter().enumerate().map(|(offset, (key, _))| (key, offset)));

    for (span, keep_empty) in [(1, false), (4, true), (7, false), (60, false)] {
        let batches = (0..records.len()).step_by(span).filter_map(|base| {
            let offsets = base..records.len().min(base + span);
            let kept = offsets.clone().map(|offset| (offset, &records[offset]));
            let kept = Vec::from_iter(kept.filter(|(offset, (key, _))| newest[key] == *offset));
            (keep_empty || !kept.is_empty()).then(|| (Offset(offsets.end as i64), compacted(offsets, &kept)))
        });
        let batches = Vec::from_iter(batches);
        let mut loaded = bench.blank();
        // The log ends in a gap.
        let (mut next, end) = (Offset(0), Offset(records.len() as i64 + 5));
        while next < end {
            let piece = batches.iter().find(|(end, _)| *end > next).map_or(&[][..], |(_, bytes)| bytes);
            next = replay(&mut loaded, piece, next..end).unwrap();
        }
        assert_eq!(loaded.list(|_| true), bench.machine.list(|_| true));
        assert_eq!(bench.groups(), ["back", GROUP]);
        for group in ["back", "gone", GROUP] {
            assert_eq!(loaded.describe(group), bench.machine.describe(group));
            assert_eq!(loaded.offsets(group), bench.machine.offsets(group));
        }
    }
}
