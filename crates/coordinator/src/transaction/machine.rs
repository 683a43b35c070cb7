//! All the transactional ids of one partition of the transactions topic.
//!
//! A record's key is the id. Its value is a version byte and then the whole [`Transaction`], in postcard.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sortie_config::Settings;
use sortie_host::Instant;
use sortie_metadata::TRANSACTIONS_TOPIC;
use sortie_protocol::batch::Outcome;
use sortie_protocol::{ErrorCode, PartitionId, ProducerId, TopicId};
use tokio::sync::watch;

use super::state::{Incarnation, Phase, Setback, Transaction};
use crate::runtime::{Clock, Machine, Malformed, Memory, Share, Step, Timers, age};

const VERSION: u8 = 0;
/// About what each takes in memory.
const ID_BYTES: usize = 384;
const TOPIC_BYTES: usize = 640;
const PARTITION_BYTES: usize = 12;
const IDS_WARNING: &str = "transactional ids take two thirds of transaction.memory.bytes, and new ones are refused from \
                           three quarters; reuse ids, lower transactional.id.expiration.ms, or raise it";
const OPEN_WARNING: &str = "open transactions are near their quarter of transaction.memory.bytes; raise it";

/// Counted apart, so that idle ids can never leave transactions without room.
#[derive(Default)]
pub(super) struct Memories {
    ids: Memory,
    open: Memory,
}

pub(super) struct TransactionMachine {
    settings: Arc<Settings>,
    entries: BTreeMap<String, Entry>,
    /// The timeouts of open transactions.
    timers: Timers,
    /// When to look for ids that have expired. `None` while there are none.
    next_sweep: Option<Instant>,
    /// The ids whose markers nobody is sending yet.
    decided: Vec<String>,
    clock: Clock,
    ids: Share,
    open: Share,
}

struct Entry {
    stored: Transaction,
    deadline: Option<Instant>,
    /// When the newest connection that has added partitions was opened, or else when this machine was loaded.
    connected_at: Option<Instant>,
    /// Dropped when the markers are in.
    waiters: Option<watch::Sender<()>>,
}

impl TransactionMachine {
    pub(super) fn new(settings: Arc<Settings>, memory: &Memories) -> Self {
        Self {
            entries: BTreeMap::new(),
            timers: Timers::default(),
            next_sweep: None,
            decided: Vec::new(),
            clock: Clock::new(settings.transactional_id_expiration),
            ids: memory.ids.share(settings.transaction_memory_bytes, IDS_WARNING),
            open: memory.open.share(settings.transaction_memory_bytes / 4, OPEN_WARNING),
            settings,
        }
    }

    pub(super) fn get(&self, id: &str) -> Option<&Transaction> {
        self.entries.get(id).map(|entry| &entry.stored)
    }

    pub(super) fn all(&self) -> impl Iterator<Item = (&str, &Transaction)> {
        self.entries.iter().map(|(id, entry)| (id.as_str(), &entry.stored))
    }

    pub(super) fn init(
        &mut self,
        id: &str,
        known: Option<Incarnation>,
        timeout: Duration,
        spare: Option<ProducerId>,
        step: &mut Step,
    ) -> Result<Incarnation, Setback> {
        if !self.entries.contains_key(id) {
            if ID_BYTES + id.len() > self.ids.room(true) {
                return Err(ErrorCode::PolicyViolation.into());
            }
            let new = Transaction::new(spare.ok_or(Setback::NeedsId)?, timeout);
            return Ok(self.store(id, new, step).producer);
        }
        let restarted = self.change(id, step, |transaction| transaction.restart(known, timeout, spare))?;
        if restarted.phase == Phase::Empty { Ok(restarted.producer) } else { Err(Setback::Ending) }
    }

