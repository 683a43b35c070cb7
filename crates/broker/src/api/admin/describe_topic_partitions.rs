//! DescribeTopicPartitions: the partitions of some or all topics, with their ELRs, in order of name and in pages.

use std::collections::BTreeSet;

use sortie_metadata::{Image, Partition, is_internal};
use sortie_protocol::messages::describe_topic_partitions_response::{
    Cursor, DescribeTopicPartitionsResponsePartition, DescribeTopicPartitionsResponseTopic,
};
use sortie_protocol::messages::{self, DescribeTopicPartitionsRequest, DescribeTopicPartitionsResponse, TopicName};
use sortie_protocol::{BrokerId, ErrorCode};

use super::Context;
use super::metadata::{TOPIC_OPERATIONS, catch_up, find_topic, is_offline};

/// The most partitions in one answer, as in Kafka by default.
const PAGE: i32 = 2000;

pub(super) async fn handle(cx: &Context, request: DescribeTopicPartitionsRequest) -> DescribeTopicPartitionsResponse {
    let named = BTreeSet::from_iter(request.topics.iter().map(|topic| topic.name.as_str()));
    let (first, first_index) =
        request.cursor.as_ref().map_or(("", 0), |it| (it.topic_name.as_str(), it.partition_index));
    if first_index < 0 || (request.cursor.is_some() && !named.is_empty() && !named.contains(first)) {
        let refused = |name| entry(name).with_error_code(ErrorCode::InvalidRequest.code()).with_is_internal(false);
        let topics = request.topics.iter().map(|topic| refused(&topic.name));
        return DescribeTopicPartitionsResponse::default().with_topics(topics.collect());
    }
    let current = catch_up(cx).await;
    let image = cx.broker.replicas.image();
    let all = named.is_empty().then(|| image.topics_from(first).map(|topic| topic.name.as_str()));
    let names = all.into_iter().flatten().chain(named.range(first..).copied());

    let mut response = DescribeTopicPartitionsResponse::default();
    let mut room = request.response_partition_limit.clamp(1, PAGE);
    let cursor =
        |name: &str, index| Some(Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index));
    for name in names {
        if room == 0 {
            return response.with_next_cursor(cursor(name, 0));
        }
        let described = entry(name).with_topic_authorized_operations(TOPIC_OPERATIONS);
        let topic = match find_topic(&image, name, current) {
            Ok(topic) => topic,
            Err(error) => {
                response.topics.push(described.with_error_code(error.code().code()));
                continue;
            }
        };
        let count = topic.partitions.len() as i32;
        let start = if name == first { first_index.min(count) } else { 0 };
        let end = count.min(start + room);
        let partitions =
            (start..end).map(|at| partition(&image, &topic.partitions[at as usize]).with_partition_index(at));
        response.topics.push(described.with_topic_id(topic.id.0).with_partitions(partitions.collect()));
        if end < count {
            return response.with_next_cursor(cursor(name, end));
        }
        room -= end - start;
    }
    response
}

fn topic_name(name: &str) -> TopicName {
    TopicName(name.to_owned().into())
}

fn entry(name: &str) -> DescribeTopicPartitionsResponseTopic {
    DescribeTopicPartitionsResponseTopic::default()
        .with_name(Some(topic_name(name)))
        .with_is_internal(is_internal(name))
}

fn partition(image: &Image, partition: &Partition) -> DescribeTopicPartitionsResponsePartition {
    let wire = |id: &BrokerId| messages::BrokerId(id.0);
    DescribeTopicPartitionsResponsePartition::default()
        .with_leader_id(BrokerId::to_wire(partition.leader).into())
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(partition.replicas.iter().map(wire).collect())
        .with_isr_nodes(partition.isr.iter().map(wire).collect())
        .with_eligible_leader_replicas(Some(partition.elr.iter().map(wire).collect()))
        // With no ELR left, every replica's log is compared, so there is no shorter list to remember.
        .with_last_known_elr(Some(Vec::new()))
        .with_offline_replicas(partition.replicas.iter().filter(|&&id| is_offline(image, id)).map(wire).collect())
}
