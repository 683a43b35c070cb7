//! TxnOffsetCommit: an OffsetCommit that takes effect only if its producer's transaction commits.
//!
//! v3 adds the member, v4 knows TRANSACTION_ABORTABLE, v5 adds the group to the transaction by itself, and v6 names
//! topics by id.

use sortie_coordinator::{Commit, Identity, Incarnation};
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::txn_offset_commit_response::{
    TxnOffsetCommitResponsePartition, TxnOffsetCommitResponseTopic,
};
use sortie_protocol::messages::{OffsetCommitRequest, TxnOffsetCommitRequest, TxnOffsetCommitResponse};

use super::{Context, incarnation, refusal_of_write};
use crate::api::groups::offset_commit::{Manner, commit};

/// The transaction that a commit is in.
#[derive(Clone, Copy)]
pub(in crate::api) struct Enclosing<'a> {
    id: &'a str,
    from: Incarnation,
}

pub(super) async fn handle(cx: &mut Context, request: TxnOffsetCommitRequest) -> TxnOffsetCommitResponse {
    let from = incarnation(request.producer_id, request.producer_epoch);
    let manner =
        Manner { by_id: cx.version >= 6, transaction: Some(Enclosing { id: &request.transactional_id, from }) };
    let mut outcomes = commit(cx, &plain(&request), manner).await;
    outcomes.iter_mut().for_each(|outcome| *outcome = outcome.map_err(|error| cx.renew_if_superseded(error)));
    let mut outcomes = outcomes.into_iter();
    let topics = request.topics.iter().map(|named| {
        let partitions = named.partitions.iter().zip(&mut outcomes).map(|(partition, outcome)| {
            TxnOffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(outcome.err().map_or(0, |error| at_version(error, cx.version).code()))
        });
        let topic = TxnOffsetCommitResponseTopic::default().with_name(named.name.clone());
        topic.with_topic_id(named.topic_id).with_partitions(partitions.collect())
    });
    TxnOffsetCommitResponse::default().with_topics(topics.collect())
}

fn plain(request: &TxnOffsetCommitRequest) -> OffsetCommitRequest {
    let topics = request.topics.iter().map(|named| {
        let partitions = named.partitions.iter().map(|sent| {
            OffsetCommitRequestPartition::default()
                .with_partition_index(sent.partition_index)
                .with_committed_offset(sent.committed_offset)
                .with_committed_leader_epoch(sent.committed_leader_epoch)
                .with_committed_metadata(sent.committed_metadata.clone())
        });
        let topic = OffsetCommitRequestTopic::default().with_name(named.name.clone());
        topic.with_topic_id(named.topic_id).with_partitions(partitions.collect())
    });
    OffsetCommitRequest::default()
        .with_group_id(request.group_id.clone())
        .with_generation_id_or_member_epoch(request.generation_id_or_member_epoch)
        .with_member_id(request.member_id.clone())
        .with_group_instance_id(request.group_instance_id.clone())
        .with_topics(topics.collect())
}

fn at_version(error: ErrorCode, version: i16) -> ErrorCode {
    match error {
        ErrorCode::GroupIdNotFound | ErrorCode::StaleMemberEpoch if version < 6 => ErrorCode::IllegalGeneration,
        ErrorCode::CoordinatorLoadInProgress if version < 2 => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::ConcurrentTransactions if version < 5 => ErrorCode::CoordinatorNotAvailable,
        ErrorCode::NotLeaderOrFollower => ErrorCode::NotCoordinator,
        error => refusal_of_write(error, version >= 4),
    }
}

impl Enclosing<'_> {
    pub(in crate::api) async fn store(
        self,
        cx: &Context,
        group: &str,
        member: (Identity<'_>, i32),
        commits: &[Commit<'_>],
    ) -> Result<(), ErrorCode> {
        if group.is_empty() {
            return Err(ErrorCode::InvalidGroupId);
        }
        let connected_at = (cx.version < 5).then_some(cx.connected_at);
        let partition = cx.broker.groups.partition_of(group).await?;
        let pass = cx.broker.transactions.passes(self.id, self.from, &[&partition], cx.version >= 5).await.remove(0)?;
        cx.broker.groups.commit_in_transaction(group, member, (self.from, pass), connected_at, commits).await
    }
}
