//! A partition, with the history of all that clients have done to it.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use sortie_client::{Acks, Client, Error, Fetched, Partition, Reader, Record};
use sortie_copier::as_seen;
use sortie_history::{Anomaly, History, Key, Value};
use sortie_protocol::batch::{Builder, Codec, Marker};
use sortie_protocol::messages::create_topics_request::CreatableTopicConfig;
use sortie_protocol::{ErrorCode, Offset, PartitionId, Timestamp};
use sortie_sim::{Rng, World};

use super::{Node, Offer, Writer, promptly};

/// The errors after which a write may yet be in the log (P6).
const INDEFINITE: [ErrorCode; 4] = [
    ErrorCode::RequestTimedOut,
    ErrorCode::NotEnoughReplicasAfterAppend,
    ErrorCode::NotLeaderOrFollower,
    ErrorCode::KafkaStorageError,
];
/// On a compacted log, each record takes one of this many keys. They move on, so that most keys come to rest.
const LIVE_KEYS: u32 = 8;
const RECORDS_PER_NEW_KEY: u32 = 10;

/// Each record's offset and value.
pub type Values = Vec<(i64, Vec<u8>)>;

/// A log as one replica or reader has it.
#[derive(Default)]
pub struct Replica {
    pub start: Offset,
    pub records: Vec<Record>,
    pub markers: Vec<(Offset, Marker)>,
}

