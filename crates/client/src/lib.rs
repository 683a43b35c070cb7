//! A thin Kafka client, for Sortie's own tools and tests.
//!
//! It runs on a [`sortie_host::Host`], so it works in the simulator too, and knows a broker only by the wire.

mod client;
mod connection;
mod error;
mod partition;
mod producer;
mod reader;

pub use client::{Client, address};
pub use connection::{Connection, Pending};
pub use error::Error;
pub use partition::{Acks, Edge, Fetched, Partition, Record};
pub use producer::{MOST_IN_FLIGHT, Producer};
pub use reader::Reader;
