//! OffsetDelete: deletes a group's offsets in the named partitions, unless its members read the topic.

use sortie_metadata::Image;
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::offset_delete_response::{OffsetDeleteResponsePartition, OffsetDeleteResponseTopic};
use sortie_protocol::messages::{OffsetDeleteRequest, OffsetDeleteResponse};

use super::{Context, metadata};

pub(super) async fn handle(cx: &Context, request: OffsetDeleteRequest) -> OffsetDeleteResponse {
    let mut named = Vec::new();
    for topic in &request.topics {
        named.extend(topic.partitions.iter().map(|partition| (topic.name.as_str(), partition.partition_index)));
    }
    let mut image = cx.broker.replicas.image();
    // It may just have been created through another node.
    if !named.iter().all(|&partition| exists(&image, partition)) && metadata::catch_up(cx).await {
        image = cx.broker.replicas.image();
    }
    named.retain(|&partition| exists(&image, partition));
    let mut outcomes = match cx.broker.groups.delete_offsets(&request.group_id, &named).await {
        Ok(outcomes) => outcomes.into_iter(),
        Err(error) => return OffsetDeleteResponse::default().with_error_code(error.code()),
    };
    let topics = request.topics.iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|partition| {
            let index = partition.partition_index;
            let outcome = if exists(&image, (&topic.name, index)) { outcomes.next() } else { None };
            let error = outcome.unwrap_or(Err(ErrorCode::UnknownTopicOrPartition)).err();
            OffsetDeleteResponsePartition::default()
                .with_partition_index(index)
                .with_error_code(error.map_or(0, |error| error.code()))
        });
        OffsetDeleteResponseTopic::default().with_name(topic.name.clone()).with_partitions(partitions.collect())
    });
    OffsetDeleteResponse::default().with_topics(topics.filter(|topic| !topic.partitions.is_empty()).collect())
}

fn exists(image: &Image, (topic, index): (&str, i32)) -> bool {
    image.topic_named(topic).is_some_and(|topic| topic.partition(index).is_some())
}
