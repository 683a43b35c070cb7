//! Old segments go, on every replica, and nothing else does.

use sortie_client::Error;
use sortie_protocol::batch::Codec;
use sortie_protocol::messages::DeleteRecordsRequest;
use sortie_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use sortie_protocol::{ErrorCode, Offset};

use crate::harness::{Log, Node, REPLICATION, Setup, Shape, UNSYNCED, eventually, run, seconds};

const LARGE: Shape = Shape { records: 1, record_bytes: 300_000, codec: Codec::None };
const SMALL_SEGMENTS: (&str, &str) = ("segment.bytes", "1048576");

async fn write_large(log: &Log, batches: usize) {
    let mut writer = log.writer().await;
    (0..batches).for_each(|_| writer.push(LARGE));
    writer.flush().await;
}

/// Waits until the node has just this many segment files.
async fn has_segments(node: &Node, count: usize) {
    let look = async || {
        let disk = node.disk();
        let files = disk.list("logs").unwrap().into_iter().flat_map(|dir| disk.list(&format!("logs/{dir}")).unwrap());
        let segments: Vec<_> = files.filter(|name| name.ends_with(".log")).collect();
        if segments.len() == count { Ok(()) } else { Err(format!("{node} has {segments:?}")) }
    };
    eventually(look).await;
}

async fn starts_at(leader: &Node, log: &Log, start: i64) {
    let mut connection = leader.connect().await;
    let before = connection.fetch(&log.partition, Offset(start - 1), 0).await.map(drop);
    assert!(matches!(&before, Err(Error::Refused(error)) if error.code() == ErrorCode::OffsetOutOfRange), "{before:?}");
    let first =
        connection.fetch(&log.partition, Offset(start), 0).await.unwrap().records.first().map(|record| record.offset);
    assert_eq!(first, (Offset(start) < log.known_end()).then_some(Offset(start)));
}

#[test]
fn r16_a_follower_that_was_down_past_the_retention_starts_again_at_the_leaders_start() {
    run(Setup::nodes(3).set("log.retention.check.interval.ms", "3600000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[SMALL_SEGMENTS, ("retention.bytes", "1600000")]).await;
        cluster.forget(&log);
        let mut early = log.writer().await;
        early.push(LARGE);
        early.flush().await;
        c.kill();
        // Three batches fill a segment, and size is checked at each roll.
        write_large(&log, 15).await;
        starts_at(a, &log, 9).await;
        c.ready().await;
        b.stop().await;
        a.stop().await;
        b.start();
        c.sees(&log, |state| state.leader == Some(c.id()) && state.isr.len() == 2).await;
        starts_at(c, &log, 9).await;
        // Its only batch is gone, but not its sequence number (P3).
        early.push(LARGE);
        assert_eq!(early.next().await, Some(Offset(16)));
        cluster.sleep(seconds(70)).await;
        has_segments(c, 3).await;
    });
}

#[test]
fn an_idle_topic_expires_whole_on_every_replica_and_goes_on_at_the_same_offset() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[SMALL_SEGMENTS, ("retention.ms", "100000")]).await;
        cluster.forget(&log);
        write_large(&log, 5).await;
        cluster.sleep(seconds(80)).await;
        has_segments(a, 2).await;
        cluster.sleep(seconds(60)).await;
        for node in [a, b, c] {
            has_segments(node, 0).await;
            node.cut_power();
        }
        cluster.settle().await;
        log.write(1).await;
        assert_eq!(log.known_end(), Offset(6));
        starts_at(cluster.node(a.state(&log).await.unwrap().leader.unwrap()), &log, 5).await;
    });
}

