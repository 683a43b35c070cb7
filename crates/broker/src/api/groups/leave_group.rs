//! LeaveGroup: removes members without waiting for their sessions to end.
//!
//! Before v3 it names one member. From then on it names any number, by member id, instance id or both.

use sortie_coordinator::Identity;
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::leave_group_response::MemberResponse;
use sortie_protocol::messages::{LeaveGroupRequest, LeaveGroupResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: LeaveGroupRequest) -> LeaveGroupResponse {
    let who: Vec<Identity> = if cx.version < 3 {
        vec![Identity { member_id: &request.member_id, instance_id: None }]
    } else {
        let members = request.members.iter();
        members.map(|it| Identity { member_id: &it.member_id, instance_id: it.group_instance_id.as_deref() }).collect()
    };
    let code = |outcome: Result<(), ErrorCode>| outcome.err().map_or(0, |error| error.code());
    let response = LeaveGroupResponse::default();
    match cx.broker.groups.leave(&request.group_id, &who).await {
        Err(error) => response.with_error_code(error.code()),
        Ok(outcomes) if cx.version < 3 => response.with_error_code(code(outcomes[0])),
        Ok(outcomes) => {
            let members = request.members.into_iter().zip(outcomes).map(|(member, outcome)| {
                MemberResponse::default()
                    .with_member_id(member.member_id)
                    .with_group_instance_id(member.group_instance_id)
                    .with_error_code(code(outcome))
            });
            response.with_members(members.collect())
        }
    }
}
