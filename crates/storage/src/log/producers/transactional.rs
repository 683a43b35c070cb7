//! Keeps producers and their transactions in step.

use sortie_protocol::batch::Header;
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};

use super::Producers;
use crate::aborts::{Aborted, Part};
use crate::log::transactions::{Ending, LastMarker, Transactions};

/// What a leader must know of a producer to take its marker, or a batch of its transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Standing {
    pub epoch: ProducerEpoch,
    /// Where its transaction began, if that has no marker yet.
    pub open_from: Option<Offset>,
    /// With the epoch of the coordinator that sent it.
    pub last_marker: Option<(Offset, i32)>,
}

impl Producers {
    pub(crate) fn transactions(&self) -> Option<&Transactions> {
        self.transactions.as_deref()
    }

    pub(super) fn open_from(&self, id: ProducerId) -> Option<Offset> {
        self.transactions()?.open.get(&id).copied()
    }

    pub(super) fn last_marker(&self, id: ProducerId) -> Option<LastMarker> {
        self.transactions()?.last_markers.get(&id).copied()
    }

    pub(crate) fn last_markers(&self) -> impl Iterator<Item = &LastMarker> {
        self.transactions().into_iter().flat_map(|it| it.last_markers.values())
    }

    pub(crate) fn standing(&self, id: ProducerId) -> Option<Standing> {
        let last_marker = self.last_marker(id).map(|last| (last.offset, last.marker.coordinator_epoch));
        Some(Standing { epoch: self.by_id.get(&id)?.epoch, open_from: self.open_from(id), last_marker })
    }

    pub(crate) fn open_transactions(&self) -> impl Iterator<Item = (ProducerId, ProducerEpoch, Offset)> {
        let open = self.transactions().into_iter().flat_map(|transactions| &transactions.open);
        open.map(|(&id, &first)| (id, self.by_id.get(&id).map(|state| state.epoch).unwrap_or_default(), first))
    }

    pub(crate) fn expect_transactions(&mut self) -> &mut Transactions {
        self.transactions.get_or_insert_default()
    }

    /// If the batch is the first of a transaction, that begins at `offset`.
    pub(crate) fn note_transaction(&mut self, header: &Header, offset: Offset) {
        if let Some(producer) = header.producer.filter(|_| header.is_transactional() && !header.is_control()) {
            self.expect_transactions().begin(producer.id, offset);
        }
    }

    pub(crate) fn end_transaction(&mut self, ending: Ending, now: Timestamp) {
        let before = self.by_id.get(&ending.marker.producer).cloned();
        self.expect_transactions().end(ending, before);
        self.note_epoch(ending.marker.producer, ending.marker.epoch, now);
    }

    pub(crate) fn settle(&mut self, high_watermark: Offset) {
        if let Some(transactions) = &mut self.transactions {
            transactions.settle(high_watermark);
        }
    }

    /// A marker that goes takes its epoch with it, or its coordinator's next try would look like a late copy (T3).
    pub(super) fn truncate_transactions(&mut self, end: Offset) {
        let Some(transactions) = &mut self.transactions else { return };
        transactions.truncate(end, |id, before| match before {
            Some(state) => _ = self.by_id.insert(id, state),
            None => _ = self.by_id.remove(&id),
        });
    }

    pub(crate) fn reopens_from(&self, end: Offset) -> Option<Offset> {
        self.transactions()?.reopens_from(end)
    }

    pub(crate) fn trim_aborts(&mut self, start: Offset) {
        if let Some(transactions) = &mut self.transactions {
            transactions.aborts.trim(start);
        }
    }

    pub(crate) fn index(&mut self, part: Part) {
        let transactions = self.expect_transactions();
        // In a replay, the high watermark may not have got this far yet.
        transactions.settle(part.end);
        transactions.aborts.put(part);
    }

    /// For a look at a log's batches from `offset` on.
    pub(crate) fn traced_from(offset: Offset) -> Self {
        Self { transactions: Some(Box::new(Transactions::starting_at(offset))), ..Self::default() }
    }

    pub(crate) fn into_aborted(self) -> Vec<Aborted> {
        self.transactions.map(|transactions| transactions.aborts.recent).unwrap_or_default()
    }

    pub(crate) fn only_open(&self) -> Self {
        let mut open = Self::default();
        open.reopen(self);
        open
    }

    /// Takes over the producers that have a transaction open in `traced`.
    pub(crate) fn reopen(&mut self, traced: &Self) {
        for (id, _, first) in traced.open_transactions() {
            self.by_id.extend(traced.by_id.get(&id).map(|state| (id, state.clone())));
            let transactions = self.expect_transactions();
            transactions.begin(id, first);
            transactions.last_markers.extend(traced.last_marker(id).map(|marker| (id, marker)));
        }
    }

    pub(crate) fn distrust_transactions(&mut self) {
        self.transactions.iter_mut().for_each(|transactions| transactions.is_stale = true);
    }

    /// Takes over all that `traced` knows of transactions.
    pub(crate) fn adopt(&mut self, traced: &Self) {
        self.transactions.clone_from(&traced.transactions);
        for (&id, state) in &traced.by_id {
            if self.by_id.get(&id).is_none_or(|own| own.epoch < state.epoch) {
                self.by_id.insert(id, state.clone());
            }
        }
    }
}
