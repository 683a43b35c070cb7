//! ListOffsets: the ends of a log, or the first record from a time on.

use std::collections::BTreeMap;

use futures_util::{StreamExt, stream};
use sortie_protocol::messages::list_offsets_request::ListOffsetsPartition;
use sortie_protocol::messages::list_offsets_response::{ListOffsetsPartitionResponse, ListOffsetsTopicResponse};
use sortie_protocol::messages::{ListOffsetsRequest, ListOffsetsResponse};
use sortie_protocol::{ErrorCode, LeaderEpoch, Offset, Timestamp};
use sortie_replica::Isolation;

use super::Context;

const LATEST: i64 = -1;
const EARLIEST: i64 = -2;
const MAX_TIMESTAMP: i64 = -3;
const EARLIEST_LOCAL: i64 = -4;
const LATEST_TIERED: i64 = -5;
const EARLIEST_PENDING_UPLOAD: i64 = -6;
/// Partitions that are looked up together share the round trip that confirms their leadership.
const AT_ONCE: usize = 1024;

pub(super) async fn handle(cx: &Context, request: ListOffsetsRequest) -> ListOffsetsResponse {
    let wanted =
        || request.topics.iter().flat_map(|topic| topic.partitions.iter().map(|partition| (&topic.name, partition)));
    let mut times_listed = BTreeMap::<_, usize>::new();
    wanted().for_each(|(topic, partition)| *times_listed.entry((topic, partition.partition_index)).or_default() += 1);
    let isolation = Isolation::from_wire(request.isolation_level);
    let answers: Vec<_> = wanted()
        .map(|(topic, partition)| {
            answer(cx, isolation, topic, partition, times_listed[&(topic, partition.partition_index)])
        })
        .collect();
    let mut answers = stream::iter(answers).buffered(AT_ONCE).collect::<Vec<_>>().await.into_iter();
    let topics = request.topics.iter().map(|topic| {
        let partitions = answers.by_ref().take(topic.partitions.len()).collect();
        ListOffsetsTopicResponse::default().with_name(topic.name.clone()).with_partitions(partitions)
    });
    ListOffsetsResponse::default().with_topics(topics.collect())
}

async fn answer(
    cx: &Context,
    isolation: Isolation,
    topic: &str,
    wanted: &ListOffsetsPartition,
    times_listed: usize,
) -> ListOffsetsPartitionResponse {
    let response = ListOffsetsPartitionResponse::default().with_partition_index(wanted.partition_index);
    let found = if times_listed > 1 {
        Err(ErrorCode::InvalidRequest)
    } else {
        Box::pin(find(cx, isolation, topic, wanted)).await
    };
    match found {
        Ok(None) => response,
        Ok(Some((offset, timestamp, epoch))) => {
            let epoch = LeaderEpoch::to_wire(epoch.filter(|_| cx.version >= 4));
            response.with_offset(offset.0).with_timestamp(timestamp.0).with_leader_epoch(epoch)
        }
        Err(ErrorCode::OffsetNotAvailable) if cx.version < 5 => {
            response.with_error_code(ErrorCode::LeaderNotAvailable.code())
        }
        Err(code) => response.with_error_code(code.code()),
    }
}

async fn find(
    cx: &Context,
    isolation: Isolation,
    topic: &str,
    wanted: &ListOffsetsPartition,
) -> Result<Option<(Offset, Timestamp, Option<LeaderEpoch>)>, ErrorCode> {
    let since_version = match wanted.timestamp {
        EARLIEST.. => 1,
        MAX_TIMESTAMP => 7,
        EARLIEST_LOCAL => 8,
        LATEST_TIERED => 9,
        EARLIEST_PENDING_UPLOAD => 11,
        _ => i16::MAX,
    };
    if cx.version < since_version {
        return Err(ErrorCode::UnsupportedVersion);
    }
    let partition = cx.partition(topic, wanted.partition_index)?;
    let bounds = partition.bounds(LeaderEpoch::from_wire(wanted.current_leader_epoch))?;
    let time = match wanted.timestamp {
        EARLIEST | EARLIEST_LOCAL => {
            return Ok(Some((bounds.start, Timestamp(-1), partition.epoch_at(bounds, bounds.start))));
        }
        LATEST_TIERED | EARLIEST_PENDING_UPLOAD => return Ok(None),
        LATEST | MAX_TIMESTAMP => None,
        time => Some(Timestamp(time)),
    };
    let search = async |bounds| {
        let found = partition.find_time(bounds, isolation, time).await?;
        Ok(found.map(|(offset, timestamp)| (offset, timestamp, partition.epoch_at(bounds, offset))))
    };
    if time.is_some()
        && let Some(found) = search(bounds).await?
    {
        return Ok(Some(found));
    }

    // Any other answer says where the log ends, which must never go back (R6, R14).
    partition.confirm_leadership(bounds.leader_epoch).await?;
    let bounds = Some(partition.bounds(Some(bounds.leader_epoch))?)
        .filter(|bounds| bounds.settled)
        .ok_or(ErrorCode::OffsetNotAvailable)?;
    match wanted.timestamp {
        LATEST => Ok(Some((bounds.visible_end(isolation), Timestamp(-1), Some(bounds.leader_epoch)))),
        _ => search(bounds).await,
    }
}
