//! What the two sides say. A frame holds any number of messages, in postcard: add variants only at the end, and send
//! them only once the cluster version allows.

use std::io::{self, ErrorKind};

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sortie_host::Output;
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionId, ProducerId};
use sortie_replication::Cleaned;
use sortie_storage::{Beginning, Goal, Loan, Mark};

/// Only a peer that has proved the secret gets this far, and one batch can be as large as a client's request.
pub(crate) const MAX_FRAME: usize = i32::MAX as usize;

/// A *slot* is the follower's number for one request to follow. It is never used again, so whatever arrives late for
/// an earlier request is simply not recognised.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToLeader {
    /// The first message.
    Hello {
        follower: BrokerId,
        epoch: BrokerEpoch,
    },
    Follow {
        slot: u64,
        partition: PartitionId,
        position: Position,
    },
    Unfollow {
        slot: u64,
    },
    Stored {
        slot: u64,
        offset: Offset,
    },
    Cleaned {
        slot: u64,
        cleaned: Cleaned,
    },
    /// Comes after an `Unfollow` for each partition that had stopped following when that `Ping` arrived.
    Pong(u64),
    /// Instead of `Hello`, and to any replica. The one answer is a `Loan` and then its batches.
    Borrow {
        partition: PartitionId,
        from: Offset,
        max_bytes: usize,
    },
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Position {
    /// The leader epoch that the follower knows of.
    pub epoch: LeaderEpoch,
    pub end: Offset,
    /// Of its last batch.
    pub last_epoch: Option<LeaderEpoch>,
    pub stored: Offset,
    pub cleaned: Cleaned,
}

/// What goes with a run of batches. The offsets are the leader's.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Piece {
    pub from: Offset,
    pub high_watermark: Offset,
    pub start: Offset,
    pub marks: SmallVec<[Mark; 1]>,
    /// Only when it has changed.
    pub cleaning: Option<Cleaning>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Cleaning {
    pub goal: Goal,
    /// The highest producer id that has expired, and whose batches compaction may therefore have removed.
    pub forgotten: Option<ProducerId>,
}

/// All but `Records` and `Ping` end the slot, and the follower asks again.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum ToFollower {
    /// Followed by `size` bytes of whole batches.
    Records {
        slot: u64,
        piece: Piece,
        size: usize,
    },
    Diverged {
        slot: u64,
        epoch: LeaderEpoch,
        end: Offset,
    },
    Restart {
        slot: u64,
        beginning: Box<Beginning>,
    },
    Ping(u64),
}

/// Each type that either side decodes.
pub fn list_messages(catalogue: &mut impl sortie_cluster::Catalogue) {
    catalogue.add::<ToLeader>();
    catalogue.add::<ToFollower>();
    catalogue.add::<Loan>();
}

pub(crate) fn put(output: &mut Output, message: &impl Serialize) {
    postcard::to_io(message, output.bytes()).expect("our own types serialise");
}

pub(crate) fn take<T: DeserializeOwned>(frame: &mut &[u8]) -> io::Result<T> {
    let (message, rest) =
        postcard::take_from_bytes(frame).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))?;
    *frame = rest;
    Ok(message)
}

/// Sends the messages collected in `open` as one frame.
pub(super) fn close_frame(open: &mut Output, output: &mut Output) {
    if !open.is_empty() {
        output.framed(|output| output.append(open));
    }
}
