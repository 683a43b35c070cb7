//! Who leads a partition.
//!
//! Members of the ISR and the ELR hold all that is committed, so any of them may lead. Two cases need a look at the
//! logs themselves: the only candidates have crashed, or there is no candidate left (R12).

use serde::{Deserialize, Serialize};
use sortie_config::TopicConfig;
use sortie_metadata::{BrokerIds, Image, Partition, Record, Topic};
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, Offset, PartitionEpoch, PartitionId};

use crate::{Decision, Notice};

/// The greater log has the later last epoch, or else is the longer. An empty one is the least.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct LogEnd {
    pub last_epoch: Option<LeaderEpoch>,
    pub offset: Offset,
    /// Breaks a tie, so that deleted records stay deleted (K1).
    pub start: Offset,
}

/// The logs that must be compared before a partition can have a leader.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Comparison {
    pub partition: PartitionId,
    /// Each must answer, from the process with this epoch.
    pub candidates: Vec<(BrokerId, BrokerEpoch)>,
    epoch: PartitionEpoch,
    kind: Kind,
    /// What may be lost if a candidate declines to answer.
    licence: Licence,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Licence {
    Nothing,
    /// The topic allows unclean elections, so another candidate may lead.
    Topic,
    /// Even that candidate may lead, as an empty log.
    Operator,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Kind {
    /// A crash may hide an old copy of a disk or a damaged last round, but hardly on two disks at once.
    Crashed,
    /// One member of the ELR is up, and has crashed. It leads unless another replica shows that it may be an old copy.
    Witnessed,
    /// Whatever has survived is on one of the replicas.
    AllReplicas,
    /// The best log may be on a node that is down.
    Unclean,
    /// The same, but an operator has asked for it.
    Demanded,
}

impl Comparison {
    /// `None` if the partition has a leader, or has to wait for a node to return.
    pub(crate) fn needed(image: &Image, defaults: &TopicConfig, id: PartitionId) -> Option<Self> {
        let comparison = Self::demanded(image, id)?;
        let allows_unclean = defaults.with_accepted(&image.topic(id.topic)?.overrides).unclean_leader_election;
        let kind = match comparison.kind {
            Kind::Demanded if allows_unclean => Kind::Unclean,
            Kind::Demanded => comparison.claimant(image).map(|_| Kind::Witnessed)?,
            kind => kind,
        };
        Some(Self { kind, licence: if allows_unclean { Licence::Topic } else { Licence::Nothing }, ..comparison })
    }

    /// For an election that may be unclean, whatever the topic's settings. `None` if there is a leader, or no replica
    /// is up.
    pub fn demanded(image: &Image, id: PartitionId) -> Option<Self> {
        let topic = image.topic(id.topic)?;
        let partition = topic.partition(id.index).filter(|partition| partition.leader.is_none())?;
        let active = partition.replicas.iter().filter_map(|&replica| image.broker(replica)).filter(|b| b.is_active());
        let active: Vec<_> = active.map(|broker| (broker.id, broker.epoch)).collect();
        let eligible: Vec<_> = active.iter().copied().filter(|(id, _)| partition.elr.contains(id)).collect();
        let (kind, candidates) = if eligible.len() >= 2 {
            (Kind::Crashed, eligible)
        } else if active.len() == partition.replicas.len() {
            (Kind::AllReplicas, active)
        } else if !active.is_empty() {
            (Kind::Demanded, active)
        } else {
            return None;
        };
        Some(Self { partition: id, candidates, epoch: partition.epoch, kind, licence: Licence::Operator })
    }

    /// The member of the ELR that leads if no other candidate has a greater log.
    fn claimant(&self, image: &Image) -> Option<BrokerId> {
        let partition = image.partition(self.partition).filter(|_| self.candidates.len() >= 2)?;
        let mut candidates = self.candidates.iter().map(|&(id, _)| id);
        candidates.find(|id| partition.elr.contains(id) && !partition.torn.contains(id))
    }
}

impl Decision<'_> {
    /// Elects the best log, unless anything has changed since they were asked for. `ends` is in the candidates' order.
    ///
    /// A candidate that declines may have records that no log shows. So it vouches for no other, and the best of the
    /// rest need not be the best of all.
    pub fn elect_by_logs(&mut self, comparison: &Comparison, ends: &[Option<LogEnd>]) {
        let id = comparison.partition;
        let current = match comparison.licence {
            Licence::Operator => Comparison::demanded(&self.image, id),
            Licence::Nothing | Licence::Topic => Comparison::needed(&self.image, &self.topic_defaults(), id),
        };
        if current.as_ref() != Some(comparison) {
            return;
        }
        let claimant = comparison.claimant(&self.image).filter(|_| comparison.kind != Kind::Crashed);
        // The last of equals wins, so going backwards favours the preferred replica.
        let candidates = comparison.candidates.iter().map(|&(id, _)| id).zip(ends).rev();
        let best = candidates
            .max_by_key(|&(id, end)| end.map(|end| (end.last_epoch, end.offset, Some(id) == claimant, end.start)));
        let (Some((leader, end)), Some(topic)) = (best, self.image.topic(id.topic)) else { return };
        let answers = ends.iter().flatten().count();
        let is_eligible = answers >= 2 && (comparison.kind == Kind::Crashed || Some(leader) == claimant);
        let is_best_of_all = comparison.kind == Kind::AllReplicas && answers == comparison.candidates.len();
        if !is_eligible && !is_best_of_all {
            if comparison.licence == Licence::Nothing || (comparison.licence == Licence::Topic && end.is_none()) {
                return;
            }
            let name = format!("{}-{}", topic.name, id.index);
            let line = format!("unclean election of node {leader} for {name}: acknowledged records may be lost");
            self.notices.push(Notice::Warning(line));
        }
        self.revise(id, |_, topic, partition| {
            if !is_eligible {
                // The others are about to cut their logs to this one.
                partition.elr.clear();
            }
            lead(topic, partition, leader);
        });
    }

    /// Gives each partition back to its first replica, if that is in sync.
    pub fn elect_preferred(&mut self, partitions: &[PartitionId]) {
        let before = self.record_count();
        for &id in partitions {
            self.revise(id, |image, topic, partition| {
                if preferred_can_return(image, partition) {
                    lead(topic, partition, partition.replicas[0]);
                }
            });
        }
        if let moved @ 1.. = self.record_count() - before {
            self.notices.push(Notice::Info(format!("partitions given back to their preferred leaders: {moved}")));
        }
    }

    /// Lets a leader that has truncated its log begin a new epoch.
    pub fn end_leader_epoch(&mut self, id: PartitionId, epoch: LeaderEpoch) {
        self.revise(id, |_, topic, partition| {
            if let Some(leader) = partition.leader.filter(|_| partition.leader_epoch == epoch) {
                lead(topic, partition, leader);
            }
        });
    }

    /// Records what `edit` makes of the partition, if that is anything new, under a new partition epoch.
    pub(crate) fn revise(&mut self, id: PartitionId, edit: impl FnOnce(&Image, &Topic, &mut Partition)) {
        let Some(topic) = self.image.topic(id.topic) else { return };
        let Some(old) = topic.partition(id.index) else { return };
        let mut new = old.clone();
        edit(&self.image, topic, &mut new);
        if new != *old {
            new.epoch = old.epoch + 1;
            if new.leader != old.leader {
                new.leader_epoch = old.leader_epoch + 1;
            }
            self.record(Record::SetPartition(id, new));
        }
    }
}

