//! Consumer groups and their offsets, through the wire.

use std::cell::Cell;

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
    DeleteTopicsRequest, FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, JoinGroupResponse,
    LeaveGroupRequest, OffsetCommitRequest, OffsetFetchRequest, SyncGroupRequest,
};
use sortie_protocol::wire::Request;
use sortie_protocol::{BrokerId, StrBytes, Uuid};
use tokio::join;
use tokio::time::timeout;

use crate::harness::{Cluster, Node, REPLICATION, Setup, eventually, millis, run, seconds, topic, topic_name};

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
        loop {
            let protocol = JoinGroupRequestProtocol::default().with_name("range".into()).with_metadata("wish".into());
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
        let request = SyncGroupRequest::default()
            .with_group_id(self.group.clone())
            .with_member_id(self.id.clone())
            .with_group_instance_id(self.instance.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(Some("consumer".into()))
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(assignments.collect());
        let response = self.call(request).await?;
        outcome(response.error_code).map(|()| response.assignment.try_into().unwrap())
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

#[test]
fn a_group_forms_commits_and_shrinks_at_every_version() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let template = Member::first(cluster).await;
        for version in 0..=NEWEST {
            let mut a = Member { version, group: GroupId(format!("v{version}").into()), ..template.another() };
            let mut b = a.another();
            assert_eq!(join!(a.enter(), b.enter()), (1, 1));
            assert_eq!((a.heartbeat().await, a.fetch().await), (Ok(()), Ok(-1)));

            let positions = vec![position(0, 7, "note"), position(1, 7, &"x".repeat(4097)), position(2, 7, "")];
            let outcomes = a.commit_all(positions).await.unwrap();
            assert_eq!(outcomes, [Ok(()), Err(OffsetMetadataTooLarge), Err(UnknownTopicOrPartition)]);
            let stored = (7, if version >= 6 { 4 } else { -1 }, "note".to_owned());
            assert_eq!(b.fetch_of(Some(vec![0, 1])).await.unwrap(), [stored.clone(), (-1, -1, String::new())]);
            if version >= 2 {
                assert_eq!(b.fetch_of(None).await.unwrap(), [stored]);
            }

            assert_eq!((b.leave().await, b.leave().await), (Ok(()), Err(UnknownMemberId)));
            assert_eq!((a.heartbeat().await, b.commit(8).await), (Err(RebalanceInProgress), Err(UnknownMemberId)));
            assert_eq!(a.enter().await, 2);

            b.group = GroupId("nobody's".into());
            let coordinator = b.connect().await;
            assert_eq!(b.commit(1).await, Err(if version >= 9 { GroupIdNotFound } else { IllegalGeneration }));
            b.connection = Some(others(cluster, coordinator)[0].connect().await);
            assert_eq!([b.heartbeat().await, b.leave().await, b.commit(1).await], [Err(NotCoordinator); 3]);
            assert_eq!((b.fetch().await, b.join().await.err()), (Err(NotCoordinator), Some(NotCoordinator)));
        }
    });
}

#[test]
fn a_static_member_restarts_without_a_rebalance_and_its_twin_is_fenced() {
    run(Setup::nodes(3), async |cluster| {
        let mut old = Member { instance: Some("pod-0".into()), ..Member::first(cluster).await };
        old.enter().await;
        let mut new = old.another();
        let coordinator = new.connect().await;
        let joined = new.join().await.unwrap();
        assert!(joined.generation_id == 1 && joined.skip_assignment);
        assert_eq!(new.sync(&joined).await.unwrap(), old.id, "it has its predecessor's assignment");

        coordinator.cut_power();
        join!(old.connect(), new.connect());
        assert_eq!((old.commit(1).await, new.commit(2).await), (Err(FencedInstanceId), Ok(())));
        let mut operator = Member { connection: old.connection.take(), ..old.another() };
        assert_eq!((operator.leave().await, new.heartbeat().await), (Ok(()), Err(UnknownMemberId)));
    });
}

#[test]
fn t6_a_group_outlives_its_coordinator_and_no_generation_comes_twice() {
    run(Setup::nodes(3), async |cluster| {
        let mut a = Member::first(cluster).await;
        let mut b = a.another();
        join!(a.enter(), b.enter());
        a.connect().await.cut_power();
        join!(a.connect(), b.connect());
        for _ in 0..20 {
            assert_eq!((a.heartbeat().await, b.heartbeat().await), (Ok(()), Ok(())));
            cluster.sleep(seconds(1)).await;
        }

        cluster.settle().await;
        b.connect().await;
        b.leave().await.unwrap();
        let coordinator = a.connect().await;
        assert_eq!(a.join().await.unwrap().generation_id, 2);
        coordinator.cut_power();
        assert_eq!(a.enter().await, 3);
    });
}

