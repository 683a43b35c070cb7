//! Adding and describing partitions, electing their leaders on demand, and describing the quorum.

use sortie_client::{Acks, Connection, Partition};
use sortie_protocol::ErrorCode::{self, *};
use sortie_protocol::Offset;
use sortie_protocol::messages::create_partitions_request::{CreatePartitionsAssignment, CreatePartitionsTopic};
use sortie_protocol::messages::describe_topic_partitions_request::{Cursor, TopicRequest};
use sortie_protocol::messages::elect_leaders_request::TopicPartitions;
use sortie_protocol::messages::*;

use crate::admin::{code, create, versions};
use crate::harness::{Node, REPLICATION, Setup, eventually, run, seconds, topic, topic_name};

fn growth(name: &str, count: i32, assignments: Option<&[&[i32]]>) -> CreatePartitionsTopic {
    let assignment =
        |ids: &&[i32]| CreatePartitionsAssignment::default().with_broker_ids(ids.iter().map(|&id| id.into()).collect());
    CreatePartitionsTopic::default()
        .with_name(topic_name(name))
        .with_count(count)
        .with_assignments(assignments.map(|assignments| assignments.iter().map(assignment).collect()))
}

async fn grow(broker: &mut Connection, version: i16, topics: Vec<CreatePartitionsTopic>) -> Vec<Option<ErrorCode>> {
    let response = broker.call_at(version, &CreatePartitionsRequest::default().with_topics(topics)).await.unwrap();
    response.results.iter().map(|result| code(result.error_code)).collect()
}

fn describing(names: &[&str]) -> DescribeTopicPartitionsRequest {
    let topics = names.iter().map(|name| TopicRequest::default().with_name(topic_name(name)));
    DescribeTopicPartitionsRequest::default().with_topics(topics.collect())
}

/// For these partitions of `orders`, or for all.
async fn elect(node: &Node, election_type: i8, partitions: Option<&[i32]>) -> Vec<Option<ErrorCode>> {
    let orders =
        |indexes: &[i32]| TopicPartitions::default().with_topic(topic_name("orders")).with_partitions(indexes.into());
    let request = ElectLeadersRequest::default()
        .with_election_type(election_type)
        .with_topic_partitions(partitions.map(|indexes| vec![orders(indexes)]));
    let topics = node.connect().await.call(&request).await.unwrap().replica_election_results;
    topics.iter().flat_map(|topic| &topic.partition_result).map(|result| code(result.error_code)).collect()
}

#[test]
fn added_partitions_serve_at_once_and_outlast_a_restart() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        let (broker, replicas) = (&mut a.connect().await, [a, c, b].map(|node| node.id().0));
        for version in versions::<CreatePartitionsRequest>() {
            let count = i32::from(version) + 2;
            assert_eq!(grow(broker, version, vec![growth("orders", count, Some(&[&replicas]))]).await, [None]);
            let added = Partition { index: count - 1, ..log.partition.clone() };
            assert_eq!(broker.fetch(&added, Offset(0), 0).await.unwrap().high_watermark, Offset(0));
        }
        assert_eq!(grow(broker, 3, vec![growth("orders", 99, None)]).await, [None]);
        cluster.nodes.iter().for_each(|node| node.cut_power());
        cluster.settle().await;
        let partitions = b.connect().await.call(&describing(&[])).await.unwrap().topics.remove(0).partitions;
        let first_on = |node: &Node| partitions.iter().filter(|it| it.replica_nodes[0].0 == node.id().0).count();
        assert_eq!([a, b, c].map(first_on), [33; 3]);
        cluster.verify().await;
    });
}

#[test]
fn create_partitions_refuses_each_mistake_by_itself() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        for name in ["orders", "fine"] {
            create(broker, topic(name, 2, &[])).await;
        }
        let offsets = sortie_client::Client::metadata_request("__consumer_offsets");
        broker.call(&offsets.with_allow_auto_topic_creation(true)).await.unwrap();
        let cases = [
            (growth("absent", 3, None), UnknownTopicOrPartition),
            (growth("orders", 2, None), InvalidPartitions),
            (growth("orders", -1, None), InvalidPartitions),
            (growth("orders", i32::MAX, None), PolicyViolation),
            (growth("orders", 4, Some(&[&[1]])), InvalidReplicaAssignment),
            (growth("orders", 3, Some(&[&[7]])), InvalidReplicaAssignment),
            (growth("orders", 3, Some(&[&[1, 1]])), InvalidReplicaAssignment),
            (growth("__consumer_offsets", 60, None), InvalidRequest),
        ];
        for (count, (wrong, expected)) in (3..).zip(cases) {
            assert_eq!(grow(broker, 3, vec![wrong, growth("fine", count, None)]).await, [Some(expected), None]);
        }
        assert_eq!(grow(broker, 3, vec![growth("orders", 3, None); 2]).await, [Some(InvalidRequest)]);
        let request = CreatePartitionsRequest::default().with_topics(vec![growth("orders", 3, None)]);
        assert_eq!(broker.call(&request.with_validate_only(true)).await.unwrap().results[0].error_code, 0);
        assert_eq!(broker.call(&describing(&["orders"])).await.unwrap().topics[0].partitions.len(), 2);
    });
}

