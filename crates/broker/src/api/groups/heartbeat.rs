//! Heartbeat: keeps a member's session alive, and is how it hears of a rebalance.

use sortie_coordinator::Identity;
use sortie_protocol::messages::{HeartbeatRequest, HeartbeatResponse};

use super::Context;

pub(super) async fn handle(cx: &Context, request: HeartbeatRequest) -> HeartbeatResponse {
    let who = Identity { member_id: &request.member_id, instance_id: request.group_instance_id.as_deref() };
    let outcome = cx.broker.groups.heartbeat(&request.group_id, who, request.generation_id).await;
    HeartbeatResponse::default().with_error_code(outcome.err().map_or(0, |error| error.code()))
}
