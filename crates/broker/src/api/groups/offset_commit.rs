//! OffsetCommit: stores a group's place in each named partition.
//!
//! v2 to v4 may say how long to keep the offsets. v6 adds the leader epoch, v7 static members, and v9
//! GROUP_ID_NOT_FOUND and the consumer protocol. v10 names topics by id.

use std::time::Duration;

use sortie_coordinator::{Commit, Identity};
use sortie_metadata::{Image, Topic};
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use sortie_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use sortie_protocol::{ErrorCode, LeaderEpoch, Offset, TopicId};

use super::Context;
use crate::api::transactions::Enclosing;

/// What differs between the requests that commit offsets.
#[derive(Clone, Copy)]
pub(in crate::api) struct Manner<'a> {
    pub by_id: bool,
    pub transaction: Option<Enclosing<'a>>,
}

pub(super) async fn handle(cx: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let manner = Manner { by_id: cx.version >= 10, transaction: None };
    let mut errors = commit(cx, &request, manner).await.into_iter().map(Result::err);
    let topics = request.topics.iter().map(|named| {
        let partitions = named.partitions.iter().zip(&mut errors).map(|(partition, error)| {
            OffsetCommitResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_error_code(error.map_or(0, |error| error.code()))
        });
        OffsetCommitResponseTopic::default()
            .with_name(named.name.clone())
            .with_topic_id(named.topic_id)
            .with_partitions(partitions.collect())
    });
    OffsetCommitResponse::default().with_topics(topics.collect())
}

/// Returns an outcome for each partition.
///
/// A topic may just have been created, or deleted and created again, through another node. An offset that was stored
/// for the old one would vanish with it (C4), so a name is believed only once the controller has confirmed the image.
/// That happens while the offsets are replicated, and they are stored again in the rare case that it was wrong.
pub(in crate::api) async fn commit(
    cx: &Context,
    request: &OffsetCommitRequest,
    manner: Manner<'_>,
) -> Vec<Result<(), ErrorCode>> {
    let image = cx.broker.replicas.image();
    if manner.by_id && request.topics.iter().all(|named| is_known(manner, &image, named)) {
        return attempt(cx, request, manner, &image).await;
    }
    let (outcomes, current) = tokio::join!(biased; attempt(cx, request, manner, &image), cx.broker.cluster.catch_up());
    let Ok(current) = current else {
        let unconfirmed = if manner.by_id { Ok(()) } else { Err(ErrorCode::CoordinatorNotAvailable) };
        return outcomes.into_iter().map(|outcome| outcome.and(unconfirmed)).collect();
    };
    let shape = |image, named| topic(manner, image, named).map(|topic| (topic.id, topic.partitions.len()));
    if request.topics.iter().all(|named| shape(&image, named) == shape(&current, named)) {
        return outcomes;
    }
    cx.broker.replicas.reach(&current).await;
    attempt(cx, request, manner, &current).await
}

async fn attempt(
    cx: &Context,
    request: &OffsetCommitRequest,
    manner: Manner<'_>,
    image: &Image,
) -> Vec<Result<(), ErrorCode>> {
    let retention = u64::try_from(request.retention_time_ms).ok().map(Duration::from_millis);
    let mut checked = Vec::new();
    for named in &request.topics {
        let topic = topic(manner, image, named);
        checked.extend(named.partitions.iter().map(|partition| check(cx, topic?, partition, retention)));
    }
    let stored = store(cx, request, manner, checked.iter().flatten().copied().collect()).await;
    checked.into_iter().map(|commit| commit.and(stored)).collect()
}

fn topic<'a>(manner: Manner, image: &'a Image, named: &OffsetCommitRequestTopic) -> Result<&'a Topic, ErrorCode> {
    if manner.by_id {
        image.topic(TopicId(named.topic_id)).ok_or(ErrorCode::UnknownTopicId)
    } else {
        image.topic_named(&named.name).ok_or(ErrorCode::UnknownTopicOrPartition)
    }
}

fn is_known(manner: Manner, image: &Image, named: &OffsetCommitRequestTopic) -> bool {
    let has_all = |topic: &Topic| named.partitions.iter().all(|sent| topic.partition(sent.partition_index).is_some());
    topic(manner, image, named).is_ok_and(has_all)
}

fn check<'a>(
    cx: &Context,
    topic: &'a Topic,
    sent: &'a OffsetCommitRequestPartition,
    retention: Option<Duration>,
) -> Result<Commit<'a>, ErrorCode> {
    topic.partition(sent.partition_index).ok_or(ErrorCode::UnknownTopicOrPartition)?;
    let metadata = sent.committed_metadata.as_deref().unwrap_or_default();
    if metadata.len() > cx.broker.settings.offset_metadata_max_bytes {
        return Err(ErrorCode::OffsetMetadataTooLarge);
    }
    Ok(Commit {
        topic: &topic.name,
        topic_id: topic.id,
        partition: sent.partition_index,
        offset: Offset(sent.committed_offset),
        leader_epoch: LeaderEpoch::from_wire(sent.committed_leader_epoch),
        metadata,
        retention,
    })
}

async fn store(
    cx: &Context,
    request: &OffsetCommitRequest,
    manner: Manner<'_>,
    commits: Vec<Commit<'_>>,
) -> Result<(), ErrorCode> {
    if commits.is_empty() {
        return Ok(());
    }
    let who = Identity { member_id: &request.member_id, instance_id: request.group_instance_id.as_deref() };
    if let Some(transaction) = manner.transaction {
        return transaction.store(cx, &request.group_id, (who, request.generation_id_or_member_epoch), &commits).await;
    }
    let generation = request.generation_id_or_member_epoch;
    match cx.broker.groups.commit(&request.group_id, who, generation, cx.version >= 9, &commits).await {
        Err(ErrorCode::GroupIdNotFound) if cx.version < 9 => Err(ErrorCode::IllegalGeneration),
        outcome => outcome,
    }
}
