//! The memory that a node's client connections share.

use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::{Budget, Pool};
use sortie_storage::Options;
use tokio::sync::Semaphore;

/// What a batch may decompress to, unless its topic allows very large ones.
const LARGE_BATCH: usize = 64 << 20;
/// How many fetches may wait for the disk at once. That keeps every reader thread busy.
const DISK_FETCHES: usize = 16;

pub(crate) struct Memory {
    /// For requests that are being read or appended.
    pub requests: Arc<Budget>,
    pub largest_request: usize,
    /// For replies, fetch sessions and requests that wait.
    pub pool: Arc<Pool>,
    /// Turns at reading from disk. A first batch may be of any size, which the pool learns only once it is read.
    pub disk_fetches: Semaphore,
    /// Turns at decompressing a large batch.
    pub decompressions: Arc<Semaphore>,
}

impl Memory {
    pub fn new(settings: &Settings) -> Self {
        let shares = settings.memory_shares();
        Self {
            requests: Budget::new(shares.requests),
            largest_request: shares.largest_request,
            pool: Pool::new(shares.replies),
            disk_fetches: Semaphore::new(DISK_FETCHES),
            decompressions: Arc::new(Semaphore::new((shares.decompression / LARGE_BATCH).max(1))),
        }
    }
}

pub(crate) fn storage_options(settings: &Settings) -> Options {
    let (shares, journal_bytes) = (settings.memory_shares(), settings.journal_bytes);
    // A start after a crash holds the journal's records in memory.
    let most_journal_bytes = journal_bytes.saturating_mul(4).min(shares.total as u64);
    Options { journal_bytes, most_journal_bytes, tail_bytes: settings.tail_bytes, most_tail_bytes: shares.tails }
}
