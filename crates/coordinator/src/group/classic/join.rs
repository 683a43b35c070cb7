//! Who may join, and whether that takes a rebalance.

use std::time::Duration;

use sortie_config::Settings;
use sortie_host::Instant;
use sortie_protocol::ErrorCode;
use tokio::sync::oneshot;

use super::invitations::INVITATION_BYTES;
use super::members::{Member, Profile, Waiting};
use super::{Classic, MEMBERS_BYTES, Pending, Phase, Reply};
use crate::group::history::Trigger;
use crate::group::record::MAX_STRING;
use crate::group::{Admission, Cause, Generation, Join};
use crate::runtime::MAX_DECISION_BYTES;

/// A client that gives up on its first JoinGroup leaves a member behind that nobody will ever speak for.
const NEWCOMER_PATIENCE: Duration = Duration::from_secs(5 * 60);
/// How much of a client or instance id goes into a member id.
const MAX_ID_PREFIX: usize = 255;

impl Classic {
    pub(in crate::group) fn join(
        &mut self,
        join: Join,
        settings: &Settings,
        room: usize,
        now: Instant,
    ) -> Result<Pending<Admission>, ErrorCode> {
        let id = join.who.member_id;
        let holder = join.who.instance_id.and_then(|instance| self.members.holder_of(instance)).map(str::to_owned);
        let predecessor = holder.filter(|_| id.is_empty());
        let profile = Profile::of(&join);
        self.check_room(predecessor.as_deref().unwrap_or(id), &profile, settings, room, now)?;
        self.check_protocols(&join)?;

        let (reply, pending) = oneshot::channel();
        if let Some(predecessor) = predecessor {
            self.succeed(predecessor, &join, profile, reply, now);
        } else if id.is_empty() && join.who.instance_id.is_none() && join.can_fetch_id {
            self.invited.issue(fresh_id(&join), self.alarm.cover(now + join.session_timeout));
            _ = reply.send(Ok(Admission::IdRequired(fresh_id(&join))));
        } else if id.is_empty() {
            self.add(fresh_id(&join), &join, profile, reply, settings, now);
        } else if join.who.instance_id.is_none() && self.invited.remove(id) {
            self.add(id.to_owned(), &join, profile, reply, settings, now);
        } else {
            self.members.check(join.who)?;
            self.rejoin(&join, profile, reply, now);
        }
        Ok(pending)
    }

    /// `id` is the member that the request speaks for, if there is one.
    fn check_room(
        &mut self,
        id: &str,
        profile: &Profile,
        settings: &Settings,
        room: usize,
        now: Instant,
    ) -> Result<(), ErrorCode> {
        let member = self.members.get(id);
        let has_seat = if self.members.len() < settings.group_max_size {
            true
        } else if self.is_rebalancing() {
            // Seats go to those who come first, which is how a group shrinks to a lowered limit.
            let taken = self.members.iter().filter(|(_, member)| member.has_joined()).count();
            member.is_some_and(Member::has_joined) || taken < settings.group_max_size
        } else {
            member.is_some()
        };
        let known = member.map(|member| member.profile().bytes());
        let others = self.members.bytes() - known.unwrap_or(0);
        let growth = match known {
            Some(known) => profile.bytes().saturating_sub(known),
            None if self.members.is_empty() => MEMBERS_BYTES + profile.bytes(),
            None => profile.bytes().max(INVITATION_BYTES),
        };
        if has_seat && others + profile.bytes() <= MAX_DECISION_BYTES && growth <= room {
            return Ok(());
        }
        self.invited.remove(id);
        if self.members.remove(id, ErrorCode::GroupMaxSizeReached).is_some() {
            self.triggers.push(Trigger::new(Cause::TooLarge, Some(id)));
            self.rebalance(now);
        }
        self.complete_if_all_joined(now);
        Err(ErrorCode::GroupMaxSizeReached)
    }