async fn delete_records(leader: &Node, log: &Log, offset: i64) -> Result<i64, ErrorCode> {
    let partitions = vec![DeleteRecordsPartition::default().with_offset(offset)];
    let topic = DeleteRecordsTopic::default().with_name(log.partition.topic_name()).with_partitions(partitions);
    let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(1500);
    let answer = leader.connect().await.call(&request).await.unwrap().topics.remove(0).partitions.remove(0);
    ErrorCode::try_from_code(answer.error_code).map_or(Ok(answer.low_watermark), Err)
}

#[test]
fn k1_deleted_records_stay_deleted_through_a_power_cut_and_a_failover() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        cluster.forget(&log);
        log.write(10).await;
        assert_eq!(delete_records(a, &log, 11).await, Err(ErrorCode::OffsetOutOfRange));
        assert_eq!(delete_records(b, &log, 3).await, Err(ErrorCode::NotLeaderOrFollower));
        cluster.hold(REPLICATION, a, &[b]);
        assert!(delete_records(a, &log, 3).await.is_err(), "a follower that can be elected has not heard");
        cluster.settle().await;
        assert_eq!([delete_records(a, &log, 6).await, delete_records(a, &log, 4).await], [Ok(6); 2]);
        [a, b, c].into_iter().for_each(|node| node.cut_power());
        [b, c].into_iter().for_each(Node::start);
        log.write(1).await;
        starts_at(cluster.node(b.state(&log).await.unwrap().leader.unwrap()), &log, 6).await;
    });
}

#[test]
fn r16_a_follower_can_start_again_in_the_middle_of_a_batch() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        cluster.forget(&log);
        c.wipe();
        let mut writer = log.writer().await;
        (0..3).for_each(|_| writer.push(Shape { records: 10, ..Shape::SMALL }));
        writer.flush().await;
        assert_eq!(delete_records(a, &log, 15).await, Ok(15));
        c.ready().await;
        b.stop().await;
        a.stop().await;
        b.start();
        c.sees(&log, |state| state.leader == Some(c.id()) && state.isr.len() == 2).await;
        starts_at(c, &log, 15).await;
        writer.push(Shape::SMALL);
        assert_eq!(writer.next().await, Some(Offset(30)));
        assert_eq!(delete_records(c, &log, -1).await, Ok(31));
    });
}

#[test]
fn d6_a_clock_that_jumps_ahead_deletes_nothing_at_once() {
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[("retention.ms", "600000")]).await;
        log.write(3).await;
        node.shift_clock(86_400_000);
        cluster.sleep(seconds(200)).await;
        assert_eq!(log.read_all().await.len(), 3);
        cluster.sleep(seconds(200)).await;
        starts_at(node, &log, 3).await;
    });
}

#[test]
fn r16_an_empty_follower_does_not_go_back_for_a_leader_that_missed_a_deletion() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "60000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        cluster.forget(&log);
        c.wipe();
        log.write(10).await;
        cluster.sleep(seconds(1)).await;
        cluster.hold(REPLICATION, a, &[b]);
        assert!(delete_records(a, &log, 10).await.is_err());
        c.ready().await;
        a.kill();
        b.leads(&log).await;
        cluster.sleep(seconds(2)).await;
        starts_at(b, &log, 10).await;
    });
}

#[test]
fn k1_of_logs_that_end_alike_one_that_has_the_deletion_is_elected() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[UNSYNCED]).await;
        cluster.forget(&log);
        log.write(10).await;
        a.stop().await;
        b.leads(&log).await;
        assert_eq!(delete_records(b, &log, 6).await, Ok(6));
        [b, c].into_iter().for_each(|node| node.kill());
        // With no follower to tell it, the first replica would serve the deleted records.
        cluster.hold(REPLICATION, b, &[a]);
        cluster.hold(REPLICATION, c, &[a]);
        [a, b, c].into_iter().for_each(Node::start);
        c.serving().await;
        b.serving().await;
        cluster.sleep(seconds(1)).await;
        let leader = b.sees(&log, |state| state.leader.is_some()).await.leader;
        assert_ne!(leader, Some(a.id()));
    });
}
