//! What can be said of the transactions once everything has been read.

use std::collections::BTreeMap;

use super::log::{Answer, Write};
use super::{Attempt, Input, Sent, State, Transactions};
use crate::{Anomaly, Value};

impl Transactions {
    /// Each log's anomalies; the group keeps its own. Call it once, after every log has had a final copy.
    pub fn judge(&mut self) -> Vec<Vec<Anomaly>> {
        let took_effect = Vec::from_iter(self.attempts.iter().map(|attempt| self.took_effect(attempt)));
        let mut found = Vec::new();
        for (number, attempt) in self.attempts.iter().enumerate() {
            if took_effect[number] {
                found.extend(self.missing_parts(attempt));
                let (id, log) =
                    (&self.instances[attempt.instance.0].id, attempt.records.first().map_or(0, |it| it.log));
                found.extend(attempt.is_fenced.then(|| (log, Anomaly::FencedTransaction { id: id.clone() })));
            } else if attempt.state == State::Aborted {
                for &sent @ Sent { log, value } in &attempt.records {
                    match self.write(sent).seen_at {
                        Some(_) if self.joined_next(number, sent, &took_effect) => self.excused += 1,
                        Some(offset) => found.push((log, Anomaly::AbortedRead { value, offset })),
                        None => {}
                    }
                }
            }
        }
        found.extend(self.inputs_not_once(&took_effect));
        found.into_iter().for_each(|(log, anomaly)| self.logs[log].history.anomalies.push(anomaly));

        let effective = self.attempts.iter().zip(&took_effect).filter(|(_, took_effect)| **took_effect);
        effective.flat_map(|(attempt, _)| &attempt.offsets).for_each(|&(_, commit)| self.group.acknowledged(commit));
        for log in &mut self.logs {
            for (value, write) in (0..).map(Value).zip(&log.writes).filter(|(_, it)| took_effect[it.transaction.0]) {
                // Whether compaction may have taken it is for the log's own history to say.
                if let Some(offset) = write.offset().filter(|_| log.history.is_compacted) {
                    log.history.acknowledged(value, offset);
                }
            }
            let early =
                log.overtaken.iter().filter(|(value, _)| took_effect[log.writes[value.0 as usize].transaction.0]);
            log.history.anomalies.extend(early.map(|&(value, offset)| Anomaly::EarlyStable { value, offset }));
        }
        self.logs.iter_mut().map(|log| log.history.take_anomalies()).collect()
    }

    /// Whether its producer was told so, or any part of it shows.
    fn took_effect(&self, attempt: &Attempt) -> bool {
        let shows = || {
            attempt.records.iter().any(|&sent| self.write(sent).seen_at.is_some())
                || attempt.offsets.iter().any(|&(_, commit)| self.group.took_effect(commit))
        };
        attempt.state == State::Committed || attempt.state == State::Committing && shows()
    }

    fn missing_parts(&self, attempt: &Attempt) -> impl Iterator<Item = (usize, Anomaly)> {
        let is_missing = |&&sent: &&Sent| {
            let (history, write) = (&self.logs[sent.log].history, self.write(sent));
            let is_kept = |start| write.offset().unwrap_or(0) >= start && !history.is_compacted;
            write.seen_at.is_none() && history.last_copy.as_ref().is_some_and(|copy| is_kept(copy.start))
        };
        let offsets = attempt.offsets.iter().filter_map(|&(Input { log, offset }, _)| {
            let committed = self.logs[log].final_offset.filter(|&committed| committed < Some(offset))?;
            Some((log, Anomaly::TornOffset { offset, committed }))
        });
        attempt
            .records
            .iter()
            .filter(is_missing)
            .map(|sent| (sent.log, Anomaly::Torn { value: sent.value }))
            .chain(offsets)
    }

    /// The one limit of the older protocol (T2): a write whose outcome its producer never learnt arrives after the
    /// abort, and commits with a later transaction of the same epoch. Sequence numbers keep it from passing the
    /// producer's next write to that log.
    fn joined_next(&self, aborted: usize, sent: Sent, took_effect: &[bool]) -> bool {
        let Attempt { instance, kept_epoch, .. } = self.attempts[aborted];
        if kept_epoch.is_none() || self.write(sent).answer != Answer::None {
            return false;
        }
        let is_next_write = |&it: &Sent| it.log == sent.log && matches!(self.write(it).answer, Answer::Written(_));
        let mut later = self.attempts.iter().zip(took_effect).skip(aborted + 1);
        let candidate = later.find(|&(attempt, &took_effect)| {
            (attempt.instance, attempt.kept_epoch) == (instance, kept_epoch)
                && (took_effect || attempt.records.iter().any(is_next_write))
        });
        candidate.is_some_and(|(_, &took_effect)| took_effect)
    }

    /// A record of an aborted transaction is no output: if it shows, it has been reported or excused.
    fn inputs_not_once(&self, took_effect: &[bool]) -> Vec<(usize, Anomaly)> {
        let (mut counts, mut found) = (BTreeMap::<_, usize>::new(), Vec::new());
        for write in self.logs.iter().flat_map(|log| &log.writes) {
            if let Some(source) = write.source.filter(|_| write.seen_at.is_some() && took_effect[write.transaction.0]) {
                *counts.entry(source).or_default() += 1;
            }
        }
        for (number, log) in self.logs.iter().enumerate() {
            let Some(next) = log.final_offset else { continue };
            for (offset, _) in (0..).zip(&log.history.log).filter(|(_, slot)| slot.record.is_some()) {
                let outputs = counts.get(&Input { log: number, offset }).copied().unwrap_or(0);
                if outputs != usize::from(Some(offset) < next) {
                    found.push((number, Anomaly::NotOnce { offset, outputs }));
                }
            }
        }
        found
    }

    fn write(&self, sent: Sent) -> &Write {
        &self.logs[sent.log].writes[sent.value.0 as usize]
    }
}
