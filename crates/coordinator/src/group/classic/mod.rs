//! One group under the classic protocol, in which every member rejoins and one of them assigns the work.
//!
//! Subscriptions and assignments are opaque bytes here: Connect and Streams have formats of their own.

mod describe;
mod handover;
mod invitations;
mod join;
mod members;
mod rebalance;
mod snapshot;

use std::collections::BTreeMap;

use bytes::Bytes;
use sortie_host::Instant;
use sortie_protocol::ErrorCode;
use tokio::sync::oneshot;

use super::alarm::Alarm;
use super::history::Trigger;
use super::{Assigned, Cause, Identity, SyncUp};
use crate::runtime::MAX_DECISION_BYTES;
pub(super) use describe::{CONSUMER, Subscribed};
pub(super) use invitations::{INVITATION_BYTES, Invitations};
pub(super) use join::fresh_id;
pub(super) use members::Profile;
use members::{Members, Waiting};

/// About what the tables of members take as soon as there is one.
const MEMBERS_BYTES: usize = 4 << 10;

/// An answer that may have to wait for other members.
pub(super) type Pending<T> = oneshot::Receiver<Result<T, ErrorCode>>;
type Reply<T> = oneshot::Sender<Result<T, ErrorCode>>;

#[derive(Default)]
pub(super) struct Classic {
    phase: Phase,
    generation: i32,
    protocol_type: String,
    /// Chosen for each generation that has members.
    protocol: Option<String>,
    /// Of this generation, or of the next if there was none. It may have left.
    leader: Option<String>,
    members: Members,
    invited: Invitations,
    /// Of the last assignment. It goes on counting through a rebalance, so that there is room for the next.
    assigned_bytes: usize,
    /// When the members that have not asked for this generation's assignment are dropped.
    sync_deadline: Option<Instant>,
    alarm: Alarm,
    /// The log must get a snapshot before any member hears of the latest change.
    unsaved: bool,
    triggers: Vec<Trigger>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Phase {
    #[default]
    Empty,
    /// An empty group has got a member, and more are likely to follow. Kafka counts this as `PreparingRebalance`.
    Gathering {
        until: Instant,
        limit: Instant,
        newcomers: bool,
    },
    /// Waiting for the members to rejoin.
    Preparing {
        until: Instant,
    },
    /// Waiting for the leader's assignment.
    Completing,
    Stable,
}

impl Classic {
    /// When [`Self::expire`] is due.
    pub(super) fn alarm(&self) -> Option<Instant> {
        self.alarm.0
    }

    pub(super) fn take_triggers(&mut self) -> Vec<Trigger> {
        std::mem::take(&mut self.triggers)
    }

    /// It has no members, and none is on its way.
    pub(super) fn is_idle(&self) -> bool {
        self.phase == Phase::Empty && self.invited.is_empty()
    }

    /// About what it takes in memory.
    pub(super) fn bytes(&self) -> usize {
        let members = if self.members.is_empty() { 0 } else { MEMBERS_BYTES + self.members.bytes() };
        members + self.assigned_bytes + self.invited.bytes() + self.protocol_type.len()
    }

    /// `room` is how many bytes the group may grow by, here and in [`Self::join`].
    pub(super) fn sync(&mut self, sync: SyncUp, room: usize, now: Instant) -> Result<Pending<Assigned>, ErrorCode> {
        self.check_current(sync.who, sync.generation)?;
        if sync.protocol_type.is_some_and(|claimed| claimed != self.protocol_type)
            || sync.protocol.zip(self.protocol.as_deref()).is_some_and(|(claimed, chosen)| claimed != chosen)
        {
            return Err(ErrorCode::InconsistentGroupProtocol);
        }
        if self.is_rebalancing() {
            return Err(ErrorCode::RebalanceInProgress);
        }
        let id = sync.who.member_id;
        let (reply, pending) = oneshot::channel();
        let member = self.members.get_mut(id).expect("it was checked");
        member.owes_sync = false;
        member.wait(Waiting::Sync(reply));
        if self.phase == Phase::Stable {
            member.answer_sync(&self.protocol_type, self.protocol.as_deref(), now, &mut self.alarm);
        } else if self.leads(id) {
            self.assign(sync.assignments.into_iter().collect(), room, now)?;
        }
        Ok(pending)
    }

