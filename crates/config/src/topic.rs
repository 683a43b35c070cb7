//! The table of topic settings: every name that Kafka 4.4 has, with Kafka's bounds.

use sortie_protocol::batch::{Codec, Compression, Rules};
use sortie_protocol::{ApiError, ErrorCode};

use crate::Overrides;
use crate::kind::{INT, Kind, LONG, bytes, count, items, millis};
use crate::table::{Field, set_all, table, words};

table! {
    /// The settings in force for a topic.
    #[derive(Clone, Debug, PartialEq)]
    pub struct TopicConfig in ROWS {
        /// At 1, a record is synced to disk before it is acknowledged. Above 1 it is acknowledged once written to the
        /// operating system, as in Kafka by default.
        flush_messages: i64, "flush.messages" or "log.flush.interval.messages" = "1", count(1, LONG);
        /// The longest that an acknowledged record stays unsynced.
        flush_ms: Option<i64>, "flush.ms" or "log.flush.interval.ms" = "9223372036854775807",
            millis(0, LONG).unlimited_at(LONG);
        /// The fewest in-sync replicas with which acks=all writes are taken and new records can be read. By default 2
        /// for a topic with three or more replicas, otherwise 1.
        min_insync_replicas: Option<i32>, "min.insync.replicas" or "min.insync.replicas" = "", count(1, INT);
        /// Whether a replica that may lack acknowledged records can lead when no other is left.
        unclean_leader_election: bool, "unclean.leader.election.enable" or "unclean.leader.election.enable" = "false",
            Kind::Bool;

        /// With delete, old segments are removed. With compact, a record is removed once a later one has its key, and
        /// every record needs a key. With an empty list, nothing is removed.
        cleanup: Cleanup, "cleanup.policy" or "log.cleanup.policy" = "delete", Kind::ListOf(&["compact", "delete"]);
        /// A segment is deleted once its newest record is this old. -1 means never.
        retention_ms: Option<i64>, "retention.ms" or "log.retention.ms" = "604800000",
            millis(-1, LONG).unlimited_at(-1);
        /// The oldest segments are deleted while the rest of the partition holds this much. -1 means never.
        retention_bytes: Option<u64>, "retention.bytes" or "log.retention.bytes" = "-1",
            bytes(i64::MIN, LONG).unlimited_at(-1);
        /// The size at which a new segment is started.
        segment_bytes: u64, "segment.bytes" or "log.segment.bytes" = "1073741824", bytes(1 << 20, INT);
        /// The age at which a new segment is started.
        segment_ms: i64, "segment.ms" or "log.roll.ms" = "604800000", millis(1, LONG);

        /// How long a tombstone, a record with no value, stays readable after compaction has first reached it.
        delete_retention_ms: i64, "delete.retention.ms" or "log.cleaner.delete.retention.ms" = "86400000",
            millis(0, LONG);
        /// Compaction leaves a record alone until it is this old.
        min_compaction_lag_ms: i64, "min.compaction.lag.ms" or "log.cleaner.min.compaction.lag.ms" = "0",
            millis(0, LONG);
        /// A log is compacted, however little of it is new, once a record has waited this long.
        max_compaction_lag_ms: i64, "max.compaction.lag.ms" or "log.cleaner.max.compaction.lag.ms"
            = "9223372036854775807", millis(1, LONG);
        /// A log is compacted once this share of its bytes is new since the last time.
        min_cleanable_dirty_ratio: f64, "min.cleanable.dirty.ratio" or "log.cleaner.min.cleanable.ratio" = "0.5",
            Kind::Ratio;

        /// The largest batch, after compression.
        max_message_bytes: usize, "max.message.bytes" or "message.max.bytes" = "1048588", bytes(0, INT);
        /// The largest record in a compressed batch, after decompression.
        max_record_bytes: usize, "max.decompressed.message.bytes" or "max.decompressed.message.bytes" = "2147483639",
            bytes(1, INT - 8);
        /// The codec that batches are stored in. With producer, each keeps the one it came in.
        compression: CompressionType, "compression.type" or "compression.type" = "producer", CompressionType::KIND;
        /// The level at which a node compresses with gzip: 1 to 9, or -1 for gzip's default.
        gzip_level: i32, "compression.gzip.level" or "compression.gzip.level" = "-1", count(-1, 9);
        /// The level at which a node compresses with zstd.
        zstd_level: i32, "compression.zstd.level" or "compression.zstd.level" = "3", count(-131_072, 22);
        /// Whether a record keeps its producer's timestamp or is given the leader's.
        timestamp_type: TimestampType, "message.timestamp.type" or "log.message.timestamp.type" = "CreateTime",
            TimestampType::KIND;
        /// How far a producer's timestamp may be behind the leader's clock.
        timestamp_before_max_ms: i64, "message.timestamp.before.max.ms" or "log.message.timestamp.before.max.ms"
            = "9223372036854775807", millis(0, LONG);
        /// How far a producer's timestamp may be ahead of the leader's clock.
        timestamp_after_max_ms: i64, "message.timestamp.after.max.ms" or "log.message.timestamp.after.max.ms"
            = "3600000", millis(0, LONG);

        /// Hint. Sortie's lz4 has only the fastest level, so a higher one gives no smaller batches.
        lz4_level: i32, "compression.lz4.level" or "compression.lz4.level" = "9", count(1, 17);
        /// Hint. Segments that roll together share a sync, so they need no spreading out.
        segment_jitter_ms: i64, "segment.jitter.ms" or "log.roll.jitter.ms" = "0", millis(0, LONG);
        /// Hint. An index is as large as its segment needs.
        segment_index_bytes: usize, "segment.index.bytes" or "log.index.size.max.bytes" = "10485760", bytes(4, INT);
        /// Hint. Sortie chooses the spacing of index entries.
        index_interval_bytes: usize, "index.interval.bytes" or "log.index.interval.bytes" = "4096", bytes(0, INT);
        /// Hint. Segments grow as they are written.
        preallocate: bool, "preallocate" or "log.preallocate" = "false", Kind::Bool;
        /// Hint. A deleted segment stays readable for the reads that have begun.
        file_delete_delay_ms: i64, "file.delete.delay.ms" or "log.segment.delete.delay.ms" = "60000", millis(0, LONG);
        /// Hint. Replication is not throttled.
        leader_throttled_replicas: Vec<String>, "leader.replication.throttled.replicas" = "", Kind::Replicas;
        /// Hint. Replication is not throttled.
        follower_throttled_replicas: Vec<String>, "follower.replication.throttled.replicas" = "", Kind::Replicas;

        /// Tiered storage is refused.
        remote_storage: bool, "remote.storage.enable" = "false", Kind::Off("Sortie has no tiered storage");
        /// Only for tiered storage, which is refused.
        local_retention_ms: i64, "local.retention.ms" or "log.local.retention.ms" = "-2", millis(-2, LONG);
        /// Only for tiered storage, which is refused.
        local_retention_bytes: i64, "local.retention.bytes" or "log.local.retention.bytes" = "-2", bytes(-2, LONG);
        /// Only for tiered storage, which is refused.
        remote_copy_disable: bool, "remote.log.copy.disable" = "false", Kind::Bool;
        /// Only for tiered storage, which is refused.
        remote_delete_on_disable: bool, "remote.log.delete.on.disable" = "false", Kind::Bool;
        /// Only for tiered storage, which is refused.
        remote_copy_lag_ms: i64, "remote.copy.lag.ms" or "log.remote.copy.lag.ms" = "0", millis(-1, LONG);
        /// Only for tiered storage, which is refused.
        remote_copy_lag_bytes: i64, "remote.copy.lag.bytes" or "log.remote.copy.lag.bytes" = "-1", bytes(-1, LONG);
        /// Dead letters from share groups are refused.
        dead_letters: bool, "errors.deadletterqueue.group.enable" = "false", Kind::Off("Sortie has no share groups");
    }
}

