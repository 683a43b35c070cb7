//! The table of node settings.

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use crate::consumer::MIGRATION;
use crate::kind::{INT, Kind, LONG, bytes, count, millis, minutes};
use crate::table::table;
use crate::{Migration, TopicConfig};

const KIB: i64 = 1 << 10;
const MIB: i64 = 1 << 20;
/// For storage, the peer port and the HTTP port.
const RESERVED_FILES: u64 = 512;

table! {
    /// All that a node is told when it starts.
    #[derive(Clone, Debug)]
    pub struct Settings in ROWS {
        /// The directory for all of this node's data. It is made if it is missing.
        data_dir: PathBuf, "data.dir" = "sortie-data", Kind::Path;
        /// Where Kafka clients connect.
        listen: String, "listen" = "127.0.0.1:9092", Kind::Listen;
        /// Where the other nodes connect.
        peer_listen: String, "peer.listen" = "127.0.0.1:9093", Kind::Listen;
        /// Where health checks are served over HTTP.
        http_listen: String, "http.listen" = "127.0.0.1:8092", Kind::Listen;
        /// The peer addresses of the cluster's first nodes, the same list on each. Without it a node runs alone.
        peers: Vec<String>, "peers" = "", Kind::Peers;
        /// The address that clients are given for this node. By default the listen address; if that is a wildcard, the
        /// node's peer host with the client port, or on a lone node the address that the client reached.
        advertise: Option<String>, "advertise" = "", Kind::Advertise;
        /// The address that the other nodes know this one by. By default the entry in the list of peers that leads to
        /// this process, or else the peer listen address.
        peer_advertise: Option<String>, "peer.advertise" = "", Kind::Advertise;
        /// Lets the client and HTTP ports listen beyond loopback, where anyone who reaches them can read, write and
        /// delete everything.
        allow_anonymous: bool, "allow.anonymous" = "false", Kind::Bool;
        /// A file that holds the secret which nodes prove to each other. The peer port needs a secret beyond loopback,
        /// from here or from SORTIE_CLUSTER_SECRET.
        cluster_secret_file: Option<PathBuf>, "cluster.secret.file" = "", Kind::Path;
        /// How much is logged to standard error. From debug on, that includes the libraries' own logs.
        log_level: String, "log.level" = "info", Kind::OneOf(&["error", "warn", "info", "debug", "trace"]);

        /// Whether a client creates a topic by asking for it.
        auto_create_topics: bool, "auto.create.topics.enable" = "true", Kind::Bool;
        /// The partitions of a topic that is created without a count.
        num_partitions: i32, "num.partitions" = "1", count(1, INT);
        /// The replicas of a topic that is created without a factor. A smaller cluster gives what fits.
        default_replication_factor: i16, "default.replication.factor" = "3", count(1, i16::MAX as i64);
        /// The partitions of the topic that holds groups and their offsets. Fixed when the cluster is founded.
        offsets_topic_partitions: i32, "offsets.topic.num.partitions" = "50", count(1, 10_000);
        /// The same for the topic that holds the state of transactions.
        transactions_topic_partitions: i32, "transaction.state.log.num.partitions" = "50", count(1, 10_000);
        /// How many nodes vote on metadata.
        controller_voters: usize, "controller.voters" = "3", Kind::OneOf(&["1", "3", "5"]);
        /// How long a node may be silent before its partitions get other leaders.
        broker_session_timeout: Duration, "broker.session.timeout.ms" = "2000", millis(1, INT);
        /// How often a node reports to the controller.
        broker_heartbeat_interval: Duration, "broker.heartbeat.interval.ms" = "250", millis(1, INT);
        /// How long a follower may stay behind before it leaves the in-sync replicas.
        replica_lag_time_max: Duration, "replica.lag.time.max.ms" = "10000", millis(1, INT);

        /// The shortest session timeout that a member of a classic group may ask for.
        group_min_session_timeout: Duration, "group.min.session.timeout.ms" = "6000", millis(0, INT);
        /// The longest session timeout that a member of a classic group may ask for.
        group_max_session_timeout: Duration, "group.max.session.timeout.ms" = "1800000", millis(0, INT);
        /// How long an empty classic group waits for more members before its first assignment.
        group_initial_rebalance_delay: Duration, "group.initial.rebalance.delay.ms" = "3000", millis(0, INT);
        /// The most members that a classic group may have.
        group_max_size: usize, "group.max.size" = "2147483647", count(1, INT);
        /// The most members that a group under the consumer protocol may have.
        consumer_max_size: usize, "group.consumer.max.size" = "2147483647", count(1, INT);
        /// The assignors that such members may ask for. The first is the default.
        consumer_assignors: Vec<String>, "group.consumer.assignors" = "uniform,range",
            Kind::ListOf(&["uniform", "range"]);
        /// Whether a group with members may change from the classic protocol to the consumer protocol, and back.
        consumer_migration: Migration, "group.consumer.migration.policy" = "bidirectional", MIGRATION;
        /// How long a member under the consumer protocol may be silent.
        consumer_session_timeout: Duration, "group.consumer.session.timeout.ms" = "45000", millis(1, INT);
        /// The least that a group's own setting may make that.
        consumer_min_session_timeout: Duration, "group.consumer.min.session.timeout.ms" = "45000", millis(1, INT);
        /// The most that a group's own setting may make that.
        consumer_max_session_timeout: Duration, "group.consumer.max.session.timeout.ms" = "60000", millis(1, INT);
        /// How often such a member reports. 0 means every second, up to every five in a large group, and sooner while
        /// it waits for partitions.
        consumer_heartbeat_interval: Option<Duration>, "group.consumer.heartbeat.interval.ms" = "0",
            millis(0, INT).unlimited_at(0);
        /// The least that a group's own setting may make that.
        consumer_min_heartbeat_interval: Duration, "group.consumer.min.heartbeat.interval.ms" = "5000", millis(1, INT);
        /// The most that a group's own setting may make that.
        consumer_max_heartbeat_interval: Duration, "group.consumer.max.heartbeat.interval.ms" = "15000", millis(1, INT);
        /// The shortest time between two assignments of such a group.
        consumer_assignment_interval: Duration, "group.consumer.assignment.interval.ms" = "1000", millis(0, INT);
        /// The least that a group's own setting may make that.
        consumer_min_assignment_interval: Duration, "group.consumer.min.assignment.interval.ms" = "0", millis(0, INT);
        /// The most that a group's own setting may make that.
        consumer_max_assignment_interval: Duration, "group.consumer.max.assignment.interval.ms" = "15000",
            millis(0, INT);
        /// The memory for the groups and committed offsets that one node coordinates. New groups are refused once three
        /// quarters of it are used.
        group_memory_bytes: usize, "group.memory.bytes" = "1073741824", bytes(64 * KIB, LONG);
        /// The most metadata that may be committed with an offset.
        offset_metadata_max_bytes: usize, "offset.metadata.max.bytes" = "4096", bytes(0, i16::MAX as i64);
        /// How long committed offsets are kept once their group has no members. For a topic that a live group no longer
        /// reads, it counts from the commit.
        offsets_retention: Duration, "offsets.retention.minutes" = "10080", minutes(1, INT);
        /// How often committed offsets are checked against their retention.
        offsets_retention_check: Duration, "offsets.retention.check.interval.ms" = "600000", millis(1, INT);

        /// The longest timeout that a producer may ask for its transactions.
        transaction_max_timeout: Duration, "transaction.max.timeout.ms" = "900000", millis(1, INT);
        /// How long a transactional id is remembered after its last transaction.
        transactional_id_expiration: Duration, "transactional.id.expiration.ms" = "604800000", millis(1, INT);
        /// How often transactional ids are checked against that.
        transactional_id_check: Duration, "transaction.remove.expired.transaction.cleanup.interval.ms" = "3600000",
            millis(1, INT);
        /// The memory for the transactional ids and open transactions that one node coordinates. New ids are refused
        /// once three quarters of it are used.
        transaction_memory_bytes: usize, "transaction.memory.bytes" = "268435456", bytes(64 * KIB, LONG);

        /// The memory for data in flight: requests, the newest records, decompression and replies. 0 means half of the
        /// memory of the container or machine, and at most 1 GiB.
        inflight_memory_bytes: usize, "inflight.memory.bytes" = "0", bytes(0, LONG);
        /// The largest request, unless a quarter of inflight.memory.bytes is less. A larger one closes its connection.
        socket_request_max_bytes: usize, "socket.request.max.bytes" = "104857600", bytes(1, INT);
        /// The most records in one fetch response, unless its first batch is larger.
        fetch_max_bytes: usize, "fetch.max.bytes" = "57671680", bytes(KIB, INT);
        /// The most client connections. Further ones are closed at once. Whatever this says, clients get under half of
        /// the process's limit on open files, so that storage and the other nodes always have enough.
        max_connections: usize, "max.connections" = "2147483647", count(0, INT);
        /// How long a client's connection may be idle before it is closed.
        connections_max_idle: Duration, "connections.max.idle.ms" = "600000", millis(1, INT);
        /// How long a partition remembers an idempotent producer that has stopped writing.
        producer_id_expiration: Duration, "producer.id.expiration.ms" = "86400000", millis(1, INT);
        /// How often segments are checked against retention.
        retention_check_interval: Duration, "log.retention.check.interval.ms" = "30000", millis(1, INT);
        /// The memory in which compaction notes keys. A log with more keys than fit is compacted in several passes.
        /// At most a quarter of inflight.memory.bytes is used.
        cleaner_map_bytes: usize, "log.cleaner.dedupe.buffer.size" = "134217728", bytes(KIB, LONG);
        /// How long compaction rests when no log needs it.
        cleaner_backoff: Duration, "log.cleaner.backoff.ms" = "15000", millis(0, INT);
        /// The most that compaction reads in a second.
        cleaner_bytes_per_second: Option<u64>, "log.cleaner.io.max.bytes.per.second" = "9223372036854775807",
            bytes(1, LONG).unlimited_at(LONG);
        /// How often every segment is read to find damage. The first time is ten seconds after a start.
        scrub_interval: Duration, "log.scrub.interval.ms" = "86400000", millis(1, LONG);
        /// The most that this reads in a second.
        scrub_bytes_per_second: u64, "log.scrub.bytes.per.second" = "8388608", bytes(1, LONG);
        /// How much the journal holds between checkpoints. More means fewer checkpoints and a longer recovery.
        /// If many busy partitions fill it, it grows to 128 KiB for each, up to four times this or inflight.memory.bytes.
        journal_bytes: u64, "journal.bytes" = "268435456", bytes(MIB, LONG);
        /// The memory for the newest records of all partitions, from which most reads are served. When that is short,
        /// each active partition adds 16 KiB. At most an eighth of inflight.memory.bytes is used.
        tail_bytes: usize, "tail.bytes" = "50331648", bytes(256 * KIB, LONG);
        /// The threads that serve clients and replication. 0 means half of the cores, and at least one.
        network_threads: usize, "num.network.threads" = "0", count(0, 1024);
    }
    and {
        /// What nodes prove to each other.
        cluster_secret: Option<Secret>,
        /// The process's limit on open files.
        open_file_limit: Option<u64>,
        /// The settings of a topic that overrides none.
        topic_defaults: TopicConfig,
        /// The memory of the container or machine.
        memory_limit: Option<u64>,
    }
}

