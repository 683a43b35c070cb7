//! InitProducerId: a new id for an idempotent producer, from any node.

use sortie_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use sortie_protocol::{ErrorCode, ProducerId};

use super::Context;

pub(super) async fn handle(cx: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let response = InitProducerIdResponse::default();
    match issue(cx, &request).await {
        Ok(id) => response.with_producer_id(id.0.into()).with_producer_epoch(0),
        Err(code) => response.with_error_code(code.code()).with_producer_id((-1).into()).with_producer_epoch(-1),
    }
}

async fn issue(cx: &Context, request: &InitProducerIdRequest) -> Result<ProducerId, ErrorCode> {
    // From v3 a producer may name its old id and epoch: both or neither. Without a transaction it gets a new id anyway.
    if (request.producer_id.0 == -1) != (request.producer_epoch == -1) {
        return Err(ErrorCode::InvalidRequest);
    }
    match &request.transactional_id {
        Some(id) if id.is_empty() => Err(ErrorCode::InvalidRequest),
        // There are no transactions. librdkafka gives up at once on this code, and would retry a more general one.
        Some(_) => Err(ErrorCode::TransactionalIdAuthorizationFailed),
        // Kafka's answer while it waits for a block of ids, which every client retries.
        None => cx.broker.cluster.new_producer_id().await.map_err(|_| ErrorCode::CoordinatorLoadInProgress),
    }
}
