//! Compaction on three replicas, each of which cleans its own log.

use sortie_client::Producer;
use sortie_protocol::batch::{Builder, Codec};
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_protocol::messages::offset_for_leader_epoch_request::{OffsetForLeaderPartition, OffsetForLeaderTopic};
use sortie_protocol::messages::{DeleteTopicsRequest, OffsetForLeaderEpochRequest};
use sortie_protocol::{Offset, Timestamp};

use crate::harness::{Cluster, Log, Node, REPLICATION, Setup, eventually, millis, run, seconds};

const COMPACTED: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "1000"),
    ("min.cleanable.dirty.ratio", "0.01"),
    ("delete.retention.ms", "5000"),
];

fn setup() -> Setup {
    Setup::nodes(3).set("log.cleaner.backoff.ms", "500")
}

async fn compacted_trio(cluster: &Cluster) -> (Log, [&Node; 3]) {
    let (log, nodes) = cluster.trio(&COMPACTED).await;
    cluster.forget(&log);
    (log, nodes)
}

/// Each record is `key=value`, or a bare key for a tombstone.
fn batch(records: &str) -> Builder {
    let mut batch = Builder::new(Codec::Lz4);
    for record in records.split(' ') {
        let (key, value) = record.split_once('=').map_or((record, None), |(key, value)| (key, Some(value.as_bytes())));
        batch.push(Timestamp(sortie_sim::EPOCH_MS), Some(key.as_bytes()), value, &[]);
    }
    batch
}

async fn write(log: &Log, records: &str) -> Producer {
    let mut producer = Producer::new(&log.client, &log.partition).await.unwrap();
    producer.push(batch(records));
    producer.acknowledgement().await.unwrap();
    producer
}

/// Waits until a reader of the whole log is given just these records, each after its offset.
async fn comes_to_hold(leader: &Node, log: &Log, expected: &str) {
    let look = async || {
        let (mut connection, mut from, mut records) = (leader.connect().await, Offset(0), Vec::new());
        loop {
            let fetched = connection.fetch(&log.partition, from, 0).await.map_err(|error| error.to_string())?;
            let text = |bytes: Option<Vec<u8>>| bytes.map(|bytes| String::from_utf8(bytes).unwrap());
            records.extend(fetched.records.into_iter().map(|record| {
                let value = text(record.value).map_or(String::new(), |value| format!("={value}"));
                format!("{}:{}{value}", record.offset, text(record.key).unwrap())
            }));
            if fetched.next >= fetched.high_watermark {
                return Some(records.join(" ")).filter(|found| found != expected).map_or(Ok(()), Err);
            }
            assert!(std::mem::replace(&mut from, fetched.next) < from, "a reader is stuck");
        }
    };
    eventually(look).await;
}

/// Stops the others one by one, so that the node leads with one follower.
async fn elect(log: &Log, node: &Node, [leader, other]: [&Node; 2]) {
    node.ready().await;
    other.stop().await;
    leader.stop().await;
    other.start();
    node.sees(log, |state| state.leader == Some(node.id()) && state.isr.len() == 2).await;
}

#[test]
fn k1_an_uncommitted_value_supersedes_nothing() {
    run(setup().set("replica.lag.time.max.ms", "1000"), async |cluster| {
        let (log, [a, b, c]) = compacted_trio(cluster).await;
        write(&log, "k=old k=committed").await;
        let mut producer = Producer::new(&log.client, &log.partition).await.unwrap();
        cluster.hold(REPLICATION, a, &[b, c]);
        producer.push(batch("k=uncommitted"));
        assert!(tokio::time::timeout(seconds(20), producer.acknowledgement()).await.is_err());
        a.kill();
        let stored = a.stored().await.remove(&log.id()).unwrap();
        assert!(stored.ends_with(&[(1, b"committed".into()), (2, b"uncommitted".into())]), "{stored:?}");
    });
}

