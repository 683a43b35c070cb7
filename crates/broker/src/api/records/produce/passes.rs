//! Gets the coordinator's word, in one question, for all of a request's batches that are in a transaction (T1).

use std::collections::BTreeMap;

use sortie_coordinator::Incarnation;
use sortie_protocol::batch::Header;
use sortie_protocol::messages::ProduceRequest;
use sortie_protocol::{ApiError, ErrorCode, PartitionId};
use sortie_replica::Pass;

use crate::api::Context;
use crate::api::transactions::refusal_of_write;

const FIRST_WITH_ABORTABLE: i16 = 11;
/// From here on a write adds its partition to the transaction.
const FIRST_TO_ENROL: i16 = 12;

/// `None` if the request names no transactional id.
#[derive(Default)]
pub(super) struct Passes(Option<BTreeMap<PartitionId, Result<Option<Pass>, ErrorCode>>>);

impl Passes {
    /// The batches of any but the first producer in the request get none.
    pub async fn ask(cx: &Context, id: &str, request: &ProduceRequest) -> Self {
        let (mut from, mut partitions) = (None, BTreeMap::new());
        for wanted in &request.topic_data {
            let Ok((topic, ..)) = super::target(cx, wanted, request.acks) else { continue };
            for data in &wanted.partition_data {
                let header = data.records.as_ref().and_then(|records| Header::parse(records).ok());
                let producer = header.filter(Header::is_transactional).and_then(|header| header.producer);
                if let Some((producer, partition)) = producer.zip(topic.partition(data.index).ok()) {
                    from.get_or_insert(Incarnation { id: producer.id, epoch: producer.epoch });
                    partitions.insert(partition.id(), partition.clone());
                }
            }
        }
        let Some(from) = from else { return Self(Some(BTreeMap::new())) };
        let asked = Vec::from_iter(partitions.values().map(|partition| &**partition));
        let passes = cx.broker.transactions.passes(id, from, &asked, cx.version >= FIRST_TO_ENROL).await;
        Self(Some(partitions.into_keys().zip(passes).collect()))
    }

    pub fn get(&self, batch: &Header, partition: PartitionId, version: i16) -> Result<Option<&Pass>, ApiError> {
        if !batch.is_transactional() {
            return Ok(None);
        }
        let Some(passes) = &self.0 else {
            let why = "the batch is in a transaction, but the request names no transactional id";
            return Err(ApiError::new(ErrorCode::TransactionalIdAuthorizationFailed, why));
        };
        match passes.get(&partition) {
            Some(Err(error)) => Err(explain(refusal_of_write(*error, version >= FIRST_WITH_ABORTABLE), version)),
            Some(Ok(pass)) => Ok(pass.as_ref()),
            None => Ok(None),
        }
    }
}

/// Every producer retries NOT_ENOUGH_REPLICAS, and none expects a coordinator's errors.
fn explain(error: ErrorCode, version: i16) -> ApiError {
    use ErrorCode::*;
    let (code, why) = match error {
        CoordinatorNotAvailable => (NotEnoughReplicas, "the transaction's coordinator cannot be reached"),
        ConcurrentTransactions => {
            (if version >= FIRST_TO_ENROL { error } else { NotEnoughReplicas }, "the last transaction is still ending")
        }
        InvalidTxnState | TransactionAbortable => {
            (error, "the partition is not in an open transaction of the producer")
        }
        InvalidProducerEpoch => (error, "the producer's transaction has timed out, or another producer has its id"),
        InvalidProducerIdMapping => (error, "the transactional id has expired, or does not have this producer id"),
        NotLeaderOrFollower => (error, "this node does not lead the partition"),
        _ => (error, "the transactional id is empty or too long"),
    };
    ApiError::new(code, why)
}
