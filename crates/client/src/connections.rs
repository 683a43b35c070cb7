//! Connections that are kept for as long as they serve.

use std::collections::BTreeMap;

use sortie_protocol::StrBytes;

use crate::{Client, Connection, Error, Partition, Role};

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Destination {
    Leader(Partition),
    Coordinator(Role, StrBytes),
}

/// Take a connection for each request and give it back if all went well, so that trouble leads to a new lookup.
pub struct Connections {
    client: Client,
    kept: BTreeMap<Destination, Connection>,
}

impl Connections {
    pub fn new(client: &Client) -> Self {
        Self { client: client.clone(), kept: BTreeMap::new() }
    }

    pub async fn take(&mut self, to: &Destination) -> Result<Connection, Error> {
        match (self.kept.remove(to), to) {
            (Some(connection), _) => Ok(connection),
            (None, Destination::Leader(partition)) => self.client.connect_to_leader(partition).await,
            (None, Destination::Coordinator(role, key)) => self.client.connect_to_coordinator(*role, key).await,
        }
    }

    pub fn keep(&mut self, to: Destination, connection: Connection) {
        self.kept.insert(to, connection);
    }
}
