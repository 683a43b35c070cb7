//! Requests about groups and their committed offsets.

mod consumer_group_describe;
mod consumer_group_heartbeat;
mod delete_groups;
mod describe_groups;
mod find_coordinator;
mod heartbeat;
mod join_group;
mod leave_group;
mod list_groups;
pub(super) mod offset_commit;
mod offset_delete;
mod offset_fetch;
mod sync_group;

use std::collections::{BTreeMap, BTreeSet};

use sortie_coordinator::Kind;
use sortie_protocol::messages::GroupId;
use sortie_protocol::wire::Encodable;
use sortie_protocol::{ErrorCode, PartitionId, StrBytes, TopicId};

pub(super) use self::find_coordinator::create_internal_topic;
use super::Context;
use super::admin::{create_topics, metadata};

/// A bit for each ACL operation on a group: read, delete, describe, describe and alter configs.
const GROUP_OPERATIONS: i32 = 0b1101_0100_1000;
/// A group that is named again is described again, as in Kafka, but a small request must not get a huge answer.
const REPEATED_BYTES: usize = 1 << 20;

requests! {
    offset_commit: OffsetCommitRequest, 2..=10;
    offset_fetch: OffsetFetchRequest, 1..=10;
    find_coordinator: FindCoordinatorRequest, 0..=6;
    join_group: JoinGroupRequest, 0..=9;
    heartbeat: HeartbeatRequest, 0..=4;
    leave_group: LeaveGroupRequest, 0..=5;
    sync_group: SyncGroupRequest, 0..=5;
    consumer_group_heartbeat: ConsumerGroupHeartbeatRequest, 0..=1;
    consumer_group_describe: ConsumerGroupDescribeRequest, 0..=1;
    describe_groups: DescribeGroupsRequest, 0..=6;
    list_groups: ListGroupsRequest, 0..=5;
    delete_groups: DeleteGroupsRequest, 0..=3;
    offset_delete: OffsetDeleteRequest, 0..=0;
}

/// Why a group cannot be described or deleted.
fn explain(error: ErrorCode, group: &str) -> Option<StrBytes> {
    match error {
        ErrorCode::GroupIdNotFound => Some(format!("Group {} not found.", shortened(group)).into()),
        ErrorCode::NonEmptyGroup => Some("The group is not empty.".into()),
        _ => None,
    }
}

/// Each of the two requests that describe groups finds only those of its own `kind`.
fn not_described(error: ErrorCode, group: &str, kind: Kind) -> (ErrorCode, Option<StrBytes>) {
    if error != ErrorCode::InconsistentGroupProtocol {
        return (error, explain(error, group));
    }
    (ErrorCode::GroupIdNotFound, Some(format!("Group {} is not a {} group.", shortened(group), kind.name()).into()))
}

fn shortened(group: &str) -> &str {
    &group[..group.floor_char_boundary(255)]
}

/// The answers in the order of the request.
fn as_named<T: Clone + Encodable>(cx: &Context, named: &[GroupId], answers: BTreeMap<&str, T>) -> Vec<T> {
    let (mut seen, mut repeated) = (BTreeSet::new(), 0);
    let groups = named.iter().filter_map(|id| {
        let answer = &answers[id.as_str()];
        if !seen.insert(id) {
            if repeated > REPEATED_BYTES {
                return None;
            }
            repeated += answer.compute_size(cx.version).unwrap_or(REPEATED_BYTES);
        }
        Some(answer.clone())
    });
    groups.collect()
}

/// The partitions must be in order.
fn by_topic(partitions: &[PartitionId]) -> impl Iterator<Item = (TopicId, Vec<i32>)> {
    let runs = partitions.chunk_by(|a, b| a.topic == b.topic);
    runs.map(|run| (run[0].topic, run.iter().map(|partition| partition.index).collect()))
}
