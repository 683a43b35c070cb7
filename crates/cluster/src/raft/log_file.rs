//! `raft/log`: a header, then frames of steps.
//!
//! Each frame is synced before the next is written, so only the last can be torn. The first is never torn, because
//! it comes into place by a rename.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, File, FileRange, checksum};

use super::DIRECTORY;
use super::mark::Mark;
use super::stored::Step;

pub(super) const PATH: &str = "raft/log";
const TEMPORARY: &str = "raft/log.new";
const MAGIC: &[u8; 8] = b"sortraft";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 12;
/// The payload's length, its checksum, and a checksum of those two and the frame's place in the file.
const FRAME_HEADER_BYTES: usize = 12;

pub(super) struct LogFile {
    frames: Frames,
    mark: Mark,
}

struct Frames {
    file: Arc<dyn File>,
    end: usize,
}

impl LogFile {
    /// Returns all that the file holds, having made that durable and cut off a torn frame.
    pub(super) fn open(disk: &dyn Disk, may_create: bool) -> io::Result<(Self, Vec<Step>)> {
        let Some((file, bytes)) = load(disk, PATH)? else {
            return if may_create { Ok((Self::create(disk, &[])?, Vec::new())) } else { Err(damaged("is missing")) };
        };
        let (steps, Range { start: last, end }) = parse(&bytes, Mark::read(disk)?)?;
        // The last frame or rename may be only in the page cache. If the frame's sync failed, no later sync saves it
        // unless it is written again (D1).
        file.write_at(last as u64, &bytes[last..end])?;
        file.set_size(end as u64)?;
        file.sync()?;
        disk.sync_dir(DIRECTORY)?;
        Ok((Self { frames: Frames { file, end }, mark: Mark::create(disk, writes_in(&steps))? }, steps))
    }

    /// There must be no log.
    pub(super) fn create(disk: &dyn Disk, steps: &[Step]) -> io::Result<Self> {
        disk.create_dir(DIRECTORY)?;
        let mark = Mark::create(disk, 0)?;
        Ok(Self { frames: Frames::replace(disk, steps)?, mark })
    }

    /// Adds the steps, or `replaces` all that came before with them. From then on their loss would be noticed.
    pub(super) fn write(self, disk: &dyn Disk, mut steps: Vec<Step>, replaces: bool) -> io::Result<Self> {
        let writes = self.mark.writes.saturating_add(1);
        steps.push(Step::Written(writes));
        let frames = if replaces { Frames::replace(disk, &steps) } else { self.frames.append(&steps) }?;
        Ok(Self { frames, mark: self.mark.set(writes)? })
    }

    /// A write that a crash has stopped short of the mark.
    #[cfg(test)]
    pub(super) fn append(self, steps: &[Step]) -> io::Result<Self> {
        Ok(Self { frames: self.frames.append(steps)?, ..self })
    }
}

