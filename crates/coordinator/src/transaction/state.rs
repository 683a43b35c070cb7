//! What is stored of one transactional id, and how each request changes it. These are pure decisions.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::Outcome;
use sortie_protocol::{ErrorCode, PartitionId, ProducerEpoch, ProducerId, Timestamp, TopicId};

/// Only markers have this epoch. A producer that would get it gets a new id instead (P5).
const LAST_EPOCH: ProducerEpoch = ProducerEpoch(i16::MAX);

/// One life of a producer. Under version 2 of the protocol, it lasts for one transaction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Incarnation {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Transaction {
    pub producer: Incarnation,
    /// What the same client had before, until it opens a transaction. A request that names this is a retry.
    previous: Option<Incarnation>,
    /// Its transaction was aborted for it.
    was_fenced: bool,
    pub timeout: Duration,
    pub phase: Phase,
    pub partitions: BTreeMap<TopicId, BTreeSet<i32>>,
    /// Of the open or the last transaction.
    pub started_at: Option<Timestamp>,
    pub(super) changed_at: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Phase {
    Empty,
    Ongoing,
    /// It is decided, and its markers are on their way (T4).
    Ending {
        outcome: Outcome,
        marker: Incarnation,
        raises_epoch: bool,
    },
    Ended(Outcome),
}

/// Why a request has no answer yet. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Setback {
    Refused(ErrorCode),
    /// Ask again once the last transaction's markers are in (T5).
    Ending,
    /// Ask again with a new producer id to spare.
    NeedsId,
}

impl From<ErrorCode> for Setback {
    fn from(code: ErrorCode) -> Self {
        Self::Refused(code)
    }
}

impl Phase {
    /// Kafka's names, of which the last two are never stored.
    pub const NAMES: [&str; 8] = [
        "Empty",
        "Ongoing",
        "PrepareAbort",
        "PrepareCommit",
        "CompleteAbort",
        "CompleteCommit",
        "Dead",
        "PrepareEpochFence",
    ];

    pub fn name(self) -> &'static str {
        Self::NAMES[match self {
            Self::Empty => 0,
            Self::Ongoing => 1,
            Self::Ending { outcome, .. } => 2 + outcome as usize,
            Self::Ended(outcome) => 4 + outcome as usize,
        }]
    }
}

impl Transaction {
    pub(super) fn new(id: ProducerId, timeout: Duration) -> Self {
        let (previous, partitions, started_at, changed_at) = Default::default();
        let producer = Incarnation { id, epoch: ProducerEpoch(0) };
        Self { producer, previous, was_fenced: false, timeout, phase: Phase::Empty, partitions, started_at, changed_at }
    }

    pub(super) fn includes(&self, partition: PartitionId) -> bool {
        self.partitions.get(&partition.topic).is_some_and(|indexes| indexes.contains(&partition.index))
    }

    pub(super) fn each_partition(&self) -> impl Iterator<Item = PartitionId> {
        self.partitions.iter().flat_map(|(&topic, all)| all.iter().map(move |&index| PartitionId { topic, index }))
    }

    /// The producer id under which its partitions may still have it open.
    pub(super) fn writer(&self) -> Option<ProducerId> {
        match self.phase {
            Phase::Ongoing => Some(self.producer.id),
            Phase::Ending { marker, .. } => Some(marker.id),
            Phase::Empty | Phase::Ended(_) => None,
        }
    }

    /// Starts a new life, of a new client or of the one that was `known`. If a transaction is open, this only aborts it
    /// and leaves the phase as `Ending`, and must be asked again.
    pub(super) fn restart(
        &mut self,
        known: Option<Incarnation>,
        timeout: Duration,
        spare: Option<ProducerId>,
    ) -> Result<(), Setback> {
        let is_retry = known.is_some() && known == self.previous;
        if !is_retry && known.is_some_and(|known| self.check(known).is_err()) {
            return Err(ErrorCode::ProducerFenced.into());
        }
        match self.phase {
            Phase::Ending { .. } => return Err(Setback::Ending),
            Phase::Ongoing => self.fence(known),
            Phase::Empty | Phase::Ended(_) => {
                self.producer = usable(if is_retry { self.producer } else { self.raised() }, spare)?;
                (self.previous, self.timeout, self.phase, self.started_at) = (known, timeout, Phase::Empty, None);
            }
        }
        Ok(())
    }

