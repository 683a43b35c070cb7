//! Which disks take part in the metadata log, and which of them vote.
//!
//! A member is a disk and not a node id, so a node that comes back empty has no say until it has learned the log (C2).

use std::collections::BTreeSet;

use sortie_metadata::{DiskId, Image};

#[derive(Clone, Debug, Default)]
pub struct Quorum {
    pub voters: BTreeSet<DiskId>,
    /// Voters and learners.
    pub members: BTreeSet<DiskId>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum QuorumStep {
    AddLearners(BTreeSet<DiskId>),
    SetVoters(BTreeSet<DiskId>),
    RemoveLearners(BTreeSet<DiskId>),
}

/// Always odd: one voter more than that survives no more failures, and is one more that can fail.
pub fn voter_count(nodes: usize, wanted: usize) -> usize {
    nodes.min(wanted).saturating_sub(1) | 1
}

impl Quorum {
    /// `applicants` want to learn the log, so that they can register.
    pub fn next_step(&self, image: &Image, applicants: &BTreeSet<DiskId>, wanted: usize) -> Option<QuorumStep> {
        image.cluster_id()?;
        let registered: BTreeSet<_> = image.brokers().map(|broker| broker.disk).collect();
        let missing = &(&registered | applicants) - &self.members;
        if !missing.is_empty() {
            return Some(QuorumStep::AddLearners(missing));
        }
        // A node registers only once it has caught up, so an active one is fit to vote.
        let fit = image.brokers().filter(|broker| broker.is_active() && !self.voters.contains(&broker.disk));
        let (kept, replaced) = (&self.voters & &registered, &self.voters - &registered);
        let candidates: Vec<_> = kept.into_iter().chain(fit.map(|broker| broker.disk)).collect();
        let count = voter_count(candidates.len(), wanted).max(self.voters.len());
        let voters: BTreeSet<_> = candidates.into_iter().chain(replaced).take(count).collect();
        if voters != self.voters {
            return Some(QuorumStep::SetVoters(voters));
        }
        let unused = &(&(&self.members - &self.voters) - &registered) - applicants;
        (!unused.is_empty()).then_some(QuorumStep::RemoveLearners(unused))
    }
}
