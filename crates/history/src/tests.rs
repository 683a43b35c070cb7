//! Each anomaly is found in the smallest history that has it, and not in the nearest one that is legal.

use crate::Anomaly::*;
use crate::*;

const TAG: u32 = 7;
const A: Value = Value(0);
const B: Value = Value(1);
const C: Value = Value(2);
const K: Key = Key(9);

fn bytes(value: Value) -> Vec<u8> {
    value.bytes(TAG, 16)
}

/// One writer has sent A and B.
fn sent() -> History {
    let mut history = History::new(TAG);
    assert_eq!([history.send(0, 16).0, history.send(0, 16).0], [A, B]);
    history
}

fn copy(history: &mut History, name: &str, start: i64, log: &[Value]) {
    let log = Vec::from_iter(log.iter().copied().map(bytes));
    history.final_copy(name, start, (start..).zip(log.iter().map(Vec::as_slice)));
}

/// The anomalies after `events` have happened and the log has ended up as `log`.
fn anomalies(events: impl FnOnce(&mut History), log: &[Value]) -> Vec<Anomaly> {
    let mut history = sent();
    events(&mut history);
    copy(&mut history, "copy", 0, log);
    history.take_anomalies()
}

fn read(history: &mut History, position: i64, offset: i64, value: Value) {
    history.read(position, [(offset, &bytes(value)[..])]);
}

#[test]
fn a_write_of_unknown_outcome_may_be_there_or_not() {
    for log in [&[][..], &[A], &[B], &[A, B]] {
        assert_eq!(anomalies(|_| {}, log), []);
    }
}

#[test]
fn a_lost_write_is_missing_before_later_ones() {
    let mut history = sent();
    history.acknowledged(A, 0);
    history.final_copy("copy", 0, [(1, &bytes(B)[..])]);
    let lost = Lost { record: Stored::Value(A), offset: 0, copy: "copy".into() };
    assert_eq!(history.take_anomalies(), [Skipped { expected: 0, offset: 1 }, lost]);
}

#[test]
fn an_unseen_write_was_acknowledged_or_read_and_is_past_the_end() {
    let unseen = Unseen { record: Stored::Value(B), offset: 1, copy: "copy".into() };
    let expected = [WentBack { gauge: Gauge::End, from: 2, to: 1 }, unseen];
    assert_eq!(anomalies(|history| history.acknowledged(B, 1), &[A]), expected);
    assert_eq!(anomalies(|history| read(history, 1, 1, B), &[A]), expected);
    assert_eq!(anomalies(|history| history.acknowledged_somewhere(B), &[A]), [Nowhere { value: B }]);
    assert_eq!(anomalies(|history| history.acknowledged_somewhere(B), &[B]), []);
}

#[test]
fn a_value_has_one_offset_and_an_offset_one_value() {
    assert_eq!(anomalies(|_| {}, &[A, A]), [Duplicate { value: A, offsets: [0, 1] }]);
    let found = anomalies(|history| history.acknowledged(A, 0), &[B]);
    assert_eq!(found[0], InconsistentOffset { offset: 0, records: [A, B].map(Stored::Value) });
}

#[test]
fn a_phantom_was_never_sent_or_is_altered_or_belongs_to_another_log() {
    let mut altered = bytes(A);
    altered[15] ^= 1;
    for stray in [bytes(C), altered, A.bytes(TAG, 8), A.bytes(TAG + 1, 16), Vec::new()] {
        assert_eq!(anomalies(|history| history.read(0, [(0, &stray[..])]), &[A]), [Phantom { offset: 0 }]);
    }
    for offset in [-1, i64::MAX] {
        assert_eq!(anomalies(|history| history.acknowledged(A, offset), &[A]), [Phantom { offset }]);
    }
}

#[test]
fn order_follows_the_writer_and_real_time() {
    assert_eq!(anomalies(|_| {}, &[B, A]), [Reordered { value: B, offset: 0 }]);
    let send_after_an_acknowledgement = |history: &mut History| {
        history.acknowledged(A, 1);
        history.send(1, 16);
    };
    assert_eq!(anomalies(send_after_an_acknowledgement, &[C, A]), [Reordered { value: C, offset: 0 }]);
}

#[test]
fn readers_neither_skip_nor_go_back() {
    assert_eq!(anomalies(|history| read(history, 0, 1, B), &[A, B]), [Skipped { expected: 0, offset: 1 }]);
    assert_eq!(anomalies(|history| read(history, 1, 0, A), &[A, B]), [Replayed { expected: 1, offset: 0 }]);
}

#[test]
fn a_refused_write_is_not_read() {
    assert_eq!(anomalies(|history| history.refused(A), &[A]), [RefusedButRead { value: A, offset: 0 }]);
}

