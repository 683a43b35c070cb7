//! How a node's answers show the last stable offset, and what compaction leaves of a coordinator's transactions.

use sortie_client::{Connection, Membership, Partition, Protocol};
use sortie_protocol::batch::{Builder, Codec, Outcome};
use sortie_protocol::messages::describe_producers_request::TopicRequest;
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::{DescribeProducersRequest, FetchResponse, ListOffsetsRequest};
use sortie_protocol::{Offset, Timestamp};

use crate::harness::{Setup, eventually, run, seconds};
use crate::records::{answers, fetch_of, partitions, write};

fn record_at(time: i64) -> Builder {
    let mut batch = Builder::new(Codec::None);
    batch.push(Timestamp(time), None, Some(b"in a transaction"), &[]);
    batch
}

/// The only partition's batches, last stable offset, and first offsets of aborted transactions.
fn news(response: &FetchResponse) -> (Vec<i64>, i64, Option<Vec<i64>>) {
    let partition = &response.responses[0].partitions[0];
    let aborted = partition.aborted_transactions.as_ref().map(|all| all.iter().map(|it| it.first_offset).collect());
    (answers(response).remove(0).1.unwrap(), partition.last_stable_offset, aborted)
}

#[test]
fn t9_a_session_waits_at_the_last_stable_offset_and_hears_when_it_moves() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        let [partition] = partitions(broker, "sessions", &[]).await;
        let mut producer = cluster.transactional("writer", Protocol::Version2).await;
        producer.send(&partition, record_at(1)).await.unwrap();
        write(broker, &partition, 10, &[1]).await;
        let committed = |wanted: &[_]| fetch_of(wanted).with_isolation_level(1);
        let opened = broker.call(&committed(&[(&partition, 0)]).with_session_epoch(0)).await.unwrap();
        assert_eq!(news(&opened), (vec![], 0, Some(vec![])));

        let next = |epoch| committed(&[]).with_session_id(opened.session_id).with_session_epoch(epoch);
        assert_eq!(news(&broker.call(&next(1).with_isolation_level(0)).await.unwrap()), (vec![0, 1], 0, None));
        assert!(broker.call(&next(2)).await.unwrap().responses.is_empty());
        let abort = async {
            cluster.sleep(seconds(1)).await;
            producer.end(Outcome::Abort).await.unwrap();
        };
        let waiting = next(3).with_max_wait_ms(600_000);
        let (woken, ()) = tokio::join!(broker.call(&waiting), abort);
        assert_eq!(news(&woken.unwrap()), (vec![0, 1, 2], 3, Some(vec![0])));
    });
}

/// The latest offset, the one with the largest timestamp, and the first from time 20 on.
async fn listed(broker: &mut Connection, partition: &Partition, isolation_level: i8) -> Vec<i64> {
    let mut offsets = Vec::new();
    for time in [-1, -3, 20] {
        let wanted = ListOffsetsPartition::default().with_timestamp(time);
        let topic = ListOffsetsTopic::default().with_name(partition.topic_name()).with_partitions(vec![wanted]);
        let request = ListOffsetsRequest::default().with_replica_id((-1).into()).with_topics(vec![topic]);
        let answer = broker.call(&request.with_isolation_level(isolation_level)).await.unwrap();
        offsets.push(answer.topics[0].partitions[0].offset);
    }
    offsets
}

/// The only producer's coordinator epoch, and where its transaction began.
async fn described(broker: &mut Connection, partition: &Partition) -> (i32, i64) {
    let topic = TopicRequest::default().with_name(partition.topic_name()).with_partition_indexes(vec![0]);
    let answer = broker.call(&DescribeProducersRequest::default().with_topics(vec![topic])).await.unwrap();
    let producer = &answer.topics[0].partitions[0].active_producers[0];
    (producer.coordinator_epoch, producer.current_txn_start_offset)
}

#[test]
fn t9_offsets_are_listed_for_a_reader_of_committed_records_only_below_the_last_stable_offset() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let broker = &mut cluster.nodes[0].connect().await;
        let [partition] = partitions(broker, "listed", &[]).await;
        write(broker, &partition, 10, &[10]).await;
        let mut producer = cluster.transactional("writer", Protocol::Older).await;
        producer.send(&partition, record_at(20)).await.unwrap();
        write(broker, &partition, 10, &[30]).await;
        assert_eq!([listed(broker, &partition, 0).await, listed(broker, &partition, 1).await], [[3, 2, 1], [1, 0, -1]]);
        assert_eq!(described(broker, &partition).await, (-1, 1));

        producer.end(Outcome::Commit).await.unwrap();
        cluster.sleep(seconds(1)).await;
        assert_eq!(
            (listed(broker, &partition, 1).await, described(broker, &partition).await),
            (vec![4, 3, 1], (0, -1))
        );
    });
}

#[test]
fn k1_k2_offsets_that_transactions_commit_outlive_the_compaction_of_their_log() {
    let setup = Setup::nodes(1).seeds(1).set("log.cleaner.backoff.ms", "500").set("log.roll.ms", "1000");
    run(
        setup.set("log.cleaner.min.cleanable.ratio", "0.01").set("log.cleaner.delete.retention.ms", "2000"),
        async |cluster| {
            let node = &cluster.nodes[0];
            let [kept, churned] = partitions(&mut node.connect().await, "input", &[]).await;
            let (mut producer, group) =
                (cluster.transactional("job", Protocol::Version2).await, Membership::outsider("g"));
            let outcomes = [(&kept, Outcome::Commit), (&kept, Outcome::Abort)];
            let churn = (0..40).map(|n| (&churned, Outcome::from_wire(n % 2 == 0)));
            for (offset, (partition, outcome)) in (1..).zip(outcomes.into_iter().chain(churn)) {
                producer.send_offset(&group, partition, Offset(offset)).await.unwrap();
                producer.end(outcome).await.unwrap();
            }
            cluster.sleep(seconds(30)).await;
            node.cut_power();
            let logs = node.replicas().await.into_values();
            assert_eq!(logs.map(|log| log.markers.len()).sum::<usize>(), 1, "only the producer's last marker stays");
            node.ready().await;
            for (partition, offset) in [(&kept, 1), (&churned, 41)] {
                let ask = async || {
                    node.connect().await.stable_offset(&group.group, partition).await.map_err(|e| e.to_string())
                };
                assert_eq!(eventually(ask).await, Some(Offset(offset)));
            }
        },
    );
}
