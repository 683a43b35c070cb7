//! DeleteTopics: by name, or from v6 by name or by id.

use std::collections::BTreeMap;

use sortie_metadata::{Image, Topic};
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_protocol::messages::delete_topics_response::DeletableTopicResult;
use sortie_protocol::messages::{DeleteTopicsRequest, DeleteTopicsResponse, TopicName};
use sortie_protocol::{ApiError, ErrorCode, TopicId};

use super::Context;
use super::changes::{current_image, deadline, once_each, take_effect, tally};

pub(super) async fn handle(cx: &Context, request: DeleteTopicsRequest) -> DeleteTopicsResponse {
    let deadline = deadline(cx, request.timeout_ms);
    let named = request.topic_names.into_iter().map(|name| DeleteTopicState::default().with_name(Some(name)));
    let wanted: Vec<_> = named.chain(request.topics).collect();
    let wanted = once_each(&wanted, |topic| (&topic.name, topic.topic_id));

    let image = current_image(cx, deadline).await;
    let found = wanted.iter().map(|(wanted, once)| find(image.as_ref().map_err(ApiError::clone)?, wanted, once));
    let found: Vec<_> = found.collect();

    let counts = tally(found.iter().flatten().map(|topic| topic.id));
    let ids = Vec::from_iter(counts.iter().filter(|(_, count)| **count == 1).map(|(&id, _)| id));
    let outcomes =
        BTreeMap::from_iter(ids.clone().into_iter().zip(cx.broker.cluster.delete_topics(ids, deadline).await));
    take_effect(cx).await;

    // A topic that was asked for both by name and by id gets one answer.
    let twice = || Err(ApiError::new(ErrorCode::InvalidRequest, "the request gives this topic by name and by id"));
    let is_answered = |wanted: &DeleteTopicState, topic: &Result<&Topic, _>| {
        wanted.name.is_some() || !topic.as_ref().is_ok_and(|topic| counts[&topic.id] > 1)
    };
    let results = wanted.iter().zip(found).filter(|((wanted, _), topic)| is_answered(wanted, topic));
    let results = results.map(|((wanted, _), topic)| {
        let (name, id) = match topic {
            Ok(topic) => (Some(TopicName(topic.name.clone().into())), topic.id.0),
            Err(_) => (wanted.name.clone(), wanted.topic_id),
        };
        let error = topic.and_then(|topic| outcomes.get(&topic.id).cloned().unwrap_or_else(twice)).err();
        DeletableTopicResult::default()
            .with_name(name)
            .with_topic_id(id)
            .with_error_code(error.as_ref().map_or(0, |error| code(wanted, error).code()))
            .with_error_message(error.map(|error| error.to_string().into()))
    });
    DeleteTopicsResponse::default().with_responses(results.collect())
}

fn find<'a>(image: &'a Image, wanted: &DeleteTopicState, once: &Result<(), ApiError>) -> Result<&'a Topic, ApiError> {
    once.clone()?;
    let topic = match (&wanted.name, wanted.topic_id.is_nil()) {
        (Some(name), true) => image.topic_named(name),
        (None, false) => image.topic(TopicId(wanted.topic_id)),
        _ => return Err(ApiError::new(ErrorCode::InvalidRequest, "give either the topic's name or its id")),
    };
    topic.ok_or(ApiError::new(ErrorCode::UnknownTopicId, "there is no such topic"))
}

/// A missing topic has one code when it was asked for by name, and another by id.
fn code(wanted: &DeleteTopicState, error: &ApiError) -> ErrorCode {
    match error.code() {
        ErrorCode::UnknownTopicId if wanted.name.is_some() => ErrorCode::UnknownTopicOrPartition,
        code => code,
    }
}
