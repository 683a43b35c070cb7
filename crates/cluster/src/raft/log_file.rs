//! `raft/log`: a header, then frames of steps.
//!
//! Each frame is synced before the next is written, so only the last can be torn. The first is never torn, because
//! it comes into place by a rename.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, File, FileRange, checksum};

use super::DIRECTORY;
use super::stored::Step;

pub(super) const PATH: &str = "raft/log";
const TEMPORARY: &str = "raft/log.new";
const MAGIC: &[u8; 8] = b"sortraft";
const VERSION: u32 = 1;
const HEADER_BYTES: usize = 12;
/// The payload's length, its checksum, and a checksum of those two and the frame's place in the file.
const FRAME_HEADER_BYTES: usize = 12;

pub(super) struct LogFile {
    file: Arc<dyn File>,
    end: usize,
}

impl LogFile {
    /// Returns all that the file holds, having made that durable and cut off a torn frame.
    pub(super) fn open(disk: &dyn Disk, may_create: bool) -> io::Result<(Self, Vec<Step>)> {
        let file = match disk.open(PATH) {
            Err(error) if error.kind() == ErrorKind::NotFound && may_create => {
                disk.create_dir(DIRECTORY)?;
                disk.sync_dir("")?;
                return Ok((Self::replace(disk, &[])?, Vec::new()));
            }
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(damaged("is missing")),
            file => file?,
        };
        let bytes = FileRange { range: 0..file.size()?, file: file.clone() }.read()?;
        let (steps, Range { start: last, end }) = parse(&bytes)?;
        // The last frame or rename may be only in the page cache. If the frame's sync failed, no later sync saves it
        // unless it is written again (D1).
        file.write_at(last as u64, &bytes[last..end])?;
        file.set_size(end as u64)?;
        file.sync()?;
        disk.sync_dir(DIRECTORY)?;
        Ok((Self { file, end }, steps))
    }

    /// Swaps in a file that holds only `steps`.
    pub(super) fn replace(disk: &dyn Disk, steps: &[Step]) -> io::Result<Self> {
        let file = disk.open_or_create(TEMPORARY)?;
        file.set_size(0)?;
        file.write_at(0, &[&MAGIC[..], &VERSION.to_le_bytes()].concat())?;
        let log = Self { file, end: HEADER_BYTES }.append(steps)?;
        disk.rename(TEMPORARY, PATH)?;
        disk.sync_dir(DIRECTORY)?;
        Ok(log)
    }

    pub(super) fn append(self, steps: &[Step]) -> io::Result<Self> {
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
    let file = disk.open(PATH)?;
    let bytes = FileRange { range: 0..file.size()?, file }.read()?;
    let (steps, last) = parse(&bytes)?;
    Ok((steps, (last.end < bytes.len()).then_some(last.end as u64)))
}

/// Returns the steps, and where the last intact frame lies.
fn parse(bytes: &[u8]) -> io::Result<(Vec<Step>, Range<usize>)> {
    match bytes.strip_prefix(MAGIC).and_then(|rest| rest.first_chunk()).map(|version| u32::from_le_bytes(*version)) {
        Some(VERSION) => {}
        Some(version) => {
            let message = format!("{PATH} has format version {version}, which only a newer release can read");
            return Err(io::Error::new(ErrorKind::Unsupported, message));
        }
        None => return Err(damaged("has a damaged header")),
    }
    let (mut steps, mut last, mut end) = (Vec::new(), HEADER_BYTES, HEADER_BYTES);
    while let Some(payload) = payload_at(bytes, end) {
        steps.extend(postcard::from_bytes::<Vec<Step>>(payload).map_err(|_| damaged("cannot be decoded"))?);
        (last, end) = (end, end + FRAME_HEADER_BYTES + payload.len());
    }
    if end == HEADER_BYTES || (end..bytes.len()).any(|later| payload_at(bytes, later).is_some()) {
        return Err(damaged(&format!("is damaged at byte {end}")));
    }
    Ok((steps, last..end))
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
