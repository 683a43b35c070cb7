//! ListGroups: the groups that this node coordinates. A client asks every node.
//!
//! v4 adds states and v5 types, each with a filter that ignores case.

use std::collections::BTreeSet;

use sortie_coordinator::{Kind, State};
use sortie_protocol::messages::list_groups_response::ListedGroup;
use sortie_protocol::messages::{GroupId, ListGroupsRequest, ListGroupsResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: ListGroupsRequest) -> ListGroupsResponse {
    let states = BTreeSet::from_iter(request.states_filter.iter().map(|state| state.trim().to_lowercase()));
    let types = &request.types_filter;
    let mut kinds = vec![Kind::Classic, Kind::Consumer];
    kinds.retain(|kind| types.is_empty() || types.iter().any(|wanted| wanted.eq_ignore_ascii_case(kind.name())));
    let wanted = |state: State| states.is_empty() || states.contains(&state.name().to_lowercase());
    match cx.broker.groups.list(wanted).await {
        Ok(groups) => {
            let groups = groups.into_iter().filter(|group| kinds.contains(&group.kind)).map(|group| {
                ListedGroup::default()
                    .with_group_id(GroupId(group.id.into()))
                    .with_protocol_type(group.protocol_type.into())
                    .with_group_state(group.state.name().into())
                    .with_group_type(group.kind.name().into())
            });
            ListGroupsResponse::default().with_groups(groups.collect())
        }
        Err(error) => ListGroupsResponse::default().with_error_code(error.code()),
    }
}
