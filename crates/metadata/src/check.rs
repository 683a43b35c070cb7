//! What must hold of metadata that comes from a disk. A checksum shows that bytes are as they were written, but not
//! that they were right, and everything else relies on these facts unguarded.

use std::collections::BTreeMap;

use imbl::OrdMap;
use serde::{Deserialize, Deserializer};
use sortie_config::{GroupConfig, Layers, Overrides, TopicConfig};
use sortie_protocol::ProducerId;

use crate::{Broker, Change, Founding, Image, Partition, Record, Scope, Topic};

/// No real counter gets this far, so none can overflow.
const LARGEST: u64 = 1 << 62;
const LARGEST_ID: u32 = i32::MAX as u32 - (1 << 20);
const MOST_INTERNAL_PARTITIONS: i32 = 10_000;

/// `OrdMap`'s own decoder allocates for any count that it is given, before it reads an entry.
pub(crate) fn map<'de, D, K, V>(deserializer: D) -> Result<OrdMap<K, V>, D::Error>
where
    D: Deserializer<'de>,
    K: Deserialize<'de> + Ord + Clone,
    V: Deserialize<'de> + Clone,
{
    Ok(BTreeMap::<K, V>::deserialize(deserializer)?.into_iter().collect())
}

impl Founding {
    pub fn is_possible(&self) -> bool {
        (1..=self.founders.len()).contains(&self.voters)
            && (1..=MOST_INTERNAL_PARTITIONS).contains(&self.offsets_topic_partitions)
            && (1..=MOST_INTERNAL_PARTITIONS).contains(&self.transactions_topic_partitions)
    }
}

impl Broker {
    fn is_possible(&self) -> bool {
        (self.id.0 as u32) < LARGEST_ID
    }
}

impl Partition {
    fn is_possible(&self) -> bool {
        let epochs = [self.leader_epoch.0, self.epoch.0];
        !self.replicas.is_empty() && epochs.iter().all(|&epoch| (epoch as u32) < LARGEST_ID)
    }
}

impl Topic {
    fn is_possible(&self) -> bool {
        TopicConfig::could_accept(&self.overrides)
            && self.partitions.are_well_chunked()
            && self.partitions.iter().all(Partition::is_possible)
    }
}

impl Scope {
    fn could_accept(&self, overrides: &Overrides) -> bool {
        match self {
            Self::Cluster | Self::Node(_) => Layers::could_accept(overrides),
            Self::Group(_) => GroupConfig::with(overrides).is_ok(),
        }
    }
}

fn is_possible(id: ProducerId) -> bool {
    (id.0 as u64) < LARGEST
}

impl Image {
    pub fn is_possible(&self) -> bool {
        self.version() < LARGEST
            && is_possible(self.next_producer_id())
            && self.founding.as_deref().is_none_or(Founding::is_possible)
            && self.brokers.iter().all(|(&id, broker)| broker.id == id && broker.is_possible())
            && self.topics.iter().all(|(&id, topic)| topic.id == id && topic.is_possible())
            && self.topics().all(|topic| self.by_name.get(topic.name.as_str()) == Some(&topic.id))
            && self.by_name.len() == self.topics.len()
            && self.topics().map(|topic| topic.partitions.len()).sum::<usize>() == self.partition_count()
            && self.configs().scopes().all(|scope| scope.could_accept(self.configs().of(&scope)))
    }

    /// Like [`Image::commit`], but it stops before an impossible record, and then returns false.
    #[must_use]
    pub fn commit_if_possible(&mut self, change: &Change) -> bool {
        change.base != self.version()
            || change.records.iter().all(|it| self.admits(it).then(|| self.apply(it)).is_some())
    }

    pub(crate) fn admits(&self, record: &Record) -> bool {
        match record {
            Record::Found(founding) => founding.is_possible(),
            Record::Register(broker) => broker.is_possible(),
            Record::SetBrokerState(id, _) => self.broker(*id).is_some(),
            Record::CreateTopic(topic) => {
                topic.is_possible() && self.topic(topic.id).is_none() && self.topic_named(&topic.name).is_none()
            }
            Record::DeleteTopic(id) => self.topic(*id).is_some(),
            Record::SetTopicSettings(id, settings) => {
                self.topic(*id).is_some() && TopicConfig::could_accept(&settings.overrides)
            }
            Record::SetPartition(id, partition) => self.partition(*id).is_some() && partition.is_possible(),
            Record::IssueProducerIds(next) => is_possible(*next),
            Record::AddPartitions(id, added) => self.topic(*id).is_some() && added.iter().all(Partition::is_possible),
            Record::SetConfigs(scope, overrides) => scope.could_accept(overrides),
        }
    }
}
