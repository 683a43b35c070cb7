//! The index of aborted transactions.

use sortie_protocol::batch::Outcome;
use sortie_protocol::{LeaderEpoch, Offset, Timestamp};
use sortie_storage::inspect::StoredLog;
use sortie_storage::{Read, ScrubOptions};

use super::{Ledger, Role, Subject, any_role, batch_for, check_lists, copy, files, live, read_committed};
use crate::harness::seconds;
use crate::storage::open_log;

async fn fill(subject: Subject, mut rng: sortie_sim::Rng) -> Ledger {
    let mut ledger = Ledger::default();
    for _ in 0..4 {
        (0..600).for_each(|_| subject.append(&mut ledger, any_role(&mut rng), 10));
        subject.commit().await;
    }
    subject.storage.close(None).await;
    ledger
}

#[test]
fn t10_every_read_lists_the_aborts_that_overlap_it_even_after_the_index_is_lost_or_damaged() {
    for seed in sortie_sim::seeds(2) {
        sortie_sim::run(seed, async |world| {
            let (machine, mut rng) = (world.machine("node"), world.rng("aborts"));
            let (segment_bytes, own) = ([2000, 60_000][seed as usize % 2], rng.fork());
            let ledger = live(&machine, segment_bytes, |subject| fill(subject, own)).await;
            for harm in ["none", "delete", "flip", "shorten", "swap"] {
                let (disk, paths) = (machine.disk(), files(&machine, ".txn"));
                assert!(paths.len() > 1, "the index is in {paths:?}");
                let size = |path: &str| disk.open(path).unwrap().size().unwrap();
                match harm {
                    "delete" => paths.iter().for_each(|path| disk.remove(path).unwrap()),
                    "flip" => paths.iter().for_each(|path| machine.flip_bit(path, rng.u64(..8 * size(path)))),
                    "shorten" => paths.iter().for_each(|it| disk.open(it).unwrap().set_size(size(it) - 32).unwrap()),
                    "swap" => disk.rename(&paths[0], &paths[1]).unwrap(),
                    _ => {}
                }
                let ledger = ledger.clone();
                live(&machine, segment_bytes, async move |Subject { log, storage, .. }| {
                    check_lists(&log, &ledger, 0..ledger.0.len()).await;
                    let stable = ledger.stable(ledger.0.len());
                    assert_eq!(read_committed(&log, 0, 3000).await, Vec::from_iter(ledger.visible(0..stable)));
                    storage.close(None).await;
                })
                .await;
                assert_eq!(files(&machine, ".txn").len(), paths.len(), "after {harm}");
            }
        });
    }
}

#[test]
fn t10_a_read_fails_if_neither_the_index_nor_the_log_can_tell() {
    sortie_sim::run(0, async |world| {
        let (machine, rng) = (world.machine("node"), world.rng("aborts"));
        live(&machine, 20_000, |subject| fill(subject, rng)).await;
        // The first segment is intact, but some of its transactions end in the second.
        let lost = [files(&machine, ".txn"), files(&machine, ".log")[1..2].to_vec()].concat();
        lost.iter().for_each(|path| machine.disk().remove(path).unwrap());
        live(&machine, 20_000, async |Subject { log, storage: _open, .. }| {
            let read = Read { from: Offset(0), below: log.lock().last_stable(), max_bytes: 1 << 20, oversized: true };
            assert!(log.read(read).await.is_ok() && log.read_committed(read).await.is_err());
            assert_eq!(log.lock().damage().len(), 1);
        })
        .await;
    });
}

#[test]
fn t10_the_scrub_rebuilds_an_index_that_nobody_reads() {
    sortie_sim::run(0, async |world| {
        let (machine, rng) = (world.machine("node"), world.rng("aborts"));
        live(&machine, 1 << 20, |subject| fill(subject, rng)).await;
        let before = files(&machine, ".txn");
        machine.flip_bit(&before[0], 4000);
        live(&machine, 1 << 20, async |Subject { host, storage, .. }| {
            let scrub = storage.scrub(ScrubOptions { interval: seconds(100), bytes_per_second: 1 << 20 });
            _ = host.timeout(seconds(30), scrub).await;
        })
        .await;
        let after = files(&machine, ".txn");
        assert!(after.len() == 1 && after != before, "{before:?} {after:?}");
    });
}

#[test]
fn r16_a_replica_that_begins_in_the_middle_of_an_index_makes_its_own() {
    sortie_sim::run(0, async |world| {
        let (machine, rng) = (world.machine("node"), world.rng("aborts"));
        let ledger = live(&machine, 1 << 20, |subject| fill(subject, rng)).await;
        live(&machine, 1 << 20, async move |Subject { host, storage, log }| {
            log.lock().trim(Offset(700));
            let follower = open_log(&storage, 1);
            copy(&log, &follower).await;
            host.sleep(seconds(5)).await;
            let stable = ledger.stable(ledger.0.len());
            assert_eq!(read_committed(&follower, 700, 3000).await, Vec::from_iter(ledger.visible(700..stable)));
            storage.close(None).await;
        })
        .await;
        let (_, logs) = StoredLog::recover(&machine.host(), &*machine.disk()).unwrap();
        let named = logs.iter().flat_map(StoredLog::abort_files).map(|file| file.path);
        assert_eq!(Vec::from_iter(named), files(&machine, ".txn"));
    });
}

#[test]
fn t10_aborts_do_not_grow_the_manifest_and_their_index_goes_with_the_log() {
    const ABORTS: usize = 70_000;
    sortie_sim::run(0, async |world| {
        let machine = world.machine("node");
        live(&machine, 1 << 30, async |subject| {
            let pair = [Role::In(1), Role::Ends(1, Outcome::Abort)].map(|role| batch_for(role, 0, 0, 1));
            for _ in 0..ABORTS / 2000 {
                for batch in pair.iter().cycle().take(4000) {
                    subject.log.lock().append_new(batch.header, &batch.bytes, LeaderEpoch(1), Timestamp(0));
                }
                subject.commit().await;
            }
            subject.storage.close(None).await;
        })
        .await;
        let manifest = machine.disk().open("manifest").unwrap().size().unwrap();
        assert!(manifest < 2000 && files(&machine, ".txn").len() == 3, "{:?}", machine.files());
        // A reader needs only the part that its own records are in.
        files(&machine, ".txn")[1..].iter().for_each(|path| machine.disk().remove(path).unwrap());
        let ledger = Ledger([Role::In(1), Role::Ends(1, Outcome::Abort)].repeat(ABORTS));
        let own = ledger.clone();
        live(&machine, 1 << 30, async move |it| check_lists(&it.log, &own, [0, 1, 2, 30_001].into_iter()).await).await;
        assert_eq!(files(&machine, ".txn").len(), 1);
        live(&machine, 1 << 30, async move |Subject { log, storage, .. }| {
            check_lists(&log, &ledger, (65_530..2 * ABORTS).step_by(9001)).await;
            log.lock().trim(Offset(2 * ABORTS as i64));
            storage.close(None).await;
        })
        .await;
        assert_eq!(files(&machine, ".txn"), [""; 0]);
    });
}
