//! Each anomaly is found in the smallest history that has it, and not in the nearest one that is legal.

use std::collections::BTreeMap;

use crate::Anomaly::*;
use crate::*;

const IN: usize = 0;
const OUT: usize = 1;
const TABLE: usize = 2;
const KEY: [u8; 4] = 9u32.to_be_bytes();
const OLDER: Option<i16> = Some(0);
const VERSION_2: Option<i16> = None;

/// A history with one producer, and the bytes of what has been sent.
struct Case {
    history: Transactions,
    producer: Instance,
    bytes: BTreeMap<(usize, u32), Option<Vec<u8>>>,
}

impl Case {
    fn new() -> Self {
        let logs = [History::new(0), History::new(1), History::compacted(2)];
        let mut history = Transactions::new(logs, GroupHistory::default());
        let producer = history.starting("id");
        history.started(producer);
        Self { history, producer, bytes: BTreeMap::new() }
    }

    fn begin(&mut self, epoch: Option<i16>) -> Transaction {
        self.history.begin(self.producer, epoch)
    }

    /// Gets no answer.
    fn send(&mut self, transaction: Transaction, log: usize, size: Option<usize>) -> Sent {
        let (sent, bytes) = self.history.send(transaction, log, Key(9), size);
        self.bytes.insert((log, sent.value.0), bytes);
        sent
    }

    fn write(&mut self, transaction: Transaction, log: usize, offset: i64) -> (i64, Sent) {
        let sent = self.send(transaction, log, Some(8));
        self.history.written(sent, Some(offset));
        (offset, sent)
    }

    fn commit(&mut self, transaction: Transaction) {
        self.history.committing(transaction);
        self.history.committed(transaction);
    }

    fn read(&mut self, (offset, sent): (i64, Sent)) {
        self.history.read(sent.log, offset..offset + 1, &records(&self.bytes, sent.log, &[(offset, sent)]));
    }

    /// The anomalies, if these are all the committed records.
    fn end(mut self, committed: &[(i64, Sent)]) -> Vec<Anomaly> {
        for log in [IN, OUT, TABLE] {
            self.history.final_read(log, "copy", 0, &records(&self.bytes, log, committed));
        }
        self.history.judge().into_iter().flatten().chain(self.history.group.take_anomalies()).collect()
    }

    /// With one committed input, at offset 0.
    fn fed() -> (Self, (i64, Sent)) {
        let mut case = Self::new();
        let feeding = case.begin(VERSION_2);
        let input = case.write(feeding, IN, 0);
        case.commit(feeding);
        (case, input)
    }

    /// Processes that input, and asks to commit.
    fn process(&mut self, offset: i64) -> (i64, Sent) {
        let transaction = self.begin(VERSION_2);
        let output = self.write(transaction, OUT, offset);
        self.history.stands_for(output.1, Input { log: IN, offset: 0 });
        self.history.send_offset(transaction, None, Input { log: IN, offset: 1 });
        self.history.committing(transaction);
        output
    }
}

fn records<'a>(bytes: &'a BTreeMap<(usize, u32), Option<Vec<u8>>>, log: usize, all: &[(i64, Sent)]) -> Vec<Record<'a>> {
    let record = |&(offset, sent): &(i64, Sent)| Record {
        offset,
        key: Some(&KEY),
        value: bytes[&(log, sent.value.0)].as_deref(),
    };
    all.iter().filter(|(_, sent)| sent.log == log).map(record).collect()
}

#[test]
fn a_transaction_of_unknown_outcome_is_all_there_or_not_at_all() {
    let torn = [Torn { value: Value(0) }];
    for (shown, expected) in [(0..0, &[][..]), (0..2, &[]), (0..1, &torn), (1..2, &torn)] {
        let mut case = Case::new();
        let transaction = case.begin(VERSION_2);
        let written = [IN, OUT].map(|log| case.write(transaction, log, 3));
        case.history.committing(transaction);
        assert_eq!(case.end(&written[shown]), expected);
    }
}

#[test]
fn a_committed_record_may_not_be_lost_or_passed_over() {
    let mut case = Case::new();
    let transaction = case.begin(VERSION_2);
    let written = case.write(transaction, OUT, 1);
    case.commit(transaction);
    case.history.read(OUT, 0..3, &[]);
    assert_eq!(case.end(&[written]), [Skipped { expected: 1, offset: 2 }]);

    let mut case = Case::new();
    let transaction = case.begin(VERSION_2);
    case.write(transaction, OUT, 1);
    case.commit(transaction);
    let unseen = Unseen { record: Stored::Value(Value(0)), offset: 1, copy: "copy".into() };
    assert_eq!(case.end(&[]), [unseen, Torn { value: Value(0) }]);
}

