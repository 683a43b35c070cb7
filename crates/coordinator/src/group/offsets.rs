//! One group's committed offsets, and those that wait for the end of a transaction.

use std::collections::BTreeMap;
use std::time::Duration;

use sortie_protocol::batch::Outcome;
use sortie_protocol::{LeaderEpoch, Offset, ProducerId, Timestamp, TopicId};

use super::Commit;

/// About what each takes in memory, beyond its strings.
const TOPIC_BYTES: usize = 1536;
const OFFSET_BYTES: usize = 160;
const PENDING_BYTES: usize = 512;

/// By topic name, as the log's keys are. Each offset also names the life of the topic that it belongs to, and is never
/// shown for another (C4).
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Offsets {
    topics: BTreeMap<String, TopicOffsets>,
    /// By topic and partition, in the order of the log. They are hidden until their markers come (T7). What takes effect
    /// drops all that were written before it, as compaction would.
    pending: BTreeMap<(String, i32), Vec<(ProducerId, Committed)>>,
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
        Self { topics: BTreeMap::new(), pending: BTreeMap::new(), len: 0, bytes: 0 }
    }

    pub fn get(&self, topic: &str, id: TopicId, partition: i32) -> Option<&Committed> {
        self.of_any_life(topic, partition).filter(|committed| committed.topic_id == id)
    }

    pub fn topics(&self) -> impl Iterator<Item = (&str, &TopicOffsets)> {
        self.topics.iter().map(|(name, offsets)| (name.as_str(), offsets))
    }

    /// Whether a transaction that has not ended may yet change this offset.
    pub fn is_pending(&self, topic: &str, partition: i32) -> bool {
        !self.pending.is_empty() && self.pending.contains_key(&(topic.to_owned(), partition))
    }

    fn of_any_life(&self, topic: &str, partition: i32) -> Option<&Committed> {
        self.topics.get(topic)?.0.get(&partition)
    }

    pub(super) fn has(&self, topic: &str, partition: i32) -> bool {
        self.of_any_life(topic, partition).is_some() || self.is_pending(topic, partition)
    }

    pub(super) fn len(&self) -> usize {
        self.len + self.pending.len()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes + self.topics.len() * TOPIC_BYTES + self.pending.len() * PENDING_BYTES
    }

    /// What these commits, which are in order of topic, would add to [`Self::bytes`], plus `extra` for each new offset.
    pub(super) fn growth<'a>(
        &self,
        commits: impl Iterator<Item = &'a Commit<'a>>,
        extra: usize,
        pending: bool,
    ) -> usize {
        let mut previous = None;
        let growth = commits.map(|commit| match self.of_any_life(commit.topic, commit.partition) {
            Some(_) if pending => extra + PENDING_BYTES + size(commit.topic, commit.metadata),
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
        self.drop_pending(commit.topic, commit.partition);
        self.install(commit.topic, commit.partition, Committed::new(commit, at));
    }

    fn install(&mut self, topic: &str, partition: i32, committed: Committed) {
        let offsets = match self.topics.get_mut(topic) {
            Some(offsets) => offsets,
            None => self.topics.entry(topic.to_owned()).or_default(),
        };
        self.bytes += size(topic, &committed.metadata);
        match offsets.0.insert(partition, committed) {
            Some(old) => self.bytes -= size(topic, &old.metadata),
            None => self.len += 1,
        }
    }

    pub(super) fn hold(&mut self, producer: ProducerId, commit: &Commit, at: Timestamp) {
        let waiting = self.pending.entry((commit.topic.to_owned(), commit.partition)).or_default();
        self.bytes -= sizes(commit.topic, waiting.extract_if(.., |(by, _)| *by == producer));
        self.bytes += size(commit.topic, commit.metadata);
        waiting.reserve_exact(1);
        waiting.push((producer, Committed::new(commit, at)));
    }

    pub(super) fn settle(&mut self, producer: ProducerId, outcome: Outcome) {
        let mut committed = Vec::new();
        self.pending.retain(|(topic, partition), waiting| {
            let Some(place) = waiting.iter().position(|(by, _)| *by == producer) else { return true };
            let mut first = place;
            if outcome == Outcome::Commit {
                committed.push((topic.clone(), *partition, waiting[place].1.clone()));
                first = 0;
            }
            self.bytes -= sizes(topic, waiting.drain(first..=place));
            !waiting.is_empty()
        });
        committed.into_iter().for_each(|(topic, partition, offset)| self.install(&topic, partition, offset));
    }

    fn drop_pending(&mut self, topic: &str, partition: i32) {
        if !self.pending.is_empty() {
            self.bytes -= sizes(topic, self.pending.remove(&(topic.to_owned(), partition)).into_iter().flatten());
        }
    }

    pub(super) fn remove(&mut self, topic: &str, partition: i32) {
        self.drop_pending(topic, partition);
        let Some(offsets) = self.topics.get_mut(topic) else { return };
        if let Some(old) = offsets.0.remove(&partition) {
            (self.len, self.bytes) = (self.len - 1, self.bytes - size(topic, &old.metadata));
        }
        if offsets.0.is_empty() {
            self.topics.remove(topic);
        }
    }

    /// The topic names and partitions whose offsets, pending ones too, are all `wanted`.
    pub(super) fn select(&self, wanted: impl Fn(&str, &Committed) -> bool) -> Vec<(String, i32)> {
        let all = self.topics().flat_map(|(name, topic)| topic.0.iter().map(move |entry| (name, entry)));
        let all = all.filter(|(name, (index, it))| wanted(name, it) && !self.is_pending(name, **index));
        let pending = self.pending.iter().filter(|((name, index), waiting)| {
            waiting.iter().map(|(_, it)| it).chain(self.of_any_life(name, *index)).all(|it| wanted(name, it))
        });
        all.map(|(name, (&index, _))| (name.to_owned(), index)).chain(pending.map(|(key, _)| key.clone())).collect()
    }
}

impl Committed {
    fn new(commit: &Commit, at: Timestamp) -> Self {
        let Commit { topic_id, offset, leader_epoch, metadata, retention, .. } = *commit;
        Self { offset, leader_epoch, metadata: metadata.into(), topic_id, at, retention }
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

fn sizes(topic: &str, pending: impl Iterator<Item = (ProducerId, Committed)>) -> usize {
    pending.map(|(_, offset)| size(topic, &offset.metadata)).sum()
}
