//! Slowly reads every segment, to find rot while other replicas still have the records.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::Duration;

use sortie_host::{Disk, Queue};
use sortie_protocol::Offset;

use crate::log::{Log, LogGuard, Segment};
use crate::segment::View;
use crate::{Shared, aborts};

/// The first round leaves a starting node alone for this long.
const FIRST_AFTER: Duration = Duration::from_secs(10);
const STEP_BYTES: u64 = 1 << 20;
/// What a step is taken to cost, however little it reads.
const LEAST_BYTES: u64 = 32 << 10;

#[derive(Clone, Copy, Debug)]
pub struct ScrubOptions {
    /// From the start of one round to the next.
    pub interval: Duration,
    pub bytes_per_second: u64,
}

pub(crate) async fn run(shared: Arc<Shared>, options: ScrubOptions) {
    let host = &shared.host;
    host.sleep(FIRST_AFTER.min(options.interval)).await;
    loop {
        let next_round = host.sleep(options.interval);
        let logs = Vec::from_iter(shared.logs.lock().values().cloned());
        let (mut segments, mut parts) = (Vec::new(), Vec::new());
        for log in &logs {
            let state = &log.lock().state;
            segments.extend(state.contents.segments.iter().filter(|it| it.size > 0).map(|it| (log.clone(), *it)));
            parts.extend(state.contents.parts().iter().map(|it| (log.clone(), *it)));
        }
        drop(logs);
        // A node that never runs for a whole round still comes to read everything.
        let first = host.random() % segments.len().max(1) as u64;
        segments.rotate_left(first as usize);
        // The last batch of each comes first, which soon shows any file that is missing or cut short.
        for (log, segment) in &segments {
            scrub(log, segment, segment.end + -1, options).await;
        }
        for (log, part) in parts {
            let (began, bytes) = (host.now(), u64::from(part.count) * aborts::SLOT as u64);
            log.scrub_part(part).await;
            crate::pace(host, began, bytes.max(LEAST_BYTES), || Some(options.bytes_per_second)).await;
        }
        for (log, segment) in segments {
            scrub(&log, &segment, segment.base, options).await;
        }
        next_round.await;
    }
}

/// A read that fails notes the damage itself.
async fn scrub(log: &Arc<Log>, segment: &Segment, mut from: Offset, options: ScrubOptions) {
    let host = &log.shared.host;
    while from < segment.end {
        let began = host.now();
        let choose = |log: &LogGuard| {
            log.state.contents.segment_holding(from).filter(|now| now.generation == segment.generation).copied()
        };
        let scan = move |view: &View, disk: &dyn Disk| {
            view.open(disk)?.uncached(true).scan(from, STEP_BYTES, |_, _| Ok(ControlFlow::Continue(())))
        };
        let Ok(Some(scanned)) = log.on_disk(Queue::Background, choose, scan).await else { return };
        from = scanned.next.unwrap_or(segment.end);
        crate::pace(host, began, scanned.bytes.max(LEAST_BYTES), || Some(options.bytes_per_second)).await;
    }
}
