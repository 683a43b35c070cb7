//! Listing, describing and deleting groups, and the expiry of their offsets.

use sortie_protocol::messages::describe_groups_response::DescribedGroup;
use sortie_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use sortie_protocol::messages::{DeleteGroupsRequest, DescribeGroupsRequest, ListGroupsRequest, OffsetDeleteRequest};

use super::*;
use crate::harness::{Setup, millis, run};

impl Member<'_> {
    async fn describe(&mut self, times: usize) -> Vec<DescribedGroup> {
        let request = DescribeGroupsRequest::default().with_groups(vec![self.group.clone(); times]);
        self.call(request.with_include_authorized_operations(self.version >= 3)).await.unwrap().groups
    }

    async fn delete_group(&mut self) -> Outcome<()> {
        let request = DeleteGroupsRequest::default().with_groups_names(vec![self.group.clone(); 2]);
        let [result] = &self.call(request).await?.results[..] else { panic!("a repeat was answered") };
        outcome(result.error_code)
    }

    async fn delete_offsets(&mut self, partitions: &[(&str, i32)]) -> Outcome<Vec<Outcome<()>>> {
        let topics = partitions.iter().map(|&(name, index)| {
            let partition = OffsetDeleteRequestPartition::default().with_partition_index(index);
            OffsetDeleteRequestTopic::default().with_name(topic_name(name)).with_partitions(vec![partition])
        });
        let request = OffsetDeleteRequest::default().with_group_id(self.group.clone()).with_topics(topics.collect());
        let response = self.call(request).await?;
        outcome(response.error_code)?;
        Ok(response.topics.iter().map(|topic| outcome(topic.partitions[0].error_code)).collect())
    }
}

/// What all nodes list between them, as `id/protocol type/state/type`.
async fn list(cluster: &Cluster, version: i16, states: &[&'static str], types: &[&'static str]) -> Vec<String> {
    let request = ListGroupsRequest::default()
        .with_states_filter(states.iter().map(|&state| state.into()).collect())
        .with_types_filter(types.iter().map(|&name| name.into()).collect());
    let mut listed = Vec::new();
    for node in &cluster.nodes {
        let response = node.connect().await.call_at(version, &request).await.unwrap();
        outcome(response.error_code).unwrap();
        let line = |it: &sortie_protocol::messages::list_groups_response::ListedGroup| {
            format!("{}/{}/{}/{}", it.group_id.0, it.protocol_type, it.group_state, it.group_type)
        };
        listed.extend(response.groups.iter().map(line));
    }
    listed.sort();
    listed
}

#[test]
fn groups_are_listed_by_state_and_type() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        assert_eq!(list(cluster, 5, &[], &[]).await, [""; 0]);
        let mut member = Member::first(cluster).await;
        let mut outsider = Member { group: GroupId("audit".into()), ..member.another() };
        member.enter().await;
        outsider.connect().await;
        outsider.commit(1).await.unwrap();
        for version in 0..=3 {
            assert_eq!(list(cluster, version, &[], &[]).await, ["audit///", "billing/consumer//"]);
        }
        assert_eq!(list(cluster, 4, &[" sTABLE", "Dead"], &[]).await, ["billing/consumer/Stable/"]);
        assert_eq!(list(cluster, 5, &["Empty"], &["Classic", "share"]).await, ["audit//Empty/classic"]);
        assert_eq!(list(cluster, 5, &[], &["consumer"]).await, [""; 0]);
    });
}

#[test]
fn a_group_is_described_and_deleted_at_every_version() {
    run(Setup::nodes(3).seeds(1), async |cluster| {
        let template = Member::first(cluster).await;
        for version in 0..=6 {
            let mut member = Member { instance: (version >= 4).then(|| "pod".into()), ..template.another() };
            assert_eq!(member.enter().await, 1);
            member.commit(7).await.unwrap();
            member.version = version;
            let [group, again] = &member.describe(2).await[..] else { panic!("it was named twice") };
            assert_eq!(
                [&group.group_state, &group.protocol_type, &group.protocol_data],
                ["Stable", "consumer", "range"]
            );
            assert_eq!((group.authorized_operations, group), (if version >= 3 { 3400 } else { i32::MIN }, again));
            let [seen] = &group.members[..] else { panic!("{group:?}") };
            assert_eq!((&seen.member_id, &seen.group_instance_id), (&member.id, &member.instance));
            assert!(seen.member_metadata == "wish" && seen.member_assignment == member.id.as_bytes());

            assert_eq!(member.delete_group().await, Err(NonEmptyGroup));
            assert_eq!(member.delete_offsets(&[(TOPIC, 0)]).await, Ok(vec![Err(GroupSubscribedToTopic)]));
            member.leave().await.unwrap();
            assert_eq!((member.delete_group().await, member.delete_group().await), (Ok(()), Err(GroupIdNotFound)));
            let gone = &member.describe(1).await[0];
            assert_eq!(gone.group_state.as_str(), "Dead");
            assert_eq!(outcome(gone.error_code), if version >= 6 { Err(GroupIdNotFound) } else { Ok(()) });
            assert_eq!(member.fetch().await, Ok(-1));

            let coordinator = member.connect().await;
            member.connection = Some(others(cluster, coordinator)[0].connect().await);
            assert_eq!(outcome(member.describe(1).await[0].error_code), Err(NotCoordinator));
            assert_eq!(member.delete_group().await, Err(NotCoordinator));
            assert_eq!(member.delete_offsets(&[]).await, Err(NotCoordinator));
        }
        let mut member = template.another();
        member.enter().await;
        assert!((1000..20_000).contains(&member.describe(50_000).await.len()), "repeats are bounded");
    });
}