    /// `connected_at` is there if the producer itself asks.
    pub(super) fn add(
        &mut self,
        id: &str,
        from: Incarnation,
        partitions: &[PartitionId],
        connected_at: Option<Instant>,
        step: &mut Step,
    ) -> Result<(), Setback> {
        let (wall, room) = (step.wall, self.open.room(false));
        self.change(id, step, |transaction| {
            let before = open_bytes(transaction);
            transaction.add(from, partitions, wall)?;
            // There is room again once other transactions have ended.
            if open_bytes(transaction) - before > room { Err(ErrorCode::ConcurrentTransactions.into()) } else { Ok(()) }
        })?;
        let entry = self.entries.get_mut(id).expect("it was just changed");
        entry.connected_at = entry.connected_at.max(connected_at);
        Ok(())
    }

    /// Whether the open transaction includes each of these.
    pub(super) fn verify(&self, id: &str, from: Incarnation, partitions: &[PartitionId]) -> Result<Vec<bool>, Setback> {
        let transaction = self.get(id).ok_or(ErrorCode::InvalidProducerIdMapping)?;
        transaction.check_ready(from)?;
        Ok(partitions.iter().map(|&partition| transaction.includes(partition)).collect())
    }

    pub(super) fn end_in_epoch(
        &mut self,
        id: &str,
        from: Incarnation,
        outcome: Outcome,
        connected_at: Instant,
        step: &mut Step,
    ) -> Result<(), Setback> {
        let is_open = |entry: &&Entry| entry.stored.phase == Phase::Ongoing && entry.stored.producer == from;
        if self.entries.get(id).filter(is_open).is_some_and(|entry| Some(connected_at) < entry.connected_at) {
            return Err(crate::SUPERSEDED.into());
        }
        self.change(id, step, |transaction| transaction.end_in_epoch(from, outcome)).map(drop)
    }

    pub(super) fn end_with_epoch(
        &mut self,
        id: &str,
        from: Incarnation,
        outcome: Outcome,
        spare: Option<ProducerId>,
        step: &mut Step,
    ) -> Result<Incarnation, Setback> {
        let wall = step.wall;
        Ok(self.change(id, step, |transaction| transaction.end_with_epoch(from, outcome, spare, wall))?.producer)
    }

    /// Its sender is dropped once the transaction that is ending has ended.
    pub(super) fn watch(&mut self, id: &str) -> Option<watch::Receiver<()>> {
        Some(self.entries.get_mut(id)?.waiters.get_or_insert_default().subscribe())
    }

    /// The transactions that have been decided since the last call. Each needs its markers, and then [`Self::finish`].
    pub(super) fn take_decided(&mut self) -> Vec<(String, Transaction)> {
        let decided = std::mem::take(&mut self.decided).into_iter();
        decided.filter_map(|id| self.get(&id).cloned().map(|transaction| (id, transaction))).collect()
    }

    pub(super) fn finish(&mut self, id: &str, step: &mut Step) {
        self.force(id, step, Transaction::finish);
    }

    fn force(&mut self, id: &str, step: &mut Step, change: impl FnOnce(&mut Transaction)) {
        let mut transaction = self.entries[id].stored.clone();
        change(&mut transaction);
        self.store(id, transaction, step);
    }

    /// Tries `change` on a copy, so that a request that fails changes nothing.
    fn change(
        &mut self,
        id: &str,
        step: &mut Step,
        change: impl FnOnce(&mut Transaction) -> Result<(), Setback>,
    ) -> Result<&Transaction, Setback> {
        let mut changed = self.get(id).ok_or(ErrorCode::InvalidProducerIdMapping)?.clone();
        change(&mut changed)?;
        Ok(if self.get(id) == Some(&changed) { &self.entries[id].stored } else { self.store(id, changed, step) })
    }

    fn store(&mut self, id: &str, mut transaction: Transaction, step: &mut Step) -> &Transaction {
        transaction.changed_at = self.clock.stamp(step);
        let value = postcard::to_extend(&transaction, vec![VERSION]).expect("a vector takes anything");
        step.write(id.as_bytes(), Some(&value));
        let before = self.get(id).map(|old| old.phase);
        let is_new_phase = before != Some(transaction.phase);
        self.apply(id, Some(transaction));
        if is_new_phase {
            self.enter_phase(id, step.now);
        }
        &self.entries[id].stored
    }

