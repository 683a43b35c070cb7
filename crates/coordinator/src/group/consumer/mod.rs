//! One group under the consumer protocol (KIP-848), in which the coordinator assigns and each member moves on its own.
//!
//! Any change of members, subscriptions or topics raises the group's *epoch*. An assignor then gives each member a
//! *target*, and at each heartbeat that member's *holding* takes a step towards it. A partition enters a holding only
//! while it is in no other, and no member hears of a step before its record has committed.

mod admission;
mod assignor;
mod describe;
mod embedded;
mod entry;
mod guests;
mod heartbeat;
mod holding;
mod members;
mod migration;
mod tally;
mod targets;
mod topics;

use std::collections::BTreeMap;

use sortie_config::{ConsumerTiming, Settings};
use sortie_host::Instant;
use sortie_metadata::{Image, Scope};
use sortie_protocol::{ErrorCode, PartitionId, Timestamp};

use super::alarm::Alarm;
use super::classic::Invitations;
use super::history::Trigger;
use super::{Cause, Commit, Identity};
use crate::runtime::Step;
pub(super) use entry::Entry;
use entry::Matches;
use holding::Stage;
use members::{Member, Members, names_bytes};
pub(super) use topics::Catalog;
use topics::Survey;

/// About what the tables of members take as soon as there is one.
const TABLES_BYTES: usize = 8 << 10;
/// About what a partition takes in a target, a holding and the index of owners.
const PARTITION_BYTES: usize = 128;

#[derive(Default)]
pub(super) struct Consumer {
    /// Zero only while there is no record of it.
    epoch: i32,
    fingerprint: i64,
    /// What the members' targets are for.
    assignment_epoch: i32,
    /// In an empty group, when its last member went.
    assigned_at: Timestamp,
    members: Members,
    /// By pattern.
    matches: BTreeMap<String, Matches>,
    matches_bytes: usize,

    /// Of guests. They lapse when the next one asks.
    invited: Invitations,
    survey: Survey,
    last_assignment: Option<Instant>,
    /// The epoch has yet to rise for the latest of the triggers.
    is_disturbed: bool,
    triggers: Vec<Trigger>,
    alarm: Alarm,
}

/// What one decision about a group has at hand.
pub(super) struct Turn<'a, 'b> {
    pub group: &'a str,
    pub settings: &'a Settings,
    pub image: &'a Image,
    /// Differs whenever the image's topics, or their sizes, do.
    pub topics_version: u64,
    /// How many bytes the group may grow by.
    pub room: usize,
    /// For records.
    pub stamp: Timestamp,
    pub step: &'a mut Step<'b>,
}

impl Turn<'_, '_> {
    fn timing(&self) -> ConsumerTiming {
        self.settings.consumer_timing(self.image.configs().of(&Scope::Group(self.group.to_owned())))
    }
}

impl Consumer {
    /// An entry touches only what its key names, so the newest record of each key is all that a load needs.
    pub(super) fn apply(&mut self, entry: Entry) {
        match entry {
            Entry::Epoch(it) => (self.epoch, self.fingerprint) = it.unwrap_or_default(),
            Entry::Assignment(it) => (self.assignment_epoch, self.assigned_at) = it.unwrap_or_default(),
            Entry::Profile(id, profile) => self.members.set_profile(id, profile.unwrap_or_default()),
            Entry::Target(id, target) => self.members.set_target(id, target.unwrap_or_default()),
            Entry::Holding(id, holding) => self.members.set_holding(id, holding.unwrap_or_default()),
            Entry::Matches(pattern, matches) => {
                let bytes = |it: Option<&Matches>| it.map_or(0, |it| pattern.len() + names_bytes(&it.topics));
                self.matches_bytes += bytes(matches.as_ref());
                self.matches_bytes -= bytes(self.matches.remove(pattern).as_ref());
                self.matches.extend(matches.map(|matches| (pattern.to_owned(), matches)));
            }
        }
    }

    fn record(&mut self, entry: Entry, turn: &mut Turn) {
        entry.write(turn.group, turn.step);
        self.apply(entry);
    }

    /// The log has nothing of it.
    pub(super) fn is_blank(&self) -> bool {
        self.epoch == 0 && self.assignment_epoch == 0 && self.members.is_empty() && self.matches.is_empty()
    }

    /// Writes a tombstone for each of its records.
    pub(super) fn erase(&self, group: &str, step: &mut Step) {
        let members = self.members.iter().flat_map(|(id, _)| farewell(id));
        let matches = self.matches.keys().map(|pattern| Entry::Matches(pattern, None));
        let all = members.chain(matches).chain([Entry::Assignment(None), Entry::Epoch(None)]);
        all.for_each(|entry| entry.write(group, step));
    }

    /// About what it takes in memory, or will once its partitions are assigned.
    pub(super) fn bytes(&self, group: &str) -> usize {
        let tables = if self.members.is_empty() { 0 } else { TABLES_BYTES };
        let partitions = self.survey.partitions.max(self.members.owned_partitions());
        let members = self.members.bytes(group) + self.invited.bytes();
        size_of::<Self>() + tables + members + self.matches_bytes + partitions * PARTITION_BYTES
    }

