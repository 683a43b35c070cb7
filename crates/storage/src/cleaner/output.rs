//! The segment that a pass writes. Nothing refers to it until it is whole and synced.

use std::io;

use sortie_host::Disk;
use sortie_protocol::batch::Header;

use super::plan::Run;
use crate::flush::{Flush, WORTH_WRITING, Write};
use crate::layout::SegmentName;
use crate::log::Segment;
use crate::segment::{Tail, index};

pub(super) struct Output {
    name: SegmentName,
    segment: Segment,
    tail: Tail,
}

impl Output {
    pub fn new(name: SegmentName, Run { first, last }: Run) -> Self {
        let empty = Segment::new(name.base, name.generation, first.opened_at);
        let segment = Segment { appended_at: last.appended_at, cut: true, ..empty };
        Self { name, segment, tail: Tail::new(name.generation, 0) }
    }

    pub fn push(&mut self, disk: &dyn Disk, header: &Header, batch: &[u8]) -> io::Result<()> {
        self.tail.index(self.segment.add(header), batch.len());
        self.tail.append(batch, WORTH_WRITING as usize, |_| {});
        if self.tail.size - self.tail.written >= WORTH_WRITING {
            self.write(disk, Flush::Blocks)?;
        }
        Ok(())
    }

    pub fn finish(mut self, disk: &dyn Disk) -> io::Result<Segment> {
        self.write(disk, Flush::Everything)?;
        if !self.tail.unindexed.is_empty() {
            index::write(disk, &self.name, self.tail.first_unindexed_slot(), &self.tail.unindexed)?;
        }
        Ok(self.segment)
    }

    fn write(&mut self, disk: &dyn Disk, flush: Flush) -> io::Result<()> {
        let Some(write) = Write::plan(self.name, &self.tail, flush, true) else { return Ok(()) };
        write.run(disk)?;
        self.tail.written = write.end;
        while self.tail.oldest_chunk().is_some_and(|(end, _)| end <= write.end) {
            self.tail.evict();
        }
        Ok(())
    }
}
