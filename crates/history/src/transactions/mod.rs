//! The history of transactions that read some logs, write others and commit one group's offsets.
//!
//! Each log's own [`History`] is told only of what is committed, so it judges the view under `read_committed`. Logs go
//! by their numbers, which are also the group's partitions.

mod log;
#[cfg(test)]
mod tests;
mod verdict;

use std::collections::BTreeMap;

use self::log::{Answer, Log, Write};
use crate::{Anomaly, Commit, Gauge, GroupHistory, History, Key, Value};

pub struct Transactions {
    pub group: GroupHistory,
    logs: Vec<Log>,
    instances: Vec<Life>,
    /// By transactional id, those that have started and have not been replaced.
    live: BTreeMap<String, Vec<Instance>>,
    attempts: Vec<Attempt>,
    /// How many late writes the verdict has excused.
    pub excused: usize,
}

/// Names one of the producers that have had a transactional id.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Instance(usize);

/// Names one transaction. They are numbered as they begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Transaction(usize);

/// Names one record of a transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sent {
    pub log: usize,
    pub value: Value,
}

/// A record that a loop has read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Input {
    pub log: usize,
    pub offset: i64,
}

struct Life {
    id: String,
    /// Those that had started before it asked to.
    predecessors: Vec<Instance>,
    is_replaced: bool,
}

struct Attempt {
    instance: Instance,
    kept_epoch: Option<i16>,
    state: State,
    records: Vec<Sent>,
    offsets: Vec<(Input, Commit)>,
    /// Its producer had been replaced when it asked to commit.
    is_fenced: bool,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Open,
    Committing,
    Committed,
    Aborted,
}

impl Transactions {
    pub fn new(logs: impl IntoIterator<Item = History>, group: GroupHistory) -> Self {
        let logs = logs.into_iter().map(Log::new).collect();
        Self { group, logs, instances: Vec::new(), live: BTreeMap::new(), attempts: Vec::new(), excused: 0 }
    }

    /// For what is said of a log's ends. Its records go through the other methods.
    pub fn log(&mut self, log: usize) -> &mut History {
        &mut self.logs[log].history
    }

    /// How many transactions are known to have committed, and how many others began.
    pub fn counts(&self) -> (usize, usize) {
        let committed = self.attempts.iter().filter(|attempt| attempt.state == State::Committed).count();
        (committed, self.attempts.len() - committed)
    }

    /// A new producer is about to ask for this transactional id.
    pub fn starting(&mut self, id: &str) -> Instance {
        let predecessors = self.live.get(id).cloned().unwrap_or_default();
        self.instances.push(Life { id: id.to_owned(), predecessors, is_replaced: false });
        Instance(self.instances.len() - 1)
    }

    /// It has been given its epoch, which fences its predecessors.
    pub fn started(&mut self, instance: Instance) {
        for predecessor in std::mem::take(&mut self.instances[instance.0].predecessors) {
            self.instances[predecessor.0].is_replaced = true;
        }
        let live = self.live.entry(self.instances[instance.0].id.clone()).or_default();
        live.retain(|other| !self.instances[other.0].is_replaced);
        live.push(instance);
    }

    /// Under the older protocol, `kept_epoch` is the epoch that the producer shares between its transactions.
    pub fn begin(&mut self, instance: Instance, kept_epoch: Option<i16>) -> Transaction {
        let (records, offsets) = Default::default();
        self.attempts.push(Attempt { instance, kept_epoch, state: State::Open, records, offsets, is_fenced: false });
        Transaction(self.attempts.len() - 1)
    }

    /// Makes a record, as [`History::send_keyed`] does.
    pub fn send(
        &mut self,
        transaction: Transaction,
        log: usize,
        key: Key,
        size: Option<usize>,
    ) -> (Sent, Option<Vec<u8>>) {
        let attempt = &mut self.attempts[transaction.0];
        let (value, bytes) = self.logs[log].history.send_keyed(attempt.instance.0 as u64, key, size);
        let is_fenced = self.instances[attempt.instance.0].is_replaced;
        self.logs[log].writes.push(Write { transaction, source: None, answer: Answer::None, seen_at: None, is_fenced });
        attempt.records.push(Sent { log, value });
        (Sent { log, value }, bytes)
    }

    /// The record is the one output of this input. Its log must keep all records.
    pub fn stands_for(&mut self, sent: Sent, input: Input) {
        self.logs[sent.log].write(sent.value).source = Some(input);
    }

    /// The record was acknowledged, at this offset if the client says.
    pub fn written(&mut self, Sent { log, value }: Sent, offset: Option<i64>) {
        let log = &mut self.logs[log];
        log.write(value).answer = Answer::Written(offset);
        log.placed.extend(offset.map(|offset| (offset, value)));
        if log.write(value).is_fenced {
            log.history.anomalies.push(Anomaly::FencedWrite { value, offset: offset.unwrap_or(-1) });
        }
    }

    /// As [`History::refused`].
    pub fn refused(&mut self, Sent { log, value }: Sent) {
        self.logs[log].write(value).answer = Answer::Refused;
        self.logs[log].history.refused(value);
    }

    /// An offset is about to be sent: `next` is the first input that the transaction has left unprocessed.
    pub fn send_offset(&mut self, transaction: Transaction, by: Option<(&str, i32)>, next: Input) {
        let commit = self.group.commit_pending(by, next.log as i32, next.offset);
        self.attempts[transaction.0].offsets.push((next, commit));
    }

    /// The first request to commit is about to be sent.
    pub fn committing(&mut self, transaction: Transaction) {
        let attempt = &mut self.attempts[transaction.0];
        (attempt.state, attempt.is_fenced) = (State::Committing, self.instances[attempt.instance.0].is_replaced);
        attempt.offsets.iter().for_each(|&(_, commit)| self.group.release(commit));
        for sent in &attempt.records {
            let log = &mut self.logs[sent.log];
            let stable = log.history.floor(Gauge::LastStable);
            if let Some(offset) = log.write(sent.value).offset().filter(|&offset| offset < stable) {
                log.overtaken.push((sent.value, offset));
            }
        }
    }

    pub fn committed(&mut self, transaction: Transaction) {
        let attempt = &mut self.attempts[transaction.0];
        attempt.state = State::Committed;
        attempt.offsets.iter().for_each(|&(_, commit)| self.group.acknowledged(commit));
        for sent in &attempt.records {
            let log = &mut self.logs[sent.log];
            if let Some(offset) = log.write(sent.value).offset() {
                log.history.acknowledged(sent.value, offset);
            }
        }
    }

    /// Its producer will never ask to commit it, or the only request to do so was refused.
    pub fn aborted(&mut self, transaction: Transaction) {
        let attempt = &mut self.attempts[transaction.0];
        attempt.state = State::Aborted;
        attempt.offsets.iter().for_each(|&(_, commit)| self.group.refused(commit));
        for sent in &attempt.records {
            let log = &mut self.logs[sent.log];
            match log.write(sent.value).answer {
                Answer::Refused => {}
                // It may yet join another transaction.
                Answer::None if attempt.kept_epoch.is_some() => {}
                _ => log.history.withdraw(sent.value),
            }
        }
    }
}
