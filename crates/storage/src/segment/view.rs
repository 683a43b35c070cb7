//! A segment as it was at one moment, for reads that may wait for the disk.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_host::Disk;

use super::{Place, Reader, Slices, Tail};
use crate::layout::SegmentName;
use crate::log::Segment;

/// Cheap to make under the log's lock.
pub(crate) struct View {
    pub name: SegmentName,
    pub segment: Segment,
    pub(super) written: u64,
    /// The bytes from `written` on.
    unwritten: Slices,
    pub(super) unindexed: Arc<Vec<Place>>,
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
        Ok(Reader::new(self, disk, file))
    }

    pub(super) fn in_memory(&self, range: &Range<u64>) -> Slices {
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