impl Frames {
    /// Swaps in a file that holds only `steps`.
    fn replace(disk: &dyn Disk, steps: &[Step]) -> io::Result<Self> {
        let file = disk.open_or_create(TEMPORARY)?;
        file.set_size(0)?;
        file.write_at(0, &[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let log = Self { file, end: HEADER_BYTES }.append(steps)?;
        disk.rename(TEMPORARY, PATH)?;
        disk.sync_dir(DIRECTORY)?;
        Ok(log)
    }

    fn append(self, steps: &[Step]) -> io::Result<Self> {
        let payload = postcard::to_stdvec(steps).map_err(io::Error::other)?;
        let (length, sum) = ((payload.len() as u32).to_le_bytes(), checksum(&payload).to_le_bytes());
        let frame = [&length[..], &sum, &header_checksum(length, sum, self.end), &payload].concat();
        self.file.write_at(self.end as u64, &frame)?;
        self.file.sync()?;
        Ok(Self { end: self.end + frame.len(), ..self })
    }
}

/// Changes nothing. Returns the steps, and where a torn frame starts if there is one.
pub(super) fn read(disk: &dyn Disk) -> io::Result<(Vec<Step>, Option<u64>)> {
    // The mark first: a running node raises it only after the write.
    let marked = Mark::read(disk)?;
    let (_, bytes) = load(disk, PATH)?.ok_or_else(|| damaged("is missing"))?;
    let (steps, last) = parse(&bytes, marked)?;
    Ok((steps, (last.end < bytes.len()).then_some(last.end as u64)))
}

/// The steps of every frame that is intact, whatever lies between them.
pub(super) fn read_intact(disk: &dyn Disk, path: &str) -> io::Result<Vec<Step>> {
    let bytes = load(disk, path)?.map_or(Vec::new(), |(_, bytes)| bytes);
    let (mut steps, mut position) = (Vec::new(), HEADER_BYTES);
    while position < bytes.len() {
        let payload = payload_at(&bytes, position);
        steps.extend(payload.and_then(|payload| postcard::from_bytes::<Vec<Step>>(payload).ok()).unwrap_or_default());
        position += payload.map_or(1, |payload| FRAME_HEADER_BYTES + payload.len());
    }
    Ok(steps)
}

type Loaded = (Arc<dyn File>, Vec<u8>);

fn load(disk: &dyn Disk, path: &str) -> io::Result<Option<Loaded>> {
    let file = match disk.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
        file => file?,
    };
    Ok(Some((file.clone(), FileRange { range: 0..file.size()?, file }.read()?)))
}

fn writes_in(steps: &[Step]) -> u64 {
    steps.iter().rev().find_map(|step| if let Step::Written(count) = step { Some(*count) } else { None }).unwrap_or(0)
}

/// Returns the steps, and where the last intact frame lies. They must include the `marked` writes.
fn parse(bytes: &[u8], marked: u64) -> io::Result<(Vec<Step>, Range<usize>)> {
    match bytes.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk()).map(|version| u32::from_le_bytes(*version)) {
        Some(VERSION) => {}
        // No checksum covers the version, so a later one must not begin with a frame that is valid in this one.
        Some(version) if payload_at(bytes, HEADER_BYTES).is_none() => {
            let message = format!("{PATH} has format version {version}, which only a newer release can read");
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        }
        _ => return Err(damaged("has a damaged header")),
    }
    let (mut steps, mut last, mut end) = (Vec::new(), HEADER_BYTES, HEADER_BYTES);
    while let Some(payload) = payload_at(bytes, end) {
        steps.extend(postcard::from_bytes::<Vec<Step>>(payload).map_err(|_| damaged("cannot be decoded"))?);
        (last, end) = (end, end + FRAME_HEADER_BYTES + payload.len());
    }
    if end == HEADER_BYTES || (end..bytes.len()).any(|later| payload_at(bytes, later).is_some()) {
        return Err(damaged(&format!("is damaged at byte {end}")));
    }
    match writes_in(&steps) {
        writes if writes >= marked => Ok((steps, last..end)),
        _ if end < bytes.len() => Err(damaged(&format!("is damaged at byte {end}"))),
        writes => Err(damaged(&format!("is cut short or is an old copy: it has {writes} of {marked} writes"))),
    }
}

fn payload_at(bytes: &[u8], position: usize) -> Option<&[u8]> {
    let (length, rest) = bytes[position..].split_first_chunk()?;
    let (sum, rest) = rest.split_first_chunk()?;
    let (header_sum, rest) = rest.split_first_chunk()?;
    let payload = rest.get(..u32::from_le_bytes(*length) as usize)?;
    (*header_sum == header_checksum(*length, *sum, position) && *sum == checksum(payload).to_le_bytes())
        .then_some(payload)
}

fn header_checksum(length: [u8; 4], sum: [u8; 4], position: usize) -> [u8; 4] {
    checksum(&[&length[..], &sum, &(position as u64).to_le_bytes()].concat()).to_le_bytes()
}

fn damaged(how: &str) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("{PATH} {how}"))
}
