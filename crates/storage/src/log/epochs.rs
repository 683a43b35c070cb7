//! Where each leader epoch starts in a log, which tells two replicas where their logs part.

use serde::{Deserialize, Serialize};
use sortie_protocol::{LeaderEpoch, Offset};

/// Both epochs and offsets ascend.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Epochs(Vec<(LeaderEpoch, Offset)>);

impl Epochs {
    pub fn last(&self) -> Option<LeaderEpoch> {
        self.0.last().map(|&(epoch, _)| epoch)
    }

    pub fn starts(&self) -> impl Iterator<Item = Offset> {
        self.0.iter().map(|&(_, start)| start)
    }

    pub fn note(&mut self, epoch: LeaderEpoch, offset: Offset) {
        if Some(epoch) > self.last() {
            self.0.push((epoch, offset));
        }
    }

    /// The epoch of the record at `offset`.
    pub fn at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.0[..self.0.partition_point(|&(_, start)| start <= offset)].last().map(|&(epoch, _)| epoch)
    }

    /// The largest epoch that is at most `epoch`, if any, and the offset at which the larger ones begin.
    pub fn end_of(&self, epoch: LeaderEpoch, log_end: Offset) -> (Option<LeaderEpoch>, Offset) {
        let (before, after) = self.0.split_at(self.0.partition_point(|&(known, _)| known <= epoch));
        (before.last().map(|&(epoch, _)| epoch), after.first().map_or(log_end, |&(_, start)| start))
    }

    pub fn truncate(&mut self, end: Offset) {
        self.0.retain(|&(_, start)| start < end);
    }

    /// Forgets the epochs that ended before `start`, except the one that ends right there: a replica whose log is
    /// empty must still be able to say what it last held.
    pub fn trim(&mut self, start: Offset) {
        let older = self.0.partition_point(|&(_, first)| first < start);
        self.0.drain(..older.saturating_sub(1));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn r2_an_unknown_epoch_ends_where_the_next_known_one_starts() {
        let mut epochs = Epochs::default();
        for (epoch, offset) in [(1, 0), (1, 5), (4, 10), (6, 20)] {
            epochs.note(LeaderEpoch(epoch), Offset(offset));
        }
        let end_of = |epochs: &Epochs, epoch| {
            let (epoch, end) = epochs.end_of(LeaderEpoch(epoch), Offset(30));
            (LeaderEpoch::to_wire(epoch), end.0)
        };
        assert_eq!(
            [0, 1, 3, 4, 6, 9].map(|e| end_of(&epochs, e)),
            [(-1, 0), (1, 10), (1, 10), (4, 20), (6, 30), (6, 30)]
        );
        epochs.trim(Offset(20));
        assert_eq!([1, 4].map(|e| end_of(&epochs, e)), [(-1, 10), (4, 20)]);
        epochs.truncate(Offset(20));
        assert_eq!(epochs.last(), Some(LeaderEpoch(4)));
    }
}
