//! Reads one partition from an offset on, following its leader.

use sortie_protocol::Offset;

use crate::fetch::FETCH_BYTES;
use crate::{Client, Connection, Error, Fetched, Isolation, Partition};

/// How long a broker may hold a fetch when there is nothing new.
const WAIT_MS: i32 = 500;

pub struct Reader {
    client: Client,
    partition: Partition,
    position: Offset,
    isolation: Isolation,
    leader: Option<Connection>,
}

impl Reader {
    pub fn new(client: &Client, partition: &Partition, from: Offset) -> Self {
        let (client, partition) = (client.clone(), partition.clone());
        Self { client, partition, position: from, isolation: Isolation::Uncommitted, leader: None }
    }

    /// A reader under `read_committed`.
    pub fn committed(client: &Client, partition: &Partition, from: Offset) -> Self {
        Self { isolation: Isolation::Committed, ..Self::new(client, partition, from) }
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
        let fetched = leader.fetch_up_to(FETCH_BYTES, self.isolation, &self.partition, self.position, WAIT_MS).await?;
        (self.position, self.leader) = (fetched.next, Some(leader));
        Ok(fetched)
    }
}
