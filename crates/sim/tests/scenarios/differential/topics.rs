//! Requests that create, grow, describe and delete topics.

use std::collections::BTreeMap;

use sortie_client::Error;
use sortie_protocol::Uuid;
use sortie_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use sortie_protocol::messages::create_topics_request::{CreatableReplicaAssignment, CreatableTopicConfig};
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use sortie_protocol::messages::metadata_request::MetadataRequestTopic;
use sortie_protocol::messages::*;

use super::answer::{Answer, list, node_set, nullable, verdict, word};
use super::call::{Call, number, numbers, pairs, text, text_or_null};
use super::configs::source;
use super::session::Session;
use crate::harness::{topic, topic_name};

pub const TIMEOUT_MS: i32 = 30_000;
const UNKNOWN_ID: Uuid = Uuid::from_u128(0x1234_5678_9abc_def0_1234_5678_9abc_def0);

/// The ids that each name has had. `a#2` is the second that was seen for topic `a`.
#[derive(Default)]
pub struct Ids(BTreeMap<String, Vec<Uuid>>);

impl Ids {
    fn show(&mut self, name: &Option<TopicName>, id: Uuid) -> String {
        let seen = self.0.iter().find_map(|(name, ids)| Some((name, ids.iter().position(|it| *it == id)?)));
        match (seen, name) {
            _ if id.is_nil() => "none".into(),
            (Some((name, index)), _) => format!("{}#{}", word(name), index + 1),
            (None, Some(new)) if id != UNKNOWN_ID => {
                self.0.entry(new.to_string()).or_default().push(id);
                self.show(name, id)
            }
            _ => "unknown".into(),
        }
    }

    /// A name without a number stands for its latest id.
    pub fn find(&self, word: &str) -> Uuid {
        let id = match word.split_once('#') {
            Some((name, nth)) => self.0.get(name).and_then(|ids| ids.get(number::<usize>(nth) - 1)),
            None => self.0.get(word).and_then(|ids| ids.last()),
        };
        id.copied().unwrap_or(UNKNOWN_ID)
    }

    /// The topic of an answer that has either its name or its id.
    pub fn name<'a>(&'a self, name: &'a str, id: Uuid) -> &'a str {
        let by_id = || self.0.iter().find(|(_, ids)| ids.contains(&id)).map_or("?", |it| it.0);
        if id.is_nil() { name } else { by_id() }
    }

    /// An item of the form `NAME [id=ID]`.
    fn name_and_id(&self, item: &[String]) -> (Option<TopicName>, Uuid) {
        (text_or_null(&item[0]).map(TopicName), pairs(&item[1..]).next().map_or(Uuid::nil(), |(_, id)| self.find(id)))
    }
}

fn brokers(word: &str) -> Vec<BrokerId> {
    numbers(word).into_iter().map(BrokerId).collect()
}

fn named(name: &Option<TopicName>) -> String {
    nullable(name.as_ref().map(|name| name.as_str()))
}

/// `NAME [partitions=N] [replicas=N] [PARTITION=NODE,...]... [SETTING=VALUE]...`
pub async fn create(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.items.iter().map(|item| {
        let mut topic = topic(&item[0], -1, &[]);
        for (name, value) in pairs(&item[1..]) {
            match (name, name.parse()) {
                ("partitions", _) => topic.num_partitions = number(value),
                ("replicas", _) => topic.replication_factor = number(value),
                (_, Ok(index)) => topic.assignments.push(
                    CreatableReplicaAssignment::default().with_partition_index(index).with_broker_ids(brokers(value)),
                ),
                _ => topic
                    .configs
                    .push(CreatableTopicConfig::default().with_name(text(name)).with_value(text_or_null(value))),
            }
        }
        topic
    });
    let request = CreateTopicsRequest::default()
        .with_topics(topics.collect())
        .with_timeout_ms(TIMEOUT_MS)
        .with_validate_only(call.has("validate"));
    for topic in session.send(call, &request).await?.topics {
        let name = word(&topic.name);
        out.outcome(&name, topic.error_code, &topic.error_message);
        if topic.error_code == 0 && topic.num_partitions >= 0 {
            let id = if call.has("validate") { Uuid::nil() } else { topic.topic_id };
            let id = session.ids.show(&Some(topic.name), id);
            out.say(format!(
                "{name}: partitions={} replicas={} id={id}",
                topic.num_partitions, topic.replication_factor
            ));
        }
        let shown = call.flags::<String>("show");
        for it in
            topic.configs.iter().flatten().filter(|it| it.config_source == 1 || shown.contains(&it.name.to_string()))
        {
            out.say(format!("{name}: {}={} {}", &*it.name, nullable(it.value.as_deref()), source(it.config_source)));
        }
    }
    Ok(())
}

/// `NAME [id=ID]`
pub async fn delete(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let mut request = DeleteTopicsRequest::default().with_timeout_ms(TIMEOUT_MS);
    for (name, id) in call.items.iter().map(|item| session.ids.name_and_id(item)) {
        match call.version::<DeleteTopicsRequest>() {
            ..6 => request.topic_names.extend(name),
            _ => request.topics.push(DeleteTopicState::default().with_name(name).with_topic_id(id)),
        }
    }
    for topic in session.send(call, &request).await?.responses {
        let id = session.ids.show(&topic.name, topic.topic_id);
        out.outcome(format!("{} id={id}", named(&topic.name)), topic.error_code, &topic.error_message);
    }
    Ok(())
}

