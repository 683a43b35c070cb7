//! Requests of the consumer protocol. A member's name is its id.

use sortie_client::Error;
use sortie_protocol::messages::consumer_group_describe_response::Assignment;
use sortie_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use sortie_protocol::messages::*;

use super::answer::{Answer, list, nullable, word};
use super::call::{Call, number, numbers, pairs, text};
use super::groups::{group, groups, send};
use super::members::{SESSION_MS, show, size};
use super::session::Session;
use crate::harness::{eventually, topic_name};

/// `MEMBER [FIELD=VALUE]...`, where a field is `id`, `epoch`, `topics`, `regex`, `assignor`, `instance`, `rack`,
/// `rebalance`, or else a topic whose partitions the member owns. `--join` fills in what a first heartbeat needs, and
/// `--ack` reports what the member was last given as what it owns.
///
/// `--until=COUNT` goes on until the member has so many partitions, for what the coordinator does in the background.
pub async fn heartbeat(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let name = &call.items[0][0];
    let mut request = if call.has("ack") { acknowledgement(session, call) } else { bare(session, call) };
    if call.has("join") {
        request =
            request.with_member_epoch(0).with_rebalance_timeout_ms(SESSION_MS).with_topic_partitions(Some(vec![]));
    }
    for (field, value) in pairs(&call.items[0][1..]) {
        match field {
            "id" => request.member_id = text(value),
            "epoch" => request.member_epoch = number(value),
            "topics" => request.subscribed_topic_names = Some(value.split_terminator(',').map(topic_name).collect()),
            "regex" => request.subscribed_topic_regex = Some(text(value)),
            "assignor" => request.server_assignor = Some(text(value)),
            "instance" => request.instance_id = Some(text(value)),
            "rack" => request.rack_id = Some(text(value)),
            "rebalance" => request.rebalance_timeout_ms = number(value),
            topic => request.topic_partitions.get_or_insert_default().push(owned(session, topic, numbers(value))),
        }
    }
    let response = beat(session, call, &request).await?;
    if response.error_code != 0 {
        out.outcome(name, response.error_code, &response.error_message);
    } else if let Some(count) = call.flag("until") {
        eventually(async || {
            let request = acknowledgement(session, call);
            let code = beat(session, call, &request).await.unwrap().error_code;
            let given = &session.members.entry(name).given;
            if code == 0 && size(given) == count { Ok(()) } else { Err(format!("error {code}, with {given:?}")) }
        })
        .await;
        out.say(format!("ok gets={}", show(call, &session.members.entry(name).given)));
    } else {
        let gets = response.assignment.map_or("null".into(), |_| show(call, &session.members.entry(name).given));
        let id = response.member_id.map_or("null", |id| if id == request.member_id { "same" } else { "new" });
        let (epoch, interval) = (response.member_epoch, response.heartbeat_interval_ms);
        out.say(format!("ok id={id} epoch={epoch} interval={interval} gets={gets}"));
    }
    Ok(())
}

fn bare(session: &Session, call: &Call) -> ConsumerGroupHeartbeatRequest {
    let (id, epoch) = session.members.claim(&call.items[0][0], call);
    ConsumerGroupHeartbeatRequest::default().with_group_id(group(call)).with_member_id(id).with_member_epoch(epoch)
}

fn acknowledgement(session: &mut Session, call: &Call) -> ConsumerGroupHeartbeatRequest {
    let given = session.members.entry(&call.items[0][0]).given.clone();
    let owned = given.into_iter().map(|(topic, indexes)| owned(session, &topic, indexes));
    bare(session, call).with_topic_partitions(Some(owned.collect()))
}

fn owned(session: &Session, topic: &str, indexes: Vec<i32>) -> TopicPartitions {
    TopicPartitions::default().with_topic_id(session.ids.find(topic)).with_partitions(indexes)
}

/// Sends a heartbeat, and notes what the member is told.
async fn beat(
    session: &mut Session,
    call: &Call,
    request: &ConsumerGroupHeartbeatRequest,
) -> Result<ConsumerGroupHeartbeatResponse, Error> {
    let response = send(session, call, request).await?;
    if response.error_code == 0 {
        let member = session.members.entry(&call.items[0][0]);
        member.id = response.member_id.clone().unwrap_or(request.member_id.clone());
        member.generation = response.member_epoch;
        if let Some(assignment) = &response.assignment {
            let topics = assignment.topic_partitions.iter();
            member.given = topics.map(|it| (session.ids.name("", it.topic_id).into(), it.partitions.clone())).collect();
        }
    }
    Ok(response)
}

/// `GROUP`
pub async fn describe(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = ConsumerGroupDescribeRequest::default().with_include_authorized_operations(call.has("operations"));
    let assigned = |it: &Assignment| {
        let topics = it.topic_partitions.iter();
        assert!(topics.clone().all(|it| it.topic_id == session.ids.find(&it.topic_name)), "{it:?}");
        show(call, &topics.map(|it| (it.topic_name.to_string(), it.partitions.clone())).collect())
    };
    for group in send(session, call, &request.with_group_ids(groups(call))).await?.groups {
        let [name, state, assignor] = [&group.group_id.0, &group.group_state, &group.assignor_name].map(|it| word(it));
        if group.error_code != 0 {
            out.outcome(&name, group.error_code, &group.error_message);
            continue;
        }
        let (epochs, operations) = ([group.group_epoch, group.assignment_epoch], group.authorized_operations);
        out.say(format!("{name}: {state} epochs={} assignor={assignor} operations={operations:#x}", list(epochs)));
        for it in &group.members {
            let member = format!("{name}: {}", session.members.name_of(&it.member_id));
            let [instance, rack, regex] =
                [&it.instance_id, &it.rack_id, &it.subscribed_topic_regex].map(|it| nullable(it.as_deref()));
            let mut topics = Vec::from_iter(it.subscribed_topic_names.iter().map(|it| word(it)));
            topics.sort();
            let (kind, client, topics) = (it.member_type, word(&it.client_id), list(topics));
            out.say(format!(
                "{member} type={kind} client={client} instance={instance} rack={rack} topics={topics} regex={regex}"
            ));
            let (has, target) = (assigned(&it.assignment), assigned(&it.target_assignment));
            out.say(format!("{member} epoch={} has={has} target={target}", it.member_epoch));
        }
    }
    Ok(())
}
