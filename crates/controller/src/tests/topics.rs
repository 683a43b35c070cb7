use sortie_metadata::OFFSETS_TOPIC;
use sortie_protocol::{ErrorCode, ProducerId};

use super::*;
use crate::partitions::MAX_CLUSTER_PARTITIONS;

fn sized(name: impl ToString, partitions: i32, factor: i16) -> NewTopic {
    NewTopic { partitions: Some(partitions), factor: Some(factor), ..NewTopic::named(name.to_string()) }
}

fn assigned(assignments: &[(i32, &[i32])]) -> NewTopic {
    let assignments = assignments.iter().map(|(index, nodes)| (*index, nodes.iter().copied().map(BrokerId).collect()));
    NewTopic { assignments: assignments.collect(), ..NewTopic::named("t") }
}

#[test]
fn bad_requests_get_kafkas_codes() {
    let mut cluster = Cluster::of(3);
    cluster.create(&NewTopic::named("a.b_c")).unwrap();
    cluster.fence(&[3]);
    let configured = |name, value: &str| NewTopic { overrides: configs(&[(name, value)]), ..NewTopic::named("t") };
    let names = ["", ".", "..", "a b", "é", &"x".repeat(250), "a_b_c", "a_b.c"].map(NewTopic::named);
    let assignments: [&[(i32, &[i32])]; 7] = [
        &[(1, &[1])],
        &[(0, &[1]), (0, &[2])],
        &[(0, &[])],
        &[(0, &[1, 9])],
        &[(0, &[1, 1])],
        &[(0, &[1]), (1, &[1, 2])],
        &[(0, &[3])],
    ];
    let cases = [
        (ErrorCode::InvalidTopicException, names.to_vec()),
        (ErrorCode::TopicAlreadyExists, vec![NewTopic::named("a.b_c")]),
        (ErrorCode::InvalidPartitions, vec![sized("t", 0, 1), sized("t", -2, 1)]),
        (ErrorCode::InvalidReplicationFactor, vec![sized("t", 1, 0), sized("t", 1, 4)]),
        (ErrorCode::PolicyViolation, vec![sized("t", i32::MAX, 1)]),
        (ErrorCode::InvalidConfig, vec![configured("no.such", "1"), configured("retention.ms", &"0".repeat(5000))]),
        (ErrorCode::InvalidReplicaAssignment, assignments.map(assigned).to_vec()),
        (ErrorCode::InvalidRequest, vec![NewTopic { factor: Some(1), ..assigned(&[(0, &[1])]) }]),
        (
            ErrorCode::InvalidRequest,
            ["__cluster_metadata", OFFSETS_TOPIC, "__consumer.offsets"].map(NewTopic::named).to_vec(),
        ),
    ];
    for (code, topics) in cases {
        topics.iter().for_each(|new| assert_eq!(cluster.create(new).unwrap_err().code(), code, "{new:?}"));
    }
    assert_eq!(cluster.image.topics().count(), 1);
}

#[test]
fn a_full_cluster_takes_no_more_partitions() {
    let mut cluster = Cluster::of(1);
    (0..MAX_CLUSTER_PARTITIONS / 10_000).for_each(|name| _ = cluster.create(&sized(name, 10_000, 1)).unwrap());
    assert_eq!(cluster.create(&sized("more", 1, 1)).unwrap_err().code(), ErrorCode::PolicyViolation);
}

#[test]
fn the_default_factor_is_what_fits_and_nodes_that_are_down_count() {
    for (nodes, factor, min_insync) in [(1, 1, 1), (2, 2, 1), (3, 3, 2), (5, 3, 2)] {
        let mut cluster = Cluster::of(nodes);
        cluster.fence(&Vec::from_iter(2..=nodes));
        let created = cluster.create(&NewTopic { partitions: Some(3), ..NewTopic::named("t") }).unwrap();
        assert_eq!((created.factor, created.min_insync), (factor, min_insync));
        assert_eq!(cluster.image.topic_named("t").unwrap().replication_factor, 3);
        assert!(cluster.image.partitions().all(|(_, p)| p.leader == Some(BrokerId(1)) && p.isr.len() == 1));
    }
}

#[test]
fn the_offsets_topic_syncs_whatever_the_default_and_cannot_be_deleted() {
    let mut cluster = Cluster::of(1);
    cluster.settings.topic_defaults.flush_messages = i64::MAX;
    let id = cluster.create(&NewTopic::internal(OFFSETS_TOPIC)).unwrap().id.unwrap();
    let topic = cluster.image.topic(id).unwrap();
    assert_eq!((topic.partitions.len(), topic.syncs, topic.ever_unsynced), (5, true, false));
    assert_eq!(cluster.decide(|decision| decision.delete_topic(id)).unwrap_err().code(), ErrorCode::InvalidRequest);
}

