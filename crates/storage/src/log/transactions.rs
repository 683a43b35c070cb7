//! Which transactions are open in a log, and how the others ended. A log that never had one has none of this.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::{Header, Marker, Outcome};
use sortie_protocol::{Offset, ProducerId, Timestamp};

use super::is_possible;
use super::producers::State;
use crate::aborts::{Aborted, Aborts};

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Transactions {
    /// Where each that has no marker began.
    pub open: BTreeMap<ProducerId, Offset>,
    pub last_markers: BTreeMap<ProducerId, LastMarker>,
    /// Markers at or above the high watermark, in order. Until it passes them they decide nothing (T9).
    unsettled: VecDeque<Unsettled>,
    /// Where the open transactions began, and those of the unsettled markers.
    undecided: BTreeSet<Offset>,
    /// The markers before this are settled, so only the log can tell what a truncation of one reopens.
    settled_to: Offset,
    /// A producer that is not in `last_markers` has no marker from here on.
    forgotten_to: Offset,
    /// The most offsets from the beginning of a transaction to its marker.
    longest: i64,
    pub aborts: Aborts,
    /// A salvage has dropped batches since all this was worked out.
    pub is_stale: bool,
}

/// What a marker's record says, which the journal cannot learn from a header.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ending {
    pub marker: Marker,
    pub offset: Offset,
    pub timestamp: Timestamp,
    /// Compaction may have removed batches of the transaction before this, and a repair may bring them back.
    pub thinned_to: Offset,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct LastMarker {
    pub marker: Marker,
    pub offset: Offset,
    pub timestamp: Timestamp,
}

/// A marker, with all that it takes to undo it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Unsettled {
    producer: ProducerId,
    offset: Offset,
    first: Option<Offset>,
    aborted: Option<Aborted>,
    marker_before: Option<LastMarker>,
    state_before: Option<State>,
}

impl Ending {
    pub fn of(header: &Header, batch: &[u8], thinned_to: Offset) -> Option<Self> {
        let marker = header.is_control().then(|| Marker::parse(header, batch))??;
        Some(Self { marker, offset: header.base_offset, timestamp: header.max_timestamp, thinned_to })
    }
}

impl Transactions {
    /// For a log of which nothing before `offset` is known.
    pub fn starting_at(offset: Offset) -> Self {
        Self { forgotten_to: offset, ..Self::default() }
    }

    pub fn first_undecided(&self) -> Option<Offset> {
        self.undecided.first().copied()
    }

    pub fn unsettled_aborts(&self) -> impl Iterator<Item = Aborted> {
        self.unsettled.iter().filter_map(|marker| marker.aborted)
    }

    pub(super) fn begin(&mut self, producer: ProducerId, offset: Offset) {
        self.open.entry(producer).or_insert_with(|| {
            self.undecided.insert(offset);
            offset
        });
    }

    pub(super) fn end(&mut self, ending: Ending, state_before: Option<State>) {
        let Ending { marker: marker @ Marker { producer, epoch, outcome, .. }, offset, timestamp, .. } = ending;
        let first = self.open.remove(&producer);
        let marker_before = self.last_markers.insert(producer, LastMarker { marker, offset, timestamp });
        // Whatever a producer wrote in transactions since its last marker shares the outcome of this one.
        let earliest = marker_before.map_or(self.forgotten_to, |before| before.offset + 1);
        let from = first.into_iter().chain(Some(earliest).filter(|&at| at < ending.thinned_to.min(offset))).min();
        self.longest = self.longest.max(from.map_or(0, |from| offset - from));
        let aborted =
            from.filter(|_| outcome == Outcome::Abort).map(|first| Aborted { producer, epoch, first, marker: offset });
        self.unsettled.push_back(Unsettled { producer, offset, first, aborted, marker_before, state_before });
    }

    /// Takes the markers before `offset` as final.
    pub fn settle(&mut self, offset: Offset) {
        while let Some(marker) = self.unsettled.pop_front_if(|marker| marker.offset < offset) {
            marker.first.inspect(|first| _ = self.undecided.remove(first));
            self.aborts.recent.extend(marker.aborted);
            self.settled_to = marker.offset + 1;
        }
        // A replica that catches up has thousands at a time.
        self.unsettled.shrink_to(4 * self.unsettled.len().max(1));
    }

    /// If a truncation to `end` takes settled markers, the earliest that their transactions can have begun.
    pub fn reopens_from(&self, end: Offset) -> Option<Offset> {
        (end < self.settled_to).then(|| end + -self.longest)
    }

    /// Has `restore` put each producer back as it was before the markers that go.
    pub(super) fn truncate(&mut self, end: Offset, mut restore: impl FnMut(ProducerId, Option<State>)) {
        while let Some(marker) = self.unsettled.pop_back_if(|marker| marker.offset >= end) {
            match marker.first {
                Some(first) => self.open.insert(marker.producer, first),
                None => self.open.remove(&marker.producer),
            };
            match marker.marker_before {
                Some(before) => self.last_markers.insert(marker.producer, before),
                None => self.last_markers.remove(&marker.producer),
            };
            restore(marker.producer, marker.state_before);
        }
        self.open.retain(|_, first| *first < end);
        self.undecided.split_off(&end);
        let is_unknown = self.last_markers.extract_if(.., |_, marker| marker.offset >= end).count() > 0;
        self.forgotten_to = if is_unknown { end } else { self.forgotten_to.min(end) };
        self.settled_to = self.settled_to.min(end);
        self.aborts.truncate(end);
    }

    pub(super) fn forget(&mut self, producer: ProducerId) {
        if let Some(marker) = self.last_markers.remove(&producer) {
            self.forgotten_to = self.forgotten_to.max(marker.offset + 1);
        }
    }

    pub(super) fn are_possible(&self) -> bool {
        let unsettled = || self.unsettled.iter();
        let firsts = || self.open.values().copied().chain(unsettled().filter_map(|marker| marker.first));
        let markers = self.last_markers.values().chain(unsettled().filter_map(|marker| marker.marker_before.as_ref()));
        let offsets = markers.map(|marker| marker.offset).chain(unsettled().map(|marker| marker.offset));
        offsets.chain(firsts()).chain([self.settled_to, self.forgotten_to, Offset(self.longest)]).all(is_possible)
            && self.undecided == firsts().collect()
            && unsettled().all(|it| it.aborted.is_none_or(Aborted::is_possible))
            && unsettled().all(|it| it.state_before.as_ref().is_none_or(State::is_possible))
            && self.aborts.are_possible()
    }
}
