//! CreateTopics. The controller judges names, counts, placement and settings; this checks the request's own shape.
//!
//! From v4, -1 asks for the default count or factor. v5 answers with the values in force, and v7 with the id.

use std::collections::BTreeMap;
use std::time::Duration;

use sortie_cluster::{CreatedTopic, NewTopic};
use sortie_host::Instant;
use sortie_protocol::messages::create_topics_request::CreatableTopic;
use sortie_protocol::messages::create_topics_response::{CreatableTopicConfigs, CreatableTopicResult};
use sortie_protocol::messages::{CreateTopicsRequest, CreateTopicsResponse};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, Uuid};

use super::Context;

/// For a request that sets no timeout. librdkafka means by that "start the work, and do not wait for it".
const DEFAULT_WAIT: Duration = Duration::from_secs(5);
/// A request holds its memory while it waits, even if its client has gone.
const LONGEST_WAIT: Duration = Duration::from_secs(60);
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
    let accepted: Vec<_> = topics.iter().flatten().cloned().collect();
    let outcomes = if accepted.is_empty() {
        Vec::new()
    } else {
        cx.broker.cluster.create_topics(accepted, validate_only, deadline).await
    };
    take_effect(cx).await;
    let mut outcomes = outcomes.into_iter();
    topics.into_iter().map(|topic| topic.and_then(|_| outcomes.next().expect("an outcome for each topic"))).collect()
}

/// Waits until handlers see what the controller has just done, because clients ask about it straight away.
pub(super) async fn take_effect(cx: &Context) {
    let image = cx.broker.cluster.images().borrow().clone();
    cx.broker.replicas.reach(&image).await;
}

pub(super) fn deadline(cx: &Context, timeout_ms: i32) -> Instant {
    let wait = if timeout_ms > 0 { Duration::from_millis(timeout_ms as u64) } else { DEFAULT_WAIT };
    cx.broker.host.now() + wait.min(LONGEST_WAIT)
}

/// The first item with each key, and an error for it if there were more.
pub(super) fn once_each<'a, T, K: Ord>(items: &'a [T], key: impl Fn(&'a T) -> K) -> Vec<(&'a T, Result<(), ApiError>)> {
    let mut counts = BTreeMap::<K, usize>::new();
    items.iter().for_each(|item| *counts.entry(key(item)).or_default() += 1);
    let twice = || ApiError::new(ErrorCode::InvalidRequest, "the request names this topic more than once");
    items
        .iter()
        .filter_map(|it| Some((it, if counts.remove(&key(it))? == 1 { Ok(()) } else { Err(twice()) })))
        .collect()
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
    let settings = cx.broker.settings.topic_defaults.with(&overrides)?.describe(&overrides, created.min_insync);
    let configs = settings.into_iter().map(|setting| {
        CreatableTopicConfigs::default()
            .with_name(setting.name.into())
            .with_value(Some(setting.value.into()))
            .with_config_source(setting.source as i8)
    });
    Ok(CreatableTopicResult::default()
        .with_error_message(None)
        .with_topic_id(created.id.map_or(Uuid::nil(), |id| id.0))
        .with_num_partitions(created.partitions)
        .with_replication_factor(created.factor)
        .with_configs(Some(configs.collect())))
}
