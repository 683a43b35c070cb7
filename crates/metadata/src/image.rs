//! The state that the records add up to.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use imbl::OrdMap;
use imbl::ordmap::DiffItem;
use serde::{Deserialize, Serialize};
use sortie_protocol::{BrokerEpoch, BrokerId, PartitionId, ProducerId, TopicId};

use crate::{
    Broker, BrokerState, Change, ClusterId, ClusterVersion, Configs, DiskId, Founding, Partition, ProcessId, Record,
    Topic,
};

/// Lower ids are left for logs imported from Kafka.
const FIRST_PRODUCER_ID: ProducerId = ProducerId(1 << 48);
pub(crate) const REMEMBERED_DELETIONS: usize = 1024;
const REMEMBERED_DELETED_IDS: usize = 10_000;

/// The cluster's metadata at one version. A clone shares all that a later record does not change.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Image {
    version: u64,
    pub(crate) founding: Option<Arc<Founding>>,
    cluster_version: ClusterVersion,
    pub(crate) brokers: Arc<BTreeMap<BrokerId, Broker>>,
    #[serde(deserialize_with = "crate::check::map")]
    pub(crate) topics: OrdMap<TopicId, Arc<Topic>>,
    #[serde(deserialize_with = "crate::check::map")]
    pub(crate) by_name: OrdMap<Arc<str>, TopicId>,
    /// The names that have a `.`, with `_` in its place.
    #[serde(deserialize_with = "crate::check::map")]
    by_folded_name: OrdMap<Arc<str>, TopicId>,
    partition_count: usize,
    configs: Configs,
    next_producer_id: ProducerId,
    /// The latest deleted names, oldest first, each with `next_producer_id` at the time.
    deleted: Arc<VecDeque<(Arc<str>, ProducerId)>>,
    /// The same for the last name that fell out of `deleted`. Any name may have been that one.
    deleted_earlier: ProducerId,
    /// Oldest first.
    deleted_ids: Arc<VecDeque<TopicId>>,
}

impl Image {
    /// The number of records applied.
    pub fn version(&self) -> u64 {
        self.version
    }

    pub fn founding(&self) -> Option<&Founding> {
        self.founding.as_deref()
    }

    pub fn cluster_id(&self) -> Option<ClusterId> {
        self.founding.as_ref().map(|founding| founding.cluster)
    }

    pub fn cluster_version(&self) -> ClusterVersion {
        self.cluster_version
    }

    /// `None` unless the topic is internal.
    pub fn partitions_fixed_for(&self, topic: &str) -> Option<i32> {
        let founding = self.founding.as_ref()?;
        match topic {
            crate::OFFSETS_TOPIC => Some(founding.offsets_topic_partitions),
            crate::TRANSACTIONS_TOPIC => Some(founding.transactions_topic_partitions),
            _ => None,
        }
    }

    /// In order of id, the fenced included.
    pub fn brokers(&self) -> impl Iterator<Item = &Broker> {
        self.brokers.values()
    }

    pub fn broker(&self, id: BrokerId) -> Option<&Broker> {
        self.brokers.get(&id)
    }

    pub fn broker_with_disk(&self, disk: DiskId) -> Option<&Broker> {
        self.brokers().find(|broker| broker.disk == disk)
    }

    /// The last to have registered with this peer address.
    pub fn broker_at(&self, peer: &str) -> Option<&Broker> {
        self.brokers().filter(|broker| broker.peer == peer).max_by_key(|broker| broker.epoch)
    }

    pub fn is_active(&self, id: BrokerId) -> bool {
        self.broker(id).is_some_and(Broker::is_active)
    }

    /// In order of id.
    pub fn topics(&self) -> impl Iterator<Item = &Topic> {
        self.topics.values().map(Arc::as_ref)
    }

    /// In order of name, from this one on.
    pub fn topics_from(&self, name: &str) -> impl Iterator<Item = &Topic> {
        self.by_name.range(Arc::<str>::from(name)..).filter_map(|(_, &id)| self.topic(id))
    }

    pub fn topic(&self, id: TopicId) -> Option<&Topic> {
        self.topics.get(&id).map(Arc::as_ref)
    }

    pub fn topic_named(&self, name: &str) -> Option<&Topic> {
        self.topic(*self.by_name.get(name)?)
    }

    /// The topic whose name is this one when `.` and `_` count as the same, as they do in the names of metrics.
    pub fn topic_named_like(&self, name: &str) -> Option<&Topic> {
        let folded = fold(name);
        self.topic_named(&folded).or_else(|| self.topic(*self.by_folded_name.get(folded.as_str())?))
    }

    /// Whether the topic is among those deleted lately. Of any other unknown id, nothing can be said (C3).
    pub fn was_deleted(&self, id: TopicId) -> bool {
        self.deleted_ids.iter().rev().any(|&deleted| deleted == id)
    }

    pub fn partition(&self, id: PartitionId) -> Option<&Partition> {
        self.topic(id.topic)?.partition(id.index)
    }

    pub fn partitions(&self) -> impl Iterator<Item = (PartitionId, &Partition)> {
        self.topics().flat_map(Topic::partitions_with_ids)
    }

    pub fn partition_count(&self) -> usize {
        self.partition_count
    }

    pub fn configs(&self) -> &Configs {
        &self.configs
    }

    pub fn next_producer_id(&self) -> ProducerId {
        self.next_producer_id
    }