#[test]
fn c4_a_repeated_request_succeeds_but_never_brings_an_id_back() {
    let (mut cluster, new) = (Cluster::of(1), NewTopic::named("t"));
    let version = cluster.image.version();
    assert_eq!(cluster.decide(|decision| decision.create_topic(&new, 7, true)).unwrap().id, None);
    assert_eq!(cluster.image.version(), version);

    let create = |decision: &mut Decision<'_>| decision.create_topic(&new, 7, false).unwrap().id.unwrap();
    let first = cluster.decide(create);
    assert_eq!(cluster.decide(create), first);
    assert_eq!(cluster.image.topic(first).unwrap().inherited_producers, ProducerId(0));

    let issued = cluster.decide(|decision| decision.issue_producer_ids()).end;
    let [once, twice] = cluster.decide(|decision| [first; 2].map(|id| decision.delete_topic(id).map_err(|e| e.code())));
    assert_eq!((once, twice), (Ok(()), Err(ErrorCode::UnknownTopicId)));
    let second = cluster.decide(create);
    assert_ne!(second, first);
    assert_eq!(cluster.image.topic(second).unwrap().inherited_producers, issued);
}

/// The greatest difference between two nodes in how often `pick` names them.
fn spread(cluster: &Cluster, pick: impl Fn(&Partition) -> &[BrokerId]) -> usize {
    let count = |node| cluster.image.partitions().filter(|(_, partition)| pick(partition).contains(&node)).count();
    let counts: Vec<_> = cluster.image.brokers().filter(|b| b.is_active()).map(|broker| count(broker.id)).collect();
    counts.iter().max().unwrap() - counts.iter().min().unwrap()
}

#[test]
fn replicas_and_leaders_are_even_over_one_large_topic_or_many_small_ones() {
    for (nodes, factor) in (1..=7).flat_map(|nodes| (1..=nodes.min(3)).map(move |factor| (nodes, factor))) {
        for sizes in [&[50][..], &[1; 40], &[2, 7, 1, 3, 12, 5, 1, 1, 4]] {
            let mut cluster = Cluster::of(nodes);
            for (name, &size) in sizes.iter().enumerate() {
                cluster.create(&sized(name, size, factor as i16)).unwrap();
                let spreads = (spread(&cluster, |p| p.leader.as_slice()), spread(&cluster, |p| &p.replicas));
                assert!(
                    spreads.0 <= 1 && spreads.1 <= 2,
                    "{spreads:?} on {nodes} nodes with factor {factor}, {sizes:?}"
                );
            }
        }
    }
}

#[test]
fn a_dead_nodes_leaders_are_shared_among_the_others() {
    for nodes in 3..=6 {
        let mut cluster = Cluster::of(nodes);
        cluster.create(&sized("t", 120, 3)).unwrap();
        cluster.fence(&[1]);
        let spread = spread(&cluster, |partition| partition.leader.as_slice());
        assert!(spread <= 2, "{spread} on {nodes} nodes");
    }
}

#[test]
fn the_offsets_topic_is_replicated_whatever_the_default() {
    let mut cluster = Cluster::of(5);
    cluster.settings.default_replication_factor = 1;
    let [offsets, other] =
        [NewTopic::internal(OFFSETS_TOPIC), NewTopic::named("t")].map(|new| cluster.create(&new).unwrap());
    assert_eq!((offsets.factor, offsets.min_insync, other.factor), (3, 2, 1));
}

#[test]
fn validating_places_nothing() {
    Cluster::of(3).decide(|decision| {
        let created = decision.create_topic(&sized("t", 10_000, 3), 7, true).unwrap();
        assert_eq!((created.partitions, created.factor, created.min_insync), (10_000, 3, 2));
        assert!(decision.load.is_none());
    });
}

#[test]
fn added_partitions_even_out_their_topic_and_a_repeated_request_adds_no_more() {
    let mut cluster = Cluster::of(3);
    let topic = cluster.create(&sized("t", 4, 2)).unwrap().id.unwrap();
    let mut grow = |had| {
        let new = NewPartitions { topic, had, count: 6, assignments: None };
        cluster.decide(|decision| decision.create_partitions(&new, false)).map_err(|error| error.code())
    };
    assert_eq!([grow(4), grow(4), grow(6)], [Ok(()), Ok(()), Err(ErrorCode::InvalidPartitions)]);
    assert_eq!((cluster.image.partition_count(), spread(&cluster, |p| p.leader.as_slice())), (6, 0));
}

#[test]
fn a_topics_id_never_starts_with_a_dash() {
    let created = Cluster::of(1).decide(|decision| decision.create_topic(&NewTopic::named("t"), 62 << 122, false));
    assert_ne!(created.unwrap().id.unwrap().0.as_u128() >> 122, 62);
}
