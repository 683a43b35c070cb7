//! Finds its way about a segment's file, and trusts nothing that it reads there (D5).
//!
//! A batch's own checksum leaves out its offset, length and leader epoch. So each place carries a digest of the headers
//! before it, and a walk is believed only once it arrives at a place that the index or the manifest has too.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{BLOCK, Buffer, Disk, File, Slice};
use sortie_protocol::Offset;
use sortie_protocol::batch::{self, HEADER_LEN, Header};

use super::{Place, Slices, View, index};
use crate::manifest::damaged;

/// How much is read at once to look at headers, and at whole batches.
const FOR_HEADERS: u64 = 8 << 10;
const FOR_BATCHES: u64 = 256 << 10;
/// Smaller reads gain more from the kernel's read-ahead than its page cache costs.
const WORTH_UNCACHED: u64 = 64 << 10;

pub(crate) struct Reader<'a> {
    pub(super) view: &'a View,
    disk: &'a dyn Disk,
    file: Option<Arc<dyn File>>,
    index: Option<Arc<dyn File>>,
    /// The bytes that were read last, and their position.
    window: Option<(u64, Slice)>,
    uncached: bool,
}

impl<'a> Reader<'a> {
    pub(super) fn new(view: &'a View, disk: &'a dyn Disk, file: Option<Arc<dyn File>>) -> Self {
        Self { view, disk, file, index: None, window: None, uncached: false }
    }

    /// Whether large reads go past the page cache.
    pub fn uncached(self, uncached: bool) -> Self {
        Self { uncached, ..self }
    }

    /// The place of the first batch that ends after `offset`, or else the end of the segment. Yet to be confirmed.
    pub fn seek(&mut self, offset: Offset) -> io::Result<Place> {
        let near = self.slot_near(offset)?;
        self.seek_from(near, offset)
    }

    pub(super) fn slot_near(&mut self, offset: Offset) -> io::Result<Place> {
        self.last_slot_where(|place| place.offset <= offset)
    }

    pub(super) fn seek_from(&mut self, near: Place, offset: Offset) -> io::Result<Place> {
        self.walk(near, |_, header| header.end_offset() > offset)
    }

    /// Succeeds if every header that was read on the way to `place` is as it was written.
    pub fn confirm(&mut self, place: Place) -> io::Result<Place> {
        let slot = place.position.div_ceil(index::INTERVAL);
        let known =
            if slot < index::slots(self.view.segment.size) { self.slot(slot)? } else { self.view.segment.end_place() };
        self.arrive(place, known).map(|()| place)
    }

    fn arrive(&mut self, from: Place, known: Place) -> io::Result<()> {
        let mut place = from;
        while place.position < known.position {
            place = place.after(&self.header(place)?);
        }
        if place == known { Ok(()) } else { Err(self.damage(from, "the header of a batch near there has changed")) }
    }

    /// `holds` must be true of some first part of the slots, or else the first slot is returned.
    pub(super) fn last_slot_where(&mut self, holds: impl Fn(&Place) -> bool) -> io::Result<Place> {
        let (mut low, mut high, mut best) = (0, index::slots(self.view.segment.size), self.slot(0)?);
        while high - low > 1 {
            let middle = low.midpoint(high);
            match self.slot(middle) {
                Ok(place) if holds(&place) => (low, best) = (middle, place),
                Err(error) if error.kind() != ErrorKind::InvalidData => return Err(error),
                // Damage that keeps a slot from being rebuilt must not hide the batches before it.
                _ => high = middle,
            }
        }
        Ok(best)
    }

    pub(super) fn slot(&mut self, slot: u64) -> io::Result<Place> {
        match self.stored_slot(slot)? {
            Some(place) => Ok(place),
            None => self.rebuild(slot),
        }
    }

