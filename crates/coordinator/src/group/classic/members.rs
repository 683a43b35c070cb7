//! A group's members, with the indexes that have to change along with them.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use bytes::Bytes;
use sortie_host::Instant;
use sortie_protocol::ErrorCode;

use super::{Alarm, Reply};
use crate::group::history::Trigger;
use crate::group::record::OVERHEAD;
use crate::group::request::host_name;
use crate::group::{Admission, Assigned, Cause, Generation, Identity, Join, Protocol};

#[derive(Default)]
pub(super) struct Members {
    by_id: BTreeMap<String, Member>,
    /// The member id that holds each instance id.
    holders: BTreeMap<String, String>,
    /// How many members support each protocol.
    support: BTreeMap<String, usize>,
    bytes: usize,
}

impl Members {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// About what their profiles take, in memory and in a snapshot.
    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn get(&self, id: &str) -> Option<&Member> {
        self.by_id.get(id)
    }

    pub(super) fn get_mut(&mut self, id: &str) -> Option<&mut Member> {
        self.by_id.get_mut(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.by_id.iter().map(|(id, member)| (id.as_str(), member))
    }

    pub(super) fn iter_mut(&mut self) -> impl Iterator<Item = (&str, &mut Member)> {
        self.by_id.iter_mut().map(|(id, member)| (id.as_str(), member))
    }

    pub(super) fn holder_of(&self, instance_id: &str) -> Option<&str> {
        self.holders.get(instance_id).map(String::as_str)
    }

    pub(super) fn check(&self, who: Identity) -> Result<(), ErrorCode> {
        match who.instance_id.map(|instance| self.holder_of(instance)) {
            Some(None) => Err(ErrorCode::UnknownMemberId),
            Some(Some(holder)) if holder != who.member_id => Err(ErrorCode::FencedInstanceId),
            _ if self.by_id.contains_key(who.member_id) => Ok(()),
            _ => Err(ErrorCode::UnknownMemberId),
        }
    }

    pub(super) fn insert(&mut self, id: String, member: Member) {
        let profile = &member.profile;
        self.holders.extend(profile.instance_id.clone().map(|instance| (instance, id.clone())));
        for protocol in &profile.protocols {
            *self.support.entry(protocol.name.clone()).or_default() += 1;
        }
        self.bytes += profile.bytes();
        self.by_id.insert(id, member);
    }

    /// A request that the member has waiting gets `error`.
    pub(super) fn remove(&mut self, id: &str, error: ErrorCode) -> Option<Member> {
        let mut member = self.by_id.remove(id)?;
        member.turn_away(error);
        if let Some(instance) = &member.profile.instance_id {
            self.holders.remove(instance);
        }
        for protocol in &member.profile.protocols {
            match self.support.get_mut(&protocol.name) {
                Some(count @ 2..) => *count -= 1,
                _ => _ = self.support.remove(&protocol.name),
            }
        }
        self.bytes -= member.profile.bytes();
        Some(member)
    }

    /// Removes a member so that it can be inserted again with `profile`.
    pub(super) fn take_for_update(&mut self, id: &str, profile: Profile, error: ErrorCode) -> Member {
        Member { profile, ..self.remove(id, error).expect("the member exists") }
    }

    /// Removes those for which there is a cause.
    pub(super) fn evict(&mut self, cause: impl Fn(&Member) -> Option<Cause>) -> Vec<Trigger> {
        let gone = Vec::from_iter(self.iter().filter_map(|(id, member)| Some((id.to_owned(), cause(member)?))));
        let evicted = gone.into_iter().map(|(id, cause)| {
            tracing::info!(member = id, "dropping a group member that {cause}");
            self.remove(&id, ErrorCode::UnknownMemberId);
            Trigger::new(cause, Some(&id))
        });
        evicted.collect()
    }

    pub(super) fn rebalance_timeout(&self) -> Duration {
        self.by_id.values().map(|member| member.profile.rebalance_timeout).max().unwrap_or_default()
    }

    pub(super) fn all_support(&self, protocol: &str) -> bool {
        self.support.get(protocol) == Some(&self.len())
    }

    /// Each member votes for its favourite among the protocols that all support.
    pub(super) fn vote(&self) -> Option<&str> {
        let mut votes = BTreeMap::<&str, usize>::new();
        for member in self.by_id.values() {
            let favourite = member.profile.protocols.iter().find(|protocol| self.all_support(&protocol.name))?;
            *votes.entry(&favourite.name).or_default() += 1;
        }
        votes.into_iter().max_by_key(|&(_, count)| count).map(|(name, _)| name)
    }
}

/// What a member says of itself when it joins.
#[derive(Clone)]
pub(in crate::group) struct Profile {
    pub instance_id: Option<String>,
    pub client_id: String,
    pub client_host: String,
    pub session_timeout: Duration,
    pub rebalance_timeout: Duration,
    /// No name comes twice.
    pub protocols: Vec<Protocol>,
}

impl Profile {
    pub(in crate::group) fn of(join: &Join) -> Self {
        let mut seen = BTreeSet::new();
        Self {
            instance_id: join.who.instance_id.map(str::to_owned),
            client_id: join.client_id.to_owned(),
            client_host: host_name(join.client_host),
            session_timeout: join.session_timeout,
            rebalance_timeout: join.rebalance_timeout,
            protocols: join.protocols.iter().filter(|protocol| seen.insert(&protocol.name)).cloned().collect(),
        }
    }

