//! A member of a consumer group that reads one topic, under either protocol.

use bytes::{Buf, Bytes};
use sortie_protocol::ErrorCode::{
    FencedMemberEpoch, GroupIdNotFound, IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId,
};
use sortie_protocol::StrBytes;
use sortie_protocol::messages::consumer_group_heartbeat_request::TopicPartitions;
use sortie_protocol::messages::consumer_protocol_assignment::TopicPartition;
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerProtocolAssignment, ConsumerProtocolSubscription, HeartbeatRequest,
    JoinGroupRequest, JoinGroupResponse, LeaveGroupRequest, SyncGroupRequest,
};
use sortie_protocol::wire::{Decodable, Encodable};

use crate::{Connection, Error, Membership, Partition};

/// Of a classic member's subscription and assignment, which a coordinator reads when the group changes protocol.
const EMBEDDED_VERSION: i16 = 3;
/// The last that names a single member.
const LEAVE_VERSION: i16 = 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GroupProtocol {
    Classic,
    /// KIP-848.
    Consumer,
}

pub struct Member {
    pub membership: Membership,
    /// What the coordinator last gave it.
    pub assigned: Vec<i32>,
    /// The same, with what it has yet to [revoke](Self::revoke).
    pub owned: Vec<i32>,
    protocol: GroupProtocol,
    /// All of the topic's.
    partitions: Vec<Partition>,
    timeout_ms: i32,
    has_joined: bool,
}

impl Member {
    /// `id` is used where the member chooses its own. `timeout_ms` bounds a rebalance, and a classic session.
    pub fn new(group: &str, protocol: GroupProtocol, id: String, partitions: &[Partition], timeout_ms: i32) -> Self {
        let member = if protocol == GroupProtocol::Consumer { id.into() } else { StrBytes::new() };
        let membership = Membership { member, ..Membership::outsider(group) };
        let (assigned, owned) = Default::default();
        Self { membership, assigned, owned, protocol, partitions: partitions.to_vec(), timeout_ms, has_joined: false }
    }

    /// Joins, or stays in touch. When it is told to join again it loses all that it owned, and the next call joins.
    pub async fn heartbeat(&mut self, coordinator: &mut Connection) -> Result<(), Error> {
        let outcome = match (self.protocol, self.has_joined) {
            (GroupProtocol::Consumer, _) => self.reconcile(coordinator).await,
            (GroupProtocol::Classic, false) => self.join(coordinator).await,
            (GroupProtocol::Classic, true) => self.keep_alive(coordinator).await,
        };
        match (self.protocol, outcome.as_ref().map_err(Error::code)) {
            (GroupProtocol::Classic, Err(Some(UnknownMemberId))) => self.membership.member = StrBytes::new(),
            (GroupProtocol::Classic, Err(Some(IllegalGeneration | RebalanceInProgress | MemberIdRequired))) => {}
            // A group that has gone on without its last such member is a classic one again.
            (GroupProtocol::Consumer, Err(Some(UnknownMemberId | FencedMemberEpoch | GroupIdNotFound)))
                if self.has_joined => {}
            _ => return outcome,
        }
        (self.has_joined, self.assigned, self.owned) = Default::default();
        Ok(())
    }

    /// Gives up what is no longer assigned. The next heartbeat says so.
    pub fn revoke(&mut self) {
        self.owned.clone_from(&self.assigned);
    }

    pub async fn leave(self, coordinator: &mut Connection) -> Result<(), Error> {
        let Membership { group, member, .. } = self.membership;
        let code = if self.protocol == GroupProtocol::Classic {
            let request = LeaveGroupRequest::default().with_group_id(group).with_member_id(member);
            coordinator.call_at(LEAVE_VERSION, &request).await?.error_code
        } else {
            let request = ConsumerGroupHeartbeatRequest::default().with_group_id(group).with_member_id(member);
            coordinator.call(&request.with_member_epoch(-1)).await?.error_code
        };
        Error::check(code, None)
    }

