//! What a log remembers of each idempotent producer, so that a retry is never appended twice.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sortie_protocol::batch::{Header, Producer};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};

/// The most batches that a producer may have in flight to one partition.
const WINDOW: usize = 5;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Producers {
    by_id: BTreeMap<ProducerId, State>,
    /// The highest id that has expired here. A higher one that is unknown has never written to this log.
    forgotten: Option<ProducerId>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
struct State {
    epoch: ProducerEpoch,
    next_sequence: i32,
    /// Broker time.
    last_seen: Timestamp,
    recent: SmallVec<[Written; WINDOW]>,
}

/// Describes the producers that have written neither since a broker time nor from an offset on.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Idle {
    pub since: Timestamp,
    pub from: Offset,
}

impl Idle {
    fn holds_for(self, state: &State) -> bool {
        state.last_seen < self.since && state.recent.last().is_none_or(|batch| batch.base < self.from)
    }
}

/// A producer's last write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSummary {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    pub last_sequence: i32,
    pub last_timestamp: Timestamp,
}

/// Where a batch went.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Written {
    pub base: Offset,
    pub max_timestamp: Timestamp,
    first_sequence: i32,
    last_offset_delta: i32,
}

impl Written {
    pub(crate) fn of(header: &Header) -> Self {
        Self {
            base: header.base_offset,
            max_timestamp: header.max_timestamp,
            first_sequence: header.producer.map_or(-1, |producer| producer.first_sequence),
            last_offset_delta: header.last_offset_delta,
        }
    }

