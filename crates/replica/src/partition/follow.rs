//! A follower's changes to its log. Each is made only if the replica still follows in the epoch that it was sent in (R4).

use std::sync::Arc;

use sortie_protocol::batch::Header;
use sortie_protocol::{BrokerId, LeaderEpoch, Offset};
use sortie_storage::{Beginning, LogGuard, Stored};

use super::{Partition, Role, cleaned};
use crate::inbox::Inbox;
use crate::session::{Cleaning, Piece, Position};

impl Partition {
    /// If this replica should follow `leader`, has the slot put in `inbox` whenever it has stored more.
    pub(crate) fn follow(&self, leader: BrokerId, inbox: &Arc<Inbox>, slot: u64) -> Option<Position> {
        let state = &mut *self.state.lock();
        let Role::Follower { leader: wanted, session } = &mut state.role else { return None };
        (*wanted == leader).then(|| {
            *session = Some((inbox.clone(), slot));
            let log = self.log.lock();
            let (stored, cleaned) = (log.stored().end, cleaned(log.stored()));
            Position { epoch: state.epoch, end: log.end(), last_epoch: log.last_epoch(), stored, cleaned }
        })
    }

    fn following<T>(&self, epoch: LeaderEpoch, act: impl FnOnce(&mut LogGuard) -> T) -> Option<T> {
        let state = self.state.lock();
        (state.epoch == epoch && matches!(state.role, Role::Follower { .. })).then(|| act(&mut self.log.lock()))
    }

    pub(crate) fn stored_in(&self, epoch: LeaderEpoch) -> Option<Stored> {
        self.following(epoch, |log| log.stored())
    }

    /// False if the batches do not continue this log.
    pub(crate) fn replicate(&self, epoch: LeaderEpoch, piece: &Piece, batches: &[(Header, &[u8])]) -> bool {
        let Piece { mut from, high_watermark, start, ref marks, cleaning } = *piece;
        let applied = self.following(epoch, |log| {
            // Records can be deleted up to the middle of a batch. A log that begins there needs the whole of it.
            if let Some((first, _)) = batches.first()
                && first.base_offset < from
                && [log.start(), log.end()] == [from; 2]
            {
                from = first.base_offset;
                log.reset(log.beginning_at(from));
            }
            let ascending = batches.iter().try_fold((from, log.last_epoch()), |(end, last_epoch), (header, _)| {
                let fits = header.base_offset >= end
                    && Some(header.leader_epoch) >= last_epoch
                    && header.leader_epoch <= epoch;
                fits.then(|| (header.end_offset(), Some(header.leader_epoch)))
            });
            if log.end() != from || ascending.is_none() {
                return false;
            }
            let mut marks = marks.iter().peekable();
            for (header, bytes) in batches {
                while let Some(mark) = marks.next_if(|mark| mark.offset < header.end_offset()) {
                    log.mark(mark.time);
                }
                log.append(header, bytes);
            }
            log.raise_high_watermark(high_watermark);
            log.trim(start);
            if let Some(Cleaning { goal, forgotten }) = cleaning {
                log.set_goal(goal);
                forgotten.into_iter().for_each(|id| log.forget_producers(id));
            }
            true
        });
        applied.unwrap_or(true)
    }

    /// The leader's `diverged` epoch ends at `end`.
    pub(crate) async fn truncate(&self, epoch: LeaderEpoch, diverged: LeaderEpoch, end: Offset) {
        let Some(own_end) = self.following(epoch, |log| log.end_of_epoch(diverged).1) else { return };
        let cut = self.log.cut_at(end.min(own_end)).await;
        self.following(epoch, |log| {
            if cut.offset() < log.high_watermark() {
                tracing::warn!("partition {} loses committed records from offset {} on", self.id, cut.offset());
            }
            tracing::debug!("partition {} is truncated to offset {}", self.id, cut.offset());
            log.truncate(cut);
        });
    }

    pub(crate) fn restart(&self, epoch: LeaderEpoch, beginning: Beginning) {
        tracing::debug!("partition {} begins again at offset {}", self.id, beginning.start);
        self.following(epoch, |log| log.reset(beginning));
    }
}