#[test]
fn pages_of_any_size_list_every_partition_once_and_in_order() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        for (name, partitions) in [("c", 1), ("a", 3), ("b", 2)] {
            create(broker, topic(name, partitions, &[])).await;
        }
        for (names, limit) in [&[][..], &["b", "c", "a", "b"]].into_iter().flat_map(|it| (0..8).map(move |n| (it, n))) {
            let (mut request, mut listed) = (describing(names).with_response_partition_limit(limit), String::new());
            loop {
                let response = broker.call(&request).await.unwrap();
                assert!(response.topics.iter().flat_map(|it| &it.partitions).count() <= limit.max(1) as usize);
                for topic in &response.topics {
                    let name = topic.name.as_ref().unwrap().as_str();
                    listed.extend(topic.partitions.iter().map(|it| format!("{name}{}", it.partition_index)));
                }
                let Some(next) = response.next_cursor else { break };
                let cursor = Cursor::default().with_topic_name(next.topic_name);
                request.cursor = Some(cursor.with_partition_index(next.partition_index));
            }
            assert_eq!(listed, "a0a1a2b0b1c0");
        }
        let from = |name, index| Some(Cursor::default().with_topic_name(topic_name(name)).with_partition_index(index));
        for (request, expected) in [
            (describing(&["absent"]), Some(UnknownTopicOrPartition)),
            (describing(&["a b"]), Some(InvalidTopicException)),
            (describing(&["a"]).with_cursor(from("b", 0)), Some(InvalidRequest)),
            (describing(&["a"]).with_cursor(from("a", -1)), Some(InvalidRequest)),
            (describing(&["a"]).with_cursor(from("a", i32::MAX)), None),
        ] {
            let topic = broker.call(&request).await.unwrap().topics.remove(0);
            assert_eq!((code(topic.error_code), topic.partitions.len()), (expected, 0), "{request:?}");
        }
        assert_eq!(broker.call(&ListPartitionReassignmentsRequest::default()).await.unwrap().topics, []);
    });
}

#[test]
fn a_preferred_election_needs_the_first_replica_in_sync() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        log.write(3).await;
        assert_eq!(elect(c, 0, Some(&[0, 1])).await, [Some(ElectionNotNeeded), Some(UnknownTopicOrPartition)]);
        assert_eq!(elect(c, 0, None).await, []);
        assert_eq!(elect(c, 2, Some(&[0])).await, [Some(InvalidRequest)]);
        a.stop().await;
        b.leads(&log).await;
        assert_eq!(elect(c, 0, None).await, [Some(PreferredLeaderNotAvailable)]);
        a.ready().await;
        assert_eq!(elect(a, 0, None).await, [None]);
        assert_eq!(a.state(&log).await.unwrap().leader, Some(a.id()));
        cluster.verify().await;
    });
}

#[test]
fn r12_an_unclean_election_on_demand_takes_the_best_log_that_is_up() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[("min.insync.replicas", "1")]).await;
        for follower in [b, c] {
            cluster.hold(REPLICATION, a, &[follower]);
            log.offer(a, Acks::All).await.answer().await.unwrap();
        }
        assert_eq!(elect(b, 1, Some(&[0])).await, [Some(ElectionNotNeeded)]);
        a.cut_power();
        b.sees(&log, |state| state.leader.is_none()).await;
        let state = b.connect().await.call(&describing(&[])).await.unwrap().topics.remove(0).partitions.remove(0);
        let dead = vec![BrokerId(a.id().0)];
        assert_eq!((state.eligible_leader_replicas, state.offline_replicas), (Some(dead.clone()), dead));

        assert_eq!(elect(b, 1, None).await, [None]);
        assert_eq!(b.state(&log).await.unwrap().leader, Some(c.id()));
    });
}

#[test]
fn an_unclean_election_fails_when_no_replica_is_up() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let (holder, other) = (&cluster.nodes[1], &cluster.nodes[2]);
        let log = cluster.create_on("orders", &[holder], &[]).await;
        holder.kill();
        other.sees(&log, |state| state.leader.is_none()).await;
        assert_eq!(elect(other, 1, None).await, [Some(EligibleLeadersNotAvailable)]);
    });
}

#[test]
fn any_node_describes_the_quorum_and_who_lags_in_it() {
    use describe_quorum_request::{PartitionData, TopicData};
    let asking = |name| {
        let topic = TopicData::default().with_topic_name(topic_name(name));
        DescribeQuorumRequest::default().with_topics(vec![topic.with_partitions(vec![PartitionData::default()])])
    };
    run(Setup::nodes(4), async |cluster| {
        let (controller, request) = (cluster.controller().await.id().0, asking("__cluster_metadata"));
        for (node, version) in cluster.nodes.iter().zip(versions::<DescribeQuorumRequest>().cycle()) {
            let response = node.connect().await.call_at(version, &request).await.unwrap();
            let log = &response.topics[0].partitions[0];
            let ids = Vec::from_iter(log.current_voters.iter().chain(&log.observers).map(|it| it.replica_id.0));
            assert_eq!((log.leader_id.0, log.observers.len(), ids), (controller, 1, vec![1, 2, 3, 4]));
            assert_eq!(response.nodes.len(), if version == 2 { 3 } else { 0 });
        }
        cluster.nodes[3].kill();
        cluster.sleep(seconds(3)).await;
        let broker = &mut cluster.nodes[0].connect().await;
        eventually(async || {
            let log = broker.call(&request).await.unwrap().topics.remove(0).partitions.remove(0);
            let lags = log.observers[0].log_end_offset < log.high_watermark;
            let current = log.current_voters.iter().all(|it| it.log_end_offset == log.high_watermark);
            if lags && current { Ok(()) } else { Err(format!("{log:?}")) }
        })
        .await;
        let wrong = broker.call(&asking("orders")).await.unwrap();
        assert_eq!(code(wrong.topics[0].partitions[0].error_code), Some(UnknownTopicOrPartition));
    });
}
