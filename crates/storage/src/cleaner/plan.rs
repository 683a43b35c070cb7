//! When a log is cleaned, and how far.

use std::ops::Range;

use serde::{Deserialize, Serialize};
use sortie_protocol::{Offset, Timestamp};

use crate::log::{Change, LogGuard, Mark, Marks, Segment};

/// A topic's settings for compaction.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Compaction {
    pub min_lag_ms: i64,
    pub max_lag_ms: i64,
    pub min_dirty_ratio: f64,
    pub delete_retention_ms: i64,
    /// Segments are joined only if they were written within this time, since retention can delete only the whole.
    pub join_within_ms: i64,
}

/// What a replica knows of the others' compaction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Goal {
    /// The leader has compacted this far, so a follower does too, however little of its log is dirty.
    pub leader: Offset,
    /// Every replica has durably compacted this far.
    pub everywhere: Offset,
}

/// How far a log has been compacted.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Compacted {
    /// No record is left that one before this offset supersedes, and no transactional batch before it but markers.
    pub to: Offset,
    /// There is no tombstone before this, which is at most `to`, and no marker that is waiting to go.
    pub tombstones_from: Offset,
    /// When every replica was known to have compacted how far. Only then does a tombstone's time start: until then a
    /// reader may yet be given the value that it deletes (K2), and a replica may yet need it (K3).
    pub everywhere: Marks,
}

impl Compacted {
    pub fn new(start: Offset) -> Self {
        Self { to: start, tombstones_from: start, everywhere: Marks::default() }
    }

    pub fn trim(&mut self, start: Offset) {
        (self.to, self.tombstones_from) = (self.to.max(start), self.tombstones_from.max(start));
    }

    pub fn truncate(&mut self, end: Offset) {
        (self.to, self.tombstones_from) = (self.to.min(end), self.tombstones_from.min(end));
        self.everywhere.truncate(end + 1);
    }
}

pub(super) struct Plan {
    pub settings: Compaction,
    /// The log's count of rollbacks, any further one of which cancels the pass.
    pub rollbacks: u32,
    /// The records whose keys are noted. With none, the pass only removes tombstones.
    pub dirty: Range<Offset>,
    /// The tombstones and markers before this have had their time.
    pub purge_below: Offset,
    /// Logs with more go first.
    pub urgency: f64,
}

impl LogGuard<'_> {
    /// The pass that the log needs, if any. On the way it notes how far the replicas are, and ends an old last segment.
    pub(super) fn plan(&mut self) -> Option<Plan> {
        let settings = self.state.config.compaction.filter(|_| self.damage().is_empty())?;
        let (now, wall) = (self.log.shared.now(), Timestamp(self.log.shared.host.wall_ms()));
        let age = |time: Timestamp| now.0.saturating_sub(time.0);
        let (goal, compacted_to) = (self.state.goal, self.state.contents.compacted.to);
        let everywhere = goal.everywhere.min(compacted_to);
        if everywhere > self.start().max(self.state.contents.compacted.everywhere.last_offset()) {
            self.record(Change::CompactedEverywhere(Mark { offset: everywhere, time: wall }));
        }
        let is_behind = compacted_to < goal.leader && goal.leader <= self.high_watermark();
        let too_old = self.state.config.segment_ms.min(settings.max_lag_ms);
        if let Some(last) = self.state.contents.segments.back()
            && (age(last.opened_at) > too_old || (is_behind && last.base < goal.leader))
        {
            self.seal();
        }

        let state = &*self.state;
        let contents = &state.contents;
        let is_cleanable = |segment: &&Segment| {
            let is_young = settings.min_lag_ms > 0 && age(segment.newest()) < settings.min_lag_ms;
            !state.is_active(segment.generation) && segment.end <= contents.last_stable() && !is_young
        };
        let clean = contents.segments.partition_point(|segment| segment.end <= compacted_to);
        let dirty = || contents.segments.range(clean..).take_while(is_cleanable);
        let clean_bytes: u64 = contents.segments.range(..clean).map(|segment| segment.size).sum();
        let dirty_bytes: u64 = dirty().map(|segment| segment.size).sum();
        let ratio = dirty_bytes as f64 / (clean_bytes + dirty_bytes).max(1) as f64;
        let overdue = dirty().next().is_some_and(|first| age(first.opened_at) > settings.max_lag_ms);
        let wanted = dirty_bytes > 0 && (overdue || ratio >= settings.min_dirty_ratio || is_behind);
        let dirty_end = dirty().last().filter(|_| wanted).map_or(compacted_to, |last| last.end);

        let purge_below =
            contents.compacted.everywhere.offset_by(|time| age(time) >= settings.delete_retention_ms).min(compacted_to);
        (wanted || contents.compacted.tombstones_from < purge_below).then_some(Plan {
            settings,
            rollbacks: state.rollbacks,
            dirty: compacted_to..dirty_end,
            purge_below,
            urgency: ratio + f64::from(overdue),
        })
    }

    /// The segments from the one that holds `offsets.start` that are to become one.
    pub(super) fn run_of_segments(&self, offsets: Range<Offset>, settings: &Compaction) -> Option<Run> {
        let state = &*self.state;
        let first = state.contents.segments.partition_point(|segment| segment.end <= offsets.start);
        let mut segments = (state.contents.segments.range(first..))
            .take_while(|segment| segment.base < offsets.end && !state.is_active(segment.generation));
        let first = *segments.next()?;
        let mut size = first.size;
        let last = segments.take_while(|segment| {
            size += segment.size;
            let span = segment.appended_at.0.saturating_sub(first.opened_at.0);
            size <= state.config.segment_bytes && span <= settings.join_within_ms
        });
        Some(Run { first, last: last.last().copied().unwrap_or(first) })
    }
}

#[derive(Clone, Copy)]
pub(super) struct Run {
    pub first: Segment,
    pub last: Segment,
}

impl Run {
    pub fn offsets(&self) -> Range<Offset> {
        self.first.base..self.last.end
    }
}
