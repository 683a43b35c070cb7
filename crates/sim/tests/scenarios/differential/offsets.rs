//! Requests that commit, fetch and delete the offsets of `--group`. They come from outside the group unless they name
//! a `--member`, which sends the generation or epoch that it was last given, or `--generation`.

use sortie_client::Error;
use sortie_protocol::StrBytes;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use sortie_protocol::messages::offset_fetch_request::{
    OffsetFetchRequestGroup, OffsetFetchRequestTopic, OffsetFetchRequestTopics,
};
use sortie_protocol::messages::txn_offset_commit_request::{
    TxnOffsetCommitRequestPartition, TxnOffsetCommitRequestTopic,
};
use sortie_protocol::messages::*;

use super::answer::{Answer, verdict, word};
use super::call::Call;
use super::groups::{group, instance, send};
use super::session::Session;
use super::transactions::identity;

fn member(session: &Session, call: &Call) -> (StrBytes, i32) {
    let outsider = || (StrBytes::default(), call.flag("generation").unwrap_or(-1));
    call.flag::<String>("member").map_or_else(outsider, |name| session.members.claim(&name, call))
}

/// `TOPIC PARTITION=OFFSET...`
pub async fn commit(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let partition = |(index, offset)| {
        OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
    };
    let topics = call.positions().map(|(name, offsets)| {
        let topic = OffsetCommitRequestTopic::default().with_topic_id(session.ids.find(&name)).with_name(name);
        topic.with_partitions(offsets.into_iter().map(partition).collect())
    });
    let (member, generation) = member(session, call);
    let request = OffsetCommitRequest::default()
        .with_group_id(group(call))
        .with_member_id(member)
        .with_generation_id_or_member_epoch(generation)
        .with_group_instance_id(instance(call))
        .with_topics(topics.collect());
    let response = send(session, call, &request).await?;
    let verdicts = response.topics.iter().flat_map(|topic| &topic.partitions).map(|it| verdict(it.error_code));
    out.say(Vec::from_iter(verdicts).join(" "));
    Ok(())
}

/// `TOPIC PARTITION=OFFSET...`, each with `--metadata`.
pub async fn commit_in_transaction(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let partition = |(index, offset)| {
        let partition = TxnOffsetCommitRequestPartition::default().with_partition_index(index);
        partition
            .with_committed_offset(offset)
            .with_committed_metadata(call.flag("metadata").map(StrBytes::from_string))
    };
    let topics = call.positions().map(|(name, offsets)| {
        let topic = TxnOffsetCommitRequestTopic::default().with_topic_id(session.ids.find(&name)).with_name(name);
        topic.with_partitions(offsets.into_iter().map(partition).collect())
    });
    let (me, (member, generation)) = (identity(session, call), member(session, call));
    let request = TxnOffsetCommitRequest::default()
        .with_transactional_id(me.id)
        .with_producer_id(me.producer)
        .with_producer_epoch(me.epoch)
        .with_group_id(group(call))
        .with_member_id(member)
        .with_generation_id_or_member_epoch(generation)
        .with_group_instance_id(instance(call))
        .with_topics(topics.collect());
    for topic in send(session, call, &request).await?.topics {
        let name = session.ids.name(&topic.name, topic.topic_id);
        for it in &topic.partitions {
            out.outcome(format!("{}:{}", word(name), it.partition_index), it.error_code, &None);
        }
    }
    Ok(())
}

/// `TOPIC PARTITION...`, or all offsets if there is no item. `--stable` refuses those that a transaction may change.
pub async fn fetch(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let mut request = OffsetFetchRequest::default().with_require_stable(call.has("stable"));
    let has_items = !call.items.is_empty();
    if call.version::<OffsetFetchRequest>() < 8 {
        let topic =
            |(name, indexes)| OffsetFetchRequestTopic::default().with_name(name).with_partition_indexes(indexes);
        request.group_id = group(call);
        request.topics = has_items.then(|| call.partitions().map(topic).collect());
    } else {
        let topics = call.partitions().map(|(name, indexes)| {
            let topic = OffsetFetchRequestTopics::default().with_topic_id(session.ids.find(&name));
            topic.with_name(name).with_partition_indexes(indexes)
        });
        let (member, epoch) = member(session, call);
        let group = OffsetFetchRequestGroup::default()
            .with_group_id(group(call))
            .with_member_id(call.has("member").then_some(member))
            .with_member_epoch(epoch);
        request.groups = vec![group.with_topics(has_items.then(|| topics.collect()))];
    }
    let response = send(session, call, &request).await?;
    out.outcome("group", response.groups.first().map_or(response.error_code, |it| it.error_code), &None);
    let mut show = |topic: &str, index, offset, metadata: &Option<StrBytes>, code| {
        let metadata = metadata.as_ref().filter(|it| !it.is_empty()).map(|it| format!(" metadata={}", word(it)));
        let error = if code == 0 { String::new() } else { verdict(code) };
        out.say(format!("{}:{index} offset={offset}{} {error}", word(topic), metadata.unwrap_or_default()));
    };
    for topic in &response.topics {
        for it in &topic.partitions {
            show(&topic.name, it.partition_index, it.committed_offset, &it.metadata, it.error_code);
        }
    }
    for topic in response.groups.iter().flat_map(|group| &group.topics) {
        let name = session.ids.name(&topic.name, topic.topic_id);
        for it in &topic.partitions {
            show(name, it.partition_index, it.committed_offset, &it.metadata, it.error_code);
        }
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn delete(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call.partitions().map(|(name, indexes)| {
        let partitions =
            indexes.into_iter().map(|index| OffsetDeleteRequestPartition::default().with_partition_index(index));
        OffsetDeleteRequestTopic::default().with_name(name).with_partitions(partitions.collect())
    });
    let request = OffsetDeleteRequest::default().with_group_id(group(call)).with_topics(topics.collect());
    let response = send(session, call, &request).await?;
    out.say(format!("group: {}", verdict(response.error_code)));
    for topic in &response.topics {
        for it in &topic.partitions {
            out.outcome(format!("{}:{}", word(&topic.name), it.partition_index), it.error_code, &None);
        }
    }
    Ok(())
}
