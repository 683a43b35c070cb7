//! ListPartitionReassignments, which `kafka-topics --describe` asks. Replicas stay where they were placed, so no
//! reassignment is ever under way.

use sortie_protocol::messages::{ListPartitionReassignmentsRequest, ListPartitionReassignmentsResponse};

use super::Context;

pub(super) async fn handle(_: &Context, _: ListPartitionReassignmentsRequest) -> ListPartitionReassignmentsResponse {
    ListPartitionReassignmentsResponse::default().with_error_message(None)
}
