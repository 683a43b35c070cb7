//! Rebuilds a machine from its log, a piece at a time and off the network threads.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::{Host, Queue};
use sortie_protocol::batch::{self, BatchError, Marker};
use sortie_protocol::{ApiError, LeaderEpoch, Offset};
use sortie_replica::Partition;

use super::{Machine, Malformed};

/// A node may load all of a topic's partitions at once.
const PIECE_BYTES: usize = 256 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum LoadError {
    #[error(transparent)]
    Log(#[from] ApiError),
    #[error(transparent)]
    Batch(#[from] BatchError),
    #[error("the batch at offset {0} does not match its CRC")]
    Crc(Offset),
    #[error("at offset {0}, {1}")]
    Record(Offset, Malformed),
}

/// Waits for the whole log to commit and reads all of it, since a new leader's high watermark may lag what the last
/// one acknowledged (T8). Returns the end.
pub(super) async fn load<M: Machine>(
    host: &Host,
    partition: &Arc<Partition>,
    epoch: LeaderEpoch,
    mut machine: M,
) -> Result<(M, Offset), LoadError> {
    let bounds = partition.bounds(Some(epoch))?;
    partition.committed(epoch, bounds.end).await?;
    let mut next = bounds.start;
    while next < bounds.end {
        let piece = partition.read_batches(epoch, next, PIECE_BYTES).await?;
        let rest = next..bounds.end;
        let replaying =
            host.blocking(Queue::Compute, move |_| replay(&mut machine, &piece, rest).map(|next| (machine, next)));
        (machine, next) = replaying.await?;
    }
    Ok((machine, bounds.end))
}

/// Takes what a read of the `rest` of the log gave, and returns where to read next. Compaction leaves gaps anywhere,
/// batches with no records, and perhaps nothing at all before the end.
pub(crate) fn replay(machine: &mut impl Machine, batches: &[u8], rest: Range<Offset>) -> Result<Offset, LoadError> {
    let mut next = rest.end;
    for batch in batch::split(batches) {
        let (header, bytes) = batch?;
        if !batch::crc_matches(bytes) {
            return Err(LoadError::Crc(header.base_offset));
        }
        next = header.end_offset();
        if header.record_count == 0 {
            continue;
        }
        let producer = header.producer.filter(|_| header.is_transactional());
        let mut outcome = Ok(());
        batch::for_each_record(bytes, |record| {
            if rest.contains(&record.offset) {
                let key = record.key.unwrap_or_default();
                let replayed = match producer {
                    None => machine.replay(key, record.value),
                    Some(_) if header.is_control() => {
                        Marker::parse(&header, bytes).ok_or(Malformed).and_then(|marker| machine.replay_marker(marker))
                    }
                    Some(producer) => machine.replay_pending(producer.id, key, record.value),
                };
                outcome = replayed.map_err(|cause| LoadError::Record(record.offset, cause));
            }
            if outcome.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })?;
        outcome?;
    }
    Ok(next)
}
