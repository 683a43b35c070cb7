//! What one transaction writes.

use fastrand::Rng;
use sortie_history::{Input, Key, Sent, Transaction};

use crate::{COMPACTED, INPUTS, OUTPUTS, Pipeline, TRIMMED};

/// A record takes one of this many keys. They move on, so that most keys come to rest.
const LIVE_KEYS: u32 = 4;
const OFFSETS_PER_NEW_KEY: i64 = 8;

/// Batches, each with its log and with the input that each record stands for.
pub struct Work(pub Vec<(usize, Vec<Option<Input>>)>);

impl Work {
    pub(crate) fn feeding(rng: &mut Rng) -> Self {
        let batches = (0..rng.usize(1..3)).map(|_| (rng.usize(..INPUTS), vec![None; rng.usize(1..4)])).collect();
        Self::with_side_effects(batches, rng)
    }

    pub fn copying(inputs: &[Input], rng: &mut Rng) -> Self {
        let chunks = inputs.chunks(rng.usize(3..20));
        let batches = chunks.map(|chunk| (rng.choice(OUTPUTS).unwrap(), chunk.iter().copied().map(Some).collect()));
        Self::with_side_effects(batches.collect(), rng)
    }

    fn with_side_effects(mut batches: Vec<(usize, Vec<Option<Input>>)>, rng: &mut Rng) -> Self {
        for log in [COMPACTED, TRIMMED] {
            if rng.u32(..3) == 0 {
                batches.push((log, vec![None; rng.usize(1..4)]));
            }
        }
        rng.shuffle(&mut batches);
        Self(batches)
    }
}

impl Pipeline {
    /// A record that the history knows to be on its way, with its key and value. Some on the compacted log have none.
    pub fn record(
        &self,
        transaction: Transaction,
        log: usize,
        source: Option<Input>,
        rng: &mut Rng,
    ) -> (Sent, [u8; 4], Option<Vec<u8>>) {
        let mut history = self.history();
        let key = Key((history.log(log).known_end() / OFFSETS_PER_NEW_KEY) as u32 + rng.u32(..LIVE_KEYS));
        let size = (log != COMPACTED || rng.u32(..4) > 0).then(|| rng.usize(8..300));
        let (sent, value) = history.send(transaction, log, key, size);
        source.into_iter().for_each(|source| history.stands_for(sent, source));
        (sent, key.bytes(), value)
    }
}
