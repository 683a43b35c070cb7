//! The index of aborted transactions. Clients do the filtering, so an entry that is missing shows them aborted
//! records (T10).
//!
//! Entries are in the order of their markers. The newest are among the log's contents, and so in the manifest and in
//! memory. The others are in files, called parts, of which the contents know only the bounds.

mod file;
mod lookup;
mod outcomes;
mod upkeep;

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

pub(crate) use self::file::{SLOT, find, first_bad_slot};
pub(crate) use self::outcomes::Outcomes;
pub(crate) use self::upkeep::if_due;
use crate::log::{LARGEST, is_possible};

/// A transaction that was aborted. Its records are its producer's transactional ones from `first` to `marker`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Aborted {
    pub producer: ProducerId,
    /// Of the marker.
    pub epoch: ProducerEpoch,
    pub first: Offset,
    pub marker: Offset,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Aborts {
    pub parts: Vec<Part>,
    /// These follow the last part.
    pub recent: Vec<Aborted>,
    /// Of all parts, which says how far ahead a reader must look.
    longest: i64,
}

/// A file of entries whose markers were in one segment.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Part {
    pub generation: u64,
    /// It has every entry with a marker from `base` on and before `end`. After a truncation its file may have more.
    pub base: Offset,
    pub end: Offset,
    /// Of the slots that are synced. These are never written again.
    pub count: u32,
    /// Where the earliest of its transactions began, and the most offsets from a beginning to its marker.
    reach: Offset,
    longest: i64,
    /// It takes no more entries.
    sealed: bool,
}

impl Aborted {
    pub(crate) fn is_possible(self) -> bool {
        is_possible(self.first) && is_possible(self.marker)
    }
}

impl Part {
    fn new(generation: u64, base: Offset) -> Self {
        Self { generation, base, end: base, count: 0, reach: base, longest: 0, sealed: false }
    }

    fn with(self, entry: &Aborted) -> Self {
        Self {
            end: self.end.max(entry.marker + 1),
            count: self.count + 1,
            reach: self.reach.min(entry.first),
            longest: self.longest.max(entry.marker - entry.first),
            ..self
        }
    }

    /// `dir` is its log's.
    pub fn path(&self, dir: &str) -> String {
        format!("{dir}/{:020}.{}.txn", self.base.0, self.generation)
    }

    pub fn is_possible(&self) -> bool {
        [self.base, self.end, self.reach, Offset(self.longest)].into_iter().all(is_possible)
            && self.base < self.end
            && self.generation < LARGEST
    }
}

impl Aborts {
    /// Where to find the transactions that begin before the end of `offsets` and have their marker from its start on.
    pub fn overlapping(
        &self,
        offsets: &Range<Offset>,
    ) -> (impl Iterator<Item = &Part>, impl Iterator<Item = &Aborted>) {
        let parts = &self.parts[self.parts.partition_point(|part| part.end <= offsets.start)..];
        let recent = &self.recent[self.recent.partition_point(|entry| entry.marker < offsets.start)..];
        let (end, beyond) = (offsets.end, offsets.end.0.saturating_add(self.longest));
        let parts = &parts[..parts.partition_point(|part| part.base.0 < beyond)];
        (parts.iter().filter(move |part| part.reach < end), recent.iter().filter(move |entry| entry.first < end))
    }

    /// Takes in a new part, or one that stands for the one with the same base.
    pub fn put(&mut self, part: Part) {
        self.recent.retain(|entry| entry.marker >= part.end);
        self.recent.shrink_to(upkeep::MOST_RECENT);
        self.longest = self.longest.max(part.longest);
        match self.parts.binary_search_by_key(&part.base, |known| known.base) {
            Ok(at) => self.parts[at] = part,
            Err(at) => self.parts.insert(at, part),
        }
    }

    pub fn trim(&mut self, start: Offset) {
        self.parts.retain(|part| part.end > start);
        self.recent.retain(|entry| entry.marker >= start);
    }

    pub fn truncate(&mut self, end: Offset) {
        self.recent.retain(|entry| entry.marker < end);
        self.parts.retain(|part| part.base < end);
        if let Some(last) = self.parts.last_mut().filter(|last| last.end > end) {
            (last.end, last.sealed) = (end, true);
        }
    }

    pub fn are_possible(&self) -> bool {
        let bounds = self.parts.iter().flat_map(|part| [part.base, part.end]);
        self.parts.iter().all(|part| part.is_possible() && part.longest <= self.longest)
            && self.recent.iter().all(|entry| entry.is_possible())
            && bounds.chain(self.recent.iter().map(|entry| entry.marker)).is_sorted()
    }
}