    /// When [`Self::expire`] is due.
    pub(super) fn alarm(&self) -> Option<Instant> {
        self.alarm.0
    }

    pub(super) fn take_triggers(&mut self) -> Vec<Trigger> {
        std::mem::take(&mut self.triggers)
    }

    /// Gives every member of a loaded group its full time (D6). They go on as if nothing had happened.
    pub(super) fn resume(&mut self, turn: &Turn) {
        for id in Vec::from_iter(self.members.iter().map(|(id, _)| id.to_owned())) {
            self.renew(&id, turn);
            self.time_revocation(&id, turn.step.now);
        }
    }

    /// Removes the members whose time is up, and sets the alarm for the next.
    pub(super) fn expire(&mut self, turn: &mut Turn) {
        let deadlines = self.members.iter().filter_map(|(id, member)| Some((id.to_owned(), member.watch.next()?)));
        let (due, later): (Vec<_>, Vec<_>) = deadlines.partition(|&(_, (deadline, _))| deadline <= turn.step.now);
        self.alarm = Alarm(later.into_iter().map(|(_, (deadline, _))| deadline).min());
        if due.is_empty() {
            return;
        }
        for (id, (_, cause)) in due {
            tracing::info!(member = id, "dropping a group member that {cause}");
            self.remove(&id, cause, turn);
        }
        self.reconsider(turn);
    }

    /// Whether `who` may commit these offsets (T6). An earlier epoch will do for the partitions that it has owned ever
    /// since, so that a rebalance which does not concern them fails no commit (KIP-1251).
    pub(super) fn admit_commit(
        &self,
        who: Identity,
        epoch: i32,
        in_transaction: bool,
        commits: &[Commit],
    ) -> Result<(), ErrorCode> {
        let is_anonymous = epoch == -1 && who.member_id.is_empty() && who.instance_id.is_none();
        if epoch < 0 && self.members.is_empty() || in_transaction && is_anonymous {
            return Ok(());
        }
        let member = self.members.get(who.member_id).ok_or(ErrorCode::UnknownMemberId)?;
        let holding = &member.holding;
        let has_kept = |commit: &Commit| {
            holding.since(PartitionId { topic: commit.topic_id, index: commit.partition }).is_some_and(|it| it <= epoch)
        };
        let is_current = epoch == holding.epoch || epoch < holding.epoch && commits.iter().all(has_kept);
        if is_current { Ok(()) } else { Err(stale(member)) }
    }

    /// Anybody may read the offsets, but one that claims to be a member must be a current one.
    pub(super) fn admit_fetch(&self, id: Option<&str>, epoch: i32) -> Result<(), ErrorCode> {
        if id.is_none() && epoch < 0 {
            return Ok(());
        }
        let member = id.and_then(|id| self.members.get(id)).ok_or(ErrorCode::UnknownMemberId)?;
        if epoch == member.holding.epoch { Ok(()) } else { Err(stale(member)) }
    }

    /// Whether there is such a member, and it speaks the consumer protocol.
    pub(super) fn has_native(&self, id: &str) -> bool {
        self.members.get(id).is_some_and(|member| member.profile.guest.is_none())
    }

    /// The caller must [`Self::reconsider`] afterwards.
    fn remove(&mut self, id: &str, cause: Cause, turn: &mut Turn) {
        farewell(id).into_iter().for_each(|entry| self.record(entry, turn));
        self.disturb(Trigger::new(cause, Some(id)));
    }

    fn disturb(&mut self, trigger: Trigger) {
        self.triggers.push(trigger);
        self.is_disturbed = true;
    }

    fn member(&self, id: &str) -> &Member {
        self.members.get(id).expect("the member exists")
    }

    fn renew(&mut self, id: &str, turn: &Turn) {
        let guest = self.member(id).profile.guest.as_ref();
        let timeout = guest.map_or_else(|| turn.timing().session_timeout, |guest| guest.session_timeout);
        self.members.watch(id).session = Some(self.alarm.cover(turn.step.now + timeout));
    }

    /// A guest's time starts when it is told to join again.
    fn time_revocation(&mut self, id: &str, now: Instant) {
        let Member { profile, holding, .. } = self.member(id);
        let is_timed = holding.stage == Stage::Revoking && !holding.revoking.is_empty() && profile.guest.is_none();
        let deadline = is_timed.then(|| now + profile.rebalance_timeout);
        self.members.watch(id).rebalance = deadline.map(|deadline| self.alarm.cover(deadline));
    }
}

/// In the order that Kafka's own replay demands.
fn farewell(id: &str) -> [Entry<'_>; 3] {
    [Entry::Holding(id, None), Entry::Target(id, None), Entry::Profile(id, None)]
}

fn stale(member: &Member) -> ErrorCode {
    if member.profile.guest.is_some() { ErrorCode::IllegalGeneration } else { ErrorCode::StaleMemberEpoch }
}