#[test]
fn records_and_offsets_take_effect_together() {
    let not_once = |outputs| NotOnce { offset: 0, outputs };
    for (has_output, offset, expected) in [
        (true, Some(1), vec![]),
        (false, None, vec![]),
        (true, None, vec![TornOffset { offset: 1, committed: None }, not_once(1)]),
        (false, Some(1), vec![not_once(0), Torn { value: Value(0) }]),
    ] {
        let (mut case, input) = Case::fed();
        let output = case.process(0);
        case.history.final_offset(IN, offset);
        assert_eq!(case.end(&[input, output][..1 + usize::from(has_output)]), expected);
    }
}

#[test]
fn an_input_that_is_processed_again_has_one_output() {
    for (shown, expected) in [(1, &[][..]), (2, &[NotOnce { offset: 0, outputs: 2 }])] {
        let (mut case, input) = Case::fed();
        let all = [input, case.process(0), case.process(2)];
        case.history.final_offset(IN, Some(1));
        assert_eq!(case.end(&all[..1 + shown]), expected);
    }
}

#[test]
fn an_offset_shows_only_once_its_transaction_may_commit() {
    let mut case = Case::new();
    let [open, aborted, committing] = [1, 2, 3].map(|offset| {
        let transaction = case.begin(VERSION_2);
        case.history.send_offset(transaction, None, Input { log: IN, offset });
        transaction
    });
    case.history.aborted(aborted);
    case.history.committing(committing);
    let floor = case.history.group.floor(0);
    (1..=3).for_each(|offset| case.history.group.fetched(floor, Some(offset)));
    case.history.aborted(open);
    assert_eq!(case.end(&[]), [1, 2].map(|offset| PhantomCommit { partition: 0, offset }));
}

#[test]
fn a_record_may_be_read_once_its_commit_has_been_asked_for() {
    for (has_asked, expected) in [(true, &[][..]), (false, &[EarlyRead { value: Value(0), offset: 0 }])] {
        let mut case = Case::new();
        let transaction = case.begin(VERSION_2);
        let written = case.write(transaction, OUT, 0);
        if has_asked {
            case.history.committing(transaction);
        }
        case.read(written);
        assert_eq!(case.end(&[written]), expected);
    }
}

#[test]
fn two_transactions_do_not_read_each_others_writes() {
    let mut case = Case::new();
    let [first, second] = [(); 2].map(|()| case.begin(VERSION_2));
    let written = [case.write(first, IN, 0), case.write(second, OUT, 0)];
    for (transaction, other) in [(first, written[1]), (second, written[0])] {
        case.read(other);
        case.commit(transaction);
    }
    let (value, offset) = (Value(0), 0);
    assert_eq!(case.end(&written), [EarlyRead { value, offset }, EarlyStable { value, offset }]);
}

#[test]
fn the_last_stable_offset_passes_an_open_transaction_only_by_aborting_it() {
    for (shown, expected) in [(0, &[][..]), (1, &[EarlyStable { value: Value(0), offset: 4 }])] {
        let mut case = Case::new();
        let transaction = case.begin(VERSION_2);
        let written = [case.write(transaction, OUT, 4)];
        case.history.log(OUT).last_stable_offset(0, 5);
        case.history.committing(transaction);
        assert_eq!(case.end(&written[..shown]), expected);
    }
}

#[test]
fn the_last_stable_offset_neither_goes_back_nor_stays_behind() {
    let mut case = Case::new();
    case.history.read(OUT, 0..5, &[]);
    let floor = case.history.log(OUT).floor(Gauge::LastStable);
    [5, 4].into_iter().for_each(|stable| case.history.log(OUT).last_stable_offset(floor, stable));
    assert_eq!(case.end(&[]), [WentBack { gauge: Gauge::LastStable, from: 5, to: 4 }]);
    assert_eq!([stabilised(5, 5), stabilised(4, 5)], [Ok(()), Err(Stuck { last_stable: 4, end: 5 })]);
}

/// How a record of an aborted transaction came to be committed.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Late {
    /// The permitted limit.
    JoinsTheNext,
    JoinsAfterOneThatWritesElsewhere,
    UnderVersion2,
    WasAcknowledged,
    WasRefused,
    InALaterEpoch,
    OfALaterInstance,
    ButTheNextAborts,
    AfterTheNextWrite,
}