#[test]
fn a_replaced_producer_stores_only_what_it_had_sent() {
    let zombie = |history: &mut History| {
        history.fence(0);
        history.send(0, 16);
    };
    assert_eq!(anomalies(zombie, &[A, B]), []);
    assert_eq!(anomalies(zombie, &[A, B, C]), [FencedWrite { value: C, offset: 2 }]);
}

#[test]
fn an_epoch_has_one_leader_and_a_replaced_leader_confirms_nothing() {
    let mut history = sent();
    [(4, 1), (3, 2), (4, 3)].into_iter().for_each(|(epoch, node)| history.leader(0, epoch, node));
    history.leader(history.floor(Gauge::LeaderEpoch), 3, 2);
    let went_back = WentBack { gauge: Gauge::LeaderEpoch, from: 4, to: 3 };
    assert_eq!(history.take_anomalies(), [TwoLeaders { epoch: 4, nodes: [1, 3] }, went_back]);
}

#[test]
fn the_end_and_a_promised_start_never_go_back() {
    let mut history = sent();
    history.end_offset(0, 2);
    history.end_offset(0, 1);
    history.end_offset(history.known_end(), 1);
    history.may_delete_before(1);
    history.start_offset(0, 1);
    history.start_offset(history.floor(Gauge::Start), 0);
    history.deleted_before(1);
    copy(&mut history, "copy", 0, &[A, B]);
    let expected = [WentBack { gauge: Gauge::End, from: 2, to: 1 }, WentBack { gauge: Gauge::Start, from: 1, to: 0 }];
    assert_eq!(history.take_anomalies(), expected);
}

#[test]
fn a_reader_is_not_reset_or_told_of_truncation_without_cause() {
    let mut history = sent();
    history.may_delete_before(1);
    [0, 1].into_iter().for_each(|position| history.out_of_range(position));
    [2, 1].into_iter().for_each(|end| history.end_of_epoch(2, end));
    assert_eq!(history.take_anomalies(), [FalseReset { position: 1 }, FalseTruncation { position: 2, end: 1 }]);
}

#[test]
fn replicas_agree_but_for_their_starts() {
    let mut history = sent();
    history.may_delete_before(1);
    copy(&mut history, "short", 0, &[A]);
    copy(&mut history, "long", 0, &[A, B]);
    copy(&mut history, "trimmed", 1, &[B]);
    assert_eq!(history.take_anomalies(), [Diverged { offset: 1, copies: ["short".into(), "long".into()] }]);
}

#[test]
fn records_stay_until_they_are_old_or_deleted() {
    let mut history = History::new(TAG);
    for (offset, time) in [(0, 100), (1, 200)] {
        history.stamp(time);
        let (value, _) = history.send(0, 16);
        history.acknowledged(value, offset);
    }
    history.may_expire_before(150);
    history.start_offset(0, 1);
    history.start_offset(0, 2);
    assert_eq!(history.take_anomalies(), [DeletedEarly { offset: 1 }]);
    assert_eq!(anomalies(|history| history.start_offset(0, 1), &[A]), [DeletedEarly { offset: 0 }]);
}

#[test]
fn retention_by_size_keeps_that_much() {
    let mut history = History::new(TAG);
    history.retain_bytes(1500);
    for offset in 0..3 {
        let (value, _) = history.send(0, 1000);
        history.acknowledged(value, offset);
    }
    [1, 2].into_iter().for_each(|start| history.start_offset(0, start));
    assert_eq!(history.take_anomalies(), [DeletedEarly { offset: 1 }]);
}

/// A key was given two values and then, if `deleted`, a tombstone. Each was acknowledged.
fn overwritten(deleted: bool) -> History {
    let mut history = History::compacted(TAG);
    for (offset, size) in (0..).zip([Some(16), Some(16), None]).take(2 + usize::from(deleted)) {
        let (value, _) = history.send_keyed(0, K, size);
        history.acknowledged(value, offset);
    }
    history
}

/// The anomalies if these offsets are left of that log.
fn cleaned(history: &mut History, name: &str, offsets: &[i64]) -> Vec<Anomaly> {
    let (key, values) = (K.bytes(), [bytes(A), bytes(B)]);
    let record = |&offset| Record { offset, key: Some(&key), value: values.get(offset as usize).map(Vec::as_slice) };
    history.final_copy(name, 0, offsets.iter().map(record));
    history.take_anomalies()
}

