//! What a log remembers of each idempotent producer, so that a retry is never appended twice.

mod transactional;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sortie_protocol::batch::{Header, Producer};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};

pub use self::transactional::Standing;
use super::transactions::Transactions;

/// The most batches that a producer may have in flight to one partition.
const WINDOW: usize = 5;
/// The next sequence number of a producer that is known only from batches which have none, such as markers.
const UNKNOWN: i32 = -1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Producers {
    by_id: BTreeMap<ProducerId, State>,
    /// The highest id that has expired here. A higher one that is unknown has never written to this log.
    forgotten: Option<ProducerId>,
    transactions: Option<Box<Transactions>>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct State {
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

impl State {
    pub fn is_possible(&self) -> bool {
        self.recent.iter().all(|batch| super::is_possible(batch.base))
    }
}

impl Idle {
    fn holds_for(self, id: ProducerId, state: &State, transactions: Option<&Transactions>) -> bool {
        let is_busy = |it: &Transactions| {
            it.open.contains_key(&id) || it.last_markers.get(&id).is_some_and(|marker| marker.offset >= self.from)
        };
        state.last_seen < self.since
            && state.recent.last().is_none_or(|batch| batch.base < self.from)
            && !transactions.is_some_and(is_busy)
    }
}

/// A producer's last write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ProducerSummary {
    pub id: ProducerId,
    pub epoch: ProducerEpoch,
    /// -1 if it has written none in this epoch.
    pub last_sequence: i32,
    pub last_timestamp: Timestamp,
    /// Of its last marker.
    pub coordinator_epoch: Option<i32>,
    /// Where its open transaction began.
    pub open_from: Option<Offset>,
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
        self.by_id.values().all(State::is_possible) && self.transactions().is_none_or(Transactions::are_possible)
    }

    /// The earlier copy if this batch is a retry. Ids below `inherited` may have written to an earlier topic of the
    /// same name, and so may start anywhere.
    pub(crate) fn check(&self, header: &Header, inherited: ProducerId) -> Result<Option<Written>, SequenceError> {
        let Some(Producer { id, epoch, first_sequence }) = header.producer else { return Ok(None) };
        let known = self.by_id.get(&id).filter(|state| state.next_sequence != UNKNOWN || state.epoch != epoch);
        let expected = match known {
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
        if producer.first_sequence < 0 {
            // A marker's epoch is noted along with its outcome.
            if !header.is_control() {
                self.note_epoch(producer.id, producer.epoch, now);
            }
            return;
        }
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

    fn note_epoch(&mut self, id: ProducerId, epoch: ProducerEpoch, now: Timestamp) {
        let state = self.by_id.entry(id).or_insert(State { epoch, next_sequence: UNKNOWN, ..State::default() });
        if epoch > state.epoch {
            *state = State { epoch, ..State::default() };
        }
        state.last_seen = now;
    }

    /// Expects again the first batch that was cut off. This needs no reading of the log: the window holds every batch
    /// that a producer can still retry, so those that have left it are either kept or were given up.
    pub(crate) fn truncate(&mut self, end: Offset) {
        self.truncate_transactions(end);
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
            let (batch, marker, open_from) = (state.recent.last(), self.last_marker(id), self.open_from(id));
            let writes = [batch.map(|it| (it.base, it.max_timestamp)), marker.map(|it| (it.offset, it.timestamp))];
            let (_, last_timestamp) = writes.into_iter().flatten().max().or(open_from.zip(Some(state.last_seen)))?;
            let last_sequence = batch.map_or(-1, |_| state.next_sequence.wrapping_sub(1) & i32::MAX);
            let (epoch, coordinator_epoch) = (state.epoch, marker.map(|last| last.marker.coordinator_epoch));
            Some(ProducerSummary { id, epoch, last_sequence, last_timestamp, coordinator_epoch, open_from })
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
        self.by_id.iter().any(|(&id, state)| idle.holds_for(id, state, self.transactions()))
    }

    pub(crate) fn expire(&mut self, idle: Idle) {
        self.by_id.retain(|&id, state| {
            let is_idle = idle.holds_for(id, state, self.transactions.as_deref());
            if is_idle {
                self.forgotten = self.forgotten.max(Some(id));
                self.transactions.iter_mut().for_each(|transactions| transactions.forget(id));
            }
            !is_idle
        });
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
