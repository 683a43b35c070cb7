//! ConsumerGroupDescribe: the epochs, members and assignments of each named consumer group.
//!
//! A classic group is not found, which is a client's cue to try DescribeGroups. v1 adds each member's protocol.

use std::collections::BTreeSet;

use sortie_coordinator::{ConsumerDescription, Kind};
use sortie_metadata::Image;
use sortie_protocol::messages::consumer_group_describe_response::{
    Assignment, DescribedGroup, Member, TopicPartitions,
};
use sortie_protocol::messages::{ConsumerGroupDescribeRequest, ConsumerGroupDescribeResponse, GroupId, TopicName};
use sortie_protocol::{ErrorCode, PartitionId};

use super::{Context, GROUP_OPERATIONS, as_named, by_topic, not_described};

pub(super) async fn handle(cx: &Context, request: ConsumerGroupDescribeRequest) -> ConsumerGroupDescribeResponse {
    let ids = Vec::from_iter(BTreeSet::from_iter(request.group_ids.iter().map(|id| id.as_str())));
    let outcomes = cx.broker.groups.describe_consumer(&ids).await;
    let image = cx.broker.replicas.image();
    let answers = ids.iter().zip(outcomes).map(|(&id, outcome)| {
        let answer = match if id.is_empty() { Err(ErrorCode::InvalidGroupId) } else { outcome } {
            Ok(group) if request.include_authorized_operations => {
                described(group, &image).with_authorized_operations(GROUP_OPERATIONS)
            }
            Ok(group) => described(group, &image),
            Err(error) => {
                let (error, message) = not_described(error, id, Kind::Consumer);
                DescribedGroup::default().with_error_code(error.code()).with_error_message(message)
            }
        };
        (id, answer.with_group_id(GroupId(id.to_owned().into())))
    });
    ConsumerGroupDescribeResponse::default().with_groups(as_named(cx, &request.group_ids, answers.collect()))
}

fn described(group: ConsumerDescription, image: &Image) -> DescribedGroup {
    let members = group.members.into_iter().map(|member| {
        Member::default()
            .with_member_id(member.id.into())
            .with_instance_id(member.instance_id.map(Into::into))
            .with_rack_id(member.rack.map(Into::into))
            .with_member_epoch(member.epoch)
            .with_client_id(member.client_id.into())
            .with_client_host(member.client_host.into())
            .with_subscribed_topic_names(member.topics.into_iter().map(|name| TopicName(name.into())).collect())
            .with_subscribed_topic_regex(Some(member.pattern.into()))
            .with_assignment(assignment(&member.owned, image))
            .with_target_assignment(assignment(&member.target, image))
            .with_member_type((member.kind == Kind::Consumer).into())
    });
    DescribedGroup::default()
        .with_group_state(group.state.name().into())
        .with_group_epoch(group.epoch)
        .with_assignment_epoch(group.assignment_epoch)
        .with_assignor_name(group.assignor.into())
        .with_members(members.collect())
}

/// Leaves out topics that have been deleted.
fn assignment(partitions: &[PartitionId], image: &Image) -> Assignment {
    let topics = by_topic(partitions).filter_map(|(id, indexes)| {
        let name = TopicName(image.topic(id)?.name.clone().into());
        Some(TopicPartitions::default().with_topic_id(id.0).with_topic_name(name).with_partitions(indexes))
    });
    Assignment::default().with_topic_partitions(topics.collect())
}
