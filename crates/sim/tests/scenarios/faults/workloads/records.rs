//! Producers and readers, on topics that keep, expire, delete or compact their records.

use sortie_client::Error;
use sortie_protocol::messages::DeleteRecordsRequest;
use sortie_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};

use crate::faults::Stage;
use crate::harness::{Log, Worker, assert_retriable, read, watch_the_ends, write_idempotently};

pub async fn plain(stage: &mut Stage<'_>) {
    let partitions = stage.rng.i32(1..3);
    stage.topic("plain", partitions, &[]).await.iter().for_each(|log| stage.spawn_usual(log));
}

pub async fn expiring(stage: &mut Stage<'_>) {
    let retention = stage.rng.choice([("retention.bytes", "20000"), ("retention.ms", "5000")]).unwrap();
    let log = stage.topic("expiring", 1, &[retention, ("segment.ms", "2000")]).await.remove(0);
    spawn_mostly_certain(stage, &log);
}

pub async fn deleted_on_request(stage: &mut Stage<'_>) {
    let log = stage.topic("deleted", 1, &[]).await.remove(0);
    stage.spawn_usual(&log);
    stage.spawn(&log, delete_records);
}

pub async fn compacted(stage: &mut Stage<'_>) {
    let mut pick = |name, values: &[&'static str]| (name, *stage.rng.choice(values).unwrap());
    let mut configs = vec![
        pick("cleanup.policy", &["compact", "compact", "compact,delete"]),
        pick("segment.ms", &["500", "3000"]),
        pick("min.cleanable.dirty.ratio", &["0.01", "0.5"]),
        pick("delete.retention.ms", &["0", "2000"]),
    ];
    if configs[0].1.contains("delete") {
        configs.push(("retention.ms", "15000"));
    }
    let log = stage.topic("compacted", 1, &configs).await.remove(0);
    spawn_mostly_certain(stage, &log);
}

/// A write whose outcome stays unknown can excuse a loss, as a tombstone or by its size. So most seeds have none.
fn spawn_mostly_certain(stage: &mut Stage, log: &Log) {
    if stage.rng.u32(..4) == 0 {
        return stage.spawn_usual(log);
    }
    stage.spawn(log, write_idempotently);
    stage.spawn(log, read);
    stage.spawn(log, watch_the_ends);
}

async fn delete_records(mut worker: Worker) {
    let log = worker.log.clone();
    while worker.rest(3000).await {
        let offset = (log.known_end().0 - worker.rng.i64(0..100)).max(0);
        let partition = DeleteRecordsPartition::default().with_offset(offset);
        let topic =
            DeleteRecordsTopic::default().with_name(log.partition.topic_name()).with_partitions(vec![partition]);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(2000);
        log.history().may_delete_before(offset);
        let delete = async {
            let response = log.client.connect_to_leader(&log.partition).await?.call(&request).await?;
            Error::check(response.topics[0].partitions[0].error_code, None)
        };
        if delete.await.inspect_err(assert_retriable).is_ok() {
            log.history().deleted_before(offset);
        }
    }
}
