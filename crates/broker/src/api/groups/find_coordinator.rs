//! FindCoordinator: the node that leads the partition of an internal topic which holds a group or a transactional id. The
//! first such request creates the topic.
//!
//! v1 adds the type of key, and v4 takes a list of keys.

use std::time::Duration;

use sortie_cluster::NewTopic;
use sortie_coordinator::partition_for;
use sortie_metadata::{Image, OFFSETS_TOPIC, TRANSACTIONS_TOPIC};
use sortie_protocol::messages::find_coordinator_response::Coordinator;
use sortie_protocol::messages::{FindCoordinatorRequest, FindCoordinatorResponse};
use sortie_protocol::{ApiError, ErrorCode, StrBytes};

use super::{Context, create_topics, metadata};

/// By the type of key.
const TOPICS: [&str; 2] = [OFFSETS_TOPIC, TRANSACTIONS_TOPIC];
const CREATION_WAIT: Duration = Duration::from_secs(2);

pub(super) async fn handle(cx: &Context, request: FindCoordinatorRequest) -> FindCoordinatorResponse {
    let topic = usize::try_from(request.key_type).ok().and_then(|kind| TOPICS.get(kind).copied());
    if let Some(topic) = topic {
        create_internal_topic(cx, topic).await;
    }
    let image = cx.broker.replicas.image();
    let answer = |key: StrBytes| {
        let found = find(cx, &image, topic, &key).unwrap_or_else(|error| {
            let failed = Coordinator::default().with_node_id((-1).into()).with_port(-1);
            failed.with_error_code(error.code().code()).with_error_message(Some(error.message.into_owned().into()))
        });
        found.with_key(key)
    };
    let response = FindCoordinatorResponse::default();
    if cx.version >= 4 {
        return response.with_coordinators(request.coordinator_keys.into_iter().map(answer).collect());
    }
    let Coordinator { node_id, host, port, error_code, error_message, .. } = answer(request.key);
    let response = response.with_error_code(error_code).with_error_message(error_message);
    response.with_node_id(node_id).with_host(host).with_port(port)
}

/// Waits briefly, to spare the client its back-off. If the topic is still missing then, the client asks again.
pub(in crate::api) async fn create_internal_topic(cx: &Context, name: &str) {
    let is_missing = || cx.broker.replicas.image().topic_named(name).is_none();
    if is_missing() {
        create_topics::create(cx, vec![Ok(NewTopic::internal(name))], false, cx.broker.host.now() + CREATION_WAIT)
            .await;
    }
    if is_missing() {
        metadata::catch_up(cx).await;
    }
}

fn find(cx: &Context, image: &Image, topic: Option<&str>, key: &str) -> Result<Coordinator, ApiError> {
    let name =
        topic.ok_or(ApiError::new(ErrorCode::InvalidRequest, "only groups and transactions have coordinators"))?;
    let partition = image.topic_named(name).and_then(|topic| image.partition(partition_for(key, topic)));
    let leader = partition.and_then(|partition| image.broker(partition.leader?)).ok_or_else(|| {
        ApiError::new(ErrorCode::CoordinatorNotAvailable, format!("the key's partition of {name} has no leader"))
    })?;
    let (host, port) = cx.endpoint_of(leader);
    Ok(Coordinator::default().with_node_id(leader.id.0.into()).with_host(host).with_port(port))
}
