//! A whole node: start-up and shutdown, client connections, and a handler for each request.
//!
//! It knows nothing of the command line or of HTTP.

mod api;
mod connection;
mod memory;
mod node;
mod repair;

use std::sync::Arc;

use sortie_cluster::{Cluster, Me};
use sortie_config::Settings;
use sortie_coordinator::{Groups, Transactions};
use sortie_host::Host;
use sortie_replica::Replicas;

pub use crate::node::{Node, StartError};
pub use crate::repair::Repair;

/// What handlers work with, once the node has joined its cluster.
pub(crate) struct Broker {
    pub host: Host,
    pub settings: Arc<Settings>,
    pub me: Me,
    pub cluster: Cluster,
    pub replicas: Replicas,
    pub groups: Groups,
    pub transactions: Transactions,
    memory: memory::Memory,
}
