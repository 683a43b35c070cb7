//! Requests about nodes, their disks, the quorum and leadership.

use sortie_client::Error;
use sortie_protocol::messages::describe_log_dirs_request::DescribableLogDirTopic;
use sortie_protocol::messages::describe_quorum_request::{PartitionData, TopicData};
use sortie_protocol::messages::elect_leaders_request::TopicPartitions;
use sortie_protocol::messages::list_partition_reassignments_request::ListPartitionReassignmentsTopics;
use sortie_protocol::messages::*;

use super::answer::{Answer, known, node_set, nullable, verdict, word};
use super::call::{Call, text};
use super::session::{KeyType, Session};
use super::topics::TIMEOUT_MS;

/// Each request that a node serves, and its versions.
pub fn served(response: &ApiVersionsResponse) -> impl Iterator<Item = (String, String)> {
    response.api_keys.iter().filter_map(|api| {
        Some((format!("{:?}", ApiKey::try_from(api.api_key).ok()?), format!("{}-{}", api.min_version, api.max_version)))
    })
}

/// `REQUEST` or `FEATURE`, for those to show.
pub async fn api_versions(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let mut request = ApiVersionsRequest::default();
    if call.version::<ApiVersionsRequest>() >= 3 {
        request = request.with_client_software_name(text("sortie")).with_client_software_version(text("1"));
    }
    let response = session.send(call, &request).await?;
    let is_wanted = |name: &str| call.names().any(|wanted| wanted == name);
    for (name, versions) in served(&response).filter(|(name, _)| is_wanted(name)) {
        out.say(format!("{name} {versions}"));
    }
    for it in response.supported_features.iter().filter(|it| is_wanted(&it.name)) {
        out.say(format!("{} supported={}-{}", it.name.as_str(), it.min_version, it.max_version));
    }
    for it in response.finalized_features.iter().filter(|it| is_wanted(&it.name)) {
        let (name, epoch) = (it.name.as_str(), known(response.finalized_features_epoch));
        out.say(format!("{name} finalized={}-{} epoch={epoch}", it.min_version_level, it.max_version_level));
    }
    Ok(())
}

/// `KEY`, of `--type`: 0 is a group and 1 a transactional id.
pub async fn find_coordinator(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let key_type = call.flag("type").unwrap_or(0);
    let usual = session.coordinator_of(if key_type == 1 { KeyType::Transaction } else { KeyType::Group }).await;
    let (request, mut keys) = (FindCoordinatorRequest::default().with_key_type(key_type), call.names().map(text));
    let mut show = |key: &str, code, node: BrokerId| {
        out.say(format!("{}: {} usual-node={}", word(key), verdict(code), node.0 == usual));
    };
    if call.version::<FindCoordinatorRequest>() < 4 {
        let it = session.send(call, &request.with_key(keys.next().unwrap())).await?;
        show(&call.items[0][0], it.error_code, it.node_id);
    } else {
        let found = session.send(call, &request.with_coordinator_keys(keys.collect())).await?.coordinators;
        found.iter().for_each(|it| show(&it.key, it.error_code, it.node_id));
    }
    Ok(())
}

