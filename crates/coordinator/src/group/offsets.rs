//! One group's committed offsets.

use std::collections::BTreeMap;
use std::time::Duration;

use sortie_protocol::{LeaderEpoch, Offset, Timestamp, TopicId};

use super::Commit;

/// About what each takes in memory, beyond its strings.
const TOPIC_BYTES: usize = 1536;
const OFFSET_BYTES: usize = 160;

/// By topic name, as the log's keys are. Each offset also names the life of the topic that it belongs to, and is never
/// shown for another (C4).
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    topics: BTreeMap<String, TopicOffsets>,
    len: usize,
    bytes: usize,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct TopicOffsets(BTreeMap<i32, Committed>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Committed {
    pub offset: Offset,
    pub leader_epoch: Option<LeaderEpoch>,
    pub metadata: Box<str>,
    pub(super) topic_id: TopicId,
    pub(super) at: Timestamp,
    pub(super) retention: Option<Duration>,
}

impl Offsets {
    pub(super) const fn new() -> Self {
        Self { topics: BTreeMap::new(), len: 0, bytes: 0 }
    }

    pub fn get(&self, topic: &str, id: TopicId, partition: i32) -> Option<&Committed> {
        self.of_any_life(topic, partition).filter(|committed| committed.topic_id == id)
    }

    pub fn topics(&self) -> impl Iterator<Item = (&str, &TopicOffsets)> {
        self.topics.iter().map(|(name, offsets)| (name.as_str(), offsets))
    }

    fn of_any_life(&self, topic: &str, partition: i32) -> Option<&Committed> {
        self.topics.get(topic)?.0.get(&partition)
    }

    pub(super) fn has(&self, topic: &str, partition: i32) -> bool {
        self.of_any_life(topic, partition).is_some()
    }

    pub(super) fn len(&self) -> usize {
        self.len
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.topics.len() * TOPIC_BYTES
    }

    /// What these commits, which are in order of topic, would add to [`Self::bytes`], plus `extra` for each new offset.
    pub(super) fn growth<'a>(&self, commits: impl Iterator<Item = &'a Commit<'a>>, extra: usize) -> usize {
        let mut previous = None;
        let growth = commits.map(|commit| match self.of_any_life(commit.topic, commit.partition) {
            Some(old) => commit.metadata.len().saturating_sub(old.metadata.len()),
            None => {
                let first =
                    previous.replace(commit.topic) != Some(commit.topic) && !self.topics.contains_key(commit.topic);
                extra + size(commit.topic, commit.metadata) + if first { TOPIC_BYTES } else { 0 }
            }
        });
        growth.sum()
    }

    pub(super) fn insert(&mut self, commit: &Commit, at: Timestamp) {
        let Commit { topic, topic_id, partition, offset, leader_epoch, metadata, retention } = *commit;
        let committed = Committed { offset, leader_epoch, metadata: metadata.into(), topic_id, at, retention };
        let offsets = match self.topics.get_mut(topic) {
            Some(offsets) => offsets,
            None => self.topics.entry(topic.to_owned()).or_default(),
        };
        self.bytes += size(topic, metadata);
        match offsets.0.insert(partition, committed) {
            Some(old) => self.bytes -= size(topic, &old.metadata),
            None => self.len += 1,
        }
    }

    pub(super) fn remove(&mut self, topic: &str, partition: i32) {
        let Some(offsets) = self.topics.get_mut(topic) else { return };
        if let Some(old) = offsets.0.remove(&partition) {
            (self.len, self.bytes) = (self.len - 1, self.bytes - size(topic, &old.metadata));
        }
        if offsets.0.is_empty() {
            self.topics.remove(topic);
        }
    }

    /// The topic names and partitions of the offsets that are `wanted`.
    pub(super) fn select(&self, wanted: impl Fn(&str, &Committed) -> bool) -> Vec<(String, i32)> {
        let all = self.topics().flat_map(|(name, topic)| topic.0.iter().map(move |entry| (name, entry)));
        all.filter(|(name, (_, it))| wanted(name, it)).map(|(name, (&index, _))| (name.to_owned(), index)).collect()
    }
}

impl TopicOffsets {
    /// The offsets that belong to this life of the topic, by partition.
    pub fn of(&self, id: TopicId) -> impl Iterator<Item = (i32, &Committed)> {
        self.0
            .iter()
            .filter(move |(_, committed)| committed.topic_id == id)
            .map(|(&index, committed)| (index, committed))
    }
}

fn size(topic: &str, metadata: &str) -> usize {
    OFFSET_BYTES + topic.len() + metadata.len()
}
