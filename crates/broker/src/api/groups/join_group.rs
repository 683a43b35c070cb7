//! JoinGroup: enters a group's next generation, and waits for the other members to do the same.
//!
//! v1 adds the rebalance timeout, v4 MEMBER_ID_REQUIRED, v5 static members, v8 a reason and v9 `skip_assignment`.

use std::time::Duration;

use bytes::Bytes;
use sortie_coordinator::{Admission, Generation, Identity, Join, Protocol};
use sortie_protocol::messages::join_group_response::JoinGroupResponseMember;
use sortie_protocol::messages::{JoinGroupRequest, JoinGroupResponse};
use sortie_protocol::{ErrorCode, StrBytes, Uuid};

use super::Context;

pub(super) async fn handle(cx: &mut Context, request: JoinGroupRequest) -> JoinGroupResponse {
    let outcome = cx.broker.groups.join(&request.group_id, join(cx, &request)).await;
    let outcome = outcome.map_err(|error| cx.renew_if_superseded(error));
    let refuse = |error: ErrorCode, member_id: StrBytes| {
        JoinGroupResponse::default()
            .with_error_code(error.code())
            .with_member_id(member_id)
            .with_protocol_name((cx.version < 7).then(StrBytes::new))
    };
    match outcome {
        Ok(Admission::Joined(generation)) => joined(generation),
        Ok(Admission::IdRequired(id)) => refuse(ErrorCode::MemberIdRequired, id.into()),
        Err(error @ ErrorCode::GroupMaxSizeReached) => refuse(error, StrBytes::new()),
        Err(error) => refuse(error, request.member_id),
    }
}

fn join<'a>(cx: &'a Context, request: &'a JoinGroupRequest) -> Join<'a> {
    let millis = |ms: i32| Duration::from_millis(ms.max(0) as u64);
    let rebalance_timeout_ms = if cx.version == 0 { request.session_timeout_ms } else { request.rebalance_timeout_ms };
    let protocols = request.protocols.iter().map(|protocol| Protocol {
        name: protocol.name.to_string(),
        metadata: Bytes::copy_from_slice(&protocol.metadata),
    });
    Join {
        who: Identity { member_id: &request.member_id, instance_id: request.group_instance_id.as_deref() },
        client_id: cx.client_id.as_deref().unwrap_or_default(),
        client_host: cx.remote.ip(),
        connected_at: cx.connected_at,
        session_timeout: millis(request.session_timeout_ms),
        rebalance_timeout: millis(rebalance_timeout_ms),
        protocol_type: &request.protocol_type,
        protocols: protocols.collect(),
        nonce: Uuid::from_bytes(cx.broker.host.random_bytes()),
        can_fetch_id: cx.version >= 4,
        can_skip_assignment: cx.version >= 9,
        reason: request.reason.as_deref(),
    }
}

fn joined(generation: Generation) -> JoinGroupResponse {
    let members = generation.members.into_iter().map(|member| {
        JoinGroupResponseMember::default()
            .with_member_id(member.member_id.into())
            .with_group_instance_id(member.instance_id.map(StrBytes::from))
            .with_metadata(member.metadata)
    });
    JoinGroupResponse::default()
        .with_generation_id(generation.number)
        .with_protocol_type(Some(generation.protocol_type.into()))
        .with_protocol_name(Some(generation.protocol.into()))
        .with_leader(generation.leader.into())
        .with_skip_assignment(generation.skip_assignment)
        .with_member_id(generation.member_id.into())
        .with_members(members.collect())
}
