//! DeleteGroups: deletes each named group that is empty, with its offsets. v3 adds error messages.

use std::collections::BTreeSet;

use sortie_protocol::messages::delete_groups_response::DeletableGroupResult;
use sortie_protocol::messages::{DeleteGroupsRequest, DeleteGroupsResponse};

use super::{Context, explain};

pub(super) async fn handle(cx: &Context, request: DeleteGroupsRequest) -> DeleteGroupsResponse {
    let mut seen = BTreeSet::new();
    let groups = Vec::from_iter(request.groups_names.iter().filter(|&id| seen.insert(id)));
    let ids = Vec::from_iter(groups.iter().map(|id| id.as_str()));
    let outcomes = cx.broker.groups.delete(&ids).await;
    let results = groups.into_iter().zip(outcomes).map(|(id, outcome)| {
        DeletableGroupResult::default()
            .with_group_id(id.clone())
            .with_error_code(outcome.err().map_or(0, |error| error.code()))
            .with_error_message(outcome.err().filter(|_| cx.version >= 3).and_then(|error| explain(error, id)))
    });
    DeleteGroupsResponse::default().with_results(results.collect())
}
