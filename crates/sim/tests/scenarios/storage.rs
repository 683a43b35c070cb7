//! Storage alone, against a plain model, with crashes between any two file operations.

use std::io::ErrorKind;
use std::sync::Arc;

use parking_lot::Mutex;
use sortie_host::Host;
use sortie_protocol::batch::{self, Builder, Checked, Codec, Producer};
use sortie_protocol::{
    BrokerEpoch, LeaderEpoch, Offset, PartitionId, ProducerEpoch, ProducerId, Timestamp, TopicId, Uuid,
};
use sortie_sim::{DiskFault, Machine, Rng};
use sortie_storage::{LastStop, Log, LogConfig, Options, Read, Storage};

use crate::harness::{Setup, millis, run, seconds};

pub const SMALL: Options = Options::fixed(1 << 20, 256 << 10);

/// A log as it should be. Each batch has one record, whose sequence number is its offset.
#[derive(Clone, Default)]
struct Model {
    start: usize,
    batches: Vec<Arc<Checked>>,
}

/// Every state since the last that was known to be stored. A crash may leave any one of them.
type History = Arc<Mutex<Vec<Model>>>;

fn partition(index: usize) -> PartitionId {
    PartitionId { topic: TopicId(Uuid::from_u128(1)), index: index as i32 }
}

pub fn open_log(storage: &Storage, index: usize) -> Arc<Log> {
    let existing = storage.logs().into_iter().find(|log| log.partition() == partition(index));
    existing.unwrap_or_else(|| storage.new_log(partition(index)))
}

pub fn batch(offset: usize, size: usize, timestamp: i64) -> Checked {
    let producer = Producer { id: ProducerId(1), epoch: ProducerEpoch(0), first_sequence: offset as i32 };
    let mut builder = Builder::new(Codec::None).producer(producer);
    builder.push(Timestamp(timestamp), None, Some(&vec![timestamp as u8; size]), &[]);
    builder.finish()
}

pub fn append(host: &Host, log: &Arc<Log>, batch: &Checked) {
    log.lock().append_new(batch.header, &batch.bytes, LeaderEpoch(1), Timestamp(host.wall_ms()));
}

pub async fn until_stored(host: &Host, log: &Arc<Log>) {
    let end = log.lock().end();
    while log.lock().stored().end < end {
        host.sleep(millis(1)).await;
    }
}

/// The batches from `from` on, without the fields that the log fills in.
pub async fn read(log: &Arc<Log>, mut from: Offset, below: Offset, max_bytes: usize) -> Vec<Vec<u8>> {
    let mut batches = Vec::new();
    while from < below {
        let bytes = log.read_bytes(Read { from, below, max_bytes, oversized: true }).await.unwrap();
        let before = batches.len();
        for (header, bytes) in batch::split(&bytes).map(Result::unwrap) {
            assert_eq!(header.base_offset, from);
            from = header.end_offset();
            batches.push(bytes[16..].to_vec());
        }
        assert!(batches.len() == before + 1 || (batches.len() > before && bytes.len() <= max_bytes));
    }
    assert_eq!(from, below);
    batches
}

impl Model {
    fn end(&self) -> usize {
        self.batches.len()
    }

    fn holds(&self, from: usize, batches: &[Vec<u8>]) -> bool {
        self.batches[from..][..batches.len()].iter().zip(batches).all(|(ours, theirs)| ours.bytes[16..] == **theirs)
    }
}

