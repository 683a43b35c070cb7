//! A client's choices, and when it should stop.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use fastrand::Rng;
use sortie_host::Host;

pub struct Pace {
    pub rng: Rng,
    pub host: Host,
    pub stopping: Arc<AtomicBool>,
}

impl Pace {
    /// Waits for up to `most_ms`, and says whether to go on.
    pub async fn rest(&mut self, most_ms: u64) -> bool {
        self.host.sleep(Duration::from_millis(self.rng.u64(..=most_ms))).await;
        !self.stopping.load(Relaxed)
    }

    pub fn one_in(&mut self, odds: u32) -> bool {
        self.rng.u32(..odds) == 0
    }
}
