//! A consumer group's members, with the indexes that have to change along with them.
//!
//! A member has three stored parts, each under a key of its own. A load may meet them in any order, and may pass through
//! states that never were, so the indexes only count and nothing here refuses.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use sortie_host::Instant;
use sortie_protocol::{ApiError, ErrorCode, PartitionId};

use super::holding::{Holding, Stage};
use super::tally::Tally;
use crate::group::{Cause, Identity, Protocol};

/// About what each takes in memory, beyond its strings.
const MEMBER_BYTES: usize = 1536;
const NAME_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Member {
    pub profile: Profile,
    /// What it should come to own, in order.
    pub target: Vec<PartitionId>,
    pub holding: Holding,
    pub watch: Watch,
}

/// What a member says of itself.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::group) struct Profile {
    pub instance_id: Option<String>,
    pub rack: Option<String>,
    pub client_id: String,
    pub client_host: String,
    /// Members that subscribe alike share it.
    pub interest: Arc<Interest>,
    pub rebalance_timeout: Duration,
    pub assignor: Option<String>,
    /// If it speaks the classic protocol.
    pub guest: Option<Guest>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::group) struct Interest {
    pub topics: BTreeSet<String>,
    /// Empty if there is none.
    pub pattern: String,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::group) struct Guest {
    pub session_timeout: Duration,
    /// Never empty.
    pub protocols: Vec<Protocol>,
}

/// What is not stored of a member.
#[derive(Default)]
pub(super) struct Watch {
    pub session: Option<Instant>,
    /// By when it must have given up its partitions, or if it is a guest, have joined again.
    pub rebalance: Option<Instant>,
    /// By when a guest must have asked for its assignment.
    pub sync: Option<Instant>,
    /// When the newest connection that it has used was opened.
    pub connected_at: Option<Instant>,
}

impl Watch {
    pub(super) fn next(&self) -> Option<(Instant, Cause)> {
        let slow = self.rebalance.into_iter().chain(self.sync).map(|deadline| (deadline, Cause::TooSlow));
        self.session.map(|deadline| (deadline, Cause::SessionExpired)).into_iter().chain(slow).min_by_key(|due| due.0)
    }
}

impl Profile {
    /// Without its interest. Of a member with these ids, which the key of each of its records repeats.
    pub(super) fn bytes(&self, ids: usize) -> usize {
        let texts = [&self.instance_id, &self.instance_id, &self.rack, &self.assignor].into_iter().flatten();
        let protocols = self.protocols().iter().map(|it| NAME_BYTES + it.name.len() + it.metadata.len());
        let texts = texts.chain([&self.client_id, &self.client_host]).map(String::len);
        MEMBER_BYTES + 3 * ids + texts.chain(protocols).sum::<usize>()
    }

    pub(super) fn protocols(&self) -> &[Protocol] {
        self.guest.as_ref().map_or(&[], |guest| &guest.protocols)
    }
}

impl Interest {
    pub(super) fn bytes(&self) -> usize {
        2 * names_bytes(self.topics.iter().chain([&self.pattern]))
    }
}

pub(super) fn names_bytes<'a>(names: impl IntoIterator<Item = &'a String>) -> usize {
    names.into_iter().map(|name| NAME_BYTES / 2 + name.len()).sum()
}

#[derive(Default)]
pub(super) struct Members {
    by_id: BTreeMap<String, Member>,
    /// The member id that holds each instance id.
    holders: BTreeMap<String, String>,
    /// Whether assigned or still to be given up.
    owned: Tally<PartitionId>,
    /// The epochs of the members that have nothing to give up or wait for.
    settled: Tally<i32>,
    interests: Tally<Arc<Interest>>,
    /// These two count interests.
    topics: Tally<String>,
    patterns: Tally<String>,
    /// One of those has come or gone since this was last cleared.
    pub wants_changed: bool,
    votes: Tally<String>,
    guests: usize,
    protocols: Tally<String>,
    bytes: usize,
}

impl Members {
    pub(super) fn len(&self) -> usize {
        self.by_id.len()
    }

    pub(super) fn is_empty(&self) -> bool {
        self.by_id.is_empty()
    }

    /// Without their partitions.
    pub(super) fn bytes(&self, group: &str) -> usize {
        self.bytes + 3 * group.len() * self.len()
    }

