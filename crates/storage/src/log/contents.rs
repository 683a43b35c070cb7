//! What a log holds, apart from the bytes themselves. The same code changes it live and when the journal is replayed.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::Header;
use sortie_protocol::{LeaderEpoch, Offset, PartitionId, ProducerId, Timestamp};

use super::epochs::Epochs;
use super::marks::{Mark, Marks};
use super::producers::{Idle, Producers};
use super::transactions::Ending;
use crate::aborts::{Aborts, Part};
use crate::cleaner::Compacted;
use crate::layout::{LogName, SegmentName};
use crate::segment::Place;

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Contents {
    pub partition: PartitionId,
    /// Zero until the first change.
    pub number: u64,
    /// How many changes and batches have been applied. Replay skips those that a manifest already had.
    pub changes: u64,
    /// The first offset that can be read. The first segment may start before it, or after.
    pub start: Offset,
    pub end: Offset,
    /// Known to be committed. It may lag.
    pub high_watermark: Offset,
    pub compacted: Compacted,
    /// No batch from here on came after a gap or without its records, as those do that are copied from a compacted log.
    pub thinned_to: Offset,
    /// Each starts where the one before it ends, and ends with a batch unless it is empty.
    pub segments: VecDeque<Segment>,
    pub epochs: Epochs,
    pub producers: Producers,
    pub marks: Marks,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Segment {
    pub base: Offset,
    pub generation: u64,
    pub end: Offset,
    pub size: u64,
    pub max_timestamp: Timestamp,
    /// Of its batches' headers.
    pub digest: u32,
    /// Broker time of the first and the last append.
    pub opened_at: Timestamp,
    pub appended_at: Timestamp,
    /// It takes no more appends, even if it is the last. After a truncation its file may be longer than `size`.
    pub cut: bool,
}

impl Segment {
    pub fn new(base: Offset, generation: u64, now: Timestamp) -> Self {
        let max_timestamp = Place::NO_TIMESTAMP;
        Self {
            base,
            generation,
            end: base,
            size: 0,
            max_timestamp,
            digest: 0,
            opened_at: now,
            appended_at: now,
            cut: false,
        }
    }

    /// Where the next batch would go.
    pub fn end_place(&self) -> Place {
        Place { offset: self.end, position: self.size, max_timestamp_before: self.max_timestamp, digest: self.digest }
    }

    /// Adds a batch, and returns its place.
    pub fn add(&mut self, header: &Header) -> Place {
        let place = self.end_place();
        self.end_at(place.after(header));
        place
    }

    fn end_at(&mut self, place: Place) {
        Place {
            offset: self.end,
            position: self.size,
            max_timestamp_before: self.max_timestamp,
            digest: self.digest,
        } = place;
    }

    /// The time of its newest record.
    pub fn newest(&self) -> Timestamp {
        if self.max_timestamp.0 < 0 { self.appended_at } else { self.max_timestamp }
    }
}

/// Any change but an append.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum Change {
    Create(PartitionId),
    /// Starts a segment at the end of the log.
    Roll {
        generation: u64,
    },
    Mark(Mark),
    /// Drops the batch at this place and all after it. In a damaged segment only the offset is known, and the rest
    /// stays as it was until the segment is repaired.
    Truncate(Place),
    /// Moves the start forward.
    Trim(Offset),
    /// Drops everything.
    Reset(Box<Beginning>),
    ExpireProducers(Idle),
    /// Producers up to this id may have written batches that compaction has removed.
    ForgetProducers(ProducerId),
    /// Puts a compacted segment, whose file is synced, in the place of those that cover the same offsets.
    Replace(Segment),
    /// Ends a pass of compaction.
    Compacted {
        to: Offset,
        tombstones_from: Offset,
    },
    CompactedEverywhere(Mark),
    /// Follows the batch of each marker.
    End(Ending),
    /// Follows a truncation of settled markers, with the producers whose transactions are open again.
    Reopen(Box<Producers>),
    /// All that the batches say of transactions, after a salvage has lost some of them.
    Retraced(Box<Producers>),
    /// Comes before a salvage drops batches, so that one which is interrupted still leads to `Retraced`.
    Untraced,
    /// Names a part of the index of aborted transactions, whose file is synced.
    Indexed(Part),
}

