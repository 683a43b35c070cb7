//! From a change to a new epoch, to new targets, to each member's next step.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sortie_host::Instant;
use sortie_protocol::PartitionId;

use super::assignor::{self, Seat};
use super::entry::Entry;
use super::holding::Outlook;
use super::{Consumer, Turn};
use crate::group::Cause;
use crate::group::history::Trigger;

impl Consumer {
    /// Raises the epoch if the members or their topics have changed.
    pub(super) fn reconsider(&mut self, turn: &mut Turn) {
        let fingerprint = self.look_at_topics(turn);
        if !self.is_disturbed && fingerprint != self.fingerprint {
            self.disturb(Trigger::new(Cause::TopicsChanged, None));
        }
        // One that is about to be a classic group again keeps the generation that its members know.
        if !self.is_disturbed || self.classic_protocol(turn).is_some() {
            return;
        }
        self.is_disturbed = false;
        self.record(Entry::Epoch(Some((self.epoch.checked_add(1).unwrap_or(1), fingerprint))), turn);
        if self.members.is_empty() {
            self.record(Entry::Assignment(Some((self.epoch, turn.stamp))), turn);
            self.last_assignment = None;
        }
    }

    /// When the targets can be made anew, if they are out of date. Changes in between share one assignment.
    pub(super) fn next_assignment(&self, turn: &Turn) -> Option<Instant> {
        let rested = || self.last_assignment.map_or(turn.step.now, |last| last + turn.timing().assignment_interval);
        (self.assignment_epoch != self.epoch).then(rested)
    }

    /// Brings the epoch and, if it is time, the targets up to date.
    pub(super) fn refresh(&mut self, turn: &mut Turn) {
        self.reconsider(turn);
        if self.next_assignment(turn).is_none_or(|due| due > turn.step.now) {
            return;
        }
        for (id, target) in self.new_targets(turn) {
            // If only some commit, the epochs still differ, and the next coordinator assigns again.
            turn.step.allow_cut();
            self.record(Entry::Target(&id, Some(target)), turn);
        }
        self.record(Entry::Assignment(Some((self.epoch, turn.stamp))), turn);
        self.last_assignment = Some(turn.step.now);
    }

    /// Only those that differ.
    fn new_targets(&self, turn: &Turn) -> Vec<(String, Vec<PartitionId>)> {
        // A static member keeps its place in this order through a restart, and with it its range.
        let mut members = Vec::from_iter(self.members.iter());
        members.sort_by_key(|&(_, it)| (it.profile.instance_id.is_none(), &it.profile.instance_id));
        let (mut classes, mut numbers) = (Vec::new(), BTreeMap::new());
        let seats = Vec::from_iter(members.iter().map(|(_, member)| {
            let interest = &member.profile.interest;
            let class = *numbers.entry(Arc::as_ptr(interest)).or_insert_with(|| {
                classes.push(self.topics_of(interest, turn.image).map(|it| (it.id, it.partitions.len())).collect());
                classes.len() - 1
            });
            Seat { class, last: &member.target }
        }));
        let targets = assignor::assign(self.members.assignor(&turn.settings.consumer_assignors), &classes, &seats);
        let changed = members.into_iter().zip(targets).filter(|((_, member), target)| member.target != *target);
        changed.map(|((id, _), target)| (id.to_owned(), target)).collect()
    }

    /// Takes the member's next step, if it can. Returns whether its assigned partitions have changed.
    pub(super) fn reconcile(
        &mut self,
        id: &str,
        reported: Option<&BTreeSet<PartitionId>>,
        known_epoch: Option<i32>,
        resubscribed: bool,
        turn: &mut Turn,
    ) -> bool {
        let member = self.member(id);
        let Some(mut next) = member.holding.advance(&Outlook {
            epoch: self.assignment_epoch,
            target: &member.target,
            wants: &|topic| turn.image.topic(topic).is_some_and(|it| self.covers(&member.profile.interest, &it.name)),
            is_owned: &|partition| self.members.is_owned(partition),
            reported,
            resubscribed,
        }) else {
            return false;
        };
        // It may miss this answer as it did the last.
        next.previous_epoch = known_epoch.unwrap_or(next.previous_epoch);
        let has_changed = !next.assigned.keys().eq(member.holding.assigned.keys());
        self.record(Entry::Holding(id, Some(next)), turn);
        self.time_revocation(id, turn.step.now);
        has_changed
    }
}
