//! Member ids that have been issued and not yet used. A rebalance waits for them.

use std::collections::BTreeMap;

use sortie_host::Instant;

use crate::runtime::Timers;

/// A client uses its id within a round trip, so only one that never does can come near this.
const MOST: usize = 10_000;
/// No less than what one takes in memory.
pub(in crate::group) const INVITATION_BYTES: usize = 768;

#[derive(Default)]
pub(in crate::group) struct Invitations {
    lapses: BTreeMap<String, Instant>,
    in_order: Timers,
}

impl Invitations {
    pub(in crate::group) fn is_empty(&self) -> bool {
        self.lapses.is_empty()
    }

    pub(in crate::group) fn bytes(&self) -> usize {
        self.lapses.len() * INVITATION_BYTES
    }

    /// If there are too many, the next to lapse does so now. Its holder, if it is still there, just asks again.
    pub(in crate::group) fn issue(&mut self, id: String, lapses: Instant) {
        if self.lapses.len() >= MOST
            && let Some(oldest) = self.next_lapse().and_then(|next| self.in_order.due(next))
        {
            self.remove(&oldest);
        }
        self.in_order.reset(&id, self.lapses.get(&id).copied(), Some(lapses));
        self.lapses.insert(id, lapses);
    }

    /// Returns whether there was one.
    pub(in crate::group) fn remove(&mut self, id: &str) -> bool {
        let lapses = self.lapses.remove(id);
        self.in_order.reset(id, lapses, None);
        lapses.is_some()
    }

    pub(in crate::group) fn expire(&mut self, now: Instant) {
        while let Some(id) = self.in_order.due(now) {
            self.remove(&id);
        }
    }

    pub(in crate::group) fn next_lapse(&self) -> Option<Instant> {
        self.in_order.next()
    }
}