async fn step(host: &Host, log: &Arc<Log>, history: &History, rng: &mut Rng) {
    let mut model = history.lock().last().unwrap().clone();
    let somewhere = rng.usize(model.start..=model.end());
    match rng.u8(..100) {
        ..70 => {
            let size = [rng.usize(..300), rng.usize(..20_000), rng.usize(..700_000)]
                [rng.usize(..24).saturating_sub(13).div_ceil(9)];
            let batch = batch(model.end(), size, rng.i64(0..1_000_000));
            assert_eq!(
                log.lock().check_sequence(&batch.header, ProducerId(0)),
                Ok(None),
                "P4: state agrees with the log"
            );
            append(host, log, &batch);
            model.batches.push(Arc::new(batch));
            history.lock().push(model.clone());
            if rng.u8(..5) == 0 {
                until_stored(host, log).await;
                *history.lock() = vec![model];
            }
        }
        70..76 => {
            // A producer has at most five batches in flight, and only those can be cut off.
            let known = (model.start..model.end()).rev().take_while(|&at| {
                matches!(log.lock().check_sequence(&model.batches[at].header, ProducerId(0)), Ok(Some(_)))
            });
            let end = known.take(rng.usize(1..=5)).last().unwrap_or(model.end());
            let cut = log.cut_at(Offset(end as i64)).await;
            log.lock().truncate(cut);
            model.batches.truncate(end);
            history.lock().push(model);
        }
        76..78 => {
            let mut log = log.lock();
            log.raise_high_watermark(Offset(somewhere as i64));
            log.trim(Offset(somewhere as i64));
            history.lock().push(Model { start: somewhere, ..model });
        }
        78..88 => {
            let below = rng.usize(somewhere..=model.end().min(somewhere + 20));
            let batches = read(log, Offset(somewhere as i64), Offset(below as i64), rng.usize(1..500_000)).await;
            assert!(model.holds(somewhere, &batches));
        }
        88..94 => {
            let (time, offsets) =
                (Timestamp(rng.i64(900_000..1_000_000)), Offset(model.start as i64)..Offset(somewhere as i64));
            let times = (model.start..somewhere).map(|at| (Offset(at as i64), model.batches[at].header.max_timestamp));
            assert_eq!(log.find_time(time, offsets.clone()).await.unwrap(), times.clone().find(|&(_, at)| at >= time));
            assert_eq!(log.find_max_timestamp(offsets).await.unwrap(), times.rev().max_by_key(|&(_, at)| at));
        }
        _ => host.sleep(millis([1, 30, 2000, 70_000][rng.usize(..4)])).await,
    }
}

/// Checks that the log is in one of the states that it may be in, and makes that the only one.
async fn check_recovered(log: &Arc<Log>, history: &History) {
    let (start, end) = {
        let log = log.lock();
        (log.start(), log.end())
    };
    let batches = read(log, start, end, 1 << 20).await;
    let matches = |model: &&Model| {
        (model.start, model.end()) == (start.0 as usize, end.0 as usize) && model.holds(model.start, &batches)
    };
    let model = history.lock().iter().rfind(matches).cloned();
    *history.lock() =
        vec![model.unwrap_or_else(|| panic!("{} was never {start}..{end} since it was last stored", log.partition()))];
}

#[test]
fn d3_d4_p4_any_crash_leaves_each_log_in_a_state_that_it_had_since_it_was_last_stored() {
    for seed in sortie_sim::seeds(30) {
        sortie_sim::run(seed, async |world| {
            let (machine, mut rng) = (world.machine("node"), world.rng("storage"));
            let histories: Vec<History> =
                (0..rng.usize(1..=4)).map(|_| Arc::new(Mutex::new(vec![Model::default()]))).collect();
            let syncs = rng.u8(..4) > 0;
            for life in 0..8 {
                let options = Options::fixed(rng.u64(1 << 20..4 << 20), rng.usize(256 << 10..4 << 20));
                let config = LogConfig {
                    segment_bytes: 1 << rng.u8(14..23),
                    flush_messages: if syncs { 1 } else { i64::MAX },
                    ..LogConfig::default()
                };
                let fault = if syncs && rng.bool() { DiskFault::PowerCut } else { DiskFault::Kill };
                machine.plant(fault, ["", "", "manifest", "logs"][rng.usize(..4)], rng.u32(..150));
                let (histories, mut rng) = (histories.clone(), rng.fork());
                let work = machine.run(async move |host| {
                    let storage = Storage::open(&host, options).await.unwrap();
                    let logs: Vec<_> = (0..histories.len()).map(|index| open_log(&storage, index)).collect();
                    for (log, history) in logs.iter().zip(&histories) {
                        log.lock().configure(config);
                        check_recovered(log, history).await;
                    }
                    for _ in 0..rng.usize(..120) {
                        let index = rng.usize(..logs.len());
                        storage.room().await;
                        step(&host, &logs[index], &histories[index], &mut rng).await;
                    }
                    if rng.u8(..4) == 0 {
                        storage.close(Some(BrokerEpoch(life))).await;
                        histories.iter().for_each(|history| {
                            let history = &mut *history.lock();
                            history.drain(..history.len() - 1);
                        });
                    }
                });
                work.await;
                machine.defuse();
                if fault == DiskFault::PowerCut { machine.cut_power() } else { machine.kill() }
            }
        });
    }
}

