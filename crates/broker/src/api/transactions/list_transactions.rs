//! ListTransactions: the transactional ids that this node coordinates, filtered by state and producer id.
//!
//! v1 adds a filter by the time since the transaction began, and v2 one by a regular expression.

use std::collections::BTreeSet;

use sortie_coordinator::{Pattern, Phase, Transaction};
use sortie_protocol::messages::list_transactions_response::TransactionState;
use sortie_protocol::messages::{ListTransactionsRequest, ListTransactionsResponse, TransactionalId};
use sortie_protocol::{ErrorCode, Timestamp};

use super::Context;

pub(super) async fn handle(cx: &Context, request: ListTransactionsRequest) -> ListTransactionsResponse {
    let response = ListTransactionsResponse::default();
    let states = BTreeSet::from_iter(request.state_filters.iter().map(|state| state.as_str()));
    let producers = BTreeSet::from_iter(request.producer_id_filters.iter().map(|id| id.0));
    let pattern = request.transactional_id_pattern.as_deref().filter(|pattern| !pattern.is_empty());
    let Ok(pattern) = pattern.map(Pattern::new).transpose() else {
        return response.with_error_code(ErrorCode::InvalidRegularExpression.code());
    };
    let now = cx.broker.host.wall_ms();
    let show = |id: &str, transaction: &Transaction| {
        let age = now.saturating_sub(Timestamp::to_wire(transaction.started_at));
        let is_wanted = (states.is_empty() || states.contains(transaction.phase.name()))
            && (producers.is_empty() || producers.contains(&transaction.producer.id.0))
            && (request.duration_filter < 0 || age > request.duration_filter)
            && pattern.as_ref().is_none_or(|pattern| pattern.matches(id));
        is_wanted.then(|| {
            TransactionState::default()
                .with_transactional_id(TransactionalId(id.to_owned().into()))
                .with_producer_id(transaction.producer.id.0.into())
                .with_transaction_state(transaction.phase.name().into())
        })
    };
    let unknown = states.iter().filter(|state| !Phase::NAMES.contains(state)).map(|&state| state.to_owned().into());
    let response = response.with_unknown_state_filters(unknown.collect());
    match cx.broker.transactions.list(show).await {
        Ok(found) => response.with_transaction_states(found),
        Err(error) => response.with_error_code(error.code()),
    }
}
