//! Topics and their partitions.

use std::ops::Index;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smallvec::SmallVec;
use sortie_config::Overrides;
use sortie_protocol::{BrokerId, LeaderEpoch, PartitionEpoch, PartitionId, ProducerId, TopicId};

pub const OFFSETS_TOPIC: &str = "__consumer_offsets";
pub const TRANSACTIONS_TOPIC: &str = "__transaction_state";

/// Whether only the cluster's coordinators write to the topic with this name.
pub fn is_internal(name: &str) -> bool {
    [OFFSETS_TOPIC, TRANSACTIONS_TOPIC].contains(&name)
}

pub type BrokerIds = SmallVec<[BrokerId; 4]>;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Topic {
    pub id: TopicId,
    pub name: String,
    /// The replication factor that it wants. It has fewer replicas if it was created on a smaller cluster.
    pub replication_factor: i16,
    /// Its replicas were chosen by an operator.
    pub placed_by_hand: bool,
    pub overrides: Overrides,
    /// This and `syncs` are settled by the controller, so that nodes with different defaults agree on them.
    pub min_insync: i16,
    /// An acknowledgement means synced to disk.
    pub syncs: bool,
    /// A crash may cost a replica records that it has acknowledged.
    pub ever_unsynced: bool,
    /// Producer ids below this were issued before an earlier topic of this name was deleted, so they may arrive in
    /// mid-sequence. Zero if there was no such topic.
    pub inherited_producers: ProducerId,
    pub partitions: Partitions,
}

/// The fields of a [`Topic`] that follow from settings.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TopicSettings {
    pub overrides: Overrides,
    pub min_insync: i16,
    pub syncs: bool,
}

impl Topic {
    pub fn is_internal(&self) -> bool {
        is_internal(&self.name)
    }

    /// The size of ISR below which the partition's high watermark stands still.
    pub fn min_insync_of(&self, partition: &Partition) -> usize {
        partition.replicas.len().min(self.min_insync as usize)
    }

    pub fn partition(&self, index: i32) -> Option<&Partition> {
        self.partitions.get(usize::try_from(index).ok()?)
    }

    pub fn partitions_with_ids(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        (0..).map(|index| PartitionId { topic: self.id, index }).zip(self.partitions.iter())
    }

    pub(crate) fn set_settings(&mut self, settings: &TopicSettings) {
        (self.overrides, self.min_insync, self.syncs) =
            (settings.overrides.clone(), settings.min_insync, settings.syncs);
        // For good: nothing tells when every replica has synced what it took before.
        self.ever_unsynced |= !self.syncs;
    }

    pub(crate) fn has_settings_of(&self, other: &Self) -> bool {
        let settings = |topic: &Self| (topic.min_insync, topic.syncs, topic.ever_unsynced);
        self.overrides == other.overrides && settings(self) == settings(other)
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partition {
    /// The first is the preferred leader.
    pub replicas: BrokerIds,
    /// Holds the leader, and is empty when there is none.
    pub isr: BrokerIds,
    /// Eligible leader replicas: they left the ISR while the high watermark stood still, so they hold all that is
    /// committed (R11).
    pub elr: BrokerIds,
    /// The members of the ELR that have crashed since, and so are elected only after their logs have been compared.
    pub unverified: BrokerIds,
    /// Those of them that also dropped a torn round. Only another member of the ELR can vouch for these.
    pub torn: BrokerIds,
    pub leader: Option<BrokerId>,
    pub leader_epoch: LeaderEpoch,
    pub epoch: PartitionEpoch,
}

/// A topic's partitions by index, in chunks that successive images share.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Partitions(Vec<Arc<[Partition]>>);

const CHUNK: usize = 64;

impl Partitions {
    pub fn len(&self) -> usize {
        self.0.last().map_or(0, |last| (self.0.len() - 1) * CHUNK + last.len())
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn get(&self, index: usize) -> Option<&Partition> {
        self.0.get(index / CHUNK)?.get(index % CHUNK)
    }

    pub fn iter(&self) -> impl Iterator<Item = &Partition> {
        self.0.iter().flat_map(|chunk| chunk.iter())
    }

    /// There is a chunk, none is empty, and all but the last are full.
    pub(crate) fn are_well_chunked(&self) -> bool {
        let Some((last, others)) = self.0.split_last() else { return false };
        (1..=CHUNK).contains(&last.len()) && others.iter().all(|chunk| chunk.len() == CHUNK)
    }

    pub(crate) fn set(&mut self, index: usize, partition: Partition) {
        Arc::make_mut(&mut self.0[index / CHUNK])[index % CHUNK] = partition;
    }

    pub(crate) fn extend(&mut self, added: &[Partition]) {
        let last = self.0.pop();
        let rest: Self = last.iter().flat_map(|chunk| chunk.iter()).chain(added).cloned().collect();
        self.0.extend(rest.0);
    }

    /// The indexes at which the two differ.
    pub(crate) fn differences<'a>(&'a self, other: &'a Self) -> impl Iterator<Item = usize> + 'a {
        let shared = |chunk| matches!((self.0.get(chunk), other.0.get(chunk)), (Some(a), Some(b)) if Arc::ptr_eq(a, b));
        (0..self.0.len().max(other.0.len()))
            .filter(move |&chunk| !shared(chunk))
            .flat_map(|chunk| chunk * CHUNK..(chunk + 1) * CHUNK)
            .filter(|&index| self.get(index) != other.get(index))
    }
}

impl Index<usize> for Partitions {
    type Output = Partition;

    fn index(&self, index: usize) -> &Partition {
        &self.0[index / CHUNK][index % CHUNK]
    }
}

impl FromIterator<Partition> for Partitions {
    fn from_iter<I: IntoIterator<Item = Partition>>(partitions: I) -> Self {
        Self(Vec::from_iter(partitions).chunks(CHUNK).map(Arc::from).collect())
    }
}
