//! Transactions keep their outcomes when a log is repaired, salvaged, or must be copied anew.

use std::sync::Arc;

use sortie_broker::Repair;
use sortie_protocol::{Offset, batch};
use sortie_sim::Machine;
use sortie_storage::{CleanerOptions, Compaction, Lender, Log, LogConfig, Read};

use super::{Ledger, Role, Subject, copy, files, live, read_committed};
use crate::harness::{millis, seconds};
use crate::storage::open_log;

const COMPACTION: Compaction = Compaction {
    min_lag_ms: 0,
    max_lag_ms: 1000,
    min_dirty_ratio: 0.0,
    delete_retention_ms: 1000,
    join_within_ms: i64::MAX,
};
const LARGE: u64 = 1 << 20;

fn make_compacted(log: &Arc<Log>) {
    log.lock().configure(LogConfig { compaction: Some(COMPACTION), ..LogConfig::default() });
}

async fn clean(subject: &Subject) {
    let options = CleanerOptions { map_bytes: 1 << 16, backoff: millis(100), bytes_per_second: None };
    _ = subject.host.timeout(seconds(10), subject.storage.clean(Box::new(move || options))).await;
}

/// Flips a bit in the last byte of each of these batches of a segment.
fn damage(machine: &Machine, path: &str, batches: &[usize]) {
    let file = machine.disk().open(path).unwrap();
    let bytes = sortie_host::FileRange { range: 0..file.size().unwrap(), file }.read().unwrap();
    let ends = batch::split(&bytes).scan(0, |end, batch| {
        *end += batch.unwrap().0.size as u64;
        Some(*end)
    });
    ends.enumerate().filter(|(nth, _)| batches.contains(nth)).for_each(|(_, end)| machine.flip_bit(path, 8 * end - 1));
}

#[test]
fn k1_t10_aborted_records_that_a_repair_brings_back_to_a_compacted_copy_stay_hidden() {
    repair_a_compacted_copy_from_one_that_is_not(false);
}

#[test]
fn k3_t10_a_repair_takes_no_transaction_back_once_its_outcome_is_forgotten() {
    repair_a_compacted_copy_from_one_that_is_not(true);
}

fn repair_a_compacted_copy_from_one_that_is_not(is_compacted_everywhere: bool) {
    sortie_sim::run(0, async move |world| {
        let machine = world.machine("node");
        // The first log is compacted, the second is not yet, and the third is a copy of the first.
        live(&machine, LARGE, async move |subject| {
            subject.write(&mut Ledger::default(), "a +a b a . -a a +a +b .");
            subject.commit().await;
            let [_, behind, third] = [0, 1, 2].map(|index| open_log(&subject.storage, index));
            copy(&subject.log, &behind).await;
            // The producers' last batches would stay as empty ones.
            subject.log.lock().expire_producers(sortie_protocol::Timestamp(i64::MAX), Offset(10));
            make_compacted(&subject.log);
            clean(&subject).await;
            // The topic may have stopped being compacted by the time of the copy.
            copy(&subject.log, &third).await;
            if is_compacted_everywhere {
                make_compacted(&third);
                third.lock().set_goal(sortie_storage::Goal { leader: Offset(10), everywhere: Offset(10) });
                clean(&subject).await;
            }
            subject.storage.close(None).await;
        })
        .await;
        machine.disk().remove(files(&machine, ".log").last().unwrap()).unwrap();
        live(&machine, LARGE, async move |subject| {
            let [_, behind, third] = [0, 1, 2].map(|index| open_log(&subject.storage, index));
            let read = Read { from: Offset(0), below: Offset(10), max_bytes: 1 << 20, oversized: true };
            assert!(third.read(read).await.is_err());
            let lender: Lender = Box::new(move |from, max_bytes| {
                let behind = behind.clone();
                Box::pin(async move { Some(behind.lend(from, max_bytes).await) })
            });
            let damage = third.lock().damage()[0].clone();
            let repair = third.repair(&damage, &[lender]).await.unwrap();
            if is_compacted_everywhere {
                return assert!(matches!(repair, sortie_storage::Repair::Lacking(Offset(0))));
            }
            assert_eq!(batch::split(&third.read_bytes(read).await.unwrap()).count(), 10);
            assert_eq!(read_committed(&third, 0, 1000).await, [0, 2, 4, 6, 9]);
            make_compacted(&third);
            clean(&subject).await;
            assert_eq!(read_committed(&third, 0, 1000).await, [0, 2, 4, 6, 9]);
        })
        .await;
    });
}

#[test]
fn p4_a_log_that_loses_a_committed_marker_and_cannot_tell_what_is_open_begins_again() {
    for is_compacted in [true, false] {
        sortie_sim::run(0, async |world| {
            let machine = world.machine("node");
            live(&machine, LARGE, async move |subject| {
                subject.write(&mut Ledger::default(), ". a . +a .");
                subject.commit().await;
                if is_compacted {
                    make_compacted(&subject.log);
                    clean(&subject).await;
                }
                subject.storage.close(None).await;
            })
            .await;
            if !is_compacted {
                damage(&machine, &files(&machine, ".log")[0], &[1]);
            }
            live(&machine, LARGE, async |subject| {
                subject.truncate(4).await;
                assert_eq!(subject.log.lock().end(), Offset(4));
                subject.truncate(3).await;
                assert_eq!(subject.log.lock().end(), Offset(0));
            })
            .await;
        });
    }
}

#[test]
fn d5_t10_a_salvage_keeps_the_outcomes_of_transactions_whose_markers_it_cannot_read() {
    for lost in [None, Some("journal"), Some("manifest")] {
        sortie_sim::run(0, async |world| {
            let machine = world.machine("node");
            let mut ledger = live(&machine, LARGE, async |subject| {
                let mut ledger = Ledger::default();
                subject.write(&mut ledger, "a b -a a +b +a c");
                (0..150).for_each(|_| subject.write(&mut ledger, "d -d"));
                subject.write(&mut ledger, "+c e . -e e +e e -e");
                subject.commit().await;
                subject.storage.close(None).await;
                ledger
            })
            .await;
            lost.into_iter().for_each(|path| machine.disk().remove(path).unwrap());
            // An abort that a file lists, a producer's last marker, and two aborts that the manifest lists.
            if lost != Some("manifest") {
                damage(&machine, &files(&machine, ".log")[0], &[2, 4, 310, 314]);
            }
            machine.run(async |host| Repair::default().run(&host, &mut Vec::new()).await.unwrap()).await.unwrap();
            machine.kill();
            live(&machine, LARGE, async move |subject| {
                subject.append(&mut ledger, Role::In(1), 10);
                subject.commit().await;
                let follower = open_log(&subject.storage, 1);
                copy(&subject.log, &follower).await;
                for log in [&subject.log, &follower] {
                    assert_eq!(log.lock().last_stable(), Offset(315), "without {lost:?}");
                    assert_eq!(read_committed(log, 0, 1 << 20).await, Vec::from_iter(ledger.visible(0..315)));
                }
            })
            .await;
        });
    }
}
