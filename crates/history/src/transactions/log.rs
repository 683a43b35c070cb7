//! One log's part in the transactions: what was sent to it, and what readers and replicas have as committed.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Input, State, Transaction, Transactions};
use crate::{Anomaly, History, Marker, Markers, Record, Stored, Value};

pub(super) struct Log {
    pub history: History,
    /// By their values.
    pub writes: Vec<Write>,
    /// Those that were acknowledged, by offset. Nothing else says whose a tombstone is.
    pub placed: BTreeMap<i64, Value>,
    /// Those below the last stable offset when their producer asked to commit, which it must then not be able to.
    pub overtaken: Vec<(Value, i64)>,
    /// The group's last word on it, if the loops read it.
    pub final_offset: Option<Option<i64>>,
    /// By offset, with the first copy that had each.
    markers: BTreeMap<i64, (Marker, String)>,
}

pub(super) struct Write {
    pub transaction: Transaction,
    pub source: Option<Input>,
    pub answer: Answer,
    /// Where it was found to be committed.
    pub seen_at: Option<i64>,
    /// Its producer had been replaced when it was sent.
    pub is_fenced: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Answer {
    None,
    Written(Option<i64>),
    Refused,
}

impl Log {
    pub fn new(mut history: History) -> Self {
        history.has_gaps = true;
        let (writes, placed, overtaken, markers) = Default::default();
        Self { history, writes, placed, overtaken, final_offset: None, markers }
    }

    pub fn write(&mut self, value: Value) -> &mut Write {
        &mut self.writes[value.0 as usize]
    }
}

impl Write {
    pub fn offset(&self) -> Option<i64> {
        if let Answer::Written(offset) = self.answer { offset } else { None }
    }
}

impl Transactions {
    /// A reader under `read_committed` has passed these offsets, and was given these records.
    pub fn read(&mut self, log: usize, passed: Range<i64>, records: &[Record]) {
        self.see(log, records);
        let history = self.log(log);
        history.read(passed.start, records.iter().copied());
        history.skip(records.last().map_or(passed.start, |last| last.offset + 1)..passed.end);
        history.last_stable_offset(0, passed.end);
    }

    /// As [`History::final_copy`], with the records that a reader under `read_committed` was given.
    pub fn final_read(&mut self, log: usize, name: &str, start: i64, records: &[Record]) {
        self.see(log, records);
        self.log(log).final_copy(name, start, records.iter().copied());
    }

    /// The same for all that a replica holds, each record with the producer of its transaction.
    pub fn final_replica(
        &mut self,
        log: usize,
        name: &str,
        start: i64,
        records: &[(Record, Option<i64>)],
        markers: &[Marker],
    ) {
        let Log { history, markers: known, .. } = &mut self.logs[log];
        for &marker in markers {
            let (first, copy) = known.entry(marker.offset).or_insert_with(|| (marker, name.to_owned()));
            if *first != marker {
                let copies = [copy.clone(), name.to_owned()];
                history.anomalies.push(Anomaly::OutcomesDiffer { offset: marker.offset, copies });
            }
        }
        let (markers, mut committed) = (Markers::new(markers.iter().copied()), Vec::new());
        for &(record, producer) in records {
            match markers.commits(producer, record.offset) {
                Some(commits) => committed.extend(commits.then_some(record)),
                None => history.anomalies.push(Anomaly::Hanging { offset: record.offset, copy: name.to_owned() }),
            }
        }
        self.final_read(log, name, start, &committed);
    }

    /// The group's stable offset for a log that the loops read, once they have all stopped.
    pub fn final_offset(&mut self, log: usize, offset: Option<i64>) {
        self.group.fetched(self.group.floor(log as i32), offset);
        self.logs[log].final_offset = Some(offset);
    }

    fn see(&mut self, log: usize, records: &[Record]) {
        let log = &mut self.logs[log];
        for &record @ Record { offset, .. } in records {
            let value = match log.history.identify(record) {
                Some(Stored::Value(value)) => Some(value),
                Some(Stored::Tombstone(_)) => log.placed.get(&offset).copied(),
                None => None,
            };
            let Some(value) = value else { continue };
            let write = log.write(value);
            if write.seen_at.replace(offset).is_none() && self.attempts[write.transaction.0].state == State::Open {
                log.history.anomalies.push(Anomaly::EarlyRead { value, offset });
            }
        }
    }
}
