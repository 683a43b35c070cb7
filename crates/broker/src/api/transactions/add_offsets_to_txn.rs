//! AddOffsetsToTxn: under the older protocol, a producer names a group before it commits the group's offsets.

use sortie_coordinator::partition_for;
use sortie_metadata::OFFSETS_TOPIC;
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::{AddOffsetsToTxnRequest, AddOffsetsToTxnResponse};

use super::{Context, code, incarnation};
use crate::api::groups::create_internal_topic;

pub(super) async fn handle(cx: &Context, request: AddOffsetsToTxnRequest) -> AddOffsetsToTxnResponse {
    AddOffsetsToTxnResponse::default().with_error_code(code(cx, &add(cx, &request).await, 2))
}

async fn add(cx: &Context, request: &AddOffsetsToTxnRequest) -> Result<(), ErrorCode> {
    create_internal_topic(cx, OFFSETS_TOPIC).await;
    let image = cx.broker.replicas.image();
    let topic = image.topic_named(OFFSETS_TOPIC).ok_or(ErrorCode::CoordinatorNotAvailable)?;
    let from = incarnation(request.producer_id, request.producer_epoch);
    let partitions = [partition_for(&request.group_id, topic)];
    cx.broker.transactions.add(&request.transactional_id, from, &partitions, cx.connected_at).await
}
