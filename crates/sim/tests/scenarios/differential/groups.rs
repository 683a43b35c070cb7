//! Requests that manage groups, and those that bring a group into each of its states. `--group` names the group
//! where items are something else.

use std::collections::BTreeMap;

use bytes::{BufMut, Bytes};
use sortie_client::{Connection, Error};
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::leave_group_request::MemberIdentity;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_delete_request::{OffsetDeleteRequestPartition, OffsetDeleteRequestTopic};
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::*;
use sortie_protocol::wire::{Encodable, Request};
use sortie_protocol::{ErrorCode, StrBytes};

use super::answer::{Answer, nullable, verdict, word};
use super::call::{Call, text};
use super::session::{Session, patiently, require};

/// The longest session that is allowed by default, so that no member has to send heartbeats.
const SESSION_MS: i32 = 1_800_000;

/// By the names that calls give them.
#[derive(Default)]
pub struct Members(BTreeMap<String, Member>);

#[derive(Default)]
struct Member {
    id: StrBytes,
    generation: i32,
    /// Kept open while the member waits for a rebalance.
    _waiting: Option<Connection>,
}

impl Members {
    fn name_of(&self, id: &StrBytes) -> &str {
        self.0.iter().find(|(_, member)| member.id == *id).map_or("?", |(name, _)| name)
    }
}

fn group(call: &Call) -> GroupId {
    GroupId(call.flag::<String>("group").expect("--group is given").into())
}

fn groups(call: &Call) -> Vec<GroupId> {
    call.names().map(|name| GroupId(text(name))).collect()
}

async fn send<R: Request>(session: &Session, call: &Call, request: &R) -> Result<R::Response, Error> {
    session.send_to(session.coordinator().await, call, request).await
}

/// Asks every node, as an admin client does. `--states` and `--types` are the filters.
pub async fn list_all(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let filter = |name| call.flags::<String>(name).into_iter().map(StrBytes::from).collect();
    let request = ListGroupsRequest::default().with_states_filter(filter("states")).with_types_filter(filter("types"));
    let mut verdicts = Vec::new();
    for node in session.nodes() {
        let response = session.send_to(node, call, &request).await?;
        verdicts.push(verdict(response.error_code));
        for it in response.groups.iter().filter(|it| call.shows(&it.group_id)) {
            let [name, protocol, state, kind] =
                [&it.group_id.0, &it.protocol_type, &it.group_state, &it.group_type].map(|it| word(it));
            out.say(format!("{name}: protocol={protocol} state={state} type={kind}"));
        }
    }
    out.say(verdicts.join(" "));
    Ok(())
}

/// `GROUP`
pub async fn describe(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = DescribeGroupsRequest::default().with_include_authorized_operations(call.has("operations"));
    for group in send(session, call, &request.with_groups(groups(call))).await?.groups {
        let [name, state, kind, protocol] =
            [&group.group_id.0, &group.group_state, &group.protocol_type, &group.protocol_data].map(|it| word(it));
        out.outcome(&name, group.error_code, &group.error_message);
        out.say(format!(
            "{name}: state={state} protocol={kind}/{protocol} operations={:#x}",
            group.authorized_operations
        ));
        for it in &group.members {
            let (member, instance) =
                (session.members.name_of(&it.member_id), nullable(it.group_instance_id.as_deref()));
            let is_address = it.client_host.strip_prefix('/').is_some_and(|ip| ip.parse::<std::net::IpAddr>().is_ok());
            let host = if is_address { "/IP" } else { &it.client_host };
            let (client, metadata) = (word(&it.client_id), it.member_metadata.len());
            let assignment = word(str::from_utf8(&it.member_assignment).unwrap());
            out.say(format!(
                "{name}: {member} instance={instance} client={client} host={host} metadata={metadata}B gets={assignment}"
            ));
        }
    }
    Ok(())
}

