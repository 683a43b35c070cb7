//! Consumer groups and their offsets, through the wire.

mod admin;
mod consumers;
mod members;
mod migration;

use sortie_client::{Connection, Error};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::leave_group_request::MemberIdentity;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::{
    FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest,
    OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest, SyncGroupResponse,
};
use sortie_protocol::wire::Request;
use sortie_protocol::{BrokerId, StrBytes, Uuid};
use tokio::time::timeout;

use crate::harness::{Cluster, Node, eventually, seconds, topic, topic_name};

const TOPIC: &str = "orders";
const NEWEST: i16 = 10;

type Outcome<T> = Result<T, ErrorCode>;

/// A member of a group, or an outsider until it joins.
struct Member<'a> {
    cluster: &'a Cluster,
    /// Each request goes at this version, or at the nearest that it has.
    version: i16,
    group: GroupId,
    topic_id: Uuid,
    id: StrBytes,
    instance: Option<StrBytes>,
    generation: i32,
    connection: Option<Connection>,
    /// Nodes take turns to be asked for the coordinator.
    lookups: usize,
}

impl<'a> Member<'a> {
    /// Creates the topic too.
    async fn first(cluster: &'a Cluster) -> Self {
        let topic_id = create_topic(cluster).await;
        let (group, id) = (GroupId("billing".into()), StrBytes::new());
        Self {
            cluster,
            version: NEWEST,
            group,
            topic_id,
            id,
            instance: None,
            generation: -1,
            connection: None,
            lookups: 0,
        }
    }

    fn another(&self) -> Self {
        let (group, instance) = (self.group.clone(), self.instance.clone());
        Self { group, instance, id: StrBytes::new(), generation: -1, connection: None, ..*self }
    }

    fn version_of<R: Request>(&self) -> i16 {
        self.version.clamp(R::VERSIONS.min, R::VERSIONS.max)
    }

    async fn find_coordinator(&mut self) -> Result<(&'a Node, Connection), Error> {
        let version = self.version_of::<FindCoordinatorRequest>();
        self.lookups += 1;
        let asked = &self.cluster.nodes[self.lookups % self.cluster.nodes.len()];
        let mut connection = self.cluster.client.connect(&format!("{asked}:9092")).await?;
        let (request, key) = (FindCoordinatorRequest::default(), self.group.0.clone());
        let (error, id) = if version < 4 {
            let found = connection.call_at(version, &request.with_key(key)).await?;
            (found.error_code, found.node_id)
        } else {
            let found = connection.call_at(version, &request.with_coordinator_keys(vec![key])).await?;
            (found.coordinators[0].error_code, found.coordinators[0].node_id)
        };
        Error::check(error, None)?;
        let node = self.cluster.node(BrokerId(id.0));
        Ok((node, Connection::open(&self.cluster.clients.host(), &format!("{node}:9092"), seconds(20)).await?))
    }

