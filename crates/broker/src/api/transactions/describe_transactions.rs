//! DescribeTransactions: the state of transactional ids that this node coordinates.

use std::collections::BTreeSet;

use sortie_coordinator::Transaction;
use sortie_metadata::Image;
use sortie_protocol::Timestamp;
use sortie_protocol::messages::describe_transactions_response::{TopicData, TransactionState};
use sortie_protocol::messages::{DescribeTransactionsRequest, DescribeTransactionsResponse, TopicName};

use super::Context;

pub(super) async fn handle(cx: &Context, request: DescribeTransactionsRequest) -> DescribeTransactionsResponse {
    // Repeats are dropped, or a small request could ask for a huge answer.
    let (mut ids, mut seen) = (request.transactional_ids, BTreeSet::new());
    ids.retain(|id| seen.insert(id.clone()));
    let outcomes = cx.broker.transactions.describe(&Vec::from_iter(ids.iter().map(|id| id.as_str()))).await;
    let image = cx.broker.replicas.image();
    let states = ids.into_iter().zip(outcomes).map(|(id, outcome)| {
        let failed = |error: sortie_protocol::ErrorCode| TransactionState::default().with_error_code(error.code());
        outcome.map_or_else(failed, |transaction| describe(&image, transaction)).with_transactional_id(id)
    });
    DescribeTransactionsResponse::default().with_transaction_states(states.collect())
}

fn describe(image: &Image, transaction: Transaction) -> TransactionState {
    let topics = transaction.partitions.into_iter().filter_map(|(id, indexes)| {
        let name = TopicName(image.topic(id)?.name.clone().into());
        Some(TopicData::default().with_topic(name).with_partitions(indexes.into_iter().collect()))
    });
    TransactionState::default()
        .with_transaction_state(transaction.phase.name().into())
        .with_transaction_timeout_ms(transaction.timeout.as_millis() as i32)
        .with_transaction_start_time_ms(Timestamp::to_wire(transaction.started_at))
        .with_producer_id(transaction.producer.id.0.into())
        .with_producer_epoch(transaction.producer.epoch.0)
        .with_topics(topics.collect())
}
