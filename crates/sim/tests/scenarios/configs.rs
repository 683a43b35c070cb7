//! Describing and changing settings, and what the changes do.

use sortie_client::{Acks, Connection};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::Offset;
use sortie_protocol::messages::describe_configs_request::DescribeConfigsResource;
use sortie_protocol::messages::describe_configs_response::DescribeConfigsResult;
use sortie_protocol::messages::incremental_alter_configs_request::{AlterConfigsResource, AlterableConfig};
use sortie_protocol::messages::*;

use crate::admin::{code, create, versions};
use crate::harness::{Load, Log, Node, REPLICATION, Setup, UNSYNCED, eventually, run, seconds, topic};

/// A type and a name.
type Resource<'a> = (i8, &'a str);
/// A name, an operation and a value.
type Edit<'a> = (&'a str, i8, Option<&'a str>);

const ORDERS: Resource = (2, "orders");
const CLUSTER: Resource = (4, "");
const GROUP: Resource = (32, "readers");

fn set<'a>(name: &'a str, value: &'a str) -> Edit<'a> {
    (name, 0, Some(value))
}

fn delete(name: &str) -> Edit<'_> {
    (name, 1, None)
}

fn altering((kind, name): Resource, edits: &[Edit]) -> AlterConfigsResource {
    let config = |&(name, operation, value): &Edit| {
        AlterableConfig::default()
            .with_name(name.to_owned().into())
            .with_config_operation(operation)
            .with_value(value.map(|value| value.to_owned().into()))
    };
    AlterConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(name.to_owned().into())
        .with_configs(edits.iter().map(config).collect())
}

async fn alter(node: &Node, resource: Resource<'_>, edits: &[Edit<'_>]) {
    let request = IncrementalAlterConfigsRequest::default().with_resources(vec![altering(resource, edits)]);
    let response = node.connect().await.call(&request).await.unwrap().responses.remove(0);
    assert_eq!((response.error_code, response.error_message), (0, None));
}

fn describing((kind, name): Resource, keys: &[&str]) -> DescribeConfigsRequest {
    let resource = DescribeConfigsResource::default()
        .with_resource_type(kind)
        .with_resource_name(name.to_owned().into())
        .with_configuration_keys(Some(keys.iter().map(|&key| key.to_owned().into()).collect()));
    DescribeConfigsRequest::default().with_resources(vec![resource])
}

async fn describe(broker: &mut Connection, resource: Resource<'_>, keys: &[&str]) -> DescribeConfigsResult {
    broker.call(&describing(resource, keys)).await.unwrap().results.remove(0)
}

/// As `VALUE from SOURCE`.
async fn value(node: &Node, resource: Resource<'_>, key: &str) -> String {
    let described = describe(&mut node.connect().await, resource, &[key]).await;
    let [config] = &described.configs[..] else { panic!("{described:?}") };
    format!("{} from {}", config.value.as_deref().unwrap(), config.config_source)
}

async fn refusal(log: &Log, leader: &Node) -> Option<ErrorCode> {
    log.offer(leader, Acks::All).await.answer().await.err().map(|error| error.code().unwrap())
}

#[test]
fn a_setting_is_described_with_its_layers_at_every_version() {
    run(Setup::nodes(1).set("log.retention.ms", "4000").seeds(1), async |cluster| {
        let (node, broker) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await);
        alter(node, CLUSTER, &[set("log.retention.ms", "3000")]).await;
        alter(node, (4, "1"), &[set("log.retention.ms", "2000")]).await;
        create(broker, topic("orders", 1, &[("retention.ms", "1000")])).await;
        for version in versions::<DescribeConfigsRequest>() {
            let request = describing(ORDERS, &["retention.ms", "no.such"]).with_include_synonyms(true);
            let request = request.with_include_documentation(version >= 3);
            let result = broker.call_at(version, &request).await.unwrap().results.remove(0);
            let [config] = &result.configs[..] else { panic!("{result:?}") };
            let layers = Vec::from_iter(config.synonyms.iter().map(|it| (it.source, it.value.as_deref().unwrap())));
            assert_eq!(layers, [(1, "1000"), (2, "2000"), (3, "3000"), (4, "4000")]);
            assert_eq!(config.documentation.as_ref().is_some_and(|help| !help.is_empty()), version >= 3);
        }
        assert_eq!(describe(broker, CLUSTER, &[]).await.configs.len(), 1);
        let own = describe(broker, (4, "1"), &["log.retention.ms", "num.partitions"]).await.configs;
        assert_eq!(Vec::from_iter(own.iter().map(|it| (it.config_source, it.read_only))), [(2, false), (5, true)]);
        for (resource, expected) in [
            ((2, "absent"), UnknownTopicOrPartition),
            ((2, "a b"), InvalidTopicException),
            ((4, "2"), InvalidRequest),
            ((32, ""), InvalidRequest),
            ((99, "orders"), InvalidRequest),
        ] {
            assert_eq!(code(describe(broker, resource, &[]).await.error_code), Some(expected), "{resource:?}");
        }
    });
}