    pub(super) fn metadata(&self, name: &str) -> Option<&Bytes> {
        self.protocols.iter().find(|protocol| protocol.name == name).map(|protocol| &protocol.metadata)
    }

    pub(super) fn bytes(&self) -> usize {
        let ids = self.client_id.len() + self.instance_id.as_ref().map_or(0, String::len);
        let protocols = self.protocols.iter().map(|protocol| OVERHEAD + protocol.name.len() + protocol.metadata.len());
        // One of the ids is repeated in the member id.
        OVERHEAD + 2 * ids + protocols.sum::<usize>()
    }
}

pub(super) struct Member {
    profile: Profile,
    pub assignment: Bytes,
    /// `None` while it waits for an answer, since its connection can carry no heartbeat until then.
    pub expires: Option<Instant>,
    /// It has yet to ask for this generation's assignment.
    pub owes_sync: bool,
    /// Its epoch in the consumer group that this was. It is good until the next generation, as the last would be.
    pub former_epoch: Option<i32>,
    waiting: Option<Waiting>,
}

pub(super) enum Waiting {
    Join(Reply<Admission>),
    Sync(Reply<Assigned>),
}

impl Member {
    pub(super) fn new(profile: Profile) -> Self {
        Self { profile, assignment: Bytes::new(), expires: None, owes_sync: false, former_epoch: None, waiting: None }
    }

    pub(super) fn profile(&self) -> &Profile {
        &self.profile
    }

    pub(super) fn is_waiting(&self) -> bool {
        self.waiting.is_some()
    }

    /// Whether it is waiting for the next generation.
    pub(super) fn has_joined(&self) -> bool {
        matches!(self.waiting, Some(Waiting::Join(_)))
    }

    pub(super) fn renew(&mut self, now: Instant, alarm: &mut Alarm) {
        self.expires = Some(alarm.cover(now + self.profile.session_timeout));
    }

    /// An earlier request that still waits is one that the client has given up on.
    pub(super) fn wait(&mut self, request: Waiting) {
        self.turn_away(ErrorCode::RebalanceInProgress);
        self.waiting = Some(request);
        self.expires = None;
    }

    pub(super) fn answer_join(&mut self, generation: Generation) {
        if let Some(Waiting::Join(reply)) = self.waiting.take() {
            _ = reply.send(Ok(Admission::Joined(generation)));
        }
    }

    pub(super) fn begin_generation(&mut self, now: Instant, alarm: &mut Alarm) {
        self.assignment = Bytes::new();
        (self.owes_sync, self.former_epoch) = (true, None);
        self.renew(now, alarm);
    }

    pub(super) fn answer_sync(&mut self, protocol_type: &str, protocol: Option<&str>, now: Instant, alarm: &mut Alarm) {
        let assignment = self.assignment.clone();
        let (protocol_type, protocol) = (protocol_type.to_owned(), protocol.unwrap_or_default().to_owned());
        self.end_sync(Ok(Assigned { protocol_type, protocol, assignment }), now, alarm);
    }

    pub(super) fn cancel_sync(&mut self, now: Instant, alarm: &mut Alarm) {
        self.end_sync(Err(ErrorCode::RebalanceInProgress), now, alarm);
    }

    fn end_sync(&mut self, outcome: Result<Assigned, ErrorCode>, now: Instant, alarm: &mut Alarm) {
        if let Some(Waiting::Sync(reply)) = self.waiting.take_if(|waiting| matches!(waiting, Waiting::Sync(_))) {
            _ = reply.send(outcome);
            self.renew(now, alarm);
        }
    }

    pub(super) fn turn_away(&mut self, error: ErrorCode) {
        match self.waiting.take() {
            Some(Waiting::Join(reply)) => _ = reply.send(Err(error)),
            Some(Waiting::Sync(reply)) => _ = reply.send(Err(error)),
            None => {}
        }
    }
}
