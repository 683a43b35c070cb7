//! What the replicas hold in the end.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Arc;

use sortie_history::Record;
use sortie_host::Host;
use sortie_protocol::messages::metadata_response::MetadataResponseTopic;
use sortie_protocol::{Offset, PartitionId, TopicId, batch};
use sortie_storage::{Log, Options, Read, Storage};

use super::ledger::{Keeps, Kept, Ledger};

/// Recovers each directory. Every log in it must agree with its history and, unless it is cleaned, with the other
/// replicas to the byte.
pub fn compare<'a>(dirs: impl Iterator<Item = &'a Path>, topics: &[MetadataResponseTopic], ledger: &Ledger) {
    let mut digests = BTreeMap::new();
    for (node, dir) in (1..).zip(dirs) {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(async {
            let options = Options::fixed(1 << 20, 1 << 20);
            let storage = Storage::open(&Host::real(dir), options).await.unwrap();
            for log in &ledger.logs {
                let topic = topics.iter().find(|topic| topic.name.as_ref().unwrap().as_str() == log.topic.name);
                let id = PartitionId { topic: TopicId(topic.unwrap().topic_id), index: log.index };
                let stored = storage.logs().into_iter().find(|stored| stored.partition() == id);
                let stored = stored.unwrap_or_else(|| panic!("node {node} lacks {log}"));
                let start = stored.lock().start();
                let end = stored.lock().end();
                let (copy, digest) = read(&stored, start, end).await;
                log.final_copy(&format!("the disk of node {node}"), start.0, end.0, &copy);
                if log.topic.keeps == Keeps::All {
                    assert_eq!(*digests.entry(id).or_insert(digest), digest, "nodes 1 and {node} differ in {log}");
                }
            }
        });
    }
}

async fn read(log: &Arc<Log>, mut from: Offset, below: Offset) -> (Vec<Kept>, u64) {
    let (mut copy, mut digest) = (Vec::new(), DefaultHasher::new());
    while from < below {
        let bytes = log.read_bytes(Read { from, below, max_bytes: 1 << 20, oversized: true }).await.unwrap();
        assert!(!bytes.is_empty(), "{} has nothing at {from}, and ends at {below}", log.partition());
        for (header, batch) in batch::split(&bytes).map(Result::unwrap) {
            assert!(batch::crc_matches(batch), "{} is damaged at {}", log.partition(), header.base_offset);
            let add = |record: batch::Record| {
                copy.push(Record { offset: record.offset.0, key: record.key, value: record.value }.into());
                ControlFlow::Continue(())
            };
            batch::for_each_record(batch, add).unwrap();
            // Only luck keeps a new epoch from repeating records.
            assert!(
                header.producer.is_none_or(|it| it.epoch.0 == 0),
                "a producer was made to start afresh: {header:?}"
            );
            digest.write(batch);
            from = header.end_offset();
        }
    }
    (copy, digest.finish())
}
