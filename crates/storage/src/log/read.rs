//! Reading a log: from its tail at once, or from its files on a thread that may wait.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, Output, Queue};
use sortie_protocol::{Offset, Timestamp};

use super::{Log, LogGuard, Producers, Segment};
use crate::Aborted;
use crate::segment::{Place, Slices, View};

/// Which batches to read: those from the one that holds `from`, in one segment.
#[derive(Clone, Copy, Debug)]
pub struct Read {
    pub from: Offset,
    /// Only batches that start before this.
    pub below: Offset,
    pub max_bytes: usize,
    /// The first batch is returned even if it is larger than `max_bytes`.
    pub oversized: bool,
}

/// Whole batches.
#[derive(Default)]
pub struct Records {
    pub(crate) bytes: Slices,
    pub size: usize,
    /// Where to read next.
    pub next: Offset,
    /// Those that overlap the batches, by where they began, if the read was of committed records.
    pub aborted: Box<[Aborted]>,
}

impl Records {
    pub(crate) fn none(next: Offset) -> Self {
        Self { next, ..Self::default() }
    }

    pub(crate) fn with(self, mut aborted: Vec<Aborted>) -> Self {
        aborted.sort_by_key(|entry| entry.first);
        Self { aborted: aborted.into(), ..self }
    }

    pub fn to_vec(&self) -> Vec<u8> {
        Vec::from_iter(self.bytes.iter().map(|slice| &slice[..])).concat()
    }

    pub fn write_to(&self, output: &mut Output) {
        self.bytes.iter().for_each(|slice| output.push_slice(slice, 0..slice.len()));
    }
}

/// A boundary between batches, at which a log can be truncated.
#[derive(Clone, Debug)]
pub struct Cut {
    pub(super) place: Place,
    /// Of the segment that it lies inside.
    pub(super) generation: Option<u64>,
    /// The producers with a transaction open here, if it takes the log to tell.
    pub(super) open: Option<Box<Producers>>,
}

impl Cut {
    pub fn offset(&self) -> Offset {
        self.place.offset
    }
}

impl LogGuard<'_> {
    /// The records if they are in memory; otherwise `None`, and [`Log::read`] must get them.
    pub fn read_tail(&self, read: Read) -> Option<Records> {
        let Some(segment) = self.segment_to(read) else { return Some(Records::none(read.from)) };
        let tail = self.state.tail(segment.generation)?;
        let from = read.from.max(segment.base);
        let (range, next) = tail.find(from, read.below, segment.end, read.max_bytes, read.oversized)?;
        Some(Records { size: (range.end - range.start) as usize, bytes: tail.slices(range), ..Records::none(next) })
    }

    fn segment_to(&self, read: Read) -> Option<&Segment> {
        let wanted = read.from < read.below && (read.max_bytes > 0 || read.oversized);
        wanted.then(|| self.state.contents.segment_holding(read.from))?.filter(|segment| segment.base < read.below)
    }

    pub(crate) fn view(&self, segment: &Segment) -> View {
        View::new(self.state.contents.name_of(segment), *segment, self.state.tail(segment.generation))
    }
}

impl Log {
    /// The log may be truncated or trimmed meanwhile, so check afterwards that the records are still wanted.
    pub async fn read(self: &Arc<Self>, read: Read) -> io::Result<Records> {
        let choose = |log: &LogGuard| log.segment_to(read).copied();
        // Most records are read from the disk once, if at all. Only a second reader shows that they are worth caching.
        let is_first = read.from >= self.lock().state.read_from_disk_to;
        let work = move |view: &View, disk: &dyn Disk| view.open(disk)?.uncached(is_first).read(read);
        let records = self.on_disk(Queue::Read, choose, work).await?.unwrap_or(Records::none(read.from));
        let furthest = &mut self.lock().state.read_from_disk_to;
        *furthest = records.next.max(*furthest);
        Ok(records)
    }