    /// Each request is a full one, so a lost answer needs no care.
    async fn reconcile(&mut self, coordinator: &mut Connection) -> Result<(), Error> {
        let topic = &self.partitions[0];
        let owned = TopicPartitions::default().with_topic_id(topic.topic_id.0).with_partitions(self.owned.clone());
        let request = ConsumerGroupHeartbeatRequest::default()
            .with_group_id(self.membership.group.clone())
            .with_member_id(self.membership.member.clone())
            .with_member_epoch(if self.has_joined { self.membership.generation } else { 0 })
            .with_rebalance_timeout_ms(self.timeout_ms)
            .with_subscribed_topic_names(Some(vec![topic.topic_name()]))
            .with_topic_partitions(Some(Vec::from_iter((!self.owned.is_empty()).then_some(owned))));
        let response = coordinator.call(&request).await?;
        Error::check(response.error_code, response.error_message.as_ref())?;
        (self.has_joined, self.membership.generation) = (true, response.member_epoch);
        if let Some(assignment) = response.assignment {
            self.assigned = assignment.topic_partitions.into_iter().flat_map(|topic| topic.partitions).collect();
            self.owned.retain(|index| !self.assigned.contains(index));
            self.owned.extend(&self.assigned);
        }
        Ok(())
    }

    async fn keep_alive(&self, coordinator: &mut Connection) -> Result<(), Error> {
        let request = HeartbeatRequest::default()
            .with_group_id(self.membership.group.clone())
            .with_member_id(self.membership.member.clone())
            .with_generation_id(self.membership.generation);
        Error::check(coordinator.call(&request).await?.error_code, None)
    }

    async fn join(&mut self, coordinator: &mut Connection) -> Result<(), Error> {
        let subscription = ConsumerProtocolSubscription::default().with_topics(vec![self.partitions[0].topic_name().0]);
        let protocol = JoinGroupRequestProtocol::default().with_name("in turn".into());
        let request = JoinGroupRequest::default()
            .with_group_id(self.membership.group.clone())
            .with_member_id(self.membership.member.clone())
            .with_session_timeout_ms(self.timeout_ms)
            .with_rebalance_timeout_ms(self.timeout_ms)
            .with_protocol_type("consumer".into())
            .with_protocols(vec![protocol.with_metadata(embed(&subscription))]);
        let joined = coordinator.call(&request).await?;
        if !joined.member_id.is_empty() {
            self.membership.member = joined.member_id.clone();
        }
        Error::check(joined.error_code, None)?;
        self.membership.generation = joined.generation_id;

        let request = SyncGroupRequest::default()
            .with_group_id(self.membership.group.clone())
            .with_member_id(self.membership.member.clone())
            .with_generation_id(joined.generation_id)
            .with_assignments(self.assign(&joined))
            .with_protocol_type(joined.protocol_type)
            .with_protocol_name(joined.protocol_name);
        let synced = coordinator.call(&request).await?;
        Error::check(synced.error_code, None)?;
        (self.has_joined, self.assigned) = (true, assigned_by(synced.assignment)?);
        self.revoke();
        Ok(())
    }

    /// A leader's part: the partitions move on with each generation.
    fn assign(&self, joined: &JoinGroupResponse) -> Vec<SyncGroupRequestAssignment> {
        let assignments = (0..).zip(&joined.members).map(|(place, member)| {
            let indexes = self.partitions.iter().map(|partition| partition.index);
            let indexes = indexes.filter(|index| (index + joined.generation_id) % joined.members.len() as i32 == place);
            let topic = TopicPartition::default().with_topic(self.partitions[0].topic_name());
            let assignment = ConsumerProtocolAssignment::default()
                .with_assigned_partitions(vec![topic.with_partitions(indexes.collect())]);
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(embed(&assignment))
        });
        assignments.collect()
    }
}

fn embed(message: &impl Encodable) -> Bytes {
    let mut bytes = EMBEDDED_VERSION.to_be_bytes().to_vec();
    message.encode(&mut bytes, EMBEDDED_VERSION).expect("this version has every field");
    bytes.into()
}

fn assigned_by(mut assignment: Bytes) -> Result<Vec<i32>, Error> {
    let Ok(version) = assignment.try_get_i16() else { return Ok(Vec::new()) };
    let assignment = ConsumerProtocolAssignment::decode(&mut assignment, version)
        .map_err(|cause| Error::Protocol(format!("passed on a malformed assignment: {cause}")))?;
    Ok(assignment.assigned_partitions.into_iter().flat_map(|topic| topic.partitions).collect())
}