impl TopicConfig {
    /// These settings with a topic's own on top, if those are valid.
    pub fn with(&self, overrides: &Overrides) -> Result<Self, ApiError> {
        let mut config = self.clone();
        let checked = set_all(ROWS, &mut config, overrides, "topic").and_then(|()| config.check());
        checked.map(|()| config).map_err(|message| ApiError::new(ErrorCode::InvalidConfig, message))
    }

    /// The same for settings that were accepted earlier, perhaps on top of other defaults.
    pub fn with_accepted(&self, overrides: &Overrides) -> Self {
        let mut config = self.clone();
        set_all(ROWS, &mut config, overrides, "topic").expect("the controller accepted these settings");
        config
    }

    /// Whether [`TopicConfig::with_accepted`] can take these.
    pub fn could_accept(overrides: &Overrides) -> bool {
        static DEFAULTS: std::sync::LazyLock<TopicConfig> = std::sync::LazyLock::new(TopicConfig::default);
        overrides.is_empty() || set_all(ROWS, &mut DEFAULTS.clone(), overrides, "topic").is_ok()
    }

    /// Whether a record is synced to disk before it is acknowledged.
    pub fn syncs(&self) -> bool {
        self.flush_messages == 1
    }

    /// `min.insync.replicas` for a topic with this many replicas.
    pub fn min_insync_for(&self, replicas: usize) -> i16 {
        self.min_insync_replicas.map_or(if replicas >= 3 { 2 } else { 1 }, |set| set.try_into().unwrap_or(i16::MAX))
    }

