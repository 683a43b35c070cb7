//! Requests about groups and their committed offsets.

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
}