impl Settings {
    /// How many client connections the node takes.
    pub fn connection_limit(&self) -> usize {
        // Each may hold a segment open as well as its socket.
        let room = self.open_file_limit.map_or(u64::MAX, |limit| (limit.saturating_sub(RESERVED_FILES) / 2).max(8));
        self.max_connections.min(room.try_into().unwrap_or(usize::MAX))
    }

    /// Checks what no single row can.
    pub(crate) fn check(&self) -> Result<(), String> {
        if self.broker_heartbeat_interval >= self.broker_session_timeout {
            return Err("broker.heartbeat.interval.ms must be less than broker.session.timeout.ms".into());
        }
        if (1..crate::memory::LEAST).contains(&self.inflight_memory_bytes) {
            return Err("inflight.memory.bytes must be at least 32MiB, or 0 to follow the container's limit".into());
        }
        if self.group_min_session_timeout > self.group_max_session_timeout {
            return Err("group.min.session.timeout.ms must not exceed group.max.session.timeout.ms".into());
        }
        if let Some(twice) = self.peers.iter().find(|peer| self.peers.iter().filter(|other| other == peer).count() > 1)
        {
            return Err(format!("peers lists {twice} twice; give each node's peer address once"));
        }
        self.check_consumer()?;
        self.topic_defaults.check()
    }
}

/// Bytes that never appear in a log.
#[derive(Clone)]
pub struct Secret(Vec<u8>);

impl Secret {
    /// Leaves out the line ending that editors and `echo` add.
    pub fn new(bytes: impl Into<Vec<u8>>) -> Self {
        let mut bytes = bytes.into();
        while bytes.pop_if(|last| b"\r\n".contains(last)).is_some() {}
        Self(bytes)
    }

    pub fn bytes(&self) -> &[u8] {
        &self.0
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("[hidden]")
    }
}
