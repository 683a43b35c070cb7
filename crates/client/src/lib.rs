//! A thin Kafka client, for Sortie's own tools and tests.
//!
//! It runs on a [`sortie_host::Host`], so it works in the simulator too, and knows a broker only by the wire.

mod client;
mod connection;
mod connections;
mod coordinator;
mod error;
mod fetch;
mod member;
mod partition;
mod producer;
mod reader;
mod transactional;
mod transactor;

pub use client::{Client, address};
pub use connection::{Connection, Pending};
pub use connections::{Connections, Destination};
pub use coordinator::{Membership, Role};
pub use error::Error;
pub use fetch::{Fetched, Isolation, Record};
pub use member::{GroupProtocol, Member};
pub use partition::{Acks, Edge, Partition};
pub use producer::{MOST_IN_FLIGHT, Producer};
pub use reader::Reader;
pub use transactional::TransactionalProducer;
pub use transactor::{Protocol, Transactor};
