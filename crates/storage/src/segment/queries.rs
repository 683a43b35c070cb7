//! What can be asked of a segment on disk. Every answer rests only on bytes that were checked.

use std::io;
use std::ops::{ControlFlow, Range};

use sortie_host::{BLOCK, Buffer, Slice};
use sortie_protocol::batch::{self, Header};
use sortie_protocol::{Offset, Timestamp};

use super::{Place, Reader, Slices, index};
use crate::log::{Read, Records};

/// A read of this much may end a little early, to begin and end at places that the index knows.
const LARGE: u64 = 8 * index::INTERVAL;

/// How far a scan got.
pub(crate) struct Scanned {
    pub bytes: u64,
    /// Where to go on, unless it was told to stop.
    pub next: Option<Offset>,
}

impl Reader<'_> {
    /// Whole batches, up to any that is damaged.
    pub fn read(&mut self, Read { from, below, max_bytes, oversized }: Read) -> io::Result<Records> {
        let near = self.slot_near(from)?;
        let stop = self.preload_from(near, from, max_bytes as u64);
        let start = self.seek_from(near, from)?;
        let limit = start.position.saturating_add(max_bytes as u64);
        let (mut end, mut bytes) = (start, Slices::new());
        while end.position < stop && end.offset < below {
            let step = self.header(end).and_then(|header| {
                let fits = end.position + header.size as u64 <= limit || (oversized && end == start);
                fits.then(|| self.batch(end, &header, limit).map(|_| header)).transpose()
            });
            match step {
                Ok(Some(header)) => {
                    self.keep(end, &header, &mut bytes);
                    end = end.after(&header);
                }
                Err(error) if end == start => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        let size = (self.confirm(end)?.position - start.position) as usize;
        // Callers count the records' size, so these may not keep much more than that alive.
        if bytes.iter().map(Slice::pinned).sum::<usize>() > 2 * size.max(BLOCK) {
            let mut copy = Buffer::new(size, 0);
            bytes.drain(..).for_each(|slice| _ = copy.append(&slice));
            bytes.push((*copy).clone());
        }
        Ok(Records { bytes, size, ..Records::none(end.offset.max(from)) })
    }

    /// Lets the disk serve a large read with one request. Returns the position at which the read should stop.
    fn preload_from(&mut self, near: Place, from: Offset, max_bytes: u64) -> u64 {
        let segment = self.view.segment;
        if max_bytes >= LARGE {
            let reach = near.position.saturating_add(max_bytes);
            let far = if reach < segment.size { self.slot(reach / index::INTERVAL) } else { Ok(segment.end_place()) };
            // Damage further on must not hide the batches before it.
            if let Some(far) = far.ok().filter(|far| far.offset > from && far.position > near.position) {
                self.preload(near.position..far.position);
                return far.position;
            }
        }
        segment.size
    }

    /// Shows `visit` about `max_bytes` of batches from the one that holds `from`. After an error, those that it has
    /// seen may have been damaged too.
    pub fn scan(
        &mut self,
        from: Offset,
        max_bytes: u64,
        mut visit: impl FnMut(&Header, &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<Scanned> {
        let start = self.seek(from)?;
        let (mut place, mut flow) = (start, ControlFlow::Continue(()));
        let limit = self.view.segment.size.min(start.position.saturating_add(max_bytes));
        while place.position < limit && flow.is_continue() {
            let header = self.header(place)?;
            flow = visit(&header, self.batch(place, &header, limit)?)?;
            place = place.after(&header);
        }
        self.confirm(place)?;
        Ok(Scanned { bytes: place.position - start.position, next: flow.is_continue().then_some(place.offset) })
    }

    /// The first record within `offsets` whose timestamp is at least `time`.
    pub fn find_time(&mut self, time: Timestamp, offsets: &Range<Offset>) -> io::Result<Option<(Offset, Timestamp)>> {
        let mut place =
            self.last_slot_where(|place| place.max_timestamp_before < time || place.offset <= offsets.start)?;
        let mut found = None;
        while found.is_none() {
            place =
                self.walk(place, |_, header| header.max_timestamp >= time && header.end_offset() > offsets.start)?;
            if place.position == self.view.segment.size || place.offset >= offsets.end {
                break;
            }
            place = self.for_each_record(place, |record| {
                found = (record.timestamp >= time && offsets.contains(&record.offset))
                    .then_some((record.offset, record.timestamp));
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            })?;
        }
        self.confirm(place).map(|_| found)
    }

    /// The largest timestamp within `offsets`, which may start inside a batch but do not end inside one.
    pub fn max_timestamp(&mut self, offsets: &Range<Offset>) -> io::Result<Timestamp> {
        let (mut start, end) = (self.seek(offsets.start)?, self.seek(offsets.end)?);
        let mut largest = Place::NO_TIMESTAMP;
        if start.offset < offsets.start && start.position < end.position {
            start = self.for_each_record(start, |record| {
                largest = if record.offset < offsets.start { largest } else { largest.max(record.timestamp) };
                ControlFlow::Continue(())
            })?;
        }
        if self.confirm(start)?.max_timestamp_before < self.confirm(end)?.max_timestamp_before {
            return Ok(largest.max(end.max_timestamp_before));
        }
        // The segment's largest lies before the start, and hides the others from the index.
        let start = Place { max_timestamp_before: largest, ..start };
        let walked = self.walk(start, |place, _| place.position >= end.position)?;
        self.confirm(Place { max_timestamp_before: end.max_timestamp_before, ..walked })?;
        Ok(walked.max_timestamp_before)
    }

    /// Returns the place of the next batch.
    fn for_each_record(
        &mut self,
        place: Place,
        visit: impl FnMut(batch::Record<'_>) -> ControlFlow<()>,
    ) -> io::Result<Place> {
        let header = self.header(place)?;
        batch::for_each_record(self.batch(place, &header, 0)?, visit).map_err(|error| self.damage(place, error))?;
        Ok(place.after(&header))
    }
}
