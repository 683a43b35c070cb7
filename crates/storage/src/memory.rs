//! The budget for tails. The oldest chunk goes first, whichever log it belongs to, and needs only the local disk to go.
//!
//! A log's last, partial block is the exception, since writing it takes a sync of its own. It is *parked* until it fills
//! or grows old. Otherwise one busy partition would make every write to a quiet one cost a sync.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use sortie_host::{BLOCK, Host, Instant};
use tokio::sync::Notify;

use crate::flush::Flush;
use crate::log::{Log, State};
use crate::{Options, Shared};

/// A chunk goes at this age in any case, so that a quiet partition comes to cost nothing.
const OLDEST: Duration = Duration::from_secs(60);
/// How many logs may be written at once to free memory.
const AT_ONCE: usize = 32;
/// What each log with a parked block adds to the budget, so that many active logs still make writes of some size.
const PER_LOG: usize = 16 << 10;

pub(crate) struct Memory {
    host: Host,
    options: Options,
    budget: AtomicUsize,
    used: AtomicUsize,
    queues: Mutex<Queues>,
    crowded: Notify,
    freed: Notify,
}

/// Oldest first. A chunk that has gone by other means leaves its entry behind.
#[derive(Default)]
struct Queues {
    chunks: VecDeque<Entry>,
    /// At most one for each log.
    parked: VecDeque<Entry>,
}

struct Entry {
    log: Arc<Log>,
    chunk: Chunk,
    may_park: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Chunk {
    /// The segment's generation and the position in it, which together order a log's chunks.
    start: (u64, u64),
    since: Instant,
}

enum Obstacle {
    Unwritten(Flush),
    Unjournaled,
}

impl Memory {
    pub fn new(host: &Host, options: Options) -> Self {
        let (used, queues, crowded, freed) = Default::default();
        let budget = options.tail_bytes.min(options.most_tail_bytes).into();
        Self { host: host.clone(), options, budget, used, queues, crowded, freed }
    }

    fn budget(&self) -> usize {
        self.budget.load(SeqCst)
    }

    /// Freeing starts here, so that appends seldom have to wait for it.
    fn high_water(&self) -> usize {
        self.budget() / 4 * 3
    }

    pub fn allocated(&self, log: &Arc<Log>, start: (u64, u64), size: usize) {
        let chunk = Chunk { start, since: self.host.now() };
        self.queues.lock().chunks.push_back(Entry { log: log.clone(), chunk, may_park: true });
        if self.used.fetch_add(size, SeqCst) + size > self.high_water() {
            self.crowded.notify_one();
        }
    }

    pub fn release(&self, size: usize) {
        if size > 0 && self.used.fetch_sub(size, SeqCst) > self.budget() {
            self.freed.notify_waiters();
        }
    }

    pub async fn room(&self) {
        let is_full = || self.used.load(SeqCst) > self.budget();
        while is_full() {
            let freed = self.freed.notified();
            if is_full() {
                freed.await;
            }
        }
    }

    pub fn forget_logs(&self) {
        *self.queues.lock() = Queues::default();
    }

    fn park(&self, log: &Arc<Log>, chunk: Chunk) {
        let parked = &mut self.queues.lock().parked;
        parked.push_back(Entry { log: log.clone(), chunk, may_park: false });
        self.fit_budget(parked.len());
    }

    fn fit_budget(&self, parked: usize) {
        let budget = self.options.tail_bytes.saturating_add(parked * PER_LOG).min(self.options.most_tail_bytes);
        if self.budget.swap(budget, SeqCst) != budget {
            self.freed.notify_waiters();
        }
    }

    fn next_to_go(&self) -> Option<Entry> {
        let now = self.host.now();
        let is_old = |entry: &Entry| entry.chunk.since + OLDEST <= now;
        loop {
            let crowded = self.used.load(SeqCst) > self.high_water() - self.budget() / 64;
            let mut queues = self.queues.lock();
            let overflows = crowded && queues.parked.len() * BLOCK > self.budget() / 8 * 5;
            if let Some(entry) = queues.chunks.pop_front_if(|entry| !overflows && (crowded || is_old(entry))) {
                return Some(Entry { may_park: entry.may_park && !is_old(&entry), ..entry });
            }
            let entry = queues.parked.pop_front_if(|entry| overflows || is_old(entry))?;
            self.fit_budget(queues.parked.len());
            drop(queues);
            let newer = {
                let parked = &mut entry.log.lock().state.parked;
                parked.take_if(|latest| *latest == entry.chunk);
                *parked
            };
            match newer {
                Some(chunk) => self.park(&entry.log, chunk),
                None => return Some(entry),
            }
        }
    }
}

pub(crate) async fn run(shared: Arc<Shared>) {
    let Shared { host, memory, .. } = &*shared;
    loop {
        let mut stuck = Vec::new();
        while stuck.len() < AT_ONCE {
            let Some(entry) = memory.next_to_go() else { break };
            if let Err(obstacle) = entry.evict() {
                stuck.push((entry, obstacle));
            }
        }
        if stuck.is_empty() {
            _ = host.timeout(OLDEST / 4, memory.crowded.notified()).await;
            continue;
        }
        let clear = async |(entry, obstacle): &(Entry, Obstacle)| match *obstacle {
            Obstacle::Unwritten(flush) => entry.log.flush(flush).await,
            Obstacle::Unjournaled => host.sleep(Duration::from_millis(1)).await,
        };
        join_all(stuck.iter().map(clear)).await;
        for (entry, _) in stuck.into_iter().rev() {
            if entry.evict().is_err() {
                memory.queues.lock().chunks.push_front(entry);
            }
        }
    }
}

impl Entry {
    /// Frees the chunk and the log's older ones, but for a block that it parks.
    fn evict(&self) -> Result<(), Obstacle> {
        let (memory, state) = (&self.log.shared.memory, &mut *self.log.lock().state);
        while let Some((generation, chunk)) = oldest(state).filter(|(at, chunk)| (*at, chunk.start) <= self.chunk.start)
        {
            let is_active = state.is_active(generation);
            let State { tails, outbox, parked, .. } = state;
            let tail = tails.iter_mut().find(|tail| tail.generation == generation).expect("it has the chunk");
            let ends_in_part = chunk.end > tail.blocks_end();
            let parks = self.may_park && is_active && ends_in_part && tail.written < chunk.end;
            let end = if parks { tail.blocks_end() } else { chunk.end };
            if outbox.needs(generation, end) {
                return Err(Obstacle::Unjournaled);
            }
            if tail.written < end {
                return Err(Obstacle::Unwritten(if ends_in_part && !parks {
                    Flush::Everything
                } else {
                    Flush::Blocks
                }));
            }
            if parks {
                memory.release(tail.keep_last_block());
                let chunk = Chunk { start: (generation, end.max(chunk.start)), ..self.chunk };
                if parked.replace(chunk).is_none() {
                    tracing::debug!("partition {} parks its last block", self.log.partition());
                    memory.park(&self.log, chunk);
                }
                break;
            }
            memory.release(tail.evict());
        }
        state.drop_spent_tails();
        Ok(())
    }
}

fn oldest(state: &State) -> Option<(u64, std::ops::Range<u64>)> {
    state.tails.iter().find_map(|tail| Some((tail.generation, tail.oldest_chunk()?)))
}
