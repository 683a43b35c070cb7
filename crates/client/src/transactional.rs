//! A transactional producer that finds its brokers and retries.

use std::collections::BTreeSet;

use bytes::Bytes;
use sortie_protocol::Offset;
use sortie_protocol::batch::{Builder, Outcome};

use crate::{Client, Connection, Connections, Destination, Error, Membership, Partition, Protocol, Role, Transactor};

/// Each call retries for as long as that can help, and is safe to cancel.
pub struct TransactionalProducer {
    pub transactor: Transactor,
    /// How often it has sent a request again. After that, a refusal says nothing about the earlier attempt.
    pub retries: u64,
    client: Client,
    connections: Connections,
    /// What the older protocol has added to the open transaction.
    added: BTreeSet<Destination>,
}

/// Repeats a step, and keeps the connection only if it succeeds.
macro_rules! persist {
    ($self:ident, $to:expr, |$connection:ident| $step:expr) => {{
        let to = $to;
        loop {
            let attempt = async {
                let mut $connection = $self.take_connection(&to).await?;
                let done = $step.await?;
                $self.connections.keep(to.clone(), $connection);
                Ok::<_, Error>(done)
            };
            match attempt.await {
                Ok(done) => break done,
                Err(error) => $self.client.back_off(error).await?,
            }
            $self.retries += 1;
        }
    }};
}

impl TransactionalProducer {
    pub fn new(client: &Client, mut transactor: Transactor) -> Self {
        transactor.write_timeout_ms = client.broker_timeout_ms();
        Self {
            transactor,
            retries: 0,
            client: client.clone(),
            connections: Connections::new(client),
            added: BTreeSet::new(),
        }
    }

    /// See [`Transactor::init`].
    pub async fn init(&mut self) -> Result<(), Error> {
        persist!(self, self.coordinator(), |coordinator| self.transactor.init(&mut coordinator));
        self.added.clear();
        Ok(())
    }

    /// Returns the offset of the batch's first record.
    pub async fn send(&mut self, partition: &Partition, batch: Builder) -> Result<Offset, Error> {
        self.add_partition(partition).await?;
        let sealed = self.transactor.seal(partition, batch);
        self.produce(partition, sealed).await
    }

    /// The first half of [`Self::send`]. Does nothing where the protocol needs nothing.
    pub async fn add_partition(&mut self, partition: &Partition) -> Result<(), Error> {
        let leader = Destination::Leader(partition.clone());
        if self.must_add(&leader) {
            persist!(self, self.coordinator(), |coordinator| self
                .transactor
                .add_partition(&mut coordinator, partition));
            self.added.insert(leader);
        }
        Ok(())
    }

    /// The second half, for a batch from [`Transactor::seal`].
    pub async fn produce(&mut self, partition: &Partition, sealed: Bytes) -> Result<Offset, Error> {
        let to = Destination::Leader(partition.clone());
        Ok(persist!(self, to, |leader| self.transactor.produce(&mut leader, partition, sealed.clone())))
    }

    /// Commits a group's offset if the transaction commits.
    pub async fn send_offset(&mut self, by: &Membership, partition: &Partition, offset: Offset) -> Result<(), Error> {
        let group = Destination::Coordinator(Role::Group, by.group.0.clone());
        if self.must_add(&group) {
            persist!(self, self.coordinator(), |coordinator| self.transactor.add_group(&mut coordinator, &by.group));
            self.added.insert(group.clone());
        }
        persist!(self, group, |coordinator| self.transactor.commit_offset(&mut coordinator, by, partition, offset));
        Ok(())
    }

    pub async fn end(&mut self, outcome: Outcome) -> Result<(), Error> {
        persist!(self, self.coordinator(), |coordinator| self.transactor.end(&mut coordinator, outcome));
        self.added.clear();
        Ok(())
    }

    pub fn coordinator(&self) -> Destination {
        Destination::Coordinator(Role::Transaction, self.transactor.id.0.clone())
    }

    /// Gives up the connection that its next request there would have used, so that one opens another.
    pub async fn take_connection(&mut self, to: &Destination) -> Result<Connection, Error> {
        self.connections.take(to).await
    }

    fn must_add(&self, destination: &Destination) -> bool {
        self.transactor.protocol == Protocol::Older && !self.added.contains(destination)
    }
}
