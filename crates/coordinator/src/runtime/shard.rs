//! One partition's machine, for one leader epoch.
//!
//! Requests decide under the lock, on their own tasks. The shard's task loads the machine and then sleeps until there
//! are records to append, a deadline has come, or an errand can go on.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use parking_lot::Mutex;
use sortie_host::{Host, Instant};
use sortie_metadata::Image;
use sortie_protocol::batch::{Builder, Checked};
use sortie_protocol::{ApiError, ErrorCode, LeaderEpoch, Offset, PartitionId, Timestamp};
use sortie_replica::{Acks, Partition, Replicas};
use tokio::sync::{Notify, watch};

use super::load::{LoadError, load};
use super::{Blank, Errands, MAX_DECISION_BYTES, Machine, Step};

/// Most loads take milliseconds, which is less than a client's back-off.
const LOAD_PATIENCE: Duration = Duration::from_secs(1);
/// Kafka's `offsets.commit.timeout.ms`.
const COMMIT_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_DELAY: Duration = Duration::from_millis(100);
const DAMAGE_RETRY_DELAY: Duration = Duration::from_secs(30);

pub(crate) struct Shard<M> {
    host: Host,
    replicas: Replicas,
    id: PartitionId,
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    started_at: Instant,
    state: Mutex<State<M>>,
    loading: watch::Sender<bool>,
    work: Notify,
}

enum State<M> {
    Loading,
    Active(Active<M>),
    Unloaded,
}

struct Active<M> {
    machine: M,
    /// Batches that the log has refused for now, and after them those that may still grow.
    refused: VecDeque<Checked>,
    unwritten: Vec<Builder>,
    /// Where the log will end once those are appended. It is written to only under the shard's lock.
    end: Offset,
}

impl<M: Machine> Shard<M> {
    pub(super) fn new(host: Host, replicas: Replicas, id: PartitionId, epoch: LeaderEpoch) -> Option<Self> {
        let partition = replicas.partition(id)?;
        let (state, loading) = (Mutex::new(State::Loading), watch::Sender::new(true));
        Some(Self { started_at: host.now(), host, replicas, id, partition, epoch, state, loading, work: Notify::new() })
    }

    pub(crate) fn id(&self) -> PartitionId {
        self.id
    }

    pub(crate) fn partition(&self) -> &Arc<Partition> {
        &self.partition
    }

    /// `None` if the partition has never had another coordinator.
    pub(crate) fn taken_over_at(&self) -> Option<Instant> {
        (self.epoch > LeaderEpoch(0)).then_some(self.started_at)
    }

    pub(crate) fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    pub(crate) fn image(&self) -> Arc<Image> {
        self.replicas.image()
    }

    pub(crate) async fn ready(&self) -> Result<(), ErrorCode> {
        if *self.loading.borrow() {
            let mut loading = self.loading.subscribe();
            let loaded = self.host.timeout(LOAD_PATIENCE, loading.wait_for(|loading| !loading)).await.is_ok();
            if !loaded {
                return Err(ErrorCode::CoordinatorLoadInProgress);
            }
        }
        // A leader that is cut off resigns before its metadata says so.
        self.partition.bounds(Some(self.epoch)).map(drop).map_err(for_client)
    }

    /// Lets `decision` read and change the machine. What it learns is for clients only after [`Self::committed`].
    pub(crate) fn decide<T>(
        &self,
        decision: impl FnOnce(&mut M, &mut Step) -> Result<T, ErrorCode>,
    ) -> Result<T, ErrorCode> {
        self.with_active(|active| self.step(active, decision))?
    }

    /// Also returns where the records of all decisions so far end.
    pub(crate) fn decide_at<T>(
        &self,
        decision: impl FnOnce(&mut M, &mut Step) -> Result<T, ErrorCode>,
    ) -> Result<(T, Offset), ErrorCode> {
        self.with_active(|active| Ok((self.step(active, decision)?, active.end)))?
    }

    /// For a batch that the partition may refuse. Once the log has all earlier decisions, `append` writes to it, tells the
    /// machine, and returns the log's end. It must write nothing through its step.
    pub(crate) fn append_directly(
        &self,
        append: impl FnOnce(&mut M, &mut Step) -> Result<Offset, ErrorCode>,
    ) -> Result<Offset, ErrorCode> {
        self.with_active(|active| {
            self.flush(active).map_err(for_client)?;
            let end = self.step(active, append)?;
            assert!(active.unwritten.is_empty(), "a decision was made out of the log's order");
            active.end = end;
            // The machine may have its first deadline to set.
            if active.machine.next_deadline().is_none() {
                self.work.notify_one();
            }
            Ok(end)
        })?
    }

    fn step<T>(&self, active: &mut Active<M>, decision: impl FnOnce(&mut M, &mut Step) -> T) -> T {
        let deadline = active.machine.next_deadline();
        let mut step = Step::new(self.host.now(), Timestamp(self.host.wall_ms()), &mut active.unwritten);
        let outcome = decision(&mut active.machine, &mut step);
        let written = step.written();
        active.end = active.end + written;
        if written > 0 || active.machine.next_deadline() != deadline {
            self.work.notify_one();
        }
        outcome
    }

    /// Waits until there is memory for appends.
    pub(crate) async fn room(&self) {
        self.replicas.room().await;
    }

