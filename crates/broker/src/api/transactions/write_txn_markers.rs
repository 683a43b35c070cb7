//! WriteTxnMarkers: ends a transaction in the named partitions alone, as `kafka-transactions abort` does. Coordinators send
//! their own markers over the peer port.
//!
//! v2 says whether the marker's epoch is above its transaction's.

use futures_util::{StreamExt, stream};
use sortie_metadata::{Image, TRANSACTIONS_TOPIC};
use sortie_protocol::batch::{Marker, Outcome};
use sortie_protocol::messages::write_txn_markers_request::WritableTxnMarker;
use sortie_protocol::messages::write_txn_markers_response::{
    WritableTxnMarkerPartitionResult, WritableTxnMarkerResult, WritableTxnMarkerTopicResult,
};
use sortie_protocol::messages::{WriteTxnMarkersRequest, WriteTxnMarkersResponse};
use sortie_protocol::{ErrorCode, PartitionId, ProducerEpoch, ProducerId};

use super::Context;

const AT_ONCE: usize = 256;

pub(super) async fn handle(cx: &Context, request: WriteTxnMarkersRequest) -> WriteTxnMarkersResponse {
    let mut response = WriteTxnMarkersResponse::default();
    for sent in &request.markers {
        let mut result = WritableTxnMarkerResult::default().with_producer_id(sent.producer_id);
        for topic in &sent.topics {
            let writes = stream::iter(topic.partition_indexes.clone()).map(|index| async move {
                let code = write(cx, sent, &topic.name, index).await.err().map_or(0, |error| error.code());
                WritableTxnMarkerPartitionResult::default().with_partition_index(index).with_error_code(code)
            });
            let answer = WritableTxnMarkerTopicResult::default().with_name(topic.name.clone());
            result.topics.push(answer.with_partitions(writes.buffered(AT_ONCE).collect().await));
        }
        response.markers.push(result);
    }
    response
}

async fn write(cx: &Context, sent: &WritableTxnMarker, topic: &str, index: i32) -> Result<(), ErrorCode> {
    let partition = target(&cx.broker.replicas.image(), topic, index).ok_or(ErrorCode::UnknownTopicOrPartition)?;
    let marker = Marker {
        producer: ProducerId::from_wire(sent.producer_id.0).ok_or(ErrorCode::InvalidRequest)?,
        epoch: ProducerEpoch::from_wire(sent.producer_epoch).ok_or(ErrorCode::InvalidProducerEpoch)?,
        coordinator_epoch: sent.coordinator_epoch,
        outcome: Outcome::from_wire(sent.transaction_result),
    };
    cx.broker.transactions.write_marker(partition, marker, sent.transaction_version >= 2).await
}

/// The partition, if it exists and can take markers. Only its coordinator writes to the topic of transactions.
pub(super) fn target(image: &Image, topic: &str, index: i32) -> Option<PartitionId> {
    let topic = image.topic_named(topic).filter(|topic| topic.name != TRANSACTIONS_TOPIC)?;
    topic.partition(index).map(|_| PartitionId { topic: topic.id, index })
}
