//! Offsets that are committed in a transaction, and the markers that settle them. The partition judges both, as it does
//! a producer's writes, and the machine follows what it accepts.

use std::sync::Arc;

use sortie_host::Instant;
use sortie_protocol::batch::{Marker, Producer};
use sortie_protocol::{ErrorCode, Offset, PartitionId};
use sortie_replica::{Acks, Appended, Partition, Pass};

use super::{Commit, Groups, Identity, surviving};
use crate::Incarnation;
use crate::runtime::{Machine, for_client, replay};

impl Groups {
    /// The partition that holds the group's offsets, if this node coordinates it.
    pub async fn partition_of(&self, group: &str) -> Result<Arc<Partition>, ErrorCode> {
        Ok(self.0.shard(group).await?.partition().clone())
    }

    /// Like [`Self::commit`], but the offsets take effect only if the producer's transaction commits. Under the
    /// older protocol, `connected_at` is when the request's connection was opened.
    pub async fn commit_in_transaction(
        &self,
        group: &str,
        member: (Identity<'_>, i32),
        (from, pass): (Incarnation, Option<Pass>),
        connected_at: Option<Instant>,
        commits: &[Commit<'_>],
    ) -> Result<(), ErrorCode> {
        let shard = self.0.shard(group).await?;
        shard.writable()?;
        shard.room().await;
        let outcome = shard.append_directly(|machine, step| {
            if let Some(connected_at) = connected_at {
                machine.senders.check(from.id, connected_at, shard.taken_over_at(), step.now)?;
            }
            let commits = surviving(&shard, commits);
            if commits.is_empty() {
                return Err(ErrorCode::UnknownTopicOrPartition);
            }
            let batch =
                machine.draft_commit(group, member, Producer::unsequenced(from.id, from.epoch), &commits, step)?;
            let appended =
                shard.partition().append_at(&batch, Acks::Leader, Some(shard.epoch()), step.wall, pass.as_ref());
            let appended = appended.map_err(|error| match error.code() {
                code @ (ErrorCode::InvalidProducerEpoch | ErrorCode::InvalidTxnState) => code,
                _ => for_client(error),
            })?;
            if let Some(marker) = appended.preceded_by {
                machine.replay_marker(marker).expect("groups take markers");
            }
            replay(machine, &batch.bytes, Offset(0)..batch.header.end_offset())
                .expect("the machine reads its own records");
            Ok(appended.end)
        });
        shard.committed().await?;
        outcome.map(drop)
    }

    /// Has `append` write the marker to this partition of the offsets topic, and returns where it ends.
    pub(crate) async fn settle(
        &self,
        partition: PartitionId,
        marker: Marker,
        append: impl FnOnce() -> Result<Appended, ErrorCode>,
    ) -> Result<Offset, ErrorCode> {
        let settled = async {
            self.0.shard_of(partition).await?.append_directly(|machine, _| {
                let appended = append()?;
                machine.replay_marker(marker).expect("groups take markers");
                Ok(appended.end)
            })
        };
        settled.await.map_err(|error| match error {
            ErrorCode::NotCoordinator | ErrorCode::CoordinatorLoadInProgress => ErrorCode::NotLeaderOrFollower,
            error => error,
        })
    }
}
