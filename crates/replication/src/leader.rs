//! One leader epoch of one partition, as its leader sees it.

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch};

/// What the controller has committed.
#[derive(Clone, Copy)]
pub struct Assignment<'a> {
    pub epoch: PartitionEpoch,
    pub replicas: &'a [BrokerId],
    pub isr: &'a [BrokerId],
    pub min_insync: usize,
}

/// What a replica has durably removed from its log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cleaned {
    pub start: Offset,
    pub compacted_to: Offset,
}

pub struct Leader {
    me: BrokerId,
    epoch: LeaderEpoch,
    /// The end of the log when this epoch began.
    epoch_start: Offset,
    high_watermark: Offset,
    /// What the leader's own disk has.
    stored: Offset,
    cleaned: Cleaned,
    partition_epoch: PartitionEpoch,
    min_insync: usize,
    followers: SmallVec<[Follower; 2]>,
    /// It stands until the partition epoch moves, because until then nothing proves that it will not apply (R8).
    proposal: Option<Box<Proposal>>,
}

struct Follower {
    id: BrokerId,
    in_isr: bool,
    /// What it has durably, while it follows at this epoch.
    stored: Option<Offset>,
    /// As it last said in this epoch.
    cleaned: Cleaned,
    /// The end of the log at an earlier review, and how many reviews ago that was.
    target: (Offset, u32),
    /// How many reviews ago the log ended at an offset that the follower has since reached.
    lag: u32,
    /// It lags, and has reported nothing since. Below the minimum the high watermark stops at what such a follower has,
    /// so without this it would rejoin the ISR as soon as it was dropped.
    stalled: bool,
}

/// A change of the ISR to ask the controller for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Proposal {
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    pub isr: SmallVec<[BrokerId; 4]>,
    /// The process whose progress earned the addition. The controller refuses it if the node has restarted since (R10).
    pub added: Option<(BrokerId, BrokerEpoch)>,
}

impl Leader {
    /// `high_watermark` is the last that this replica heard of, and `end` is the end of its log.
    pub fn new(me: BrokerId, epoch: LeaderEpoch, high_watermark: Offset, end: Offset, assignment: Assignment) -> Self {
        let mut leader = Self {
            me,
            epoch,
            epoch_start: end,
            high_watermark,
            stored: Offset(0),
            cleaned: Cleaned::default(),
            partition_epoch: assignment.epoch,
            min_insync: assignment.min_insync,
            followers: SmallVec::new(),
            proposal: None,
        };
        leader.assign(assignment);
        leader
    }

    pub fn assign(&mut self, Assignment { epoch, replicas, isr, min_insync }: Assignment) {
        self.proposal.take_if(|proposal| proposal.partition_epoch != epoch);
        (self.partition_epoch, self.min_insync) = (epoch, min_insync);
        self.followers.retain(|follower| replicas.contains(&follower.id));
        let me = self.me;
        for &id in replicas.iter().filter(|&&id| id != me) {
            let in_isr = isr.contains(&id);
            let (stored, cleaned, lag, stalled) = Default::default();
            let fresh = Follower { id, in_isr, stored, cleaned, target: (self.epoch_start, 0), lag, stalled };
            match self.follower(id) {
                Some(known) if in_isr && !known.in_isr => {
                    *known = Follower { stored: known.stored, cleaned: known.cleaned, ..fresh }
                }
                Some(known) => known.in_isr = in_isr,
                None => self.followers.push(fresh),
            }
        }
        self.advance();
    }

    pub fn epoch(&self) -> LeaderEpoch {
        self.epoch
    }

    pub fn high_watermark(&self) -> Offset {
        self.high_watermark
    }

    /// Until this holds, an earlier leader may have shown a higher high watermark than ours (R6).
    pub fn is_settled(&self) -> bool {
        self.high_watermark >= self.epoch_start
    }

    pub fn has_min_insync(&self) -> bool {
        1 + self.followers.iter().filter(|follower| follower.in_isr).count() >= self.min_insync
    }

    pub fn has_followers(&self) -> bool {
        !self.followers.is_empty()
    }

    pub fn has_follower(&self, id: BrokerId) -> bool {
        self.followers.iter().any(|follower| follower.id == id)
    }

    /// The followers that the controller may think are in sync: those in the ISR and one proposed for it (R7).
    pub fn electable_followers(&self) -> impl Iterator<Item = BrokerId> {
        self.electable().map(|follower| follower.id)
    }

    fn electable(&self) -> impl Iterator<Item = &Follower> {
        let added = self.proposal.as_ref().and_then(|proposal| proposal.added).map(|(id, _)| id);
        self.followers.iter().filter(move |follower| follower.in_isr || Some(follower.id) == added)
    }

