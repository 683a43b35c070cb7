//! One data directory: the logs of a node's replicas, and the journal and manifest that make them durable.
//!
//! An append goes to its log's tail in memory. The journal then stores the changes of all logs in one round, with one
//! sync. Tails reach their segment files later, in large writes, and a checkpoint frees the journal. This crate knows
//! nothing of clusters. `docs/disk-format.md` describes the files.

mod aborts;
mod checkpoint;
mod cleaner;
mod clock;
mod flush;
pub mod inspect;
mod journal;
mod layout;
mod log;
mod manifest;
mod memory;
mod quarantine;
mod recovery;
mod repair;
pub mod salvage;
mod segment;
mod sweep;

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{Host, Instant, Task};
use sortie_protocol::{BrokerEpoch, PartitionId, Timestamp};

pub use crate::aborts::Aborted;
pub use crate::cleaner::{CleanerOptions, Compaction, Goal, Tuning};
pub use crate::journal::Stored;
pub use crate::log::{
    Beginning, Cut, Log, LogConfig, LogGuard, Mark, Observer, ProducerSummary, Producers, Read, Records, Retention,
    SequenceError, Standing, Written,
};
pub use crate::manifest::LastStop;
pub use crate::quarantine::Quarantine;
pub use crate::repair::scrub::ScrubOptions;
pub use crate::repair::{Damage, Lender, Loan, Repair, Stump};

#[derive(Clone, Copy)]
pub struct Options {
    /// The size of the journal's ring.
    pub journal_bytes: u64,
    /// What that may grow to while many logs are active.
    pub most_journal_bytes: u64,
    /// Memory for the tails of all logs together.
    pub tail_bytes: usize,
    /// What that may grow to while many logs are active.
    pub most_tail_bytes: usize,
}

impl Options {
    /// With nothing that grows.
    pub const fn fixed(journal_bytes: u64, tail_bytes: usize) -> Self {
        Self { journal_bytes, most_journal_bytes: journal_bytes, tail_bytes, most_tail_bytes: tail_bytes }
    }
}

/// An open data directory. Dropping it stops all its work, as a crash would.
pub struct Storage {
    shared: Arc<Shared>,
    tasks: Mutex<Vec<Task>>,
}

/// What the logs and the background tasks have in common.
struct Shared {
    host: Host,
    /// The logs that have ever changed, by number.
    logs: Mutex<BTreeMap<u64, Arc<Log>>>,
    /// Numbers logs and segments, so that no name is ever used twice.
    next_number: AtomicU64,
    clock: clock::Clock,
    journal: journal::Journal,
    memory: memory::Memory,
    checkpoints: checkpoint::Checkpoints,
    damage_found: tokio::sync::Notify,
    /// Held while a part of an index of aborted transactions is rebuilt, so that its readers share the work.
    rebuilding: tokio::sync::Mutex<()>,
}

impl Shared {
    fn now(&self) -> Timestamp {
        self.clock.now(&self.host)
    }

    fn new_number(&self) -> u64 {
        self.next_number.fetch_add(1, Relaxed)
    }

    /// A failed write or sync is never tried again, since the kernel may have dropped the data. The node ends, another
    /// replica takes over, and the next start trusts only what it can read and write anew.
    async fn or_halt<T>(&self, result: io::Result<T>) -> T {
        match result {
            Ok(value) => value,
            Err(error) => self.host.halt(format!("the disk failed: {error}")).await,
        }
    }
}

/// Waits until background work that `began` then and read so many bytes has kept to its rate, which may change.
async fn pace(host: &Host, began: Instant, bytes: u64, bytes_per_second: impl Fn() -> Option<u64>) {
    while let Some(rate) = bytes_per_second() {
        let (due, now) = (began + Duration::from_secs_f64(bytes as f64 / rate.max(1) as f64), host.now());
        if due <= now {
            return;
        }
        host.sleep_until(due.min(now + Duration::from_secs(1))).await;
    }
}

impl Storage {
    /// Recovers the directory, which the caller has locked. Damage is an `InvalidData` error, and changes nothing.
    pub async fn open(host: &Host, options: Options) -> io::Result<Self> {
        let shared = recovery::recover(host, options).await?;
        let storage = Self { shared: shared.clone(), tasks: Mutex::default() };
        // This stores what recovery read, and removes the mark of a clean stop.
        checkpoint::take(&shared, None).await?;
        *storage.tasks.lock() = vec![
            host.spawn(journal::run(shared.clone())),
            host.spawn(memory::run(shared.clone())),
            host.spawn(checkpoint::run(shared.clone())),
            host.spawn(sweep::start(shared)),
        ];
        Ok(storage)
    }

    /// The worst way in which a process has ended on this directory since the last [`Storage::acknowledge_stop`].
    pub fn last_stop(&self) -> LastStop {
        self.shared.checkpoints.last_stop.lock().unwrap_or(LastStop::Crash)
    }

    /// Forgets the last stop, durably, now that the cluster has acted on it.
    pub async fn acknowledge_stop(&self) {
        let forgotten = self.shared.checkpoints.last_stop.lock().take();
        if forgotten > Some(LastStop::Crash) {
            self.shared.checkpoints.next().await;
        }
    }

    /// The logs that hold anything.
    pub fn logs(&self) -> Vec<Arc<Log>> {
        self.shared.logs.lock().values().cloned().collect()
    }

    /// An empty log, which costs nothing on disk until its first change.
    pub fn new_log(&self, partition: PartitionId) -> Arc<Log> {
        Log::new(&self.shared, partition)
    }

    /// Compacts the logs whose settings ask for it, for as long as it is polled.
    pub fn clean(&self, options: Box<Tuning>) -> impl Future<Output = ()> + use<> {
        cleaner::run(self.shared.clone(), options)
    }

    /// Looks for damage, for as long as it is polled.
    pub fn scrub(&self, options: ScrubOptions) -> impl Future<Output = ()> + use<> {
        repair::scrub::run(self.shared.clone(), options)
    }

    /// Waits until some log has [`LogGuard::damage`] that it did not have at the last call.
    pub async fn damage_found(&self) {
        self.shared.damage_found.notified().await;
    }

    /// Waits until the tails have room. Call it before appending.
    pub async fn room(&self) {
        self.shared.memory.room().await;
    }

    /// Makes every change so far durable, whatever its log's settings.
    pub async fn checkpoint(&self) {
        self.shared.checkpoints.next().await;
    }

    /// Writes everything to its segment and marks the stop as clean, if the node was registered at `epoch`. Changes
    /// made after this call are never stored.
    pub async fn close(&self, epoch: Option<BrokerEpoch>) {
        self.shared.journal.stop().await;
        let stop = epoch.map_or(LastStop::Crash, LastStop::Clean);
        self.shared.or_halt(checkpoint::take(&self.shared, Some(stop)).await).await;
        self.tasks.lock().clear();
    }
}

impl Drop for Storage {
    fn drop(&mut self) {
        // Each of these holds logs, which hold `Shared`.
        self.shared.logs.lock().clear();
        self.shared.journal.forget_logs();
        self.shared.memory.forget_logs();
    }
}
