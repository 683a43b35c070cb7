//! Which offsets and groups have been abandoned.

use std::time::Duration;

use sortie_protocol::Timestamp;

use super::{Group, GroupMachine};
use crate::group::State;
use crate::group::record::Record;
use crate::runtime::{Step, age};

impl GroupMachine {
    pub(super) fn sweep(&mut self, step: &mut Step) {
        // Lets go of old metadata.
        self.catalog.current();
        let now = self.clock.advance(step);
        let retention = self.settings.offsets_retention;
        // Generations go on rising for as long as an earlier member may think that its session lasts (T6).
        let linger = retention.min(self.settings.group_max_session_timeout);
        let (mut offsets, mut groups) = (0, 0);
        for id in self.ids() {
            let expired = self.groups[&id].expired_offsets(now, retention);
            offsets += expired.len();
            self.remove_offsets(&id, expired, step);
            let group = &self.groups[&id];
            if group.offsets.len() == 0 && group.emptied_at().is_some_and(|at| age(at, now) >= linger) {
                groups += 1;
                step.allow_cut();
                self.edit(&id, |group| group.erase_consumer(&id, step));
                self.record(Record::GroupRemoved { group: &id }, step);
            }
        }
        if offsets + groups > 0 {
            tracing::info!(offsets, groups, "removing abandoned offsets and groups");
        }
    }
}

impl Group {
    /// An offset's time runs from its commit, or from when the group became empty if that was later. A group with
    /// members loses only offsets of topics that it is known not to read (T8).
    fn expired_offsets(&self, now: Timestamp, retention: Duration) -> Vec<(String, i32)> {
        let emptied_at = match (self.emptied_at(), self.state()) {
            (Some(at), _) => at,
            (None, State::Stable | State::Assigning | State::Reconciling) => Timestamp(i64::MIN),
            _ => return Vec::new(),
        };
        let Some(subscribed) = self.subscribed() else { return Vec::new() };
        let mut expired = self.offsets.select(|topic, committed| {
            let is_over = match committed.retention {
                Some(own) => age(committed.at, now) >= own,
                None => age(committed.at.max(emptied_at), now) >= retention,
            };
            is_over && !subscribed.to(topic)
        });
        expired.retain(|(topic, partition)| !self.offsets.is_pending(topic, *partition));
        expired
    }
}
