//! ApiVersions: the requests and versions that this node serves, and from v3 the cluster's features.

use sortie_protocol::ErrorCode;
use sortie_protocol::messages::api_versions_response::{ApiVersion, FinalizedFeatureKey, SupportedFeatureKey};
use sortie_protocol::messages::{ApiVersionsRequest, ApiVersionsResponse};

use crate::api::{Context, served};

/// Kafka's features, with the levels in force. Clients act on them: each level is a promise.
const FEATURES: &[(&str, i16)] = &[("group.version", 1), ("transaction.version", 2)];

pub(super) async fn handle(cx: &Context, request: ApiVersionsRequest) -> ApiVersionsResponse {
    if let Err(code) = check(cx, &request) {
        return ApiVersionsResponse::default().with_error_code(code.code());
    }
    let apis = served()
        .map(|api| ApiVersion::default().with_api_key(api.key).with_min_version(api.min).with_max_version(api.max));
    // Clients below v4 cannot read a range that starts at 0.
    let supported = FEATURES.iter().filter(|_| cx.version >= 4);
    let supported =
        supported.map(|&(name, level)| SupportedFeatureKey::default().with_name(name.into()).with_max_version(level));
    let finalized = FEATURES.iter().map(|&(name, level)| {
        FinalizedFeatureKey::default()
            .with_name(name.into())
            .with_min_version_level(level)
            .with_max_version_level(level)
    });
    ApiVersionsResponse::default()
        .with_api_keys(apis.collect())
        .with_supported_features(supported.collect())
        .with_finalized_features(finalized.collect())
        .with_finalized_features_epoch(cx.broker.replicas.image().version() as i64)
}

fn check(cx: &Context, request: &ApiVersionsRequest) -> Result<(), ErrorCode> {
    if cx.version >= 3 && !(is_label(&request.client_software_name) && is_label(&request.client_software_version)) {
        return Err(ErrorCode::InvalidRequest);
    }
    // From v5 a client may say whom it meant to reach, to find out that an address has passed to another node.
    match (&request.cluster_id, request.node_id) {
        (None, -1) => Ok(()),
        (None, _) | (_, -1) => Err(ErrorCode::InvalidRequest),
        (Some(cluster), node) => {
            let ours = cx.broker.replicas.image().cluster_id().is_some_and(|id| id.to_string() == **cluster);
            if ours && node == cx.broker.me.id.0 { Ok(()) } else { Err(ErrorCode::RebootstrapRequired) }
        }
    }
}

/// Letters and digits, with dots and dashes between them.
fn is_label(text: &str) -> bool {
    let plain = |c: char| c.is_ascii_alphanumeric();
    text.starts_with(plain) && text.ends_with(plain) && text.chars().all(|c| plain(c) || c == '.' || c == '-')
}
