//! The time by which records are judged old enough to remove.
//!
//! It is the wall clock's, but runs at most twice as fast as the monotonic clock. So a jump ahead removes nothing at
//! once, and leaves time to put the clock right (D6).

use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{Host, Instant};
use sortie_protocol::Timestamp;

pub(crate) struct Clock(Mutex<(i64, Instant)>);

impl Clock {
    pub fn new(host: &Host) -> Self {
        Self(Mutex::new((host.wall_ms(), host.now())))
    }

    pub fn now(&self, host: &Host) -> Timestamp {
        let last = &mut *self.0.lock();
        let at = host.now();
        let now = host.wall_ms().min(last.0.saturating_add(2 * (at - last.1).as_millis() as i64 + 1));
        if at - last.1 >= Duration::from_secs(1) {
            *last = (now, at);
        }
        Timestamp(now)
    }
}
