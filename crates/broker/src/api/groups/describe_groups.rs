//! DescribeGroups: the state and members of each named group.
//!
//! v3 adds the authorized operations and v4 static members. A group that does not exist is `Dead`, and from v6 that is
//! also an error.

use std::collections::{BTreeMap, BTreeSet};

use sortie_coordinator::Description;
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::describe_groups_response::{DescribedGroup, DescribedGroupMember};
use sortie_protocol::messages::{DescribeGroupsRequest, DescribeGroupsResponse};
use sortie_protocol::wire::Encodable;

use super::{Context, explain};

/// A bit for each ACL operation on a group: read, delete, describe, describe and alter configs.
const GROUP_OPERATIONS: i32 = 0b1101_0100_1000;
/// A group that is named again is described again, as in Kafka, but a small request must not get a huge answer.
const REPEATED_BYTES: usize = 1 << 20;

pub(super) async fn handle(cx: &Context, request: DescribeGroupsRequest) -> DescribeGroupsResponse {
    let ids = Vec::from_iter(BTreeSet::from_iter(request.groups.iter().map(|id| id.as_str())));
    let outcomes = cx.broker.groups.describe(&ids).await;
    let answers = ids.iter().zip(outcomes).map(|(&id, outcome)| (id, answer(cx, id, outcome)));
    let answers = BTreeMap::from_iter(answers);

    let (mut seen, mut repeated) = (BTreeSet::new(), 0);
    let groups = request.groups.iter().filter_map(|id| {
        let answer = &answers[id.as_str()];
        if !seen.insert(id) {
            if repeated > REPEATED_BYTES {
                return None;
            }
            repeated += answer.compute_size(cx.version).unwrap_or(REPEATED_BYTES);
        }
        let mut answer = answer.clone().with_group_id(id.clone());
        if request.include_authorized_operations && answer.error_code == 0 {
            answer.authorized_operations = GROUP_OPERATIONS;
        }
        Some(answer)
    });
    DescribeGroupsResponse::default().with_groups(groups.collect())
}

fn answer(cx: &Context, id: &str, outcome: Result<Description, ErrorCode>) -> DescribedGroup {
    let failed = |error: ErrorCode| DescribedGroup::default().with_error_code(error.code());
    let group = match outcome {
        Ok(group) => group,
        Err(error @ ErrorCode::GroupIdNotFound) if cx.version >= 6 => {
            return failed(error).with_error_message(explain(error, id)).with_group_state("Dead".into());
        }
        Err(ErrorCode::GroupIdNotFound) => return DescribedGroup::default().with_group_state("Dead".into()),
        Err(error) => return failed(error),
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