impl Replica {
    pub fn values(&self) -> Values {
        self.records.iter().map(|record| (record.offset.0, record.value.clone().unwrap_or_default())).collect()
    }
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Log {
    pub partition: Partition,
    pub client: Client,
    pub(super) world: World,
    retention_ms: Option<i64>,
    /// On a compacted log, where keys come from, and how many have been drawn.
    keys: Option<Arc<Mutex<(Rng, u32)>>>,
    history: Arc<Mutex<History>>,
    /// It holds records that the history knows nothing of.
    forgoes_history: Arc<AtomicBool>,
    writers: Arc<AtomicU64>,
    acknowledged: Arc<AtomicU64>,
}

#[derive(Clone, Copy)]
pub struct Shape {
    pub records: usize,
    pub record_bytes: usize,
    pub codec: Codec,
}

impl Shape {
    pub const SMALL: Self = Self { records: 1, record_bytes: 100, codec: Codec::None };
}

impl Log {
    /// `configs` are its topic's own settings, which say what may leave the log.
    pub fn new(partition: Partition, client: &Client, world: &World, configs: &[CreatableTopicConfig]) -> Self {
        let config = |name: &str| configs.iter().find(|it| *it.name == *name).and_then(|it| it.value.as_deref());
        let is_compacted = config("cleanup.policy").is_some_and(|policy| policy.contains("compact"));
        let mut rng = world.rng(&format!("{partition} of {:?}", partition.topic_id));
        let mut history = if is_compacted { History::compacted(rng.u32(..)) } else { History::new(rng.u32(..)) };
        let limit = |name| config(name).and_then(|limit| limit.parse::<i64>().ok()).filter(|&limit| limit >= 0);
        match (limit("retention.bytes"), limit("retention.ms")) {
            (Some(bytes), None) => history.retain_bytes(bytes as u64),
            (Some(_), Some(_)) => history.may_delete_before(i64::MAX),
            (None, _) => {}
        }
        Self {
            partition,
            client: client.clone(),
            world: world.clone(),
            retention_ms: limit("retention.ms"),
            keys: is_compacted.then(|| Arc::new(Mutex::new((rng, 0)))),
            history: Arc::new(Mutex::new(history)),
            forgoes_history: Arc::default(),
            writers: Arc::default(),
            acknowledged: Arc::default(),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        let mut history = self.history.lock();
        if let Some(ms) = self.retention_ms {
            history.may_expire_before(self.world.latest_wall_ms() - ms);
        }
        history
    }

    pub fn forgo_history(&self) {
        self.forgoes_history.store(true, Relaxed);
    }

    pub(super) fn has_history(&self) -> bool {
        !self.forgoes_history.load(Relaxed)
    }

    pub(super) fn is_compacted(&self) -> bool {
        self.keys.is_some()
    }

    /// How many records have been acknowledged under `acks=all`.
    pub fn acknowledged_records(&self) -> u64 {
        self.acknowledged.load(Relaxed)
    }

    pub fn id(&self) -> PartitionId {
        PartitionId { topic: self.partition.topic_id, index: self.partition.index }
    }

    /// The end of all that any client has seen committed.
    pub fn known_end(&self) -> Offset {
        Offset(self.history.lock().known_end())
    }

    /// Writes one small batch after another, and waits until all are acknowledged.
    pub async fn write(&self, batches: usize) {
        let write = async {
            let mut writer = self.writer().await;
            (0..batches).for_each(|_| writer.push(Shape::SMALL));
            writer.flush().await;
        };
        promptly(&format!("a write to {}", self.partition), write).await;
    }

    pub async fn writer(&self) -> Writer {
        Writer::new(self).await
    }

    /// Sends one record straight to a node, with no producer id and no retry, and does not wait for the answer.
    pub async fn offer(&self, node: &Node, acks: Acks) -> Offer {
        let mut offer = Offer::new(self, node.connect().await, acks, 100_000);
        offer.send(Shape::SMALL).await.unwrap();
        offer
    }

    /// Polls the reader, and notes what it was given. If its position has been deleted, it goes on from the start.
    pub async fn poll(&self, reader: &mut Reader) -> Fetched {
        self.poll_from(reader).await.1
    }

    /// The same, with the position that it read from.
    async fn poll_from(&self, reader: &mut Reader) -> (Offset, Fetched) {
        loop {
            let position = reader.position();
            match reader.poll().await {
                Ok(fetched) => {
                    self.history().read(position.0, fetched.records.iter().map(as_seen));
                    return (position, fetched);
                }
                Err(error) if error.code() == Some(ErrorCode::OffsetOutOfRange) => {
                    self.history().out_of_range(position.0);
                    *reader = Reader::new(&self.client, &self.partition, self.start().await);
                }
                Err(error) => panic!("reading {} at {position}: {error}", self.partition),
            }
        }
    }

    /// Reads from the start to the end, for as long as that takes.
    pub async fn read_into(&self, copy: &mut Replica) {
        let mut reader = Reader::new(&self.client, &self.partition, Offset(0));
        loop {
            let position = reader.position();
            let (from, fetched) = self.poll_from(&mut reader).await;
            if from != position {
                *copy = Replica { start: from, ..Replica::default() };
            }
            copy.records.extend(fetched.records);
            // A new leader's high watermark may still be on its way up.
            if fetched.next >= fetched.high_watermark.max(self.known_end()) {
                return;
            }
        }
    }

    pub async fn read_all(&self) -> Values {
        self.read_copy().await.values()
    }

    pub(super) async fn read_copy(&self) -> Replica {
        if !self.has_history() {
            self.stable().await;
            let start = self.start().await;
            return Replica { start, records: self.read_committed(start).await, markers: Vec::new() };
        }
        let mut copy = Replica::default();
        _ = tokio::time::timeout(super::PATIENCE, self.read_into(&mut copy)).await;
        copy
    }

    /// Fails the run if the history, with this as its outcome, has an anomaly.
    pub fn check_copy(&self, name: &str, copy: &Replica) {
        self.history().final_copy(name, copy.start.0, copy.records.iter().map(as_seen));
        assert_no_anomaly(&format!("{}, after a look at {name}", self.partition), &self.history().take_anomalies());
    }

    pub fn new_writer(&self) -> u64 {
        self.writers.fetch_add(1, Relaxed)
    }

    /// Records that the history knows to be on their way. On a compacted log they have keys, and some are tombstones.
    pub fn batch(&self, writer: u64, shape: Shape) -> (Builder, Vec<Value>) {
        let (mut batch, mut history, now) = (Builder::new(shape.codec), self.history(), self.world.wall_ms());
        history.stamp(now);
        let mut add = |_| {
            let Some((key, is_tombstone)) = self.keys.as_ref().map(|keys| next_key(&mut keys.lock())) else {
                let (value, bytes) = history.send(writer, shape.record_bytes);
                batch.push(Timestamp(now), None, Some(&bytes), &[]);
                return value;
            };
            let (value, bytes) = history.send_keyed(writer, key, (!is_tombstone).then_some(shape.record_bytes));
            batch.push(Timestamp(now), Some(&key.bytes()), bytes.as_deref(), &[]);
            value
        };
        let values = (0..shape.records).map(&mut add).collect();
        (batch, values)
    }

    /// Notes the answer to a batch that was sent once. Success under `Acks::Leader` promises nothing.
    pub fn note_answer(&self, values: &[Value], acks: Acks, answer: &Result<Offset, Error>) {
        match answer {
            Ok(base) if acks == Acks::All => self.note_acknowledged(values, *base),
            Err(error) if error.code().is_some_and(|code| !INDEFINITE.contains(&code)) => {
                values.iter().for_each(|&value| self.history().refused(value));
            }
            _ => {}
        }
    }

    pub(super) fn note_acknowledged(&self, values: &[Value], base: Offset) {
        let mut history = self.history();
        (base.0..).zip(values).for_each(|(offset, &value)| history.acknowledged(value, offset));
        self.acknowledged.fetch_add(values.len() as u64, Relaxed);
    }
}

/// A key, and whether to delete it.
fn next_key((rng, drawn): &mut (Rng, u32)) -> (Key, bool) {
    *drawn += 1;
    (Key(*drawn / RECORDS_PER_NEW_KEY + rng.u32(..LIVE_KEYS)), rng.u32(..3) == 0)
}

pub fn assert_no_anomaly(place: &str, anomalies: &[Anomaly]) {
    let (count, first) = (anomalies.len(), &anomalies[..anomalies.len().min(5)]);
    assert!(count == 0, "the checker found {first:?}, of {count} anomalies in {place}");
}