/// All that an empty log knows.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Beginning {
    pub start: Offset,
    /// Of the record before the start. With it, any later leader can tell that this log is a prefix of its own (R16).
    pub(super) epoch: Option<LeaderEpoch>,
    /// When the record at the start was appended.
    pub(super) time: Option<Timestamp>,
    pub(super) producers: Producers,
}

/// How much of a log to keep. `None` is no limit.
#[derive(Clone, Copy, Debug, Default)]
pub struct Retention {
    pub ms: Option<i64>,
    pub bytes: Option<u64>,
}

impl Contents {
    pub fn new(partition: PartitionId) -> Self {
        Self {
            partition,
            number: 0,
            changes: 0,
            start: Offset(0),
            end: Offset(0),
            high_watermark: Offset(0),
            compacted: Compacted::new(Offset(0)),
            thinned_to: Offset(0),
            segments: VecDeque::new(),
            epochs: Epochs::default(),
            producers: Producers::default(),
            marks: Marks::default(),
        }
    }

    pub fn name(&self) -> LogName {
        LogName { partition: self.partition, number: self.number }
    }

    pub fn name_of(&self, segment: &Segment) -> SegmentName {
        SegmentName { log: self.name(), base: segment.base, generation: segment.generation }
    }

    pub fn size(&self) -> u64 {
        self.segments.iter().map(|segment| segment.size).sum()
    }

    /// The first segment with a batch that ends after `offset`.
    pub fn segment_holding(&self, offset: Offset) -> Option<&Segment> {
        self.segments.get(self.segments.partition_point(|segment| segment.end <= offset))
    }

    pub fn segment(&self, generation: u64) -> Option<&Segment> {
        self.segments.iter().rfind(|segment| segment.generation == generation)
    }

    /// Every transaction that begins before this has its marker below the high watermark (T9).
    pub fn last_stable(&self) -> Offset {
        let undecided = self.producers.transactions().and_then(|transactions| transactions.first_undecided());
        undecided.map_or(self.high_watermark, |first| first.max(self.start).min(self.high_watermark))
    }

    pub fn raise_high_watermark(&mut self, offset: Offset) {
        self.high_watermark = self.high_watermark.max(offset);
        self.producers.settle(self.high_watermark);
    }

    pub fn aborts(&self) -> Option<&Aborts> {
        Some(&self.producers.transactions()?.aborts)
    }

    pub fn parts(&self) -> &[Part] {
        self.aborts().map_or(&[], |aborts| &aborts.parts)
    }

    /// Every replica has compacted away the aborted records before this, and no repair takes one back.
    pub fn aborts_needed_from(&self) -> Offset {
        self.start.max(self.compacted.everywhere.last_offset())
    }

    /// Whether this batch from another replica is older than that, so that its outcome may be known no longer.
    pub fn has_outlived(&self, batch: &Header) -> bool {
        let everywhere = self.compacted.everywhere.last_offset();
        batch.awaits_marker() && self.start < everywhere && batch.end_offset() <= everywhere
    }

    /// Adds a batch to the last segment, and returns its place there.
    pub fn append(&mut self, header: &Header) -> Place {
        let now = self.marks.latest();
        let segment = self.segments.back_mut().expect("a roll comes before the first append");
        let place = segment.add(header);
        self.changes += 1;
        self.end = header.end_offset();
        segment.appended_at = now;
        if header.record_count == 0 {
            self.thinned_to = self.end;
        } else if header.base_offset > place.offset {
            self.thinned_to = header.base_offset;
        }
        self.epochs.note(header.leader_epoch, header.base_offset);
        self.producers.note(header, now);
        // From before any gap, which a read that ends at the last stable offset would otherwise cross.
        self.producers.note_transaction(header, place.offset);
        place
    }

