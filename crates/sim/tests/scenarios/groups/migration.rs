//! From the classic protocol to the consumer protocol and back, with members reading throughout.

use sortie_protocol::messages::{
    ConsumerProtocolAssignment, ConsumerProtocolSubscription, ListGroupsRequest, consumer_protocol_assignment,
    consumer_protocol_subscription,
};
use sortie_protocol::wire::{Decodable, Encodable};

use super::consumers::Consumer;
use super::*;
use crate::harness::{Setup, run};

const EMBEDDED_VERSION: i16 = 1;

fn embedded(message: &impl Encodable) -> Vec<u8> {
    let mut bytes = EMBEDDED_VERSION.to_be_bytes().to_vec();
    message.encode(&mut bytes, EMBEDDED_VERSION).unwrap();
    bytes
}

impl Member<'_> {
    /// Joins and syncs as a cooperative consumer that reads these partitions. As a leader it takes both for itself.
    async fn cooperate(&mut self, owned: &[i32]) -> Vec<i32> {
        let owned = consumer_protocol_subscription::TopicPartition::default().with_partitions(owned.to_vec());
        let subscription = ConsumerProtocolSubscription::default()
            .with_topics(vec![TOPIC.into()])
            .with_owned_partitions(vec![owned.with_topic(topic_name(TOPIC))]);
        let joined = self.join_with(embedded(&subscription)).await.unwrap();

        let both = consumer_protocol_assignment::TopicPartition::default().with_partitions(vec![0, 1]);
        let both =
            ConsumerProtocolAssignment::default().with_assigned_partitions(vec![both.with_topic(topic_name(TOPIC))]);
        let own = SyncGroupRequestAssignment::default().with_member_id(self.id.clone());
        let assignments =
            Vec::from_iter((joined.leader == self.id).then(|| own.with_assignment(embedded(&both).into())));
        let mut bytes = self.sync_with(&joined, assignments).await.unwrap().assignment;
        assert_eq!(bytes.split_to(2)[..], EMBEDDED_VERSION.to_be_bytes());
        let topics = ConsumerProtocolAssignment::decode(&mut bytes, EMBEDDED_VERSION).unwrap().assigned_partitions;
        topics.into_iter().flat_map(|topic| topic.partitions).collect()
    }

    async fn is_listed_as(&mut self, kind: &'static str) -> bool {
        let request = ListGroupsRequest::default().with_types_filter(vec![kind.into()]);
        !self.call(request).await.unwrap().groups.is_empty()
    }
}

fn setup() -> Setup {
    Setup::nodes(3).set("group.consumer.assignment.interval.ms", "0")
}

#[test]
fn a_classic_group_is_upgraded_and_downgraded_across_failovers() {
    run(setup(), async |cluster| {
        let mut old = Member::first(cluster).await;
        let coordinator = old.connect().await;
        assert_eq!((old.cooperate(&[]).await, old.commit(7).await), (vec![0, 1], Ok(())));
        let mut new = Consumer::new(&old, "new").await;
        assert_eq!(new.describe().await.err(), Some(GroupIdNotFound));
        new.beat().await.unwrap();

        coordinator.cut_power();
        old.connect().await;
        new.member.connect().await;
        assert!(old.is_listed_as("Consumer").await && !old.is_listed_as("classic").await);
        assert_eq!((old.heartbeat().await, old.commit(8).await), (Err(RebalanceInProgress), Ok(())));
        let kept = old.cooperate(&[0, 1]).await;
        new.beat().await.unwrap();
        assert!(kept.len() == 1 && new.owned.is_empty());
        assert_eq!((old.cooperate(&kept).await, old.heartbeat().await), (kept.clone(), Ok(())));
        new.comes_to_own(1).await;
        assert_eq!(new.owned.first().unwrap().1, 1 - kept[0]);

        cluster.settle().await;
        let coordinator = new.member.connect().await;
        new.beat_in(-1).await.unwrap();
        coordinator.cut_power();
        old.connect().await;
        assert!(old.is_listed_as("classic").await);
        assert_eq!(old.heartbeat().await, Err(RebalanceInProgress));
        assert_eq!((old.cooperate(&kept).await, old.generation, old.fetch().await), (vec![0, 1], 3, Ok(8)));
    });
}

#[test]
fn a_consumer_group_passes_to_its_classic_members_when_the_last_of_the_others_falls_silent() {
    run(setup().set("group.consumer.session.timeout.ms", "6000"), async |cluster| {
        let mut old = Member::first(cluster).await;
        let mut new = Consumer::new(&old, "new").await;
        new.comes_to_own(2).await;
        old.connect().await;
        assert_eq!((old.cooperate(&[]).await, old.heartbeat().await), (vec![], Ok(())));
        eventually(async || old.heartbeat().await.err().ok_or_else(|| "it is still waiting".to_owned())).await;
        assert_eq!((old.cooperate(&[]).await, new.beat().await), (vec![0, 1], Err(GroupIdNotFound)));
    });
}