    /// What a producer's batches must be like, and how they are stored.
    pub fn batch_rules(&self, produce_version: i16) -> Rules {
        let compression = match self.compression {
            CompressionType::Producer => None,
            CompressionType::Uncompressed => Some(Codec::None.into()),
            CompressionType::Gzip => {
                Some(Compression { codec: Codec::Gzip, level: Some(self.gzip_level).filter(|level| *level != -1) })
            }
            CompressionType::Snappy => Some(Codec::Snappy.into()),
            CompressionType::Lz4 => Some(Codec::Lz4.into()),
            CompressionType::Zstd => Some(Compression { codec: Codec::Zstd, level: Some(self.zstd_level) }),
        };
        Rules {
            max_bytes: self.max_message_bytes,
            max_record_bytes: self.max_record_bytes,
            log_append_time: self.timestamp_type == TimestampType::LogAppendTime,
            timestamp_before_max_ms: self.timestamp_before_max_ms,
            timestamp_after_max_ms: self.timestamp_after_max_ms,
            require_keys: self.cleanup.compact,
            compression,
            produce_version,
        }
    }

    /// Checks what no single row can.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.gzip_level == 0 {
            return Err("compression.gzip.level must be from 1 to 9, or -1, not 0".into());
        }
        if self.min_compaction_lag_ms > self.max_compaction_lag_ms {
            return Err("min.compaction.lag.ms must not exceed max.compaction.lag.ms".into());
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cleanup {
    pub delete: bool,
    pub compact: bool,
}

impl Field for Cleanup {
    fn read(text: &str, _: &Kind) -> Option<Self> {
        let has = |word| items(text).any(|item| item == word);
        Some(Self { delete: has("delete"), compact: has("compact") })
    }

    fn show(&self, _: &Kind) -> String {
        Vec::from_iter(self.compact.then_some("compact").into_iter().chain(self.delete.then_some("delete"))).join(",")
    }
}

words! {
    pub enum CompressionType {
        Producer = "producer",
        Uncompressed = "uncompressed",
        Gzip = "gzip",
        Snappy = "snappy",
        Lz4 = "lz4",
        Zstd = "zstd",
    }
}

words! {
    pub enum TimestampType {
        CreateTime = "CreateTime",
        LogAppendTime = "LogAppendTime",
    }
}
