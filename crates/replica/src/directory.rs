//! Finds a partition by topic and index, and keeps the set of them in step with the metadata.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use sortie_config::TopicConfig;
use sortie_metadata::Image;
use sortie_protocol::{ApiError, ErrorCode, PartitionId, StrBytes, TopicId};

use crate::Node;
use crate::partition::{Partition, not_leader};
use crate::policy::Policy;

#[derive(Default)]
pub(crate) struct Directory {
    pub by_id: BTreeMap<TopicId, Arc<LocalTopic>>,
    pub by_name: BTreeMap<String, Arc<LocalTopic>>,
    pub out_of_sync: BTreeSet<PartitionId>,
}

/// A topic, with the partitions of it that this node holds.
pub struct LocalTopic {
    pub id: TopicId,
    pub name: StrBytes,
    pub config: TopicConfig,
    pub is_internal: bool,
    partitions: Vec<Option<Arc<Partition>>>,
}

impl LocalTopic {
    pub fn partitions(&self) -> impl Iterator<Item = &Arc<Partition>> {
        self.partitions.iter().flatten()
    }

    pub fn partition(&self, index: i32) -> Result<&Arc<Partition>, ApiError> {
        match usize::try_from(index).ok().and_then(|index| self.partitions.get(index)) {
            Some(local) => local.as_ref().ok_or_else(not_leader),
            None => Err(ApiError::new(ErrorCode::UnknownTopicOrPartition, "the topic has no such partition")),
        }
    }
}

impl Directory {
    pub fn partitions(&self) -> impl Iterator<Item = &Arc<Partition>> {
        self.by_id.values().flat_map(|topic| topic.partitions())
    }
}

/// Gives each changed partition its role, and then publishes the image.
pub(crate) fn apply(node: &Arc<Node>, image: Arc<Image>) {
    let stopped = node.stopped.lock();
    if *stopped {
        return;
    }
    let changed = image.changed_since(&node.image());
    let mut topics: Vec<_> = changed.chunk_by(|a, b| a.topic == b.topic).collect();
    // Deletions first, since a new topic may have the name of one of them.
    topics.sort_by_key(|ids| image.topic(ids[0].topic).is_some());
    let defaults = image.configs().layers(&node.settings, Some(node.me.id)).settings().topic_defaults;
    for ids in topics {
        let old = node.directory.read().by_id.get(&ids[0].topic).cloned();
        let mut partitions = old.as_ref().map_or(Vec::new(), |old| old.partitions.clone());
        let topic = image.topic(ids[0].topic).map(|topic| (topic, defaults.with_accepted(&topic.overrides)));
        let policy = topic.as_ref().map(|(topic, config)| Arc::new(Policy::of(topic, config)));
        partitions.resize(partitions.len().max(topic.as_ref().map_or(0, |(topic, _)| topic.partitions.len())), None);

        let mut in_sync = Vec::new();
        for &id in ids {
            let assigned = image.partition(id).filter(|state| state.replicas.contains(&node.me.id));
            in_sync.push(assigned.is_none_or(|state| state.isr.contains(&node.me.id)));
            let Some(local) = partitions.get_mut(id.index as usize) else { continue };
            if let (Some(state), Some((topic, _)), Some(policy)) = (assigned, &topic, &policy) {
                let partition = local.get_or_insert_with(|| Partition::new(node, id, policy));
                partition.assign(policy, state, topic.min_insync_of(state));
            } else if let Some(partition) = local.take() {
                partition.close();
                node.logs.remove(id);
            }
        }

        let directory = &mut *node.directory.write();
        for (&id, in_sync) in ids.iter().zip(in_sync) {
            _ = if in_sync { directory.out_of_sync.remove(&id) } else { directory.out_of_sync.insert(id) };
        }
        if let Some(old) = old {
            directory.by_id.remove(&old.id);
            directory.by_name.remove(old.name.as_str());
        }
        if let Some((topic, config)) = topic {
            let (id, name, is_internal) = (topic.id, topic.name.clone().into(), topic.is_internal());
            let local = Arc::new(LocalTopic { id, name, config, is_internal, partitions });
            directory.by_id.insert(id, local.clone());
            directory.by_name.insert(topic.name.clone(), local);
        }
    }
    node.image.send_replace(image);
}
