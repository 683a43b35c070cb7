//! The time by which offsets and transactional ids expire. It has to be the wall clock's, to outlast a coordinator, and that may jump (D6).
//!
//! So the wall clock is compared with an old reading of it, carried forward by the monotonic clock. Records are stamped
//! with the later of the two and judged by the earlier, so that a jump either way only keeps them longer. A reading is
//! trusted once it is as old as the retention, by when all that was stamped before it has had its time.

use std::time::Duration;

use sortie_host::Instant;
use sortie_protocol::Timestamp;

use super::Step;

pub(crate) struct Clock {
    retention: Duration,
    /// The latest stamp that the load came across.
    loaded: Option<Timestamp>,
    trusted: Option<Reading>,
    on_trial: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    wall: Timestamp,
    at: Instant,
}

impl Clock {
    pub(crate) fn new(retention: Duration) -> Self {
        Self { retention, loaded: None, trusted: None, on_trial: None }
    }

    pub(crate) fn replay(&mut self, stamp: Option<Timestamp>) {
        self.loaded = self.loaded.max(stamp);
    }

    /// This node's clock may be ahead of the last coordinator's, or the whole cluster may have been down. Either way
    /// the time since the log's last record counts for no more than half of the retention.
    pub(crate) fn start(&mut self, step: &Step) {
        let limit = self.loaded.map_or(step.wall, |loaded| after(loaded, self.retention / 2));
        self.trusted = Some(Reading { wall: step.wall.min(limit), at: step.now });
        self.on_trial = Some(Reading { wall: step.wall, at: step.now });
    }

    /// For a record that is written now.
    pub(crate) fn stamp(&self, step: &Step) -> Timestamp {
        step.wall.max(self.steady(step))
    }

    /// Returns the time to judge stamps by.
    pub(crate) fn advance(&mut self, step: &Step) -> Timestamp {
        if self.on_trial.is_some_and(|reading| step.now - reading.at >= self.retention) {
            self.trusted = self.on_trial.replace(Reading { wall: step.wall, at: step.now });
        }
        step.wall.min(self.steady(step))
    }

    fn steady(&self, step: &Step) -> Timestamp {
        self.trusted.map_or(step.wall, |reading| after(reading.wall, step.now - reading.at))
    }
}

fn after(time: Timestamp, delay: Duration) -> Timestamp {
    Timestamp(time.0.saturating_add(delay.as_millis().try_into().unwrap_or(i64::MAX)))
}

pub(crate) fn age(of: Timestamp, now: Timestamp) -> Duration {
    Duration::from_millis(now.0.saturating_sub(of.0).max(0) as u64)
}
