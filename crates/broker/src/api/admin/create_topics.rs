//! CreateTopics. The controller judges names, counts, placement and settings; this checks the request's own shape.
//!
//! From v4, -1 asks for the default count or factor. v5 answers with the values in force, and v7 with the id.

use std::collections::BTreeMap;

use sortie_cluster::{CreatedTopic, NewTopic};
use sortie_host::Instant;
use sortie_protocol::messages::create_topics_request::CreatableTopic;
use sortie_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use sortie_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, Uuid};

use super::Context;
use super::changes::{deadline, once_each, take_effect};

/// As in Kafka. The answer lists every setting of every topic, so it is a hundred times the size of the request.
const MOST_TOPICS: usize = 10_000;

pub(super) async fn handle(cx: &Context, request: CreateTopicsRequest) -> CreateTopicsResponse {
    let wanted = once_each(&request.topics, |topic| &topic.name);
    let topics = wanted.iter().map(|(topic, once)| once.clone().and_then(|()| new_topic(topic))).collect();
    let outcomes = create(cx, topics, request.validate_only, deadline(cx, request.timeout_ms)).await;
    let results = wanted.iter().zip(outcomes).map(|((topic, _), outcome)| {
        let result = outcome.and_then(|created| describe(cx, topic, &created)).unwrap_or_else(|error| {
            CreatableTopicResult::default()
                .with_error_code(error.code().code())
                .with_error_message(Some(error.to_string().into()))
        });
        result.with_name(topic.name.clone())
    });
    CreateTopicsResponse::default().with_topics(results.collect())
}

/// Creates the topics that are not already refused, and returns once this node serves them. One outcome for each.
pub(in crate::api) async fn create(
    cx: &Context,
    topics: Vec<Result<NewTopic, ApiError>>,
    validate_only: bool,
    deadline: Instant,
) -> Vec<Result<CreatedTopic, ApiError>> {
    if topics.len() > MOST_TOPICS {
        let error = ApiError::new(ErrorCode::PolicyViolation, "one request may create at most 10,000 topics");
        return vec![Err(error); topics.len()];
    }
    let outcomes = cx.broker.cluster.create_topics(topics, validate_only, deadline).await;
    take_effect(cx).await;
    outcomes
}

fn new_topic(topic: &CreatableTopic) -> Result<NewTopic, ApiError> {
    let overrides = overrides(topic)?;
    let assignments = topic.assignments.iter().map(|assignment| {
        (assignment.partition_index, assignment.broker_ids.iter().map(|id| BrokerId(id.0)).collect())
    });
    Ok(NewTopic {
        name: topic.name.to_string(),
        partitions: Some(topic.num_partitions).filter(|&count| count != -1),
        factor: Some(topic.replication_factor).filter(|&factor| factor != -1),
        assignments: assignments.collect(),
        overrides,
    })
}

/// Of two values for one name the last counts, as in Kafka.
fn overrides(topic: &CreatableTopic) -> Result<BTreeMap<String, String>, ApiError> {
    let entries = topic.configs.iter().map(|config| match &config.value {
        Some(value) => Ok((config.name.to_string(), value.to_string())),
        None => Err(ApiError::new(ErrorCode::InvalidConfig, format!("{:.100} has no value", config.name.as_str()))),
    });
    entries.collect()
}

fn describe(cx: &Context, topic: &CreatableTopic, created: &CreatedTopic) -> Result<CreatableTopicResult, ApiError> {
    let overrides = overrides(topic)?;
    let image = cx.broker.replicas.image();
    let layers = image.configs().layers(&cx.broker.settings, Some(cx.broker.me.id));
    let settings = layers.describe_topic(&overrides, created.min_insync, &|_| true);
    // Kafka gives a topic's own values back as they were spelled.
    let configs = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(overrides.get(setting.name).cloned().or(setting.value).map(Into::into))
            .with_config_source(setting.source as i8)
    });
    Ok(CreatableTopicResult::default()
        .with_error_message(None)
        .with_topic_id(created.id.map_or(Uuid::nil(), |id| id.0))
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.factor)
        .with_configs(Some(configs.collect())))
}
