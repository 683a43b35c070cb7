//! Carries a decision to every partition of its transaction, for as long as that takes (T4).

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use sortie_metadata::OFFSETS_TOPIC;
use sortie_protocol::batch::Marker;
use sortie_protocol::{ErrorCode, LeaderEpoch, Offset, PartitionId, Timestamp};
use sortie_replica::{Closing, Warrant};

use super::calls::{Call, Post};
use super::machine::TransactionMachine;
use super::{Phase, Transaction, Transactions};
use crate::runtime::Shard;

const COMMIT_PATIENCE: Duration = Duration::from_secs(5);
const FIRST_DELAY: Duration = Duration::from_millis(10);
const LONGEST_DELAY: Duration = Duration::from_millis(500);
/// Attempts between two warnings, which is about a minute.
const QUIET_ATTEMPTS: u64 = 128;

impl Transactions {
    /// Writes a client's marker to a partition that this node leads, and waits for it to commit.
    pub async fn write_marker(
        &self,
        partition: PartitionId,
        marker: Marker,
        raises_epoch: bool,
    ) -> Result<(), ErrorCode> {
        let post = &self.node.post;
        let epoch = post.replicas.image().partition(partition).ok_or(ErrorCode::UnknownTopicOrPartition)?.leader_epoch;
        post.close(partition, epoch, Closing { marker, raises_epoch, warrant: Warrant::Requested }).await
    }
}

/// The decision is in the shard's log before `position`. This ends with the shard, whose successor starts again.
pub(super) async fn finish(
    post: Arc<Post>,
    shard: Arc<Shard<TransactionMachine>>,
    (id, transaction): (String, Transaction),
    position: Offset,
) {
    let Phase::Ending { outcome, marker, raises_epoch } = transaction.phase else { return };
    while shard.committed_to(position).await.is_err() {
        post.host.sleep(LONGEST_DELAY).await;
    }
    let marker = Marker { producer: marker.id, epoch: marker.epoch, coordinator_epoch: shard.epoch().0, outcome };
    let closing = Closing { marker, raises_epoch, warrant: Warrant::Decided(position) };
    join_all(Vec::from_iter(transaction.each_partition().map(|partition| post.deliver(partition, closing)))).await;
    _ = shard.decide(|machine, step| {
        machine.finish(&id, step);
        Ok(())
    });
}

impl Post {
    async fn deliver(&self, partition: PartitionId, closing: Closing) {
        let mut delay = FIRST_DELAY;
        for attempt in 1_u64.. {
            let mut images = self.replicas.images();
            let state = images.borrow_and_update().partition(partition).map(|it| (it.leader, it.leader_epoch));
            let outcome = match state {
                Some((Some(leader), epoch)) if leader == self.me => self.close(partition, epoch, closing).await,
                Some((Some(leader), epoch)) => {
                    self.call_leader(partition, (leader, epoch), Call::Close(partition, epoch, closing)).await.map(drop)
                }
                Some((None, _)) => Err(ErrorCode::LeaderNotAvailable),
                // Its topic is deleted (C4), unless it is so new that this node has not heard of it.
                None => match self.cluster.catch_up().await {
                    Ok(image) if image.partition(partition).is_none() => Ok(()),
                    _ => Err(ErrorCode::UnknownTopicOrPartition),
                },
            };
            match outcome {
                // The producer has moved on in that partition, so an earlier copy of this marker is committed there.
                Ok(()) | Err(ErrorCode::InvalidProducerEpoch | ErrorCode::InvalidTxnState) => return,
                Err(error) if attempt % QUIET_ATTEMPTS == 0 => {
                    let producer = closing.marker.producer;
                    tracing::warn!("a transaction of producer {producer} cannot end in partition {partition}: {error}");
                }
                Err(error) => tracing::debug!("a marker for partition {partition} must be sent again: {error}"),
            }
            _ = self.host.timeout(delay, images.changed()).await;
            delay = (2 * delay).min(LONGEST_DELAY);
        }
    }

    /// Appends a marker, if this node leads in that epoch, and waits for it to commit.
    pub(super) async fn close(&self, id: PartitionId, epoch: LeaderEpoch, closing: Closing) -> Result<(), ErrorCode> {
        let partition = self.replicas.partition(id).ok_or(ErrorCode::NotLeaderOrFollower)?;
        let write = async {
            self.replicas.room().await;
            let now = Timestamp(self.host.wall_ms());
            let append = || partition.append_marker(epoch, closing, now).map_err(ErrorCode::from);
            let holds_offsets = self.replicas.topic(id.topic).is_some_and(|topic| *topic.name == *OFFSETS_TOPIC);
            let end = if holds_offsets { self.groups.settle(id, closing.marker, append).await? } else { append()?.end };
            Ok(partition.committed(epoch, end).await?)
        };
        self.host.timeout(COMMIT_PATIENCE, write).await.unwrap_or(Err(ErrorCode::RequestTimedOut))
    }
}
