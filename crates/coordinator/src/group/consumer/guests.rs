//! Members that speak the classic protocol in a consumer group, as some do while an application is being upgraded.
//!
//! A guest's generation is its epoch. Its JoinGroup reports what it owns and takes its next step, its SyncGroup fetches
//! the result, and its Heartbeat tells it when there is another step to take. None of them waits for other members.

use std::sync::Arc;

use sortie_protocol::ErrorCode;

use super::embedded::{self, Subscription};
use super::holding::Stage;
use super::members::{Guest, Interest, Member, Profile};
use super::{Consumer, Turn, admission};
use crate::group::classic::{self, CONSUMER, INVITATION_BYTES, fresh_id};
use crate::group::{Admission, Assigned, Cause, Generation, Identity, Join, SyncUp};

impl Consumer {
    pub(in crate::group) fn join(&mut self, join: &Join, turn: &mut Turn) -> Result<Admission, ErrorCode> {
        if !turn.settings.consumer_migration.is_enabled() {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        let is_new = join.who.member_id.is_empty();
        let id = if is_new { fresh_id(join) } else { join.who.member_id.to_owned() };
        self.check_connection(&id, join.connected_at)?;
        self.check_seat(join.who, turn)?;
        let supported = join.protocols.iter().any(|protocol| self.members.all_guests_support(&protocol.name));
        if join.protocol_type != CONSUMER || !supported {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        self.invited.expire(turn.step.now);
        if is_new && join.who.instance_id.is_none() && join.can_fetch_id {
            if turn.room < INVITATION_BYTES {
                return Err(admission::out_of_memory().into());
            }
            self.invited.issue(id.clone(), turn.step.now + join.session_timeout);
            return Ok(Admission::IdRequired(id));
        }
        // One that was dropped must learn that it has lost its partitions, or it would commit for them first (T6).
        if !is_new && (join.who.instance_id.is_some() || !self.invited.remove(&id)) {
            self.members.check(join.who)?;
        }
        let predecessor = self.members.holder(join.who).filter(|_| is_new).map(|(holder, _)| holder);
        let favourite = &join.protocols[0];
        let subscription =
            Subscription::parse(&favourite.metadata, turn.image).map_err(|_| ErrorCode::InconsistentGroupProtocol)?;
        let mut profile = profile_of(&classic::Profile::of(join), &subscription);
        profile.instance_id = profile.instance_id.or_else(|| self.members.get(&id)?.profile.instance_id.clone());

        let claim = self.claim(&id, predecessor, profile, turn)?;
        self.grant(claim, Some(&subscription.owned), None, turn);
        let sync = Some(self.alarm.cover(turn.step.now + join.rebalance_timeout));
        let watch = self.members.watch(&id);
        (watch.rebalance, watch.sync, watch.connected_at) = (None, sync, Some(join.connected_at));
        Ok(Admission::Joined(Generation {
            number: self.member(&id).holding.epoch,
            protocol_type: CONSUMER.to_owned(),
            protocol: favourite.name.clone(),
            leader: String::new(),
            member_id: id,
            members: Vec::new(),
            skip_assignment: false,
        }))
    }

    pub(in crate::group) fn sync(&mut self, sync: &SyncUp, turn: &Turn) -> Result<Assigned, ErrorCode> {
        let id = sync.who.member_id;
        let Member { profile, holding, .. } = self.guest(sync.who, sync.generation)?;
        let favourite = &profile.protocols()[0];
        if sync.protocol_type.is_some_and(|it| it != CONSUMER) || sync.protocol.is_some_and(|it| it != favourite.name) {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        // One that is to give up partitions learns which from this answer.
        if holding.epoch != self.assignment_epoch && holding.stage != Stage::Revoking {
            return Err(self.call_back(id, turn));
        }
        let assignment = embedded::assignment(holding.assigned.keys().copied(), &favourite.metadata, turn.image);
        let assigned = Assigned { protocol_type: CONSUMER.to_owned(), protocol: favourite.name.clone(), assignment };
        self.members.watch(id).sync = None;
        self.renew(id, turn);
        Ok(assigned)
    }

    pub(in crate::group) fn heartbeat(
        &mut self,
        who: Identity,
        generation: i32,
        turn: &mut Turn,
    ) -> Result<(), ErrorCode> {
        self.guest(who, generation)?;
        self.renew(who.member_id, turn);
        self.refresh(turn);
        let Member { holding, target, .. } = self.member(who.member_id);
        let is_free = |&partition| holding.assigned.contains_key(&partition) || !self.members.is_owned(partition);
        let has_step = match holding.stage {
            Stage::Settled => false,
            Stage::Revoking => true,
            // Joining may cost it a pause, so it does that once for all of them.
            Stage::Waiting => target.iter().all(is_free),
        };
        if has_step || holding.epoch != self.assignment_epoch {
            Err(self.call_back(who.member_id, turn))
        } else {
            Ok(())
        }
    }

    /// An operator removes members of either protocol this way, and a static one by its instance id alone.
    pub(in crate::group) fn leave(&mut self, who: &[Identity], turn: &mut Turn) -> Vec<Result<(), ErrorCode>> {
        let find = |&who: &Identity| match self.members.holder(who) {
            Some((holder, _)) if who.member_id.is_empty() => Ok(holder.to_owned()),
            _ => self.members.check(who).map(|_| who.member_id.to_owned()).map_err(ErrorCode::from),
        };
        let found = Vec::from_iter(who.iter().map(find));
        for id in found.iter().flatten() {
            if self.members.get(id).is_some() {
                self.remove(id, Cause::Left, turn);
            }
        }
        if self.is_disturbed {
            self.reconsider(turn);
        }
        found.into_iter().map(|outcome| outcome.map(drop)).collect()
    }

    fn guest(&self, who: Identity, generation: i32) -> Result<&Member, ErrorCode> {
        match self.members.check(who)? {
            member if member.profile.guest.is_none() => Err(ErrorCode::UnknownMemberId),
            member if member.holding.epoch != generation => Err(ErrorCode::IllegalGeneration),
            member => Ok(member),
        }
    }

    /// Returns the error that tells a guest to join again. Its time for that runs from when it was first told.
    fn call_back(&mut self, id: &str, turn: &Turn) -> ErrorCode {
        let deadline = self.alarm.cover(turn.step.now + self.member(id).profile.rebalance_timeout);
        self.members.watch(id).rebalance.get_or_insert(deadline);
        ErrorCode::RebalanceInProgress
    }
}

pub(super) fn profile_of(classic: &classic::Profile, subscription: &Subscription) -> Profile {
    let topics = subscription.topics.iter().map(|&name| name.to_owned()).collect();
    Profile {
        instance_id: classic.instance_id.clone(),
        rack: subscription.rack.map(str::to_owned),
        client_id: classic.client_id.clone(),
        client_host: classic.client_host.clone(),
        interest: Arc::new(Interest { topics, pattern: String::new() }),
        rebalance_timeout: classic.rebalance_timeout,
        assignor: None,
        guest: Some(Guest { session_timeout: classic.session_timeout, protocols: classic.protocols.clone() }),
    }
}
