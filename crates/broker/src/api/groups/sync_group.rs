//! SyncGroup: the leader hands in a generation's assignment, and each member waits for its share.
//!
//! v3 adds static members, and v5 the protocol, in both directions.

use sortie_coordinator::{Identity, SyncUp};
use sortie_protocol::ErrorCode;
use sortie_protocol::messages::{SyncGroupRequest, SyncGroupResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: SyncGroupRequest) -> SyncGroupResponse {
    let response = SyncGroupResponse::default();
    if cx.version >= 5 && (request.protocol_type.is_none() || request.protocol_name.is_none()) {
        return response.with_error_code(ErrorCode::InconsistentGroupProtocol.code());
    }
    let sync = SyncUp {
        who: Identity { member_id: &request.member_id, instance_id: request.group_instance_id.as_deref() },
        generation: request.generation_id,
        protocol_type: request.protocol_type.as_deref(),
        protocol: request.protocol_name.as_deref(),
        assignments: request.assignments.iter().map(|it| (it.member_id.as_str(), &it.assignment[..])).collect(),
    };
    match cx.broker.groups.sync(&request.group_id, sync).await {
        Ok(assigned) => response
            .with_protocol_type(Some(assigned.protocol_type.into()))
            .with_protocol_name(Some(assigned.protocol.into()))
            .with_assignment(assigned.assignment),
        Err(error) => response.with_error_code(error.code()),
    }
}