    /// Opens a transaction if there is none.
    pub(super) fn add(&mut self, from: Incarnation, partitions: &[PartitionId], now: Timestamp) -> Result<(), Setback> {
        self.check_ready(from)?;
        if self.phase != Phase::Ongoing {
            (self.phase, self.previous, self.started_at) = (Phase::Ongoing, None, Some(now));
        }
        for partition in partitions {
            self.partitions.entry(partition.topic).or_default().insert(partition.index);
        }
        Ok(())
    }

    /// Whether `from` is the current producer, and its last transaction is out of the way.
    pub(super) fn check_ready(&self, from: Incarnation) -> Result<(), Setback> {
        self.check(from)?;
        if matches!(self.phase, Phase::Ending { .. }) { Err(Setback::Ending) } else { Ok(()) }
    }

    /// EndTxn of the older protocol, in which a retry looks like the first attempt.
    pub(super) fn end_in_epoch(&mut self, from: Incarnation, wanted: Outcome) -> Result<(), Setback> {
        self.check(from)?;
        if self.phase != Phase::Ongoing {
            return self.confirm(wanted);
        }
        self.phase = Phase::Ending { outcome: wanted, marker: from, raises_epoch: false };
        Ok(())
    }

    /// EndTxn of version 2, after which the producer goes on in a new epoch (T2).
    pub(super) fn end_with_epoch(
        &mut self,
        from: Incarnation,
        wanted: Outcome,
        spare: Option<ProducerId>,
        now: Timestamp,
    ) -> Result<(), Setback> {
        if Some(from) == self.previous && self.phase != Phase::Empty {
            // Streams recovers from being fenced, but not from INVALID_TXN_STATE.
            self.confirm(wanted)
                .map_err(|wrong| if self.was_fenced { ErrorCode::ProducerFenced.into() } else { wrong })?;
            self.producer = usable(self.producer, spare)?;
            return Ok(());
        }
        self.check_ready(from)?;
        // A producer cannot tell whether a failed write has opened a transaction, so it may abort one that is not there.
        if self.phase != Phase::Ongoing && wanted == Outcome::Commit {
            return Err(ErrorCode::InvalidTxnState.into());
        }
        let marker = self.raised();
        (self.producer, self.previous, self.was_fenced) = (usable(marker, spare)?, Some(from), false);
        if self.phase == Phase::Ongoing {
            self.phase = Phase::Ending { outcome: wanted, marker, raises_epoch: true };
        } else {
            (self.phase, self.started_at) = (Phase::Ended(wanted), Some(now));
        }
        Ok(())
    }

    /// Aborts the open transaction in a higher epoch, which shuts its producer out of every partition (T5). Only
    /// `survivor` may go on afterwards.
    pub(super) fn fence(&mut self, survivor: Option<Incarnation>) {
        (self.producer, self.previous, self.was_fenced) = (self.raised(), survivor, true);
        self.phase = Phase::Ending { outcome: Outcome::Abort, marker: self.producer, raises_epoch: true };
    }

    /// All its markers are committed.
    pub(super) fn finish(&mut self) {
        if let Phase::Ending { outcome, .. } = self.phase {
            (self.phase, self.partitions) = (Phase::Ended(outcome), BTreeMap::new());
        }
    }

    fn confirm(&self, wanted: Outcome) -> Result<(), Setback> {
        match self.phase {
            Phase::Ending { outcome, .. } | Phase::Ended(outcome) if outcome == wanted => Ok(()),
            _ => Err(ErrorCode::InvalidTxnState.into()),
        }
    }

    fn check(&self, from: Incarnation) -> Result<(), ErrorCode> {
        if from.id != self.producer.id {
            Err(ErrorCode::InvalidProducerIdMapping)
        } else if from.epoch != self.producer.epoch || from.epoch == LAST_EPOCH {
            Err(ErrorCode::ProducerFenced)
        } else {
            Ok(())
        }
    }

    fn raised(&self) -> Incarnation {
        Incarnation { epoch: ProducerEpoch(self.producer.epoch.0.saturating_add(1)), ..self.producer }
    }
}

/// What a client is given in place of `next`.
fn usable(next: Incarnation, spare: Option<ProducerId>) -> Result<Incarnation, Setback> {
    if next.epoch < LAST_EPOCH {
        return Ok(next);
    }
    Ok(Incarnation { id: spare.ok_or(Setback::NeedsId)?, epoch: ProducerEpoch(0) })
}
