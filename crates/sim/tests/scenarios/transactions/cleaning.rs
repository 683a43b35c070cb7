//! Compaction and deletion of a log that has transactions in it.

use std::collections::BTreeMap;

use sortie_protocol::batch::Outcome::{Abort, Commit};
use sortie_protocol::messages::DeleteRecordsRequest;
use sortie_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};

use super::{NOTHING, Stage, end, send, setup, staged, whole, written};
use crate::harness::{Setup, eventually, millis, seconds};

const COMPACTED: [(&str, &str); 4] = [
    ("cleanup.policy", "compact"),
    ("segment.ms", "1000"),
    ("min.cleanable.dirty.ratio", "0.01"),
    ("delete.retention.ms", "3000"),
];

fn cleaning() -> Setup {
    setup().seeds(1).set("log.cleaner.backoff.ms", "500")
}

/// Waits until the leader's log has just these records, whatever became of their transactions.
async fn comes_to_hold(it: &Stage<'_>, expected: &[&str]) {
    let look = async || {
        let found = written(it.leader, &it.far).await;
        if found == expected { Ok(()) } else { Err(format!("the log has {found:?}")) }
    };
    eventually(look).await;
}

#[test]
fn k1_a_value_in_a_transaction_supersedes_nothing_unless_it_commits() {
    staged(cleaning(), &COMPACTED, async |it| {
        for text in ["k=old", "k=committed", "gone=1"] {
            it.write_far(text).await;
        }
        it.finish(Commit).await;
        it.cluster.sleep(seconds(2)).await;
        it.write_far("k=aborted").await;
        it.write_far("gone=").await;
        it.cluster.sleep(seconds(15)).await;
        assert_eq!(written(it.leader, &it.far).await, ["k=committed", "gone=1", "k=aborted", "gone="]);

        it.end(Abort).await;
        comes_to_hold(it, &["k=committed", "gone=1"]).await;
        it.write_far("k=new").await;
        it.write_far("gone=").await;
        it.end(Commit).await;
        comes_to_hold(it, &["k=new"]).await;
    });
}

#[test]
fn k1_a_transaction_whose_first_records_are_deleted_stays_open_through_a_failover() {
    staged(setup(), &[], async |it| {
        it.write_far("deleted").await;
        let start = it.write_far("aborted").await;
        let partitions = vec![DeleteRecordsPartition::default().with_offset(start.0)];
        let topic = DeleteRecordsTopic::default().with_name(it.far.partition.topic_name()).with_partitions(partitions);
        let request = DeleteRecordsRequest::default().with_topics(vec![topic]).with_timeout_ms(5000);
        assert_eq!(it.leader.connect().await.call(&request).await.unwrap().topics[0].partitions[0].error_code, 0);

        it.leader.cut_power();
        it.third.leads(&it.far).await;
        assert_eq!(it.far.committed().await, NOTHING);
        assert_eq!(it.third.connect().await.last_stable_offset(&it.far.partition).await.unwrap(), start);
        it.end(Abort).await;
        it.write_far("committed").await;
        it.end(Commit).await;
        assert_eq!(it.far.committed_once_stable().await, ["committed"]);
    });
}

#[test]
fn k2_records_keep_their_own_outcome_while_their_producers_markers_are_cleaned_away() {
    const TRANSACTIONS: usize = 30;
    staged(cleaning(), &COMPACTED, async |it| {
        let (mut rng, mut model) = (it.cluster.world.rng("keys"), BTreeMap::new());
        let apply = |table: &mut BTreeMap<String, String>, text: &str| match text.split_once('=').unwrap() {
            (key, "") => drop(table.remove(key)),
            (key, value) => drop(table.insert(key.into(), value.into())),
        };
        let agrees = async |it: &Stage<'_>, model: &BTreeMap<_, _>| {
            let mut read = BTreeMap::new();
            it.far.committed().await.iter().for_each(|text| apply(&mut read, text));
            assert_eq!(read, *model);
        };
        for number in 0..TRANSACTIONS {
            // The first has a key of its own, and so outlives its marker.
            let value = if rng.u8(..4) == 0 { String::new() } else { number.to_string() };
            let texts = [format!("own{number}=1"), format!("shared{}={value}", rng.u8(..3))];
            for text in &texts {
                it.write_far(text).await;
            }
            it.cluster.sleep(millis(rng.u64(..1200))).await;
            agrees(it, &model).await;
            let outcome = if rng.bool() { Commit } else { Abort };
            it.finish(outcome).await;
            texts.iter().filter(|_| outcome == Commit).for_each(|text| apply(&mut model, text));
            agrees(it, &model).await;
        }
        it.cluster.sleep(seconds(20)).await;
        agrees(it, &model).await;
        let left = whole(it.leader, &it.far).await;
        assert_eq!(left.records.len(), model.len());
        assert!(left.markers.len() < TRANSACTIONS / 2, "{} markers are left", left.markers.len());
    });
}

#[test]
fn k3_a_replica_that_was_down_past_the_horizon_learns_how_its_open_transactions_ended() {
    staged(cleaning(), &COMPACTED, async |it| {
        it.write_far("deleted=1").await;
        it.finish(Commit).await;
        let mut other = it.cluster.transactional("other", it.protocol).await;
        it.write_far("committed=1").await;
        send(&mut other, &it.far, "aborted=1").await;
        it.third.kill();
        it.write_far("deleted=").await;
        it.end(Commit).await;
        end(&mut other, Abort).await;
        // Each producer's next transaction ends the other way, which a replica without the marker would go by.
        it.write_far("aborted=2").await;
        it.end(Abort).await;
        send(&mut other, &it.far, "committed-too=2").await;
        end(&mut other, Commit).await;
        it.cluster.sleep(seconds(30)).await;
        comes_to_hold(it, &["committed=1", "deleted=", "committed-too=2"]).await;

        it.third.ready().await;
        it.leader.sees(&it.far, |state| state.isr.len() == 3).await;
        it.leader.stop().await;
        it.third.leads(&it.far).await;
        let mut read = it.far.committed_once_stable().await;
        // Its own cleaning may not have come to these yet.
        if read.contains(&"deleted=".into()) {
            read.retain(|text| !text.starts_with("deleted="));
        }
        assert_eq!(read, ["committed=1", "committed-too=2"]);
        it.leader.ready().await;
        it.leader.leads(&it.far).await;
        comes_to_hold(it, &["committed=1", "committed-too=2"]).await;
    });
}
