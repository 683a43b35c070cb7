//! A leader's proposals to grow or shrink its ISR (R7 to R10).

use serde::{Deserialize, Serialize};
use sortie_metadata::{BrokerIds, Partition};
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, PartitionEpoch, PartitionId};

use crate::Decision;
use crate::elections::set_isr;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct IsrChange {
    pub partition: PartitionId,
    pub leader_epoch: LeaderEpoch,
    pub partition_epoch: PartitionEpoch,
    /// The whole new ISR. An added member comes with the epoch of the process that caught up.
    pub isr: Vec<(BrokerId, BrokerEpoch)>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum IsrOutcome {
    Accepted,
    /// No copy of this proposal was applied, and none ever will be.
    Refused,
    /// The partition's epochs have moved on, perhaps through an earlier copy of this proposal.
    Stale,
    /// No answer came.
    Unknown,
}

impl Decision<'_> {
    pub fn change_isr(&mut self, change: &IsrChange) -> IsrOutcome {
        let is_current = |partition: &&Partition| {
            (partition.leader_epoch, partition.epoch) == (change.leader_epoch, change.partition_epoch)
        };
        let Some(partition) = self.image.partition(change.partition).filter(is_current) else {
            return IsrOutcome::Stale;
        };
        let proposed = |replica: &BrokerId| change.isr.iter().any(|(member, _)| member == replica);
        let isr: BrokerIds = partition.replicas.iter().copied().filter(proposed).collect();
        // A member that restarts leaves the ISR and so moves the partition's epoch. Only newcomers need checking.
        let may_belong = |&(id, epoch): &(BrokerId, BrokerEpoch)| {
            partition.isr.contains(&id) || self.image.broker(id).is_some_and(|b| b.is_active() && b.epoch == epoch)
        };
        let valid = isr.len() == change.isr.len()
            && partition.leader.is_some_and(|leader| isr.contains(&leader))
            && change.isr.iter().all(may_belong);
        self.revise(change.partition, |_, topic, partition| {
            // A refusal uses up the epoch too. Otherwise a delayed copy could succeed after the leader has rolled back.
            partition.epoch = partition.epoch + 1;
            if valid {
                set_isr(topic, partition, isr);
            }
        });
        if valid { IsrOutcome::Accepted } else { IsrOutcome::Refused }
    }
}
