//! The one request by which a member joins, stays, learns its partitions, reports on them and leaves.

use std::sync::Arc;
use std::time::Duration;

use sortie_host::Instant;
use sortie_protocol::{ApiError, ErrorCode};

use super::admission::Claim;
use super::entry::Entry;
use super::holding::{AWAY, Holding, Stage};
use super::members::{Interest, Member, Profile};
use super::{Consumer, Turn};
use crate::SUPERSEDED;
use crate::group::request::host_name;
use crate::group::{Beat, Cause, Identity, Standing};

/// A member hears of a change only at its next heartbeat, so this is most of the time that a rebalance takes.
const IDLE_INTERVAL: Duration = Duration::from_secs(1);
/// A large group is slowed to a thousand heartbeats a second, but no further than to Kafka's interval.
const INTERVAL_PER_MEMBER: Duration = Duration::from_millis(1);
const LONGEST_INTERVAL: Duration = Duration::from_secs(5);

impl Consumer {
    /// For a heartbeat that is not a farewell.
    pub(in crate::group) fn admit<'a>(&self, beat: &Beat<'a>, turn: &Turn) -> Result<Claim<'a>, ApiError> {
        let id = beat.who.member_id;
        self.check_connection(beat.who.member_id, beat.connected_at)?;
        self.check_seat(beat.who, turn)?;
        let mut predecessor = None;
        if beat.epoch != 0 {
            check_epoch(self.members.check(beat.who)?, beat)?;
        } else if let Some((holder, member)) = self.members.holder(beat.who) {
            if member.holding.epoch == AWAY || member.profile.guest.is_some() {
                predecessor = Some(holder);
            } else if holder != id {
                // Kafka also refuses the holder itself, which stops a client that only missed the answer to its join.
                let message = "a member with this instance id is still in the group";
                return Err(ApiError::new(ErrorCode::UnreleasedInstanceId, message));
            }
        }
        let old = self.members.get(predecessor.unwrap_or(id)).map(|member| &member.profile);
        self.claim(id, predecessor, updated(old.unwrap_or(&Profile::default()), beat), turn)
    }

    pub(in crate::group) fn beat(&mut self, beat: &Beat, claim: Claim, turn: &mut Turn) -> Standing {
        let id = beat.who.member_id;
        let has_changed = self.grant(claim, beat.owned.as_ref(), Some(beat.epoch).filter(|&epoch| epoch > 0), turn);
        self.members.watch(id).connected_at = Some(beat.connected_at);
        // A client that has missed an answer says everything again.
        let is_full = beat.rebalance_timeout.is_some()
            && (beat.topics.is_some() || beat.pattern.is_some())
            && beat.owned.is_some();
        let holding = &self.member(id).holding;
        Standing {
            epoch: holding.epoch,
            interval: self.interval(holding, turn),
            assignment: (beat.epoch == 0 || is_full || has_changed).then(|| holding.assigned.keys().copied().collect()),
        }
    }

    pub(in crate::group) fn depart(&mut self, beat: &Beat, turn: &mut Turn) -> Result<Standing, ApiError> {
        self.check_connection(beat.who.member_id, beat.connected_at)?;
        let (id, member) = (beat.who.member_id, self.members.check(beat.who)?);
        if beat.epoch == AWAY {
            // Its successor may commit for these at once, whatever epoch it is given.
            let assigned = member.holding.assigned.keys().map(|&partition| (partition, 0)).collect();
            let holding = Holding { epoch: AWAY, assigned, revoking: Default::default(), ..member.holding };
            self.record(Entry::Holding(id, Some(holding)), turn);
            self.time_revocation(id, turn.step.now);
        } else {
            self.remove(id, Cause::Left, turn);
            self.reconsider(turn);
        }
        Ok(Standing { epoch: beat.epoch, interval: Duration::ZERO, assignment: None })
    }

    /// For a heartbeat that cannot be acted on through no fault of the member's.
    pub(in crate::group) fn keep_alive(&mut self, who: Identity, turn: &Turn) {
        if self.members.check(who).is_ok_and(|member| member.holding.epoch != AWAY) {
            self.renew(who.member_id, turn);
            self.time_revocation(who.member_id, turn.step.now);
        }
    }

    /// A request that the member gave up on may still arrive, and its epoch need not show that. Believing that it has
    /// joined, has left or owns only what it did then would give away partitions that it is reading.
    pub(super) fn check_connection(&self, id: &str, connected_at: Instant) -> Result<(), ApiError> {
        let newest = self.members.get(id).and_then(|member| member.watch.connected_at);
        if Some(connected_at) < newest {
            return Err(ApiError::new(SUPERSEDED, "the member has used a newer connection"));
        }
        Ok(())
    }

    /// When the member should report again. No heartbeat is held back for news, since commits would queue behind it.
    fn interval(&self, holding: &Holding, turn: &Turn) -> Duration {
        let (timing, now) = (turn.timing(), turn.step.now);
        if let Some(fixed) = timing.heartbeat_interval {
            return fixed;
        }
        let idle = (INTERVAL_PER_MEMBER * self.members.len() as u32).clamp(IDLE_INTERVAL, LONGEST_INTERVAL);
        let idle = idle.min(timing.session_timeout / 3).max(Duration::from_millis(1));
        let wait = match self.next_assignment(turn) {
            // An owner that has not let go soon may not for minutes.
            _ if holding.stage == Stage::Waiting => self.last_assignment.map_or(idle, |last| (now - last) / 8),
            Some(due) if holding.assigned.is_empty() => due - now,
            _ => idle,
        };
        wait.clamp(idle / 20, idle).max(Duration::from_millis(1))
    }
}

/// The epoch before will do if the member has only missed an answer, and owns nothing that it should not.
fn check_epoch(Member { holding, .. }: &Member, beat: &Beat) -> Result<(), ApiError> {
    let owns_no_more =
        || beat.owned.as_ref().is_some_and(|owned| owned.iter().all(|it| holding.assigned.contains_key(it)));
    if beat.epoch == holding.epoch || holding.epoch != AWAY && beat.epoch == holding.previous_epoch && owns_no_more() {
        return Ok(());
    }
    let (sent, known) = (beat.epoch, holding.epoch);
    let message = format!("the member is in epoch {known}, not {sent}; it must give up its partitions and join again");
    Err(ApiError::new(ErrorCode::FencedMemberEpoch, message))
}

/// A heartbeat leaves out what has not changed.
fn updated(old: &Profile, beat: &Beat) -> Profile {
    let newer = |sent: Option<&str>, old: &Option<String>| sent.or(old.as_deref()).map(str::to_owned);
    let mut interest = old.interest.clone();
    if beat.topics.is_some() || beat.pattern.is_some_and(|pattern| pattern != interest.pattern) {
        let sent = beat.topics.as_ref().map(|topics| topics.iter().map(|&name| name.to_owned()).collect());
        let topics = sent.unwrap_or_else(|| interest.topics.clone());
        interest = Arc::new(Interest { topics, pattern: beat.pattern.unwrap_or(&interest.pattern).to_owned() });
    }
    Profile {
        instance_id: newer(beat.who.instance_id, &old.instance_id),
        rack: newer(beat.rack, &old.rack),
        client_id: beat.client_id.to_owned(),
        client_host: host_name(beat.client_host),
        interest,
        rebalance_timeout: beat.rebalance_timeout.unwrap_or(old.rebalance_timeout),
        assignor: newer(beat.assignor, &old.assignor),
        guest: None,
    }
}
