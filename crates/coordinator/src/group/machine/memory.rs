//! The count of what all of a node's groups take. Only growth is refused: a load always goes through.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

#[derive(Default)]
pub(in crate::group) struct Memory(Arc<AtomicUsize>);

/// One machine's part, which is given back when it is dropped.
pub(super) struct Share {
    total: Arc<AtomicUsize>,
    own: usize,
    limit: usize,
}

impl Memory {
    pub(super) fn share(&self, limit: usize) -> Share {
        Share { total: self.0.clone(), own: 0, limit }
    }
}

impl Share {
    /// The last quarter is for the groups that exist, so that a flood of new ones does not stop them.
    pub(super) fn room(&self, for_new_group: bool) -> usize {
        let limit = if for_new_group { self.limit / 4 * 3 } else { self.limit };
        limit.saturating_sub(self.total.load(Relaxed))
    }

    pub(super) fn replace(&mut self, old: usize, new: usize) {
        if old == new {
            return;
        }
        self.own = self.own + new - old;
        let before = self.total.fetch_add(new.wrapping_sub(old), Relaxed);
        if (before..before + new - old).contains(&(self.limit / 3 * 2)) {
            tracing::warn!(
                "groups take two thirds of group.memory.bytes, and new ones are refused from three quarters; delete \
                 unused groups, or raise it"
            );
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        self.total.fetch_sub(self.own, Relaxed);
    }
}
