//! DeleteRecords: moves the start of each named partition forward.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_util::{StreamExt, stream};
use sortie_host::Instant;
use sortie_protocol::messages::delete_records_response::{DeleteRecordsPartitionResult, DeleteRecordsTopicResult};
use sortie_protocol::messages::{DeleteRecordsRequest, DeleteRecordsResponse};
use sortie_protocol::{ErrorCode, Offset};

use super::Context;

/// Stands for the high watermark.
const ALL: i64 = -1;
/// With a timeout of zero Kafka still deletes, and answers with success where there is no follower to wait for.
const LEAST_WAIT: Duration = Duration::from_secs(1);
const MOST_WAIT: Duration = Duration::from_secs(300);
/// Partitions that are trimmed together share their syncs.
const AT_ONCE: usize = 4096;

pub(super) async fn handle(cx: &Context, request: DeleteRecordsRequest) -> DeleteRecordsResponse {
    let wait = Duration::from_millis(request.timeout_ms.max(0) as u64).clamp(LEAST_WAIT, MOST_WAIT);
    let deadline = cx.broker.host.now() + wait;
    // As in Kafka, the last mention of a partition counts.
    let mut wanted = BTreeMap::new();
    for topic in &request.topics {
        wanted.extend(topic.partitions.iter().map(|it| ((&topic.name, it.partition_index), it.offset)));
    }
    let trims = wanted.into_iter().map(|((topic, index), offset)| async move {
        let result = DeleteRecordsPartitionResult::default().with_partition_index(index);
        match Box::pin(delete(cx, topic, index, offset, deadline)).await {
            Ok(start) => (topic, result.with_low_watermark(start.0)),
            Err(code) => (topic, result.with_low_watermark(-1).with_error_code(code.code())),
        }
    });
    let results: Vec<_> = stream::iter(Vec::from_iter(trims)).buffered(AT_ONCE).collect().await;
    let topics = results.chunk_by(|a, b| a.0 == b.0).map(|results| {
        let partitions = results.iter().map(|(_, result)| result.clone()).collect();
        DeleteRecordsTopicResult::default().with_name(results[0].0.clone()).with_partitions(partitions)
    });
    DeleteRecordsResponse::default().with_topics(topics.collect())
}

async fn delete(cx: &Context, topic: &str, index: i32, offset: i64, deadline: Instant) -> Result<Offset, ErrorCode> {
    let topic = cx.topic(topic, None)?;
    let partition = topic.partition(index);
    if topic.is_internal
        && partition.as_ref().err().is_none_or(|error| error.code() != ErrorCode::UnknownTopicOrPartition)
    {
        return Err(ErrorCode::InvalidTopicException);
    }
    let partition = partition?;
    partition.bounds(None)?;
    if topic.config.cleanup.compact && !topic.config.cleanup.delete {
        return Err(ErrorCode::PolicyViolation);
    }
    if offset < ALL {
        return Err(ErrorCode::OffsetOutOfRange);
    }
    let deleted = cx.broker.host.timeout_at(deadline, partition.delete_before(Offset::from_wire(offset))).await;
    Ok(deleted.map_err(|_| ErrorCode::RequestTimedOut)??)
}
