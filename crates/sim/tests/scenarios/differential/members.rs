//! The members of groups, and the requests of the classic protocol that bring `--group` into each of its states.

use std::collections::BTreeMap;

use bytes::{Buf, BufMut, Bytes};
use sortie_client::{Connection, Error};
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::leave_group_request::MemberIdentity;
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::*;
use sortie_protocol::wire::{Decodable, Encodable};
use sortie_protocol::{ErrorCode, StrBytes};

use super::answer::{Answer, partitions, verdict, word};
use super::call::{Call, numbers, pairs, text};
use super::groups::{group, instance, send};
use super::session::{Session, patiently, require};
use crate::harness::topic_name;

/// The longest session that is allowed by default, so that no member has to send heartbeats.
pub const SESSION_MS: i32 = 1_800_000;

pub type Partitions = BTreeMap<String, Vec<i32>>;

/// By the names that calls give them.
#[derive(Default)]
pub struct Members(BTreeMap<String, Member>);

#[derive(Default)]
pub struct Member {
    pub id: StrBytes,
    /// Or the member's epoch.
    pub generation: i32,
    pub given: Partitions,
    /// Kept open while the member waits for a rebalance.
    waiting: Option<Connection>,
}

impl Members {
    pub fn name_of(&self, id: &StrBytes) -> &str {
        self.0.iter().find(|(_, member)| member.id == *id).map_or("?", |(name, _)| name)
    }

    pub fn entry(&mut self, name: &str) -> &mut Member {
        self.0.entry(name.into()).or_insert_with(|| Member { id: text(name), ..Member::default() })
    }

    /// The id and generation that a member sends, unless `--generation` gives another.
    pub fn claim(&self, name: &str, call: &Call) -> (StrBytes, i32) {
        let (id, generation) = self.0.get(name).map_or((text(name), 1), |it| (it.id.clone(), it.generation));
        (id, call.flag("generation").unwrap_or(generation))
    }
}

/// A subscription or an assignment, as consumers embed it.
fn embedded(version: i16, message: &impl Encodable) -> Bytes {
    let mut bytes = Vec::new();
    bytes.put_i16(version);
    message.encode(&mut bytes, version).unwrap();
    bytes.into()
}

/// The partitions of a consumer's assignment. Any other is text.
fn assigned(assignment: &Bytes) -> Option<Partitions> {
    let mut bytes = Some(assignment.clone()).filter(|bytes| bytes.first() == Some(&0))?;
    let version = bytes.get_i16();
    let topics = ConsumerProtocolAssignment::decode(&mut bytes, version).unwrap().assigned_partitions;
    Some(topics.into_iter().map(|it| (it.topic.to_string(), it.partitions)).collect())
}

pub fn size(assigned: &Partitions) -> usize {
    assigned.values().map(Vec::len).sum()
}

/// With `--brief` they are only counted, since an assignor has a choice.
pub fn show(call: &Call, assigned: &Partitions) -> String {
    if call.has("brief") { size(assigned).to_string() } else { partitions(assigned) }
}

pub fn show_assignment(assignment: &Bytes) -> String {
    assigned(assignment).map_or_else(|| word(str::from_utf8(assignment).unwrap()), |it| partitions(&it))
}

fn subscription(session: &mut Session, call: &Call) -> Bytes {
    let topics = call.items[0][1..].iter().map(|topic| text(topic)).collect();
    let subscription = ConsumerProtocolSubscription::default().with_topics(topics);
    if !call.has("keeps") {
        let whole = embedded(0, &subscription);
        return if call.has("garbled") { whole.slice(..3) } else { whole };
    }
    let owned = session.members.entry(&call.items[0][0]).given.iter().map(|(topic, indexes)| {
        let owned = consumer_protocol_subscription::TopicPartition::default();
        owned.with_topic(topic_name(topic)).with_partitions(indexes.clone())
    });
    embedded(1, &subscription.with_owned_partitions(owned.collect()))
}

