//! What a topic's settings mean for one of its partitions.

use sortie_config::TopicConfig;
use sortie_metadata::Topic;
use sortie_protocol::ProducerId;
use sortie_storage::{Compaction, LogConfig, Retention};

pub(crate) struct Policy {
    pub log: LogConfig,
    pub retention: Retention,
    pub inherited_producers: ProducerId,
}

impl Policy {
    pub fn of(topic: &Topic, config: &TopicConfig) -> Self {
        let retention = Retention { ms: config.retention_ms, bytes: config.retention_bytes };
        let retention = if config.cleanup.delete { retention } else { Retention::default() };
        let compaction = config.cleanup.compact.then_some(Compaction {
            min_lag_ms: config.min_compaction_lag_ms,
            max_lag_ms: config.max_compaction_lag_ms,
            min_dirty_ratio: config.min_cleanable_dirty_ratio,
            delete_retention_ms: config.delete_retention_ms,
            join_within_ms: retention.ms.map_or(i64::MAX, |ms| ms.min(config.segment_ms)),
        });
        let log = LogConfig {
            segment_bytes: config.segment_bytes,
            segment_ms: config.segment_ms,
            // Whether a topic syncs is the cluster's decision, even where this node's default differs.
            flush_messages: if topic.syncs { 1 } else { config.flush_messages },
            flush_ms: config.flush_ms,
            compaction,
        };
        Self { log, retention, inherited_producers: topic.inherited_producers }
    }
}