#[test]
fn t8_offsets_never_go_back_through_failovers() {
    run(Setup::nodes(3), async |cluster| {
        let mut member = Member::first(cluster).await;
        let mut watcher = member.another();
        let done = Cell::new(false);
        let commit_and_fetch = async {
            let (mut sent, mut known) = (-1, -1);
            member.connect().await;
            while !done.get() {
                sent += 1;
                // Bulky, so that the log is soon loaded in several pieces.
                match member.commit_all(vec![position(0, sent, &"x".repeat(4000))]).await.as_deref() {
                    Ok([Ok(())]) => known = sent,
                    Ok([Err(NotCoordinator | CoordinatorNotAvailable | CoordinatorLoadInProgress)]) | Err(_) => {
                        member.connect().await;
                    }
                    other => panic!("{other:?}"),
                }
                if let Ok(fetched) = member.fetch().await {
                    assert!((known..=sent).contains(&fetched), "{fetched} is outside {known}..={sent}");
                    known = fetched;
                }
                cluster.sleep(millis(10)).await;
            }
            assert!(known > 100, "only {known} commits got through");
        };
        let faults = async {
            for round in 0..5 {
                cluster.sleep(seconds(1)).await;
                let coordinator = watcher.connect().await;
                match round {
                    0 => coordinator.kill(),
                    1 => coordinator.stop().await,
                    2 => cluster.isolate(coordinator),
                    3 => coordinator.cut_power(),
                    _ => cluster.nodes.iter().for_each(|node| node.cut_power()),
                }
                cluster.sleep(seconds(5)).await;
                cluster.settle().await;
            }
            cluster.sleep(seconds(1)).await;
            done.set(true);
        };
        join!(commit_and_fetch, faults);
    });
}

#[test]
fn t8_an_offset_that_is_not_replicated_is_not_shown() {
    run(Setup::nodes(3), async |cluster| {
        let mut writer = Member::first(cluster).await;
        // Old enough not to ask for a confirmation of leadership.
        let mut reader = Member { version: 6, ..writer.another() };
        let (coordinator, _) = join!(writer.connect(), reader.connect());
        writer.commit(1).await.unwrap();
        cluster.hold(REPLICATION, coordinator, &others(cluster, coordinator));
        let read_meanwhile = async {
            cluster.sleep(millis(100)).await;
            reader.fetch().await
        };
        assert_eq!(
            join!(writer.commit(2), read_meanwhile),
            (Err(CoordinatorNotAvailable), Err(CoordinatorNotAvailable))
        );
        cluster.isolate(coordinator);
        coordinator.cut_power();
        reader.connect().await;
        assert_eq!(reader.fetch().await, Ok(1));
    });
}

#[test]
fn with_too_few_replicas_members_stay_and_commits_wait_their_turn() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let mut member = Member::first(cluster).await;
        member.enter().await;
        let coordinator = member.connect().await;
        cluster.hold(REPLICATION, coordinator, &others(cluster, coordinator));
        for offset in 0..15 {
            assert_eq!((member.commit(offset).await, member.heartbeat().await), (Err(CoordinatorNotAvailable), Ok(())));
            cluster.sleep(seconds(1)).await;
        }
        cluster.world.heal_all();
        eventually(async || member.commit(20).await.map_err(|error| error.to_string())).await;
        assert_eq!(member.fetch().await, Ok(20));
    });
}

#[test]
fn r14_a_deposed_coordinator_gives_no_stable_offset() {
    run(Setup::nodes(3), async |cluster| {
        let mut stranded = Member::first(cluster).await;
        let coordinator = stranded.connect().await;
        stranded.commit(1).await.unwrap();
        cluster.isolate(coordinator);
        let mut other = stranded.another();
        other.connect().await;
        other.commit(2).await.unwrap();
        assert!(matches!(stranded.fetch().await, Err(NotCoordinator | CoordinatorNotAvailable)));
        let is_sent_away =
            async || stranded.heartbeat().await.err().filter(|&error| error == NotCoordinator).ok_or("no".into());
        eventually(is_sent_away).await;
    });
}

#[test]
fn c4_a_topic_that_is_created_again_has_no_offsets() {
    run(Setup::nodes(3), async |cluster| {
        let mut member = Member { version: 9, ..Member::first(cluster).await };
        let coordinator = member.connect().await;
        member.commit(7).await.unwrap();
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name(TOPIC)]).with_timeout_ms(5000);
        let deleted = others(cluster, coordinator)[0].connect().await.call_at(5, &delete).await.unwrap();
        outcome(deleted.responses[0].error_code).unwrap();
        let new_id = create_topic(cluster).await;
        assert_eq!((member.fetch().await, member.fetch_of(None).await), (Ok(-1), Ok(vec![])));

        member.version = NEWEST;
        assert_eq!((member.commit(8).await, member.fetch().await), (Err(UnknownTopicId), Err(UnknownTopicId)));
        member.topic_id = new_id;
        coordinator.cut_power();
        member.connect().await;
        assert_eq!((member.fetch().await, member.commit(1).await, member.fetch().await), (Ok(-1), Ok(()), Ok(1)));
    });
}
