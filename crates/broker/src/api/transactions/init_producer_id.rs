//! InitProducerId: a new id for an idempotent producer, from any node, or a new epoch for a transactional id, from its
//! coordinator.
//!
//! From v3 a producer may name the id and epoch that it had, and from v4 it knows PRODUCER_FENCED.

use std::time::Duration;

use sortie_coordinator::Incarnation;
use sortie_protocol::messages::{InitProducerIdRequest, InitProducerIdResponse};
use sortie_protocol::{ErrorCode, ProducerEpoch};

use super::{Context, code, incarnation};

pub(super) async fn handle(cx: &Context, request: InitProducerIdRequest) -> InitProducerIdResponse {
    let outcome = issue(cx, &request).await;
    let (id, epoch) = outcome.map_or((-1, -1), |issued| (issued.id.0, issued.epoch.0));
    let response = InitProducerIdResponse::default().with_error_code(code(cx, &outcome, 4));
    response.with_producer_id(id.into()).with_producer_epoch(epoch)
}

async fn issue(cx: &Context, request: &InitProducerIdRequest) -> Result<Incarnation, ErrorCode> {
    let transactions = &cx.broker.transactions;
    let known = match (request.producer_id.0, request.producer_epoch) {
        (-1, -1) => None,
        (-1, _) | (_, -1) => return Err(ErrorCode::InvalidRequest),
        _ => Some(incarnation(request.producer_id, request.producer_epoch)),
    };
    let Some(id) = &request.transactional_id else {
        return Ok(Incarnation { id: transactions.new_producer_id().await?, epoch: ProducerEpoch(0) });
    };
    let timeout = Duration::from_millis(request.transaction_timeout_ms.max(0) as u64);
    if !id.is_empty() && (timeout.is_zero() || timeout > cx.broker.settings.transaction_max_timeout) {
        return Err(ErrorCode::InvalidTransactionTimeout);
    }
    transactions.init(id, known, timeout).await
}