    pub fn proposal(&self) -> Option<&Proposal> {
        self.proposal.as_deref()
    }

    pub fn leader_stored(&mut self, stored: Offset) {
        self.stored = stored;
        self.advance();
    }

    /// A follower whose log is known to be a prefix of ours has this much durably; `None` when it stops following.
    pub fn follower_stored(&mut self, id: BrokerId, stored: Option<Offset>) {
        if let Some(follower) = self.follower(id) {
            (follower.stored, follower.stalled) = (stored, false);
            self.advance();
        }
    }

    /// Of any replica, the leader included. True if that is news.
    pub fn note_cleaned(&mut self, id: BrokerId, cleaned: Cleaned) -> bool {
        let known = if id == self.me { Some(&mut self.cleaned) } else { self.follower(id).map(|it| &mut it.cleaned) };
        known.is_some_and(|known| std::mem::replace(known, cleaned) != cleaned)
    }

    /// No replica that can be elected starts before this (K1). `None` below the minimum, when others can be too.
    pub fn low_watermark(&self) -> Option<Offset> {
        let starts = self.electable().map(|follower| follower.cleaned.start);
        self.has_min_insync().then(|| starts.fold(self.cleaned.start, Ord::min))
    }

    /// An earlier leader may have moved the start further on some follower than it did here.
    pub fn highest_start(&self) -> Offset {
        self.followers.iter().map(|follower| follower.cleaned.start).fold(self.cleaned.start, Ord::max)
    }

    /// While it follows at this epoch.
    pub fn stored_by(&self, id: BrokerId) -> Option<Offset> {
        self.followers.iter().find(|follower| follower.id == id)?.stored
    }

    /// Every replica has compacted this far, in sync or not (K3).
    pub fn compacted_everywhere(&self) -> Offset {
        self.followers.iter().map(|follower| follower.cleaned.compacted_to).fold(self.cleaned.compacted_to, Ord::min)
    }

    fn follower(&mut self, id: BrokerId) -> Option<&mut Follower> {
        self.followers.iter_mut().find(|follower| follower.id == id)
    }

    /// Below the minimum the high watermark stands still, so that those who drop out then still hold all that is
    /// committed and can be elected (R11).
    fn advance(&mut self) {
        let everywhere = self.electable().try_fold(self.stored, |least, follower| Some(least.min(follower.stored?)));
        if let Some(everywhere) = everywhere.filter(|&offset| offset > self.high_watermark && self.has_min_insync()) {
            self.high_watermark = everywhere;
        }
    }

    /// Proposes to add a follower that holds all that any leader can have committed (R9), and nothing that was deleted
    /// (K1). `eligible` gives the epoch of its process if that may join. True if there is a new proposal.
    pub fn propose_addition(&mut self, eligible: impl Fn(BrokerId) -> Option<BrokerEpoch>) -> bool {
        let needed = Some(self.high_watermark.max(self.epoch_start));
        let mut ready = self.followers.iter().filter(|follower| {
            !follower.in_isr
                && !follower.stalled
                && follower.stored >= needed
                && follower.cleaned.start >= self.cleaned.start
        });
        if self.proposal.is_some() {
            return false;
        }
        let Some(added) = ready.find_map(|follower| Some((follower.id, eligible(follower.id)?))) else { return false };
        self.propose(Some(added), |follower| follower.in_isr || follower.id == added.0)
    }

    /// Call this at a steady pace, with the end of the log. Proposes to drop the followers that are more than
    /// `patience` reviews behind. Counting reviews and not time means that a pause of our own blames nobody else.
    /// True if there is a new proposal.
    pub fn review(&mut self, end: Offset, patience: u32) -> bool {
        for follower in &mut self.followers {
            let (target, age) = follower.target;
            (follower.lag, follower.target) = match follower.stored {
                Some(stored) if stored >= end => (0, (end, 0)),
                Some(stored) if stored >= target => (age.saturating_add(1), (end, 0)),
                _ => (follower.lag.saturating_add(1), (target, age.saturating_add(1))),
            };
            follower.stalled = follower.lag > patience;
        }
        let lagging = self.followers.iter().any(|follower| follower.in_isr && follower.lag > patience);
        lagging && self.proposal.is_none() && self.propose(None, |follower| follower.in_isr && follower.lag <= patience)
    }

    fn propose(&mut self, added: Option<(BrokerId, BrokerEpoch)>, belongs: impl Fn(&&Follower) -> bool) -> bool {
        let isr =
            [self.me].into_iter().chain(self.followers.iter().filter(belongs).map(|follower| follower.id)).collect();
        self.proposal =
            Some(Box::new(Proposal { leader_epoch: self.epoch, partition_epoch: self.partition_epoch, isr, added }));
        true
    }
}
