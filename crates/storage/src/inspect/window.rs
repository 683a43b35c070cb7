//! Reads a segment in large pieces, from its file and then from what recovery found.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_host::File;
use sortie_protocol::batch::{self, HEADER_LEN, Header};

use super::StoredSegment;

const WINDOW: u64 = 1 << 20;

#[derive(PartialEq)]
pub(super) enum Fault {
    CutShort,
    Malformed,
}

/// The part of a segment that was read last.
pub(super) struct Window<'a> {
    segment: &'a StoredSegment,
    file: Option<Arc<dyn File>>,
    size: u64,
    position: u64,
    bytes: Vec<u8>,
}

impl<'a> Window<'a> {
    /// Over the segment's first `size` bytes.
    pub fn new(segment: &'a StoredSegment, file: Option<Arc<dyn File>>, size: u64) -> Self {
        Self { segment, file, size, position: 0, bytes: Vec::new() }
    }

    pub fn header(&mut self, position: u64) -> io::Result<Result<Header, Fault>> {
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

    pub fn read(&mut self, range: Range<u64>) -> io::Result<&[u8]> {
        if range.start < self.position || range.end > self.position + self.bytes.len() as u64 {
            self.fill(range.start..range.end.max(self.size.min(range.start + WINDOW)))?;
        }
        Ok(&self.bytes[(range.start - self.position) as usize..(range.end - self.position) as usize])
    }

    /// The first position at which an intact batch starts. A record may hold a batch too, so it must also be followed by
    /// its successor or the end.
    pub fn find_batch(&mut self, positions: Range<u64>) -> io::Result<Option<u64>> {
        for position in positions.start..positions.end.min(self.size) {
            let Ok(header) = self.header(position)? else { continue };
            let end = position + header.size as u64;
            let is_followed = match self.header(end)? {
                Ok(following) => following.base_offset >= header.end_offset(),
                Err(fault) => fault == Fault::CutShort,
            };
            if is_followed && header.base_offset >= self.segment.base && batch::crc_matches(self.read(position..end)?) {
                return Ok(Some(position));
            }
        }
        Ok(None)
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
