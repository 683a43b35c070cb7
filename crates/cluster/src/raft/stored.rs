//! What goes on disk, in types of our own, so that a new release of openraft cannot change the format.

use std::collections::BTreeSet;
use std::sync::Arc;

use openraft::impls::leader_id_adv::LeaderId;
use openraft::type_config::alias::{EntryOf, LogIdOf, MembershipOf};
use openraft::{Entry, EntryPayload, LogId, Membership};
use serde::{Deserialize, Serialize};
use sortie_metadata::{Change, DiskId, Image};

use super::{Proposal, Types};

/// One change to the log.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Step {
    Vote(Ballot),
    Append(Position, Payload),
    /// Drops the entries from this index on.
    Truncate(u64),
    /// Drops the entries up to and including this one, which the snapshot covers.
    Purge(Position),
    Committed(Option<Position>),
    /// Ends a write, with its number. The count goes on when the file is replaced.
    Written(u64),
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct Snapshot {
    pub(super) applied: Option<Position>,
    pub(super) members_since: Option<Position>,
    pub(super) members: Members,
    pub(super) image: Arc<Image>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Ballot {
    pub(super) term: u64,
    pub(super) candidate: DiskId,
    /// A majority has granted it.
    pub(super) committed: bool,
}

/// Ordered as in a log.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd, Serialize, Deserialize)]
pub(super) struct Position {
    pub(super) term: u64,
    pub(super) leader: DiskId,
    pub(super) index: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) enum Payload {
    Blank,
    Change(Arc<Change>),
    Members(Members),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(super) struct Members {
    /// Two sets while the voters are changing.
    voters: Vec<BTreeSet<DiskId>>,
    all: BTreeSet<DiskId>,
}

impl Members {
    pub(super) fn only(voter: DiskId) -> Self {
        Self { voters: vec![[voter].into()], all: [voter].into() }
    }

    pub(super) fn are_possible(&self) -> bool {
        self.voters.iter().all(|voters| !voters.is_empty() && voters.is_subset(&self.all))
            && self.voters.is_empty() == self.all.is_empty()
    }
}

impl From<&super::Vote> for Ballot {
    fn from(vote: &super::Vote) -> Self {
        Self { term: vote.leader_id.term, candidate: vote.leader_id.node_id, committed: vote.committed }
    }
}

impl From<Ballot> for super::Vote {
    fn from(Ballot { term, candidate, committed }: Ballot) -> Self {
        Self { leader_id: LeaderId { term, node_id: candidate }, committed }
    }
}

impl From<LogIdOf<Types>> for Position {
    fn from(id: LogIdOf<Types>) -> Self {
        Self { term: id.leader_id.term, leader: id.leader_id.node_id, index: id.index }
    }
}

impl From<Position> for LogIdOf<Types> {
    fn from(Position { term, leader, index }: Position) -> Self {
        LogId::new(LeaderId { term, node_id: leader }, index)
    }
}

impl From<&MembershipOf<Types>> for Members {
    fn from(membership: &MembershipOf<Types>) -> Self {
        Self { voters: membership.get_joint_config().clone(), all: membership.nodes().map(|(&id, _)| id).collect() }
    }
}

impl From<&Members> for MembershipOf<Types> {
    fn from(members: &Members) -> Self {
        Membership::new_with_defaults(members.voters.clone(), members.all.iter().copied())
    }
}

impl From<EntryOf<Types>> for Step {
    fn from(entry: EntryOf<Types>) -> Self {
        let payload = match entry.payload {
            EntryPayload::Blank => Payload::Blank,
            EntryPayload::Normal(Proposal(change)) => Payload::Change(change),
            EntryPayload::Membership(membership) => Payload::Members((&membership).into()),
        };
        Self::Append(entry.log_id.into(), payload)
    }
}

impl Payload {
    pub(super) fn at(&self, position: Position) -> EntryOf<Types> {
        let payload = match self {
            Self::Blank => EntryPayload::Blank,
            Self::Change(change) => EntryPayload::Normal(Proposal(change.clone())),
            Self::Members(members) => EntryPayload::Membership(members.into()),
        };
        Entry { log_id: position.into(), payload }
    }
}
