//! Requests about groups and their committed offsets.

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

use sortie_protocol::{ErrorCode, StrBytes};

pub(super) use self::find_coordinator::create_internal_topic;
use super::Context;
use super::admin::{create_topics, metadata};

requests! {
    offset_commit: OffsetCommitRequest, 2..=10;
    offset_fetch: OffsetFetchRequest, 1..=10;
    find_coordinator: FindCoordinatorRequest, 0..=6;
    join_group: JoinGroupRequest, 0..=9;
    heartbeat: HeartbeatRequest, 0..=4;
    leave_group: LeaveGroupRequest, 0..=5;
    sync_group: SyncGroupRequest, 0..=5;
    describe_groups: DescribeGroupsRequest, 0..=6;
    list_groups: ListGroupsRequest, 0..=5;
    delete_groups: DeleteGroupsRequest, 0..=3;
    offset_delete: OffsetDeleteRequest, 0..=0;
}

/// Why a group cannot be described or deleted.
fn explain(error: ErrorCode, group: &str) -> Option<StrBytes> {
    match error {
        ErrorCode::GroupIdNotFound => {
            Some(format!("Group {} not found.", &group[..group.floor_char_boundary(255)]).into())
        }
        ErrorCode::NonEmptyGroup => Some("The group is not empty.".into()),
        _ => None,
    }
}
