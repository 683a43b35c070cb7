//! Kafka's wire format: guarded decoding, record batches, compression, ids and error codes. It does no I/O.

pub mod batch;
pub mod compression;
mod error;
pub mod fetch_response;
mod ids;
pub mod wire;

pub use error::{ApiError, ErrorCode, is_retried};
pub use ids::*;
pub use kafka_protocol::messages;
pub use kafka_protocol::protocol::StrBytes;
pub use uuid::Uuid;

/// The same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    let rng_seed = proptest::test_runner::RngSeed::Fixed(1);
    proptest::test_runner::Config { cases, rng_seed, failure_persistence: None, ..Default::default() }
}
