//! Checkpoints: a new manifest, after which the journal before it is free and removed files can go.
//!
//! Appends go on meanwhile, so each log is caught at a different moment. That is sound because replay starts from where
//! the journal stood before any of them, and skips by count the changes that a log's snapshot already has.

use std::io::{self, ErrorKind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Weak};
use std::time::Duration;

use futures_util::{StreamExt, stream};
use parking_lot::Mutex;
use sortie_host::{Disk, Queue};
use tokio::sync::{Notify, watch};

use crate::Shared;
use crate::flush::{self, Flush, Owed};
use crate::layout::SegmentName;
use crate::log::Log;
use crate::manifest::{self, Head, LastStop};
use crate::segment::{Place, Tail, index};

/// An unwritten tail smaller than this goes into the manifest, which saves a sync for each quiet partition.
const CARRY_BYTES: u64 = 16 << 10;
/// A checkpoint also follows this many bytes of segment writes, which bounds the index slots held in memory.
const WRITTEN_BYTES: u64 = 1 << 30;
/// How soon one follows a removal, and any other change.
const AFTER_REMOVAL: Duration = Duration::from_millis(200);
const AFTER_CHANGE: Duration = Duration::from_secs(30);
/// While a tail is in memory and grows, its index slots wait until there are this many. A crash loses them, and the
/// first reader there works them out again.
const WORTH_INDEXING: usize = 16;
const AT_ONCE: usize = 32;

pub(crate) struct Checkpoints {
    /// Kept in each manifest until the cluster has acted on it.
    pub last_stop: Mutex<Option<LastStop>>,
    garbage: Mutex<Vec<(Weak<Log>, Garbage)>>,
    littered: Notify,
    requested: Notify,
    /// Checkpoints are numbered from 1.
    wanted: AtomicU64,
    begun: AtomicU64,
    finished: watch::Sender<u64>,
    written: AtomicU64,
    /// How many logs the last one had to sync.
    active_logs: AtomicU64,
    /// Held during a checkpoint. True after the last.
    closed: tokio::sync::Mutex<bool>,
}

/// Disk space that can go once the manifest no longer refers to it.
pub(crate) enum Garbage {
    Path(String),
    /// The end of a file, from this size on.
    Beyond(String, u64),
}

impl Checkpoints {
    pub fn new(last_stop: LastStop) -> Self {
        let (garbage, littered, requested, wanted, begun, finished, written, active_logs, closed) = Default::default();
        Self {
            last_stop: Some(last_stop).into(),
            garbage,
            littered,
            requested,
            wanted,
            begun,
            finished,
            written,
            active_logs,
            closed,
        }
    }

    /// Call this after the change that makes it garbage.
    pub fn discard(&self, log: &Arc<Log>, garbage: Garbage) {
        self.garbage.lock().push((Arc::downgrade(log), garbage));
        self.littered.notify_one();
    }

    pub fn note_written(&self, bytes: u64) {
        if self.written.fetch_add(bytes, SeqCst) > WRITTEN_BYTES {
            self.request_unless_running();
        }
    }

    pub fn request_unless_running(&self) {
        let wanted = *self.finished.borrow() + 1;
        if self.wanted.fetch_max(wanted, SeqCst) < wanted {
            self.requested.notify_one();
        }
    }

    pub fn active_logs(&self) -> u64 {
        self.active_logs.load(SeqCst)
    }

    pub fn next_number(&self) -> u64 {
        self.begun.load(SeqCst) + 1
    }

    /// Waits for the checkpoint under way, or else for a new one, and returns its number.
    pub async fn any(&self) -> u64 {
        let mut finished = self.finished.subscribe();
        self.request_unless_running();
        _ = finished.changed().await;
        *finished.borrow()
    }

    /// Waits for a checkpoint that begins after this call.
    pub async fn next(&self) {
        let wanted = self.next_number();
        while self.any().await < wanted {}
    }
}

pub(crate) async fn run(shared: Arc<Shared>) {
    let Shared { host, checkpoints, journal, .. } = &*shared;
    loop {
        let after_removal = async {
            checkpoints.littered.notified().await;
            host.sleep(AFTER_REMOVAL).await;
        };
        let due = tokio::select! {
            biased;
            () = checkpoints.requested.notified() => checkpoints.wanted.load(SeqCst) >= checkpoints.next_number(),
            () = after_removal => !checkpoints.garbage.lock().is_empty(),
            () = host.sleep(AFTER_CHANGE) => journal.used() > 0 || !checkpoints.garbage.lock().is_empty(),
        };
        if due {
            shared.or_halt(take(&shared, None).await).await;
        }
    }
}