    /// Connects to the coordinator, once there is one that answers.
    async fn connect(&mut self) -> &'a Node {
        let attempt = async || {
            // A node without power is silent, and the member's session would not outlast the usual wait for it.
            let found = timeout(seconds(1), self.find_coordinator()).await.map_err(|error| error.to_string())?;
            let (node, connection) = found.map_err(|error| error.to_string())?;
            self.connection = Some(connection);
            self.fetch().await.map(|_| node).map_err(|error| format!("{node} answers {error}"))
        };
        eventually(attempt).await
    }

    async fn call<R: Request>(&mut self, request: R) -> Outcome<R::Response> {
        let version = self.version_of::<R>();
        self.connection.as_mut().unwrap().call_at(version, &request).await.map_err(|_| NetworkException)
    }

    async fn join(&mut self) -> Outcome<JoinGroupResponse> {
        self.join_with("wish".into()).await
    }

    async fn join_with(&mut self, subscription: Vec<u8>) -> Outcome<JoinGroupResponse> {
        loop {
            let protocol = JoinGroupRequestProtocol::default()
                .with_name("range".into())
                .with_metadata(subscription.clone().into());
            let request = JoinGroupRequest::default()
                .with_group_id(self.group.clone())
                .with_member_id(self.id.clone())
                .with_group_instance_id(self.instance.clone())
                .with_session_timeout_ms(10_000)
                .with_rebalance_timeout_ms(10_000)
                .with_protocol_type("consumer".into())
                .with_protocols(vec![protocol]);
            let response = self.call(request).await?;
            self.id = response.member_id.clone();
            if outcome(response.error_code) == Err(MemberIdRequired) {
                assert!(self.version >= 4 && self.instance.is_none());
                continue;
            }
            outcome(response.error_code)?;
            self.generation = response.generation_id;
            return Ok(response);
        }
    }

    /// Returns its assignment. A leader assigns each member its own id.
    async fn sync(&mut self, joined: &JoinGroupResponse) -> Outcome<StrBytes> {
        let assignments = joined.members.iter().map(|member| {
            assert_eq!(member.metadata, "wish");
            let assignment = SyncGroupRequestAssignment::default().with_member_id(member.member_id.clone());
            assignment.with_assignment(member.member_id.clone().into())
        });
        Ok(self.sync_with(joined, assignments.collect()).await?.assignment.try_into().unwrap())
    }

    async fn sync_with(
        &mut self,
        joined: &JoinGroupResponse,
        assignments: Vec<SyncGroupRequestAssignment>,
    ) -> Outcome<SyncGroupResponse> {
        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some("consumer".into()))
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(assignments);
        let response = self.call(request).await?;
        outcome(response.error_code).map(|()| response)
    }

    /// Joins and syncs. Returns the generation.
    async fn enter(&mut self) -> i32 {
        self.connect().await;
        let joined = self.join().await.unwrap();
        assert_eq!(self.sync(&joined).await.unwrap(), self.id);
        self.generation
    }

    async fn heartbeat(&mut self) -> Outcome<()> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation);
        outcome(self.call(request).await?.error_code)
    }

    async fn leave(&mut self) -> Outcome<()> {
        let request = LeaveGroupRequest::default().with_group_id(self.group.clone());
        if self.version < 3 {
            return outcome(self.call(request.with_member_id(self.id.clone())).await?.error_code);
        }
        let me =
            MemberIdentity::default().with_member_id(self.id.clone()).with_group_instance_id(self.instance.clone());
        let response = self.call(request.with_members(vec![me])).await?;
        outcome(response.error_code).and_then(|()| outcome(response.members[0].error_code))
    }

    async fn commit(&mut self, offset: i64) -> Outcome<()> {
        self.commit_all(vec![position(0, offset, "note")]).await?[0]
    }

    async fn commit_all(&mut self, partitions: Vec<OffsetCommitRequestPartition>) -> Outcome<Vec<Outcome<()>>> {
        let topic = OffsetCommitRequestTopic::default().with_name(topic_name(TOPIC)).with_topic_id(self.topic_id);
        let request = OffsetCommitRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic.with_partitions(partitions)]);
        let response = self.call(request).await?;
        Ok(response.topics[0].partitions.iter().map(|partition| outcome(partition.error_code)).collect())
    }

    /// The committed offset of partition 0, or -1.
    async fn fetch(&mut self) -> Outcome<i64> {
        Ok(self.fetch_of(Some(vec![0])).await?[0].0)
    }

    /// The offset, leader epoch and metadata of these partitions, or of all that have them.
    async fn fetch_of(&mut self, partitions: Option<Vec<i32>>) -> Outcome<Vec<(i64, i32, String)>> {
        // The two shapes of response have the same fields.
        macro_rules! positions {
            ($answer:expr) => {{
                outcome($answer.error_code)?;
                let partitions = $answer.topics.iter().flat_map(|topic| &topic.partitions);
                let positions = partitions.map(|it| {
                    outcome(it.error_code)?;
                    Ok((it.committed_offset, it.committed_leader_epoch, it.metadata.as_deref().unwrap().to_owned()))
                });
                positions.collect()
            }};
        }
        let request = OffsetFetchRequest::default().with_require_stable(self.version >= 7);
        if self.version < 8 {
            let topic = OffsetFetchRequestTopic::default().with_name(topic_name(TOPIC));
            let topics = partitions.map(|indexes| vec![topic.with_partition_indexes(indexes)]);
            let response = self.call(request.with_group_id(self.group.clone()).with_topics(topics)).await?;
            positions!(response)
        } else {
            let topic = OffsetFetchRequestTopics::default().with_name(topic_name(TOPIC)).with_topic_id(self.topic_id);
            let topics = partitions.map(|indexes| vec![topic.with_partition_indexes(indexes)]);
            let group = OffsetFetchRequestGroup::default().with_group_id(self.group.clone()).with_topics(topics);
            let response = self.call(request.with_groups(vec![group])).await?;
            positions!(response.groups[0])
        }
    }
}

fn outcome(code: i16) -> Outcome<()> {
    ErrorCode::try_from_code(code).map_or(Ok(()), Err)
}

fn position(partition: i32, offset: i64, metadata: &str) -> OffsetCommitRequestPartition {
    OffsetCommitRequestPartition::default()
        .with_partition_index(partition)
        .with_committed_offset(offset)
        .with_committed_leader_epoch(4)
        .with_committed_metadata(Some(metadata.to_owned().into()))
}

async fn create_topic(cluster: &Cluster) -> Uuid {
    cluster.client.create_topic(topic(TOPIC, 2, &[])).await.unwrap()[0].topic_id.0
}

fn others<'a>(cluster: &'a Cluster, node: &Node) -> Vec<&'a Node> {
    cluster.nodes.iter().filter(|other| other.id() != node.id()).collect()
}
