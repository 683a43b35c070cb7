//! The consumer protocol: moving partitions, failover, static members, patterns and fencing.

use std::collections::BTreeSet;

use sortie_protocol::messages::consumer_group_describe_response::DescribedGroup;
use sortie_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use sortie_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use sortie_protocol::messages::{
    ConsumerGroupDescribeRequest, ConsumerGroupHeartbeatRequest, CreatePartitionsRequest, DeleteTopicsRequest,
};

use super::*;
use crate::harness::{REPLICATION, Setup, millis, run};

/// A member that gives up at once what it is told to, and says so in its next heartbeat.
pub(super) struct Consumer<'a> {
    pub member: Member<'a>,
    /// Without one, it subscribes to [`TOPIC`].
    pattern: Option<StrBytes>,
    pub owned: BTreeSet<(Uuid, i32)>,
    interval: u64,
}

impl<'a> Consumer<'a> {
    pub(super) async fn new(like: &Member<'a>, id: &'static str) -> Self {
        let mut member = Member { id: id.into(), generation: 0, ..like.another() };
        member.connect().await;
        Self { member, pattern: None, owned: BTreeSet::new(), interval: 0 }
    }

    pub(super) async fn beat(&mut self) -> Outcome<()> {
        self.beat_in(self.member.generation).await
    }

    pub(super) async fn beat_in(&mut self, epoch: i32) -> Outcome<()> {
        let owned = self.owned.iter();
        let owned = owned.map(|&(id, index)| TopicPartitions::default().with_topic_id(id).with_partitions(vec![index]));
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.member.group.clone())
            .with_member_id(self.member.id.clone())
            .with_instance_id(self.member.instance.clone())
            .with_member_epoch(epoch)
            .with_rebalance_timeout_ms(60_000)
            .with_subscribed_topic_names(self.pattern.is_none().then(|| vec![topic_name(TOPIC)]))
            .with_subscribed_topic_regex(self.pattern.clone())
            .with_topic_partitions(Some(owned.collect()));
        let response = self.member.call(request).await?;
        outcome(response.error_code)?;
        let topics = response.assignment.iter().flat_map(|assignment| &assignment.topic_partitions);
        self.owned = topics.flat_map(|it| it.partitions.iter().map(|&index| (it.topic_id, index))).collect();
        (self.member.id, self.member.generation) = (response.member_id.unwrap(), response.member_epoch);
        self.interval = response.heartbeat_interval_ms as u64;
        Ok(())
    }

    /// Reports when it is told to, until it owns this many partitions.
    pub(super) async fn comes_to_own(&mut self, count: usize) {
        for _ in 0..200 {
            self.beat().await.unwrap();
            if self.owned.len() == count {
                return;
            }
            self.member.cluster.sleep(millis(self.interval)).await;
        }
        panic!("{} owns {:?}", self.member.id, self.owned);
    }

    pub(super) async fn describe(&mut self) -> Outcome<DescribedGroup> {
        let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![self.member.group.clone()]);
        let group = self.member.call(request).await?.groups.remove(0);
        outcome(group.error_code).map(|()| group)
    }

    /// For the first of its partitions.
    async fn commit(&mut self, offset: i64) -> Outcome<()> {
        self.member.commit_all(vec![position(self.owned.first().unwrap().1, offset, "")]).await?[0]
    }
}

/// `b` joins `a`, and each ends up with one of the two partitions.
async fn share(a: &mut Consumer<'_>, b: &mut Consumer<'_>) {
    a.comes_to_own(2).await;
    b.beat().await.unwrap();
    a.comes_to_own(1).await;
    a.beat().await.unwrap();
    b.comes_to_own(1).await;
    assert!(a.owned.is_disjoint(&b.owned));
}

#[test]
fn a_consumer_group_forms_commits_and_shrinks_at_both_versions() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let template = Member::first(cluster).await;
        for (version, id) in [(0, ""), (1, "b")] {
            let template = Member { group: GroupId(format!("v{version}").into()), ..template.another() };
            let (mut a, mut b) = (Consumer::new(&template, "a").await, Consumer::new(&template, id).await);
            b.member.version = version;
            share(&mut a, &mut b).await;
            let group = b.describe().await.unwrap();
            assert_eq!((group.group_state.as_str(), group.group_epoch, group.members.len()), ("Stable", 3, 2));
            assert!(group.members.iter().any(|member| member.member_id == b.member.id && !member.member_id.is_empty()));
            assert_eq!((a.commit(1).await, b.commit(1).await), (Ok(()), Err(UnsupportedVersion)));
            b.beat_in(-1).await.unwrap();
            a.comes_to_own(2).await;
        }
    });
}

#[test]
fn t6_a_partition_that_is_being_given_up_has_one_owner_through_failovers() {
    run(Setup::nodes(3), async |cluster| {
        let template = Member::first(cluster).await;
        let (mut a, mut b) = (Consumer::new(&template, "a").await, Consumer::new(&template, "b").await);
        a.comes_to_own(2).await;
        let both = a.owned.clone();
        b.beat().await.unwrap();
        a.comes_to_own(1).await;
        let kept = std::mem::replace(&mut a.owned, both);

        a.member.connect().await.cut_power();
        a.member.connect().await;
        a.beat().await.unwrap();
        b.member.connect().await;
        for _ in 0..10 {
            b.beat().await.unwrap();
            assert!(b.owned.is_empty(), "the owner has not said that it has let go");
            cluster.sleep(millis(300)).await;
        }
        cluster.settle().await;
        let coordinator = a.member.connect().await;
        a.beat().await.unwrap();
        coordinator.cut_power();
        b.member.connect().await;
        b.comes_to_own(1).await;
        a.member.connect().await;
        a.beat().await.unwrap();
        assert!(a.owned == kept && kept.is_disjoint(&b.owned));
        assert_eq!((a.member.generation, b.member.generation), (3, 3), "no failover raises the epoch");
    });
}