#[test]
fn k3_a_tombstone_waits_for_a_replica_that_is_down_and_then_goes_everywhere() {
    run(setup(), async |cluster| {
        let (log, [a, b, c]) = compacted_trio(cluster).await;
        write(&log, "gone=1 kept=1").await;
        c.kill();
        write(&log, "gone kept=2").await;
        cluster.sleep(seconds(60)).await;
        comes_to_hold(a, &log, "2:gone 3:kept=2").await;
        c.ready().await;
        comes_to_hold(a, &log, "3:kept=2").await;
        cluster.sleep(seconds(5)).await;
        for node in [a, b, c] {
            node.cut_power();
            assert_eq!(node.stored().await[&log.id()], [(3, b"2".into())], "on {node}");
        }
    });
}

#[test]
fn p3_r2_a_replica_refilled_from_a_compacted_log_knows_its_producers_and_epochs() {
    run(setup(), async |cluster| {
        let (log, [a, b, c]) = compacted_trio(cluster).await;
        let mut early = write(&log, "k=1").await;
        let first_epoch = a.leads(&log).await.leader_epoch;
        a.stop().await;
        b.leads(&log).await;
        a.ready().await;
        // This producer remembers only its last five batches, so the first of this epoch is of no use to it.
        let mut busy = write(&log, "k=2").await;
        for value in 3..10 {
            busy.push(batch(&format!("k={value}")));
            busy.acknowledgement().await.unwrap();
        }
        let leader = cluster.node(b.state(&log).await.unwrap().leader.unwrap());
        comes_to_hold(leader, &log, "8:k=9").await;
        c.wipe();
        elect(&log, c, if leader.id() == a.id() { [a, b] } else { [b, a] }).await;

        comes_to_hold(c, &log, "8:k=9").await;
        early.push(batch("k=10"));
        assert_eq!(early.acknowledgement().await.unwrap(), Some(Offset(9)));
        assert_eq!(end_of_epoch(c, &log, first_epoch.0).await, 1);
    });
}

async fn end_of_epoch(leader: &Node, log: &Log, epoch: i32) -> i64 {
    let partitions = vec![OffsetForLeaderPartition::default().with_leader_epoch(epoch)];
    let topic = OffsetForLeaderTopic::default().with_topic(log.partition.topic_name()).with_partitions(partitions);
    let request = OffsetForLeaderEpochRequest::default().with_topics(vec![topic]);
    leader.connect().await.call(&request).await.unwrap().topics[0].partitions[0].end_offset
}

#[test]
fn p3_a_refilled_replica_takes_any_sequence_from_a_producer_that_expired_and_was_compacted_away() {
    let setup = setup().set("producer.id.expiration.ms", "2000").set("log.retention.check.interval.ms", "500");
    run(setup, async |cluster| {
        let (log, [a, b, c]) = compacted_trio(cluster).await;
        write(&log, "k=0").await;
        let mut idle = write(&log, "k=1").await;
        cluster.sleep(seconds(10)).await;
        write(&log, "k=2").await;
        comes_to_hold(a, &log, "2:k=2").await;
        c.wipe();
        elect(&log, c, [a, b]).await;
        idle.push(batch("k=3"));
        assert_eq!(idle.acknowledgement().await.unwrap(), Some(Offset(3)));
    });
}

#[test]
fn k4_a_topic_deleted_in_the_middle_of_a_pass_leaves_no_file() {
    let setup = Setup::nodes(1).set("log.cleaner.backoff.ms", "500").set("log.cleaner.io.max.bytes.per.second", "100");
    run(setup.seeds(8), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &COMPACTED).await;
        write(&log, "k=1 k=2").await;
        cluster.sleep(millis(cluster.world.rng("delay").u64(1000..5000))).await;
        let request = DeleteTopicsRequest::default().with_timeout_ms(5000);
        let topic = DeleteTopicState::default();
        let request = request.with_topics(vec![topic.with_name(Some(log.partition.topic_name()))]);
        assert_eq!(cluster.client.call(&request).await.unwrap().responses[0].error_code, 0);
        cluster.sleep(seconds(10)).await;
        assert_eq!(node.disk().list("logs").unwrap(), [""; 0]);
    });
}
