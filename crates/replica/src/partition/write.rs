//! Appends by the leader, and the wait for their acknowledgement.

use std::future::poll_fn;
use std::task::{Context, Poll, Waker};

use sortie_protocol::batch::{Checked, Marker};
use sortie_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, Timestamp};
use sortie_storage::{LogGuard, SequenceError, Written};

use super::{Leading, Partition, Pass, not_leader};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Acks {
    Leader,
    All,
}

/// Where a batch went, or its first copy if it was a retry.
#[derive(Clone, Copy, Debug)]
pub struct Appended {
    pub leader_epoch: LeaderEpoch,
    pub base: Offset,
    pub end: Offset,
    pub max_timestamp: Timestamp,
    pub log_start: Offset,
    /// What ended an earlier transaction of its producer, whose own marker this log had lost, just before it.
    pub preceded_by: Option<Marker>,
}

/// A write that waits for its acknowledgement. Always poll it from the same task.
pub struct Commit {
    acks: Acks,
    epoch: LeaderEpoch,
    end: Offset,
    /// The generation of [`Writers`] in which its waker was left.
    registered: Option<u64>,
}

#[derive(Default)]
pub(super) struct Writers {
    waiting: Vec<(Acks, Offset, Waker)>,
    /// Rises when all are woken, ready or not.
    generation: u64,
}

impl Partition {
    /// With `epoch`, appends only in that leader epoch.
    pub fn append(&self, batch: &Checked, acks: Acks, epoch: Option<LeaderEpoch>) -> Result<Appended, ApiError> {
        self.append_at(batch, acks, epoch, Timestamp(self.node.host.wall_ms()), None)
    }

    /// The same, for a caller that has just read the clock. A transaction's first batch here needs a `pass`.
    pub fn append_at(
        &self,
        batch: &Checked,
        acks: Acks,
        epoch: Option<LeaderEpoch>,
        now: Timestamp,
        pass: Option<&Pass>,
    ) -> Result<Appended, ApiError> {
        let state = &mut *self.state.lock();
        let (leader_epoch, inherited) = (state.epoch, state.policy.inherited_producers);
        let leading = self.leading(state, epoch).map_err(|_| not_leader())?;
        leading.check_replicas(acks)?;
        let mut log = self.log.lock();
        let is_sequenced = batch.header.producer.is_some_and(|producer| producer.first_sequence >= 0);
        let earlier = if is_sequenced { log.check_sequence(&batch.header, inherited) } else { Ok(None) };
        let earlier = earlier.map_err(|error| {
            let code = match error {
                SequenceError::StaleEpoch { .. } => ErrorCode::InvalidProducerEpoch,
                SequenceError::OutOfOrder { .. } => ErrorCode::OutOfOrderSequenceNumber,
            };
            ApiError::new(code, error.to_string())
        })?;
        if let Some(earlier) = earlier {
            tracing::debug!("a batch is a retry of offset {} of {}", earlier.base, self.id);
            return Ok(leading.appended(&log, earlier));
        }
        let preceded_by = leading.admit(&mut log, &batch.header, pass, now)?;
        let written = log.append_new(batch.header, &batch.bytes, leader_epoch, now);
        Ok(Appended { preceded_by, ..leading.appended(&log, written) })
    }

    /// Waits until all before `end` is committed. It fails if that does not happen within `epoch`.
    pub async fn committed(&self, epoch: LeaderEpoch, end: Offset) -> Result<(), ApiError> {
        let mut commit = Commit::new(Acks::All, epoch, end);
        poll_fn(|cx| self.poll_commit(&mut commit, cx)).await
    }

    /// After an error the write may still survive.
    pub fn poll_commit(&self, commit: &mut Commit, cx: &mut Context<'_>) -> Poll<Result<(), ApiError>> {
        let state = &mut *self.state.lock();
        // In another epoch the same offsets may hold other records (R13).
        let leading = self.leading(state, Some(commit.epoch)).map_err(|_| not_leader())?;
        let reached = match commit.acks {
            Acks::All => leading.decisions.high_watermark(),
            Acks::Leader => self.log.lock().stored().end,
        };
        if reached >= commit.end {
            return Poll::Ready(Ok(()));
        }
        if commit.acks == Acks::All && !leading.decisions.has_min_insync() {
            let why = "the batch was appended, but then fewer replicas were in sync than min.insync.replicas";
            return Poll::Ready(Err(ApiError::new(ErrorCode::NotEnoughReplicasAfterAppend, why)));
        }
        let writers = &mut leading.writers;
        if commit.registered.replace(writers.generation) != Some(writers.generation) {
            writers.waiting.push((commit.acks, commit.end, cx.waker().clone()));
        }
        Poll::Pending
    }
}

impl Leading {
    pub(super) fn check_replicas(&self, acks: Acks) -> Result<(), ApiError> {
        if acks == Acks::All && !self.decisions.has_min_insync() {
            return Err(ApiError::new(
                ErrorCode::NotEnoughReplicas,
                "fewer replicas are in sync than min.insync.replicas",
            ));
        }
        Ok(())
    }

    pub(super) fn appended(&mut self, log: &LogGuard, written: Written) -> Appended {
        self.senders.fire();
        let (base, end, max_timestamp) = (written.base, written.end(), written.max_timestamp);
        Appended {
            leader_epoch: self.decisions.epoch(),
            base,
            end,
            max_timestamp,
            log_start: log.start(),
            preceded_by: None,
        }
    }
}

impl Commit {
    pub fn new(acks: Acks, epoch: LeaderEpoch, end: Offset) -> Self {
        Self { acks, epoch, end, registered: None }
    }
}

impl Writers {
    pub fn wake_up_to(&mut self, high_watermark: Offset, stored: Offset) {
        let reached = |&mut (acks, end, _): &mut (Acks, Offset, Waker)| {
            end <= if acks == Acks::All { high_watermark } else { stored }
        };
        self.waiting.extract_if(.., reached).for_each(|(_, _, waker)| waker.wake());
    }

    pub fn wake_all(&mut self) {
        self.generation += 1;
        self.waiting.drain(..).for_each(|(_, _, waker)| waker.wake());
    }
}
