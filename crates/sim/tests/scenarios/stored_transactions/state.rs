//! Which transactions are open, and the last stable offset.

use std::sync::Arc;

use parking_lot::Mutex;
use sortie_protocol::batch::Outcome;
use sortie_protocol::{Offset, ProducerEpoch, ProducerId, Timestamp};
use sortie_sim::{DiskFault, Rng};
use sortie_storage::{Log, Retention, SequenceError, Standing};

use super::{Ledger, Role, Subject, any_role, batch_for, check_lists, copy, live, read_committed};
use crate::harness::millis;
use crate::storage::{open_log, until_stored};

const A: ProducerId = ProducerId(b'a' as i64);

fn scenario<F: Future<Output = ()> + Send + 'static>(work: impl FnOnce(Subject, Ledger) -> F + Send + 'static) {
    sortie_sim::run(0, async |world| live(&world.machine("node"), 300, move |it| work(it, Ledger::default())).await);
}

fn open(log: &Arc<Log>) -> Vec<(i64, i16, usize)> {
    log.lock().open_transactions().map(|(id, epoch, first)| (id.0, epoch.0, first.0 as usize)).collect()
}

#[test]
fn t9_a_marker_moves_the_last_stable_offset_only_once_it_is_committed() {
    scenario(async |subject, mut ledger| {
        subject.write(&mut ledger, ". a b . +a a -b . -a");
        let stable_at = |high_watermark| {
            let mut log = subject.log.lock();
            log.raise_high_watermark(Offset(high_watermark));
            log.last_stable().0
        };
        assert_eq!([0, 1, 2, 3, 4, 5, 6, 7, 8, 9].map(stable_at), [0, 1, 1, 1, 1, 2, 2, 5, 5, 9]);
    });
}

#[test]
fn k1_r16_deleting_the_beginning_of_a_transaction_neither_ends_it_nor_shows_its_records() {
    scenario(async |subject, mut ledger| {
        subject.write(&mut ledger, "a b c . a b -b .");
        subject.commit().await;
        subject.log.lock().trim(Offset(4));
        let follower = open_log(&subject.storage, 1);
        copy(&subject.log, &follower).await;
        assert_eq!((open(&follower), follower.lock().last_stable()), (open(&subject.log), Offset(4)));
        assert_eq!(follower.lock().standing(A), subject.log.lock().standing(A));

        subject.write(&mut ledger, "-a +c a +a");
        subject.commit().await;
        copy(&subject.log, &follower).await;
        for log in [&subject.log, &follower] {
            assert_eq!((read_committed(log, 4, 1000).await, log.lock().last_stable()), (vec![7, 10], Offset(12)));
        }
    });
}

#[test]
fn k1_retention_waits_for_an_open_transaction() {
    scenario(async |subject, mut ledger| {
        let mut starts = Vec::new();
        for script in [". . . . a . . . . . .", "-a"] {
            subject.write(&mut ledger, script);
            subject.commit().await;
            let mut log = subject.log.lock();
            log.retain(Retention { ms: Some(0), bytes: None });
            starts.push((log.start().0, log.last_stable().0));
        }
        assert_eq!(starts, [(3, 4), (12, 12)]);
    });
}

#[test]
fn p3_a_producer_does_not_expire_with_a_transaction_open() {
    scenario(async |subject, mut ledger| {
        let expire = |from| {
            subject.log.lock().expire_producers(Timestamp(i64::MAX), Offset(from));
            [A, A + 1].map(|id| subject.log.lock().standing(id).is_some())
        };
        subject.write(&mut ledger, "a b +b");
        assert_eq!([expire(2), expire(3)], [[true, true], [true, false]]);
        subject.write(&mut ledger, "-a");
        assert_eq!(expire(4), [false, false]);
    });
}