pub async fn describe_cluster(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = DescribeClusterRequest::default()
        .with_include_cluster_authorized_operations(call.has("operations"))
        .with_endpoint_type(call.flag("endpoint").unwrap_or(1))
        .with_include_fenced_brokers(call.has("fenced"));
    let it = session.send(call, &request).await?;
    out.outcome("cluster", it.error_code, &it.error_message);
    if it.error_code == 0 {
        let has_controller = it.brokers.iter().any(|node| node.broker_id == it.controller_id && !node.is_fenced);
        out.say(format!("controller-listed={has_controller} id-length={}", it.cluster_id.len()));
        out.say(format!("endpoint={} operations={:#x}", it.endpoint_type, it.cluster_authorized_operations));
    }
    for node in &it.brokers {
        out.say(format!(
            "broker {} rack={} fenced={}",
            node.broker_id.0,
            nullable(node.rack.as_deref()),
            node.is_fenced
        ));
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn describe_quorum(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.partitions().map(|(name, indexes)| {
        let partitions = indexes.into_iter().map(|index| PartitionData::default().with_partition_index(index));
        TopicData::default().with_topic_name(name).with_partitions(partitions.collect())
    });
    let response = session.send(call, &DescribeQuorumRequest::default().with_topics(topics.collect())).await?;
    out.outcome("request", response.error_code, &response.error_message);
    for (topic, it) in response.topics.iter().flat_map(|topic| topic.partitions.iter().map(move |it| (topic, it))) {
        out.outcome(format!("{}:{}", word(&topic.topic_name), it.partition_index), it.error_code, &it.error_message);
        if it.error_code != 0 {
            continue;
        }
        let [voters, observers] =
            [&it.current_voters, &it.observers].map(|nodes| node_set(nodes.iter().map(|node| node.replica_id)));
        out.say(format!("voters={voters} observers={observers}"));
        for leader in it.current_voters.iter().filter(|voter| voter.replica_id == it.leader_id) {
            let has_all = it.high_watermark > 0 && leader.log_end_offset >= it.high_watermark;
            out.say(format!("the leader votes; has-all-committed={has_all} epoch={}", known(it.leader_epoch.into())));
        }
        for voter in it.current_voters.iter().filter(|voter| session.nodes().contains(&voter.replica_id.0)) {
            let [end, fetched, caught_up] =
                [voter.log_end_offset, voter.last_fetch_timestamp, voter.last_caught_up_timestamp].map(known);
            out.say(format!("voter {} end={end} fetched={fetched} caught-up={caught_up}", voter.replica_id.0));
        }
    }
    for node in &response.nodes {
        out.say(format!("node {} listeners={}", node.node_id.0, node.listeners.len()));
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn describe_log_dirs(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call
        .partitions()
        .map(|(name, indexes)| DescribableLogDirTopic::default().with_topic(name).with_partitions(indexes));
    let response = session.send(call, &DescribeLogDirsRequest::default().with_topics(call.unless_all(topics))).await?;
    out.say(format!("request: {}", verdict(response.error_code)));
    for dir in &response.results {
        let (verdict, total, usable) = (verdict(dir.error_code), known(dir.total_bytes), known(dir.usable_bytes));
        let is_named = !dir.log_dir.is_empty();
        out.say(format!(
            "directory: {verdict} named={is_named} total={total} usable={usable} cordoned={}",
            dir.is_cordoned
        ));
        for topic in dir.topics.iter().filter(|topic| call.shows(&topic.name)) {
            out.say(format!("{}: partitions={}", word(&topic.name), topic.partitions.len()));
            for it in &topic.partitions {
                let (name, index, size) = (word(&topic.name), it.partition_index, it.partition_size);
                out.say(format!("{name}:{index} size={size} lag={} future={}", it.offset_lag, it.is_future_key));
            }
        }
    }
    Ok(())
}

/// `TOPIC PARTITION...`, with `--type=N`: 0 is preferred and 1 unclean.
pub async fn elect_leaders(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics =
        call.partitions().map(|(name, indexes)| TopicPartitions::default().with_topic(name).with_partitions(indexes));
    let request = ElectLeadersRequest::default()
        .with_election_type(call.flag("type").unwrap_or(0))
        .with_topic_partitions(call.unless_all(topics))
        .with_timeout_ms(TIMEOUT_MS);
    let response = session.send(call, &request).await?;
    out.say(format!("request: {}", verdict(response.error_code)));
    for topic in response.replica_election_results.iter().filter(|topic| call.shows(&topic.topic)) {
        for it in &topic.partition_result {
            out.outcome(format!("{}:{}", word(&topic.topic), it.partition_id), it.error_code, &it.error_message);
        }
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn list_reassignments(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.partitions().map(|(name, indexes)| {
        ListPartitionReassignmentsTopics::default().with_name(name).with_partition_indexes(indexes)
    });
    let request = ListPartitionReassignmentsRequest::default().with_topics(call.unless_all(topics));
    let response = session.send(call, &request.with_timeout_ms(TIMEOUT_MS)).await?;
    out.outcome(format!("{} topics", response.topics.len()), response.error_code, &response.error_message);
    Ok(())
}
