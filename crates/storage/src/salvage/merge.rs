//! Makes one ascending run of intact batches out of a log's remains, and notes what is missing between them.

use std::cmp::Reverse;
use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, Range};

use sortie_host::Disk;
use sortie_protocol::batch::{self, Header};
use sortie_protocol::{LeaderEpoch, Offset};

use super::remains::Remains;
use crate::inspect::{Found, StoredSegment};

/// Takes each batch, and is told whether it is the first from its file.
pub(super) type Sink<'a> = &'a mut dyn FnMut(&Header, &[u8], bool) -> io::Result<()>;

pub(super) struct Merged {
    pub offsets: Range<Offset>,
    pub last_epoch: Option<LeaderEpoch>,
    pub lost: Vec<Range<Offset>>,
    /// Some file could not be read in full.
    pub is_damaged: bool,
    /// One of the batches has the wrong offset or leader epoch, but nothing says which.
    pub has_misfit: bool,
    pub bytes: u64,
}

struct Merger<'a> {
    remains: &'a Remains,
    sink: Sink<'a>,
    merged: Merged,
    /// A gap before the next batch is a loss, and not the cleaner's work.
    is_astray: bool,
    is_new_file: bool,
}

impl Remains {
    pub fn merge<'a>(&'a self, disk: &dyn Disk, sink: Sink<'a>) -> io::Result<Merged> {
        let segments = self.in_order(disk)?;
        let first_journaled = self.journaled.batches.first().map(|(header, _)| header.base_offset);
        // Without the manifest, what comes before the first file is taken to have been deleted.
        let first_file = segments.first().map(|segment| segment.base).filter(|_| self.log.contents.is_none());
        let start = self.journaled.start.max(first_file).or(first_journaled).unwrap_or(self.journaled.end);
        let merged = Merged {
            offsets: start..start,
            last_epoch: None,
            lost: Vec::new(),
            is_damaged: false,
            has_misfit: false,
            bytes: 0,
        };
        let mut merger = Merger { remains: self, sink, merged, is_astray: false, is_new_file: false };
        for segment in &segments {
            // Only after a truncation does a later generation start inside an earlier one.
            let later = segments.iter().filter(|other| other.name.generation > segment.name.generation);
            let successors = later.map(|other| other.base).filter(|&base| base > segment.base);
            let truncated = segment.end.and(self.log.contents.as_ref()).map(|contents| contents.end);
            let limit = successors.chain(truncated).min();
            (merger.is_astray, merger.is_new_file) = (segment.base > merger.merged.offsets.end, true);
            if merger.walk(disk, segment, limit)? && segment.in_file < segment.size {
                merger.walk(disk, &segment.without_file(), limit)?;
            }
        }
        merger.finish()
    }

    /// By base, and then the latest first. One that the cleaner had half written runs out early, and the one that it
    /// was to replace goes on from there; or it has holes, and comes last.
    fn in_order(&self, disk: &dyn Disk) -> io::Result<Vec<&StoredSegment>> {
        let mut keyed = Vec::new();
        for segment in &self.log.segments {
            let replaces =
                |other: &StoredSegment| other.base == segment.base && other.name.generation < segment.name.generation;
            let find_damage = |found: Found| match found {
                Found::Batch(..) => ControlFlow::Continue(()),
                Found::Damage(..) => ControlFlow::Break(()),
            };
            let has_holes = self.log.segments.iter().any(replaces)
                && segment.end.is_none()
                && self.log.walk(disk, segment, segment.base, find_damage)?.is_some();
            keyed.push(((segment.base, has_holes, Reverse(segment.name.generation)), segment));
        }
        keyed.sort_by_key(|&(key, _)| key);
        Ok(keyed.into_iter().map(|(_, segment)| segment).collect())
    }
}

