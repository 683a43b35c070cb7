//! What a leader lets into its log for a transaction: a first write only with its coordinator's word (T1), and a marker
//! only if it is not a late copy (T3).

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use sortie_protocol::batch::{Header, Marker, Outcome};
use sortie_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};
use sortie_storage::{LogGuard, Standing};

use super::{Acks, Appended, Leading, Partition, not_leader};

/// Where a coordinator's log ended when it spoke. That orders its words about a producer, however late they arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp {
    pub coordinator_epoch: i32,
    pub position: Offset,
}

/// Where this log stood before its leader asked a coordinator.
#[derive(Clone, Copy, Debug)]
pub struct Inquiry {
    epoch: LeaderEpoch,
    end: Offset,
}

/// A coordinator's word that a producer's open transaction includes this partition.
#[derive(Clone, Copy, Debug)]
pub struct Pass {
    pub producer: (ProducerId, ProducerEpoch),
    pub inquiry: Inquiry,
    pub stamp: Stamp,
}

/// A marker on its way to a partition.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Closing {
    pub marker: Marker,
    /// Its epoch is above that of the transaction that it ends.
    pub raises_epoch: bool,
    pub warrant: Warrant,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Warrant {
    /// The coordinator's decision, which is before this position of its log.
    Decided(Offset),
    /// No coordinator knows of the transaction that began at this offset.
    Orphan(Offset),
    /// A client's request, such as an operator's abort.
    Requested,
}

/// For each producer, the position of the stamp on its last first write or marker in this leader epoch. Stamps need not
/// outlast the epoch, since passes and markers are for one epoch only.
pub(super) type Positions = BTreeMap<ProducerId, Offset>;

impl Partition {
    /// `None` if the producer's transaction is open here, so that it needs no [`Pass`].
    pub fn inquire(&self, producer: ProducerId, epoch: ProducerEpoch) -> Result<Option<Inquiry>, ApiError> {
        let state = &mut *self.state.lock();
        let leader_epoch = self.leading(state, None)?.decisions.epoch();
        let log = self.log.lock();
        Ok((!is_open(log.standing(producer), epoch)?).then(|| Inquiry { epoch: leader_epoch, end: log.end() }))
    }

    pub fn append_marker(&self, epoch: LeaderEpoch, closing: Closing, now: Timestamp) -> Result<Appended, ApiError> {
        let Closing { marker, raises_epoch, warrant } = closing;
        let batch = marker.batch(now);
        let state = &mut *self.state.lock();
        let leading = self.leading(state, Some(epoch)).map_err(|_| not_leader())?;
        leading.check_replicas(Acks::All)?;
        let mut log = self.log.lock();
        let standing = log.standing(marker.producer);
        let open_from = standing.and_then(|standing| standing.open_from);
        if is_open(standing, marker.epoch)? && raises_epoch {
            return Err(ApiError::new(ErrorCode::InvalidProducerEpoch, "the marker is of an earlier transaction"));
        }
        if marker.coordinator_epoch < coordinator_epoch(standing) {
            return Err(ApiError::new(ErrorCode::TransactionCoordinatorFenced, "a later coordinator has written here"));
        }
        let is_late = match warrant {
            Warrant::Decided(position) => leading.positions.get(&marker.producer).is_some_and(|&at| at > position),
            Warrant::Orphan(first) => open_from != Some(first),
            Warrant::Requested => false,
        };
        if is_late {
            tracing::debug!("a marker for partition {} is too late", self.id);
            return Err(ApiError::new(ErrorCode::InvalidTxnState, "the marker is of an earlier transaction"));
        }
        if let Warrant::Decided(position) = warrant {
            leading.positions.insert(marker.producer, position);
        }
        let written = log.append_new(batch.header, &batch.bytes, epoch, now);
        Ok(leading.appended(&log, written))
    }

