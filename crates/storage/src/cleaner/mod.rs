//! Compaction: removes the records that a later one with the same key supersedes.
//!
//! Each replica cleans its own log, in the segments that are finished and stable. A pass notes the newest offset of
//! each key in the dirty part, and then writes each run of segments anew without what those supersede. Offsets, order
//! and sequence numbers never change.
//!
//! A pass also carries out what transactions decided: aborted batches lose their records, and committed ones become
//! plain. Nothing then depends on the markers, which go as tombstones do, however long the records stay.

mod keys;
mod pass;
mod plan;
mod sieve;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use self::pass::{Pass, Stop};
pub(crate) use self::plan::Compacted;
pub use self::plan::{Compaction, Goal};
use crate::Shared;

/// How long a log is left alone after a pass has failed.
const AFTER_FAILURE: Duration = Duration::from_secs(30);
const LEAST_BACKOFF: Duration = Duration::from_millis(10);

#[derive(Clone, Copy, Debug)]
pub struct CleanerOptions {
    /// Memory for keys. A log with more keys than fit takes several passes.
    pub map_bytes: usize,
    /// The pause when no log needs cleaning.
    pub backoff: Duration,
    /// The most to read.
    pub bytes_per_second: Option<u64>,
}

/// Gives the options that are in force.
pub type Tuning = dyn Fn() -> CleanerOptions + Send + Sync;

pub(crate) async fn run(shared: Arc<Shared>, options: Box<Tuning>) {
    let host = &shared.host;
    let mut resting = BTreeMap::new();
    loop {
        // The clock lets through a jump as long as the time since it was last read.
        shared.now();
        resting.retain(|_, until| *until > host.now());
        let logs = Vec::from_iter(shared.logs.lock().values().cloned());
        let wanting = logs.into_iter().filter(|log| !resting.contains_key(&log.partition()));
        let mut wanting = Vec::from_iter(wanting.filter_map(|log| Some((log.lock().plan()?.urgency, log.clone()))));
        wanting.sort_by(|a, b| b.0.total_cmp(&a.0));
        if wanting.is_empty() {
            host.sleep(options().backoff.max(LEAST_BACKOFF)).await;
        }
        for (_, log) in wanting {
            let Some(plan) = log.lock().plan() else { continue };
            match Pass::new(&log, plan, &*options).run().await {
                Ok(()) | Err(Stop::Cancelled) => {}
                Err(Stop::Failed(error)) => {
                    tracing::error!("cannot compact partition {}: {error}", log.partition());
                    resting.insert(log.partition(), host.now() + AFTER_FAILURE);
                }
            }
        }
    }
}
