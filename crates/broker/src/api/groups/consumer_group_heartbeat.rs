//! ConsumerGroupHeartbeat: all that a member says under the consumer protocol (KIP-848).
//!
//! Epoch 0 joins, -1 leaves, and -2 is a static member that will be back. In v0 the coordinator may issue the member
//! id. v1 leaves that to the client, and adds subscriptions by regular expression.

use std::time::Duration;

use sortie_coordinator::{Beat, Identity};
use sortie_protocol::messages::consumer_group_heartbeat_response::{Assignment, TopicPartitions};
use sortie_protocol::messages::{ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse};
use sortie_protocol::{ApiError, ErrorCode, PartitionId, TopicId, Uuid};

use super::{Context, by_topic, metadata};

pub(super) async fn handle(cx: &mut Context, request: ConsumerGroupHeartbeatRequest) -> ConsumerGroupHeartbeatResponse {
    answer(cx, request).await.unwrap_or_else(|error| {
        ConsumerGroupHeartbeatResponse::default()
            .with_error_code(cx.renew_if_superseded(error.code()).code())
            .with_error_message(Some(error.message.into_owned().into()))
    })
}

async fn answer(
    cx: &Context,
    mut request: ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, ApiError> {
    check(cx, &request).map_err(|message| ApiError::new(ErrorCode::InvalidRequest, message))?;
    if request.member_epoch == 0 {
        if request.member_id.is_empty() {
            request.member_id = Uuid::from_bytes(cx.broker.host.random_bytes()).to_string().into();
        }
        // A topic may just have been created through another node.
        let image = cx.broker.replicas.image();
        let is_unknown = request.subscribed_topic_names.iter().flatten().any(|name| image.topic_named(name).is_none());
        if is_unknown || request.subscribed_topic_regex.as_ref().is_some_and(|pattern| !pattern.is_empty()) {
            metadata::catch_up(cx).await;
        }
    }
    let standing = cx.broker.groups.beat(&request.group_id, beat(cx, &request)).await?;
    let assignment = standing.assignment.map(|partitions| {
        let topics = by_topic(&partitions)
            .map(|(topic, indexes)| TopicPartitions::default().with_topic_id(topic.0).with_partitions(indexes));
        Assignment::default().with_topic_partitions(topics.collect())
    });
    Ok(ConsumerGroupHeartbeatResponse::default()
        .with_member_id(Some(request.member_id))
        .with_member_epoch(standing.epoch)
        .with_heartbeat_interval_ms(standing.interval.as_millis() as i32)
        .with_assignment(assignment))
}

fn check(cx: &Context, request: &ConsumerGroupHeartbeatRequest) -> Result<(), &'static str> {
    let is_blank = |text: &str| text.trim().is_empty();
    let epoch = request.member_epoch;
    let faults = [
        (is_blank(&request.member_id) && (cx.version >= 1 || epoch > 0 || epoch == -1), "the member id is empty"),
        (is_blank(&request.group_id), "the group id is empty"),
        (request.instance_id.as_deref().is_some_and(is_blank), "the instance id is empty"),
        (request.rack_id.as_deref().is_some_and(is_blank), "the rack is empty"),
        (epoch == 0 && request.rebalance_timeout_ms == -1, "a member that joins must give its rebalance timeout"),
        (
            epoch == 0 && request.topic_partitions.as_ref().is_none_or(|owned| !owned.is_empty()),
            "a member that joins must give an empty list of owned partitions",
        ),
        (
            epoch == 0 && request.subscribed_topic_names.is_none() && request.subscribed_topic_regex.is_none(),
            "a member that joins must give its topics or a regular expression",
        ),
        (epoch == -2 && request.instance_id.is_none(), "only a member with an instance id may leave in epoch -2"),
        (epoch < -2, "the member epoch is below -2"),
    ];
    faults.into_iter().find(|&(is_so, _)| is_so).map_or(Ok(()), |(_, message)| Err(message))
}

fn beat<'a>(cx: &'a Context, request: &'a ConsumerGroupHeartbeatRequest) -> Beat<'a> {
    let owned = request.topic_partitions.as_ref().map(|topics| {
        let partitions = topics.iter().flat_map(|owned| {
            owned.partitions.iter().map(|&index| PartitionId { topic: TopicId(owned.topic_id), index })
        });
        partitions.collect()
    });
    let rebalance_timeout_ms = Some(request.rebalance_timeout_ms).filter(|&ms| ms != -1);
    Beat {
        who: Identity { member_id: &request.member_id, instance_id: request.instance_id.as_deref() },
        epoch: request.member_epoch,
        client_id: cx.client_id.as_deref().unwrap_or_default(),
        client_host: cx.remote.ip(),
        connected_at: cx.connected_at,
        rack: request.rack_id.as_deref(),
        rebalance_timeout: rebalance_timeout_ms.map(|ms| Duration::from_millis(ms.max(0) as u64)),
        topics: request.subscribed_topic_names.as_ref().map(|names| names.iter().map(|name| name.as_str()).collect()),
        pattern: request.subscribed_topic_regex.as_deref(),
        assignor: request.server_assignor.as_deref(),
        owned,
    }
}