    /// Members that the leader leaves out get an empty assignment.
    fn assign(&mut self, assignments: BTreeMap<&str, &[u8]>, room: usize, now: Instant) -> Result<(), ErrorCode> {
        let bytes: usize = assignments.values().map(|bytes| bytes.len()).sum();
        if bytes + self.members.bytes() > MAX_DECISION_BYTES || bytes.saturating_sub(self.assigned_bytes) > room {
            // As in Kafka: the protocol has no better word for it.
            self.triggers.push(Trigger::new(Cause::TooLarge, None));
            self.rebalance(now);
            return Err(ErrorCode::UnknownServerError);
        }
        for (id, member) in self.members.iter_mut() {
            member.assignment = Bytes::copy_from_slice(assignments.get(id).copied().unwrap_or_default());
            member.answer_sync(&self.protocol_type, self.protocol.as_deref(), now, &mut self.alarm);
        }
        (self.phase, self.assigned_bytes) = (Phase::Stable, bytes);
        self.unsaved = true;
        Ok(())
    }

    pub(super) fn heartbeat(&mut self, who: Identity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        self.check_current(who, generation)?;
        self.renew(who.member_id, now);
        if self.is_rebalancing() { Err(ErrorCode::RebalanceInProgress) } else { Ok(()) }
    }

    /// Whether `who` may commit offsets now. A commit counts as a heartbeat.
    pub(super) fn admit_commit(&mut self, who: Identity, generation: i32, now: Instant) -> Result<(), ErrorCode> {
        if generation < 0 && self.phase == Phase::Empty {
            return Ok(());
        }
        self.check_current(who, generation)?;
        // While a rebalance is only being prepared, members commit what they are about to give up. After that they
        // know the new generation but not what they own in it.
        if self.phase == Phase::Completing {
            return Err(ErrorCode::RebalanceInProgress);
        }
        self.renew(who.member_id, now);
        Ok(())
    }

    /// The same in a transaction, which is no heartbeat. Older producers name no member, and must pass (T6).
    pub(super) fn admit_transactional_commit(&self, who: Identity, generation: i32) -> Result<(), ErrorCode> {
        let is_anonymous = who.member_id.is_empty() && who.instance_id.is_none();
        if generation < 0 && (is_anonymous || self.phase == Phase::Empty) {
            return Ok(());
        }
        self.check_current(who, generation)
    }

    pub(super) fn leave(&mut self, who: &[Identity], now: Instant) -> Vec<Result<(), ErrorCode>> {
        let before = self.members.len();
        let outcomes = who.iter().map(|&who| self.dismiss(who)).collect();
        if self.members.len() < before {
            self.rebalance(now);
        }
        self.complete_if_all_joined(now);
        outcomes
    }

    fn dismiss(&mut self, who: Identity) -> Result<(), ErrorCode> {
        if self.invited.remove(who.member_id) {
            return Ok(());
        }
        // An operator removes a static member by its instance id alone.
        let holder = who.instance_id.and_then(|instance| self.members.holder_of(instance));
        let id = holder.filter(|_| who.member_id.is_empty()).unwrap_or(who.member_id).to_owned();
        self.members.check(Identity { member_id: &id, ..who })?;
        self.members.remove(&id, ErrorCode::UnknownMemberId);
        self.triggers.push(Trigger::new(Cause::Left, Some(&id)));
        Ok(())
    }

    fn check_current(&self, who: Identity, generation: i32) -> Result<(), ErrorCode> {
        self.members.check(who)?;
        let former = || self.members.get(who.member_id).and_then(|member| member.former_epoch);
        if generation == self.generation || former() == Some(generation) {
            Ok(())
        } else {
            Err(ErrorCode::IllegalGeneration)
        }
    }

    fn renew(&mut self, id: &str, now: Instant) {
        if let Some(member) = self.members.get_mut(id).filter(|member| !member.is_waiting()) {
            member.renew(now, &mut self.alarm);
        }
    }

    fn leads(&self, id: &str) -> bool {
        self.leader.as_deref() == Some(id)
    }

    fn is_rebalancing(&self) -> bool {
        matches!(self.phase, Phase::Gathering { .. } | Phase::Preparing { .. })
    }
}

pub(super) fn answered<T>(answer: T) -> Pending<T> {
    let (reply, pending) = oneshot::channel();
    _ = reply.send(Ok(answer));
    pending
}