/// `NAME COUNT [NODE,...]...`, with the nodes of each new partition. `--no-assignments` sends an empty list of them.
pub async fn create_partitions(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.items.iter().map(|item| {
        let assignments = item[2..].iter().map(|it| CreatePartitionsAssignment::default().with_broker_ids(brokers(it)));
        CreatePartitionsTopic::default()
            .with_name(topic_name(&item[0]))
            .with_count(number(&item[1]))
            .with_assignments((item.len() > 2 || call.has("no-assignments")).then(|| assignments.collect()))
    });
    let request = CreatePartitionsRequest::default()
        .with_topics(topics.collect())
        .with_timeout_ms(TIMEOUT_MS)
        .with_validate_only(call.has("validate"));
    for topic in session.send(call, &request).await?.results {
        out.outcome(word(&topic.name), topic.error_code, &topic.error_message);
    }
    Ok(())
}

/// `NAME [id=ID]`. Which nodes have a partition is shown with `--placed`, for topics that were placed by hand.
pub async fn metadata(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.items.iter().map(|item| session.ids.name_and_id(item));
    let topics = topics.map(|(name, id)| MetadataRequestTopic::default().with_name(name).with_topic_id(id));
    let request = MetadataRequest::default()
        .with_topics(call.unless_all(topics))
        .with_allow_auto_topic_creation(call.has("create") || call.version::<MetadataRequest>() < 4)
        .with_include_topic_authorized_operations(call.has("operations"));
    let response = session.send(call, &request).await?;
    if call.has("brokers") {
        let ids = Vec::from_iter(response.brokers.iter().map(|broker| broker.node_id));
        let (has_controller, has_id) = (ids.contains(&response.controller_id), response.cluster_id.is_some());
        out.say(format!("brokers={} controller-listed={has_controller} cluster-id={has_id}", node_set(ids)));
    }
    for topic in response.topics.iter().filter(|topic| call.shows(&named(&topic.name))) {
        let (name, id) = (named(&topic.name), session.ids.show(&topic.name, topic.topic_id));
        let mut line = format!("{name}: {} id={id} partitions={}", verdict(topic.error_code), topic.partitions.len());
        line += if topic.is_internal { " internal" } else { "" };
        if topic.topic_authorized_operations != i32::MIN {
            line += &format!(" operations={:#x}", topic.topic_authorized_operations);
        }
        out.say(line);
        for it in topic.partitions.iter().filter(|_| !call.has("brief")) {
            let nodes = [&it.replica_nodes, &it.isr_nodes, &it.offline_replicas];
            let state = placement(call, it.leader_id, it.leader_epoch, nodes);
            out.say(format!("{name}:{} {} {state}", it.partition_index, verdict(it.error_code)));
        }
    }
    Ok(())
}

fn placement(call: &Call, leader: BrokerId, epoch: i32, [replicas, isr, offline]: [&Vec<BrokerId>; 3]) -> String {
    let epoch = if call.has("epochs") { format!(" epoch={epoch}") } else { String::new() };
    if !call.has("placed") {
        let is_first = replicas.first() == Some(&leader);
        return format!("first-leads={is_first} replicas={} isr={}{epoch}", replicas.len(), isr.len());
    }
    let (replicas, isr, offline) =
        (list(replicas.iter().map(|id| id.0)), node_set(isr.clone()), node_set(offline.clone()));
    format!("leader={} replicas={replicas} isr={isr} offline={offline}{epoch}", leader.0)
}

/// `NAME`, with `--limit=N` and `--cursor=NAME:PARTITION`.
pub async fn describe_partitions(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let cursor = call.flag::<String>("cursor").map(|cursor| {
        let (name, index) = cursor.split_once(':').unwrap();
        Cursor::default().with_topic_name(topic_name(name)).with_partition_index(number(index))
    });
    let request = DescribeTopicPartitionsRequest::default()
        .with_topics(call.names().map(|name| TopicRequest::default().with_name(topic_name(name))).collect())
        .with_response_partition_limit(call.flag("limit").unwrap_or(2000))
        .with_cursor(cursor);
    let response = session.send(call, &request).await?;
    for (place, topic) in (1..).zip(response.topics.iter().filter(|topic| call.shows(&named(&topic.name)))) {
        let (name, id) = (named(&topic.name), session.ids.show(&topic.name, topic.topic_id));
        let (verdict_of_topic, operations) = (verdict(topic.error_code), topic.topic_authorized_operations);
        let internal = if topic.is_internal { "internal" } else { "" };
        out.say(format!("{place} {name}: {verdict_of_topic} id={id} operations={operations:#x} {internal}"));
        for (nth, it) in (1..).zip(&topic.partitions) {
            let nodes = [&it.replica_nodes, &it.isr_nodes, &it.offline_replicas];
            let state = placement(call, it.leader_id, it.leader_epoch, nodes);
            let [elr, last] = [&it.eligible_leader_replicas, &it.last_known_elr]
                .map(|ids| ids.clone().map_or("null".into(), node_set));
            let (index, verdict) = (it.partition_index, verdict(it.error_code));
            out.say(format!("{place}.{nth} {name}:{index} {verdict} {state} elr={elr} last-elr={last}"));
        }
    }
    let next = response.next_cursor.map(|next| format!("{}:{}", word(&next.topic_name), next.partition_index));
    out.say(format!("next={}", next.as_deref().unwrap_or("null")));
    Ok(())
}
