//! What the producers, the readers and the conductor of a run share.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicI64, AtomicU64, AtomicUsize};
use std::time::Duration;

use anyhow::Result;
use parking_lot::{Mutex, MutexGuard};
use sortie_client::{Client, Error};

use crate::Plan;
use crate::digest::Digest;
use crate::gate::Gate;
use crate::leaders::Leaders;
use crate::tally::Tally;
use crate::template::Template;
use crate::topic::Topic;

const BACKOFF: Duration = Duration::from_millis(100);

pub struct Shared {
    pub plan: Plan,
    pub client: Client,
    pub topic: Topic,
    pub template: Template,
    pub gate: Gate,
    pub leaders: Leaders,
    /// Records acknowledged since the start.
    pub written: AtomicU64,
    /// Of their batches.
    pub digest: Digest,
    /// By partition, the offset that readers must reach: the end of all that was there or has been acknowledged.
    pub ends: Vec<AtomicI64>,
    /// Producers' and readers' connections to leaders that are ready for work.
    pub connected: AtomicUsize,
    /// Several, so that threads seldom meet.
    pub tallies: Vec<Mutex<Tally>>,
    /// The cause of the latest retry.
    pub trouble: Mutex<Option<String>>,
}

impl Shared {
    /// The tally for a producer or reader with this number.
    pub fn tally(&self, number: usize) -> MutexGuard<'_, Tally> {
        self.tallies[number % self.tallies.len()].lock()
    }

    /// What has happened since the last call.
    pub fn take_tally(&self) -> Tally {
        let mut sum = Tally::default();
        for tally in &self.tallies {
            let fresh = Tally::default();
            let taken = std::mem::replace(&mut *tally.lock(), fresh);
            sum.add(&taken);
        }
        sum
    }

    /// Counts a connection for as long as the result lives.
    pub fn count_connection(&self) -> Connected<'_> {
        self.connected.fetch_add(1, Relaxed);
        Connected(&self.connected)
    }

    /// Waits before a retry, or gives the error back if a retry cannot help.
    pub async fn back_off(&self, error: anyhow::Error) -> Result<()> {
        if !error.downcast_ref().is_some_and(Error::is_retriable) {
            return Err(error);
        }
        self.tally(0).retries += 1;
        *self.trouble.lock() = Some(format!("{error:#}"));
        self.leaders.doubt();
        tokio::time::sleep(BACKOFF).await;
        Ok(())
    }
}

pub struct Connected<'a>(&'a AtomicUsize);

impl Drop for Connected<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, Relaxed);
    }
}
