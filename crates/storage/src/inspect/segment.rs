//! Checks a segment's batches and index. Unlike a reader for clients, it goes on past damage.

use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::{Disk, File};
use sortie_protocol::Offset;
use sortie_protocol::batch::{self, HEADER_LEN, Header};

use super::StoredLog;
use crate::layout::SegmentName;
use crate::log::Segment;
use crate::segment::{Place, Slices, Tail, index};

const WINDOW: u64 = 1 << 20;

pub struct StoredSegment {
    pub path: String,
    pub base: Offset,
    /// `None` if only its file is known.
    pub end: Option<Offset>,
    pub size: u64,
    /// The bytes from here on are read from the journal or the manifest.
    pub in_file: u64,
    unwritten: Slices,
    name: SegmentName,
    /// The slots before this one should be in the index file.
    indexed: u64,
}

pub enum Found<'a> {
    /// A whole, intact batch, and its position.
    Batch(u64, &'a Header, &'a [u8]),
    /// What is wrong at this position.
    Damage(u64, String),
}

impl StoredSegment {
    pub(super) fn recovered(name: SegmentName, segment: &Segment, tail: Option<&Tail>) -> Self {
        let whole = Tail::new(segment.generation, segment.size);
        let tail = tail.unwrap_or(&whole);
        Self {
            path: name.data(),
            base: segment.base,
            end: Some(segment.end),
            size: segment.size,
            in_file: tail.written,
            unwritten: tail.slices(tail.written..tail.size),
            name,
            indexed: tail.first_unindexed_slot(),
        }
    }

    pub(super) fn of_file(disk: &dyn Disk, name: SegmentName, path: String) -> io::Result<Self> {
        let size = disk.open(&path)?.size()?;
        let (unwritten, indexed) = (Slices::new(), index::slots(size));
        Ok(Self { path, base: name.base, end: None, size, in_file: size, unwritten, name, indexed })
    }

    pub fn index_path(&self) -> String {
        format!("{}idx", self.path.trim_end_matches("log"))
    }

    /// The positions of the index's slots whose checksums are wrong. A crash may leave slots unwritten, which is fine.
    pub fn bad_slots(&self, disk: &dyn Disk) -> io::Result<Vec<u64>> {
        let Some(file) = self.index(disk)? else { return Ok(Vec::new()) };
        let mut bad = Vec::new();
        for slot in 1..self.indexed.min(file.size()? / index::SLOT as u64 + 1) {
            if index::read(&*file, &self.name, slot)?.is_none() {
                let mut bytes = [0; index::SLOT];
                file.read_at(index::position(slot), &mut bytes)?;
                bad.extend((bytes != [0; index::SLOT]).then_some(index::position(slot)));
            }
        }
        Ok(bad)
    }

    fn index(&self, disk: &dyn Disk) -> io::Result<Option<Arc<dyn File>>> {
        match disk.open(&self.index_path()) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
            file => file.map(Some),
        }
    }

    /// The places in the intact slots from `first` on.
    fn places(&self, disk: &dyn Disk, first: u64) -> impl Iterator<Item = Place> {
        let file = self.index(disk).ok().flatten();
        (first.max(1)..self.indexed).filter_map(move |slot| index::read(&**file.as_ref()?, &self.name, slot).ok()?)
    }
}

