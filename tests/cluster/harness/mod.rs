//! What the tests share.

mod cluster;
pub mod http;
pub mod librdkafka;
mod ports;
mod process;
pub mod raw;
pub mod reader;
mod writer;

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

pub use cluster::{Cluster, Node};
pub use ports::Ports;
pub use process::{Process, sortie};
pub use writer::{Load, Writer};

/// How long anything may take before it counts as stuck. No test depends on how fast the machine is.
pub const PATIENCE: Duration = Duration::from_secs(120);

/// A record's key and value.
pub type Record = (String, String);

/// Waits until `attempt` gives something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut attempt: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = attempt() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}

/// Distinct records over enough keys to reach every partition. They compress well, or clients would not bother.
pub fn records(numbers: std::ops::Range<usize>) -> Vec<Record> {
    numbers.map(|number| (format!("key{}", number % 61), format!("{number:_<200}"))).collect()
}

/// Nothing is missing, nothing is there twice, and each key's records are in the order written.
#[track_caller]
pub fn assert_same_by_key(read: &[Record], written: &[Record]) {
    fn by_key(records: &[Record]) -> BTreeMap<&str, Vec<&str>> {
        let mut values = BTreeMap::<_, Vec<_>>::new();
        for (key, value) in records {
            values.entry(key.as_str()).or_default().push(value.trim_end_matches('_'));
        }
        values
    }
    let found = by_key(read);
    for (key, values) in by_key(written) {
        assert_eq!(found.get(key), Some(&values), "what was read for {key}, and what was written");
    }
    assert_eq!(read.len(), written.len(), "how many records were read, and how many written");
}
