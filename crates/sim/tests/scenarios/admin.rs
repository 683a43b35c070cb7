//! The requests that describe the cluster and manage topics.
//!
//! Tests that go through `like_kafka` hold for Apache Kafka 4.4 too. To see that, start a new broker and give its
//! address in `SORTIE_COMPARE_WITH`.

use std::ops::RangeInclusive;

use sortie_client::{Client, Connection, Error};
use sortie_host::{Host, Queue};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopic};
use sortie_protocol::messages::create_topics_response::CreatableTopicResult;
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_protocol::messages::metadata_request::MetadataRequestTopic;
use sortie_protocol::messages::metadata_response::MetadataResponseTopic;
use sortie_protocol::messages::*;
use sortie_protocol::wire::Request;
use sortie_protocol::{Offset, StrBytes, Uuid};

use crate::harness::{CONTROL, Setup, eventually, millis, run, seconds, topic, topic_name};

const OFFSETS: &str = "__consumer_offsets";

/// Runs against a cluster of one.
pub fn like_kafka(test: impl AsyncFn(&mut Connection)) {
    let Ok(address) = std::env::var("SORTIE_COMPARE_WITH") else {
        return run(Setup::nodes(1).seeds(1), async |cluster| test(&mut cluster.nodes[0].connect().await).await);
    };
    tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap().block_on(async {
        test(&mut Connection::open(&Host::real(""), &address, seconds(30)).await.unwrap()).await;
    });
}

pub fn versions<R: Request>() -> RangeInclusive<i16> {
    R::VERSIONS.min..=R::VERSIONS.max
}

pub fn code(wire: i16) -> Option<ErrorCode> {
    ErrorCode::try_from_code(wire)
}

fn creation(topics: Vec<CreatableTopic>) -> CreateTopicsRequest {
    CreateTopicsRequest::default().with_topics(topics).with_timeout_ms(10_000)
}

pub async fn create(broker: &mut Connection, topic: CreatableTopic) -> CreatableTopicResult {
    broker.call(&creation(vec![topic])).await.unwrap().topics.remove(0)
}

async fn describe(broker: &mut Connection, name: &str, auto_create: bool) -> MetadataResponseTopic {
    let request = Client::metadata_request(name).with_allow_auto_topic_creation(auto_create);
    broker.call(&request).await.unwrap().topics.remove(0)
}

/// Kafka's brokers learn of a change a moment after it is answered.
async fn describe_as(broker: &mut Connection, name: &str, expected: Option<ErrorCode>) -> MetadataResponseTopic {
    let look = async || {
        let topic = describe(broker, name, false).await;
        if code(topic.error_code) == expected { Ok(topic) } else { Err(format!("{topic:?}")) }
    };
    eventually(look).await
}

async fn delete(broker: &mut Connection, topics: &[(Option<&str>, Uuid)]) -> Vec<Option<ErrorCode>> {
    let state =
        |&(name, id): &(Option<&str>, _)| DeleteTopicState::default().with_name(name.map(topic_name)).with_topic_id(id);
    let request =
        DeleteTopicsRequest::default().with_topics(topics.iter().map(state).collect()).with_timeout_ms(10_000);
    broker.call(&request).await.unwrap().responses.iter().map(|result| code(result.error_code)).collect()
}

fn hello() -> ApiVersionsRequest {
    ApiVersionsRequest::default().with_client_software_name("a-test".into()).with_client_software_version("1.0".into())
}

#[test]
fn api_versions_lists_kafkas_ranges_at_every_version() {
    like_kafka(async |broker| {
        for version in versions::<ApiVersionsRequest>() {
            let response = broker.call_at(version, &hello()).await.unwrap();
            let listed =
                Vec::from_iter(response.api_keys.iter().map(|it| (it.api_key, it.min_version, it.max_version)));
            for api in [(0, 0, 13), (1, 4, 18), (3, 0, 13), (18, 0, 5), (19, 2, 7), (20, 1, 6), (22, 0, 5), (60, 0, 2)]
            {
                assert!(listed.contains(&api), "v{version} lacks {api:?}");
            }
        }
    });
}

