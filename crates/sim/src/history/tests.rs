//! Each anomaly is found in the smallest history that has it.

use super::Anomaly::*;
use super::*;

const A: Value = Value(0);
const B: Value = Value(1);

/// The anomalies after one writer has sent A and B, `events` have happened, and the log ends up as `log`.
fn anomalies(events: impl FnOnce(&mut History), log: &[Value]) -> Vec<Anomaly> {
    let mut history = History::default();
    assert_eq!([history.send(0, 16).0, history.send(0, 16).0], [A, B]);
    events(&mut history);
    history.final_copy("copy", 0, &Vec::from_iter((0..).zip(log.iter().map(|&value| bytes_of(value, 16)))));
    history.take_anomalies()
}

#[test]
fn a_write_of_unknown_outcome_may_be_there_or_not() {
    for log in [&[][..], &[A], &[B], &[A, B]] {
        assert_eq!(anomalies(|_| {}, log), []);
    }
}

#[test]
fn what_was_acknowledged_or_read_must_stay() {
    let expected = [EndWentBack { from: 2, to: 1 }, Lost { value: B, offset: 1, copy: "copy".into() }];
    assert_eq!(anomalies(|history| history.acknowledged(B, 1), &[A]), expected);
    assert_eq!(anomalies(|history| history.read(1, [(1, &bytes_of(B, 16)[..])]), &[A]), expected);
}

#[test]
fn a_value_has_one_offset_and_an_offset_one_value() {
    assert_eq!(anomalies(|_| {}, &[A, A]), [Duplicate { value: A, offsets: [0, 1] }]);
    let found = anomalies(|history| history.acknowledged(A, 0), &[B]);
    assert_eq!(found[0], InconsistentOffset { offset: 0, values: [A, B] });
}

#[test]
fn only_what_was_sent_and_not_refused_is_read() {
    assert_eq!(anomalies(|_| {}, &[Value(2)]), [Phantom { offset: 0 }]);
    assert_eq!(anomalies(|history| history.read(0, [(0, &bytes_of(A, 8)[..])]), &[A]), [Phantom { offset: 0 }]);
    assert_eq!(anomalies(|history| history.refused(A), &[A]), [RefusedButRead { value: A, offset: 0 }]);
}

#[test]
fn order_follows_the_writer_and_real_time() {
    assert_eq!(anomalies(|_| {}, &[B, A]), [Reordered { value: B, offset: 0 }]);
    let send_after_an_acknowledgement = |history: &mut History| {
        history.acknowledged(A, 1);
        history.send(1, 16);
    };
    assert_eq!(anomalies(send_after_an_acknowledgement, &[Value(2), A]), [Reordered { value: Value(2), offset: 0 }]);
}

#[test]
fn readers_skip_nothing_and_the_end_never_goes_back() {
    let skip = |history: &mut History| history.read(0, [(1, &bytes_of(B, 16)[..])]);
    assert_eq!(anomalies(skip, &[A, B]), [Skipped { expected: 0, offset: 1 }]);
    let stale_answer = |history: &mut History| {
        history.end_offset(0, 2);
        history.end_offset(0, 1);
        history.end_offset(history.known_end(), 1);
    };
    assert_eq!(anomalies(stale_answer, &[A, B]), [EndWentBack { from: 2, to: 1 }]);
}