    fn check_protocols(&self, join: &Join) -> Result<(), ErrorCode> {
        let names = join.protocols.iter().map(|protocol| protocol.name.as_str());
        if names.clone().chain([join.protocol_type]).chain(join.who.instance_id).any(|name| name.len() > MAX_STRING) {
            return Err(ErrorCode::InvalidRequest);
        }
        let fits = if self.members.is_empty() {
            !join.protocol_type.is_empty() && !join.protocols.is_empty()
        } else {
            join.protocol_type == self.protocol_type && names.clone().any(|name| self.members.all_support(name))
        };
        if fits { Ok(()) } else { Err(ErrorCode::InconsistentGroupProtocol) }
    }

    fn add(
        &mut self,
        id: String,
        join: &Join,
        profile: Profile,
        reply: Reply<Admission>,
        settings: &Settings,
        now: Instant,
    ) {
        if self.members.is_empty() {
            self.protocol_type = join.protocol_type.to_owned();
            self.leader = Some(id.clone());
        }
        self.triggers.push(Trigger::new(Cause::Joined, Some(&id)).because(join.reason));
        let mut member = Member::new(profile);
        member.wait(Waiting::Join(reply));
        member.expires = Some(self.alarm.cover(now + NEWCOMER_PATIENCE));
        self.members.insert(id, member);
        match &mut self.phase {
            Phase::Empty => self.gather(settings.group_initial_rebalance_delay, now),
            Phase::Gathering { newcomers, .. } => *newcomers = true,
            _ => self.rebalance(now),
        }
    }

    fn rejoin(&mut self, join: &Join, mut profile: Profile, reply: Reply<Admission>, now: Instant) {
        let id = join.who.member_id;
        let known = self.members.get(id).expect("it was checked").profile();
        let unchanged = known.protocols == profile.protocols;
        // It must have missed our answer. But the leader of a stable group rejoins to have the work assigned again.
        if unchanged && (self.phase == Phase::Completing || self.phase == Phase::Stable && !self.leads(id)) {
            _ = reply.send(Ok(Admission::Joined(self.generation_for(id))));
            return;
        }
        profile.instance_id.clone_from(&known.instance_id);
        if !self.is_rebalancing() {
            let cause = if unchanged { Cause::Requested } else { Cause::Resubscribed };
            self.triggers.push(Trigger::new(cause, Some(id)).because(join.reason));
        }
        let mut member = self.members.take_for_update(id, profile, ErrorCode::RebalanceInProgress);
        member.wait(Waiting::Join(reply));
        self.members.insert(id.to_owned(), member);
        self.rebalance(now);
    }

    /// A static member has restarted. It takes over its place under a new id, which fences its predecessor.
    fn succeed(&mut self, predecessor: String, join: &Join, profile: Profile, reply: Reply<Admission>, now: Instant) {
        let id = fresh_id(join);
        let member = self.members.take_for_update(&predecessor, profile, ErrorCode::FencedInstanceId);
        self.members.insert(id.clone(), member);
        let leads = self.leads(&predecessor);
        if leads {
            self.leader = Some(id.clone());
        }
        // A leader that is still assigning knows only the old id, so that takes a rebalance too.
        if self.phase != Phase::Stable || self.members.vote() != self.protocol.as_deref() {
            self.members.get_mut(&id).expect("it was inserted").wait(Waiting::Join(reply));
            self.triggers.push(Trigger::new(Cause::Restarted, Some(&id)).because(join.reason));
            return self.rebalance(now);
        }
        self.renew(&id, now);
        self.unsaved = true;
        let generation = self.generation_for(&id);
        _ = reply.send(Ok(Admission::Joined(if join.can_skip_assignment || !leads {
            Generation { skip_assignment: leads, ..generation }
        } else {
            // An older client that learnt that it leads would make an assignment, which nobody would be given.
            Generation { leader: predecessor, members: Vec::new(), ..generation }
        })));
    }
}

pub(in crate::group) fn fresh_id(join: &Join) -> String {
    let prefix = join.who.instance_id.unwrap_or(join.client_id);
    format!("{}-{}", &prefix[..prefix.floor_char_boundary(MAX_ID_PREFIX)], join.nonce)
}
