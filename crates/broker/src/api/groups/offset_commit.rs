//! OffsetCommit: stores a group's place in each named partition.
//!
//! v6 adds the leader epoch, v7 static members and v9 GROUP_ID_NOT_FOUND. v10 names topics by id. The retention time
//! of v2 to v4 is ignored: offsets do not expire.

use sortie_coordinator::{Commit, Identity};
use sortie_metadata::{Image, Topic};
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_commit_response::{OffsetCommitResponsePartition, OffsetCommitResponseTopic};
use sortie_protocol::messages::{OffsetCommitRequest, OffsetCommitResponse};
use sortie_protocol::{ErrorCode, LeaderEpoch, Offset, TopicId};

use super::{Context, metadata};

pub(super) async fn handle(cx: &Context, request: OffsetCommitRequest) -> OffsetCommitResponse {
    let mut image = cx.broker.replicas.image();
    // The topic may just have been created through another node.
    if request.topics.iter().any(|named| topic(cx, &image, named).is_err()) && metadata::catch_up(cx).await {
        image = cx.broker.replicas.image();
    }
    let mut checked = Vec::new();
    for named in &request.topics {
        let topic = topic(cx, &image, named);
        checked.extend(named.partitions.iter().map(|partition| check(cx, topic?, partition)));
    }
    let stored = store(cx, &request, checked.iter().flatten().copied().collect()).await;

    let mut errors = checked.into_iter().map(|commit| commit.and(stored).err());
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

fn topic<'a>(cx: &Context, image: &'a Image, named: &OffsetCommitRequestTopic) -> Result<&'a Topic, ErrorCode> {
    if cx.version >= 10 {
        image.topic(TopicId(named.topic_id)).ok_or(ErrorCode::UnknownTopicId)
    } else {
        image.topic_named(&named.name).ok_or(ErrorCode::UnknownTopicOrPartition)
    }
}

fn check<'a>(cx: &Context, topic: &'a Topic, sent: &'a OffsetCommitRequestPartition) -> Result<Commit<'a>, ErrorCode> {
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
    })
}

async fn store(cx: &Context, request: &OffsetCommitRequest, commits: Vec<Commit<'_>>) -> Result<(), ErrorCode> {
    if commits.is_empty() {
        return Ok(());
    }
    let who = Identity { member_id: &request.member_id, instance_id: request.group_instance_id.as_deref() };
    match cx.broker.groups.commit(&request.group_id, who, request.generation_id_or_member_epoch, &commits).await {
        Err(ErrorCode::GroupIdNotFound) if cx.version < 9 => Err(ErrorCode::IllegalGeneration),
        outcome => outcome,
    }
}