#[test]
fn api_versions_checks_the_clients_name_and_whom_it_meant_to_reach() {
    like_kafka(async |broker| {
        let cluster = broker.call(&DescribeClusterRequest::default()).await.unwrap();
        let (ours, node) = (Some(cluster.cluster_id), cluster.controller_id.0);
        let meaning = |cluster: &Option<StrBytes>, node| hello().with_cluster_id(cluster.clone()).with_node_id(node);
        for (request, expected) in [
            (hello().with_client_software_name("a test".into()), Some(InvalidRequest)),
            (hello().with_client_software_version("".into()), Some(InvalidRequest)),
            (meaning(&ours, node), None),
            (meaning(&ours, -1), Some(InvalidRequest)),
            (meaning(&None, node), Some(InvalidRequest)),
            (meaning(&ours, node + 1), Some(RebootstrapRequired)),
            (meaning(&Some("other".into()), node), Some(RebootstrapRequired)),
        ] {
            assert_eq!(code(broker.call(&request).await.unwrap().error_code), expected, "{request:?}");
        }
    });
}

#[test]
fn describe_cluster_agrees_with_metadata_at_every_version() {
    like_kafka(async |broker| {
        let metadata = broker.call(&MetadataRequest::default()).await.unwrap();
        let expected = &metadata.brokers[0];
        for version in versions::<DescribeClusterRequest>() {
            let request = DescribeClusterRequest::default().with_include_cluster_authorized_operations(true);
            let cluster = broker.call_at(version, &request).await.unwrap();
            let [listed] = &cluster.brokers[..] else { panic!("{cluster:?}") };
            assert_eq!(
                (listed.broker_id, &listed.host, listed.port),
                (expected.node_id, &expected.host, expected.port)
            );
            assert_eq!((cluster.controller_id, cluster.cluster_authorized_operations), (expected.node_id, 0x1fa0));
            assert_eq!((cluster.cluster_id.len(), Some(cluster.cluster_id)), (22, metadata.cluster_id.clone()));
        }
        for (endpoint_type, expected) in [(2, MismatchedEndpointType), (3, UnsupportedEndpointType)] {
            let response = broker.call(&DescribeClusterRequest::default().with_endpoint_type(endpoint_type)).await;
            assert_eq!(code(response.unwrap().error_code), Some(expected));
        }
    });
}

#[test]
fn metadata_describes_a_topic_at_every_version() {
    like_kafka(async |broker| {
        let id = create(broker, topic("described", 2, &[])).await.topic_id;
        describe_as(broker, "described", None).await;
        for version in versions::<MetadataRequest>() {
            let mut request = Client::metadata_request("described").with_allow_auto_topic_creation(true);
            request.include_topic_authorized_operations = version >= 8;
            request.include_cluster_authorized_operations = (8..=10).contains(&version);
            let response = broker.call_at(version, &request).await.unwrap();
            let (node, topic) = (response.brokers[0].node_id, &response.topics[0]);
            assert_eq!(topic.topic_id, if version >= 10 { id } else { Uuid::nil() });
            assert_eq!(topic.topic_authorized_operations, if version >= 8 { 0xdf8 } else { i32::MIN });
            assert_eq!(topic.partitions.len(), 2);
            for partition in &topic.partitions {
                assert_eq!((partition.error_code, partition.leader_id), (0, node));
                assert_eq!((&partition.replica_nodes[..], &partition.isr_nodes[..]), (&[node][..], &[node][..]));
            }

            let empty = broker.call_at(version, &MetadataRequest::default()).await.unwrap();
            assert_eq!(empty.topics.is_empty(), version > 0, "an empty list means all topics only in v0");
            if version > 0 {
                let all = broker.call_at(version, &MetadataRequest::default().with_topics(None)).await.unwrap();
                assert!(all.topics.iter().any(|listed| listed.name == topic.name));
            }
        }
    });
}

#[test]
fn metadata_finds_topics_by_id_from_v12_and_says_why_one_is_missing() {
    like_kafka(async |broker| {
        let id = create(broker, topic("by-id", 1, &[])).await.topic_id;
        describe_as(broker, "by-id", None).await;
        for (version, id, name, expected) in [
            (12, id, Some("by-id"), None),
            (13, Uuid::max(), None, Some(UnknownTopicId)),
            (11, id, Some(""), Some(InvalidRequest)),
        ] {
            let wanted = MetadataRequestTopic::default().with_name(None).with_topic_id(id);
            let request = MetadataRequest::default().with_topics(Some(vec![wanted]));
            let topic = broker.call_at(version, &request).await.unwrap().topics.remove(0);
            assert_eq!((code(topic.error_code), topic.name, topic.topic_id), (expected, name.map(topic_name), id));
        }
        assert_eq!(code(describe(broker, "absent", false).await.error_code), Some(UnknownTopicOrPartition));
        for auto_create in [false, true] {
            assert_eq!(code(describe(broker, "a b", auto_create).await.error_code), Some(InvalidTopicException));
        }
        let mut twice = Client::metadata_request("by-id");
        twice.topics = twice.topics.map(|topics| [topics.clone(), topics].concat());
        assert_eq!(broker.call(&twice).await.unwrap().topics.len(), 1);
    });
}

