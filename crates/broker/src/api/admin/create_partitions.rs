//! CreatePartitions: raises a topic's count. The controller judges the count and the placement.

use sortie_cluster::NewPartitions;
use sortie_metadata::Image;
use sortie_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use sortie_protocol::messages::create_partitions_response::CreatePartitionsTopicResult;
use sortie_protocol::messages::{CreatePartitionsRequest, CreatePartitionsResponse};
use sortie_protocol::{ApiError, BrokerId, ErrorCode};

use super::Context;
use super::changes::{current_image, deadline, on_the_wire, once_each, take_effect};

pub(super) async fn handle(cx: &Context, request: CreatePartitionsRequest) -> CreatePartitionsResponse {
    let deadline = deadline(cx, request.timeout_ms);
    let image = current_image(cx, deadline).await;
    let wanted = once_each(&request.topics, |topic| &topic.name);
    let topics = wanted.iter().map(|(topic, once)| once.clone().and(image.clone()).and_then(|it| growth(&it, topic)));
    let outcomes = cx.broker.cluster.create_partitions(topics.collect(), request.validate_only, deadline).await;
    take_effect(cx).await;
    let results = wanted.iter().zip(outcomes).map(|((topic, _), outcome)| {
        let (code, message) = on_the_wire(outcome.err());
        CreatePartitionsTopicResult::default()
            .with_name(topic.name.clone())
            .with_error_code(code)
            .with_error_message(message)
    });
    CreatePartitionsResponse::default().with_results(results.collect())
}

fn growth(image: &Image, wanted: &CreatePartitionsTopic) -> Result<NewPartitions, ApiError> {
    let unknown = || ApiError::new(ErrorCode::UnknownTopicOrPartition, "there is no such topic");
    let topic = image.topic_named(&wanted.name).ok_or_else(unknown)?;
    let replicas = |it: &CreatePartitionsAssignment| it.broker_ids.iter().map(|id| BrokerId(id.0)).collect();
    let assignments = wanted.assignments.as_ref().map(|assignments| assignments.iter().map(replicas).collect());
    Ok(NewPartitions { topic: topic.id, had: topic.partitions.len(), count: wanted.count, assignments })
}