#[test]
fn an_answer_holds_only_so_many_settings() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let mut request = describing(GROUP, &[]);
        request.resources = vec![request.resources[0].clone(); 25_000];
        let results = cluster.nodes[0].connect().await.call(&request).await.unwrap().results;
        assert_eq!([0, 24_999].map(|at| code(results[at].error_code)), [None, Some(PolicyViolation)]);
    });
}

#[test]
fn each_mistake_gets_its_own_error_and_the_rest_of_the_request_goes_through() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let (node, broker) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await);
        for name in ["orders", "fine"] {
            create(broker, topic(name, 1, &[])).await;
        }
        let offsets = sortie_client::Client::metadata_request("__consumer_offsets");
        broker.call(&offsets.with_allow_auto_topic_creation(true)).await.unwrap();
        let (good, long) = (set("retention.ms", "1"), "0".repeat(5000));
        let cases: &[(Resource, &[Edit], ErrorCode)] = &[
            ((2, "absent"), &[good], UnknownTopicOrPartition),
            ((2, ""), &[good], InvalidRequest),
            ((2, "a b"), &[good], InvalidTopicException),
            ((2, "__consumer_offsets"), &[set("cleanup.policy", "delete")], InvalidConfig),
            ((2, "__consumer_offsets"), &[delete("flush.messages")], InvalidConfig),
            (ORDERS, &[good, set("no.such", "1")], InvalidConfig),
            (ORDERS, &[good, set("remote.storage.enable", "true")], InvalidConfig),
            (ORDERS, &[good, good], InvalidRequest),
            (ORDERS, &[set("retention.ms", &long)], InvalidConfig),
            (ORDERS, &[("retention.ms", 0, None)], InvalidRequest),
            (ORDERS, &[("retention.ms", 2, Some("1"))], InvalidConfig),
            (ORDERS, &[("cleanup.policy", 2, Some(""))], InvalidConfig),
            (ORDERS, &[("retention.ms", 9, Some("1"))], InvalidRequest),
            (CLUSTER, &[set("num.partitions", "2")], InvalidRequest),
            (CLUSTER, &[set("log.retention.hours", "2")], InvalidRequest),
            (CLUSTER, &[set("no.such", "2")], InvalidRequest),
            (CLUSTER, &[set("log.retention.ms", "soon")], InvalidRequest),
            ((4, "1"), &[set("min.insync.replicas", "2")], InvalidConfig),
            ((4, "2"), &[set("log.retention.ms", "2")], InvalidRequest),
            (GROUP, &[set("consumer.session.timeout.ms", "1")], InvalidConfig),
            ((8, "1"), &[set("root", "DEBUG")], InvalidConfig),
            ((99, "orders"), &[good], InvalidRequest),
        ];
        for (number, &(resource, edits, expected)) in (1..).zip(cases) {
            let fine = altering((2, "fine"), &[set("segment.ms", &number.to_string())]);
            let request =
                IncrementalAlterConfigsRequest::default().with_resources(vec![altering(resource, edits), fine]);
            let responses = broker.call_at(number % 2, &request).await.unwrap().responses;
            assert_eq!(code(responses[0].error_code), Some(expected), "{resource:?} {edits:?}");
            assert!(responses[0].error_message.is_some());
            assert_eq!(value(node, (2, "fine"), "segment.ms").await, format!("{number} from 1"));
        }
        let one = IncrementalAlterConfigsRequest::default().with_resources(vec![altering(ORDERS, &[good])]);
        assert_eq!(broker.call(&one.clone().with_validate_only(true)).await.unwrap().responses[0].error_code, 0);
        let twice = broker.call(&one.with_resources(vec![altering(ORDERS, &[good]); 2])).await.unwrap().responses;
        assert_eq!(Vec::from_iter(twice.iter().map(|it| code(it.error_code))), [Some(InvalidRequest); 2]);
        assert_eq!(value(node, ORDERS, "retention.ms").await, "604800000 from 5");
    });
}

#[test]
fn lists_are_edited_by_item_and_the_older_request_replaces_everything() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let (node, broker) = (&cluster.nodes[0], &mut cluster.nodes[0].connect().await);
        create(broker, topic("orders", 1, &[])).await;
        for (operation, item, expected) in [
            (2, "compact", "delete,compact from 1"),
            (2, "delete", "delete,compact from 1"),
            (3, "delete", "compact from 1"),
            (3, "compact", " from 1"),
            (1, "", "delete from 5"),
        ] {
            alter(node, ORDERS, &[("cleanup.policy", operation, Some(item))]).await;
            assert_eq!(value(node, ORDERS, "cleanup.policy").await, expected);
        }
        for version in versions::<AlterConfigsRequest>() {
            alter(node, ORDERS, &[set("retention.ms", "1")]).await;
            let config = alter_configs_request::AlterableConfig::default()
                .with_name("flush.ms".into())
                .with_value(Some(version.to_string().into()));
            let resource = alter_configs_request::AlterConfigsResource::default()
                .with_resource_type(2)
                .with_resource_name("orders".into())
                .with_configs(vec![config]);
            broker.call_at(version, &AlterConfigsRequest::default().with_resources(vec![resource])).await.unwrap();
            assert_eq!(value(node, ORDERS, "flush.ms").await, format!("{version} from 1"));
            assert_eq!(value(node, ORDERS, "retention.ms").await, "604800000 from 5");
        }
    });
}