    /// [`Topic::inherited_producers`] for a topic that is created now.
    pub fn producers_inherited_by(&self, name: &str) -> ProducerId {
        self.deleted.iter().rfind(|(deleted, _)| **deleted == *name).map_or(self.deleted_earlier, |&(_, next)| next)
    }

    /// Ids below this were issued before the latest deletion of any topic.
    pub fn next_producer_id_at_last_deletion(&self) -> ProducerId {
        self.deleted.back().map_or(ProducerId(0), |&(_, next)| next)
    }

    /// Whether the same topics are there, each as large. Quick for images that are related.
    pub fn has_topics_of(&self, other: &Image) -> bool {
        // A topic only grows, so an equal total means that none has.
        self.partition_count == other.partition_count && self.by_name.diff(&other.by_name).next().is_none()
    }

    /// Every partition that was added or removed, or whose state or topic settings may differ, in order.
    pub fn changed_since(&self, older: &Image) -> Vec<PartitionId> {
        let mut changed = Vec::new();
        for item in older.topics.diff(&self.topics) {
            match item {
                DiffItem::Update { old: (_, old), new: (&topic, new) } if new.has_settings_of(old) => {
                    let indexes = new.partitions.differences(&old.partitions);
                    changed.extend(indexes.map(|index| PartitionId { topic, index: index as i32 }));
                }
                DiffItem::Update { new: (_, topic), .. } | DiffItem::Add(_, topic) | DiffItem::Remove(_, topic) => {
                    changed.extend(topic.partitions_with_ids().map(|(id, _)| id));
                }
            }
        }
        if !self.configs.has_topic_defaults_of(&older.configs) {
            changed.extend(self.partitions().map(|(id, _)| id));
            changed.sort();
            changed.dedup();
        }
        changed
    }

    /// Applies the change unless it was decided on another version, as a deposed controller's may have been.
    pub fn commit(&mut self, change: &Change) -> bool {
        let current = change.base == self.version;
        if current {
            change.records.iter().for_each(|record| self.apply(record));
        }
        current
    }

    /// Panics if the record names something that is not there: it must have been decided on this image.
    pub fn apply(&mut self, record: &Record) {
        self.version += 1;
        match record {
            Record::Found(founding) => self.found(founding),
            Record::Register(broker) => _ = Arc::make_mut(&mut self.brokers).insert(broker.id, broker.clone()),
            Record::SetBrokerState(id, state) => {
                Arc::make_mut(&mut self.brokers).get_mut(id).expect("the broker is registered").state = *state;
            }
            Record::CreateTopic(topic) => self.create_topic(topic),
            Record::DeleteTopic(id) => self.delete_topic(*id),
            Record::SetPartition(id, partition) => {
                self.topic_mut(id.topic).partitions.set(id.index as usize, partition.clone());
            }
            Record::IssueProducerIds(next) => self.next_producer_id = *next,
            Record::AddPartitions(id, added) => {
                self.topic_mut(*id).partitions.extend(added);
                self.partition_count += added.len();
            }
            Record::SetTopicSettings(id, settings) => self.topic_mut(*id).set_settings(settings),
            Record::SetConfigs(scope, overrides) => self.configs.set(scope, overrides),
        }
    }

    /// For a salvage: takes the version past those of records that were lost.
    pub fn skip_to(&mut self, version: u64) {
        self.version = self.version.max(version);
    }

    fn topic_mut(&mut self, id: TopicId) -> &mut Topic {
        Arc::make_mut(self.topics.get_mut(&id).expect("the topic exists"))
    }

    /// Founders count as brokers from the start, so that a topic created in the first moments gets all its replicas.
    fn found(&mut self, founding: &Founding) {
        let brokers = (1..).map(BrokerId).zip(&founding.founders).map(|(id, founder)| Broker {
            id,
            epoch: BrokerEpoch(0),
            disk: founder.disk,
            process: ProcessId::default(),
            client: None,
            peer: founder.peer.clone(),
            rack: None,
            versions: founding.version..=founding.version,
            state: BrokerState::Fenced,
        });
        self.brokers = Arc::new(brokers.map(|broker| (broker.id, broker)).collect());
        self.cluster_version = founding.version;
        self.next_producer_id = FIRST_PRODUCER_ID;
        self.founding = Some(Arc::new(founding.clone()));
    }

    fn create_topic(&mut self, topic: &Topic) {
        self.by_name.insert(topic.name.as_str().into(), topic.id);
        if topic.name.contains('.') {
            self.by_folded_name.insert(fold(&topic.name).into(), topic.id);
        }
        self.partition_count += topic.partitions.len();
        self.topics.insert(topic.id, Arc::new(topic.clone()));
    }

    fn delete_topic(&mut self, id: TopicId) {
        let topic = self.topics.remove(&id).expect("the topic exists");
        self.by_name.remove(topic.name.as_str());
        self.by_folded_name.remove(fold(&topic.name).as_str());
        self.partition_count -= topic.partitions.len();
        let ids = Arc::make_mut(&mut self.deleted_ids);
        ids.push_back(id);
        if ids.len() > REMEMBERED_DELETED_IDS {
            ids.pop_front();
        }
        let deleted = Arc::make_mut(&mut self.deleted);
        deleted.push_back((topic.name.as_str().into(), self.next_producer_id));
        if deleted.len() > REMEMBERED_DELETIONS
            && let Some((_, next)) = deleted.pop_front()
        {
            self.deleted_earlier = next;
        }
    }
}

fn fold(name: &str) -> String {
    name.replace('.', "_")
}