#[test]
fn compaction_keeps_the_newest_value_of_a_key() {
    let mut history = overwritten(false);
    assert_eq!([cleaned(&mut history, "a", &[0, 1]), cleaned(&mut history, "b", &[1])], [[], []]);
    let missing = NewestMissing { key: K, offset: 1, from: "c".into() };
    let diverged = Diverged { offset: 0, copies: ["b".into(), "c".into()] };
    assert_eq!(cleaned(&mut history, "c", &[0]), [missing, diverged]);

    let mut history = overwritten(false);
    let (_, other) = history.send_keyed(0, Key(1), Some(8));
    history.read(0, [Record { offset: 2, key: Some(&Key(1).bytes()), value: other.as_deref() }]);
    assert_eq!(history.take_anomalies(), [NewestMissing { key: K, offset: 1, from: "a read".into() }]);
}

#[test]
fn a_deleted_key_does_not_come_back() {
    for offsets in [&[0, 1, 2][..], &[1, 2], &[2], &[]] {
        assert_eq!(cleaned(&mut overwritten(true), "copy", offsets), []);
    }
    assert_eq!(cleaned(&mut overwritten(true), "copy", &[1]), [Resurrected { key: K, offset: 1, copy: "copy".into() }]);
}

#[test]
fn a_tombstone_of_unknown_outcome_may_have_come_and_gone_but_only_once() {
    for (offsets, expected) in [(&[][..], &[][..]), (&[1], &[]), (&[2], &[]), (&[2, 3], &[Phantom { offset: 3 }])] {
        let mut history = overwritten(false);
        history.send_keyed(0, K, None);
        assert_eq!(cleaned(&mut history, "copy", offsets), expected);
    }
}

#[test]
fn a_partition_has_one_owner_and_a_replaced_member_commits_nothing() {
    let mut group = GroupHistory::default();
    group.assigned("a", 1, &[0]);
    let in_time = group.commit(Some(("a", 1)), 0, 10);
    group.assigned("b", 2, &[0]);
    let late = group.commit(Some(("a", 1)), 0, 11);
    [in_time, late].into_iter().for_each(|commit| group.acknowledged(commit));
    group.assigned("a", 2, &[0]);
    let fenced = FencedCommit { partition: 0, generation: 1, current: 2 };
    assert_eq!(group.take_anomalies(), [fenced, TwoOwners { partition: 0, generation: 2 }]);
}

#[test]
fn under_any_protocol_two_members_do_not_commit_a_partition_in_turns() {
    // Whether a's commits are sent before b is given the partition, and whether a has been given it anew by then.
    for (is_in_time, has_regained, is_shared) in [(true, false, false), (false, true, false), (false, false, true)] {
        let mut group = GroupHistory::of_any_protocol();
        group.assigned("a", 5, &[0, 1]);
        let early = group.commit(Some(("a", 5)), 0, 10);
        group.assigned("b", 1, &[0]);
        let [taken, kept] =
            [("b", 0), ("a", 1)].map(|(member, partition)| group.commit(Some((member, 1)), partition, 11));
        if has_regained {
            [&[1][..], &[0, 1]].into_iter().for_each(|partitions| group.assigned("a", 6, partitions));
        }
        let last = if is_in_time { early } else { group.commit(Some(("a", 5)), 0, 12) };
        [taken, kept, last].into_iter().for_each(|commit| group.acknowledged(commit));
        assert_eq!(
            group.take_anomalies(),
            Vec::from_iter(is_shared.then_some(SharedPartition { partition: 0, offset: 12 }))
        );
    }
}

#[test]
fn a_committed_offset_is_the_last_that_took_effect_or_one_in_flight() {
    let mut group = GroupHistory::default();
    let early = group.floor(0);
    for offset in [20, 10] {
        let commit = group.commit(None, 0, offset);
        group.acknowledged(commit);
    }
    let refused = group.commit(None, 0, 30);
    group.refused(refused);
    group.commit(None, 0, 40);
    [None, Some(20)].into_iter().for_each(|offset| group.fetched(early, offset));
    for offset in [Some(10), Some(20), None, Some(30), Some(40), Some(10)] {
        group.fetched(group.floor(0), offset);
    }
    let back = |from, to| CommitWentBack { partition: 0, from, to };
    let expected = [back(10, Some(20)), back(10, None), PhantomCommit { partition: 0, offset: 30 }, back(40, Some(10))];
    assert_eq!(group.take_anomalies(), expected);
}

#[test]
fn after_healing_there_is_a_leader_a_full_isr_and_an_owner() {
    let verdicts = [recovered(false, 3, 3), recovered(true, 2, 3), recovered(true, 3, 3)];
    assert_eq!(verdicts, [Err(Leaderless), Err(ShortIsr { in_sync: 2, replicas: 3 }), Ok(())]);
    let mut group = GroupHistory::default();
    let [first, second] = [1, 0].map(|partition| group.commit(None, partition, 10));
    [first, second].into_iter().for_each(|commit| group.acknowledged(commit));
    assert_eq!([first, second].map(|since| group.settled(2, since)), [Ok(()), Err(Unowned { partition: 1 })]);
}
