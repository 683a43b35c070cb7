//! A digest of all that happened in a run, to show that a seed replays exactly.

use parking_lot::Mutex;
use tokio::time::Instant;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    /// Covers the time, place and bytes of every delivery and disk operation, in their order.
    pub hash: u64,
    pub deliveries: u64,
    pub disk_operations: u64,
}

pub(crate) struct Recorder {
    began: Instant,
    trace: Mutex<Trace>,
}

impl Recorder {
    pub(crate) fn new() -> Self {
        Self { began: Instant::now(), trace: Mutex::default() }
    }

    pub(crate) fn elapsed_ms(&self) -> u64 {
        self.began.elapsed().as_millis() as u64
    }

    pub(crate) fn delivery(&self, connection: u64, side: usize, bytes: &[u8]) {
        self.trace.lock().deliveries += 1;
        self.mix(connection << 1 | side as u64, bytes);
    }

    pub(crate) fn disk_operation(&self, machine: usize, name: &str, path: &str, position: u64, bytes: &[u8]) {
        self.trace.lock().disk_operations += 1;
        self.mix(machine as u64, name.as_bytes());
        self.mix(position, path.as_bytes());
        self.mix(position, bytes);
    }

    fn mix(&self, place: u64, bytes: &[u8]) {
        let hash = &mut self.trace.lock().hash;
        for word in [self.elapsed_ms(), place, bytes.len() as u64, sortie_host::checksum(bytes).into()] {
            *hash = (hash.rotate_left(23) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        }
    }

    pub(crate) fn trace(&self) -> Trace {
        *self.trace.lock()
    }
}
