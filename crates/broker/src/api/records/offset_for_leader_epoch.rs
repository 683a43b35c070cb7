//! OffsetForLeaderEpoch: where an epoch ends, by which a consumer finds out that the log was truncated under it (R5).

use sortie_protocol::LeaderEpoch;
use sortie_protocol::messages::offset_for_leader_epoch_request::OffsetForLeaderPartition;
use sortie_protocol::messages::offset_for_leader_epoch_response::{EpochEndOffset, OffsetForLeaderTopicResult};
use sortie_protocol::messages::{OffsetForLeaderEpochRequest, OffsetForLeaderEpochResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: OffsetForLeaderEpochRequest) -> OffsetForLeaderEpochResponse {
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|wanted| answer(cx, &topic.topic, wanted)).collect();
        OffsetForLeaderTopicResult::default().with_topic(topic.topic).with_partitions(partitions)
    });
    OffsetForLeaderEpochResponse::default().with_topics(topics.collect())
}

fn answer(cx: &Context, topic: &str, wanted: &OffsetForLeaderPartition) -> EpochEndOffset {
    let current = LeaderEpoch::from_wire(wanted.current_leader_epoch);
    let found = cx
        .partition(topic, wanted.partition)
        .and_then(|partition| partition.end_of_epoch(current, LeaderEpoch(wanted.leader_epoch)));
    let response = EpochEndOffset::default().with_partition(wanted.partition);
    match found {
        Ok(Some((epoch, end))) if wanted.leader_epoch >= 0 => {
            response.with_leader_epoch(epoch.0).with_end_offset(end.0)
        }
        Ok(_) => response,
        Err(error) => response.with_error_code(error.code().code()),
    }
}
