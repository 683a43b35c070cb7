//! AddPartitionsToTxn: under the older protocol, a producer names each partition before it writes there.
//!
//! From v4 it is the request of Kafka's brokers, with a list of transactions, each of which may only be verified.

use sortie_metadata::Image;
use sortie_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use sortie_protocol::messages::add_partitions_to_txn_response::{
    AddPartitionsToTxnPartitionResult, AddPartitionsToTxnResult, AddPartitionsToTxnTopicResult,
};
use sortie_protocol::messages::{AddPartitionsToTxnRequest, AddPartitionsToTxnResponse};
use sortie_protocol::{ErrorCode, PartitionId};

use super::{Context, code, incarnation};
use crate::api::admin::metadata;

pub(super) async fn handle(cx: &Context, request: AddPartitionsToTxnRequest) -> AddPartitionsToTxnResponse {
    let mut response = AddPartitionsToTxnResponse::default();
    if cx.version < 4 {
        let transaction = AddPartitionsToTxnTransaction::default()
            .with_transactional_id(request.v3_and_below_transactional_id)
            .with_producer_id(request.v3_and_below_producer_id)
            .with_producer_epoch(request.v3_and_below_producer_epoch)
            .with_topics(request.v3_and_below_topics);
        return response.with_results_by_topic_v3_and_below(answer(cx, &transaction).await);
    }
    for transaction in request.transactions {
        let result = AddPartitionsToTxnResult::default().with_topic_results(answer(cx, &transaction).await);
        response.results_by_transaction.push(result.with_transactional_id(transaction.transactional_id));
    }
    response
}

async fn answer(cx: &Context, transaction: &AddPartitionsToTxnTransaction) -> Vec<AddPartitionsToTxnTopicResult> {
    let mut outcomes = add(cx, transaction).await.into_iter();
    let topics = transaction.topics.iter().map(|topic| {
        let results = topic.partitions.iter().zip(&mut outcomes).map(|(&index, outcome)| {
            let result = AddPartitionsToTxnPartitionResult::default().with_partition_index(index);
            result.with_partition_error_code(code(cx, &outcome, 2))
        });
        AddPartitionsToTxnTopicResult::default()
            .with_name(topic.name.clone())
            .with_results_by_partition(results.collect())
    });
    topics.collect()
}

/// Returns an outcome for each partition. If one is unknown, none is added.
async fn add(cx: &Context, transaction: &AddPartitionsToTxnTransaction) -> Vec<Result<(), ErrorCode>> {
    let mut found = find(&cx.broker.replicas.image(), &transaction.topics);
    if found.contains(&None) && metadata::catch_up(cx).await {
        found = find(&cx.broker.replicas.image(), &transaction.topics);
    }
    let Some(partitions) = found.iter().copied().collect::<Option<Vec<_>>>() else {
        let error = |id: Option<_>| id.map_or(ErrorCode::UnknownTopicOrPartition, |_| ErrorCode::OperationNotAttempted);
        return found.into_iter().map(|id| Err(error(id))).collect();
    };
    let (id, transactions) = (&transaction.transactional_id, &cx.broker.transactions);
    let from = incarnation(transaction.producer_id, transaction.producer_epoch);
    if !transaction.verify_only {
        return vec![transactions.add(id, from, &partitions, cx.connected_at).await; partitions.len()];
    }
    match transactions.verify(id, from, &partitions).await {
        Ok(included) => {
            included.into_iter().map(|it| it.then_some(()).ok_or(ErrorCode::TransactionAbortable)).collect()
        }
        Err(error) => vec![Err(error); partitions.len()],
    }
}

fn find(image: &Image, topics: &[AddPartitionsToTxnTopic]) -> Vec<Option<PartitionId>> {
    let named = topics.iter().flat_map(|topic| topic.partitions.iter().map(move |&index| (&topic.name, index)));
    named.map(|(topic, index)| super::write_txn_markers::target(image, topic, index)).collect()
}
