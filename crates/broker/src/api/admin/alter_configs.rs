//! AlterConfigs: replaces all the settings of each resource, so those that it leaves out are deleted.

use sortie_protocol::messages::alter_configs_response::AlterConfigsResourceResponse;
use sortie_protocol::messages::{AlterConfigsRequest, AlterConfigsResponse};

use super::Context;
use super::changes::on_the_wire;
use super::resources::{SET, Wish, alter};

pub(super) async fn handle(cx: &Context, request: AlterConfigsRequest) -> AlterConfigsResponse {
    let wishes = request.resources.iter().map(|resource| Wish {
        kind: resource.resource_type,
        name: &resource.resource_name,
        edits: resource.configs.iter().map(|it| (it.name.as_str(), SET, &it.value)).collect(),
    });
    let outcomes = alter(cx, wishes.collect(), true, request.validate_only).await;
    let responses = request.resources.into_iter().zip(outcomes).map(|(resource, outcome)| {
        let (code, message) = on_the_wire(outcome.err());
        AlterConfigsResourceResponse::default()
            .with_resource_type(resource.resource_type)
            .with_resource_name(resource.resource_name)
            .with_error_code(code)
            .with_error_message(message)
    });
    AlterConfigsResponse::default().with_responses(responses.collect())
}
