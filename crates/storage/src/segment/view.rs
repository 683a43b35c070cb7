//! A segment as it was at one moment, for reads that may wait for the disk.

use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::{Buffer, Disk, File, FileRange};
use sortie_protocol::batch::{self, HEADER_LEN, Header};
use sortie_protocol::{Offset, Timestamp};

use super::{Place, Slices, Tail, index};
use crate::layout::SegmentName;
use crate::log::{Records, Segment};
use crate::manifest::damaged;

/// Less than this is copied, so that a fetch of many partitions does not hold a file open for each.
const WORTH_SENDFILE: u64 = 64 << 10;

/// Cheap to make under the log's lock.
pub(crate) struct View {
    name: SegmentName,
    pub segment: Segment,
    written: u64,
    /// The bytes from `written` on.
    unwritten: Slices,
    unindexed: Arc<Vec<Place>>,
}

pub(crate) struct Reader<'a> {
    view: &'a View,
    disk: &'a dyn Disk,
    file: Option<Arc<dyn File>>,
    index: Option<Arc<dyn File>>,
    /// The bytes that were read last, and their position.
    window: (u64, Vec<u8>),
}

/// How far a scan got.
pub(crate) struct Scanned {
    pub bytes: u64,
    /// Where to go on, unless it was told to stop.
    pub next: Option<Offset>,
}

impl View {
    pub fn new(name: SegmentName, segment: Segment, tail: Option<&Tail>) -> Self {
        let whole = Tail::new(segment.generation, segment.size);
        let tail = tail.unwrap_or(&whole);
        let unwritten = tail.slices(tail.written..tail.size);
        Self { name, segment, written: tail.written, unwritten, unindexed: tail.unindexed.clone() }
    }

    pub fn open<'a>(&'a self, disk: &'a dyn Disk) -> io::Result<Reader<'a>> {
        let file = (self.written > 0).then(|| disk.open(&self.name.data())).transpose()?;
        Ok(Reader { view: self, disk, file, index: None, window: (0, Vec::new()) })
    }

    fn in_memory(&self, range: &Range<u64>) -> Slices {
        let mut position = self.written;
        let overlap = |slice: &sortie_host::Slice| {
            let within = |at: u64| (at.saturating_sub(position) as usize).min(slice.len());
            let part = within(range.start)..within(range.end);
            position += slice.len() as u64;
            (!part.is_empty()).then(|| slice.slice(part))
        };
        self.unwritten.iter().filter_map(overlap).collect()
    }
}