impl StoredLog {
    /// Shows `visit` the segment's batches in order, from shortly before `from`, until it breaks.
    pub fn walk<B>(
        &self,
        disk: &dyn Disk,
        segment: &StoredSegment,
        from: Offset,
        mut visit: impl FnMut(Found) -> ControlFlow<B>,
    ) -> io::Result<Option<B>> {
        let file = (segment.in_file > 0).then(|| disk.open(&segment.path)).transpose()?;
        let length = file.as_ref().map_or(Ok(0), |file| file.size())?;
        let is_short = length < segment.in_file;
        let size = if is_short { length } else { segment.size };
        let mut window = Window { segment, file, size, position: 0, bytes: Vec::new() };

        let start = segment.places(disk, 1).take_while(|place| from > segment.base && place.offset <= from).last();
        let Place { mut position, offset: mut next, .. } = start.unwrap_or(Place::first(segment.base));
        // The last batch, if its checksum was wrong. Its length may then be wrong too.
        let mut suspect = None;
        while position < size {
            let step = match window.header(position)? {
                Ok(header) => {
                    let (at, bytes) = (position, window.read(position..position + header.size as u64)?);
                    position += header.size as u64;
                    suspect = (!batch::crc_matches(bytes)).then_some(at);
                    let fits = header.base_offset >= next && segment.end.is_none_or(|end| header.end_offset() <= end);
                    let is_in_epoch = self.epoch_at(header.base_offset).is_none_or(|it| it == header.leader_epoch);
                    let fault = if suspect.is_some() {
                        Some("does not match its checksum")
                    } else if !fits {
                        Some("does not follow the one before it, or ends after its segment")
                    } else {
                        (!is_in_epoch && header.record_count > 0).then_some("has the wrong leader epoch")
                    };
                    next = if fault.is_none() { header.end_offset() } else { segment.base };
                    visit(match fault {
                        None => Found::Batch(at, &header, bytes),
                        Some(fault) => Found::Damage(at, format!("the batch at offset {} {fault}", header.base_offset)),
                    })
                }
                Err(fault) => {
                    let known = suspect.take();
                    let at = known.unwrap_or(position);
                    let resumed = segment.places(disk, at / index::INTERVAL).find(|place| place.position > at);
                    // A file is written in whole blocks, so without the journal it may end in the middle of a batch.
                    if fault == Fault::CutShort && resumed.is_none() && (is_short || segment.end.is_none()) {
                        break;
                    }
                    position = resumed.map_or(size, |place| place.position);
                    let what = if known.is_some() { "the batch's length is wrong" } else { "no batch starts here" };
                    visit(Found::Damage(at, format!("{what}; nothing can be read up to byte {position}")))
                }
            };
            if let ControlFlow::Break(outcome) = step {
                return Ok(Some(outcome));
            }
        }
        let missing =
            || Found::Damage(length, format!("the file ends here, but should have {} bytes", segment.in_file));
        Ok(if is_short { visit(missing()).break_value() } else { None })
    }
}

#[derive(PartialEq)]
enum Fault {
    CutShort,
    Malformed,
}

/// The part of a segment that was read last.
struct Window<'a> {
    segment: &'a StoredSegment,
    file: Option<Arc<dyn File>>,
    size: u64,
    position: u64,
    bytes: Vec<u8>,
}

impl Window<'_> {
    fn header(&mut self, position: u64) -> io::Result<Result<Header, Fault>> {
        if position + HEADER_LEN as u64 > self.size {
            return Ok(Err(Fault::CutShort));
        }
        let Ok(header) = Header::parse(self.read(position..position + HEADER_LEN as u64)?) else {
            return Ok(Err(Fault::Malformed));
        };
        let end = position + header.size as u64;
        if end > self.size {
            return Ok(Err(Fault::CutShort));
        }
        // A damaged length must not bring most of a segment into memory.
        let is_doubtful = header.size as u64 > 16 * WINDOW && end + HEADER_LEN as u64 <= self.size;
        if is_doubtful && Header::parse(self.read(end..end + HEADER_LEN as u64)?).is_err() {
            return Ok(Err(Fault::Malformed));
        }
        Ok(Ok(header))
    }

    fn read(&mut self, range: Range<u64>) -> io::Result<&[u8]> {
        if range.start < self.position || range.end > self.position + self.bytes.len() as u64 {
            self.fill(range.start..range.end.max(self.size.min(range.start + WINDOW)))?;
        }
        Ok(&self.bytes[(range.start - self.position) as usize..(range.end - self.position) as usize])
    }

    fn fill(&mut self, range: Range<u64>) -> io::Result<()> {
        let StoredSegment { in_file, unwritten, .. } = self.segment;
        self.position = range.start;
        self.bytes.resize(range.end.min(*in_file).saturating_sub(range.start) as usize, 0);
        if let Some(file) = &self.file {
            file.read_at(range.start, &mut self.bytes)?;
        }
        let mut position = *in_file;
        for slice in unwritten {
            let within = |at: u64| (at.saturating_sub(position) as usize).min(slice.len());
            self.bytes.extend_from_slice(&slice[within(range.start)..within(range.end)]);
            position += slice.len() as u64;
        }
        Ok(())
    }
}
