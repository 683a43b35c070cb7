//! One replica's log.

mod check;
mod contents;
mod epochs;
mod marks;
mod producers;
mod read;
mod retrace;
mod state;
mod transactions;

use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, MutexGuard};
use sortie_protocol::batch::Header;
use sortie_protocol::{LeaderEpoch, Offset, PartitionId, ProducerEpoch, ProducerId, Timestamp};

pub(crate) use self::check::{LARGEST, is_possible};
pub use self::contents::{Beginning, Retention};
pub(crate) use self::contents::{Change, Contents, Segment};
pub use self::marks::Mark;
pub(crate) use self::marks::Marks;
pub use self::producers::{ProducerSummary, Producers, SequenceError, Standing, Written};
pub use self::read::{Cut, Read, Records};
pub(crate) use self::state::State;
use self::transactions::Ending;
use crate::checkpoint::Garbage;
use crate::{Compaction, Goal, Shared, Stored};

pub struct Log {
    pub(crate) shared: Arc<Shared>,
    partition: PartitionId,
    state: Mutex<State>,
    /// Held while writing this log's files.
    pub(crate) files: tokio::sync::Mutex<()>,
    observer: OnceLock<Weak<dyn Observer>>,
}

/// Whoever wants to know when [`LogGuard::stored`] may have moved. It is called with no lock held.
pub trait Observer: Send + Sync {
    fn stored(&self);
}

#[derive(Clone, Copy, Debug)]
pub struct LogConfig {
    pub segment_bytes: u64,
    pub segment_ms: i64,
    /// A batch counts as stored only after a sync if it makes this many records unsynced. 1 syncs everything.
    pub flush_messages: i64,
    /// Whatever is stored without a sync gets one within this time.
    pub flush_ms: Option<i64>,
    pub compaction: Option<Compaction>,
}

impl Default for LogConfig {
    fn default() -> Self {
        Self { segment_bytes: 1 << 30, segment_ms: i64::MAX, flush_messages: 1, flush_ms: None, compaction: None }
    }
}

/// A locked log. Nothing done through it makes a system call or waits.
pub struct LogGuard<'a> {
    pub(crate) log: &'a Arc<Log>,
    pub(crate) state: MutexGuard<'a, State>,
}

impl Log {
    pub(crate) fn new(shared: &Arc<Shared>, partition: PartitionId) -> Arc<Self> {
        Self::holding(shared, Contents::new(partition))
    }

    pub(crate) fn holding(shared: &Arc<Shared>, contents: Contents) -> Arc<Self> {
        Arc::new(Self {
            shared: shared.clone(),
            partition: contents.partition,
            state: Mutex::new(State::new(contents)),
            files: tokio::sync::Mutex::new(()),
            observer: OnceLock::new(),
        })
    }

    pub fn partition(&self) -> PartitionId {
        self.partition
    }

    pub fn lock<'a>(self: &'a Arc<Self>) -> LogGuard<'a> {
        LogGuard { log: self, state: self.state.lock() }
    }

    /// A log has one observer for life.
    pub fn observe(&self, observer: Weak<dyn Observer>) {
        assert!(self.observer.set(observer).is_ok(), "the log already has an observer");
    }

    pub(crate) fn tell_observer(&self) {
        if let Some(observer) = self.observer.get().and_then(Weak::upgrade) {
            observer.stored();
        }
    }

    /// Deletes the log. Its files go after the next checkpoint; a crash before that brings it back.
    pub fn remove(self: &Arc<Self>) {
        let mut guard = self.lock();
        let name = guard.state.contents.name();
        guard.discard();
        if self.shared.logs.lock().remove(&name.number).is_some() {
            self.shared.checkpoints.discard(self, Garbage::Path(name.dir()));
        }
    }
}