    /// If this node leads, the marker that would abort each open transaction should no coordinator know of it. Call it now
    /// and then, since it also forgets the stamps of producers that have expired.
    pub fn open_transactions(&self) -> Vec<(LeaderEpoch, Closing)> {
        let state = &mut *self.state.lock();
        let Ok(leading) = self.leading(state, None) else { return Vec::new() };
        let log = self.log.lock();
        leading.positions.retain(|&id, _| log.standing(id).is_some());
        let open = log.open_transactions().map(|(producer, epoch, first)| {
            let coordinator_epoch = coordinator_epoch(log.standing(producer)).max(0);
            let marker = Marker { producer, epoch, coordinator_epoch, outcome: Outcome::Abort };
            (leading.decisions.epoch(), Closing { marker, raises_epoch: false, warrant: Warrant::Orphan(first) })
        });
        open.collect()
    }
}

impl Leading {
    /// Call this just before appending a batch that is no retry. Returns the marker that it had to write first, if any.
    pub(super) fn admit(
        &mut self,
        log: &mut LogGuard,
        batch: &Header,
        pass: Option<&Pass>,
        now: Timestamp,
    ) -> Result<Option<Marker>, ApiError> {
        let outside = |why| Err(ApiError::new(ErrorCode::InvalidTxnState, why));
        let Some(producer) = batch.producer else { return Ok(None) };
        if !batch.is_transactional() && log.open_transactions().next().is_none() {
            return Ok(None);
        }
        let standing = log.standing(producer.id);
        let has_open = standing.is_some_and(|standing| standing.open_from.is_some());
        if !batch.is_transactional() {
            return if has_open {
                outside("the producer has a transaction open, and the batch is not in it")
            } else {
                Ok(None)
            };
        }
        if is_open(standing, producer.epoch)? {
            return Ok(None);
        }
        let Some(Pass { inquiry, stamp, .. }) = pass.filter(|pass| pass.producer == (producer.id, producer.epoch))
        else {
            return outside("the batch's transaction has ended");
        };
        if inquiry.epoch != self.decisions.epoch() {
            return Err(not_leader());
        }
        // A marker that came while we asked is harmless only if it was decided before the answer.
        let was_overtaken = standing.and_then(|standing| standing.last_marker).is_some_and(|(at, _)| at >= inquiry.end);
        let position = self.positions.get(&producer.id);
        if was_overtaken && position.is_some_and(|&decided| decided > stamp.position) {
            return outside("the batch's transaction has ended");
        }
        if (was_overtaken && position.is_none()) || stamp.coordinator_epoch < coordinator_epoch(standing) {
            let why = "the transaction's coordinator may have changed its mind; send the batch again";
            return Err(ApiError::new(ErrorCode::NotEnoughReplicas, why));
        }
        self.positions.insert(producer.id, stamp.position);
        Ok(has_open.then(|| {
            // A deposed leader gets here too, but nothing that it appends can commit.
            tracing::warn!(
                "aborting a transaction of producer {} whose marker was lost, or went to a newer leader",
                producer.id
            );
            let (coordinator_epoch, outcome) = (stamp.coordinator_epoch, Outcome::Abort);
            let abort = Marker { producer: producer.id, epoch: producer.epoch, coordinator_epoch, outcome };
            let batch = abort.batch(now);
            log.append_new(batch.header, &batch.bytes, inquiry.epoch, now);
            abort
        }))
    }
}

/// Whether the producer has a transaction open in this epoch. An epoch that it has left behind is an error (T5).
fn is_open(standing: Option<Standing>, epoch: ProducerEpoch) -> Result<bool, ApiError> {
    match standing {
        Some(Standing { epoch: current, .. }) if epoch < current => {
            let why = format!("the producer's epoch is {current}, and no longer {epoch}");
            Err(ApiError::new(ErrorCode::InvalidProducerEpoch, why))
        }
        _ => Ok(standing.is_some_and(|standing| standing.epoch == epoch && standing.open_from.is_some())),
    }
}

/// Of the producer's last marker.
fn coordinator_epoch(standing: Option<Standing>) -> i32 {
    standing.and_then(|standing| standing.last_marker).map_or(-1, |(_, epoch)| epoch)
}