#[test]
fn every_layer_is_in_force_when_its_node_answers_and_after_a_restart() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let id = a.id().to_string();
        let layers = [(CLUSTER, "message.max.bytes"), ((4, &id), "message.max.bytes"), (ORDERS, "max.message.bytes")];
        for ((resource, name), limit) in layers.into_iter().zip(["10", "1000", "10"]) {
            alter(a, resource, &[set(name, limit)]).await;
            assert_eq!(refusal(&log, a).await, (limit == "10").then_some(MessageTooLarge), "{resource:?}");
        }
        alter(b, GROUP, &[set("share.isolation.level", "read_committed")]).await;
        cluster.nodes.iter().for_each(|node| node.cut_power());
        cluster.settle().await;
        a.leads(&log).await;
        assert_eq!(refusal(&log, a).await, Some(MessageTooLarge));
        assert_eq!(value(a, GROUP, "share.isolation.level").await, "read_committed from 8");

        let request = ListConfigResourcesRequest::default().with_resource_types(vec![2, 4, 32]);
        let listed = a.connect().await.call(&request).await.unwrap().config_resources;
        let listed = Vec::from_iter(listed.iter().map(|it| (it.resource_type, it.resource_name.as_str())));
        assert_eq!(listed, [GROUP, (4, "1"), (4, "2"), (4, "3"), ORDERS]);

        alter(b, ORDERS, &[delete("max.message.bytes")]).await;
        assert_eq!(value(a, ORDERS, "max.message.bytes").await, "1000 from 2");
        assert_eq!(value(b, ORDERS, "max.message.bytes").await, "10 from 3");
        alter(b, CLUSTER, &[delete("message.max.bytes")]).await;
        cluster.verify().await;
    });
}

#[test]
fn a_default_that_clashes_with_a_topics_own_setting_stops_no_node() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (_, [a, ..]) = cluster.trio(&[("max.compaction.lag.ms", "1000")]).await;
        alter(a, CLUSTER, &[set("log.cleaner.min.compaction.lag.ms", "2000")]).await;
        cluster.verify().await;
    });
}

#[test]
fn a_shorter_retention_for_the_cluster_trims_a_topic_that_exists() {
    run(Setup::nodes(3).set("log.retention.check.interval.ms", "1000"), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        log.write(3).await;
        alter(b, CLUSTER, &[set("log.retention.ms", "1")]).await;
        let broker = &mut a.connect().await;
        eventually(async || match broker.fetch(&log.partition, Offset(0), 0).await {
            Err(error) if error.code() == Some(OffsetOutOfRange) => Ok(()),
            _ => Err("the first record is still there".to_owned()),
        })
        .await;
    });
}

#[test]
fn r10_a_topic_that_begins_to_sync_survives_a_power_cut_everywhere() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, ..]) = cluster.trio(&[UNSYNCED]).await;
        let load = Load::on(cluster, std::slice::from_ref(&log));
        cluster.sleep(seconds(1)).await;
        alter(a, ORDERS, &[set("flush.messages", "1")]).await;
        log.write(3).await;
        cluster.nodes.iter().for_each(|node| node.cut_power());
        cluster.settle().await;
        load.finish().await;
        cluster.verify().await;
    });
}

#[test]
fn r11_a_replica_that_was_eligible_is_not_once_a_lower_minimum_lets_writes_commit() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        cluster.hold(REPLICATION, a, &[b, c]);
        log.offer(a, Acks::Leader).await.answer().await.unwrap();
        a.sees(&log, |state| state.isr.len() == 1).await;
        assert_eq!(refusal(&log, a).await, Some(NotEnoughReplicas));
        alter(a, CLUSTER, &[set("min.insync.replicas", "1")]).await;
        assert_eq!(refusal(&log, a).await, None);
        alter(a, ORDERS, &[set("min.insync.replicas", "2")]).await;
        assert_eq!(refusal(&log, a).await, Some(NotEnoughReplicas));

        a.kill();
        b.sees(&log, |state| state.leader.is_none()).await;
        cluster.verify().await;
    });
}

#[test]
fn the_limit_on_connections_changes_without_a_restart() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let _open = cluster.nodes[0].connect().await;
        alter(&cluster.nodes[0], CLUSTER, &[set("max.connections", "1"), set("num.io.threads", "8")]).await;
        assert!(cluster.client.connect("n1:9092").await.is_err());
    });
}