impl LogGuard<'_> {
    pub fn configure(&mut self, config: LogConfig) {
        self.state.config = config;
    }

    pub fn start(&self) -> Offset {
        self.state.contents.start
    }

    pub fn end(&self) -> Offset {
        self.state.contents.end
    }

    /// What is as durable as the log's settings ask.
    pub fn stored(&self) -> Stored {
        self.state.outbox.stored
    }

    /// Of all its segments, in bytes.
    pub fn size(&self) -> u64 {
        self.state.contents.size()
    }

    pub fn goal(&self) -> Goal {
        self.state.goal
    }

    pub fn set_goal(&mut self, goal: Goal) {
        self.state.goal = goal;
    }

    /// The highest that was ever set, less what was truncated. After a crash it may be somewhat older.
    pub fn high_watermark(&self) -> Offset {
        self.state.contents.high_watermark
    }

    pub fn raise_high_watermark(&mut self, offset: Offset) {
        let contents = &mut self.state.contents;
        contents.raise_high_watermark(offset.min(contents.end));
    }

    /// The high watermark, or the beginning of the oldest transaction with no marker below that, but at least the start.
    pub fn last_stable(&self) -> Offset {
        self.state.contents.last_stable()
    }

    /// The leader epoch of the last batch.
    pub fn last_epoch(&self) -> Option<LeaderEpoch> {
        self.state.contents.epochs.last()
    }

    pub fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.state.contents.epochs.at(offset)
    }

    /// The largest epoch in the log that is at most `epoch`, if any, and the offset at which the larger ones begin.
    pub fn end_of_epoch(&self, epoch: LeaderEpoch) -> (Option<LeaderEpoch>, Offset) {
        self.state.contents.epochs.end_of(epoch, self.end())
    }

    pub fn marks_between(&self, from: Offset, to: Offset) -> &[Mark] {
        self.state.contents.marks.between(from, to)
    }

    pub fn producers(&self) -> &Producers {
        &self.state.contents.producers
    }

    pub fn standing(&self, producer: ProducerId) -> Option<Standing> {
        self.producers().standing(producer)
    }

    /// Those with no marker yet, each with its producer's newest epoch and where it began.
    pub fn open_transactions(&self) -> impl Iterator<Item = (ProducerId, ProducerEpoch, Offset)> {
        self.producers().open_transactions()
    }

    /// What a replica that begins at `start` must know of the records before it.
    pub fn beginning_at(&self, start: Offset) -> Beginning {
        let Contents { producers, marks, epochs, .. } = &self.state.contents;
        let mut producers = producers.clone();
        producers.truncate(start);
        producers.trim_aborts(start);
        Beginning { start, epoch: epochs.at(start + -1), time: marks.near(start), producers }
    }

    /// The earlier copy if this batch is a producer's retry. Producers whose ids are below `inherited` may have written
    /// to an earlier topic of the same name, and so may start at any sequence number.
    pub fn check_sequence(&self, header: &Header, inherited: ProducerId) -> Result<Option<Written>, SequenceError> {
        self.state.contents.producers.check(header, inherited)
    }

    /// A leader's append: gives the batch its offsets and epoch.
    pub fn append_new(&mut self, mut header: Header, batch: &[u8], epoch: LeaderEpoch, now: Timestamp) -> Written {
        (header.base_offset, header.leader_epoch) = (self.end(), epoch);
        if self.state.contents.marks.due(now) {
            self.mark(now);
        }
        self.append(&header, batch);
        Written::of(&header)
    }

    /// Notes that the next batch was appended at this broker time.
    pub fn mark(&mut self, time: Timestamp) {
        self.record(Change::Mark(Mark { offset: self.end(), time }));
    }

    /// Appends a whole batch, with the offset and epoch of `header`. It may leave a gap, but must not go back.
    pub fn append(&mut self, header: &Header, batch: &[u8]) {
        assert!(header.base_offset >= self.end() && header.size == batch.len(), "the batch does not follow the log");
        let State { contents, config, .. } = &*self.state;
        let fits = contents.segments.back().is_some_and(|last| {
            let age = contents.marks.latest().0.saturating_sub(last.opened_at.0);
            let full = last.size + batch.len() as u64 > config.segment_bytes || age > config.segment_ms;
            !last.cut && (last.size == 0 || !full)
        });
        if !fits {
            self.enrol();
            self.record(Change::Roll { generation: self.log.shared.new_number() });
        }
        let place = self.add_header(header);
        let prefix = header.prefix();
        self.add_bytes(&prefix, batch.len() - prefix.len());
        self.add_bytes(&batch[prefix.len()..], 0);
        let State { tails, outbox, contents, .. } = &mut *self.state;
        let tail = tails.back_mut().expect("the bytes were just added");
        tail.list(place);
        outbox.push_batch(contents, tail.generation, place.position..tail.size, header.last_offset_delta);
        self.enqueue();
        // One round stores both, as they are made under one lock.
        if let Some(ending) = Ending::of(header, batch, self.state.contents.thinned_to) {
            self.record(Change::End(ending));
        }
    }

    /// Drops the batches from the cut on, unless its segment was compacted or deleted meanwhile. The log must not have
    /// been appended to or truncated since it was found.
    ///
    /// If that takes markers from below the high watermark, and the log cannot tell which transactions are then open,
    /// it drops everything.
    pub fn truncate(&mut self, Cut { place, generation, open }: Cut) {
        if place.offset < self.end() && generation.is_none_or(|within| self.state.contents.segment(within).is_some()) {
            let reopens = self.producers().reopens_from(place.offset).is_some();
            if reopens { self.truncate_settled(place, open) } else { self.record(Change::Truncate(place)) }
        }
    }

    /// Ends the last segment, as a truncation that drops nothing does.
    pub(crate) fn seal(&mut self) {
        if let Some(last) = self.state.contents.segments.back().filter(|last| !last.cut && last.size > 0) {
            self.record(Change::Truncate(last.end_place()));
        }
    }

    /// Moves the start forward, but not past the high watermark, and deletes the segments that end before it.
    pub fn trim(&mut self, start: Offset) {
        let start = start.min(self.high_watermark());
        if start > self.start() {
            self.record(Change::Trim(start));
        }
    }

    /// Deletes the oldest segments that `retention` does not keep.
    pub fn retain(&mut self, retention: Retention) {
        self.trim(self.state.contents.start_after(retention, self.log.shared.now()));
    }

    /// Where the segments end that are finished and wholly below the high watermark.
    pub fn committed_segments_end(&self) -> Offset {
        let mut bases = self.state.contents.segments.iter().map(|segment| segment.base);
        bases.rfind(|&base| base <= self.high_watermark()).unwrap_or_default()
    }

    /// Drops everything, to go on from the beginning's start.
    pub fn reset(&mut self, beginning: Beginning) {
        self.record(Change::Reset(Box::new(beginning)));
    }

    /// Lets producers up to this id that the log does not know go on from any sequence number (P3).
    pub fn forget_producers(&mut self, up_to: ProducerId) {
        if Some(up_to) > self.producers().forgotten() {
            self.record(Change::ForgetProducers(up_to));
        }
    }

    /// Forgets the producers that have written neither since that broker time nor from that offset on.
    pub fn expire_producers(&mut self, since: Timestamp, from: Offset) {
        let idle = producers::Idle { since, from };
        if self.producers().any_idle(idle) {
            self.record(Change::ExpireProducers(idle));
        }
    }
}