#[test]
fn t6_a_partition_is_not_released_by_a_late_heartbeat() {
    run(Setup::nodes(3), async |cluster| {
        let template = Member::first(cluster).await;
        let mut late_copy = Consumer::new(&template, "a").await;
        let (mut a, mut b) = (Consumer::new(&template, "a").await, Consumer::new(&template, "b").await);
        a.comes_to_own(2).await;
        b.beat().await.unwrap();
        a.comes_to_own(1).await;
        assert_eq!((late_copy.beat().await, late_copy.beat().await), (Err(NotCoordinator), Err(NetworkException)));
        b.beat().await.unwrap();
        assert!(b.owned.is_empty());
    });
}

#[test]
fn t8_no_member_hears_of_a_partition_before_that_is_replicated() {
    run(Setup::nodes(3), async |cluster| {
        let template = Member::first(cluster).await;
        let (mut a, mut b) = (Consumer::new(&template, "a").await, Consumer::new(&template, "b").await);
        let coordinator = a.member.connect().await;
        cluster.hold(REPLICATION, coordinator, &others(cluster, coordinator));
        _ = timeout(seconds(1), a.beat()).await;
        coordinator.cut_power();
        b.member.connect().await;
        b.comes_to_own(2).await;
        assert!(a.owned.is_empty());
    });
}

#[test]
fn t6_a_consumer_that_paused_through_a_rebalance_is_fenced() {
    run(Setup::nodes(3).set("group.consumer.session.timeout.ms", "6000"), async |cluster| {
        let template = Member::first(cluster).await;
        let (mut a, mut b) = (Consumer::new(&template, "a").await, Consumer::new(&template, "b").await);
        share(&mut a, &mut b).await;
        let (epoch, owned) = (b.member.generation, b.owned.clone());
        a.comes_to_own(2).await;
        assert_eq!((b.commit(1).await, b.beat().await), (Err(UnknownMemberId), Err(UnknownMemberId)));

        // Under the same id, its old epoch is good neither for what it had nor for what it gets.
        (b.member.generation, b.owned) = (0, BTreeSet::new());
        share(&mut a, &mut b).await;
        b.member.generation = epoch;
        assert_eq!((b.commit(2).await, b.beat().await), (Err(StaleMemberEpoch), Err(FencedMemberEpoch)));
        b.owned = owned;
        assert_eq!(b.commit(3).await, Err(StaleMemberEpoch));
        a.member.generation = epoch;
        assert_eq!(a.commit(4).await, Ok(()), "it has had that partition all along");
    });
}

#[test]
fn a_static_consumer_gets_its_partitions_back_from_another_coordinator() {
    run(Setup::nodes(3), async |cluster| {
        let template = Member::first(cluster).await;
        let pod = Member { instance: Some("pod-0".into()), ..template.another() };
        let (mut other, mut old) = (Consumer::new(&template, "other").await, Consumer::new(&pod, "old").await);
        share(&mut other, &mut old).await;
        let (epoch, owned) = (old.member.generation, old.owned.clone());
        let mut new = Consumer::new(&pod, "new").await;
        assert_eq!(new.beat().await, Err(UnreleasedInstanceId));

        old.beat_in(-2).await.unwrap();
        old.member.connect().await.cut_power();
        other.member.connect().await;
        other.beat().await.unwrap();
        new.member.connect().await;
        new.beat().await.unwrap();
        assert_eq!((new.member.generation, &new.owned, other.member.generation), (epoch, &owned, epoch));
        old.member.connect().await;
        assert_eq!((old.beat_in(epoch).await, new.commit(1).await), (Err(FencedInstanceId), Ok(())));
    });
}

#[test]
fn c4_a_pattern_follows_topics_as_they_come_grow_and_go() {
    run(Setup::nodes(3), async |cluster| {
        let template = Member::first(cluster).await;
        let mut a = Consumer { pattern: Some("orders-(".into()), ..Consumer::new(&template, "a").await };
        assert_eq!(a.beat().await, Err(InvalidRegularExpression));
        a.pattern = Some(r"orders(-\w+)?".into());
        a.comes_to_own(2).await;
        let create = async |name| cluster.client.create_topic(topic(name, 1, &[])).await.unwrap()[0].topic_id.0;
        create("old-orders").await;
        let first = create("orders-eu").await;
        a.comes_to_own(3).await;

        let mut admin = cluster.nodes[0].connect().await;
        let more = CreatePartitionsTopic::default().with_name(topic_name(TOPIC)).with_count(3).with_assignments(None);
        admin.call(&CreatePartitionsRequest::default().with_topics(vec![more]).with_timeout_ms(5000)).await.unwrap();
        a.comes_to_own(4).await;

        // The group hears of neither step before its coordinator is gone.
        let delete = DeleteTopicsRequest::default().with_topic_names(vec![topic_name("orders-eu")]);
        admin.call_at(5, &delete.with_timeout_ms(5000)).await.unwrap();
        let second = create("orders-eu").await;
        a.member.connect().await.cut_power();
        a.member.connect().await;
        a.comes_to_own(3).await;
        a.comes_to_own(4).await;
        assert!(a.owned.contains(&(second, 0)) && !a.owned.contains(&(first, 0)));
    });
}
