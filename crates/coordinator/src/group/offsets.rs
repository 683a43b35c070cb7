//! One group's committed offsets.

use std::collections::BTreeMap;

use sortie_protocol::{LeaderEpoch, Offset, Timestamp, TopicId};

use super::Commit;

/// By topic name, as the log's keys are. Each offset also names the life of the topic that it belongs to, and is never
/// shown for another (C4).
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Offsets(BTreeMap<String, TopicOffsets>);

#[derive(Debug, Default, PartialEq, Eq)]
pub struct TopicOffsets(BTreeMap<i32, (TopicId, Committed)>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: Box<str>,
    pub at: Timestamp,
}

impl Offsets {
    pub(super) const fn new() -> Self {
        Self(BTreeMap::new())
    }

    pub fn get(&self, topic: &str, id: TopicId, partition: i32) -> Option<&Committed> {
        let (owner, committed) = self.0.get(topic)?.0.get(&partition)?;
        (*owner == id).then_some(committed)
    }

    pub fn topics(&self) -> impl Iterator<Item = (&str, &TopicOffsets)> {
        self.0.iter().map(|(name, offsets)| (name.as_str(), offsets))
    }

    pub(super) fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub(super) fn insert(&mut self, commit: &Commit, at: Timestamp) {
        let Commit { offset, leader_epoch, .. } = *commit;
        let entry = (commit.topic_id, Committed { offset, leader_epoch, metadata: commit.metadata.into(), at });
        match self.0.get_mut(commit.topic) {
            Some(topic) => _ = topic.0.insert(commit.partition, entry),
            None => _ = self.0.insert(commit.topic.to_owned(), TopicOffsets([(commit.partition, entry)].into())),
        }
    }

    pub(super) fn remove(&mut self, name: &str, partition: i32) {
        if let Some(topic) = self.0.get_mut(name) {
            topic.0.remove(&partition);
            if topic.0.is_empty() {
                self.0.remove(name);
            }
        }
    }

    /// The topic names and partitions whose offsets belong to a topic that is gone.
    pub(super) fn orphans(&self, exists: &dyn Fn(TopicId) -> bool) -> impl Iterator<Item = (&str, i32)> {
        self.topics().flat_map(move |(name, topic)| {
            topic.0.iter().filter(move |(_, (id, _))| !exists(*id)).map(move |(&partition, _)| (name, partition))
        })
    }
}

impl TopicOffsets {
    /// The offsets that belong to this life of the topic, by partition.
    pub fn of(&self, id: TopicId) -> impl Iterator<Item = (i32, &Committed)> {
        let owned = self.0.iter().filter(move |(_, (owner, _))| *owner == id);
        owned.map(|(&partition, (_, committed))| (partition, committed))
    }
}
