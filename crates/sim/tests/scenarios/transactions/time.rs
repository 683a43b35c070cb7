//! Transactions that time out, and ids that expire.

use sortie_protocol::ErrorCode::*;
use sortie_protocol::batch::Outcome::Commit;

use super::{ID, coded, described, produce, setup, staged};
use crate::harness::{Setup, eventually, promptly, seconds};

const DAY_MS: i64 = 86_400_000;

fn forgetful() -> Setup {
    let setup = setup().seeds(1).set("transactional.id.expiration.ms", "20000");
    setup.set("transaction.remove.expired.transaction.cleanup.interval.ms", "1000")
}

#[test]
fn t5_a_transaction_that_times_out_is_aborted_and_its_producer_goes_on_only_in_a_new_epoch() {
    staged(setup(), &[], async |it| {
        it.producer = it.cluster.transactional_within(10_000, ID, it.protocol).await;
        // Only an open transaction counts, and from its first write.
        it.cluster.sleep(seconds(15)).await;
        it.write_near("1").await;
        it.cluster.sleep(seconds(8)).await;
        it.write_all(1).await;
        it.cluster.sleep(seconds(4)).await;
        assert_eq!(it.state().await, "CompleteAbort");

        let mut sleeper = it.copy();
        assert_eq!(produce(&mut sleeper, it.leader, &it.far, "1").await, Err(InvalidProducerEpoch));
        let commit = sleeper.end(&mut it.coordinator.connect().await, Commit).await;
        assert_eq!(coded(commit), Err(ProducerFenced));
        it.has_committed(&[]).await;
        promptly("InitProducerId", it.producer.init()).await.unwrap();
        it.write_all(2).await;
        it.end(Commit).await;
        it.has_committed(&[2]).await;
    });
}

#[test]
fn a_transaction_times_out_after_its_coordinator_has_failed_or_every_node_has() {
    staged(setup(), &[], async |it| {
        for all_fail in [false, true] {
            it.producer = it.cluster.transactional_within(10_000, ID, it.protocol).await;
            it.write_all(1).await;
            if all_fail {
                it.cluster.nodes.iter().for_each(|node| node.cut_power());
                it.cluster.settle().await;
            } else {
                it.coordinator.cut_power();
            }
            assert_eq!(it.state().await, "Ongoing");
            it.reaches("CompleteAbort").await;
            it.has_committed(&[]).await;
        }
    });
}

#[test]
fn d6_a_clock_that_steps_by_a_day_neither_hastens_nor_puts_off_a_timeout() {
    for step_ms in [DAY_MS, -DAY_MS] {
        staged(setup().seeds(1), &[], async |it| {
            it.producer = it.cluster.transactional_within(20_000, ID, it.protocol).await;
            it.write_all(1).await;
            it.cluster.nodes.iter().for_each(|node| node.shift_clock(step_ms));
            it.cluster.sleep(seconds(5)).await;
            // The successor finds a transaction that seems to have begun yesterday, or tomorrow.
            it.coordinator.kill();
            it.successor().await;
            it.cluster.sleep(seconds(5)).await;
            assert_eq!(it.state().await, "Ongoing");
            it.reaches("CompleteAbort").await;
            it.has_committed(&[]).await;
        });
    }
}

#[test]
fn an_idle_id_expires_for_good_but_not_with_a_transaction_open() {
    let setup = forgetful().set("producer.id.expiration.ms", "5000").set("log.retention.check.interval.ms", "1000");
    staged(setup, &[], async |it| {
        it.write_all(1).await;
        it.cluster.sleep(seconds(40)).await;
        assert_eq!((it.state().await.as_str(), it.far.committed().await.len()), ("Ongoing", 0));
        it.end(Commit).await;
        it.has_committed(&[1]).await;
        it.cluster.sleep(seconds(15)).await;
        assert_eq!(it.state().await, "CompleteCommit");
        it.cluster.sleep(seconds(10)).await;
        assert_eq!(described(it.cluster, ID).await, Err(TransactionalIdNotFound));

        it.coordinator.cut_power();
        assert_eq!(described(it.cluster, ID).await, Err(TransactionalIdNotFound));
        let old = it.copy();
        assert_eq!(
            coded(it.producer.send(&it.far.partition, it.far.texts(&["2"])).await),
            Err(InvalidProducerIdMapping)
        );
        promptly("InitProducerId", it.producer.init()).await.unwrap();
        assert_ne!(it.copy().producer, old.producer);
        it.write_all(3).await;
        it.end(Commit).await;
        it.has_committed(&[1, 3]).await;
    });
}

#[test]
fn d6_a_clock_that_steps_by_a_day_expires_no_id_early() {
    for step_ms in [DAY_MS, -DAY_MS] {
        staged(forgetful(), &[], async |it| {
            it.write_all(1).await;
            it.finish(Commit).await;
            it.cluster.nodes.iter().for_each(|node| node.shift_clock(step_ms));
            it.cluster.sleep(seconds(3)).await;
            it.coordinator.kill();
            it.successor().await;
            it.cluster.sleep(seconds(3)).await;
            assert_eq!(it.state().await, "CompleteCommit");
            // A step back only keeps it longer, so undo that.
            it.cluster.nodes.iter().for_each(|node| node.shift_clock(-step_ms.min(0)));
            eventually(async || described(it.cluster, ID).await.err().ok_or("the id is still known".into())).await;
        });
    }
}
