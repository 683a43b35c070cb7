//! DescribeProducers: the producers that a replica remembers, and their open transactions. Followers answer too.

use sortie_cluster::check_topic_name;
use sortie_protocol::messages::describe_producers_response::{PartitionResponse, ProducerState, TopicResponse};
use sortie_protocol::messages::{DescribeProducersRequest, DescribeProducersResponse};
use sortie_protocol::{ApiError, ErrorCode, Offset};

use super::Context;

/// For one request, in which a partition may be named any number of times.
const MOST_PRODUCERS: usize = 1_000_000;

pub(super) async fn handle(cx: &Context, request: DescribeProducersRequest) -> DescribeProducersResponse {
    let mut listed = 0;
    let mut describe = |topic: &str, index| {
        let response = PartitionResponse::default().with_partition_index(index).with_error_message(None);
        let producers = if listed < MOST_PRODUCERS { producers(cx, topic, index) } else { Err(too_many()) };
        match producers.inspect(|producers| listed += producers.len()) {
            Ok(producers) => response.with_active_producers(producers),
            Err(error) => {
                response.with_error_code(error.code().code()).with_error_message(Some(error.to_string().into()))
            }
        }
    };
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partition_indexes.iter().map(|&index| describe(&topic.name, index)).collect();
        TopicResponse::default().with_name(topic.name).with_partitions(partitions)
    });
    DescribeProducersResponse::default().with_topics(topics.collect())
}

fn producers(cx: &Context, topic: &str, index: i32) -> Result<Vec<ProducerState>, ApiError> {
    check_topic_name(topic)?;
    let producers = cx.partition(topic, index)?.producers().into_iter().map(|producer| {
        ProducerState::default()
            .with_producer_id(producer.id.0.into())
            .with_producer_epoch(producer.epoch.0.into())
            .with_last_sequence(producer.last_sequence)
            .with_last_timestamp(producer.last_timestamp.0)
            .with_coordinator_epoch(producer.coordinator_epoch.unwrap_or(-1))
            .with_current_txn_start_offset(Offset::to_wire(producer.open_from))
    });
    Ok(producers.collect())
}

fn too_many() -> ApiError {
    let message = format!("the answer already lists {MOST_PRODUCERS} producers; ask for fewer partitions at a time");
    ApiError::new(ErrorCode::InvalidRequest, message)
}
