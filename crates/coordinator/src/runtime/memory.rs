//! The count of what all of a node's machines of one kind take. Only growth is refused: a load always goes through.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(crate) struct Memory(Arc<AtomicUsize>);

/// One machine's part, which is given back when it is dropped.
pub(crate) struct Share {
    total: Arc<AtomicUsize>,
    own: usize,
    limit: usize,
    /// Logged when two thirds of the limit are taken.
    warning: &'static str,
}

impl Memory {
    pub(crate) fn share(&self, limit: usize, warning: &'static str) -> Share {
        Share { total: self.0.clone(), own: 0, limit, warning }
    }
}

impl Share {
    /// The last quarter is for the groups or ids that exist, so that a flood of new ones does not stop them.
    pub(crate) fn room(&self, for_new: bool) -> usize {
        let limit = if for_new { self.limit / 4 * 3 } else { self.limit };
        limit.saturating_sub(self.total.load(Relaxed))
    }

    pub(crate) fn replace(&mut self, old: usize, new: usize) {
        if old == new {
            return;
        }
        self.own = self.own + new - old;
        let before = self.total.fetch_add(new.wrapping_sub(old), Relaxed);
        if (before..before + new - old).contains(&(self.limit / 3 * 2)) {
            tracing::warn!("{}", self.warning);
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total.fetch_sub(self.own, Relaxed);
    }
}