impl Merger<'_> {
    /// Says whether it met damage.
    fn walk(&mut self, disk: &dyn Disk, segment: &StoredSegment, limit: Option<Offset>) -> io::Result<bool> {
        let (remains, mut is_damaged, mut taken_at) = (self.remains, false, None);
        let walked = remains.log.walk(disk, segment, self.merged.offsets.end, |found| {
            match found {
                Found::Batch(_, header, _) if limit.is_some_and(|limit| header.end_offset() > limit) => {
                    return ControlFlow::Break(Ok(()));
                }
                Found::Batch(_, header, _) if !self.is_ahead(header) => self.is_astray = false,
                Found::Batch(position, header, bytes) if !self.was_truncated(header) => {
                    taken_at = Some(position);
                    if let Err(error) = self.take_from_file(header, bytes) {
                        return ControlFlow::Break(Err(error));
                    }
                }
                Found::Damage(since, _) if Some(since) <= taken_at => {
                    (self.merged.has_misfit, is_damaged) = (true, true)
                }
                Found::Batch(..) | Found::Damage(..) => (self.is_astray, is_damaged) = (true, true),
            }
            ControlFlow::Continue(())
        });
        match walked {
            Err(error) if error.kind() == ErrorKind::NotFound => (self.is_astray, is_damaged) = (true, true),
            walked => walked?.unwrap_or(Ok(()))?,
        }
        self.merged.is_damaged |= is_damaged;
        Ok(is_damaged)
    }

    /// A log may start in the middle of its first batch.
    fn is_ahead(&self, header: &Header) -> bool {
        let Range { start, end } = self.merged.offsets;
        header.base_offset >= end || (start == end && header.end_offset() > end)
    }

    /// A file is shortened some time after a truncation, but epochs never fall.
    fn was_truncated(&self, header: &Header) -> bool {
        let journaled = &self.remains.journaled.batches;
        let before = journaled[..journaled.partition_point(|(it, _)| it.base_offset <= header.base_offset)].last();
        Some(header.leader_epoch) < self.merged.last_epoch.max(before.map(|(it, _)| it.leader_epoch))
    }

    fn take_from_file(&mut self, header: &Header, bytes: &[u8]) -> io::Result<()> {
        if self.is_astray {
            self.take_journaled(header.base_offset)?;
        }
        self.take(header, bytes)?;
        self.is_astray = false;
        Ok(())
    }

    fn take_journaled(&mut self, below: Offset) -> io::Result<()> {
        let journaled = &self.remains.journaled.batches;
        let first = journaled.partition_point(|(header, _)| header.end_offset() <= self.merged.offsets.end);
        for (header, bytes) in journaled[first..].iter().take_while(|(header, _)| header.end_offset() <= below) {
            if self.is_ahead(header) && Some(header.leader_epoch) >= self.merged.last_epoch {
                self.take(header, bytes)?;
            }
        }
        Ok(())
    }

    fn take(&mut self, header: &Header, bytes: &[u8]) -> io::Result<()> {
        let Merged { offsets, last_epoch, lost, bytes: size, .. } = &mut self.merged;
        if self.is_astray && header.base_offset > offsets.end {
            lost.push(offsets.end..header.base_offset);
        }
        (offsets.end, *last_epoch) = (header.end_offset(), Some(header.leader_epoch));
        *size += bytes.len() as u64;
        (self.sink)(header, bytes, std::mem::take(&mut self.is_new_file))
    }

    /// An empty batch takes the last offset that is known to have been given out, so that none is used again.
    fn finish(mut self) -> io::Result<Merged> {
        self.is_astray = true;
        self.take_journaled(Offset(i64::MAX))?;
        let (reached, end) = (self.merged.offsets.end, self.remains.journaled.end);
        self.merged.last_epoch = self.merged.last_epoch.max(self.remains.journaled.last_epoch);
        if end > reached {
            let filler = batch::filler(end + -1, self.merged.last_epoch.unwrap_or_default());
            self.is_astray = false;
            self.take(&filler.header, &filler.bytes)?;
            self.merged.lost.push(reached..end);
        }
        Ok(self.merged)
    }
}
