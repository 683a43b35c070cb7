//! Reads one partition from an offset on, following its leader.

use sortie_protocol::Offset;

use crate::{Client, Connection, Error, Fetched, Partition};

/// How long a broker may hold a fetch when there is nothing new.
const WAIT_MS: i32 = 500;

pub struct Reader {
    client: Client,
    partition: Partition,
    position: Offset,
    leader: Option<Connection>,
}

impl Reader {
    pub fn new(client: &Client, partition: &Partition, from: Offset) -> Self {
        Self { client: client.clone(), partition: partition.clone(), position: from, leader: None }
    }

    /// The offset that the next poll starts at.
    pub fn position(&self) -> Offset {
        self.position
    }

    /// The next records, or none after a short wait. Retries for as long as that can help, and is safe to cancel.
    pub async fn poll(&mut self) -> Result<Fetched, Error> {
        loop {
            match self.fetch().await {
                Err(error) => self.client.back_off(error).await?,
                fetched => return fetched,
            }
        }
    }

    async fn fetch(&mut self) -> Result<Fetched, Error> {
        let mut leader = match self.leader.take() {
            Some(leader) => leader,
            None => self.client.connect_to_leader(&self.partition).await?,
        };
        let fetched = leader.fetch(&self.partition, self.position, WAIT_MS).await?;
        (self.position, self.leader) = (fetched.next, Some(leader));
        Ok(fetched)
    }
}