    pub(super) fn get(&self, id: &str) -> Option<&Member> {
        self.by_id.get(id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = (&str, &Member)> {
        self.by_id.iter().map(|(id, member)| (id.as_str(), member))
    }

    pub(super) fn watch(&mut self, id: &str) -> &mut Watch {
        &mut self.by_id.get_mut(id).expect("the member exists").watch
    }

    /// The member that has this one's instance id.
    pub(super) fn holder(&self, who: Identity) -> Option<(&str, &Member)> {
        let id = self.holders.get(who.instance_id?)?;
        Some((id, self.get(id)?))
    }

    pub(super) fn check(&self, who: Identity) -> Result<&Member, ApiError> {
        match (who.instance_id, self.holder(who)) {
            (None, _) => {
                self.get(who.member_id).ok_or(ApiError::new(ErrorCode::UnknownMemberId, "the group has no such member"))
            }
            (Some(_), None) => Err(ApiError::new(ErrorCode::UnknownMemberId, "the group has no such instance id")),
            (Some(_), Some((id, member))) if id == who.member_id => Ok(member),
            (Some(_), Some(_)) => {
                Err(ApiError::new(ErrorCode::FencedInstanceId, "another member has this instance id"))
            }
        }
    }

    pub(super) fn is_owned(&self, partition: PartitionId) -> bool {
        self.owned.of(&partition) > 0
    }

    pub(super) fn owned_partitions(&self) -> usize {
        self.owned.keys().len()
    }

    pub(super) fn all_settled_in(&self, epoch: i32) -> bool {
        self.settled.of(&epoch) == self.len()
    }

    pub(super) fn share(&self, interest: &Arc<Interest>) -> Option<&Arc<Interest>> {
        self.interests.kept(interest)
    }

    /// Those that are subscribed to by name.
    pub(super) fn topics(&self) -> &Tally<String> {
        &self.topics
    }

    pub(super) fn patterns(&self) -> &Tally<String> {
        &self.patterns
    }

    /// The one that most members ask for. A tie goes to the earlier.
    pub(super) fn assignor<'a>(&self, offered: &'a [String]) -> &'a str {
        offered.iter().rev().max_by_key(|name| self.votes.of(*name)).expect("the settings offer an assignor")
    }

    pub(super) fn all_are_guests(&self) -> bool {
        self.guests == self.len()
    }

    pub(super) fn all_guests_support(&self, protocol: &str) -> bool {
        self.protocols.of(protocol) == self.guests
    }

    pub(super) fn set_profile(&mut self, id: &str, mut profile: Profile) {
        if let Some(shared) = self.share(&profile.interest) {
            profile.interest = shared.clone();
        }
        self.count_profile(id, &profile, true);
        let instance = profile.instance_id.clone();
        let old = self.edit(id, |member| std::mem::replace(&mut member.profile, profile));
        self.count_profile(id, &old, false);
        if let Some(old) = old.instance_id.filter(|old| self.holders.get(old).is_some_and(|holder| holder == id)) {
            self.holders.remove(&old);
        }
        self.holders.extend(instance.map(|instance| (instance, id.to_owned())));
    }

    pub(super) fn set_target(&mut self, id: &str, target: Vec<PartitionId>) {
        self.edit(id, |member| member.target = target);
    }

    pub(super) fn set_holding(&mut self, id: &str, holding: Holding) {
        self.count_holding(&holding, true);
        let old = self.edit(id, |member| std::mem::replace(&mut member.holding, holding));
        self.count_holding(&old, false);
    }

    /// A member that does not exist is a blank one, and one that is left blank ceases to exist.
    fn edit<T>(&mut self, id: &str, change: impl FnOnce(&mut Member) -> T) -> T {
        let member = self.by_id.entry(id.to_owned()).or_default();
        let outcome = change(member);
        if member.profile.client_host.is_empty() && member.target.is_empty() && member.holding == Holding::default() {
            self.by_id.remove(id);
        }
        outcome
    }

    fn count_profile(&mut self, id: &str, profile: &Profile, up: bool) {
        // Only a blank one has no host.
        if profile.client_host.is_empty() {
            return;
        }
        let step = |total: &mut usize, by: usize| *total = if up { *total + by } else { *total - by };
        step(&mut self.bytes, profile.bytes(id.len()));
        step(&mut self.guests, profile.guest.iter().len());
        profile.protocols().iter().for_each(|protocol| _ = self.protocols.count(&protocol.name, up));
        profile.assignor.iter().for_each(|name| _ = self.votes.count(name, up));
        let interest = &profile.interest;
        if self.interests.count(interest, up) {
            step(&mut self.bytes, interest.bytes());
            interest.topics.iter().for_each(|name| self.wants_changed |= self.topics.count(name, up));
            self.wants_changed |= !interest.pattern.is_empty() && self.patterns.count(&interest.pattern, up);
        }
    }

    fn count_holding(&mut self, holding: &Holding, up: bool) {
        holding.partitions().for_each(|partition| _ = self.owned.count(&partition, up));
        if holding.stage == Stage::Settled && holding.epoch > 0 {
            self.settled.count(&holding.epoch, up);
        }
    }
}