#[test]
fn topics_are_created_and_deleted_at_every_version() {
    like_kafka(async |broker| {
        for (creating, deleting) in versions::<CreateTopicsRequest>().zip(versions::<DeleteTopicsRequest>()) {
            let name = format!("made-at-v{creating}");
            let request = creation(vec![topic(&name, 3, &[("retention.ms", "5000")]).with_replication_factor(1)]);
            let created = broker.call_at(creating, &request).await.unwrap().topics.remove(0);
            let described = describe_as(broker, &name, None).await;
            assert_eq!((code(created.error_code), described.partitions.len()), (None, 3));
            assert_eq!(created.topic_id, if creating >= 7 { described.topic_id } else { Uuid::nil() });
            if creating >= 5 {
                assert_eq!((created.num_partitions, created.replication_factor), (3, 1));
                let configs = created.configs.unwrap();
                let config = |name| {
                    configs.iter().find(|it| &*it.name == name).map(|it| (it.value.as_deref(), it.config_source))
                };
                assert_eq!(config("retention.ms"), Some((Some("5000"), 1)));
                assert_eq!(config("cleanup.policy"), Some((Some("delete"), 5)));
            }
            let again = broker.call_at(creating, &request).await.unwrap();
            assert_eq!(code(again.topics[0].error_code), Some(TopicAlreadyExists));

            let mut request = DeleteTopicsRequest::default().with_timeout_ms(10_000);
            match deleting {
                ..6 => request.topic_names.push(topic_name(&name)),
                _ => request.topics.push(DeleteTopicState::default().with_name(described.name)),
            }
            for expected in [None, Some(UnknownTopicOrPartition)] {
                let result = broker.call_at(deleting, &request).await.unwrap().responses.remove(0);
                assert_eq!((result.name, code(result.error_code)), (Some(topic_name(&name)), expected));
            }
            describe_as(broker, &name, Some(UnknownTopicOrPartition)).await;
        }
    });
}

#[test]
fn create_topics_refuses_mistakes_and_validates_without_creating() {
    like_kafka(async |broker| {
        let node = broker.call(&MetadataRequest::default()).await.unwrap().controller_id;
        let placed = |partitions, assignments: &[(i32, &[BrokerId])]| {
            let assignment = |&(index, ids): &(i32, &[BrokerId])| {
                CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(ids.to_vec())
            };
            topic("wrong", partitions, &[]).with_assignments(assignments.iter().map(assignment).collect())
        };
        let mut null_value = topic("wrong", 1, &[("retention.ms", "")]);
        null_value.configs[0].value = None;
        create(broker, topic("dotted.name", 1, &[])).await;
        for (topic, expected) in [
            (topic("", 1, &[]), InvalidTopicException),
            (topic("..", 1, &[]), InvalidTopicException),
            (topic("a/b", 1, &[]), InvalidTopicException),
            (topic(&"a".repeat(250), 1, &[]), InvalidTopicException),
            (topic("dotted_name", 1, &[]), InvalidTopicException),
            (topic("__cluster_metadata", 1, &[]), InvalidRequest),
            (topic("wrong", 0, &[]), InvalidPartitions),
            (topic("wrong", 2_000_000, &[]), PolicyViolation),
            (topic("wrong", 1, &[]).with_replication_factor(0), InvalidReplicationFactor),
            (topic("wrong", 1, &[]).with_replication_factor(2), InvalidReplicationFactor),
            (topic("wrong", 1, &[("no.such.name", "1")]), InvalidConfig),
            (topic("wrong", 1, &[("retention.ms", "soon")]), InvalidConfig),
            (null_value, InvalidConfig),
            (topic("dotted.name", 0, &[]), TopicAlreadyExists),
            (topic("wrong", 0, &[("retention.ms", "soon")]), InvalidConfig),
            (placed(1, &[(0, &[node])]), InvalidRequest),
            (placed(-1, &[(1, &[node])]), InvalidReplicaAssignment),
            (placed(-1, &[(0, &[node]), (0, &[node])]), InvalidReplicaAssignment),
            (placed(-1, &[(0, &[node, node])]), InvalidReplicaAssignment),
            (placed(-1, &[(0, &[BrokerId(77)])]), InvalidReplicaAssignment),
            (placed(-1, &[(0, &[])]), InvalidReplicaAssignment),
        ] {
            let result = create(broker, topic.clone()).await;
            assert_eq!(code(result.error_code), Some(expected), "{topic:?}");
            assert!(result.error_message.is_some_and(|message| !message.is_empty()));
        }
        let too_many = creation((0..10_001).map(|number| topic(&format!("t{number}"), 1, &[])).collect());
        let results = broker.call(&too_many.with_validate_only(true)).await.unwrap().topics;
        assert!(results.iter().all(|result| code(result.error_code) == Some(PolicyViolation)));

        let request = creation(vec![topic("fine", -1, &[]), topic("wrong", 1, &[]), topic("wrong", 2, &[])]);
        let results = broker.call(&request.with_validate_only(true)).await.unwrap().topics;
        let results =
            Vec::from_iter(results.iter().map(|it| (it.name.as_str(), code(it.error_code), it.num_partitions)));
        assert_eq!(results, [("fine", None, 1), ("wrong", Some(InvalidRequest), -1)]);
        assert_eq!(code(describe(broker, "fine", false).await.error_code), Some(UnknownTopicOrPartition));
    });
}

