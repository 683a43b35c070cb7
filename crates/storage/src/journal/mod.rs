//! The journal: stores whatever all logs have changed in one write, with one sync.

mod outbox;
mod ring;

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{BLOCK, Buffer, File, Instant, Output, Queue};
use tokio::sync::Notify;

pub use self::outbox::Stored;
pub(crate) use self::outbox::{Body, Entry, Outbox};
pub(crate) use self::ring::{End, Ring, intact_rounds};
use crate::log::Log;
use crate::{Shared, aborts, flush};

/// After this long with nothing to do, the journal syncs and writes an empty round that vouches for the last ones.
const IDLE: Duration = Duration::from_millis(500);
/// A round takes no further logs once it is this large, which bounds the wait for it and the memory for it.
const ROUND_BYTES: usize = 4 << 20;
/// After a pause this long, a small round that needs no sync is written without a change of thread. Busier rounds gain
/// more from sharing a write than they lose by waiting for it.
const PAUSE: Duration = Duration::from_micros(50);
const SMALL_ROUND: u64 = 32 << 10;
/// The file grows by up to this much at a time, so that few syncs have to record its size, and none waits long.
const GROWTH: u64 = 1 << 20;
const LEAST_GROWTH: u64 = 64 << 10;
/// A checkpoint writes each active log, so with thousands of them it must come seldom. A ring that fills up is
/// replaced by one with this much for each.
const BYTES_PER_LOG: u64 = 128 << 10;
/// Of a file that has never had a round.
pub(crate) const EMPTY_SIZE: u64 = BLOCK as u64;

pub(crate) struct Journal {
    /// With the ring that the next checkpoint is to begin. While there is one of those, no round is written.
    rings: Mutex<(Ring, Option<Ring>)>,
    most_capacity: u64,
    /// Logs with changes to store.
    queue: Mutex<Vec<Arc<Log>>>,
    queued: Notify,
    /// The end of the rounds written so far.
    cursor: AtomicU64,
    /// The end of those that are synced.
    synced_to: AtomicU64,
    /// The manifest on disk needs no round before this.
    free_to: AtomicU64,
    /// Held while a round is written. `None` once the journal is stopped.
    file: tokio::sync::Mutex<Option<Arc<dyn File>>>,
}

impl Journal {
    pub fn new(ring: Ring, most_bytes: u64, file: Arc<dyn File>) -> Self {
        let (queue, queued, cursor, synced_to, free_to) = Default::default();
        let (rings, most_capacity) = (Mutex::new((ring, None)), most_bytes - most_bytes % BLOCK as u64);
        Self { rings, most_capacity, queue, queued, cursor, synced_to, free_to, file: Some(file).into() }
    }

    pub fn enqueue(&self, log: Arc<Log>) {
        let mut queue = self.queue.lock();
        queue.push(log);
        if queue.len() == 1 {
            drop(queue);
            self.queued.notify_one();
        }
    }

    /// Where a checkpoint that begins now has replay start.
    pub fn replay_from(&self) -> (Ring, u64) {
        let (ring, next) = &mut *self.rings.lock();
        if let Some(next) = next.take() {
            *ring = next;
            [&self.free_to, &self.synced_to, &self.cursor].iter().for_each(|cursor| cursor.store(0, SeqCst));
        }
        (*ring, self.cursor())
    }

    /// Whether a larger ring is to follow. It begins a new life, just as a start does.
    fn enlarge(&self, active_logs: u64) -> bool {
        let (ring, next) = &mut *self.rings.lock();
        let capacity = self.most_capacity.min(active_logs * BYTES_PER_LOG);
        *next = (capacity >= 2 * ring.capacity).then_some(Ring { life: ring.life + 1, capacity, ..*ring });
        next.inspect(|_| tracing::info!("the journal grows to {} MiB for {active_logs} logs", capacity >> 20)).is_some()
    }

    pub fn cursor(&self) -> u64 {
        self.cursor.load(SeqCst)
    }

    pub fn synced_to(&self) -> u64 {
        self.synced_to.load(SeqCst)
    }

    pub fn free_to(&self, cursor: u64) {
        self.free_to.store(cursor, SeqCst);
    }

    pub fn used(&self) -> u64 {
        let free_to = self.free_to.load(SeqCst);
        self.cursor() - free_to
    }

    /// Waits for the round being written, and lets no other begin.
    pub async fn stop(&self) {
        *self.file.lock().await = None;
    }

    pub fn forget_logs(&self) {
        self.queue.lock().clear();
    }
}

pub(crate) async fn run(shared: Arc<Shared>) {
    let now = shared.host.now();
    let mut writer = Writer {
        shared: &shared,
        entries: Output::default(),
        logs: Vec::new(),
        buffer: None,
        file_size: None,
        sealed: true,
        sync_by: None,
        last_round: now,
    };
    let mut timer = std::pin::pin!(shared.host.sleep_until(now));
    loop {
        if shared.journal.queue.lock().is_empty() {
            let due = writer.sync_by.unwrap_or(writer.last_round + IDLE).min(writer.last_round + IDLE);
            // Moving the timer for every round would cost more than letting it fire early now and then.
            if timer.is_elapsed() || due < timer.deadline() {
                timer.as_mut().reset(due);
            }
            tokio::select! {
                biased;
                () = shared.journal.queued.notified() => {}
                () = &mut timer, if !writer.sealed => writer.catch_up(due).await,
            }
        } else {
            writer.round().await;
        }
    }
}