/// Stores `count` batches of 10 KB in a round each, and then ends as `finish` does.
async fn fill(machine: &Machine, count: usize, finish: Finish) {
    let work = machine.run(async move |host| {
        let storage = Storage::open(&host, SMALL).await.unwrap();
        storage.acknowledge_stop().await;
        let log = open_log(&storage, 0);
        for at in 0..count {
            append(&host, &log, &batch(at, 10_000, at as i64));
            until_stored(&host, &log).await;
        }
        match finish {
            Finish::AtOnce => {}
            Finish::Idle => host.sleep(seconds(2)).await,
            Finish::Clean => storage.close(Some(BrokerEpoch(7))).await,
        }
    });
    work.await.unwrap();
    machine.cut_power();
}

enum Finish {
    AtOnce,
    Idle,
    Clean,
}

/// How the last stop is judged and how many batches can be read, or what stops the start.
async fn reopen(machine: &Machine) -> Result<(LastStop, usize), String> {
    let work = machine.run(async |host| {
        let storage = Storage::open(&host, SMALL).await.map_err(|error| {
            assert_eq!(error.kind(), ErrorKind::InvalidData);
            error.to_string()
        })?;
        let log = open_log(&storage, 0);
        let end = log.lock().end();
        Ok((storage.last_stop(), read(&log, Offset(0), end, 25_000).await.len()))
    });
    let outcome = work.await.unwrap();
    machine.cut_power();
    outcome
}

fn flip(machine: &Machine, path: &str, position: u64) {
    let (file, mut byte) = (machine.disk().open(path).unwrap(), [0]);
    file.read_at(position, &mut byte).unwrap();
    file.write_at(position, &[!byte[0]]).unwrap();
    file.sync().unwrap();
}

#[test]
fn d5_damage_to_a_round_that_a_later_one_vouches_for_is_never_taken_for_a_torn_tail() {
    sortie_sim::run(0, async |world| {
        // Each round takes three blocks.
        let [middle, last, sealed] = ["middle", "last", "sealed"].map(|name| world.machine(name));
        for (machine, finish, round) in
            [(&middle, Finish::AtOnce, 1), (&last, Finish::AtOnce, 2), (&sealed, Finish::Idle, 2)]
        {
            fill(machine, 3, finish).await;
            flip(machine, "journal", round * 3 * 4096 + 5000);
        }
        assert_eq!(reopen(&middle).await.unwrap_err(), "journal is damaged at byte 12288");
        assert_eq!(reopen(&sealed).await.unwrap_err(), "journal is damaged at byte 24576");
        for _ in 0..2 {
            assert_eq!(
                reopen(&last).await,
                Ok((LastStop::CrashWithTornRound, 2)),
                "the doubt stays until it is acted on"
            );
        }
    });
}

#[test]
fn d5_a_lost_journal_or_manifest_stops_the_start() {
    sortie_sim::run(0, async |world| {
        for name in ["journal", "manifest"] {
            let machine = world.machine(name);
            fill(&machine, 3, Finish::AtOnce).await;
            machine.disk().remove(name).unwrap();
            assert_eq!(reopen(&machine).await, Err(format!("{name} is missing")));
        }
    });
}