/// `GROUP`
pub async fn delete(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    for it in send(session, call, &DeleteGroupsRequest::default().with_groups_names(groups(call))).await?.results {
        out.outcome(word(&it.group_id), it.error_code, &it.error_message);
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn delete_offsets(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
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

/// `TOPIC PARTITION=OFFSET...`, from `--member` or from outside the group.
pub async fn commit(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let partition = |(index, offset)| {
        OffsetCommitRequestPartition::default().with_partition_index(index).with_committed_offset(offset)
    };
    let topics = call.positions().map(|(name, offsets)| {
        let topic = OffsetCommitRequestTopic::default().with_topic_id(session.ids.find(&name)).with_name(name);
        topic.with_partitions(offsets.into_iter().map(partition).collect())
    });
    let mut request = OffsetCommitRequest::default().with_group_id(group(call)).with_topics(topics.collect());
    if let Some(member) = call.flag::<String>("member").map(|name| &session.members.0[&name]) {
        request = request.with_member_id(member.id.clone()).with_generation_id_or_member_epoch(member.generation);
    }
    let response = send(session, call, &request).await?;
    let verdicts = response.topics.iter().flat_map(|topic| &topic.partitions).map(|it| verdict(it.error_code));
    out.say(Vec::from_iter(verdicts).join(" "));
    Ok(())
}

/// All offsets of the group, at version 7.
pub async fn fetch_offsets(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let request = OffsetFetchRequest::default().with_group_id(group(call)).with_topics(None);
    let response = session.connect(session.coordinator().await).await?.call_at(7, &request).await?;
    out.say(format!("group: {}", verdict(response.error_code)));
    for topic in &response.topics {
        for it in &topic.partitions {
            out.say(format!("{}:{} offset={}", word(&topic.name), it.partition_index, it.committed_offset));
        }
    }
    Ok(())
}

/// `MEMBER [TOPIC]...`, with `--type`, `--instance`, or `--garbled` for a subscription that cannot be read. With
/// `--waits` it starts a rebalance and gets no answer.
pub async fn join(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let mut metadata = Vec::new();
    metadata.put_i16(0);
    let topics = call.items[0][1..].iter().map(|topic| text(topic)).collect();
    ConsumerProtocolSubscription::default().with_topics(topics).encode(&mut metadata, 0).unwrap();
    metadata.truncate(if call.has("garbled") { 3 } else { metadata.len() });
    let mut request = JoinGroupRequest::default()
        .with_group_id(group(call))
        .with_session_timeout_ms(SESSION_MS)
        .with_rebalance_timeout_ms(SESSION_MS)
        .with_group_instance_id(call.flag::<String>("instance").map(StrBytes::from))
        .with_protocol_type(call.flag::<String>("type").unwrap_or("consumer".into()).into())
        .with_protocols(vec![
            JoinGroupRequestProtocol::default().with_name(text("range")).with_metadata(metadata.into()),
        ]);
    let (name, mut connection) = (call.items[0][0].clone(), session.connect(session.coordinator().await).await?);
    let mut response = connection.call(&request).await?;
    if response.error_code == ErrorCode::MemberIdRequired.code() {
        request.member_id = response.member_id;
        let pending = connection.send(&request).await?;
        if call.has("waits") {
            let describe = DescribeGroupsRequest::default().with_groups(vec![group(call)]);
            patiently(async || {
                let described = session.connect(session.coordinator().await).await?.call(&describe).await?;
                let has_joined = described.groups[0].members.iter().any(|it| it.member_id == request.member_id);
                require(has_joined, || "does not list the member".into())
            })
            .await;
            session
                .members
                .0
                .insert(name, Member { id: request.member_id, generation: -1, _waiting: Some(connection) });
            return Ok(());
        }
        response = connection.receive(pending).await?;
    }
    out.say(format!("{} generation={}", verdict(response.error_code), response.generation_id));
    session
        .members
        .0
        .insert(name, Member { id: response.member_id, generation: response.generation_id, _waiting: None });
    Ok(())
}

/// `MEMBER ASSIGNMENT`, from a group's only member.
pub async fn sync(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let (member, assignment) = (&session.members.0[&call.items[0][0]], Bytes::from(call.items[0][1].clone()));
    let assignment =
        SyncGroupRequestAssignment::default().with_member_id(member.id.clone()).with_assignment(assignment);
    let request = SyncGroupRequest::default()
        .with_group_id(group(call))
        .with_generation_id(member.generation)
        .with_member_id(member.id.clone())
        .with_assignments(vec![assignment]);
    out.say(verdict(session.connect(session.coordinator().await).await?.call_at(4, &request).await?.error_code));
    Ok(())
}

/// `MEMBER`
pub async fn leave(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let members = call.names().map(|name| MemberIdentity::default().with_member_id(session.members.0[name].id.clone()));
    let request = LeaveGroupRequest::default().with_group_id(group(call)).with_members(members.collect());
    for it in send(session, call, &request).await?.members {
        out.outcome(session.members.name_of(&it.member_id), it.error_code, &None);
    }
    Ok(())
}