pub(crate) fn preferred_can_return(image: &Image, partition: &Partition) -> bool {
    let preferred = partition.replicas[0];
    partition.leader != Some(preferred) && partition.isr.contains(&preferred) && image.is_active(preferred)
}

/// Fills a vacancy where the metadata alone shows a safe candidate.
pub(crate) fn elect(image: &Image, topic: &Topic, partition: &mut Partition) {
    if partition.leader.is_some() {
        return;
    }
    let Partition { replicas, isr, elr, unverified, .. } = &*partition;
    let active = || replicas.iter().copied().filter(|&replica| image.is_active(replica));
    let candidate = active()
        .find(|replica| isr.contains(replica))
        // A node that is shutting down still beats a replica that has fallen behind.
        .or_else(|| isr.first().copied())
        .or_else(|| {
            active().find(|replica| elr.contains(replica) && (!unverified.contains(replica) || elr.len() == 1))
        });
    if let Some(leader) = candidate {
        lead(topic, partition, leader);
    }
}

fn lead(topic: &Topic, partition: &mut Partition, leader: BrokerId) {
    if !partition.isr.contains(&leader) {
        set_isr(topic, partition, [leader][..].into());
    }
    partition.leader = Some(leader);
    partition.leader_epoch = partition.leader_epoch + 1;
}

/// While the ISR is below its minimum nothing more is committed, so those who leave it stay eligible (R11).
pub(crate) fn set_isr(topic: &Topic, partition: &mut Partition, isr: BrokerIds) {
    let stands_still = isr.len() < topic.min_insync_of(partition);
    let was_eligible = |replica: &BrokerId| partition.isr.contains(replica) || partition.elr.contains(replica);
    let replicas = partition.replicas.iter().copied();
    partition.elr =
        replicas.filter(|replica| stands_still && was_eligible(replica) && !isr.contains(replica)).collect();
    partition.unverified.retain(|replica| partition.elr.contains(replica));
    partition.torn.retain(|replica| partition.elr.contains(replica));
    partition.leader = partition.leader.filter(|leader| isr.contains(leader));
    partition.isr = isr;
}
