//! DescribeCluster: the cluster's id, its brokers and its controller. v2 can list fenced brokers too.

use sortie_metadata::Image;
use sortie_protocol::messages::describe_cluster_response::DescribeClusterBroker;
use sortie_protocol::messages::{DescribeClusterRequest, DescribeClusterResponse};
use sortie_protocol::{BrokerId, ErrorCode, StrBytes};

use super::Context;

const BROKER_ENDPOINT: i8 = 1;
const CONTROLLER_ENDPOINT: i8 = 2;

/// A bit for each ACL operation on a cluster: create, alter, describe, cluster action, describe and alter configs,
/// idempotent write. Everyone may do them all.
pub(super) const CLUSTER_OPERATIONS: i32 = 0b1_1111_1010_0000;

pub(super) async fn handle(cx: &Context, request: DescribeClusterRequest) -> DescribeClusterResponse {
    let refusal = |code: ErrorCode, message: String| {
        DescribeClusterResponse::default().with_error_code(code.code()).with_error_message(Some(message.into()))
    };
    match request.endpoint_type {
        BROKER_ENDPOINT => {}
        CONTROLLER_ENDPOINT => {
            let message = "Sortie has no separate controllers; connect to it as to a broker";
            return refusal(ErrorCode::MismatchedEndpointType, message.into());
        }
        other => return refusal(ErrorCode::UnsupportedEndpointType, format!("there is no endpoint type {other}")),
    }
    let image = cx.broker.replicas.image();
    let brokers =
        image.brokers().filter(|broker| request.include_fenced_brokers || !broker.is_fenced()).map(|broker| {
            let (host, port) = cx.endpoint_of(broker);
            DescribeClusterBroker::default()
                .with_broker_id(broker.id.0.into())
                .with_host(host)
                .with_port(port)
                .with_rack(broker.rack.clone().map(StrBytes::from))
                .with_is_fenced(broker.is_fenced())
        });
    let mut response = DescribeClusterResponse::default()
        .with_error_message(None)
        .with_cluster_id(cluster_id(&image).unwrap_or_default())
        .with_controller_id(BrokerId::to_wire(controller(cx, &image)).into())
        .with_brokers(brokers.collect());
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

pub(super) fn cluster_id(image: &Image) -> Option<StrBytes> {
    image.cluster_id().map(|id| id.to_string().into())
}

/// Admin clients send their writes to the controller, so it must be a listed broker. Any node can take those writes.
pub(super) fn controller(cx: &Context, image: &Image) -> Option<BrokerId> {
    let preferred = cx.broker.cluster.controller().into_iter().chain([cx.broker.me.id]);
    preferred.filter_map(|id| image.broker(id)).chain(image.brokers()).find(|it| !it.is_fenced()).map(|it| it.id)
}