/// With `closing`, this is the last checkpoint, and leaves every byte in its segment.
pub(crate) async fn take(shared: &Arc<Shared>, closing: Option<LastStop>) -> io::Result<()> {
    let Shared { host, checkpoints, journal, .. } = &**shared;
    let mut closed = checkpoints.closed.lock().await;
    if std::mem::replace(&mut *closed, closing.is_some()) {
        *closed = true;
        return Ok(());
    }
    let number = checkpoints.begun.fetch_add(1, SeqCst) + 1;
    checkpoints.written.store(0, SeqCst);
    let garbage = std::mem::take(&mut *checkpoints.garbage.lock());
    let stop = closing.unwrap_or(LastStop::Crash);
    let stop = checkpoints.last_stop.lock().map_or(stop, |last| last.max(stop));
    let (ring, cursor) = journal.replay_from();
    let (logs, next_number) = {
        let logs = shared.logs.lock();
        (logs.values().cloned().collect::<Vec<_>>(), shared.next_number.load(SeqCst))
    };

    let mut bytes = Vec::new();
    manifest::put_head(&mut bytes, &Head { stop, closed: closing.is_some(), ring, cursor, next_number });
    let (mut slots, mut owed) = (Vec::new(), Vec::new());
    let mut snapshots = stream::iter(logs).map(|log| snapshot(log, closing.is_some())).buffered(AT_ONCE);
    while let Some(snapshot) = snapshots.next().await.transpose()? {
        bytes.extend(snapshot.bytes);
        slots.extend(snapshot.slots);
        owed.extend(snapshot.owed);
    }
    checkpoints.active_logs.store(owed.len() as u64, SeqCst);
    flush::settle(host, owed).await?;
    host.blocking(Queue::Write, move |disk| manifest::save(disk, &bytes)).await?;
    journal.free_to(cursor);
    checkpoints.finished.send_replace(number);
    tracing::debug!("took checkpoint {number}");

    // Only now are these batches sure to stay where they are, so an index can never describe others.
    let write = move |disk: &dyn Disk| {
        slots.iter().try_for_each(|s: &Slots| index::write(disk, &s.name, s.first, &s.places)).map(|()| slots)
    };
    for Slots { log, name, first, places } in host.blocking(Queue::Write, write).await? {
        let state = &mut log.lock().state;
        if let Some(tail) = state.tail_mut(name.generation) {
            tail.indexed_to(first + places.len() as u64);
        }
        state.drop_spent_tails();
    }
    for log in Vec::from_iter(garbage.iter().filter_map(|(log, _)| log.upgrade())) {
        // A write that was planned before the removal must not bring a file back.
        drop(log.files.lock().await);
    }
    let collect = move |disk: &dyn Disk| garbage.iter().try_for_each(|(_, garbage)| garbage.collect(disk));
    let collected = host.blocking(Queue::Write, collect);
    if closing.is_some() {
        return collected.await;
    }
    // Freeing a large file can take long, and the next checkpoint need not wait for it.
    let task = host.spawn(async move {
        if let Err(error) = collected.await {
            tracing::warn!("cannot free disk space: {error}");
        }
    });
    task.detach();
    Ok(())
}

/// Index slots to write once the manifest is in place.
struct Slots {
    log: Arc<Log>,
    name: SegmentName,
    first: u64,
    places: Arc<Vec<Place>>,
}

#[derive(Default)]
struct Snapshot {
    bytes: Vec<u8>,
    slots: Vec<Slots>,
    owed: Vec<Owed>,
}

/// Encodes the log as it is now, and writes its files as far as that relies on them.
async fn snapshot(log: Arc<Log>, closing: bool) -> io::Result<Snapshot> {
    let _files = log.files.lock().await;
    let mut snapshot = Snapshot::default();
    let mut writes = {
        let state = &*log.lock().state;
        if state.contents.number == 0 {
            // It was removed after it was listed.
            return Ok(snapshot);
        }
        let is_index_due = |tail: &&Tail| {
            let is_growing = !closing && state.is_active(tail.generation) && tail.oldest_chunk().is_some();
            tail.unindexed.len() >= if is_growing { WORTH_INDEXING } else { 1 }
        };
        let last = state.tails.back().filter(|tail| state.is_active(tail.generation));
        let small = last.is_none_or(|tail| {
            tail.size - tail.written < CARRY_BYTES && tail.written == tail.synced && !is_index_due(&tail)
        });
        let writes = state.plan(if closing {
            Flush::Everything
        } else if small {
            Flush::SyncOnly
        } else {
            Flush::SyncedBlocks
        });
        let carried = last.map(|tail| {
            let write = writes.iter().find(|write| write.generation() == tail.generation);
            tail.slices(write.map_or(tail.synced, |write| write.end)..tail.size)
        });
        manifest::put_snapshot(&mut snapshot.bytes, &state.contents, &carried.unwrap_or_default());
        snapshot.slots.extend(state.tails.iter().filter(is_index_due).map(|tail| Slots {
            log: log.clone(),
            name:
                state.contents.name_of(state.contents.segment(tail.generation).expect("a tail goes with its segment")),
            first: tail.first_unindexed_slot(),
            places: tail.unindexed.clone(),
        }));
        writes
    };
    snapshot.owed.extend(writes.iter_mut().filter_map(|write| write.defer_sync(&log)));
    log.write(writes).await?;
    Ok(snapshot)
}

impl Garbage {
    fn collect(&self, disk: &dyn Disk) -> io::Result<()> {
        match self {
            Self::Path(path) => disk.remove(path),
            Self::Beyond(path, size) => match disk.open(path) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                Ok(file) if file.size()? > *size => file.set_size(*size),
                file => file.map(drop),
            },
        }
    }
}
