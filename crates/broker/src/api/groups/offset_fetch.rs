//! OffsetFetch: a group's committed offsets, or -1 where it has none.
//!
//! From v2 a null list of topics means all, and errors have a field of their own. v7 adds `require_stable`, v8 takes
//! a list of groups, v9 names the member of a consumer group and v10 names topics by id. Older requests are answered as
//! a list of one group.

use std::collections::{BTreeMap, BTreeSet};

use futures_util::{StreamExt, stream};
use sortie_coordinator::{Committed, Offsets};
use sortie_metadata::{Image, Topic};
use sortie_protocol::messages::offset_fetch_request::{OffsetFetchRequestGroup, OffsetFetchRequestTopics};
use sortie_protocol::messages::offset_fetch_response::{
    OffsetFetchResponseGroup, OffsetFetchResponsePartition, OffsetFetchResponsePartitions, OffsetFetchResponseTopic,
    OffsetFetchResponseTopics,
};
use sortie_protocol::messages::{OffsetFetchRequest, OffsetFetchResponse, TopicName};
use sortie_protocol::{ErrorCode, LeaderEpoch, TopicId};

use super::{Context, metadata};

const GROUPS_AT_ONCE: usize = 64;

pub(super) async fn handle(cx: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    // If a topic has just been created again through another node, its name must not lead to the old offsets (C4).
    metadata::catch_up(cx).await;
    if cx.version < 8 {
        return single(cx, request).await;
    }
    // Repeats are dropped, here and among partitions, or a small request could ask for a huge answer.
    let mut seen = BTreeSet::new();
    let groups = request.groups.into_iter().filter(move |group| seen.insert(group.group_id.clone()));
    let answers = stream::iter(groups).map(|group| fetch(cx, group, request.require_stable)).buffered(GROUPS_AT_ONCE);
    OffsetFetchResponse::default().with_groups(answers.collect().await)
}

async fn single(cx: &Context, request: OffsetFetchRequest) -> OffsetFetchResponse {
    let wanted = request.topics.map(|topics| {
        let topics = topics.into_iter().map(|topic| {
            OffsetFetchRequestTopics::default().with_name(topic.name).with_partition_indexes(topic.partition_indexes)
        });
        topics.collect()
    });
    let group = OffsetFetchRequestGroup::default().with_group_id(request.group_id).with_topics(wanted);
    let answer = fetch(cx, group, request.require_stable).await;
    let topics = answer.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.into_iter().map(|partition| {
            OffsetFetchResponsePartition::default()
                .with_partition_index(partition.partition_index)
                .with_committed_offset(partition.committed_offset)
                .with_committed_leader_epoch(partition.committed_leader_epoch)
                .with_metadata(partition.metadata)
                .with_error_code(partition.error_code)
        });
        OffsetFetchResponseTopic::default().with_name(topic.name).with_partitions(partitions.collect())
    });
    OffsetFetchResponse::default().with_topics(topics.collect()).with_error_code(answer.error_code)
}

async fn fetch(cx: &Context, group: OffsetFetchRequestGroup, stable: bool) -> OffsetFetchResponseGroup {
    let member = (group.member_id.as_deref(), group.member_epoch);
    let found = cx.broker.groups.offsets(&group.group_id, member, stable, |offsets| {
        let image = cx.broker.replicas.image();
        let answer = |topic: &str, index, committed: Option<&Committed>| {
            let is_unstable = stable && offsets.is_pending(topic, index);
            if is_unstable { failed(index, ErrorCode::UnstableOffsetCommit) } else { partition(index, committed) }
        };
        match &group.topics {
            None => all(&image, offsets, answer),
            Some(wanted) => each(wanted, |named, index| match topic(cx, &image, named) {
                Some(topic) => answer(&topic.name, index, offsets.get(&topic.name, topic.id, index)),
                None if cx.version >= 10 => failed(index, ErrorCode::UnknownTopicId),
                None => partition(index, None),
            }),
        }
    });
    let answer = OffsetFetchResponseGroup::default().with_group_id(group.group_id.clone());
    match found.await {
        Ok(topics) => answer.with_topics(topics),
        Err(error) if cx.version >= 2 => answer.with_error_code(error.code()),
        Err(error) => answer.with_topics(each(&group.topics.unwrap_or_default(), |_, index| failed(index, error))),
    }
}

fn all(
    image: &Image,
    offsets: &Offsets,
    answer: impl Fn(&str, i32, Option<&Committed>) -> OffsetFetchResponsePartitions,
) -> Vec<OffsetFetchResponseTopics> {
    let topics = offsets.topics().filter_map(|(name, offsets)| {
        let id = image.topic_named(name)?.id;
        let partitions = offsets.of(id).map(|(index, committed)| answer(name, index, Some(committed)));
        let topic = OffsetFetchResponseTopics::default().with_name(TopicName(name.to_owned().into()));
        Some(topic.with_topic_id(id.0).with_partitions(partitions.collect()))
    });
    topics.filter(|topic| !topic.partitions.is_empty()).collect()
}

fn each(
    wanted: &[OffsetFetchRequestTopics],
    answer: impl Fn(&OffsetFetchRequestTopics, i32) -> OffsetFetchResponsePartitions,
) -> Vec<OffsetFetchResponseTopics> {
    let mut seen = BTreeMap::<_, BTreeSet<i32>>::new();
    let topics = wanted.iter().map(|named| {
        let seen = seen.entry((&named.name, named.topic_id)).or_default();
        let indexes = named.partition_indexes.iter().filter(|&&index| seen.insert(index));
        OffsetFetchResponseTopics::default()
            .with_name(named.name.clone())
            .with_topic_id(named.topic_id)
            .with_partitions(indexes.map(|&index| answer(named, index)).collect())
    });
    topics.collect()
}

fn topic<'a>(cx: &Context, image: &'a Image, named: &OffsetFetchRequestTopics) -> Option<&'a Topic> {
    if cx.version >= 10 { image.topic(TopicId(named.topic_id)) } else { image.topic_named(&named.name) }
}

fn partition(index: i32, committed: Option<&Committed>) -> OffsetFetchResponsePartitions {
    let answer = OffsetFetchResponsePartitions::default().with_partition_index(index);
    let Some(committed) = committed else { return answer.with_committed_offset(-1) };
    answer
        .with_committed_offset(committed.offset.0)
        .with_committed_leader_epoch(LeaderEpoch::to_wire(committed.leader_epoch))
        .with_metadata(Some(committed.metadata.to_string().into()))
}

fn failed(index: i32, error: ErrorCode) -> OffsetFetchResponsePartitions {
    partition(index, None).with_error_code(error.code())
}
