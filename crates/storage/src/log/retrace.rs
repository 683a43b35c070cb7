//! Works out transactions again from the batches, where nothing else knows of them any more.

use std::io;
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::{Disk, Queue};
use sortie_protocol::Offset;
use sortie_protocol::batch::Header;

use super::transactions::Ending;
use super::{Change, Log, LogGuard, Producers};
use crate::segment::{Place, View};

const STEP_BYTES: u64 = 1 << 20;

impl LogGuard<'_> {
    /// Whether batches may be missing from the log, or have been made plain.
    fn may_be_compacted(&self) -> bool {
        let contents = &self.state.contents;
        self.state.config.compaction.is_some() || contents.compacted.to.max(contents.thinned_to) > self.start()
    }

    /// Drops settled markers, and opens again what was open before them. One round of the journal stores all of that.
    pub(super) fn truncate_settled(&mut self, place: Place, open: Option<Box<Producers>>) {
        let Some(open) = open else {
            tracing::warn!("partition {} is copied anew, to learn of its transactions", self.log.partition());
            return self.reset(self.beginning_at(self.start().min(place.offset)));
        };
        self.record(Change::Truncate(place));
        self.record(Change::Reopen(open));
    }
}

impl Log {
    /// What the transactional batches within `offsets` make of their producers, with every marker settled.
    pub(crate) async fn retrace(self: &Arc<Self>, offsets: Range<Offset>) -> io::Result<Producers> {
        let (mut from, now, thinned_to) = {
            let log = self.lock();
            let thinned_to = if log.may_be_compacted() { log.end() } else { Offset(0) };
            (offsets.start.max(log.start()), log.state.contents.marks.latest(), thinned_to)
        };
        let (mut producers, mut end) = (Producers::traced_from(from), from);
        while from < offsets.end {
            let choose = |log: &LogGuard| log.state.contents.segment_holding(from).copied();
            let scan = move |view: &View, disk: &dyn Disk| {
                let mut batches = Vec::new();
                let scanned = view.open(disk)?.scan(from, STEP_BYTES, |header: &Header, batch| {
                    batches.push((*header, Ending::of(header, batch, thinned_to)));
                    Ok(ControlFlow::Continue(()))
                })?;
                Ok((batches, scanned.next.unwrap_or(view.segment.end)))
            };
            let Some((batches, next)) = self.on_disk(Queue::Read, choose, scan).await? else { break };
            for (header, ending) in batches.into_iter().take_while(|(header, _)| header.base_offset < offsets.end) {
                if let Some(ending) = ending {
                    producers.end_transaction(ending, now);
                    producers.settle(header.end_offset());
                } else if header.is_transactional() {
                    producers.note(&header, now);
                    producers.note_transaction(&header, end.min(header.base_offset));
                }
                end = header.end_offset();
            }
            from = next;
        }
        Ok(producers)
    }

    /// The change that makes the log's transactions agree with its batches, as they would in a copy of it.
    pub(crate) async fn retrace_all(self: &Arc<Self>) -> io::Result<Change> {
        let end = self.lock().end();
        Ok(Change::Retraced(Box::new(self.retrace(Offset(0)..end).await?)))
    }

    /// The producers with a transaction open at `end`, if a truncation there needs them and the log can tell.
    /// Compaction has acted on outcomes that such a truncation takes back.
    pub(super) async fn open_at(self: &Arc<Self>, end: Offset) -> Option<Box<Producers>> {
        let from = {
            let log = self.lock();
            log.producers().reopens_from(end).filter(|_| !log.may_be_compacted())?
        };
        Some(Box::new(self.retrace(from..end).await.ok()?.only_open()))
    }
}