struct Writer<'a> {
    shared: &'a Arc<Shared>,
    entries: Output,
    logs: Vec<Arc<Log>>,
    buffer: Option<Buffer>,
    file_size: Option<u64>,
    /// Every round that has entries is synced, and a later round says so.
    sealed: bool,
    /// When `flush.ms` wants the unsynced rounds synced.
    sync_by: Option<Instant>,
    /// When the last round with entries was stored.
    last_round: Instant,
}

impl Writer<'_> {
    async fn round(&mut self) {
        let now = self.shared.host.now();
        let mut sync = self.sync_by.is_some_and(|due| due <= now);
        let mut logs = std::mem::take(&mut self.logs);
        std::mem::swap(&mut logs, &mut *self.shared.journal.queue.lock());
        let mut left_over = Vec::new();
        logs.retain(|log| {
            if self.entries.len() >= ROUND_BYTES {
                left_over.push(log.clone());
                return false;
            }
            let mut guard = log.lock();
            let taken = guard.take_changes(&mut self.entries);
            if let Some(ms) = guard.state.config.flush_ms {
                let due = now + Duration::from_millis(ms.clamp(0, i32::MAX.into()) as u64);
                self.sync_by = Some(self.sync_by.map_or(due, |earlier| earlier.min(due)));
            }
            drop(guard);
            if taken.bypass {
                flush::bypass(log);
            }
            sync |= taken.needs_sync;
            taken.anything
        });
        if !left_over.is_empty() {
            self.shared.journal.queue.lock().splice(..0, left_over);
        }
        if !logs.is_empty() {
            self.store(sync).await;
            (self.sealed, self.last_round) = (false, self.shared.host.now());
        }
        for log in logs.drain(..) {
            let mut guard = log.lock();
            guard.round_stored();
            aborts::if_due(&mut guard);
            flush::if_due(guard);
            log.tell_observer();
        }
        self.logs = logs;
    }

    /// Writes an empty round, to sync the earlier ones or to vouch for them.
    async fn catch_up(&mut self, due: Instant) {
        if self.shared.host.now() >= due {
            self.sealed = self.shared.journal.synced_to() == self.shared.journal.cursor();
            self.store(true).await;
            (self.buffer, self.entries) = Default::default();
        }
    }

    /// Makes the entries durable, and empties them.
    async fn store(&mut self, sync: bool) {
        let Shared { host, journal, checkpoints, .. } = &**self.shared;
        let (ring, size) = (journal.rings.lock().0, ring::round_size(&self.entries));
        // A checkpoint that begins from now on has these changes itself. That also stores a round which is larger
        // than the whole ring.
        let covering = checkpoints.next_number();
        while journal.used() + size > ring.capacity {
            let enlarged = journal.enlarge(checkpoints.active_logs());
            if enlarged {
                checkpoints.next().await;
            }
            if enlarged || checkpoints.any().await >= covering {
                self.sync_by = None;
                return self.entries.clear();
            }
        }
        let cursor = journal.cursor();
        let reusable = |buffer: &mut Buffer| buffer.capacity() as u64 >= size && buffer.reset();
        let mut buffer =
            self.buffer.take_if(reusable).unwrap_or_else(|| Buffer::new(size.next_power_of_two() as usize, 0));
        ring.frame(cursor, journal.synced_to(), &self.entries, &mut buffer);
        self.entries.clear();

        let held = journal.file.lock().await;
        let Some(file) = held.clone() else {
            drop(held);
            return std::future::pending().await;
        };
        let needed = ring.least_size(cursor + size);
        let file_size = self.file_size.filter(|&file_size| file_size >= needed);
        let brief = !sync && size <= SMALL_ROUND && file_size.is_some() && host.now() >= self.last_round + PAUSE;
        let written = host.blocking_unless(brief, Queue::Journal, move |_| {
            let file_size = file_size.map_or_else(|| grow(&*file, needed, ring.capacity), Ok)?;
            // Rounds that are not synced go through the page cache, where most are overwritten before they cost I/O.
            ring.write(&*file, cursor, &buffer, sync)?;
            if sync {
                file.sync()?;
            }
            Ok((buffer, file_size))
        });
        let (buffer, file_size) = self.shared.or_halt(written.await).await;
        (self.buffer, self.file_size) = (Some(buffer), Some(file_size));
        journal.cursor.store(cursor + size, SeqCst);
        if sync {
            journal.synced_to.store(cursor + size, SeqCst);
            self.sync_by = None;
        }
        if journal.used() > ring.capacity / 2 {
            checkpoints.request_unless_running();
        }
    }
}

/// Makes the file at least `needed` long and no longer than the ring, durably, and returns its size.
fn grow(file: &dyn File, needed: u64, capacity: u64) -> io::Result<u64> {
    // An earlier ring was larger. A salvage without the manifest takes the file's size for the ring's.
    if file.size()? > capacity {
        file.set_size(capacity)?;
    }
    let size = file.size()? / BLOCK as u64 * BLOCK as u64;
    let wanted = if size < needed { capacity.min(needed.max(size + size.clamp(LEAST_GROWTH, GROWTH))) } else { size };
    let mut zeros = Buffer::new(LEAST_GROWTH as usize, 0);
    while zeros.append(&[0; BLOCK]).is_empty() {}
    let pieces = (size..wanted).step_by(zeros.len()).map(|at| &zeros[..zeros.len().min((wanted - at) as usize)]);
    file.write_uncached(size, &Vec::from_iter(pieces))?;
    file.sync().map(|()| wanted)
}

/// Call this before saving a manifest that has the journal replayed.
pub(crate) fn prepare(file: &dyn File) -> io::Result<()> {
    if file.size()? <= EMPTY_SIZE {
        file.set_size(EMPTY_SIZE)?;
        file.sync()?;
    }
    Ok(())
}
