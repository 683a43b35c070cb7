//! What a machine is handed for one decision: the time, and somewhere to write.

use sortie_host::Instant;
use sortie_protocol::Timestamp;
use sortie_protocol::batch::{Builder, Codec};

/// A machine refuses a request whose records would take more than this.
pub(crate) const MAX_DECISION_BYTES: usize = 32 << 20;
/// Decisions share a batch until it is this large.
const BATCH_BYTES: usize = 64 << 10;

pub(crate) struct Step<'a> {
    /// For deadlines.
    pub now: Instant,
    /// For records only, since it may jump (D6).
    pub wall: Timestamp,
    batches: &'a mut Vec<Builder>,
    written: i64,
    may_cut: bool,
}

impl<'a> Step<'a> {
    pub(crate) fn new(now: Instant, wall: Timestamp, batches: &'a mut Vec<Builder>) -> Self {
        Self { now, wall, batches, written: 0, may_cut: true }
    }

    /// A step's records go into one batch, so that they all commit or none does. No value deletes the key.
    pub(crate) fn write(&mut self, key: &[u8], value: Option<&[u8]>) {
        if self.may_cut && self.batches.last().is_none_or(|batch| batch.size() >= BATCH_BYTES) {
            self.batches.push(Builder::new(Codec::None));
        }
        self.batches.last_mut().expect("there is a batch").push(self.wall, Some(key), value, &[]);
        self.may_cut = false;
        self.written += 1;
    }

    /// What is written next need not commit together with what was written before.
    pub(crate) fn allow_cut(&mut self) {
        self.may_cut = true;
    }

    /// The number of records.
    pub(crate) fn written(&self) -> i64 {
        self.written
    }
}
