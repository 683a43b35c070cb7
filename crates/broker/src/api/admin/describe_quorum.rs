//! DescribeQuorum: the metadata log, under the name that Kafka gives its own. Offsets count Raft entries.
//!
//! v1 adds times, and v2 the disks' ids and the voters' addresses.

use sortie_cluster::{QuorumMember, QuorumReport};
use sortie_metadata::{DiskId, Endpoint, Image};
use sortie_protocol::messages::describe_quorum_response::{Listener, Node, PartitionData, ReplicaState, TopicData};
use sortie_protocol::messages::{self, DescribeQuorumRequest, DescribeQuorumResponse, TopicName};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, Uuid};

use super::Context;
use super::changes::{deadline, on_the_wire};

const METADATA_TOPIC: &str = "__cluster_metadata";

pub(super) async fn handle(cx: &Context, request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let is_the_log = matches!(&request.topics[..], [topic] if topic.topic_name.as_str() == METADATA_TOPIC
        && matches!(&topic.partitions[..], [partition] if partition.partition_index == 0));
    if !is_the_log {
        return unknown(request);
    }
    match cx.broker.cluster.describe_quorum(deadline(cx, 0)).await {
        Ok(report) => describe(cx, &report),
        Err(error) => {
            let (code, message) = on_the_wire(Some(error));
            DescribeQuorumResponse::default().with_error_code(code).with_error_message(message)
        }
    }
}

fn unknown(request: DescribeQuorumRequest) -> DescribeQuorumResponse {
    let error = ApiError::new(ErrorCode::UnknownTopicOrPartition, "ask for partition 0 of __cluster_metadata alone");
    let (code, message) = on_the_wire(Some(error));
    let failed = PartitionData::default().with_error_code(code).with_error_message(message);
    let topics = request.topics.into_iter().map(|topic| {
        let partitions = topic.partitions.iter().map(|it| failed.clone().with_partition_index(it.partition_index));
        TopicData::default().with_topic_name(topic.topic_name).with_partitions(partitions.collect())
    });
    DescribeQuorumResponse::default().with_topics(topics.collect())
}

fn describe(cx: &Context, report: &QuorumReport) -> DescribeQuorumResponse {
    let image = cx.broker.cluster.images().borrow().clone();
    let (now, last) = (cx.broker.host.wall_ms(), report.members.iter().map(|member| member.end).max().flatten());
    let state = |member: &QuorumMember| {
        let heard = member.silent_for.map_or(-1, |silence| now - silence.as_millis() as i64);
        ReplicaState::default()
            .with_replica_id(id_of(&image, member.disk))
            .with_replica_directory_id(if cx.version >= 2 { Uuid::from_u128(member.disk.0) } else { Uuid::nil() })
            .with_log_end_offset(member.end.map_or(-1, |end| end as i64))
            .with_last_fetch_timestamp(heard)
            .with_last_caught_up_timestamp(if member.end == last { heard } else { -1 })
    };
    let (voters, learners): (Vec<_>, Vec<_>) = report.members.iter().partition(|member| member.votes);
    let states = |members: &[&QuorumMember]| {
        let mut states = Vec::from_iter(members.iter().map(|member| state(member)));
        states.sort_by_key(|state| state.replica_id);
        states
    };
    let partition = PartitionData::default()
        .with_leader_id(id_of(&image, report.leader))
        .with_leader_epoch(report.term as i32)
        .with_high_watermark(report.committed as i64)
        .with_current_voters(states(&voters))
        .with_observers(states(&learners));
    let voting = image.brokers().filter(|broker| cx.version >= 2 && voters.iter().any(|it| it.disk == broker.disk));
    let nodes = voting.filter_map(|broker| {
        let Endpoint { host, port } = Endpoint::parse(&broker.peer)?;
        let listener = Listener::default().with_name("CONTROLLER".into()).with_host(host.into()).with_port(port);
        Some(Node::default().with_node_id(broker.id.0.into()).with_listeners(vec![listener]))
    });
    let topic = TopicData::default().with_topic_name(TopicName(METADATA_TOPIC.into())).with_partitions(vec![partition]);
    DescribeQuorumResponse::default().with_topics(vec![topic]).with_nodes(nodes.collect())
}

/// -1 for a disk that has yet to register, or has been replaced.
fn id_of(image: &Image, disk: DiskId) -> messages::BrokerId {
    BrokerId::to_wire(image.broker_with_disk(disk).map(|broker| broker.id)).into()
}