    pub fn end(&self) -> Offset {
        self.base + (i64::from(self.last_offset_delta) + 1)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum SequenceError {
    #[error("producer {id} sent epoch {sent}, but has already written with epoch {current}")]
    StaleEpoch { id: ProducerId, sent: ProducerEpoch, current: ProducerEpoch },
    #[error("producer {id} sent sequence number {sent}, but {expected} comes next")]
    OutOfOrder { id: ProducerId, sent: i32, expected: i32 },
}

impl Producers {
    pub(super) fn are_possible(&self) -> bool {
        self.by_id.values().flat_map(|state| &state.recent).all(|batch| super::check::is_possible(batch.base))
    }

    /// The earlier copy if this batch is a retry. Ids below `inherited` may have written to an earlier topic of the
    /// same name, and so may start anywhere.
    pub(crate) fn check(&self, header: &Header, inherited: ProducerId) -> Result<Option<Written>, SequenceError> {
        let Some(Producer { id, epoch, first_sequence }) = header.producer else { return Ok(None) };
        let expected = match self.by_id.get(&id) {
            None if id < inherited || Some(id) <= self.forgotten => first_sequence,
            // Were a later batch let in while the first is being retried, the first could never be written (P2).
            None => 0,
            Some(state) if epoch < state.epoch => {
                return Err(SequenceError::StaleEpoch { id, sent: epoch, current: state.epoch });
            }
            Some(state) if epoch > state.epoch => 0,
            Some(state) if first_sequence == state.next_sequence => first_sequence,
            Some(state) => {
                let wanted = (first_sequence, header.last_offset_delta);
                match state.recent.iter().find(|batch| (batch.first_sequence, batch.last_offset_delta) == wanted) {
                    Some(&earlier) => return Ok(Some(earlier)),
                    None => state.next_sequence,
                }
            }
        };
        if first_sequence == expected {
            Ok(None)
        } else {
            Err(SequenceError::OutOfOrder { id, sent: first_sequence, expected })
        }
    }

    /// Never refuses: a follower takes whatever its leader wrote.
    pub(crate) fn note(&mut self, header: &Header, now: Timestamp) {
        let Some((producer, next_sequence)) = header.producer.zip(header.next_sequence()) else { return };
        let state = self.by_id.entry(producer.id).or_default();
        if state.epoch != producer.epoch {
            state.recent.clear();
        } else if state.recent.len() == WINDOW {
            state.recent.remove(0);
        }
        state.recent.push(Written::of(header));
        state.epoch = producer.epoch;
        state.last_seen = now;
        state.next_sequence = next_sequence;
    }

    /// Expects again the first batch that was cut off. This needs no reading of the log: the window holds every batch
    /// that a producer can still retry, so those that have left it are either kept or were given up.
    pub(crate) fn truncate(&mut self, end: Offset) {
        for state in self.by_id.values_mut() {
            let kept = state.recent.partition_point(|batch| batch.base < end);
            if let Some(first_cut) = state.recent.get(kept) {
                state.next_sequence = first_cut.first_sequence;
                state.recent.truncate(kept);
            }
        }
    }

    pub fn summaries(&self) -> impl Iterator<Item = ProducerSummary> {
        self.by_id.iter().filter_map(|(&id, state)| {
            let last_timestamp = state.recent.last()?.max_timestamp;
            let last_sequence = state.next_sequence.wrapping_sub(1) & i32::MAX;
            Some(ProducerSummary { id, epoch: state.epoch, last_sequence, last_timestamp })
        })
    }

    /// The base offsets of the batches that a retry can match.
    pub(crate) fn remembered(&self) -> impl Iterator<Item = Offset> {
        self.by_id.values().flat_map(|state| &state.recent).map(|batch| batch.base)
    }

    pub fn forgotten(&self) -> Option<ProducerId> {
        self.forgotten
    }

    pub(crate) fn forget_up_to(&mut self, id: ProducerId) {
        self.forgotten = self.forgotten.max(Some(id));
    }

    pub(crate) fn any_idle(&self, idle: Idle) -> bool {
        self.by_id.values().any(|state| idle.holds_for(state))
    }

    pub(crate) fn expire(&mut self, idle: Idle) {
        let expired = self.by_id.extract_if(.., |_, state| idle.holds_for(state)).map(|(id, _)| id).last();
        self.forgotten = self.forgotten.max(expired);
    }
}

#[cfg(test)]
mod tests {
    use sortie_protocol::batch::{Builder, Codec};

    use super::*;

    const ID: ProducerId = ProducerId(7);

    /// A batch of two records.
    fn batch(epoch: i16, first_sequence: i32, offset: i64) -> Header {
        let mut builder = Builder::new(Codec::None);
        (0..2).for_each(|_| builder.push(Timestamp(1), None, None, &[]));
        let producer = Some(Producer { id: ID, epoch: ProducerEpoch(epoch), first_sequence });
        let mut header = builder.finish().header;
        (header.base_offset, header.producer) = (Offset(offset), producer);
        header
    }

    fn after(batches: i32) -> Producers {
        let mut producers = Producers::default();
        (0..batches).for_each(|n| producers.note(&batch(1, 2 * n, 100 + 2 * i64::from(n)), Timestamp(50)));
        producers
    }

    /// The offset of the earlier copy, or the sequence number that was expected.
    fn check(producers: &Producers, epoch: i16, sequence: i32) -> Result<Option<i64>, Option<i32>> {
        match producers.check(&batch(epoch, sequence, 0), ProducerId(0)) {
            Ok(earlier) => Ok(earlier.map(|earlier| earlier.base.0)),
            Err(SequenceError::OutOfOrder { expected, .. }) => Err(Some(expected)),
            Err(SequenceError::StaleEpoch { .. }) => Err(None),
        }
    }

    #[test]
    fn p1_the_last_five_batches_are_answered_with_their_first_offsets() {
        let answers = [0, 2, 10, 12, 14].map(|sequence| check(&after(6), 1, sequence));
        assert_eq!(answers, [Err(Some(12)), Ok(Some(102)), Ok(Some(110)), Ok(None), Err(Some(12))]);
    }

    #[test]
    fn p2_a_new_producer_or_epoch_starts_at_zero() {
        assert_eq!([check(&after(0), 1, 2), check(&after(0), 1, 0)], [Err(Some(0)), Ok(None)]);
        assert_eq!([(2, 2), (2, 0), (0, 2)].map(|(e, s)| check(&after(1), e, s)), [Err(Some(0)), Ok(None), Err(None)]);
        assert_eq!(after(0).check(&batch(1, 2, 0), ID + 1), Ok(None));
    }

    #[test]
    fn p3_an_expired_producer_may_go_on_from_anywhere() {
        let mut producers = after(2);
        producers.expire(Idle { since: Timestamp(50), from: Offset(104) });
        producers.expire(Idle { since: Timestamp(51), from: Offset(102) });
        assert_eq!(check(&producers, 1, 40), Err(Some(4)));
        producers.expire(Idle { since: Timestamp(51), from: Offset(104) });
        assert_eq!(check(&producers, 1, 40), Ok(None));
    }

    #[test]
    fn p4_a_truncated_batch_is_no_duplicate() {
        let mut producers = after(7);
        producers.truncate(Offset(108));
        assert_eq!([6, 8, 10].map(|s| check(&producers, 1, s)), [Ok(Some(106)), Ok(None), Err(Some(8))]);
        producers.truncate(Offset(104));
        assert_eq!([4, 6].map(|s| check(&producers, 1, s)), [Ok(None), Err(Some(4))]);
    }

    #[test]
    fn p5_sequence_numbers_wrap_inside_a_batch() {
        let mut producers = Producers::default();
        producers.note(&batch(1, i32::MAX, 5), Timestamp(0));
        assert_eq!([1, i32::MAX, 0].map(|s| check(&producers, 1, s)), [Ok(None), Ok(Some(5)), Err(Some(1))]);
    }
}