#[test]
fn delete_topics_takes_a_name_or_an_id_but_not_both() {
    like_kafka(async |broker| {
        let (name, id) = (Some("doomed"), create(broker, topic("doomed", 1, &[])).await.topic_id);
        assert_eq!(delete(broker, &[(name, id)]).await, [Some(InvalidRequest)]);
        assert_eq!(delete(broker, &[(None, Uuid::nil())]).await, [Some(InvalidRequest)]);
        assert_eq!(delete(broker, &[(None, id), (None, id)]).await, [Some(InvalidRequest)]);
        assert_eq!(delete(broker, &[(name, Uuid::nil()), (None, id)]).await, [Some(InvalidRequest)]);
        assert_eq!(delete(broker, &[(None, id)]).await, [None]);
        assert_eq!(delete(broker, &[(None, id)]).await, [Some(UnknownTopicId)]);
    });
}

#[test]
fn init_producer_id_issues_a_new_id_at_every_version() {
    like_kafka(async |broker| {
        let request = InitProducerIdRequest::default().with_transactional_id(None);
        let mut last = ProducerId(-1);
        for version in 0..=5 {
            let issue = async || {
                let response = broker.call_at(version, &request).await.unwrap();
                Error::check(response.error_code, None).map(|()| response).map_err(|error| error.to_string())
            };
            let response = eventually(issue).await;
            assert!(response.producer_id > last && response.producer_epoch == 0, "{response:?}");
            last = response.producer_id;
        }
        let renewed = broker.call(&request.clone().with_producer_id(last).with_producer_epoch(3)).await.unwrap();
        assert!(renewed.producer_id > last && renewed.producer_epoch == 0, "{renewed:?}");
        for wrong in [request.clone().with_producer_id(last), request.with_transactional_id(Some(Default::default()))] {
            let response = broker.call(&wrong).await.unwrap();
            assert_eq!((code(response.error_code), response.producer_id.0), (Some(InvalidRequest), -1));
        }
    });
}

#[test]
fn what_does_not_work_is_neither_advertised_nor_accepted() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        let response = broker.call(&hello()).await.unwrap();
        let features = response.finalized_features.iter().map(|it| (it.name.as_str(), it.max_version_level));
        assert_eq!(Vec::from_iter(features), [("group.version", 1), ("transaction.version", 2)]);
        let refused = create(broker, topic("tiered", 1, &[("remote.storage.enable", "true")])).await;
        assert_eq!(code(refused.error_code), Some(InvalidConfig));
    });
}

#[test]
fn only_the_cluster_makes_the_offsets_topic_and_nobody_deletes_it() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        for name in [OFFSETS, "__consumer.offsets"] {
            assert_eq!(code(create(broker, topic(name, 1, &[])).await.error_code), Some(InvalidRequest));
        }
        assert_eq!(code(describe(broker, "__consumer.offsets", true).await.error_code), Some(InvalidRequest));
        let offsets = describe(broker, OFFSETS, true).await;
        assert_eq!((offsets.is_internal, offsets.partitions.len()), (true, 3));
        assert_eq!(delete(broker, &[(Some(OFFSETS), Uuid::nil())]).await, [Some(InvalidRequest)]);
    });
}

#[test]
fn a_topic_is_auto_created_once_and_only_where_that_is_allowed() {
    run(Setup::nodes(3).set("num.partitions", "2"), async |cluster| {
        let ask = cluster.nodes.iter().map(async |node| describe(&mut node.connect().await, "wanted", true).await);
        let answers = futures_util::future::join_all(ask).await;
        assert_eq!((answers[0].partitions.len(), answers[0].partitions[0].isr_nodes.len()), (2, 3));
        assert!(answers.iter().all(|answer| *answer == answers[0]), "{answers:?}");
    });
    run(Setup::nodes(1).set("auto.create.topics.enable", "false").seeds(1), async |cluster| {
        let answer = describe(&mut cluster.nodes[0].connect().await, "wanted", true).await;
        assert_eq!(code(answer.error_code), Some(UnknownTopicOrPartition));
    });
}

