//! Many logs that share the journal and the memory for tails.

use std::sync::Arc;

use parking_lot::Mutex;
use sortie_host::{BLOCK, Host, Output};
use sortie_protocol::Offset;
use sortie_sim::{DiskFault, Machine};
use sortie_storage::{Options, Read, Storage};

use crate::harness::seconds;
use crate::storage::{SMALL, append, batch, open_log, read, until_stored};

const ROUNDS: usize = 5;

/// In each round every quiet log takes a batch of `size`, and a busy one more than the tails hold.
async fn load(host: &Host, storage: &Storage, quiet: usize, size: usize) {
    let logs = Vec::from_iter((0..=quiet).map(|index| open_log(storage, index)));
    for round in 0..ROUNDS {
        for log in &logs[1..] {
            storage.room().await;
            append(host, log, &batch(round, size, 1));
        }
        for at in 0..10 {
            storage.room().await;
            append(host, &logs[0], &batch(10 * round + at, 100_000, 1));
        }
    }
    for log in &logs {
        until_stored(host, log).await;
    }
}

/// How many quiet logs have had a partial block written, which takes a sync.
fn synced_alone(machine: &Machine) -> usize {
    let is_quiet = |path: &str| path.ends_with(".log") && !path.contains("-0.");
    machine.files().iter().filter(|(path, size)| is_quiet(path) && size % BLOCK as u64 != 0).count()
}

async fn check_after_a_power_cut(machine: &Machine, quiet: usize, size: usize) {
    machine.cut_power();
    let check = machine.run(async move |host| {
        let storage = Storage::open(&host, SMALL).await.unwrap();
        let written = Vec::from_iter((0..ROUNDS).map(|round| batch(round, size, 1).bytes[16..].to_vec()));
        for index in 1..=quiet {
            assert!(read(&open_log(&storage, index), Offset(0), Offset(ROUNDS as i64), 1 << 20).await == written);
        }
    });
    check.await.unwrap();
}

#[test]
fn a_busy_log_does_not_cost_quiet_ones_a_sync_each_until_they_are_idle() {
    for (size, idle) in [(100, false), (10_000, false), (100, true)] {
        sortie_sim::run(0, async |world| {
            let machine = world.machine("node");
            let work = machine.run(async move |host| {
                let storage = Storage::open(&host, Options { most_tail_bytes: 2 << 20, ..SMALL }).await.unwrap();
                load(&host, &storage, 30, size).await;
                host.sleep(seconds(if idle { 150 } else { 0 })).await;
            });
            work.await.unwrap();
            assert_eq!(synced_alone(&machine), if idle { 30 } else { 0 });
            check_after_a_power_cut(&machine, 30, size).await;
        });
    }
}

#[test]
fn more_active_logs_than_the_tails_have_blocks_all_go_on() {
    sortie_sim::run(0, async |world| {
        let machine = world.machine("node");
        let work = machine.run(async |host| load(&host, &Storage::open(&host, SMALL).await.unwrap(), 150, 100).await);
        work.await.unwrap();
        assert!(synced_alone(&machine) > 0);
        check_after_a_power_cut(&machine, 150, 100).await;
    });
}

#[test]
fn a_journal_that_many_logs_fill_grows_and_loses_nothing_in_a_crash_at_any_point() {
    const LOGS: usize = 16;
    for seed in sortie_sim::seeds(12) {
        sortie_sim::run(seed, async |world| {
            let (machine, mut rng) = (world.machine("node"), world.rng("crashes"));
            let stored = Arc::new(Mutex::new([0; LOGS]));
            for life in 0..4 {
                let fault = if rng.bool() { DiskFault::PowerCut } else { DiskFault::Kill };
                let (path, most) = [("manifest", 30), ("journal", 60), ("logs", 300)][rng.usize(..3)];
                machine.plant(fault, path, if life < 3 { rng.u32(..most) } else { u32::MAX });
                let stored = stored.clone();
                let work = machine.run(async move |host| {
                    let storage = Storage::open(
                        &host,
                        Options { journal_bytes: 256 << 10, most_journal_bytes: 1 << 20, ..SMALL },
                    )
                    .await
                    .unwrap();
                    let logs = Vec::from_iter((0..LOGS).map(|index| open_log(&storage, index)));
                    for (index, log) in logs.iter().enumerate() {
                        let end = log.lock().end();
                        assert!(read(log, Offset(0), end, 1 << 20).await.len() as i64 >= stored.lock()[index]);
                    }
                    for _ in 0..12 {
                        for log in &logs {
                            let end = log.lock().end();
                            append(&host, log, &batch(end.0 as usize, 6000, 1));
                        }
                        for (index, log) in logs.iter().enumerate() {
                            until_stored(&host, log).await;
                            stored.lock()[index] = log.lock().stored().end.0;
                        }
                    }
                });
                work.await;
                machine.defuse();
                machine.cut_power();
            }
            assert!(world.logged("the journal grows") > 0);
            let restart = machine.run(async |host| {
                let storage = Storage::open(&host, Options::fixed(256 << 10, 256 << 10)).await.unwrap();
                let log = open_log(&storage, LOGS);
                append(&host, &log, &batch(0, 1, 1));
                until_stored(&host, &log).await;
            });
            restart.await.unwrap();
            assert!(machine.files().contains(&("journal".into(), 256 << 10)), "the file shrinks with its ring");
        });
    }
}

#[test]
fn a_small_read_from_disk_holds_little_memory_whatever_lies_around_it() {
    sortie_sim::run(0, async |world| {
        let work = world.machine("node").run(async |host| {
            let storage = Storage::open(&host, SMALL).await.unwrap();
            let log = open_log(&storage, 0);
            for (at, size) in [500_000, 3000, 300_000].into_iter().enumerate() {
                append(&host, &log, &batch(at, size, 1));
            }
            host.sleep(seconds(150)).await;
            let (wanted, mut output) =
                (Read { from: Offset(1), below: Offset(2), max_bytes: 1 << 20, oversized: true }, Output::default());
            log.read(wanted).await.unwrap().write_to(&mut output);
            assert!(output.len() > 3000 && output.weight(true) <= 2 * BLOCK);
        });
        work.await.unwrap();
    });
}
