//! Metadata: the live brokers, and the partitions of some or all topics. It is the only request that auto-creates.
//!
//! In v0 an empty list means all topics; from v1 a null one does. From v12 topics may be named by id.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sortie_cluster::{NewTopic, check_topic_name};
use sortie_metadata::{Image, Partition, Topic, is_internal};
use sortie_protocol::messages::metadata_request::MetadataRequestTopic;
use sortie_protocol::messages::metadata_response::{
    MetadataResponseBroker, MetadataResponsePartition, MetadataResponseTopic,
};
use sortie_protocol::messages::{MetadataRequest, MetadataResponse, TopicName};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, StrBytes, TopicId};

use super::describe_cluster::{CLUSTER_OPERATIONS, cluster_id, controller};
use super::{Context, create_topics};

/// A bit for each ACL operation on a topic: read, write, create, delete, alter, describe, describe and alter configs.
pub(super) const TOPIC_OPERATIONS: i32 = 0b1101_1111_1000;
/// Short, because a client needs the rest of its answer most when there is no quorum.
const CATCH_UP_WAIT: Duration = Duration::from_millis(500);
const CREATION_WAIT: Duration = Duration::from_secs(5);

pub(super) async fn handle(cx: &Context, request: MetadataRequest) -> MetadataResponse {
    let wanted = request.topics.as_deref().filter(|topics| cx.version > 0 || !topics.is_empty());
    let (image, mut topics) = match wanted {
        None => all(cx).await,
        Some(wanted) if cx.version >= 12 && wanted.iter().any(|topic| !topic.topic_id.is_nil()) => {
            by_id(cx, wanted).await
        }
        Some(wanted) if wanted.iter().any(|topic| topic.name.is_none() || !topic.topic_id.is_nil()) => {
            return malformed(wanted);
        }
        Some(wanted) => by_name(cx, wanted, request.allow_auto_topic_creation).await,
    };
    if request.include_topic_authorized_operations {
        for topic in topics.iter_mut().filter(|topic| topic.name.is_some()) {
            topic.topic_authorized_operations = TOPIC_OPERATIONS;
        }
    }
    let brokers = image.brokers().filter(|broker| !broker.is_fenced()).map(|broker| {
        let (host, port) = cx.endpoint_of(broker);
        MetadataResponseBroker::default()
            .with_node_id(broker.id.0.into())
            .with_host(host)
            .with_port(port)
            .with_rack(broker.rack.clone().map(StrBytes::from))
    });
    let mut response = MetadataResponse::default()
        .with_brokers(brokers.collect())
        .with_cluster_id(cluster_id(&image))
        .with_controller_id(BrokerId::to_wire(controller(cx, &image)).into())
        .with_topics(topics);
    if request.include_cluster_authorized_operations {
        response.cluster_authorized_operations = CLUSTER_OPERATIONS;
    }
    response
}

/// The topics, with the image that they were described from.
type Described = (Arc<Image>, Vec<MetadataResponseTopic>);

async fn all(cx: &Context) -> Described {
    catch_up(cx).await;
    let image = cx.broker.replicas.image();
    let topics = image.topics().map(|topic| describe(cx, &image, topic)).collect();
    (image, topics)
}

/// As in Kafka, a request with any id in it is answered for its ids alone.
async fn by_id(cx: &Context, wanted: &[MetadataRequestTopic]) -> Described {
    let ids: BTreeSet<_> = wanted.iter().map(|topic| TopicId(topic.topic_id)).filter(|id| !id.0.is_nil()).collect();
    let mut image = cx.broker.replicas.image();
    if ids.iter().any(|&id| image.topic(id).is_none()) {
        catch_up(cx).await;
        image = cx.broker.replicas.image();
    }
    let topics = ids.into_iter().map(|id| match image.topic(id) {
        Some(topic) => describe(cx, &image, topic),
        None => failed(None, ErrorCode::UnknownTopicId).with_topic_id(id.0),
    });
    (image.clone(), topics.collect())
}

async fn by_name(cx: &Context, wanted: &[MetadataRequestTopic], may_create: bool) -> Described {
    let mut seen = BTreeSet::new();
    let names: Vec<&TopicName> =
        wanted.iter().flat_map(|topic| &topic.name).filter(|name| seen.insert(*name)).collect();
    let missing = || {
        let image = cx.broker.replicas.image();
        let is_missing = |name: &&str| image.topic_named(name).is_none() && is_valid(name);
        names.iter().map(|name| name.as_str()).filter(is_missing).collect::<Vec<_>>()
    };
    // The topic may just have been created through another node.
    let current = missing().is_empty() || catch_up(cx).await;
    let creating = current && may_create && cx.broker.settings.auto_create_topics;
    let refusals = if creating { auto_create(cx, missing()).await } else { BTreeMap::new() };

    let why_missing = |name: &str| match refusals.get(name) {
        Some(&code) => code,
        None if !is_valid(name) => ErrorCode::InvalidTopicException,
        None if current && !creating => ErrorCode::UnknownTopicOrPartition,
        // The topic may exist, or be about to. Every client asks again on this code.
        None => ErrorCode::LeaderNotAvailable,
    };
    let image = cx.broker.replicas.image();
    let topics = names.iter().map(|&name| match image.topic_named(name) {
        Some(topic) => describe(cx, &image, topic),
        None => failed(Some(name.clone()), why_missing(name)).with_is_internal(is_internal(name)),
    });
    (image.clone(), topics.collect())
}