impl Reader<'_> {
    /// The place of the first batch that ends after `offset`, or else the end of the segment.
    pub fn seek(&mut self, offset: Offset) -> io::Result<Place> {
        let from = self.last_slot_where(|place| place.offset <= offset)?;
        self.walk(from, |_, header| header.end_offset() > offset)
    }

    /// Whole batches from the one that holds `from`, within the limits that [`Tail::find`] has.
    pub fn read(&mut self, from: Offset, below: Offset, max_bytes: usize, oversized: bool) -> io::Result<Records> {
        let start = self.seek(from)?;
        let limit = start.position.saturating_add(max_bytes as u64);
        let near_end = self.last_slot_where(|place| place.offset <= below && place.position <= limit)?;
        let near_end = if near_end.position > start.position { near_end } else { start };
        let end = self.walk(near_end, |place, header| {
            let exempt = oversized && place == start;
            place.offset >= below || (place.position + header.size as u64 > limit && !exempt)
        })?;
        let range = start.position..end.position;
        let (mut file, mut memory) = (self.in_file(&range), self.view.in_memory(&range));
        if let Some(small) = file.take_if(|file| (file.size() as u64) < WORTH_SENDFILE) {
            let mut buffer = Buffer::new(small.size(), 0);
            buffer.append(&small.read()?);
            memory.insert(0, (*buffer).clone());
        }
        if let Some(FileRange { file, range }) = &file {
            file.load(range.clone())?;
        }
        Ok(Records { file, memory, size: (range.end - range.start) as usize, next: end.offset.max(from) })
    }

    /// Shows `visit` about `max_bytes` of batches from the one that holds `from`, having checked each.
    pub fn scan(
        &mut self,
        from: Offset,
        max_bytes: u64,
        mut visit: impl FnMut(&Header, &[u8]) -> io::Result<ControlFlow<()>>,
    ) -> io::Result<Scanned> {
        let start = self.seek(from)?;
        let (mut place, size) = (start, self.view.segment.size);
        if start.position < size {
            let wanted = max_bytes.max(self.header(start)?.size as u64);
            self.window = (start.position, self.bytes(start.position..size.min(start.position + wanted))?);
        }
        let read_to = self.window.0 + self.window.1.len() as u64;
        while place.position < size && (read_to == size || place.position + HEADER_LEN as u64 <= read_to) {
            let header = self.header(place)?;
            let Some(batch) = self.window.1[(place.position - self.window.0) as usize..].get(..header.size) else {
                break;
            };
            if !batch::crc_matches(batch) {
                return Err(self.damage(place, "the batch does not match its checksum"));
            }
            place = place.after(&header);
            if visit(&header, batch)?.is_break() {
                return Ok(Scanned { bytes: place.position - start.position, next: None });
            }
        }
        if place.position == size && place.offset != self.view.segment.end {
            return Err(self.damage(place, "its last batch ends at the wrong offset"));
        }
        Ok(Scanned { bytes: place.position - start.position, next: Some(place.offset) })
    }

    /// The first record within `offsets` whose timestamp is at least `time`.
    pub fn find_time(&mut self, time: Timestamp, offsets: &Range<Offset>) -> io::Result<Option<(Offset, Timestamp)>> {
        let mut place =
            self.last_slot_where(|place| place.max_timestamp_before < time || place.offset <= offsets.start)?;
        let mut found = None;
        loop {
            place =
                self.walk(place, |_, header| header.max_timestamp >= time && header.end_offset() > offsets.start)?;
            if place.position == self.view.segment.size || place.offset >= offsets.end {
                return Ok(None);
            }
            let header = self.header(place)?;
            let search = |record: batch::Record<'_>| {
                found = (record.timestamp >= time && offsets.contains(&record.offset))
                    .then_some((record.offset, record.timestamp));
                if found.is_some() { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
            };
            self.for_each_record(place, &header, search)?;
            if found.is_some() {
                return Ok(found);
            }
            place = place.after(&header);
        }
    }

    /// The largest timestamp within `offsets`, which may start inside a batch but do not end inside one.
    pub fn max_timestamp(&mut self, offsets: &Range<Offset>) -> io::Result<Timestamp> {
        let (mut start, end) = (self.seek(offsets.start)?, self.seek(offsets.end)?);
        let mut largest = Place::NO_TIMESTAMP;
        if start.offset < offsets.start && start.position < end.position {
            let header = self.header(start)?;
            self.for_each_record(start, &header, |record| {
                largest = if record.offset < offsets.start { largest } else { largest.max(record.timestamp) };
                ControlFlow::Continue(())
            })?;
            start = start.after(&header);
        }
        if start.max_timestamp_before < end.max_timestamp_before {
            return Ok(largest.max(end.max_timestamp_before));
        }
        // The segment's largest lies before the start, and hides the others from the index.
        let start = Place { max_timestamp_before: largest, ..start };
        Ok(self.walk(start, |place, _| place.position >= end.position)?.max_timestamp_before)
    }

    fn for_each_record(
        &self,
        place: Place,
        header: &Header,
        visit: impl FnMut(batch::Record<'_>) -> ControlFlow<()>,
    ) -> io::Result<()> {
        let bytes = self.bytes(place.position..place.position + header.size as u64)?;
        batch::for_each_record(&bytes, visit).map_err(|error| self.damage(place, error))
    }

    /// `holds` must be true of some first part of the slots, or else the first slot is returned.
    fn last_slot_where(&mut self, holds: impl Fn(&Place) -> bool) -> io::Result<Place> {
        let (mut low, mut high, mut best) = (0, index::slots(self.view.segment.size), self.slot(0)?);
        while high - low > 1 {
            let middle = low.midpoint(high);
            match self.slot(middle)? {
                place if holds(&place) => (low, best) = (middle, place),
                _ => high = middle,
            }
        }
        Ok(best)
    }

    fn slot(&mut self, slot: u64) -> io::Result<Place> {
        match self.stored_slot(slot)? {
            Some(place) => Ok(place),
            None => self.rebuild(slot),
        }
    }

    fn stored_slot(&mut self, slot: u64) -> io::Result<Option<Place>> {
        let View { name, segment, unindexed, .. } = self.view;
        if slot == 0 {
            return Ok(Some(Place::first(segment.base)));
        }
        if let Some(recent) = slot.checked_sub(index::slots(segment.size) - unindexed.len() as u64) {
            return Ok(Some(unindexed[recent as usize]));
        }
        let file = match &self.index {
            Some(file) => file,
            None => match self.disk.open(&name.index()) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                file => self.index.insert(file?),
            },
        };
        index::read(&**file, name, slot)
    }

    /// Works out the slots from the last good one up to `wanted`, and stores them for the next reader.
    fn rebuild(&mut self, wanted: u64) -> io::Result<Place> {
        let mut first = wanted;
        let mut place = loop {
            match self.stored_slot(first - 1)? {
                Some(place) => break place,
                None => first -= 1,
            }
        };
        let mut places = Vec::new();
        for slot in first..=wanted {
            place = self.walk(place, |place, header| place.position + header.size as u64 > slot * index::INTERVAL)?;
            places.push(place);
        }
        // The read can go on without it, and a full disk should not stop readers.
        _ = index::write(self.disk, &self.view.name, first, &places);
        Ok(place)
    }

    /// The place of the first batch from `place` on that `stops` the walk, or else the end of the segment.
    fn walk(&mut self, mut place: Place, stops: impl Fn(Place, &Header) -> bool) -> io::Result<Place> {
        while place.position < self.view.segment.size {
            let header = self.header(place)?;
            if stops(place, &header) {
                break;
            }
            place = place.after(&header);
        }
        Ok(place)
    }

    fn header(&mut self, place: Place) -> io::Result<Header> {
        const WINDOW: u64 = 8 << 10;
        let Segment { size, end, .. } = self.view.segment;
        if place.position < self.window.0
            || place.position + HEADER_LEN as u64 > self.window.0 + self.window.1.len() as u64
        {
            self.window = (place.position, self.bytes(place.position..size.min(place.position + WINDOW))?);
        }
        let bytes = &self.window.1[(place.position - self.window.0) as usize..];
        let header = Header::parse(bytes).map_err(|error| self.damage(place, error))?;
        // A batch's own checksum covers neither its length nor its offset.
        if place.position + header.size as u64 > size || header.base_offset < place.offset || header.end_offset() > end
        {
            return Err(self.damage(place, "the batch does not fit between its neighbours"));
        }
        Ok(header)
    }

    fn in_file(&self, range: &Range<u64>) -> Option<FileRange> {
        let range = range.start..range.end.min(self.view.written);
        self.file.clone().filter(|_| !range.is_empty()).map(|file| FileRange { file, range })
    }

    fn bytes(&self, range: Range<u64>) -> io::Result<Vec<u8>> {
        let mut bytes = self.in_file(&range).map_or(Ok(Vec::new()), |part| part.read())?;
        self.view.in_memory(&range).iter().for_each(|slice| bytes.extend_from_slice(slice));
        Ok(bytes)
    }

    fn damage(&self, place: Place, why: impl std::fmt::Display) -> io::Error {
        damaged(format!("{} is damaged at byte {}: {why}", self.view.name.data(), place.position))
    }
}
