//! Idempotent producers through lost answers, elections and truncation.

use sortie_client::{Acks, Connection, Error};
use sortie_protocol::batch::{self, Builder, Codec};
use sortie_protocol::messages::InitProducerIdRequest;
use sortie_protocol::{ErrorCode, Offset, ProducerEpoch, ProducerId, Timestamp};
use sortie_sim::Traffic;
use tokio::time::timeout;

use crate::harness::{Log, Offer, REPLICATION, Setup, Shape, millis, run, seconds};

#[test]
fn p1_five_batches_whose_answers_are_lost_keep_their_offsets_under_a_new_leader() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let mut writer = log.writer().await;
        writer.push(Shape::SMALL);
        writer.flush().await;

        cluster.world.hold(a, &cluster.clients, Traffic::All);
        (0..5).for_each(|_| writer.push(Shape::SMALL));
        assert!(timeout(seconds(1), writer.next()).await.is_err());
        a.cut_power();
        b.leads(&log).await;
        assert_eq!(log.read_all().await.len(), 6, "they were committed");
        for offset in 1..6 {
            assert_eq!(writer.next().await, Some(Offset(offset)));
        }
        cluster.verify().await;
    });
}

async fn new_producer_id(connection: &mut Connection) -> ProducerId {
    let response = connection.call(&InitProducerIdRequest::default().with_transactional_id(None)).await.unwrap();
    Error::check(response.error_code, None).unwrap();
    ProducerId(response.producer_id.0)
}

async fn send(to: &mut Connection, log: &Log, id: ProducerId, first_sequence: i32) -> Result<Offset, ErrorCode> {
    let mut batch = Builder::new(Codec::None).producer(batch::Producer { id, epoch: ProducerEpoch(0), first_sequence });
    batch.push(Timestamp(0), None, Some(b"value"), &[]);
    let pending = to.send_batch(&log.partition, batch.finish().bytes, Acks::All, 10_000).await.unwrap();
    to.receive_offset(pending).await.map_err(|error| error.code().unwrap())
}

#[test]
fn p2_a_second_batch_cannot_overtake_the_first_before_or_after_an_election() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        for (leader, base) in [(a, Offset(0)), (b, Offset(2))] {
            leader.leads(&log).await;
            let mut connection = leader.connect().await;
            let id = new_producer_id(&mut connection).await;
            if base > Offset(0) {
                assert_eq!(send(&mut connection, &log, id, 1).await, Err(ErrorCode::RequestTimedOut));
            }
            assert_eq!(send(&mut connection, &log, id, 1).await, Err(ErrorCode::OutOfOrderSequenceNumber));
            assert_eq!(send(&mut connection, &log, id, 0).await, Ok(base));
            assert_eq!(send(&mut connection, &log, id, 1).await, Ok(base + 1));
            leader.kill();
        }
    });
}

#[test]
fn p1_batches_behind_one_that_must_be_sent_again_are_not_called_out_of_order() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let mut connection = b.connect().await;
        let id = new_producer_id(&mut connection).await;
        assert_eq!(send(&mut connection, &log, id, 0).await, Err(ErrorCode::NotLeaderOrFollower));
        a.kill();
        b.leads(&log).await;
        // The second time, the first may have failed at another leader. The third time the gap is taken for true.
        for sequence in [1, 2, 1] {
            assert_eq!(send(&mut connection, &log, id, sequence).await, Err(ErrorCode::RequestTimedOut));
        }
        assert_eq!(send(&mut connection, &log, id, 1).await, Err(ErrorCode::OutOfOrderSequenceNumber));
        for sequence in 0..3 {
            assert_eq!(send(&mut connection, &log, id, sequence).await, Ok(Offset(sequence.into())));
        }
    });
}

#[test]
fn p1_a_batch_behind_one_that_was_truncated_away_is_not_called_out_of_order() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let mut connection = a.connect().await;
        let id = new_producer_id(&mut connection).await;
        assert_eq!(send(&mut connection, &log, id, 0).await, Ok(Offset(0)));
        cluster.isolate(a);
        assert_eq!(send(&mut connection, &log, id, 1).await, Err(ErrorCode::NotLeaderOrFollower));
        b.leads(&log).await;
        log.write(1).await;
        cluster.settle().await;
        b.stop().await;
        a.leads(&log).await;
        for _ in ["it failed here", "it may have failed elsewhere"] {
            assert_eq!(send(&mut connection, &log, id, 2).await, Err(ErrorCode::RequestTimedOut));
        }
        assert_eq!(send(&mut connection, &log, id, 1).await, Ok(Offset(2)));
    });
}