    /// Waits until all that has been decided so far is committed.
    pub(crate) async fn committed(&self) -> Result<(), ErrorCode> {
        self.committed_to(self.with_active(|active| active.end)?).await
    }

    pub(crate) async fn committed_to(&self, end: Offset) -> Result<(), ErrorCode> {
        match self.host.timeout(COMMIT_PATIENCE, self.partition.committed(self.epoch, end)).await {
            Ok(outcome) => outcome.map_err(for_client),
            Err(_) => Err(ErrorCode::CoordinatorNotAvailable),
        }
    }

    /// Fails if a record could not commit soon. Refusing it keeps the backlog bounded, and reads from waiting on it.
    pub(crate) fn writable(&self) -> Result<(), ErrorCode> {
        let backlog: usize = self.with_active(|active| active.unwritten.iter().map(Builder::size).sum())?;
        let image = self.replicas.image();
        let replicated = (image.topic(self.id.topic).zip(image.partition(self.id)))
            .is_some_and(|(topic, partition)| partition.isr.len() >= topic.min_insync_of(partition));
        if replicated && backlog < MAX_DECISION_BYTES { Ok(()) } else { Err(ErrorCode::CoordinatorNotAvailable) }
    }

    /// Succeeds only if no other node had taken over when it was called (R14).
    pub(crate) async fn confirm_leadership(&self) -> Result<(), ErrorCode> {
        self.partition.confirm_leadership(self.epoch).await.map_err(for_client)
    }

    pub(super) fn forget_deleted_topics(&self) {
        // A shard that is still loading does this when it has finished.
        _ = self.decide(|machine, step| {
            let image = self.replicas.image();
            machine.forget_deleted_topics(&|topic| image.topic(topic).is_some(), step);
            Ok(())
        });
    }

    /// Drops the machine, and with it the replies that it owes.
    pub(super) fn unload(&self) {
        *self.state.lock() = State::Unloaded;
        self.loading.send_replace(false);
    }

    fn with_active<T>(&self, work: impl FnOnce(&mut Active<M>) -> T) -> Result<T, ErrorCode> {
        match &mut *self.state.lock() {
            State::Loading => Err(ErrorCode::CoordinatorLoadInProgress),
            State::Active(active) => Ok(work(active)),
            State::Unloaded => Err(ErrorCode::NotCoordinator),
        }
    }

    pub(super) async fn run(self: Arc<Self>, blank: Blank<M>, errands: Errands<M>) {
        let (machine, end) = self.load(blank).await;
        self.activate(machine, end);
        let mut running = FuturesUnordered::new();
        loop {
            self.room().await;
            let deadline = self.with_active(|active| {
                self.step(active, M::expire);
                running.extend(errands(&self, &mut active.machine, active.end));
                // It keeps trying for as long as the epoch lasts, since the machine already counts on these records.
                self.flush(active)
                    .map_or_else(|_| Some(self.host.now() + RETRY_DELAY), |()| active.machine.next_deadline())
            });
            let Ok(deadline) = deadline else { return };
            let woken = async {
                tokio::select! {
                    biased;
                    Some(()) = running.next() => {}
                    () = self.work.notified() => {}
                }
            };
            match deadline {
                Some(deadline) => _ = self.host.timeout_at(deadline, woken).await,
                None => woken.await,
            }
        }
    }

    async fn load(&self, blank: Blank<M>) -> (M, Offset) {
        loop {
            let delay = match load(&self.host, &self.partition, self.epoch, blank()).await {
                Ok(loaded) => return loaded,
                Err(LoadError::Log(_)) => RETRY_DELAY,
                Err(error) => {
                    tracing::error!("cannot load partition {} of {}: {error}", self.id.index, M::TOPIC);
                    DAMAGE_RETRY_DELAY
                }
            };
            self.host.sleep(delay).await;
        }
    }

    fn activate(&self, mut machine: M, end: Offset) {
        let mut unwritten = Vec::new();
        let mut step = Step::new(self.host.now(), Timestamp(self.host.wall_ms()), &mut unwritten);
        machine.resume(&mut step);
        let end = end + step.written();
        if let state @ State::Loading = &mut *self.state.lock() {
            *state = State::Active(Active { machine, refused: VecDeque::new(), unwritten, end });
        }
        self.forget_deleted_topics();
        self.loading.send_replace(false);
    }

    /// Those who wait do so for the high watermark, which stands still while the ISR is too small.
    fn flush(&self, active: &mut Active<M>) -> Result<(), ApiError> {
        active.refused.extend(active.unwritten.drain(..).map(Builder::finish));
        while let Some(batch) = active.refused.front() {
            let appended = self.partition.append(batch, Acks::Leader, Some(self.epoch))?;
            active.refused.pop_front();
            let is_in_step = !active.refused.is_empty() || appended.end == active.end;
            assert!(is_in_step, "only its coordinator writes to an internal topic");
        }
        Ok(())
    }
}

/// Clients of a coordinator do not understand the errors of a log.
pub(crate) fn for_client(error: ApiError) -> ErrorCode {
    match error.code() {
        ErrorCode::NotLeaderOrFollower | ErrorCode::FencedLeaderEpoch | ErrorCode::KafkaStorageError => {
            ErrorCode::NotCoordinator
        }
        _ => ErrorCode::CoordinatorNotAvailable,
    }
}
