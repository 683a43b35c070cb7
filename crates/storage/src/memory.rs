//! The budget for tails. The oldest chunk goes first, whichever log it belongs to, and needs only the local disk to go.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sortie_host::{Host, Instant};
use tokio::sync::Notify;

use crate::Shared;
use crate::flush::Flush;
use crate::log::Log;

/// No chunk stays longer than this, so that a quiet partition comes to cost nothing.
const OLDEST: Duration = Duration::from_secs(60);
/// How many logs may be written at once to free memory.
const AT_ONCE: usize = 8;

pub(crate) struct Memory {
    host: Host,
    budget: usize,
    used: AtomicUsize,
    /// An entry for each chunk, oldest first. Truncation leaves spare ones, which only make others go early.
    chunks: Mutex<VecDeque<(Arc<Log>, Instant)>>,
    crowded: Notify,
    freed: Notify,
}

impl Memory {
    pub fn new(host: &Host, budget: usize) -> Self {
        let (used, chunks, crowded, freed) = Default::default();
        Self { host: host.clone(), budget, used, chunks, crowded, freed }
    }

    /// Freeing starts here, so that appends seldom have to wait for it.
    fn high_water(&self) -> usize {
        self.budget / 4 * 3
    }

    pub fn allocated(&self, log: &Arc<Log>, size: usize) {
        self.chunks.lock().push_back((log.clone(), self.host.now()));
        if self.used.fetch_add(size, SeqCst) + size > self.high_water() {
            self.crowded.notify_one();
        }
    }

    pub fn release(&self, size: usize) {
        if size > 0 && self.used.fetch_sub(size, SeqCst) > self.budget {
            self.freed.notify_waiters();
        }
    }

    pub async fn room(&self) {
        while self.used.load(SeqCst) > self.budget {
            let freed = self.freed.notified();
            if self.used.load(SeqCst) > self.budget {
                freed.await;
            }
        }
    }

    pub fn forget_logs(&self) {
        self.chunks.lock().clear();
    }

    fn next_to_go(&self) -> Option<(Arc<Log>, Instant)> {
        let crowded = self.used.load(SeqCst) > self.high_water() - self.budget / 64;
        self.chunks.lock().pop_front_if(|(_, since)| crowded || *since + OLDEST <= self.host.now())
    }
}

pub(crate) async fn run(shared: Arc<Shared>) {
    let Shared { host, memory, .. } = &*shared;
    loop {
        let mut stuck = Vec::new();
        while stuck.len() < AT_ONCE {
            let Some((log, since)) = memory.next_to_go() else { break };
            if let Err(obstacle) = evict(&log) {
                stuck.push((log, since, obstacle));
            }
        }
        if stuck.is_empty() {
            _ = host.timeout(OLDEST / 4, memory.crowded.notified()).await;
            continue;
        }
        let clear = async |(log, _, obstacle): &(Arc<Log>, Instant, Obstacle)| match *obstacle {
            Obstacle::Unwritten(flush) => log.flush(flush).await,
            Obstacle::Unjournaled => host.sleep(Duration::from_millis(1)).await,
        };
        join_all(stuck.iter().map(clear)).await;
        for (log, since, _) in stuck.into_iter().rev() {
            if evict(&log).is_err() {
                memory.chunks.lock().push_front((log, since));
            }
        }
    }
}

enum Obstacle {
    Unwritten(Flush),
    Unjournaled,
}

/// Frees the log's oldest chunk, if it has any.
fn evict(log: &Arc<Log>) -> Result<(), Obstacle> {
    let state = &mut *log.lock().state;
    let Some((tail, (end, only))) =
        state.tails.iter_mut().find_map(|tail| tail.oldest_chunk().map(|chunk| (tail, chunk)))
    else {
        return Ok(());
    };
    if state.outbox.needs(tail.generation, end) {
        return Err(Obstacle::Unjournaled);
    }
    if tail.written < end {
        return Err(Obstacle::Unwritten(if only { Flush::Everything } else { Flush::Blocks }));
    }
    log.shared.memory.release(tail.evict());
    state.drop_spent_tails();
    Ok(())
}