    /// Returns the segments that the change removed.
    pub fn apply(&mut self, change: &Change) -> Vec<Segment> {
        self.changes += 1;
        match *change {
            Change::Create(_) => {}
            Change::Roll { generation } => {
                self.segments.push_back(Segment::new(self.end, generation, self.marks.latest()))
            }
            Change::Mark(mark) => self.marks.add(mark),
            Change::ExpireProducers(idle) => self.producers.expire(idle),
            Change::ForgetProducers(id) => self.producers.forget_up_to(id),
            Change::Replace(segment) => {
                let from = self.segments.partition_point(|old| old.end <= segment.base);
                let to = self.segments.partition_point(|old| old.base < segment.end);
                let removed = self.segments.drain(from..to).collect();
                self.segments.insert(from, segment);
                return removed;
            }
            Change::Compacted { to, tombstones_from } => {
                (self.compacted.to, self.compacted.tombstones_from) = (to, tombstones_from);
                self.compacted.trim(self.start);
            }
            Change::CompactedEverywhere(mark) => {
                self.compacted.everywhere.add(mark);
                self.producers.trim_aborts(self.aborts_needed_from());
            }
            Change::End(ending) => self.producers.end_transaction(ending, self.marks.latest()),
            Change::Reopen(ref traced) => self.producers.reopen(traced),
            Change::Retraced(ref traced) => self.producers.adopt(traced),
            Change::Untraced => self.producers.distrust_transactions(),
            Change::Indexed(part) => self.producers.index(part),
            Change::Truncate(place) => return self.truncate(place),
            Change::Trim(start) => {
                self.start = start;
                self.raise_high_watermark(start);
                self.producers.trim_aborts(start);
                self.compacted.trim(start);
                self.epochs.trim(start);
                self.marks.trim(start);
                return self.segments.drain(..self.segments.partition_point(|segment| segment.end <= start)).collect();
            }
            Change::Reset(ref beginning) => {
                let Beginning { start, epoch, time, producers } = (**beginning).clone();
                let (number, changes) = (self.number, self.changes);
                let empty = Self { compacted: Compacted::new(start), ..Self::new(self.partition) };
                let mut reset = Self { number, changes, start, end: start, high_watermark: start, producers, ..empty };
                epoch.into_iter().for_each(|epoch| reset.epochs.note(epoch, start + -1));
                time.into_iter().for_each(|time| reset.marks.add(Mark { offset: start, time }));
                return std::mem::replace(self, reset).segments.into();
            }
        }
        Vec::new()
    }

    fn truncate(&mut self, place: Place) -> Vec<Segment> {
        let end = place.offset;
        let removed = self.segments.split_off(self.segments.partition_point(|segment| segment.base < end));
        if let Some(last) = self.segments.back_mut() {
            if last.end > end {
                last.end_at(place);
            }
            last.cut = true;
        }
        self.end = end;
        (self.start, self.high_watermark) = (self.start.min(end), self.high_watermark.min(end));
        self.thinned_to = self.thinned_to.min(end);
        self.compacted.truncate(end);
        self.epochs.truncate(end);
        self.producers.truncate(end);
        self.marks.truncate(end);
        removed.into()
    }

    /// Where the log would start without the whole, stable segments that `retention` does not keep. Passing an open
    /// transaction would move the last stable offset, which a successor that has yet to trim would take back.
    pub fn start_after(&self, retention: Retention, now: Timestamp) -> Offset {
        let mut size = retention.bytes.map_or(0, |_| self.size());
        let expired = self.segments.iter().take_while(|segment| {
            size = size.saturating_sub(segment.size);
            let too_old = retention.ms.is_some_and(|ms| now.0.saturating_sub(segment.newest().0) > ms);
            segment.end <= self.last_stable() && (too_old || retention.bytes.is_some_and(|bytes| size >= bytes))
        });
        expired.last().map_or(self.start, |segment| segment.end.max(self.start))
    }
}
