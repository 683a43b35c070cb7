//! What clients wrote and saw, and the anomalies in it. It knows nothing of the simulator, a client or a clock.
//!
//! An operation succeeds, is refused for certain, or has an unknown outcome, which needs no report. Report a request
//! before it is sent and an answer after it has come; clients on several threads share a history behind a lock. Only
//! successes that were promised to survive belong here, so not those under `acks=1`.
//!
//! Time and memory grow in step with the number of offsets that were written and read.

mod anomaly;
mod copy;
mod group;
mod markers;
mod partition;
mod record;
mod tenures;
#[cfg(test)]
mod tests;
mod transactions;

pub use anomaly::{Anomaly, Gauge, recovered, stabilised};
pub use group::{Commit, Floor, GroupHistory};
pub use markers::{Marker, Markers};
pub use partition::History;
pub use record::{Key, Record, Stored, Value};
pub use transactions::{Input, Instance, Sent, Transaction, Transactions};
