//! What the replicas hold in the end.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hasher};
use std::ops::ControlFlow;
use std::path::Path;

use sortie_client::Fetched;
use sortie_history::Record;
use sortie_host::Host;
use sortie_protocol::messages::metadata_response::MetadataResponseTopic;
use sortie_protocol::{Offset, PartitionId, TopicId, batch};
use sortie_storage::{Options, Read, Storage};

use super::clients::block_on;
use super::ledger::{Keeps, Kept, Ledger};
use super::transactions::Pipelines;

/// Recovers each directory. Every log in it must agree with its history and, unless it is cleaned, with the other
/// replicas to the byte.
pub fn compare<'a>(
    dirs: impl Iterator<Item = &'a Path>,
    topics: &[MetadataResponseTopic],
    ledger: &Ledger,
    pipelines: &Pipelines,
) {
    let mut digests = BTreeMap::new();
    for (node, dir) in (1..).zip(dirs) {
        block_on(async {
            let options = Options::fixed(1 << 20, 1 << 20);
            let storage = Storage::open(&Host::real(dir), options).await.unwrap();
            let name = format!("the disk of node {node}");
            for pipeline in &pipelines.0 {
                for (number, log) in pipeline.logs.iter().enumerate() {
                    let (start, end, bytes) =
                        read(&storage, PartitionId { topic: log.topic_id, index: log.index }).await;
                    let mut copy = Fetched { next: start, ..Fetched::default() };
                    copy.add(&bytes).unwrap_or_else(|error| panic!("{log} on {name}: {error}"));
                    assert_eq!(copy.next, end, "the end of {log} on {name}");
                    pipeline.stored(number, &name, start, &copy.records, &copy.markers);
                }
            }
            for log in &ledger.logs {
                let topic = topics.iter().find(|topic| topic.name.as_ref().unwrap().as_str() == log.topic.name);
                let id = PartitionId { topic: TopicId(topic.unwrap().topic_id), index: log.index };
                let (start, end, bytes) = read(&storage, id).await;
                let (copy, digest) = unpack(id, &bytes);
                log.final_copy(&name, start.0, end.0, &copy);
                if log.topic.keeps == Keeps::All {
                    assert_eq!(*digests.entry(id).or_insert(digest), digest, "nodes 1 and {node} differ in {log}");
                }
            }
        });
    }
}

/// A log's start, end and batches.
async fn read(storage: &Storage, id: PartitionId) -> (Offset, Offset, Vec<u8>) {
    let log = storage.logs().into_iter().find(|log| log.partition() == id);
    let log = log.unwrap_or_else(|| panic!("a node lacks {id}"));
    let start = log.lock().start();
    let (below, mut from, mut all) = (log.lock().end(), start, Vec::new());
    while from < below {
        let bytes = log.read_bytes(Read { from, below, max_bytes: 1 << 20, oversized: true }).await.unwrap();
        let last =
            batch::split(&bytes).last().unwrap_or_else(|| panic!("{id} has nothing at {from}, and ends at {below}"));
        from = last.unwrap().0.end_offset();
        all.extend_from_slice(&bytes);
    }
    (start, below, all)
}

fn unpack(id: PartitionId, batches: &[u8]) -> (Vec<Kept>, u64) {
    let (mut copy, mut digest) = (Vec::new(), DefaultHasher::new());
    for (header, batch) in batch::split(batches).map(Result::unwrap) {
        assert!(batch::crc_matches(batch), "{id} is damaged at {}", header.base_offset);
        let add = |record: batch::Record| {
            copy.push(Record { offset: record.offset.0, key: record.key, value: record.value }.into());
            ControlFlow::Continue(())
        };
        batch::for_each_record(batch, add).unwrap();
        // Only luck keeps a new epoch from repeating records.
        assert!(header.producer.is_none_or(|it| it.epoch.0 == 0), "a producer was made to start afresh: {header:?}");
        digest.write(batch);
    }
    (copy, digest.finish())
}
