//! What a member owns, and how that comes to be its target: it first gives up what is no longer its own, then enters
//! the target's epoch, and takes each new partition once the last owner has let go of it.

use std::collections::{BTreeMap, BTreeSet};

use sortie_protocol::{PartitionId, TopicId};

/// The epoch of a static member that has stopped, and whose partitions wait for its return.
pub(super) const AWAY: i32 = -2;

/// Each with the epoch in which the member got it (KIP-1251).
pub(super) type Partitions = BTreeMap<PartitionId, i32>;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(in crate::group) struct Holding {
    pub epoch: i32,
    /// The member is still in this one if it missed our last answer.
    pub previous_epoch: i32,
    pub stage: Stage,
    pub assigned: Partitions,
    /// It has been told to give these up, and has not yet said that it has.
    pub revoking: Partitions,
}

/// With the numbers that Kafka stores.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(in crate::group) enum Stage {
    #[default]
    Settled = 0,
    Revoking = 1,
    /// For partitions that others still own.
    Waiting = 2,
}

/// What a step depends on.
pub(super) struct Outlook<'a> {
    pub epoch: i32,
    pub target: &'a [PartitionId],
    /// The target may be older than the member's subscription, or than the deletion of a topic.
    pub wants: &'a dyn Fn(TopicId) -> bool,
    pub is_owned: &'a dyn Fn(PartitionId) -> bool,
    /// What the member says that it owns, if it says.
    pub reported: Option<&'a BTreeSet<PartitionId>>,
    pub resubscribed: bool,
}

impl Outlook<'_> {
    fn may_still_own(&self, partitions: &Partitions) -> bool {
        partitions.keys().any(|partition| self.reported.is_none_or(|reported| reported.contains(partition)))
    }
}

impl Holding {
    pub(super) fn partitions(&self) -> impl Iterator<Item = PartitionId> {
        self.assigned.keys().chain(self.revoking.keys()).copied()
    }

    /// The epoch since which it has owned the partition, if it does.
    pub(super) fn since(&self, partition: PartitionId) -> Option<i32> {
        self.assigned.get(&partition).or(self.revoking.get(&partition)).copied()
    }

    /// The next step, if there is one to take.
    pub(super) fn advance(&self, outlook: &Outlook) -> Option<Self> {
        let must_stay = match self.stage {
            Stage::Settled => self.epoch == outlook.epoch,
            Stage::Revoking => outlook.may_still_own(&self.revoking),
            Stage::Waiting => false,
        };
        let next = match must_stay {
            true if outlook.resubscribed => self.without_unwanted(outlook)?,
            true => return None,
            false => self.towards_target(outlook),
        };
        Some(next).filter(|next| !next.is_like(self))
    }

    /// A step that would change only the previous epoch is none.
    fn is_like(&self, other: &Self) -> bool {
        (self.epoch, self.stage, &self.assigned, &self.revoking)
            == (other.epoch, other.stage, &other.assigned, &other.revoking)
    }

    fn without_unwanted(&self, outlook: &Outlook) -> Option<Self> {
        let (assigned, mut revoking) = self.split(|partition| (outlook.wants)(partition.topic));
        if revoking.is_empty() {
            return None;
        }
        revoking.extend(&self.revoking);
        let next = Self { previous_epoch: self.epoch, assigned, ..self.clone() };
        Some(if outlook.may_still_own(&revoking) { Self { stage: Stage::Revoking, revoking, ..next } } else { next })
    }

    /// What it was to give up before, it has.
    fn towards_target(&self, outlook: &Outlook) -> Self {
        let runs = outlook.target.chunk_by(|a, b| a.topic == b.topic);
        let target = Vec::from_iter(runs.filter(|run| (outlook.wants)(run[0].topic)).flatten().copied());
        let (mut assigned, revoking) = self.split(|partition| target.binary_search(&partition).is_ok());
        let previous_epoch = self.epoch;
        if outlook.may_still_own(&revoking) {
            return Self { epoch: self.epoch, previous_epoch, stage: Stage::Revoking, assigned, revoking };
        }
        let mut stage = Stage::Settled;
        for partition in target {
            if self.since(partition).is_none() && (outlook.is_owned)(partition) {
                stage = Stage::Waiting;
            } else {
                assigned.entry(partition).or_insert(outlook.epoch);
            }
        }
        Self { epoch: outlook.epoch, previous_epoch, stage, assigned, revoking: Partitions::new() }
    }

    fn split(&self, keep: impl Fn(PartitionId) -> bool) -> (Partitions, Partitions) {
        self.assigned.iter().partition(|&(&partition, _)| keep(partition))
    }
}
