//! What every client must be able to do on the consumer protocol (KIP-848), and librdkafka doing it.

use std::collections::BTreeSet;
use std::time::Duration;

use sortie_protocol::messages::consumer_group_describe_response::{Assignment, DescribedGroup};
use sortie_protocol::messages::{ConsumerGroupDescribeRequest, DescribeGroupsRequest, GroupId, ListGroupsRequest};

use crate::groups::{Client, Librdkafka, Member, assert_reads, wait_until_all_is_committed};
use crate::harness::librdkafka::{Settings, TOPIC, create_other, create_topic};
use crate::harness::{Cluster, Load, assert_same_by_key, raw, records, wait_for, wait_until};

pub const CONSUMER: (&str, &str) = ("group.protocol", "consumer");
const GROUP: &str = "billing";
/// The epoch of a static member that has left, and whose partitions are kept for it.
const AWAY: i32 = -2;

/// On three nodes, two members subscribe by a regular expression, and get a topic that is created later. The static one
/// leaves and returns, and no partition moves.
pub fn check_consumer_protocol(client: &dyn Client) {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_other(bootstrap, "ordinals", 2);
    create_other(bootstrap, "borders", 1);
    let join = |settings: Settings| client.subscribe(bootstrap, "^ord.*", GROUP, settings);
    let as_static = &[CONSUMER, ("group.instance.id", "till")];
    let mut members = vec![join(&[CONSUMER]), join(as_static)];
    let group = wait_for_shares(&cluster, GROUP, &mut members, 2);
    let expressions = group.members.iter().filter_map(|member| member.subscribed_topic_regex.as_ref());
    assert_eq!(expressions.filter(|it| it.contains("ord.*")).count(), 2, "the node does the matching");

    create_topic(bootstrap, 6, &[]);
    let before = wait_for_shares(&cluster, GROUP, &mut members, 8);
    let written = records(0..1000);
    client.write(bootstrap, "none", &written);
    assert_reads(&mut members, &written);
    wait_until_all_is_committed(bootstrap, GROUP, &mut members);

    let read_before_leaving = BTreeSet::from_iter(members.pop().unwrap().leave());
    wait_until("the static member to be away", || {
        describe(&cluster, GROUP).is_some_and(|group| group.members.iter().any(|member| member.member_epoch == AWAY))
    });
    let later = records(1000..1500);
    client.write(bootstrap, "none", &later);
    members.push(join(as_static));
    let rest = written.into_iter().filter(|record| !read_before_leaving.contains(record)).chain(later);
    assert_reads(&mut members, &Vec::from_iter(rest));
    let shares = |group: DescribedGroup| {
        BTreeSet::from_iter(group.members.iter().map(|member| (member.instance_id.clone(), share(&member.assignment))))
    };
    assert_eq!(shares(wait_for_shares(&cluster, GROUP, &mut members, 8)), shares(before));
}

/// While records arrive, two classic members are replaced one by one with members on the consumer protocol, and those
/// again with classic ones. Between them they read every record once.
pub fn check_migration(client: &dyn Client) {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, 6, &[]);
    let load = Load::of(bootstrap, 200_000, Duration::from_millis(10), |writer, n| writer.send(&records(n..n + 1)));
    let mut members = vec![client.join(bootstrap, GROUP), client.join(bootstrap, GROUP)];
    let wait_until_both_read = |members: &mut [Box<dyn Member>], kind: &str| {
        wait_until(&format!("a stable {kind} group of two"), || is_stable_pair(&cluster, kind));
        for member in members {
            let before = member.read().len();
            wait_until("a member to read on", || member.read().len() > before);
        }
    };
    wait_until_both_read(&mut members, "classic");

    let mut read = Vec::new();
    let steps: [(Settings, _); 4] =
        [(&[CONSUMER], "consumer"), (&[CONSUMER], "consumer"), (&[], "consumer"), (&[], "classic")];
    for (settings, kind) in steps {
        // The other member stays, so the group is never empty.
        read.extend(members.remove(0).leave());
        members.push(client.subscribe(bootstrap, TOPIC, GROUP, settings));
        wait_until_both_read(&mut members, kind);
    }

    let mut written = load.assert_all_stored(bootstrap);
    wait_until_all_is_committed(bootstrap, GROUP, &mut members);
    read.extend(members.into_iter().flat_map(|member| member.leave()));
    read.sort();
    written.sort();
    assert_same_by_key(&read, &written);
}

/// Waits until the group has just these members, which hold that many partitions in even shares and are to keep them.
#[track_caller]
pub fn wait_for_shares(
    cluster: &Cluster,
    group: &'static str,
    members: &mut [Box<dyn Member>],
    partitions: usize,
) -> DescribedGroup {
    wait_for(&format!("{} members to share {partitions} partitions", members.len()), || {
        members.iter_mut().for_each(|member| _ = member.read());
        describe(cluster, group).filter(|group| {
            let sizes = Vec::from_iter(group.members.iter().map(|member| share(&member.assignment).len()));
            matches!(group.group_state.as_str(), "Stable" | "Empty")
                && sizes.len() == members.len()
                && sizes.iter().all(|size| size * members.len() == partitions)
        })
    })
}

fn share(assignment: &Assignment) -> BTreeSet<(String, i32)> {
    let topics = assignment.topic_partitions.iter();
    topics.flat_map(|topic| topic.partitions.iter().map(|&index| (topic.topic_name.to_string(), index))).collect()
}

/// Asks every node, since only the coordinator answers.
fn describe(cluster: &Cluster, group: &'static str) -> Option<DescribedGroup> {
    let request = ConsumerGroupDescribeRequest::default().with_group_ids(vec![GroupId(group.into())]);
    let mut answers = cluster.nodes.iter().flat_map(|node| raw::call(&node.address, 1, &request).groups);
    answers.find(|group| group.error_code == 0)
}

fn is_stable_pair(cluster: &Cluster, kind: &str) -> bool {
    let classic = DescribeGroupsRequest::default().with_groups(vec![GroupId(GROUP.into())]);
    cluster.nodes.iter().any(|node| {
        let listed = raw::call(&node.address, 5, &ListGroupsRequest::default()).groups;
        let members = || match kind {
            "classic" => raw::call(&node.address, 5, &classic).groups[0].members.len(),
            _ => describe(cluster, GROUP).map_or(0, |group| group.members.len()),
        };
        listed.iter().any(|group| group.group_type.as_str() == kind && group.group_state.as_str() == "Stable")
            && members() == 2
    })
}

#[test]
fn librdkafka_subscribes_by_an_expression_and_returns_as_a_static_member() {
    check_consumer_protocol(&Librdkafka);
}
