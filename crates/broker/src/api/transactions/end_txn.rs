//! EndTxn: commits or aborts. The answer comes once the decision is replicated, and the markers follow.
//!
//! v5 is version 2 of the protocol, and gives the producer a new epoch.

use sortie_protocol::batch::Outcome;
use sortie_protocol::messages::{EndTxnRequest, EndTxnResponse};

use super::{Context, code, incarnation};

pub(super) async fn handle(cx: &mut Context, request: EndTxnRequest) -> EndTxnResponse {
    let (id, transactions) = (&request.transactional_id, &cx.broker.transactions);
    let (from, outcome) =
        (incarnation(request.producer_id, request.producer_epoch), Outcome::from_wire(request.committed));
    let response = EndTxnResponse::default();
    if cx.version >= 5 {
        let next = transactions.end_with_epoch(id, from, outcome).await;
        let (id, epoch) = next.map_or((-1, -1), |next| (next.id.0, next.epoch.0));
        return response.with_error_code(code(cx, &next, 2)).with_producer_id(id.into()).with_producer_epoch(epoch);
    }
    let ended = transactions.end_in_epoch(id, from, outcome, cx.connected_at).await;
    let ended = ended.map_err(|error| cx.renew_if_superseded(error));
    response.with_error_code(code(cx, &ended, 2))
}
