//! Pauses the producers while the readers cannot keep up, so that the rate is one that could be sustained.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use crate::read::Reader;
use crate::shared::Shared;

/// What the readers together may have left to read.
pub const BACKLOG_BYTES: usize = 128_000_000;
/// A small batch is more work than its size suggests.
const BATCH_OVERHEAD: usize = 1000;
const PERIOD: Duration = Duration::from_millis(10);

pub async fn throttle(shared: &Shared, readers: &[Arc<Reader>]) -> ! {
    let plan = &shared.plan;
    // A reader that is behind on purpose holds a whole answer back, so it needs the room for that.
    let sharers = if plan.behind.is_some() { 1 } else { readers.len() };
    let batches = BACKLOG_BYTES / sharers / (shared.template.bytes.len() + BATCH_OVERHEAD);
    let allowed = (batches.max(1) * plan.batch_records) as u64;
    let behind = plan.behind.unwrap_or_default().as_micros() as u64;
    let (mut history, mut owed) = (VecDeque::new(), 0);
    loop {
        let now = shared.gate.now();
        history.push_back((now, shared.written.load(Relaxed)));
        while let Some((_, written)) = history.pop_front_if(|(time, _)| *time + behind <= now) {
            owed = written;
        }
        shared.gate.pause(readers.iter().any(|reader| reader.records() + allowed < owed));
        tokio::time::sleep(PERIOD).await;
    }
}
