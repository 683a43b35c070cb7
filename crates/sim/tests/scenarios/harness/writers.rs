//! Producers that tell a log's history what they send and how it ends.

use std::collections::VecDeque;

use sortie_client::{Acks, Connection, Error, Pending, Producer};
use sortie_history::Value;
use sortie_protocol::Offset;
use sortie_protocol::messages::ProduceRequest;

use super::{Log, Shape};

/// An idempotent producer. Any error that it cannot retry fails the run.
pub struct Writer {
    log: Log,
    id: u64,
    pub producer: Producer,
    batches: VecDeque<Vec<Value>>,
}

impl Writer {
    pub(super) async fn new(log: &Log) -> Self {
        let producer = Producer::new(&log.client, &log.partition).await.unwrap();
        Self { log: log.clone(), id: log.new_writer(), producer, batches: VecDeque::new() }
    }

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
        self.log.note_acknowledged(&self.batches.pop_front()?, base);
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

    /// The answer to the oldest write.
    pub async fn answer(&mut self) -> Result<Offset, Error> {
        let (pending, values) = self.unanswered.pop_front().expect("a write is unanswered");
        let answer = self.connection.receive_offset(pending).await;
        self.log.note_answer(&values, self.acks, &answer);
        answer
    }
}