#[test]
fn r11_the_clean_mark_counts_once() {
    sortie_sim::run(0, async |world| {
        let machine = world.machine("node");
        assert_eq!(reopen(&machine).await, Ok((LastStop::DataLost, 0)));
        fill(&machine, 3, Finish::Clean).await;
        assert_eq!(reopen(&machine).await, Ok((LastStop::Clean(BrokerEpoch(7)), 3)));
        assert_eq!(reopen(&machine).await, Ok((LastStop::Crash, 3)));
    });
}

#[test]
fn d4_a_damaged_or_missing_index_is_rebuilt() {
    sortie_sim::run(0, async |world| {
        let machine = world.machine("node");
        fill(&machine, 60, Finish::Clean).await;
        let disk = machine.disk();
        let dir = format!("logs/{}", disk.list("logs").unwrap()[0]);
        let segment = disk.list(&dir).unwrap().into_iter().find(|name| name.ends_with(".log")).unwrap();
        let index = format!("{dir}/{}", segment.replace(".log", ".idx"));
        disk.remove(&index).unwrap();
        let (file, size) = (disk.open_or_create(&index).unwrap(), 18 * 32);
        file.write_at(0, &[0xff; 200]).unwrap();
        let work = machine.run(async |host| {
            let storage = Storage::open(&host, SMALL).await.unwrap();
            let log = open_log(&storage, 0);
            for at in [59, 0, 31, 7] {
                assert_eq!(
                    log.find_time(Timestamp(at), Offset(0)..Offset(60)).await.unwrap(),
                    Some((Offset(at), Timestamp(at)))
                );
            }
        });
        work.await.unwrap();
        assert_eq!(file.size().unwrap(), size);
    });
}

#[test]
fn an_unsynced_log_is_still_synced_by_count_and_by_time() {
    let by_count = LogConfig { flush_messages: 10, ..LogConfig::default() };
    let by_time = LogConfig { flush_messages: i64::MAX, flush_ms: Some(250), ..LogConfig::default() };
    for seed in sortie_sim::seeds(5) {
        sortie_sim::run(seed, async |world| {
            for (name, config, at_least) in [("count", by_count, 20), ("time", by_time, 22)] {
                let machine = world.machine(name);
                let work = machine.run(async move |host| {
                    let storage = Storage::open(&host, SMALL).await.unwrap();
                    let log = open_log(&storage, 0);
                    log.lock().configure(config);
                    for at in 0..25 {
                        host.sleep(millis(100)).await;
                        append(&host, &log, &batch(at, 100, 0));
                        until_stored(&host, &log).await;
                    }
                });
                work.await.unwrap();
                machine.cut_power();
                assert!(reopen(&machine).await.unwrap().1 >= at_least, "by {name}");
            }
        });
    }
}

#[test]
fn c3_a_log_that_the_metadata_does_not_explain_is_moved_aside_and_not_deleted() {
    run(Setup::nodes(1), async |cluster| {
        let node = &cluster.nodes[0];
        node.stop().await;
        fill(node, 3, Finish::AtOnce).await;
        node.ready().await;
        cluster.sleep(seconds(5)).await;
        node.cut_power();
        let disk = node.disk();
        let dir = format!("unexplained/{}", disk.list("unexplained").unwrap()[0]);
        let segment = disk.open(&format!("{dir}/{}", disk.list(&dir).unwrap()[0])).unwrap();
        assert_eq!(segment.size().unwrap() as usize, 3 * batch(0, 10_000, 0).bytes.len());
        assert!(node.stored().await.is_empty());
    });
}

#[test]
fn d5_a_journal_that_is_cut_short_anywhere_in_its_rounds_stops_the_start() {
    sortie_sim::run(0, async |world| {
        // Each round takes three blocks.
        for size in [0, 30, 4096, 3 * 4096, 4 * 4096 + 7, 9 * 4096] {
            let machine = world.machine(&format!("cut{size}"));
            fill(&machine, 3, Finish::AtOnce).await;
            machine.disk().open("journal").unwrap().set_size(size).unwrap();
            assert_eq!(reopen(&machine).await, Err(format!("journal is cut short at byte {size}")));
        }
    });
}
