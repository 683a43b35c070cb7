//! IncrementalAlterConfigs: sets and deletes single settings, and adds to or takes from those that are lists.

use sortie_protocol::messages::incremental_alter_configs_response::AlterConfigsResourceResponse;
use sortie_protocol::messages::{IncrementalAlterConfigsRequest, IncrementalAlterConfigsResponse};

use super::Context;
use super::changes::on_the_wire;
use super::resources::{Wish, alter};

pub(super) async fn handle(cx: &Context, request: IncrementalAlterConfigsRequest) -> IncrementalAlterConfigsResponse {
    let wishes = request.resources.iter().map(|resource| Wish {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource.configs.iter().map(|it| (it.name.as_str(), it.config_operation, &it.value)).collect(),
    });
    let outcomes = alter(cx, wishes.collect(), false, request.validate_only).await;
    let responses = request.resources.into_iter().zip(outcomes).map(|(resource, outcome)| {
        let (code, message) = on_the_wire(outcome.err());
        AlterConfigsResourceResponse::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_error_code(code)
            .with_error_message(message)
    });
    IncrementalAlterConfigsResponse::default().with_responses(responses.collect())
}
