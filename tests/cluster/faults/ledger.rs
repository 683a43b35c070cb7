//! The topics, and the history of each of their partitions.

use std::fmt;

use parking_lot::{Mutex, MutexGuard};
use rdkafka::Message;
use rdkafka::admin::{NewTopic, TopicReplication};
use sortie_history::{GroupHistory, History, Record};

use crate::harness::librdkafka::{Settings, create};
use crate::harness::wait_until;

pub struct Topic {
    pub name: &'static str,
    pub keeps: Keeps,
    partitions: i32,
    configs: Settings<'static>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Keeps {
    All,
    NewestOfEachKey,
    /// Too little for a follower that has been away, or for a consumer.
    LastFewSegments,
}

const TOPICS: &[Topic] = &[
    Topic { name: "synced", keeps: Keeps::All, partitions: 3, configs: &[("segment.ms", "10000")] },
    Topic { name: "unsynced", keeps: Keeps::All, partitions: 3, configs: &[("flush.messages", "9223372036854775807")] },
    Topic {
        name: "compacted",
        keeps: Keeps::NewestOfEachKey,
        partitions: 2,
        configs: &[
            ("cleanup.policy", "compact"),
            ("segment.ms", "2000"),
            ("delete.retention.ms", "3000"),
            ("min.cleanable.dirty.ratio", "0.1"),
        ],
    },
    Topic {
        name: "trimmed",
        keeps: Keeps::LastFewSegments,
        partitions: 1,
        configs: &[("segment.ms", "1000"), ("retention.bytes", "30000")],
    },
];

pub struct Ledger {
    pub logs: Vec<Log>,
    /// Errors that no client should have been given.
    complaints: Mutex<Vec<String>>,
}

pub struct Log {
    /// Its place in the ledger.
    pub number: usize,
    pub topic: &'static Topic,
    pub index: i32,
    pub history: Mutex<History>,
    pub commits: Mutex<GroupHistory>,
    tally: Mutex<Tally>,
}

#[derive(Default)]
pub struct Tally {
    pub acknowledged: i64,
    pub read: i64,
    pub commits: i64,
    pub end_offsets: i64,
    pub committed_to: i64,
}

/// A record of a final copy.
pub struct Kept {
    pub offset: i64,
    key: Option<Vec<u8>>,
    value: Option<Vec<u8>>,
}

impl Ledger {
    pub fn create(bootstrap: &str) -> Self {
        let mut logs = Vec::new();
        for topic in TOPICS {
            let new = NewTopic::new(topic.name, topic.partitions, TopicReplication::Fixed(3));
            create(bootstrap, NewTopic { config: topic.configs.to_vec(), ..new }.set("segment.bytes", "1048576"));
            (0..topic.partitions).for_each(|index| logs.push(Log::new(logs.len(), topic, index)));
        }
        Self { logs, complaints: Mutex::default() }
    }

    /// Those that consumers read.
    pub fn readable(&self) -> Vec<&Log> {
        self.logs.iter().filter(|log| log.topic.keeps != Keeps::LastFewSegments).collect()
    }

    pub fn log(&self, topic: &str, index: i32) -> &Log {
        self.logs.iter().find(|log| log.topic.name == topic && log.index == index).expect("the partition exists")
    }

    pub fn log_of(&self, message: &impl Message) -> &Log {
        self.log(message.topic(), message.partition())
    }

    pub fn complain(&self, complaint: String) {
        self.complaints.lock().push(complaint);
    }

    /// Waits until each log has grown, and the group has committed some of what was added.
    pub fn demand_progress(&self) {
        self.assert_clean();
        let ends = Vec::from_iter(self.logs.iter().map(Log::known_end));
        for log in &self.logs {
            self.wait_until(&format!("a write to {log}"), || log.known_end() > ends[log.number]);
        }
        for log in self.readable() {
            self.wait_until(&format!("the group's commit of {log}"), || log.tally().committed_to > ends[log.number]);
        }
    }

    /// Gives up at once if a client has.
    pub fn wait_until(&self, what: &str, mut holds: impl FnMut() -> bool) {
        wait_until(what, || {
            assert_none("complaints", &self.complaints.lock());
            holds()
        });
    }

    pub fn assert_clean(&self) {
        for log in &self.logs {
            assert_none(&format!("anomalies in {log}"), &log.history.lock().take_anomalies());
            assert_none(&format!("anomalies in the commits of {log}"), &log.commits.lock().take_anomalies());
        }
        assert_none("complaints", &self.complaints.lock());
    }

    pub fn totals(&self) -> String {
        let sum = |field: fn(&Tally) -> i64| self.logs.iter().map(|log| field(&log.tally())).sum::<i64>();
        format!(
            "{} records acknowledged, {} read, {} offsets committed, {} end offsets checked",
            sum(|tally| tally.acknowledged),
            sum(|tally| tally.read),
            sum(|tally| tally.commits),
            sum(|tally| tally.end_offsets)
        )
    }
}

fn assert_none(what: &str, found: &[impl fmt::Debug]) {
    assert!(found.is_empty(), "{} {what}, first {:#?}", found.len(), &found[..found.len().min(5)]);
}

impl Log {
    fn new(number: usize, topic: &'static Topic, index: i32) -> Self {
        let tag = number as u32;
        let mut history =
            if topic.keeps == Keeps::NewestOfEachKey { History::compacted(tag) } else { History::new(tag) };
        if topic.keeps == Keeps::LastFewSegments {
            history.may_delete_before(i64::MAX);
        }
        Self { number, topic, index, history: history.into(), commits: Mutex::default(), tally: Mutex::default() }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock()
    }

    pub fn known_end(&self) -> i64 {
        self.history.lock().known_end()
    }

    /// A consumer at `position` was given `message`.
    pub fn read(&self, position: &mut i64, message: &impl Message) {
        self.history.lock().read(*position, [record_of(message)]);
        *position = message.offset() + 1;
        self.tally().read += 1;
    }

    /// The log from `start` to `end` as `name` has it, once every record has been acknowledged.
    pub fn final_copy(&self, name: &str, start: i64, end: i64, copy: &[Kept]) {
        let records =
            copy.iter().map(|it| Record { offset: it.offset, key: it.key.as_deref(), value: it.value.as_deref() });
        self.history.lock().final_copy(name, start, records);
        assert_none(&format!("anomalies in {self}"), &self.history.lock().take_anomalies());
        // This covers the records that have been cleaned away too.
        assert_eq!(end, self.tally().acknowledged, "the end of {self} in {name}, and how many records were written");
    }
}

pub fn record_of(message: &impl Message) -> Record<'_> {
    Record { offset: message.offset(), key: message.key(), value: message.payload() }
}

impl From<Record<'_>> for Kept {
    fn from(Record { offset, key, value }: Record) -> Self {
        Self { offset, key: key.map(Vec::from), value: value.map(Vec::from) }
    }
}

impl fmt::Display for Log {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}-{}", self.topic.name, self.index)
    }
}