fn is_valid(name: &str) -> bool {
    check_topic_name(name).is_ok()
}

/// Brings this node's image up to date, and says whether it could.
pub(in crate::api) async fn catch_up(cx: &Context) -> bool {
    let Ok(Ok(image)) = cx.broker.host.timeout(CATCH_UP_WAIT, cx.broker.cluster.catch_up()).await else { return false };
    cx.broker.replicas.reach(&image).await;
    true
}

/// Waits for the new topics, since some clients do not ask twice. Returns the errors that asking again cannot cure.
async fn auto_create<'a>(cx: &Context, names: Vec<&'a str>) -> BTreeMap<&'a str, ErrorCode> {
    let new_topic = |&name: &&str| Ok(if is_internal(name) { NewTopic::internal(name) } else { NewTopic::named(name) });
    let deadline = cx.broker.host.now() + CREATION_WAIT;
    let outcomes = create_topics::create(cx, names.iter().map(new_topic).collect(), false, deadline).await;
    let codes = names.into_iter().zip(outcomes).filter_map(|(name, outcome)| Some((name, outcome.err()?.code())));
    codes.filter(|(_, code)| !code.is_retriable() && *code != ErrorCode::TopicAlreadyExists).collect()
}

fn describe(cx: &Context, image: &Image, topic: &Topic) -> MetadataResponseTopic {
    let partitions =
        topic.partitions_with_ids().map(|(id, it)| partition(cx, image, it).with_partition_index(id.index));
    MetadataResponseTopic::default()
        .with_name(Some(TopicName(topic.name.clone().into())))
        .with_topic_id(topic.id.0)
        .with_is_internal(topic.is_internal())
        .with_partitions(partitions.collect())
}

fn partition(cx: &Context, image: &Image, partition: &Partition) -> MetadataResponsePartition {
    let is_offline = |id: &BrokerId| is_offline(image, *id);
    // A client of v0 fails on a replica that is not in the list of brokers.
    let is_listed = |id: &&BrokerId| cx.version > 0 || !is_offline(id);
    let error = match partition.leader {
        None => Some(ErrorCode::LeaderNotAvailable),
        Some(_) if !partition.replicas.iter().all(|id| is_listed(&id)) => Some(ErrorCode::ReplicaNotAvailable),
        Some(_) => None,
    };
    MetadataResponsePartition::default()
        .with_error_code(error.map_or(0, |code| code.code()))
        .with_leader_id(BrokerId::to_wire(partition.leader).into())
        .with_leader_epoch(partition.leader_epoch.0)
        .with_replica_nodes(partition.replicas.iter().filter(is_listed).map(|id| id.0.into()).collect())
        .with_isr_nodes(partition.isr.iter().map(|id| id.0.into()).collect())
        .with_offline_replicas(partition.replicas.iter().filter(|id| is_offline(id)).map(|id| id.0.into()).collect())
}

pub(super) fn is_offline(image: &Image, id: BrokerId) -> bool {
    image.broker(id).is_none_or(|broker| broker.is_fenced())
}

/// For a request that only reads. `current` is what [`catch_up`] said.
pub(super) fn find_topic<'a>(image: &'a Image, name: &str, current: bool) -> Result<&'a Topic, ApiError> {
    check_topic_name(name)?;
    image.topic_named(name).ok_or_else(|| match current {
        true => ApiError::new(ErrorCode::UnknownTopicOrPartition, format!("there is no topic '{name}'")),
        false => ApiError::new(ErrorCode::LeaderNotAvailable, "no controller answers, so the topic may yet exist"),
    })
}

fn failed(name: Option<TopicName>, code: ErrorCode) -> MetadataResponseTopic {
    MetadataResponseTopic::default().with_name(name).with_error_code(code.code())
}

/// A topic has no name, or has an id before v12.
fn malformed(wanted: &[MetadataRequestTopic]) -> MetadataResponse {
    let code = ErrorCode::InvalidRequest;
    let topics =
        wanted.iter().map(|it| failed(Some(it.name.clone().unwrap_or_default()), code).with_topic_id(it.topic_id));
    MetadataResponse::default().with_topics(topics.collect()).with_error_code(code.code())
}