#[test]
fn p1_only_a_marker_with_a_higher_epoch_starts_the_sequence_anew() {
    scenario(async |Subject { log, storage: _open, .. }, _| {
        let add = |role, epoch| {
            let batch = batch_for(role, epoch, 0, 1);
            log.lock().append_new(batch.header, &batch.bytes, Default::default(), Timestamp(0));
        };
        let check = |epoch| {
            let earlier = log.lock().check_sequence(&batch_for(Role::In(A.0), epoch, 0, 1).header, ProducerId(0));
            earlier.map(|earlier| earlier.map(|earlier| earlier.base.0))
        };
        add(Role::In(A.0), 3);
        add(Role::Ends(A.0, Outcome::Commit), 3);
        assert_eq!(check(3), Ok(Some(0)));
        add(Role::Ends(A.0, Outcome::Abort), 4);
        assert!(check(4) == Ok(None) && matches!(check(3), Err(SequenceError::StaleEpoch { .. })));
        let standing = Standing { epoch: ProducerEpoch(4), open_from: None, last_marker: Some((Offset(2), 104)) };
        assert_eq!(log.lock().standing(A), Some(standing));

        let cut = log.cut_at(Offset(1)).await;
        log.lock().truncate(cut);
        let standing = Standing { epoch: ProducerEpoch(3), open_from: Some(Offset(0)), last_marker: None };
        assert_eq!((check(3), log.lock().standing(A)), (Ok(Some(0)), Some(standing)));
    });
}

impl Subject {
    async fn check(&self, ledger: &Mutex<Ledger>, rng: &mut Rng) {
        let (ledger, log) = (ledger.lock().clone(), &self.log);
        let end = ledger.0.len();
        let expected = ledger.at(end).0.into_iter().map(|(id, first)| (id, ledger.epoch(id), first));
        assert_eq!(open(log), Vec::from_iter(expected));
        let high_watermark = log.lock().high_watermark().0 as usize;
        assert_eq!(log.lock().last_stable().0 as usize, ledger.stable(high_watermark));
        for id in 0..6 {
            let last = ledger.0.iter().rposition(|role| matches!(role, Role::Ends(own, _) if *own == id));
            let known = log.lock().standing(ProducerId(id)).and_then(|standing| standing.last_marker);
            // One that is settled may have been forgotten at a truncation below the high watermark.
            let expected = last.filter(|&at| known.is_some() || at >= high_watermark);
            assert_eq!(known, expected.map(|at| (Offset(at as i64), 100 + i32::from(ledger.epoch(id)))));
        }
        check_lists(log, &ledger, Vec::from_iter((0..10).map(|_| rng.usize(..=end))).into_iter()).await;
    }

    async fn step(&self, ledger: &Mutex<Ledger>, rng: &mut Rng) {
        let (end, committed) = (ledger.lock().0.len(), self.log.lock().high_watermark().0 as usize);
        match rng.u8(..20) {
            ..8 => (0..rng.usize(..150)).for_each(|_| self.append(&mut ledger.lock(), any_role(rng), 10)),
            // So much that the journal gets only the headers, those of the markers included.
            8 => (0..12).for_each(|_| self.append(&mut ledger.lock(), any_role(rng), 90_000)),
            9..14 => {
                until_stored(&self.host, &self.log).await;
                self.log.lock().raise_high_watermark(Offset(rng.usize(committed..=end) as i64));
            }
            kind @ 14..17 => {
                let end = rng.usize(if kind == 14 { committed.saturating_sub(500) } else { committed }..=end);
                self.truncate(end).await;
                // The ledger keeps the records until no crash can undo their truncation.
                self.host.sleep(millis(2000)).await;
                ledger.lock().0.truncate(end);
                self.check(ledger, rng).await;
            }
            17 => self.check(ledger, rng).await,
            _ => self.host.sleep(millis(rng.u64(..50))).await,
        }
    }
}

#[test]
fn p4_t9_t10_transactions_are_as_the_batches_say_after_any_truncation_or_crash() {
    for seed in sortie_sim::seeds(8) {
        sortie_sim::run(seed, async |world| {
            let (machine, mut rng) = (world.machine("node"), world.rng("transactions"));
            let ledger = Arc::<Mutex<Ledger>>::default();
            for _ in 0..8 {
                let (path, skip) = [("", 400), ("journal", 60), (".txn", 6), ("manifest", 10)][rng.usize(..4)];
                machine.plant(DiskFault::PowerCut, path, rng.u32(..skip));
                let (ledger, mut rng) = (ledger.clone(), rng.fork());
                let work = machine.run(async move |host| {
                    let subject = Subject::open(host, 1 << rng.u8(13..23)).await;
                    ledger.lock().0.truncate(subject.log.lock().end().0 as usize);
                    subject.check(&ledger, &mut rng).await;
                    for _ in 0..rng.usize(..50) {
                        subject.step(&ledger, &mut rng).await;
                    }
                });
                work.await;
                machine.defuse();
                machine.cut_power();
            }
        });
    }
}
