//! What leaves a log: records past their retention or deleted on request, and producers that have gone idle.

use std::sync::Arc;
use std::time::Duration;

use sortie_host::Instant;
use sortie_protocol::{ApiError, ErrorCode, Offset, Timestamp};
use sortie_replication::Cleaned;
use sortie_storage::{Goal, LogGuard, Stored};

use super::{Leading, Partition, Role, State, not_leader};
use crate::inbox::Inbox;
use crate::policy::Policy;

/// Longer than clients retry a batch. Whatever the clocks say, a producer that wrote this recently does not expire (D6).
const RETRYING: Duration = Duration::from_secs(15 * 60);

/// Where the log ended at a moment of the monotonic clock.
pub(super) type Sample = (Instant, Offset);

pub(crate) fn cleaned(Stored { start, compacted_to, .. }: Stored) -> Cleaned {
    Cleaned { start, compacted_to }
}

impl Leading {
    /// Call this when a replica has cleaned more, or the replicas have changed.
    pub(super) fn publish_cleaning(&mut self, log: &mut LogGuard) {
        let goal = Goal { leader: log.stored().compacted_to, everywhere: self.decisions.compacted_everywhere() };
        if log.goal() != goal {
            log.set_goal(goal);
            self.senders.fire();
        }
        self.deleters.fire();
        self.adopt_start(log);
    }

    /// What was deleted on any replica that agrees with this log stays deleted.
    pub(super) fn adopt_start(&mut self, log: &mut LogGuard) {
        let start = self.decisions.highest_start();
        self.trim(log, |log| log.trim(start));
    }

    pub(super) fn retain(&mut self, policy: &Policy, log: &mut LogGuard) {
        self.trim(log, |log| log.retain(policy.retention));
        self.retained_at = log.committed_segments_end();
    }

    /// Only a leader moves the start of the log; its followers go along.
    fn trim(&mut self, log: &mut LogGuard, trim: impl FnOnce(&mut LogGuard)) {
        let start = log.start();
        trim(log);
        if log.start() > start {
            self.readers.fire();
            self.senders.fire();
        }
    }
}

impl Partition {
    /// Deletes what has been kept long enough, and forgets the producers that have been idle for `expiration`.
    pub(crate) fn expire(&self, now: Instant, wall: Timestamp, expiration: Duration) {
        let State { policy, role, sample, .. } = &mut *self.state.lock();
        let mut log = self.log.lock();
        if let Role::Leader(leading) = role {
            leading.retain(policy, &mut log);
        }
        if !matches!(role, Role::Idle) && now.saturating_duration_since(sample.0) >= expiration.min(RETRYING) {
            let (_, quiet_from) = std::mem::replace(sample, (now, log.end()));
            log.expire_producers(Timestamp(wall.0.saturating_sub(expiration.as_millis() as i64)), quiet_from);
        }
    }

    /// Deletes the records before `offset`, or else all that are committed, and returns the new start once every
    /// replica that could be elected has stored it (K1).
    pub async fn delete_before(&self, mut offset: Option<Offset>) -> Result<Offset, ApiError> {
        let (epoch, inbox) = (self.bounds(None)?.leader_epoch, Arc::<Inbox>::default());
        self.confirm_leadership(epoch).await?;
        loop {
            {
                let state = &mut *self.state.lock();
                let leading = self.leading(state, Some(epoch)).map_err(|_| not_leader())?;
                if leading.decisions.is_settled() {
                    let high_watermark = leading.decisions.high_watermark();
                    let offset = *offset.get_or_insert(high_watermark);
                    if offset > high_watermark {
                        let message = format!("offset {offset} is past the high watermark, {high_watermark}");
                        return Err(ApiError::new(ErrorCode::OffsetOutOfRange, message));
                    }
                    leading.trim(&mut self.log.lock(), |log| log.trim(offset));
                    if let Some(start) = leading.decisions.low_watermark().filter(|&start| start >= offset) {
                        return Ok(start);
                    }
                    leading.deleters.add(&inbox, 0);
                } else {
                    leading.readers.add(&inbox, 0);
                }
            }
            inbox.wait().await;
            inbox.take(&mut Vec::new());
        }
    }
}
