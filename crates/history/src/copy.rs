//! The final copies of a log, held against its history and against each other.

use std::collections::BTreeMap;

use crate::{Anomaly, Gauge, History, Record, Stored};

pub(crate) struct Copy {
    name: String,
    pub start: i64,
    records: Vec<(i64, Stored)>,
}

impl History {
    /// The log from `start` on as a replica or a reader has it, after all faults were healed and all writers have
    /// stopped. `name` says whose it is.
    pub fn final_copy<'a>(&mut self, name: &str, start: i64, records: impl IntoIterator<Item = impl Into<Record<'a>>>) {
        self.start_offset(self.floor(Gauge::Start), start);
        let (mut copy, mut end) = (Copy { name: name.to_owned(), start, records: Vec::new() }, start);
        for record in records {
            let record @ Record { offset, .. } = record.into();
            if offset < end {
                self.anomalies.push(Anomaly::Replayed { expected: end, offset });
            } else if offset > end && !self.has_gaps {
                self.anomalies.push(Anomaly::Skipped { expected: end, offset });
            }
            copy.records.extend(self.see(record).map(|stored| (offset, stored)));
            end = offset.saturating_add(1);
        }
        if !self.has_gaps {
            self.end_offset(self.known_end(), end);
        }
        self.find_missing(&copy, end);
        self.find_resurrected(&copy);
        if let Some(earlier) = self.last_copy.take() {
            self.find_divergence(&earlier, &copy);
        }
        self.last_copy = Some(copy);
    }

    fn find_missing(&mut self, copy: &Copy, end: i64) {
        let mut held = copy.records.iter().copied().peekable();
        for (offset, slot) in (0..).zip(&self.log).skip(copy.start.max(0) as usize) {
            while held.next_if(|&(at, _)| at < offset).is_some() {}
            let Some(record) = slot.record.filter(|&record| held.peek() != Some(&(offset, record))) else { continue };
            let name = || copy.name.clone();
            self.anomalies.push(match self.key_that_needs(record, offset).filter(|_| self.is_compacted) {
                Some(key) => Anomaly::NewestMissing { key, offset, from: name() },
                None if self.is_compacted => continue,
                None if offset < end => Anomaly::Lost { record, offset, copy: name() },
                None => Anomaly::Unseen { record, offset, copy: name() },
            });
        }
    }

    fn find_resurrected(&mut self, copy: &Copy) {
        for (offset, record) in self.essence(copy, copy.start) {
            let Some(key) = self.key_of(record).filter(|_| self.is_compacted) else { continue };
            let newest = self.log.get(self.keys[&key].newest as usize).and_then(|slot| slot.record);
            if newest == Some(Stored::Tombstone(key)) {
                self.anomalies.push(Anomaly::Resurrected { key, offset, copy: copy.name.clone() });
            }
        }
    }

    fn find_divergence(&mut self, earlier: &Copy, later: &Copy) {
        let [ours, theirs] = [earlier, later].map(|copy| self.essence(copy, earlier.start.max(later.start)));
        let shared = ours.iter().zip(&theirs).take_while(|(ours, theirs)| ours == theirs).count();
        if let Some(offset) = [ours, theirs].iter().filter_map(|records| Some(records.get(shared)?.0)).min() {
            self.anomalies.push(Anomaly::Diverged { offset, copies: [earlier.name.clone(), later.name.clone()] });
        }
    }

    /// The copy's records from an offset on, without those that compaction could still remove.
    fn essence(&self, copy: &Copy, from: i64) -> Vec<(i64, Stored)> {
        let records = copy.records.iter().copied().filter(|&(offset, _)| offset >= from);
        if !self.is_compacted {
            return records.collect();
        }
        let newest: BTreeMap<_, _> = records.clone().map(|(offset, record)| (self.key_of(record), offset)).collect();
        let stays =
            |&(offset, record): &_| matches!(record, Stored::Value(_)) && newest[&self.key_of(record)] == offset;
        records.filter(stays).collect()
    }
}
