//! A segment that is written to take the place of others. Nothing refers to it until it is whole and synced.

use std::io;
use std::sync::Arc;

use sortie_host::Disk;
use sortie_protocol::batch::Header;

use super::{Tail, index};
use crate::checkpoint::Garbage;
use crate::flush::{Flush, WORTH_WRITING, Write};
use crate::layout::{LogName, SegmentName};
use crate::log::{Change, Log, LogGuard, Segment};

/// Its files are removed if it is dropped before it is installed.
pub(crate) struct Output {
    log: Option<Arc<Log>>,
    name: SegmentName,
    pub segment: Segment,
    tail: Tail,
}

impl Output {
    /// For the segments from `first` to `last`.
    pub fn new(log: &Arc<Log>, name: LogName, first: &Segment, last: &Segment) -> Self {
        let name = SegmentName { log: name, base: first.base, generation: log.shared.new_number() };
        let empty = Segment::new(name.base, name.generation, first.opened_at);
        let segment = Segment { appended_at: last.appended_at, cut: true, ..empty };
        Self { log: Some(log.clone()), name, segment, tail: Tail::new(name.generation, 0) }
    }

    pub fn push(&mut self, disk: &dyn Disk, header: &Header, batch: &[u8]) -> io::Result<()> {
        self.tail.index(self.segment.add(header), batch.len());
        self.tail.append(batch, WORTH_WRITING as usize, |_, _| {});
        if self.tail.size - self.tail.written >= WORTH_WRITING {
            self.write(disk, Flush::Blocks)?;
        }
        Ok(())
    }

    pub fn finish(mut self, disk: &dyn Disk) -> io::Result<Self> {
        self.write(disk, Flush::Everything)?;
        if !self.tail.unindexed.is_empty() {
            index::write(disk, &self.name, self.tail.first_unindexed_slot(), &self.tail.unindexed)?;
        }
        Ok(self)
    }

    /// It must be finished, and cover the same offsets as some of the log's segments.
    pub fn install(self, log: &mut LogGuard) {
        log.record(Change::Replace(self.keep()));
    }

    /// It must be finished. From now on its files are the caller's.
    pub fn keep(mut self) -> Segment {
        self.log = None;
        self.segment
    }

    fn write(&mut self, disk: &dyn Disk, flush: Flush) -> io::Result<()> {
        let Some(write) = Write::plan(self.name, &self.tail, flush, true) else { return Ok(()) };
        write.run(disk)?;
        self.tail.written = write.end;
        while self.tail.oldest_chunk().is_some_and(|chunk| chunk.end <= write.end) {
            self.tail.evict();
        }
        Ok(())
    }
}

impl Drop for Output {
    fn drop(&mut self) {
        let Some(log) = &self.log else { return };
        // Writing may have brought back the directory of a log that was deleted.
        let is_removed = !log.shared.logs.lock().contains_key(&self.name.log.number);
        for path in if is_removed { vec![self.name.log.dir()] } else { vec![self.name.data(), self.name.index()] } {
            log.shared.checkpoints.discard(log, Garbage::Path(path));
        }
    }
}
