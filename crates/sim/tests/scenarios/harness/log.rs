//! A partition, with the history of all that clients have done to it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use sortie_client::{Acks, Client, Connection, Error, Fetched, Partition, Pending, Producer, Reader};
use sortie_protocol::batch::{Builder, Codec};
use sortie_protocol::messages::ProduceRequest;
use sortie_protocol::{ErrorCode, Offset, PartitionId, Timestamp};
use sortie_sim::{History, Value};

use super::{Node, promptly};

/// The errors after which a write may yet be in the log (P6).
const INDEFINITE: [ErrorCode; 4] = [
    ErrorCode::RequestTimedOut,
    ErrorCode::NotEnoughReplicasAfterAppend,
    ErrorCode::NotLeaderOrFollower,
    ErrorCode::KafkaStorageError,
];
/// When every simulated clock starts.
const TIMESTAMP: Timestamp = Timestamp(sortie_sim::EPOCH_MS);

/// Each record's offset and value.
pub type Values = Vec<(i64, Vec<u8>)>;

/// Cheap to clone.
#[derive(Clone)]
pub struct Log {
    pub partition: Partition,
    pub client: Client,
    /// Retention deletes its oldest records, so a copy may start anywhere.
    pub(super) is_trimmed: bool,
    history: Arc<Mutex<History>>,
    writers: Arc<AtomicU64>,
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
    pub(super) fn new(partition: Partition, client: &Client, is_trimmed: bool) -> Self {
        Self { partition, client: client.clone(), is_trimmed, history: Arc::default(), writers: Arc::default() }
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
        let producer = Producer::new(&self.client, &self.partition).await.unwrap();
        Writer { log: self.clone(), id: self.new_writer(), producer, batches: VecDeque::new() }
    }

    /// Sends one record straight to a node, with no producer id and no retry, and does not wait for the answer.
    pub async fn offer(&self, node: &Node, acks: Acks) -> Offer {
        let mut offer = Offer::new(self, node.connect().await, acks, 100_000);
        offer.send(Shape::SMALL).await.unwrap();
        offer
    }

    /// Asks for the end offset, and checks the answer against all that was known before.
    pub async fn end_offset(&self, connection: &mut Connection) -> Result<Offset, Error> {
        let floor = self.known_end();
        let end = connection.end_offset(&self.partition).await?;
        self.history.lock().end_offset(floor.0, end.0);
        Ok(end)
    }

    /// Polls the reader, and notes what it was given.
    pub async fn poll(&self, reader: &mut Reader) -> Fetched {
        let position = reader.position();
        let fetched = reader.poll().await;
        let fetched = fetched.unwrap_or_else(|error| panic!("reading {} at {position}: {error}", self.partition));
        let records = fetched.records.iter().map(|it| (it.offset.0, it.value.as_deref().unwrap_or_default()));
        self.history.lock().read(position.0, records);
        fetched
    }

    pub async fn read_all(&self) -> Values {
        let (mut reader, mut values) = (Reader::new(&self.client, &self.partition, Offset(0)), Values::new());
        let read = async {
            loop {
                let fetched = self.poll(&mut reader).await;
                values.extend(fetched.records.into_iter().map(|it| (it.offset.0, it.value.unwrap_or_default())));
                // A new leader's high watermark may still be on its way up.
                if fetched.next >= fetched.high_watermark.max(self.known_end()) {
                    return;
                }
            }
        };
        _ = tokio::time::timeout(super::PATIENCE, read).await;
        values
    }

    pub(super) fn check_copy(&self, name: &str, copy: Values) {
        let mut history = self.history.lock();
        let start = copy.first().filter(|_| self.is_trimmed).map_or(0, |(offset, _)| *offset);
        history.final_copy(name, start, &copy);
        let anomalies = history.take_anomalies();
        let (count, first) = (anomalies.len(), &anomalies[..anomalies.len().min(5)]);
        assert!(count == 0, "{} has {count} anomalies after a look at {name}, first {first:?}", self.partition);
    }

    fn new_writer(&self) -> u64 {
        self.writers.fetch_add(1, Relaxed)
    }

    fn batch(&self, writer: u64, shape: Shape) -> (Builder, Vec<Value>) {
        let mut batch = Builder::new(shape.codec);
        let mut add = |_| {
            let (value, bytes) = self.history.lock().send(writer, shape.record_bytes);
            batch.push(TIMESTAMP, None, Some(&bytes), &[]);
            value
        };
        let values = (0..shape.records).map(&mut add).collect();
        (batch, values)
    }

    fn acknowledged(&self, values: &[Value], base: Offset) {
        let mut history = self.history.lock();
        (base.0..).zip(values).for_each(|(offset, &value)| history.acknowledged(value, offset));
    }
}

/// An idempotent producer. Any error that it cannot retry fails the run.
pub struct Writer {
    log: Log,
    id: u64,
    pub producer: Producer,
    batches: VecDeque<Vec<Value>>,
}

impl Writer {
    pub fn push(&mut self, shape: Shape) {
        let (batch, values) = self.log.batch(self.id, shape);
        self.producer.push(batch);
        self.batches.push_back(values);
    }

    /// Waits until the oldest batch is acknowledged, unless there is none. Safe to cancel.
    pub async fn next(&mut self) -> Option<Offset> {
        let base = self.producer.acknowledgement().await;
        let base =
            base.unwrap_or_else(|error| panic!("writing to {}: {:?}: {error}", self.log.partition, error.code()))?;
        self.log.acknowledged(&self.batches.pop_front()?, base);
        Some(base)
    }

    pub async fn flush(&mut self) {
        while self.next().await.is_some() {}
    }
}

/// Writes that are sent once, over one connection.
pub struct Offer {
    log: Log,
    id: u64,
    connection: Connection,
    acks: Acks,
    timeout_ms: i32,
    unanswered: VecDeque<(Pending<ProduceRequest>, Vec<Value>)>,
}

impl Offer {
    pub fn new(log: &Log, connection: Connection, acks: Acks, timeout_ms: i32) -> Self {
        Self { log: log.clone(), id: log.new_writer(), connection, acks, timeout_ms, unanswered: VecDeque::new() }
    }

    pub async fn send(&mut self, shape: Shape) -> Result<(), Error> {
        let (batch, values) = self.log.batch(self.id, shape);
        let sent = self.connection.send_batch(&self.log.partition, batch.finish().bytes, self.acks, self.timeout_ms);
        self.unanswered.push_back((sent.await?, values));
        Ok(())
    }

    /// The answer to the oldest write. Success under `Acks::Leader` promises nothing, so the history is not told.
    pub async fn answer(&mut self) -> Result<Offset, Error> {
        let (pending, values) = self.unanswered.pop_front().expect("a write is unanswered");
        let answer = self.connection.receive_offset(pending).await;
        match &answer {
            Ok(base) if self.acks == Acks::All => self.log.acknowledged(&values, *base),
            Err(error) if error.code().is_some_and(|code| !INDEFINITE.contains(&code)) => {
                values.into_iter().for_each(|value| self.log.history.lock().refused(value));
            }
            _ => {}
        }
        answer
    }
}
