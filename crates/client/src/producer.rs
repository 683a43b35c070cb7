//! An idempotent producer for one partition.

use std::collections::VecDeque;

use bytes::Bytes;
use sortie_protocol::batch::{self, Builder};
use sortie_protocol::messages::{InitProducerIdRequest, ProduceRequest};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

use crate::{Acks, Client, Connection, Error, Partition, Pending};

/// A broker recognises a retry of only this many of a producer's latest batches.
pub const MOST_IN_FLIGHT: usize = 5;

/// Writes each batch once and in order, whatever is lost or retried on the way.
pub struct Producer {
    client: Client,
    partition: Partition,
    next: batch::Producer,
    unacknowledged: VecDeque<Bytes>,
    leader: Option<Leader>,
}

struct Leader {
    connection: Connection,
    /// For the oldest of the unacknowledged batches.
    in_flight: VecDeque<Pending<ProduceRequest>>,
}

impl Connection {
    /// Asks for the id of a new idempotent producer.
    pub async fn new_producer(&mut self) -> Result<batch::Producer, Error> {
        let response = self.call(&InitProducerIdRequest::default().with_transactional_id(None)).await?;
        Error::check(response.error_code, None)?;
        let (id, epoch) = (ProducerId(response.producer_id.0), ProducerEpoch(response.producer_epoch));
        Ok(batch::Producer { id, epoch, first_sequence: 0 })
    }
}

impl Producer {
    /// Waits until the cluster issues a producer id.
    pub async fn new(client: &Client, partition: &Partition) -> Result<Self, Error> {
        let next = client.retry(|| async { client.connect_to_any().await?.new_producer().await }).await?;
        Ok(Self {
            client: client.clone(),
            partition: partition.clone(),
            next,
            unacknowledged: VecDeque::new(),
            leader: None,
        })
    }

    /// Whether a batch pushed now would be sent without waiting for an earlier one.
    pub fn has_room(&self) -> bool {
        self.unacknowledged.len() < MOST_IN_FLIGHT
    }

    /// Queues a batch. Nothing is sent except during [`Producer::acknowledgement`].
    pub fn push(&mut self, batch: Builder) {
        let batch = batch.producer(self.next).finish();
        self.next.first_sequence = self.next.first_sequence.wrapping_add(batch.header.record_count) & i32::MAX;
        self.unacknowledged.push_back(batch.bytes);
    }

    /// The offset of the oldest unacknowledged batch, once all in-sync replicas have it; `None` if there is no such
    /// batch. Retries for as long as that can help, and is safe to cancel. After an error the producer is of no use.
    pub async fn acknowledgement(&mut self) -> Result<Option<Offset>, Error> {
        while !self.unacknowledged.is_empty() {
            match self.exchange().await {
                Ok(offset) => return Ok(Some(offset)),
                Err(error) => self.client.back_off(error).await?,
            }
        }
        Ok(None)
    }

    /// Keeps the connection only if all goes well, so that after any trouble every batch is sent again, in order.
    async fn exchange(&mut self) -> Result<Offset, Error> {
        let Leader { mut connection, mut in_flight } = match self.leader.take() {
            Some(leader) => leader,
            None => Leader { connection: self.client.connect_to_leader(&self.partition).await?, in_flight: [].into() },
        };
        for batch in self.unacknowledged.iter().take(MOST_IN_FLIGHT).skip(in_flight.len()) {
            let timeout_ms = self.client.broker_timeout_ms();
            in_flight.push_back(connection.send_batch(&self.partition, batch.clone(), Acks::All, timeout_ms).await?);
        }
        let offset = connection.receive_offset(in_flight.pop_front().expect("a batch is unacknowledged")).await?;
        self.unacknowledged.pop_front();
        self.leader = Some(Leader { connection, in_flight });
        Ok(offset)
    }
}
