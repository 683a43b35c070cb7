//! The memory that a node's client connections share.

use std::sync::Arc;

use sortie_config::Settings;
use sortie_host::{Budget, Pool};
use tokio::sync::Semaphore;

/// What a batch may decompress to, unless its topic allows very large ones.
const LARGE_BATCH: usize = 64 << 20;

pub(crate) struct Memory {
    /// For requests that are being read or appended.
    pub requests: Arc<Budget>,
    pub largest_request: usize,
    /// For replies, fetch sessions and requests that wait.
    pub pool: Arc<Pool>,
    /// What an open segment in a reply counts as in the pool, which so bounds their number too.
    pub per_file: usize,
    /// Turns at decompressing a large batch.
    pub decompressions: Arc<Semaphore>,
}

impl Memory {
    pub fn new(settings: &Settings) -> Self {
        let shares = settings.memory_shares();
        let files = settings.open_file_limit.map_or(usize::MAX, |limit| (limit / 4).max(1) as usize);
        Self {
            requests: Budget::new(shares.requests),
            largest_request: shares.largest_request,
            pool: Pool::new(shares.replies),
            per_file: (shares.replies / files).max(64 << 10),
            decompressions: Arc::new(Semaphore::new((shares.decompression / LARGE_BATCH).max(1))),
        }
    }
}
