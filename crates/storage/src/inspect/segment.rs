//! Checks a segment's batches and index. Unlike a reader for clients, it goes on past damage.

use std::io::{self, ErrorKind};
use std::iter::Peekable;
use std::ops::ControlFlow;
use std::sync::Arc;

use sortie_host::{Disk, File};
use sortie_protocol::Offset;
use sortie_protocol::batch::{self, Header};

use super::StoredLog;
use super::window::{Fault, Window};
use crate::layout::SegmentName;
use crate::log::Segment;
use crate::segment::{Place, Slices, Tail, index};

pub struct StoredSegment {
    pub path: String,
    pub base: Offset,
    /// `None` if only its file is known.
    pub end: Option<Offset>,
    pub size: u64,
    /// The bytes from here on are read from the journal or the manifest.
    pub in_file: u64,
    pub(super) unwritten: Slices,
    pub(crate) name: SegmentName,
    /// The slots before this one should be in the index file.
    indexed: u64,
    digest: Option<u32>,
}

pub enum Found<'a> {
    /// A whole, intact batch, and its position.
    Batch(u64, &'a Header, &'a [u8]),
    /// What is wrong at this position.
    Damage(u64, String),
}

impl StoredSegment {
    pub(crate) fn recovered(name: SegmentName, segment: &Segment, tail: Option<&Tail>) -> Self {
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
            digest: Some(segment.digest),
        }
    }

    pub(super) fn of_file(disk: &dyn Disk, name: SegmentName, path: String) -> io::Result<Self> {
        let size = disk.open(&path)?.size()?;
        let (unwritten, indexed) = (Slices::new(), index::slots(size));
        Ok(Self { path, base: name.base, end: None, size, in_file: size, unwritten, name, indexed, digest: None })
    }

    /// Only the bytes from the journal or the manifest, which may start in the middle of a batch.
    pub(crate) fn without_file(&self) -> Self {
        let (path, unwritten) = (self.path.clone(), self.unwritten.clone());
        Self { path, size: self.size - self.in_file, in_file: 0, unwritten, indexed: 0, digest: None, ..*self }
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
        let mut window = Window::new(segment, file, size);

        let start = segment.places(disk, 1).take_while(|place| from > segment.base && place.offset <= from).last();
        let start = start.unwrap_or(Place::first(segment.base));
        let Place { mut position, offset: mut next, .. } = start;
        let last = segment.digest.map(|digest| Place { position: segment.size, digest, ..start });
        let known = segment.places(disk, position / index::INTERVAL).chain(last).peekable();
        let mut digest = Digest { known, running: Some((position, start)) };
        // The last batch, if its checksum was wrong. Its length may then be wrong too.
        let mut suspect = None;
        while position < size {
            let step = match window.header(position)? {
                Ok(header) => {
                    // No checksum covers an offset. One that leaves a gap and runs into the next batch has moved.
                    let has_moved = header.base_offset > next
                        && window.header(position + header.size as u64)?.is_ok_and(|following| {
                            let earliest = next + (header.end_offset() - header.base_offset);
                            (earliest..header.end_offset()).contains(&following.base_offset)
                        });
                    let (at, bytes) = (position, window.read(position..position + header.size as u64)?);
                    position += header.size as u64;
                    suspect = (!batch::crc_matches(bytes)).then_some(at);
                    let fits = header.base_offset >= next && segment.end.is_none_or(|end| header.end_offset() <= end);
                    let is_in_epoch = self.epoch_at(header.base_offset).is_none_or(|it| it == header.leader_epoch);
                    let fault = if suspect.is_some() {
                        Some("does not match its checksum")
                    } else if has_moved {
                        Some("overlaps the one after it")
                    } else if !fits {
                        Some("does not follow the one before it, or ends after its segment")
                    } else {
                        (!is_in_epoch && header.record_count > 0).then_some("has the wrong leader epoch")
                    };
                    next = if fault.is_none() { header.end_offset() } else { segment.base };
                    digest.add(fault.is_none().then_some(&header));
                    visit(match fault {
                        None => Found::Batch(at, &header, bytes),
                        Some(fault) => Found::Damage(at, format!("the batch at offset {} {fault}", header.base_offset)),
                    })
                }
                Err(fault) => {
                    digest.add(None);
                    let known = suspect.take();
                    let at = known.unwrap_or(position);
                    let slot = segment.places(disk, at / index::INTERVAL).find(|place| place.position > at);
                    let slot = slot.map(|place| place.position);
                    let resumed = window.find_batch(at + 1..slot.unwrap_or(size))?.or(slot);
                    // A file is written in whole blocks, so without the journal it may end in the middle of a batch.
                    if fault == Fault::CutShort && resumed.is_none() && (is_short || segment.end.is_none()) {
                        break;
                    }
                    position = resumed.unwrap_or(size);
                    let what = if known.is_some() { "the batch's length is wrong" } else { "no batch starts here" };
                    visit(Found::Damage(at, format!("{what}; nothing can be read up to byte {position}")))
                }
            };
            if let ControlFlow::Break(outcome) = step {
                return Ok(Some(outcome));
            }
            if let Some(since) = digest.fails_at(position) {
                let what = format!("a batch between here and byte {position} has the wrong offset or leader epoch");
                if let ControlFlow::Break(outcome) = visit(Found::Damage(since, what)) {
                    return Ok(Some(outcome));
                }
            }
        }
        let missing =
            || Found::Damage(length, format!("the file ends here, but should have {} bytes", segment.in_file));
        Ok(if is_short { visit(missing()).break_value() } else { None })
    }
}

/// Compares the digest of the headers with each that the index and the manifest have. That finds an offset which has
/// moved within a gap, where its neighbours do not give it away.
struct Digest<I: Iterator> {
    known: Peekable<I>,
    /// Where they last agreed, and the place reached since. `None` after damage that is reported already.
    running: Option<(u64, Place)>,
}

impl<I: Iterator<Item = Place>> Digest<I> {
    fn add(&mut self, intact: Option<&Header>) {
        self.running = self.running.zip(intact).map(|((since, place), header)| (since, place.after(header)));
    }

    /// If they disagree here, returns where they last agreed.
    fn fails_at(&mut self, position: u64) -> Option<u64> {
        while self.known.next_if(|place| place.position < position).is_some() {}
        let known = self.known.next_if(|place| place.position == position)?;
        let (since, place) = self.running.replace((position, known))?;
        (place.digest != known.digest).then_some(since)
    }
}
