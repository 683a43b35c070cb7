//! Whether the log and the snapshot fit together. openraft and the image take that for granted.

use std::io::{self, ErrorKind};

use sortie_metadata::Image;

use super::log::State;
use super::stored::{Payload, Position, Snapshot};

/// No real term or index gets this far, so none can overflow.
const LARGEST: u64 = 1 << 62;

/// Brings `image`, which starts as the snapshot's, up to the log's last entry, or as near to that as it can.
pub(super) fn replay(log: &State, snapshot: &Snapshot, image: &mut Image) -> io::Result<()> {
    let index = |position: Option<Position>| position.map(|position| position.index);
    require(index(log.purged) <= index(snapshot.applied), "raft/snapshot is missing or out of date")?;
    let is_possible = |position: &Position| position.index < LARGEST && position.term < LARGEST;
    require(
        snapshot.image.is_possible()
            && snapshot.members.are_possible()
            && snapshot.applied.iter().all(is_possible)
            && snapshot.members_since <= snapshot.applied
            && index(snapshot.members_since) <= index(snapshot.applied),
        "raft/snapshot holds impossible metadata",
    )?;
    let positions = log.purged.iter().chain(log.entries.values().map(|(position, _)| position));
    require(positions.clone().is_sorted(), "the entries of raft/log are out of order")?;
    // A leader's vote is stored before anything that it sends. Only the first entry, of term 0, has no leader.
    let vote = log.vote.map(|vote| (vote.term, vote.candidate));
    let is_voted_for = |position: &Position| position.term == 0 || Some((position.term, position.leader)) <= vote;
    require(
        positions.chain(&snapshot.applied).all(is_voted_for) && vote.is_none_or(|(term, _)| term < LARGEST),
        "raft/log holds an impossible vote",
    )?;
    let mut last = log.purged;
    for (position, payload) in log.entries.values() {
        let is_new = Some(position.index) > index(snapshot.applied);
        // A crash can keep a snapshot from the leader, and undo the purge of the entries that it replaces.
        if is_new && index(last) <= index(snapshot.applied) {
            last = snapshot.applied;
        }
        let follows = !is_new || position.index == index(last).map_or(0, |last| last + 1);
        let fits = match payload {
            Payload::Change(change) if is_new => image.commit_if_possible(change),
            Payload::Members(members) => members.are_possible(),
            _ => true,
        };
        require(
            is_possible(position) && follows && fits,
            &format!("entry {} of raft/log is impossible", position.index),
        )?;
        last = Some(*position);
    }
    Ok(())
}

fn require(holds: bool, otherwise: &str) -> io::Result<()> {
    if holds { Ok(()) } else { Err(io::Error::new(ErrorKind::InvalidData, otherwise)) }
}
