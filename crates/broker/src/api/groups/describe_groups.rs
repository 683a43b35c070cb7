//! DescribeGroups: the state and members of each named classic group.
//!
//! v3 adds the authorized operations and v4 static members. A group that does not exist is `Dead`, and from v6 that is
//! also an error.

use std::collections::BTreeSet;

use sortie_coordinator::{Description, Kind};
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use sortie_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse, GroupId};

use super::{Context, GROUP_OPERATIONS, as_named, not_described};

pub(super) async fn handle(cx: &Context, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let ids = Vec::from_iter(BTreeSet::from_iter(request.groups.iter().map(|id| id.as_str())));
    let outcomes = cx.broker.groups.describe(&ids).await;
    let answers = ids.iter().zip(outcomes).map(|(&id, outcome)| {
        let mut answer = answer(cx, id, outcome).with_group_id(GroupId(id.to_owned().into()));
        if request.include_authorized_operations && answer.error_code == 0 {
            answer.authorized_operations = GROUP_OPERATIONS;
        }
        (id, answer)
    });
    DescribeGroupsResponse::default().with_groups(as_named(cx, &request.groups, answers.collect()))
}

fn answer(cx: &Context, id: &str, outcome: Result<Description, ErrorCode>) -> DescribedGroup {
    let failed = |error: ErrorCode| DescribedGroup::default().with_error_code(error.code());
    let group = match outcome.map_err(|error| not_described(error, id, Kind::Classic)) {
        Ok(group) => group,
        Err((error @ ErrorCode::GroupIdNotFound, message)) if cx.version >= 6 => {
            return failed(error).with_error_message(message).with_group_state("Dead".into());
        }
        Err((ErrorCode::GroupIdNotFound, _)) => return DescribedGroup::default().with_group_state("Dead".into()),
        Err((error, _)) => return failed(error),
    };
    let members = group.members.into_iter().map(|member| {
        DescribedGroupMember::default()
            .with_member_id(member.id.into())
            .with_group_instance_id(member.instance_id.map(Into::into))
            .with_client_id(member.client_id.into())
            .with_client_host(member.client_host.into())
            .with_member_metadata(member.metadata)
            .with_member_assignment(member.assignment)
    });
    DescribedGroup::default()
        .with_group_state(group.state.name().into())
        .with_protocol_type(group.protocol_type.into())
        .with_protocol_data(group.protocol.into())
        .with_members(members.collect())
}