#[test]
fn only_an_unanswered_write_of_the_older_protocol_may_join_the_next_transaction() {
    use Late::*;
    let excused = [JoinsTheNext, JoinsAfterOneThatWritesElsewhere];
    let others = [
        UnderVersion2,
        WasAcknowledged,
        WasRefused,
        InALaterEpoch,
        OfALaterInstance,
        ButTheNextAborts,
        AfterTheNextWrite,
    ];
    for how in excused.into_iter().chain(others) {
        let (mut case, input) = Case::fed();
        let epoch = if how == UnderVersion2 { VERSION_2 } else { OLDER };
        let first = case.begin(epoch);
        let late = case.send(first, OUT, Some(8));
        case.history.stands_for(late, Input { log: IN, offset: 0 });
        match how {
            WasAcknowledged => case.history.written(late, Some(5)),
            WasRefused => case.history.refused(late),
            _ => {}
        }
        case.history.aborted(first);
        match how {
            OfALaterInstance => case.producer = case.history.starting("id"),
            AfterTheNextWrite | JoinsAfterOneThatWritesElsewhere => {
                let between = case.begin(epoch);
                case.write(between, if how == AfterTheNextWrite { OUT } else { TABLE }, 2);
                case.history.aborted(between);
            }
            _ => {}
        }
        let next = case.begin(if how == InALaterEpoch { Some(1) } else { epoch });
        let output = case.write(next, OUT, 6);
        case.history.stands_for(output.1, Input { log: IN, offset: 0 });
        case.history.send_offset(next, None, Input { log: IN, offset: 1 });
        let commits = how != ButTheNextAborts;
        if commits {
            case.commit(next)
        } else {
            case.history.aborted(next)
        }
        case.history.final_offset(IN, commits.then_some(1));

        let (value, offset) = (late.value, 5);
        let mut expected = Vec::from_iter((!excused.contains(&how)).then_some(AbortedRead { value, offset }));
        expected.extend((how == WasRefused).then_some(RefusedButRead { value, offset }));
        assert_eq!(case.end(&[input, (5, late), output][..2 + usize::from(commits)]), expected, "{how:?}");
    }
}

#[test]
fn a_replaced_producer_writes_and_commits_nothing() {
    let fenced = [FencedWrite { value: Value(1), offset: 1 }, FencedTransaction { id: "id".into() }];
    for (twin, has_started, expected) in [("id", false, &[][..]), ("other", true, &[]), ("id", true, &fenced)] {
        let mut case = Case::new();
        let transaction = case.begin(OLDER);
        let before = case.write(transaction, OUT, 0);
        let twin = case.history.starting(twin);
        if has_started {
            case.history.started(twin);
        }
        let after = case.write(transaction, OUT, 1);
        case.history.committing(transaction);
        assert_eq!(case.end(&[before, after]), expected);
    }
}

#[test]
fn of_two_producers_that_start_together_either_may_win() {
    let mut case = Case::new();
    let twins = ["id"; 2].map(|id| case.history.starting(id));
    twins.into_iter().for_each(|twin| case.history.started(twin));
    let transaction = case.history.begin(twins[0], OLDER);
    case.commit(transaction);
    assert_eq!(case.end(&[]), []);
}

#[test]
fn an_aborted_value_or_tombstone_supersedes_nothing() {
    for size in [Some(8), None] {
        let mut case = Case::new();
        let [kept, aborted] = [(); 2].map(|()| case.begin(VERSION_2));
        case.write(kept, TABLE, 0);
        case.commit(kept);
        let sent = case.send(aborted, TABLE, size);
        case.history.written(sent, Some(2));
        case.history.aborted(aborted);
        assert_eq!(case.end(&[]), [NewestMissing { key: Key(9), offset: 0, from: "copy".into() }]);
    }
}

#[test]
fn replicas_have_a_marker_for_each_record_and_the_same_one() {
    let mut case = Case::new();
    let transaction = case.begin(VERSION_2);
    let written = case.write(transaction, OUT, 0);
    case.history.aborted(transaction);
    let stored = [(records(&case.bytes, OUT, &[written])[0], Some(7))];
    let marker = |offset, producer, commits| Marker { offset, producer, commits };
    case.history.final_replica(OUT, "a", 0, &stored, &[marker(1, 8, true), marker(2, 7, false), marker(3, 7, true)]);
    assert_eq!(case.history.log(OUT).take_anomalies(), []);
    case.history.final_replica(OUT, "b", 0, &stored, &[marker(1, 8, true)]);
    case.history.final_replica(OUT, "c", 0, &stored, &[marker(2, 7, true)]);
    let expected = [
        Hanging { offset: 0, copy: "b".into() },
        OutcomesDiffer { offset: 2, copies: ["a".into(), "c".into()] },
        Diverged { offset: 0, copies: ["b".into(), "c".into()] },
        AbortedRead { value: Value(0), offset: 0 },
    ];
    assert_eq!(case.history.judge()[OUT], expected);
}