#[test]
fn a_node_whose_image_lags_does_not_deny_a_new_topic() {
    run(Setup::nodes(3), async |cluster| {
        let (_, [lagging, b, c]) = cluster.trio(&[]).await;
        let (mut behind, mut ahead) = (lagging.connect().await, b.connect().await);
        lagging.stall(&[Queue::Metadata]);
        let id = create(&mut ahead, topic("new", 5, &[])).await.topic_id;
        let release = async {
            cluster.sleep(millis(200)).await;
            lagging.stall(&[]);
        };
        let (found, ()) = tokio::join!(biased; describe(&mut behind, "new", true), release);
        assert_eq!((found.topic_id, found.partitions.len()), (id, 5));

        [b, c].iter().for_each(|node| cluster.hold(CONTROL, node, &[lagging]));
        create(&mut ahead, topic("newer", 5, &[])).await;
        assert_eq!(code(describe(&mut behind, "newer", false).await.error_code), Some(LeaderNotAvailable));
        assert_eq!(delete(&mut behind, &[(Some("newer"), Uuid::nil())]).await, [Some(RequestTimedOut)]);
    });
}

#[test]
fn a_fenced_broker_is_listed_only_as_offline_or_on_request() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        cluster.create_on("alone", &[a], &[]).await;
        a.kill();
        b.leads(&log).await;
        let (broker, dead) = (&mut b.connect().await, BrokerId(a.id().0));

        let metadata = broker.call(&Client::metadata_request("alone")).await.unwrap();
        let listed = Vec::from_iter(metadata.brokers.iter().map(|broker| broker.node_id));
        assert!(listed.len() == 2 && !listed.contains(&dead) && listed.contains(&metadata.controller_id));
        let partition = &metadata.topics[0].partitions[0];
        assert_eq!((code(partition.error_code), partition.leader_id.0), (Some(LeaderNotAvailable), -1));
        assert_eq!(partition.offline_replicas, [dead]);

        let request = Client::metadata_request("orders").with_allow_auto_topic_creation(true);
        let partition = broker.call_at(0, &request).await.unwrap().topics.remove(0).partitions.remove(0);
        assert_eq!((code(partition.error_code), partition.replica_nodes.len()), (Some(ReplicaNotAvailable), 2));

        let request = ListConfigResourcesRequest::default().with_resource_types(vec![4]);
        assert_eq!(broker.call(&request).await.unwrap().config_resources.len(), 3);

        for (include, expected) in [(false, &[][..]), (true, &[dead])] {
            let request = DescribeClusterRequest::default().with_include_fenced_brokers(include);
            let brokers = broker.call(&request).await.unwrap().brokers;
            assert_eq!(Vec::from_iter(brokers.iter().filter(|it| it.is_fenced).map(|it| it.broker_id)), expected);
        }
    });
}

#[test]
fn c4_a_node_that_slept_through_a_re_creation_keeps_none_of_the_old_records() {
    run(Setup::nodes(3), async |cluster| {
        let (old, [a, b, c]) = cluster.trio(&[]).await;
        old.write(10).await;
        a.cut_power();
        b.leads(&old).await;
        assert_eq!(delete(&mut b.connect().await, &[(Some("orders"), Uuid::nil())]).await, [None]);
        cluster.forget(&old);
        let new = cluster.create(topic("orders", 1, &[])).await.remove(0);
        new.write(2).await;
        assert_eq!(new.known_end(), Offset(2));

        cluster.settle().await;
        let stale = c.connect().await.fetch(&old.partition, Offset(0), 0).await;
        assert_eq!(stale.unwrap_err().code(), Some(UnknownTopicId));
        a.stop().await;
        assert!(!a.stored().await.contains_key(&old.id()));
        cluster.verify().await;
    });
}

#[test]
fn a_request_that_would_wait_for_weeks_is_answered_after_a_minute() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        cluster.nodes[1..].iter().for_each(|node| node.kill());
        let request = creation(vec![topic("orders", 1, &[])]).with_timeout_ms(i32::MAX);
        let response = cluster.nodes[0].connect().await.call(&request).await.unwrap();
        assert_eq!(code(response.topics[0].error_code), Some(RequestTimedOut));
    });
}
