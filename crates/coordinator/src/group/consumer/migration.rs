//! How a classic group becomes a consumer group, and the other way round, while its members go on reading.

use std::collections::BTreeSet;

use sortie_protocol::{ApiError, ErrorCode};

use super::embedded::{self, Subscription};
use super::entry::Entry;
use super::holding::{Holding, Partitions};
use super::members::Member;
use super::{Consumer, Turn, admission, guests};
use crate::group::classic::{CONSUMER, Classic};
use crate::group::history::Trigger;
use crate::group::record::{MemberSnapshot, Record, Snapshot};
use crate::group::{Cause, State};
use crate::runtime::{MAX_DECISION_BYTES, Malformed};

impl Consumer {
    /// The group that would take the place of this classic one, which may be blank. Nothing is written yet, but what it
    /// takes beyond the other's memory comes off the turn's room.
    pub(in crate::group) fn succeeding(classic: &Classic, turn: &mut Turn) -> Result<Self, ApiError> {
        let refuse = |why: &str| {
            ApiError::new(
                ErrorCode::GroupIdNotFound,
                format!("this classic group cannot become a consumer group: {why}"),
            )
        };
        let (mut group, mut epoch) = (Self::default(), 1);
        if classic.state() != State::Empty {
            if !turn.settings.consumer_migration.allows_upgrade() {
                return Err(refuse("group.consumer.migration.policy forbids it"));
            } else if classic.protocol_type() != CONSUMER {
                return Err(refuse("its members are not consumers"));
            } else if classic.len() > turn.settings.consumer_max_size {
                return Err(refuse("it has more members than group.consumer.max.size"));
            }
            match group.take_over(classic, turn) {
                Err(Malformed) => return Err(refuse("a subscription or an assignment cannot be read")),
                Ok(true) => return Err(refuse("its assignor passes data of its own to the members")),
                Ok(false) if group.bytes(turn.group) > MAX_DECISION_BYTES => return Err(refuse("it is too large")),
                Ok(false) => epoch = classic.generation().max(1),
            }
        }
        group.apply(Entry::Epoch(Some((epoch, group.measure_topics(turn.image).0))));
        group.apply(Entry::Assignment(Some((epoch, turn.stamp))));
        let growth = group.bytes(turn.group).saturating_sub(classic.bytes());
        turn.room = turn.room.checked_sub(growth).ok_or_else(admission::out_of_memory)?;
        Ok(group)
    }

    /// Returns whether an assignment has data that would be lost.
    ///
    /// In the middle of a rebalance a cooperative member owns more than its assignment says: what it is giving up, or
    /// what it had before the generation that has no assignment yet. Its subscription lists those.
    fn take_over(&mut self, classic: &Classic, turn: &Turn) -> Result<bool, Malformed> {
        let (mut taken, mut members) = (BTreeSet::new(), Vec::new());
        for (id, epoch, profile, subscription, assignment) in classic.roster() {
            let subscription = Subscription::parse(subscription, turn.image)?;
            let (mut partitions, has_data) = embedded::parse_assignment(assignment, turn.image)?;
            if has_data {
                return Ok(true);
            }
            partitions.retain(|&partition| taken.insert(partition));
            self.apply(Entry::Profile(id, Some(guests::profile_of(profile, &subscription))));
            members.push((id, epoch, partitions, subscription.owned));
        }
        let assigned = taken.len();
        for (id, epoch, mut partitions, owned) in members {
            partitions.extend(owned.into_iter().filter(|&partition| taken.insert(partition)));
            let assigned = Partitions::from_iter(partitions.iter().map(|&partition| (partition, epoch)));
            self.apply(Entry::Target(id, Some(partitions.into_iter().collect())));
            self.apply(Entry::Holding(
                id,
                Some(Holding { epoch, previous_epoch: epoch, assigned, ..Holding::default() }),
            ));
        }
        // The classic leader may not yet have noticed new partitions.
        let is_complete = assigned == self.measure_topics(turn.image).1;
        if classic.state() != State::Stable || taken.len() > assigned || !is_complete {
            self.disturb(Trigger::new(Cause::ProtocolChanged, None));
        }
        Ok(false)
    }

    /// Writes all of a group from [`Self::succeeding`], and starts its members' sessions.
    pub(in crate::group) fn establish(&mut self, turn: &mut Turn) {
        let members = self.members.iter().flat_map(|(id, Member { profile, target, holding, .. })| {
            let (profile, target, holding) = (Some(profile.clone()), Some(target.clone()), Some(holding.clone()));
            [Entry::Profile(id, profile), Entry::Target(id, target), Entry::Holding(id, holding)]
        });
        let epochs = [
            Entry::Epoch(Some((self.epoch, self.fingerprint))),
            Entry::Assignment(Some((self.assignment_epoch, self.assigned_at))),
        ];
        epochs.into_iter().chain(members).for_each(|entry| entry.write(turn.group, turn.step));
        self.resume(turn);
    }

    /// The protocol that it would have as a classic group, if it should become one: only guests are left.
    pub(in crate::group) fn classic_protocol(&self, turn: &Turn) -> Option<String> {
        let may = self.members.all_are_guests()
            && turn.settings.consumer_migration.allows_downgrade()
            && self.members.len() <= turn.settings.group_max_size
            && self.bytes(turn.group) <= MAX_DECISION_BYTES;
        let (_, first) = self.members.iter().next().filter(|_| may)?;
        let common = first.profile.protocols().iter().find(|it| self.members.all_guests_support(&it.name))?;
        Some(common.name.clone())
    }

    /// Replaces its records with those of a classic group. That one starts with a rebalance, or no member would know that
    /// it leads, and none would watch for new partitions.
    pub(in crate::group) fn downgrade(&self, protocol: &str, turn: &mut Turn) -> Classic {
        let parts = Vec::from_iter(self.members.iter().filter_map(|(id, member)| {
            let guest = member.profile.guest.as_ref()?;
            let subscription = &guest.protocols.iter().find(|it| it.name == protocol)?.metadata;
            let assignment = embedded::assignment(member.holding.partitions(), subscription, turn.image);
            Some((id, &member.profile, guest.session_timeout, subscription, assignment))
        }));
        let members = parts.iter().map(|(id, profile, session_timeout, subscription, assignment)| MemberSnapshot {
            id,
            instance_id: profile.instance_id.as_deref(),
            client_id: &profile.client_id,
            client_host: &profile.client_host,
            rebalance_timeout: profile.rebalance_timeout,
            session_timeout: *session_timeout,
            subscription,
            assignment,
        });
        let snapshot = Snapshot {
            protocol_type: CONSUMER,
            generation: self.epoch,
            protocol: Some(protocol),
            leader: None,
            at: turn.stamp,
            members: members.collect(),
        };
        let mut classic = Classic::restore(&snapshot);
        self.erase(turn.group, turn.step);
        Record::Membership { group: turn.group, snapshot }.write(turn.step);
        self.members
            .iter()
            .for_each(|(id, member)| classic.remind(id, member.holding.epoch, member.profile.protocols()));
        classic.resume(turn.settings, Cause::ProtocolChanged, turn.step.now);
        classic
    }
}