/// `MEMBER [TOPIC]...`, with `--type`, `--protocol`, `--instance`, `--garbled` for a subscription that cannot be read,
/// `--rejoin` to send the member's id, and `--keeps` to say that it still owns its partitions. With `--waits` it starts
/// a rebalance and gets no answer.
pub async fn join(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let name = &call.items[0][0];
    let protocol = JoinGroupRequestProtocol::default()
        .with_name(call.flag::<String>("protocol").unwrap_or("range".into()).into())
        .with_metadata(subscription(session, call));
    let mut request = JoinGroupRequest::default()
        .with_group_id(group(call))
        .with_member_id(if call.has("rejoin") { session.members.claim(name, call).0 } else { text("") })
        .with_session_timeout_ms(SESSION_MS)
        .with_rebalance_timeout_ms(SESSION_MS)
        .with_group_instance_id(instance(call))
        .with_protocol_type(call.flag::<String>("type").unwrap_or("consumer".into()).into())
        .with_protocols(vec![protocol]);
    let mut connection = session.connect(session.coordinator().await).await?;
    let mut response = connection.call_at(call.version::<JoinGroupRequest>(), &request).await?;
    if response.error_code == ErrorCode::MemberIdRequired.code() {
        request.member_id = response.member_id;
        let pending = connection.send_at(call.version::<JoinGroupRequest>(), &request).await?;
        if call.has("waits") {
            let describe = DescribeGroupsRequest::default().with_groups(vec![group(call)]);
            patiently(async || {
                let described = session.connect(session.coordinator().await).await?.call(&describe).await?;
                let has_joined = described.groups[0].members.iter().any(|it| it.member_id == request.member_id);
                require(has_joined, || "does not list the member".into())
            })
            .await;
            let member = session.members.entry(name);
            (member.id, member.generation, member.waiting) = (request.member_id, -1, Some(connection));
            return Ok(());
        }
        response = connection.receive(pending).await?;
    }
    if response.error_code != 0 {
        out.say(verdict(response.error_code));
        return Ok(());
    }
    let role = if response.leader == response.member_id { "" } else { "follower" };
    out.say(format!("ok generation={} {role}", response.generation_id));
    let member = session.members.entry(name);
    (member.id, member.generation) = (response.member_id, response.generation_id);
    Ok(())
}

/// `MEMBER [ASSIGNMENT]`. A group's only member gives itself some text, or `TOPIC=PARTITION,...` as a consumer would.
pub async fn sync(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let (name, words) = call.items[0].split_first().unwrap();
    let (id, generation) = session.members.claim(name, call);
    let assignment = words.first().map(|first| {
        let topics = pairs(words).map(|(topic, indexes)| {
            let assigned = consumer_protocol_assignment::TopicPartition::default();
            assigned.with_topic(topic_name(topic)).with_partitions(numbers(indexes))
        });
        let bytes = match first.contains('=') {
            true => embedded(0, &ConsumerProtocolAssignment::default().with_assigned_partitions(topics.collect())),
            false => first.clone().into(),
        };
        SyncGroupRequestAssignment::default().with_member_id(id.clone()).with_assignment(bytes)
    });
    let request = SyncGroupRequest::default()
        .with_group_id(group(call))
        .with_generation_id(generation)
        .with_member_id(id)
        .with_group_instance_id(instance(call))
        .with_protocol_type(Some(call.flag::<String>("type").unwrap_or("consumer".into()).into()))
        .with_protocol_name(Some(call.flag::<String>("protocol").unwrap_or("range".into()).into()))
        .with_assignments(assignment.into_iter().collect());
    let response = send(session, call, &request).await?;
    match assigned(&response.assignment) {
        Some(given) => {
            out.say(format!("{} gets={}", verdict(response.error_code), show(call, &given)));
            session.members.entry(name).given = given;
        }
        None => out.say(verdict(response.error_code)),
    }
    Ok(())
}

/// `MEMBER`
pub async fn heartbeat(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let (id, generation) = session.members.claim(&call.items[0][0], call);
    let request = HeartbeatRequest::default().with_group_id(group(call)).with_group_instance_id(instance(call));
    out.say(verdict(send(session, call, &request.with_member_id(id).with_generation_id(generation)).await?.error_code));
    Ok(())
}

/// `MEMBER`, which is empty to leave by `--instance` alone.
pub async fn leave(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let members = call.names().map(|name| {
        let member = MemberIdentity::default().with_member_id(session.members.claim(name, call).0);
        member.with_group_instance_id(instance(call))
    });
    let request = LeaveGroupRequest::default().with_group_id(group(call)).with_members(members.collect());
    let response = send(session, call, &request).await?;
    if response.error_code != 0 {
        out.outcome("group", response.error_code, &None);
    }
    for it in response.members {
        out.outcome(session.members.name_of(&it.member_id), it.error_code, &None);
    }
    Ok(())
}
