//! Kafka's wire format: guarded decoding, record batches, compression, ids and error codes. It does no I/O.

pub mod batch;
mod compression;
mod error;
mod ids;
pub mod wire;

pub use error::{ApiError, ErrorCode};
pub use ids::*;
pub use kafka_protocol::messages;
pub use kafka_protocol::protocol::StrBytes;
pub use uuid::Uuid;
