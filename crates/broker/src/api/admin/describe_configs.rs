//! DescribeConfigs: the settings of topics, of this node, of the cluster and of groups. v3 adds types and help.

use std::collections::BTreeSet;

use sortie_config::{Described, GroupConfig};
use sortie_metadata::{Image, Scope};
use sortie_protocol::messages::describe_configs_request::DescribeConfigsResource;
use sortie_protocol::messages::describe_configs_response::{
    DescribeConfigsResourceResult, DescribeConfigsResult, DescribeConfigsSynonym,
};
use sortie_protocol::messages::{DescribeConfigsRequest, DescribeConfigsResponse};
use sortie_protocol::{ApiError, ErrorCode};

use super::Context;
use super::changes::on_the_wire;
use super::metadata::{catch_up, find_topic};
use super::resources::{BROKER, BROKER_LOGGER, CLIENT_METRICS, GROUP, TOPIC, check_is_me, invalid};

/// An answer can be a thousand times the size of its request.
const MOST_SETTINGS: usize = 500_000;
/// So many resources are described between two chances for other tasks to run.
const STRIDE: usize = 64;

pub(super) async fn handle(cx: &Context, request: DescribeConfigsRequest) -> DescribeConfigsResponse {
    // The settings may just have been changed through another node.
    let current = catch_up(cx).await;
    let image = cx.broker.replicas.image();
    let (mut results, mut count) = (Vec::new(), 0);
    for resource in &request.resources {
        let outcome = match count {
            ..MOST_SETTINGS => describe(cx, &image, current, resource),
            _ => Err(ApiError::new(ErrorCode::PolicyViolation, "one answer holds 500,000 settings; ask for fewer")),
        };
        let (code, message) = on_the_wire(outcome.as_ref().err().cloned());
        let configs = Vec::from_iter(outcome.into_iter().flatten().map(|setting| entry(&request, setting)));
        count += configs.len();
        results.push(
            DescribeConfigsResult::default()
                .with_resource_type(resource.resource_type)
                .with_resource_name(resource.resource_name.clone())
                .with_error_code(code)
                .with_error_message(message)
                .with_configs(configs),
        );
        if results.len() % STRIDE == 0 {
            tokio::task::yield_now().await;
        }
    }
    DescribeConfigsResponse::default().with_results(results)
}

fn describe(
    cx: &Context,
    image: &Image,
    current: bool,
    resource: &DescribeConfigsResource,
) -> Result<Vec<Described>, ApiError> {
    let keys = BTreeSet::from_iter(resource.configuration_keys.iter().flatten().map(|key| key.as_str()));
    let wanted = &|name: &str| keys.is_empty() || keys.contains(name);
    let (me, name) = (cx.broker.me.id, resource.resource_name.as_str());
    let layers = image.configs().layers(&cx.broker.settings, Some(me));
    Ok(match resource.resource_type {
        TOPIC => {
            let topic = find_topic(image, name, current)?;
            layers.describe_topic(&topic.overrides, topic.min_insync, wanted)
        }
        BROKER if name.is_empty() => layers.describe_cluster(wanted),
        BROKER => {
            check_is_me(cx, name)?;
            let replicas = image.brokers().count().min(layers.started.default_replication_factor as usize);
            layers.describe_node(me, layers.started.topic_defaults.min_insync_for(replicas), wanted)
        }
        BROKER_LOGGER => check_is_me(cx, name).map(|()| layers.describe_loggers(wanted))?,
        GROUP | CLIENT_METRICS if name.is_empty() => return Err(invalid("the resource must be named")),
        GROUP => GroupConfig::describe(image.configs().of(&Scope::Group(name.to_owned())), layers.started, wanted),
        CLIENT_METRICS => Vec::new(),
        other => return Err(invalid(format!("there is no resource type {other}"))),
    })
}

fn entry(request: &DescribeConfigsRequest, setting: Described) -> DescribeConfigsResourceResult {
    let synonyms = setting.synonyms.into_iter().filter(|_| request.include_synonyms).map(|synonym| {
        DescribeConfigsSynonym::default()
            .with_name(synonym.name.into())
            .with_value(Some(synonym.value.into()))
            .with_source(synonym.source as i8)
    });
    DescribeConfigsResourceResult::default()
        .with_name(setting.name.into())
        .with_value(setting.value.map(Into::into))
        .with_read_only(setting.read_only)
        .with_config_source(setting.source as i8)
        .with_synonyms(synonyms.collect())
        .with_config_type(setting.config_type as i8)
        .with_documentation(request.include_documentation.then(|| setting.help.into()))
}
