//! ListConfigResources: the things whose settings can be described.
//!
//! v0 lists only subscriptions to the metrics of clients, of which there are none. In v1, no types means all.

use sortie_protocol::ErrorCode;
use sortie_protocol::messages::list_config_resources_response::ConfigResource;
use sortie_protocol::messages::{ListConfigResourcesRequest, ListConfigResourcesResponse};

use super::Context;
use super::metadata::catch_up;
use super::resources::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC};

pub(super) async fn handle(cx: &Context, request: ListConfigResourcesRequest) -> ListConfigResourcesResponse {
    let (response, types) = (ListConfigResourcesResponse::default(), request.resource_types);
    if cx.version == 0 {
        return response;
    }
    if types.iter().any(|kind| ![TOPIC, BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP].contains(kind)) {
        return response.with_error_code(ErrorCode::UnsupportedVersion.code());
    }
    catch_up(cx).await;
    let image = cx.broker.replicas.image();
    let mut resources = Vec::new();
    for kind in [GROUP, BROKER_LOGGER, BROKER, TOPIC].into_iter().filter(|it| types.is_empty() || types.contains(it)) {
        let names: Vec<String> = match kind {
            GROUP => image.configs().groups().map(str::to_owned).collect(),
            TOPIC => image.topics_from("").map(|topic| topic.name.clone()).collect(),
            _ => image.brokers().map(|broker| broker.id.to_string()).collect(),
        };
        let resource =
            |name: String| ConfigResource::default().with_resource_type(kind).with_resource_name(name.into());
        resources.extend(names.into_iter().map(resource));
    }
    response.with_config_resources(resources)
}
