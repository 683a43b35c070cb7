//! A member's place and profile, under either protocol. All is checked before anything changes.

use std::collections::BTreeSet;

use sortie_protocol::{ApiError, ErrorCode, PartitionId};

use super::entry::{Entry, Matches};
use super::holding::Holding;
use super::members::{Profile, names_bytes};
use super::{Consumer, PARTITION_BYTES, TABLES_BYTES, Turn, farewell, topics};
use crate::Pattern;
use crate::group::history::Trigger;
use crate::group::record::MAX_STRING;
use crate::group::{Cause, Identity};
use crate::runtime::MAX_DECISION_BYTES;

/// Each is matched against every topic's name whenever the topics change.
const MAX_PATTERNS: usize = 100;

/// A request that has been found good.
pub(in crate::group) struct Claim<'a> {
    id: &'a str,
    /// The static member whose place it takes. It may have had the same id.
    predecessor: Option<String>,
    /// `None` if that is the member's profile already.
    profile: Option<Profile>,
    /// If its pattern is new to the group.
    matches: Option<Matches>,
}

impl Consumer {
    pub(super) fn check_seat(&self, who: Identity, turn: &Turn) -> Result<(), ApiError> {
        let limit = turn.settings.consumer_max_size;
        let is_known = self.members.holder(who).is_some() || self.members.get(who.member_id).is_some();
        if is_known || self.members.len() < limit {
            return Ok(());
        }
        let message = format!("the group has {limit} members, which is group.consumer.max.size");
        Err(ApiError::new(ErrorCode::GroupMaxSizeReached, message))
    }

    pub(super) fn claim<'a>(
        &self,
        id: &'a str,
        predecessor: Option<&str>,
        profile: Profile,
        turn: &Turn,
    ) -> Result<Claim<'a>, ApiError> {
        let old = self.members.get(predecessor.unwrap_or(id)).map(|member| &member.profile);
        if predecessor.is_none() && old == Some(&profile) {
            return Ok(Claim { id, predecessor: None, profile: None, matches: None });
        }
        check_sizes(id, &profile)?;
        let matches = self.match_new_pattern(&profile.interest.pattern, turn)?;

        let ids = id.len() + turn.group.len();
        let mut growth = profile.bytes(ids).saturating_sub(old.map_or(0, |old| old.bytes(ids)));
        growth += if self.members.is_empty() { TABLES_BYTES } else { 0 };
        if self.members.share(&profile.interest).is_none() {
            let matched = matches.iter().flat_map(|matches| &matches.topics);
            let new = profile.interest.topics.iter().chain(matched.clone());
            let new = new.filter(|name| self.members.topics().of(*name) == 0);
            let partitions: usize = new.filter_map(|name| Some(turn.image.topic_named(name)?.partitions.len())).sum();
            growth += profile.interest.bytes() + names_bytes(matched) + partitions * PARTITION_BYTES;
        }
        if growth > turn.room {
            return Err(out_of_memory());
        }
        Ok(Claim { id, predecessor: predecessor.map(str::to_owned), profile: Some(profile), matches })
    }

    fn match_new_pattern(&self, text: &str, turn: &Turn) -> Result<Option<Matches>, ApiError> {
        if text.is_empty() || self.matches.contains_key(text) {
            return Ok(None);
        }
        let pattern = match self.matches.len() {
            MAX_PATTERNS.. => Err(format!("a group may have {MAX_PATTERNS} different ones")),
            _ => Pattern::new(text),
        };
        let pattern = pattern.map_err(|cause| {
            let message = format!("cannot subscribe to the expression {}: {cause}", sortie_config::quoted(text));
            ApiError::new(ErrorCode::InvalidRegularExpression, message)
        })?;
        Ok(Some(topics::find(&pattern, turn)))
    }

    /// Gives the member its place, and takes its next step. Returns whether its assigned partitions have changed.
    /// `known_epoch` is the one that it says it is in.
    pub(super) fn grant(
        &mut self,
        claim: Claim,
        reported: Option<&BTreeSet<PartitionId>>,
        known_epoch: Option<i32>,
        turn: &mut Turn,
    ) -> bool {
        let id = claim.id;
        let resubscribed = self.enrol(claim, turn);
        self.refresh(turn);
        self.renew(id, turn);
        self.reconcile(id, reported, known_epoch, resubscribed, turn)
    }

    /// Returns whether the member's subscription has changed.
    fn enrol(&mut self, Claim { id, predecessor, profile, matches }: Claim, turn: &mut Turn) -> bool {
        let Some(profile) = profile else { return false };
        let offered = &turn.settings.consumer_assignors;
        let assignor = self.members.assignor(offered);
        let old = self.members.get(predecessor.as_deref().unwrap_or(id));
        let resubscribed = old.map(|old| old.profile.interest.clone()).unwrap_or_default() != profile.interest;
        let cause = if old.is_some() { Cause::Resubscribed } else { Cause::Joined };

        if matches.is_some() {
            self.record(Entry::Matches(&profile.interest.pattern, matches), turn);
        }
        match predecessor {
            Some(predecessor) => self.succeed(&predecessor, id, profile, turn),
            None => self.record(Entry::Profile(id, Some(profile)), turn),
        }
        if resubscribed || self.members.assignor(offered) != assignor {
            self.disturb(Trigger::new(cause, Some(id)));
        }
        resubscribed
    }

    /// A static member has restarted. It gets its partitions back, and no other member notices.
    fn succeed(&mut self, predecessor: &str, id: &str, profile: Profile, turn: &mut Turn) {
        if id != predecessor && self.members.get(id).is_some() {
            self.remove(id, Cause::Left, turn);
        }
        let old = self.member(predecessor);
        let (target, holding) = (old.target.clone(), Holding { epoch: 0, previous_epoch: 0, ..old.holding.clone() });
        farewell(predecessor).into_iter().for_each(|entry| self.record(entry, turn));
        self.record(Entry::Profile(id, Some(profile)), turn);
        self.record(Entry::Target(id, Some(target)), turn);
        self.record(Entry::Holding(id, Some(holding)), turn);
    }
}

pub(super) fn out_of_memory() -> ApiError {
    ApiError::new(ErrorCode::GroupMaxSizeReached, "the coordinator has no room left in group.memory.bytes")
}

fn check_sizes(id: &str, profile: &Profile) -> Result<(), ApiError> {
    let names = profile.protocols().iter().map(|protocol| &protocol.name);
    let texts = names.chain(&profile.instance_id).chain(&profile.rack).chain(&profile.interest.topics);
    if texts.map(String::len).chain([id.len()]).any(|length| length > MAX_STRING) {
        return Err(ApiError::new(ErrorCode::InvalidRequest, format!("an id or a name is over {MAX_STRING} bytes")));
    }
    if profile.bytes(id.len()) + profile.interest.bytes() > MAX_DECISION_BYTES {
        let message = format!("the subscription takes over {} MiB", MAX_DECISION_BYTES >> 20);
        return Err(ApiError::new(ErrorCode::InvalidRequest, message));
    }
    Ok(())
}