    pub fn stored_slot(&mut self, slot: u64) -> io::Result<Option<Place>> {
        let View { name, segment, unindexed, .. } = self.view;
        if slot == 0 {
            return Ok(Some(Place::first(segment.base)));
        }
        if let Some(recent) = slot.checked_sub(index::slots(segment.size) - unindexed.len() as u64) {
            return Ok(Some(unindexed.get(recent as usize).copied().unwrap_or(segment.end_place())));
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

    /// Works out the slots between the good ones on either side of `wanted`, and stores them for the next reader.
    fn rebuild(&mut self, wanted: u64) -> io::Result<Place> {
        let mut first = wanted;
        let mut place = loop {
            match self.stored_slot(first - 1)? {
                Some(place) => break place,
                None => first -= 1,
            }
        };
        let mut places = Vec::new();
        let known = loop {
            let slot = first + places.len() as u64;
            if slot > wanted
                && let Some(known) = self.stored_slot(slot)?
            {
                break known;
            }
            place = self.walk(place, |place, header| place.position + header.size as u64 > slot * index::INTERVAL)?;
            places.push(place);
        };
        self.arrive(place, known)?;
        // The read can go on without it, and a full disk should not stop readers.
        _ = index::write(self.disk, &self.view.name, first, &places);
        Ok(places[(wanted - first) as usize])
    }

    /// The place of the first batch from `place` on that `stops` the walk, or else the end of the segment.
    pub(super) fn walk(&mut self, mut place: Place, stops: impl Fn(Place, &Header) -> bool) -> io::Result<Place> {
        while place.position < self.view.segment.size {
            let header = self.header(place)?;
            if stops(place, &header) {
                break;
            }
            place = place.after(&header);
        }
        Ok(place)
    }

    pub fn header(&mut self, place: Place) -> io::Result<Header> {
        let (size, end) = (self.view.segment.size, self.view.segment.end);
        let header =
            Header::parse(self.window(place, HEADER_LEN, FOR_HEADERS)?).map_err(|error| self.damage(place, error))?;
        if place.position + header.size as u64 > size || header.base_offset < place.offset || header.end_offset() > end
        {
            return Err(self.damage(place, "the batch does not fit between its neighbours"));
        }
        Ok(header)
    }

    /// The bytes of the batch, if they match its checksum. What follows is read too, up to `wanted_to`.
    pub(super) fn batch(&mut self, place: Place, header: &Header, wanted_to: u64) -> io::Result<&[u8]> {
        let ahead =
            wanted_to.saturating_sub(place.position).min(FOR_BATCHES).max(header.size as u64) + HEADER_LEN as u64;
        if !batch::crc_matches(self.window(place, header.size, ahead)?) {
            return Err(self.damage(place, "the batch does not match its checksum"));
        }
        self.window(place, header.size, ahead)
    }

    /// Adds the batch that was checked last to `slices`.
    pub(super) fn keep(&self, place: Place, header: &Header, slices: &mut Slices) {
        let (position, window) = self.window.as_ref().expect("a batch was read");
        let part = (place.position - position) as usize..(place.position - position) as usize + header.size;
        if !slices.last_mut().is_some_and(|last| last.join(window, part.clone())) {
            slices.push(window.slice(part));
        }
    }

    /// Reads the range at once, if it can. What goes wrong is for the reads of its parts to find.
    pub(super) fn preload(&mut self, range: Range<u64>) {
        self.window = self.load(range).ok().or(self.window.take());
    }

    /// `size` bytes from `place`, or as many as the segment has. If they must be read, `ahead` bytes are.
    fn window(&mut self, place: Place, size: usize, ahead: u64) -> io::Result<&[u8]> {
        let (start, limit) = (place.position, self.view.segment.size);
        let end = limit.min(start + size as u64);
        let holds = |(position, bytes): &mut (u64, Slice)| *position <= start && end <= *position + bytes.len() as u64;
        let window = match self.window.take_if(holds) {
            Some(window) => window,
            // What could not be read may lie beyond what is needed.
            None => (self.load(start..limit.min(start + ahead)).or_else(|_| self.load(start..end)))
                .map_err(|error| self.damage(place, error))?,
        };
        let (position, bytes) = self.window.insert(window);
        Ok(&bytes[(start - *position) as usize..(end - *position) as usize])
    }

    /// The range, from the start of its first block.
    fn load(&self, range: Range<u64>) -> io::Result<(u64, Slice)> {
        let range = range.start - range.start % BLOCK as u64..range.end;
        let mut buffer = Buffer::new((range.end - range.start) as usize, 0);
        let in_file = range.start..range.end.min(self.view.written);
        if let Some(file) = self.file.as_ref().filter(|_| !in_file.is_empty()) {
            let uncached = self.uncached && in_file.end - in_file.start >= WORTH_UNCACHED;
            file.read_to(in_file, &mut buffer, uncached)?;
        }
        self.view.in_memory(&range).iter().for_each(|slice| _ = buffer.append(slice));
        Ok((range.start, (*buffer).clone()))
    }

    pub(super) fn damage(&self, place: Place, why: impl std::fmt::Display) -> io::Error {
        let (file, Place { position, offset, .. }) = (self.view.name.data(), place);
        damaged(format!("{file} is damaged at byte {position}, offset {offset}: {why}"))
    }
}
