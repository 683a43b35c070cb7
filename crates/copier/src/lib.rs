//! Transactional read-process-write loops that report to the history checker, for the simulator and for real nodes.
//!
//! Feeders write inputs in transactions. Copiers share them out as a group, and commit one output for each together
//! with its offset. Watchers read it all under `read_committed`. An error that would stop an application is a panic.

mod audit;
mod loops;
mod pace;
mod work;
mod writer;

use std::sync::atomic::AtomicI64;

use parking_lot::{Mutex, MutexGuard};
use sortie_client::{Client, Destination, Error, Member, Partition, Role};
use sortie_history::{GroupHistory, History, Transactions};
use sortie_host::Host;

pub use self::audit::{Marks, as_marker, as_seen};
pub use self::pace::Pace;
pub use self::work::Work;
pub use self::writer::Writer;

/// How long a transaction may stay open, and a classic member may be silent.
pub const TIMEOUT_MS: i32 = 2500;

/// A topic's name, partitions and settings.
pub type Topic = (&'static str, i32, &'static [(&'static str, &'static str)]);

/// Their partitions, in this order, are the logs that the history numbers.
pub const TOPICS: [Topic; 4] = [
    ("inputs", INPUTS as i32, &[]),
    ("outputs", OUTPUTS.len() as i32, &[]),
    (
        "table",
        1,
        &[
            ("cleanup.policy", "compact"),
            ("segment.ms", "1000"),
            ("min.cleanable.dirty.ratio", "0.01"),
            ("delete.retention.ms", "1000"),
        ],
    ),
    ("recent", 1, &[("segment.ms", "1000"), ("retention.bytes", "3000")]),
];
const INPUTS: usize = 2;
const OUTPUTS: [usize; 2] = [2, 3];
const COMPACTED: usize = 4;
const TRIMMED: usize = 5;

/// One group, its topics, and the history of all that was done to them.
pub struct Pipeline {
    pub group: String,
    pub logs: Vec<Partition>,
    host: Host,
    client: Client,
    history: Mutex<Transactions>,
    /// For each input, the furthest that the group's offset was seen to be.
    processed: [AtomicI64; INPUTS],
}

impl Pipeline {
    /// `logs` are the partitions of topics like [`TOPICS`].
    pub fn new(host: &Host, client: &Client, group: &str, logs: Vec<Partition>) -> Self {
        let history = |(log, partition): (usize, &Partition)| {
            let tag = (partition.topic_id.0.as_u128() as u32).wrapping_add(log as u32);
            let mut history = if log == COMPACTED { History::compacted(tag) } else { History::new(tag) };
            if log == TRIMMED {
                history.may_delete_before(i64::MAX);
            }
            history
        };
        let history = Transactions::new(logs.iter().enumerate().map(history), GroupHistory::of_any_protocol()).into();
        Self {
            group: group.to_owned(),
            logs,
            host: host.clone(),
            client: client.clone(),
            history,
            processed: Default::default(),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, Transactions> {
        self.history.lock()
    }

    /// The partitions that the group reads. Each one's index is its log's number.
    pub fn inputs(&self) -> &[Partition] {
        &self.logs[..INPUTS]
    }

    fn leader(&self, log: usize) -> Destination {
        Destination::Leader(self.logs[log].clone())
    }

    fn coordinator(&self) -> Destination {
        Destination::Coordinator(Role::Group, self.group.clone().into())
    }
}

pub fn assert_retriable(error: &Error) {
    assert!(error.is_retriable(), "a client would give up on {:?}: {error}", error.code());
}

/// Call this before each heartbeat, and after one that succeeds.
pub fn note_ownership(history: &mut GroupHistory, member: &Member) {
    history.assigned(&member.membership.member, member.membership.generation, &member.owned);
}
