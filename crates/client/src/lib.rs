//! A thin Kafka client, for Sortie's own tools and tests.
//!
//! It runs on a [`sortie_host::Host`], so it works in the simulator too, and knows a broker only by the wire.

mod client;
mod connection;
mod error;
mod partition;
mod producer;
mod reader;

pub use client::Client;
pub use connection::{Connection, Pending};
pub use error::Error;
pub use partition::{Acks, Fetched, Partition, Record};
pub use producer::Producer;
pub use reader::Reader;
