//! Records together with the aborted transactions that overlap them.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, Queue};
use sortie_protocol::Offset;

use super::{Aborted, Part, file};
use crate::log::{Log, LogGuard, Read, Records};

impl LogGuard<'_> {
    /// Like [`LogGuard::read_tail`], for a read that ends at or before the last stable offset.
    pub fn read_tail_committed(&self, read: Read) -> Option<Records> {
        let records = self.read_tail(read)?;
        let Some(aborts) = self.state.contents.aborts().filter(|_| records.size > 0) else { return Some(records) };
        let offsets = read.from.max(self.aborts_from())..records.next;
        let (mut parts, recent) = aborts.overlapping(&offsets);
        parts.next().is_none().then(|| records.with(recent.copied().collect()))
    }

    /// No transaction with its marker before this has records left. Its entry must not be listed: if the marker has
    /// gone too, a client would never stop dropping that producer's records.
    fn aborts_from(&self) -> Offset {
        self.state.contents.aborts_needed_from().max(self.state.contents.compacted.to)
    }

    pub(super) fn has_part(&self, part: &Part) -> bool {
        self.state.contents.parts().iter().any(|known| known.generation == part.generation)
    }
}

impl Log {
    /// Like [`Log::read`], for a read that ends at or before the last stable offset.
    pub async fn read_committed(self: &Arc<Self>, read: Read) -> io::Result<Records> {
        loop {
            let (before, in_memory) = {
                let log = self.lock();
                (log.aborts_from(), log.read_tail(read))
            };
            let records = match in_memory {
                Some(records) => records,
                None => self.read(read).await?,
            };
            if records.size == 0 {
                return Ok(records);
            }
            let aborted = self.aborted(read.from..records.next).await?;
            // Otherwise they may have been read just before compaction removed some, and the entries with them.
            if self.lock().aborts_from() <= before.max(read.from) {
                return Ok(records.with(aborted));
            }
        }
    }

    /// The settled ones that overlap `offsets`, in the order of their markers. A part that cannot be read is rebuilt.
    pub(crate) async fn aborted(self: &Arc<Self>, offsets: Range<Offset>) -> io::Result<Vec<Aborted>> {
        let mut rebuilt = Vec::new();
        loop {
            let (dir, offsets, parts, recent) = {
                let log = self.lock();
                let Some(aborts) = log.state.contents.aborts() else { return Ok(Vec::new()) };
                let offsets = offsets.start.max(log.aborts_from())..offsets.end;
                let (parts, recent) = aborts.overlapping(&offsets);
                let (parts, recent) = (Vec::from_iter(parts.copied()), Vec::from_iter(recent.copied()));
                (log.state.contents.name().dir(), offsets.clone(), parts, recent)
            };
            if parts.is_empty() {
                return Ok(recent);
            }
            let find = move |disk: &dyn Disk| {
                let find = |part: &Part| file::find(disk, &dir, part, offsets.clone()).map_err(|error| (*part, error));
                parts.iter().map(find).collect::<Result<Vec<_>, _>>()
            };
            match self.shared.host.blocking(Queue::Read, find).await {
                Ok(found) => return Ok(found.into_iter().flatten().chain(recent).collect()),
                Err((part, _)) if !self.lock().has_part(&part) => {}
                Err((part, error)) if rebuilt.contains(&part.base) => return Err(error),
                Err((part, error)) => {
                    self.rebuild(part, error).await?;
                    rebuilt.push(part.base);
                }
            }
        }
    }
}