#[test]
fn p1_a_batch_that_reaches_the_new_leader_before_one_that_the_old_refused_is_not_called_out_of_order() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let id = new_producer_id(&mut a.connect().await).await;
        assert_eq!(send(&mut a.connect().await, &log, id, 0).await, Ok(Offset(0)));
        a.stop().await;
        b.leads(&log).await;
        let mut connection = b.connect().await;
        assert_eq!(send(&mut connection, &log, id, 2).await, Err(ErrorCode::RequestTimedOut));
        for sequence in 1..3 {
            assert_eq!(send(&mut connection, &log, id, sequence).await, Ok(Offset(sequence.into())));
        }
    });
}

#[test]
fn r14_a_deposed_leader_does_not_call_a_producer_out_of_order() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, _]) = cluster.trio(&[]).await;
        let mut deposed = a.connect().await;
        let id = new_producer_id(&mut deposed).await;
        assert_eq!(send(&mut deposed, &log, id, 0).await, Ok(Offset(0)));
        cluster.isolate(a);
        b.leads(&log).await;
        assert_eq!(send(&mut b.connect().await, &log, id, 1).await, Ok(Offset(1)));
        assert_eq!(send(&mut deposed, &log, id, 2).await, Err(ErrorCode::NotLeaderOrFollower));
    });
}

#[test]
fn p4_a_batch_that_was_truncated_away_is_written_when_it_is_retried() {
    run(Setup::nodes(3), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        let mut writer = log.writer().await;
        writer.push(Shape::SMALL);
        writer.flush().await;
        cluster.hold(REPLICATION, a, &[b, c]);
        writer.push(Shape::SMALL);
        assert!(timeout(millis(500), writer.next()).await.is_err());

        // `a` keeps its memory throughout, so its state of the producer is cut back rather than rebuilt.
        a.pause();
        b.leads(&log).await;
        log.write(3).await;
        cluster.settle().await;
        b.stop().await;
        a.leads(&log).await;
        assert_eq!(writer.next().await, Some(Offset(4)));
        cluster.verify().await;
    });
}

#[test]
fn p5_no_producer_id_is_issued_twice_across_power_cuts() {
    run(Setup::nodes(3), async |cluster| {
        let mut issued = std::collections::BTreeSet::new();
        for _ in 0..3 {
            for node in &cluster.nodes {
                assert!(issued.insert(new_producer_id(&mut node.connect().await).await));
            }
            cluster.nodes.iter().for_each(|node| node.cut_power());
            cluster.settle().await;
        }
    });
}

#[test]
fn p6_writes_keep_their_order_and_an_error_says_whether_one_may_have_survived() {
    run(Setup::nodes(3).set("replica.lag.time.max.ms", "2000"), async |cluster| {
        let (log, [a, b, c]) = cluster.trio(&[]).await;
        let mut pipeline = Offer::new(&log, a.connect().await, Acks::All, 500);
        // A large compressed batch is checked on another thread, where the small one behind it could overtake it.
        let large = Shape { records: 4, record_bytes: 1 << 20, codec: Codec::Lz4 };
        for shape in [large, Shape::SMALL, large, Shape::SMALL] {
            pipeline.send(shape).await.unwrap();
        }
        for offset in [0, 4, 5, 9] {
            assert_eq!(pipeline.answer().await.unwrap(), Offset(offset));
        }

        cluster.hold(REPLICATION, a, &[b, c]);
        pipeline.send(Shape::SMALL).await.unwrap();
        assert_eq!(pipeline.answer().await.unwrap_err().code(), Some(ErrorCode::RequestTimedOut));
        let appended = log.offer(a, Acks::All).await.answer().await;
        assert_eq!(appended.unwrap_err().code(), Some(ErrorCode::NotEnoughReplicasAfterAppend));
        let refused = log.offer(a, Acks::All).await.answer().await;
        assert_eq!(refused.unwrap_err().code(), Some(ErrorCode::NotEnoughReplicas));
        cluster.verify().await;
        assert_eq!(log.known_end(), Offset(13));
    });
}

#[test]
fn p3_d6_a_producer_expires_when_it_has_been_idle_and_not_when_a_clock_jumps() {
    run(Setup::nodes(1).set("producer.id.expiration.ms", "100000").seeds(1), async |cluster| {
        let node = &cluster.nodes[0];
        let log = cluster.create_on("orders", &[node], &[("retention.ms", "-1")]).await;
        let id = new_producer_id(&mut node.connect().await).await;
        assert_eq!(send(&mut node.connect().await, &log, id, 0).await, Ok(Offset(0)));
        node.shift_clock(2 * 86_400_000);
        cluster.sleep(seconds(90)).await;
        assert_eq!(send(&mut node.connect().await, &log, id, 0).await, Ok(Offset(0)), "the retry is recognised");
        cluster.sleep(seconds(180)).await;
        assert_eq!(send(&mut node.connect().await, &log, id, 7).await, Ok(Offset(1)), "it may go on from anywhere");
    });
}