#[test]
fn deletions_outlast_their_coordinator() {
    run(Setup::nodes(3), async |cluster| {
        let mut outsider = Member::first(cluster).await;
        let coordinator = outsider.connect().await;
        assert_eq!(outsider.delete_offsets(&[(TOPIC, 0)]).await, Err(GroupIdNotFound));
        outsider.commit_all(vec![position(0, 7, ""), position(1, 8, "")]).await.unwrap();
        let outcomes = outsider.delete_offsets(&[(TOPIC, 2), (TOPIC, 0), ("missing", 0)]).await.unwrap();
        assert_eq!(outcomes, [Err(UnknownTopicOrPartition), Ok(()), Err(UnknownTopicOrPartition)]);
        coordinator.cut_power();
        outsider.connect().await;
        assert_eq!(outsider.fetch_of(None).await.unwrap(), [(8, 4, String::new())]);

        cluster.settle().await;
        let coordinator = outsider.connect().await;
        outsider.delete_group().await.unwrap();
        coordinator.cut_power();
        outsider.connect().await;
        assert_eq!((outsider.fetch_of(None).await, outsider.delete_group().await), (Ok(vec![]), Err(GroupIdNotFound)));
    });
}

#[test]
fn d6_abandoned_offsets_expire_on_time_though_the_clock_jumps() {
    let setup =
        Setup::nodes(3).set("offsets.retention.minutes", "1").set("offsets.retention.check.interval.ms", "1000");
    run(setup.seeds(1), async |cluster| {
        let mut outsider = Member::first(cluster).await;
        let coordinator = outsider.connect().await;
        outsider.commit(7).await.unwrap();
        coordinator.shift_clock(24 * 3600 * 1000);
        cluster.sleep(seconds(55)).await;
        assert_eq!(outsider.fetch().await, Ok(7));
        cluster.sleep(seconds(10)).await;
        assert_eq!((outsider.fetch().await, list(cluster, 5, &[], &[]).await.len()), (Ok(-1), 0));
        coordinator.cut_power();
        outsider.connect().await;
        assert_eq!(outsider.fetch().await, Ok(-1));
    });
}

#[test]
fn groups_are_loaded_from_a_compacted_log() {
    let setup = Setup::nodes(3).set("offsets.topic.num.partitions", "1").set("log.roll.ms", "1000");
    run(setup.set("log.cleaner.backoff.ms", "500").seeds(1), async |cluster| {
        let mut member = Member::first(cluster).await;
        let mut gone = Member { group: GroupId("gone".into()), ..member.another() };
        member.enter().await;
        gone.connect().await;
        member.commit_all(vec![position(1, 5, "early")]).await.unwrap();
        for offset in 0..100 {
            gone.commit_all(vec![position(0, offset, &"x".repeat(4000))]).await.unwrap();
            member.commit(offset).await.unwrap();
            cluster.sleep(millis(50)).await;
        }
        gone.delete_group().await.unwrap();
        // These roll the log past the deletion.
        for _ in 0..10 {
            member.commit(99).await.unwrap();
            cluster.sleep(seconds(1)).await;
        }
        for node in &cluster.nodes {
            let disk = node.disk();
            let dir = format!("logs/{}", disk.list("logs").unwrap()[0]);
            let size = |file: &String| disk.open(&format!("{dir}/{file}")).unwrap().size().unwrap();
            let bytes: u64 = disk.list(&dir).unwrap().iter().map(size).sum();
            assert!(bytes < 100_000, "{node} keeps {bytes} of over 400,000 bytes");
            node.cut_power();
        }
        cluster.settle().await;
        member.connect().await;
        assert_eq!(member.heartbeat().await, Ok(()));
        assert_eq!(member.fetch_of(None).await.unwrap(), [(99, 4, "note".into()), (5, 4, "early".into())]);
        assert_eq!(list(cluster, 5, &[], &[]).await, ["billing/consumer/Stable/classic"]);
    });
}
