//! Memory that many connections share for their read buffers, and the queue for it.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use tokio::sync::oneshot;

pub struct Budget(Mutex<State>);

struct State {
    free: usize,
    /// One connection at a time may exceed the budget, so that half-read frames cannot deadlock.
    overdrawn: bool,
    waiting: BTreeMap<u64, (usize, oneshot::Sender<Grant>)>,
    tickets: u64,
    /// The two ends of the queue take turns. So nobody starves, and yet a newcomer need not wait for a whole flood of
    /// stalled connections to be found out, one budgetful after another.
    newest_next: bool,
}

/// Bytes of a [`Budget`], which go back to it on drop.
pub(crate) struct Grant {
    budget: Arc<Budget>,
    pub bytes: usize,
    /// The holder may take all that it needs.
    pub overdraft: bool,
}

impl Budget {
    pub fn new(bytes: usize) -> Arc<Self> {
        let state = State { free: bytes, overdrawn: false, waiting: BTreeMap::new(), tickets: 0, newest_next: false };
        Arc::new(Self(Mutex::new(state)))
    }

    pub(crate) fn is_scarce(&self) -> bool {
        !self.0.lock().waiting.is_empty()
    }

    pub(crate) fn try_take(self: &Arc<Self>, bytes: usize) -> Option<Grant> {
        let mut state = self.0.lock();
        state.free = state.free.checked_sub(bytes).filter(|_| state.waiting.is_empty())?;
        Some(Grant { budget: self.clone(), bytes, overdraft: false })
    }

    /// Waits for `bytes`, or for the overdraft. Whoever comes back with its `ticket` has its old place in the queue.
    pub(crate) async fn take(self: &Arc<Self>, bytes: usize, ticket: &mut Option<u64>) -> Grant {
        let (sender, granted) = oneshot::channel();
        let _queued = {
            let mut state = self.0.lock();
            state.tickets += 1;
            let ticket = *ticket.get_or_insert(state.tickets);
            state.waiting.insert(ticket, (bytes, sender));
            self.serve(state);
            Queued(self, ticket)
        };
        granted.await.expect("only a grant takes a waiter off the queue")
    }

    fn serve(self: &Arc<Self>, mut state: MutexGuard<State>) {
        let mut served = Vec::new();
        while let Some((bytes, sender)) = state.next() {
            let overdraft = bytes > state.free;
            let bytes = if overdraft { 0 } else { bytes };
            state.free -= bytes;
            state.overdrawn |= overdraft;
            served.push((sender, Grant { budget: self.clone(), bytes, overdraft }));
        }
        // A grant that nobody waits for any more comes straight back, and needs the lock.
        drop(state);
        served.into_iter().for_each(|(sender, grant)| _ = sender.send(grant));
    }
}

impl State {
    fn next(&mut self) -> Option<(usize, oneshot::Sender<Grant>)> {
        for newest in [self.newest_next, !self.newest_next] {
            let end = if newest { self.waiting.last_entry() } else { self.waiting.first_entry() }?;
            if end.get().0 <= self.free || !self.overdrawn {
                self.newest_next = !newest;
                return Some(end.remove());
            }
        }
        None
    }
}

struct Queued<'a>(&'a Budget, u64);

impl Drop for Queued<'_> {
    fn drop(&mut self) {
        self.0.0.lock().waiting.remove(&self.1);
    }
}

impl Grant {
    pub fn merge(&mut self, mut other: Self) {
        self.bytes += std::mem::take(&mut other.bytes);
        self.overdraft |= std::mem::take(&mut other.overdraft);
    }
}

impl Drop for Grant {
    fn drop(&mut self) {
        if self.bytes > 0 || self.overdraft {
            let mut state = self.budget.0.lock();
            state.free += self.bytes;
            state.overdrawn &= !self.overdraft;
            self.budget.serve(state);
        }
    }
}