    fn apply(&mut self, id: &str, transaction: Option<Transaction>) {
        let (old, new) = (self.entries.get(id).map(|entry| &entry.stored), transaction.as_ref());
        self.ids.replace(old.map_or(0, |_| ID_BYTES + id.len()), new.map_or(0, |_| ID_BYTES + id.len()));
        self.open.replace(old.map_or(0, open_bytes), new.map_or(0, open_bytes));
        match (self.entries.get_mut(id), transaction) {
            (Some(entry), Some(stored)) => entry.stored = stored,
            (None, Some(stored)) => {
                self.entries.insert(id.to_owned(), Entry { stored, deadline: None, connected_at: None, waiters: None });
            }
            (_, None) => _ = self.entries.remove(id),
        }
    }

    fn enter_phase(&mut self, id: &str, now: Instant) {
        let entry = self.entries.get_mut(id).expect("the caller has it");
        let deadline = (entry.stored.phase == Phase::Ongoing).then(|| now + entry.stored.timeout);
        self.timers.reset(id, std::mem::replace(&mut entry.deadline, deadline), deadline);
        entry.waiters = None;
        if matches!(entry.stored.phase, Phase::Ending { .. }) {
            self.decided.push(id.to_owned());
        }
    }

    fn sweep(&mut self, step: &mut Step) {
        let (now, expiration) = (self.clock.advance(step), self.settings.transactional_id_expiration);
        let idle = self.all().filter(|(_, it)| it.writer().is_none() && age(it.changed_at, now) >= expiration);
        let idle = Vec::from_iter(idle.map(|(id, _)| id.to_owned()));
        for id in &idle {
            step.allow_cut();
            step.write(id.as_bytes(), None);
            self.apply(id, None);
        }
        if !idle.is_empty() {
            tracing::info!(ids = idle.len(), "removing unused transactional ids");
        }
    }
}

impl Machine for TransactionMachine {
    const TOPIC: &str = TRANSACTIONS_TOPIC;

    fn replay(&mut self, key: &[u8], value: Option<&[u8]>) -> Result<(), Malformed> {
        let parse = |value: &[u8]| postcard::from_bytes::<Transaction>(value.strip_prefix(&[VERSION])?).ok();
        let is_possible = |transaction: &Transaction| transaction.timeout.as_millis() <= i32::MAX as u128;
        let transaction = value.map(|value| parse(value).filter(is_possible).ok_or(Malformed)).transpose()?;
        self.clock.replay(transaction.as_ref().map(|transaction| transaction.changed_at));
        self.apply(str::from_utf8(key).map_err(|_| Malformed)?, transaction);
        Ok(())
    }

    fn resume(&mut self, step: &mut Step) {
        self.clock.start(step);
        let unfinished = self.entries.iter_mut().filter(|(_, entry)| entry.stored.writer().is_some());
        let unfinished = unfinished.map(|(id, entry)| {
            // What came in on a connection from before now may have been sent before this transaction began.
            entry.connected_at = Some(step.now);
            id.clone()
        });
        for id in Vec::from_iter(unfinished) {
            self.enter_phase(&id, step.now);
        }
    }

    /// Whoever sends the markers finds out.
    fn forget_deleted_topics(&mut self, _: &dyn Fn(TopicId) -> bool, _: &mut Step) {}

    fn next_deadline(&self) -> Option<Instant> {
        self.timers.next().into_iter().chain(self.next_sweep).min()
    }

    fn expire(&mut self, step: &mut Step) {
        while let Some(id) = self.timers.due(step.now) {
            tracing::info!(id, "aborting a transaction that has timed out");
            step.allow_cut();
            self.force(&id, step, |transaction| transaction.fence(Some(transaction.producer)));
        }
        if self.next_sweep.take_if(|due| *due <= step.now).is_some() {
            self.sweep(step);
        }
        if !self.entries.is_empty() {
            self.next_sweep.get_or_insert(step.now + self.settings.transactional_id_check);
        }
    }
}

fn open_bytes(transaction: &Transaction) -> usize {
    transaction.partitions.values().map(|indexes| TOPIC_BYTES + indexes.len() * PARTITION_BYTES).sum()
}