    /// Like [`Log::read`], but as plain bytes.
    pub async fn read_bytes(self: &Arc<Self>, read: Read) -> io::Result<Vec<u8>> {
        let in_memory = self.lock().read_tail(read);
        let records = match in_memory {
            Some(records) => records,
            None => self.read(read).await?,
        };
        Ok(records.to_vec())
    }

    /// The last boundary between batches that is at or before `offset`. Damage does not stop a truncation.
    pub async fn cut_at(self: &Arc<Self>, offset: Offset) -> Cut {
        let choose = |log: &LogGuard| log.state.contents.segment_holding(offset).filter(|s| s.base < offset).copied();
        let seek = move |view: &View, disk: &dyn Disk| {
            let mut reader = view.open(disk)?;
            let place = reader.seek(offset)?;
            Ok((reader.confirm(place)?, Some(view.segment.generation)))
        };
        let cut = self.on_disk(Queue::Read, choose, seek).await.unwrap_or_else(|_| {
            let damaged = choose(&self.lock())?;
            Some((Place { offset, ..damaged.end_place() }, Some(damaged.generation)))
        });
        let (place, generation) = cut.unwrap_or((Place::first(offset), None));
        Cut { place, generation, open: self.open_at(place.offset).await }
    }

    /// The offset and timestamp of the first record within `offsets` whose timestamp is at least `time`.
    pub async fn find_time(
        self: &Arc<Self>,
        time: Timestamp,
        mut offsets: Range<Offset>,
    ) -> io::Result<Option<(Offset, Timestamp)>> {
        loop {
            let within = offsets.clone();
            let choose = |log: &LogGuard| {
                let candidate = |s: &&Segment| s.end > offsets.start && s.base < offsets.end && s.max_timestamp >= time;
                log.state.contents.segments.iter().find(candidate).copied()
            };
            let search =
                move |view: &View, disk: &dyn Disk| Ok((view.open(disk)?.find_time(time, &within)?, view.segment.end));
            match self.on_disk(Queue::Read, choose, search).await? {
                Some((None, end)) => offsets.start = end,
                found => return Ok(found.and_then(|(found, _)| found)),
            }
        }
    }

    /// The first record within `offsets` that has the largest timestamp.
    pub async fn find_max_timestamp(
        self: &Arc<Self>,
        offsets: Range<Offset>,
    ) -> io::Result<Option<(Offset, Timestamp)>> {
        let within = |segment: &Segment| offsets.start <= segment.base && segment.end <= offsets.end;
        let whole = self.lock().state.contents.segments.iter().filter(|s| within(s)).map(|s| s.max_timestamp).max();
        let mut largest = whole.unwrap_or(Place::NO_TIMESTAMP);
        for edge in [offsets.start, offsets.end] {
            let choose = |log: &LogGuard| log.state.contents.segment_holding(edge).filter(|s| !within(s)).copied();
            let offsets = offsets.clone();
            let found =
                self.on_disk(Queue::Read, choose, move |view, disk| view.open(disk)?.max_timestamp(&offsets)).await?;
            largest = found.map_or(largest, |found| found.max(largest));
        }
        self.find_time(largest, offsets).await
    }

    /// Runs `work` on the segment that `choose` picks, and picks again if that one was removed or cut under it. Any
    /// other failure is noted as damage.
    pub(crate) async fn on_disk<T: Send + 'static>(
        self: &Arc<Self>,
        queue: Queue,
        choose: impl Fn(&LogGuard) -> Option<Segment>,
        work: impl Fn(&View, &dyn Disk) -> io::Result<T> + Clone + Send + 'static,
    ) -> io::Result<Option<T>> {
        loop {
            let (segment, view) = {
                let log = self.lock();
                let Some(segment) = choose(&log) else { return Ok(None) };
                (segment, log.view(&segment))
            };
            let work = work.clone();
            let error = match self.shared.host.blocking(queue, move |disk| work(&view, disk)).await {
                Ok(done) => return Ok(Some(done)),
                Err(error) => error,
            };
            let mut log = self.lock();
            if log.state.contents.segment(segment.generation).is_some_and(|now| now.end >= segment.end) {
                log.note_damage(segment.generation, &error);
                return Err(error);
            }
        }
    }
}
