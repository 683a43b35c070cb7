//! How a group gets from one generation to the next, and its deadlines.

use std::time::Duration;

use sortie_host::Instant;

use super::members::Member;
use super::{Alarm, Classic, Phase};
use crate::group::{Cause, Generation, Subscription};

impl Classic {
    /// Starts the first rebalance of an empty group. It waits `delay`, and again for as long as members keep coming.
    pub(super) fn gather(&mut self, delay: Duration, now: Instant) {
        if delay.is_zero() {
            return self.complete(now);
        }
        let limit = now + self.members.rebalance_timeout();
        self.phase = Phase::Gathering { until: self.alarm.cover(now + delay), limit, newcomers: false };
    }

    /// The members or their wishes have changed: starts a rebalance, or sees whether the one under way can go on.
    pub(super) fn rebalance(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Completing | Phase::Stable) {
            self.prepare(now);
        }
        self.complete_if_all_joined(now);
    }

    pub(super) fn prepare(&mut self, now: Instant) {
        for (_, member) in self.members.iter_mut() {
            member.cancel_sync(now, &mut self.alarm);
        }
        self.sync_deadline = None;
        self.phase = Phase::Preparing { until: self.alarm.cover(now + self.members.rebalance_timeout()) };
    }

    pub(super) fn complete_if_all_joined(&mut self, now: Instant) {
        if matches!(self.phase, Phase::Preparing { .. })
            && self.invited.is_empty()
            && self.members.iter().all(|(_, member)| member.has_joined())
        {
            self.complete(now);
        }
    }

    /// Starts the next generation with those who have joined. Static members stay until their sessions end.
    fn complete(&mut self, now: Instant) {
        let is_late = |member: &Member| !member.has_joined() && member.profile().instance_id.is_none();
        self.triggers.extend(self.members.evict(|member| is_late(member).then_some(Cause::TooSlow)));
        let joined: Vec<String> =
            self.members.iter().filter(|(_, member)| member.has_joined()).map(|(id, _)| id.to_owned()).collect();
        if joined.is_empty() && !self.members.is_empty() {
            // Nobody is there to lead. A timeout of zero must not make this a busy loop.
            let patience = self.members.rebalance_timeout().max(Duration::from_secs(1));
            self.phase = Phase::Preparing { until: self.alarm.cover(now + patience) };
            return;
        }
        if !joined.iter().any(|id| self.leads(id)) {
            self.leader = joined.first().cloned();
        }
        self.generation = self.generation.checked_add(1).unwrap_or(1);
        self.protocol = self.members.vote().map(str::to_owned);
        // Kafka stores a generation only with its assignment, so a failover in between hands the number out twice (T6).
        self.unsaved = true;
        if self.members.is_empty() {
            (self.phase, self.assigned_bytes) = (Phase::Empty, 0);
            return;
        }
        self.phase = Phase::Completing;
        self.sync_deadline = Some(self.alarm.cover(now + self.members.rebalance_timeout()));
        for id in &joined {
            let generation = self.generation_for(id);
            self.members.get_mut(id).expect("it has joined").answer_join(generation);
        }
        for (_, member) in self.members.iter_mut() {
            member.begin_generation(now, &mut self.alarm);
        }
    }

    pub(super) fn generation_for(&self, id: &str) -> Generation {
        let protocol = self.protocol.clone().unwrap_or_default();
        let shown = if self.leads(id) { self.members.len() } else { 0 };
        let members = self.members.iter().take(shown).map(|(id, member)| Subscription {
            member_id: id.to_owned(),
            instance_id: member.profile().instance_id.clone(),
            metadata: member.profile().metadata(&protocol).cloned().unwrap_or_default(),
        });
        Generation {
            number: self.generation,
            protocol_type: self.protocol_type.clone(),
            leader: self.leader.clone().unwrap_or_default(),
            member_id: id.to_owned(),
            members: members.collect(),
            protocol,
            skip_assignment: false,
        }
    }

    /// Acts on the deadlines that have come, if any has, and sets the alarm for the next.
    pub(in crate::group) fn expire(&mut self, initial_delay: Duration, now: Instant) {
        let has_come = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        self.invited.expire(now);
        let sync_is_over = self.sync_deadline.take_if(|deadline| *deadline <= now).is_some();
        let evicted = self.members.evict(|member| match has_come(member.expires) {
            true => Some(Cause::SessionExpired),
            false => (sync_is_over && member.owes_sync).then_some(Cause::TooSlow),
        });
        if !evicted.is_empty() {
            self.triggers.extend(evicted);
            self.rebalance(now);
        }
        match self.phase {
            Phase::Gathering { until, limit, newcomers: true } if until <= now && now < limit => {
                self.phase = Phase::Gathering { until: limit.min(now + initial_delay), limit, newcomers: false };
            }
            _ if has_come(self.join_deadline()) => self.complete(now),
            _ => self.complete_if_all_joined(now),
        }
        let sessions = self.members.iter().filter_map(|(_, member)| member.expires);
        // Each call visits every member, so invitations lapse in bunches.
        let lapse = self.invited.next_lapse().map(|lapse| lapse.max(now + Duration::from_secs(1)));
        let others = lapse.into_iter().chain(self.sync_deadline).chain(self.join_deadline());
        self.alarm = Alarm(sessions.chain(others).min());
    }

    fn join_deadline(&self) -> Option<Instant> {
        match self.phase {
            Phase::Gathering { until, .. } | Phase::Preparing { until } => Some(until),
            Phase::Empty | Phase::Completing | Phase::Stable => None,
        }
    }
}
