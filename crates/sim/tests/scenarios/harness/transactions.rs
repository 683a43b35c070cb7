//! Transactional producers and `read_committed` readers, for scenarios whose records are short texts.

use sortie_client::{Protocol, Reader, Record, Role, TransactionalProducer, Transactor};
use sortie_copier::as_marker;
use sortie_history::Markers;
use sortie_protocol::batch::{Builder, Codec};
use sortie_protocol::{Offset, Timestamp};

use super::{Cluster, Log, Node, Replica, eventually, promptly};

const TIMEOUT_MS: i32 = 60_000;

impl Cluster {
    /// A producer that has replaced any other with this id. Its `transactor` has the single steps.
    pub async fn transactional(&self, id: &str, protocol: Protocol) -> TransactionalProducer {
        self.transactional_within(TIMEOUT_MS, id, protocol).await
    }

    /// The same, with its own transaction timeout.
    pub async fn transactional_within(&self, timeout_ms: i32, id: &str, protocol: Protocol) -> TransactionalProducer {
        let mut producer = TransactionalProducer::new(&self.client, Transactor::new(id, protocol, timeout_ms));
        promptly("InitProducerId", producer.init()).await.unwrap();
        producer
    }

    /// The node that is said to coordinate a group or a transactional id.
    pub async fn coordinator(&self, role: Role, key: &str) -> &Node {
        let find = async || self.client.find_coordinator(role, key).await.map_err(|error| error.to_string());
        self.node(eventually(find).await.0)
    }
}

impl Log {
    /// A batch of records written as `value`, `key=value`, or `key=` for a tombstone. The history cannot judge those,
    /// so [`Cluster::verify`] demands instead that every transaction ends, and that all replicas commit the same.
    pub fn texts(&self, texts: &[&str]) -> Builder {
        self.forgo_history();
        let mut batch = Builder::new(Codec::None);
        for text in texts {
            let (key, value) = text.split_once('=').map_or((None, *text), |(key, value)| (Some(key), value));
            let value = Some(value.as_bytes()).filter(|value| !value.is_empty());
            batch.push(Timestamp(self.world.wall_ms()), key.map(str::as_bytes), value, &[]);
        }
        batch
    }

    /// All that a `read_committed` reader is given now, in the same form. Markers may still be on their way.
    pub async fn committed(&self) -> Vec<String> {
        texts(&self.read_committed(self.start().await).await)
    }

    /// The same, once no transaction is open.
    pub async fn committed_once_stable(&self) -> Vec<String> {
        self.stable().await;
        self.committed().await
    }

    /// Reads from an offset to the last stable offset.
    pub async fn read_committed(&self, from: Offset) -> Vec<Record> {
        let (mut reader, mut records) = (Reader::committed(&self.client, &self.partition, from), Vec::new());
        // Unlike a fetch, this is answered only by a leader whose high watermark has caught up.
        let (stable, _) = eventually(async || self.stable_and_end().await).await;
        while reader.position() < stable {
            records.extend(promptly("a committed read", reader.poll()).await.unwrap().records);
        }
        records
    }

    /// Waits until the last stable offset has reached the end, and returns it.
    pub async fn stable(&self) -> Offset {
        let look = async || match self.stable_and_end().await? {
            (stable, end) if stable < end => {
                Err(format!("{} is stable to {stable}, and ends at {end}", self.partition))
            }
            (stable, _) => Ok(stable),
        };
        eventually(look).await
    }

    async fn stable_and_end(&self) -> Result<(Offset, Offset), String> {
        let ask = async {
            let mut leader = self.client.connect_to_leader(&self.partition).await?;
            let end = leader.end_offset(&self.partition).await?;
            leader.last_stable_offset(&self.partition).await.map(|stable| (stable, end))
        };
        ask.await.map_err(|error| format!("{}: {error}", self.partition))
    }

    /// Fails the run unless a replica's own markers commit what a reader was `given`, cleaning apart.
    pub(super) fn compare_committed(&self, name: &str, given: &Replica, stored: &Replica) {
        let markers = Markers::new(stored.markers.iter().map(as_marker));
        let commits = |record: &&Record| {
            let commits = markers.commits(record.transaction.map(|id| id.0), record.offset.0);
            commits.unwrap_or_else(|| panic!("{name} has no marker for offset {} of {}", record.offset, self.partition))
        };
        let essence = |mut records: Vec<&Record>| {
            records.retain(|record| record.offset >= given.start.max(stored.start));
            let is_last = |it: &Record| !records.iter().any(|later| later.offset > it.offset && later.key == it.key);
            let stays = |it: &&Record| !self.is_compacted() || it.value.is_some() && is_last(it);
            Vec::from_iter(records.iter().copied().filter(stays).map(|it| (it.offset, text(it))))
        };
        let stored = essence(stored.records.iter().filter(commits).collect());
        assert_eq!(stored, essence(given.records.iter().collect()), "{} on {name}, and as read", self.partition);
    }
}

/// The records as [`Log::texts`] takes them.
pub fn texts(records: &[Record]) -> Vec<String> {
    records.iter().map(text).collect()
}

fn text(record: &Record) -> String {
    let value = String::from_utf8_lossy(record.value.as_deref().unwrap_or_default());
    record.key.as_ref().map_or_else(|| value.to_string(), |key| format!("{}={value}", String::from_utf8_lossy(key)))
}
