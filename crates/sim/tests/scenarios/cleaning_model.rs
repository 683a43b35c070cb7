//! Compaction and retention in storage alone, against a plain list of records, with transactions, with crashes between
//! any two file operations and with readers running.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::ControlFlow;
use std::sync::Arc;

use parking_lot::Mutex;
use sortie_host::Host;
use sortie_protocol::batch::{self, Builder, Checked, Codec, Outcome};
use sortie_protocol::{BrokerEpoch, LeaderEpoch, Offset, Timestamp};
use sortie_sim::{DiskFault, Rng};
use sortie_storage::{CleanerOptions, Compaction, Goal, Log, LogConfig, Options, Read, Retention, Storage};

use crate::harness::{millis, seconds};
use crate::storage::{open_log, until_stored};
use crate::stored_transactions::{Ledger, Role, copy, marker, producer, read_committed};

const PRODUCERS: i64 = 4;

#[derive(Clone, Debug, PartialEq)]
struct Record {
    key: Vec<u8>,
    value: Option<Vec<u8>>,
    time: i64,
    codec: Codec,
}

/// All that was appended and not truncated. A record's index is its offset.
#[derive(Default)]
struct Model {
    records: Vec<Record>,
    ledger: Ledger,
    /// The offsets at which batches end.
    ends: Vec<usize>,
    /// What a crash must leave.
    stored: usize,
    /// The highest that the high watermark and the start have been.
    committed: usize,
    deleted: usize,
    /// When the log was told that every replica had compacted how far.
    everywhere: Vec<(usize, i64)>,
}

#[derive(Clone)]
struct Subject {
    host: Host,
    log: Arc<Log>,
    settings: Compaction,
    keys: u32,
    has_transactions: bool,
    model: Arc<Mutex<Model>>,
}

fn index(offset: Offset) -> usize {
    offset.0 as usize
}

fn records_in(header: &batch::Header, batch: &[u8]) -> BTreeMap<usize, Record> {
    let mut records = BTreeMap::new();
    let add = |record: batch::Record| {
        let (key, value) = (record.key.unwrap().into(), record.value.map(Vec::from));
        records.insert(index(record.offset), Record { key, value, time: record.timestamp.0, codec: header.codec() });
        ControlFlow::Continue(())
    };
    batch::for_each_record(batch, add).unwrap();
    records
}

impl Model {
    fn truncate(&mut self, end: usize) {
        assert!((self.stored..=self.records.len()).contains(&end), "stored records are gone");
        self.records.truncate(end);
        self.ledger.0.truncate(end);
        self.ends.retain(|&at| at <= end);
    }

    fn may_lose(&mut self, from: usize) {
        self.stored = self.stored.min(from);
    }

    /// The offset of each key's newest record below `end` that was not aborted.
    fn newest(&self, end: usize) -> BTreeMap<&[u8], usize> {
        self.ledger.visible(0..end).map(|at| (&self.records[at].key[..], at)).collect()
    }
}

impl Subject {
    fn append(&self, rng: &mut Rng) {
        let (id, records) = (rng.i64(0..PRODUCERS), rng.usize(1..12));
        match rng.u8(..60) {
            _ if !self.has_transactions => self.write(None, records, rng),
            // Enough for the index to need files.
            0 => (0..70).for_each(|_| {
                self.write(Some(id), 1, rng);
                self.end(id, Outcome::Abort);
            }),
            1..20 => self.end(id, Outcome::from_wire(rng.bool())),
            kind => self.write((kind < 50).then_some(id), records, rng),
        }
    }

    fn write(&self, id: Option<i64>, records: usize, rng: &mut Rng) {
        let (now, codec) = (self.host.wall_ms(), Codec::ALL[rng.usize(..5)]);
        let mut batch = id.into_iter().fold(Builder::new(codec), |batch, id| batch.transactional(producer(id, 0)));
        for _ in 0..records {
            let size = [rng.usize(..40), rng.usize(..4000)][usize::from(rng.u8(..4) == 0)];
            let value = (rng.u8(..6) > 0).then(|| (0..size).map(|_| rng.u8(..16)).collect::<Vec<_>>());
            let key = rng.u32(..self.keys).to_string();
            batch.push(Timestamp(now - rng.i64(0..500)), Some(key.as_bytes()), value.as_deref(), &[]);
        }
        self.add(&batch.finish(), id.map_or(Role::Plain, Role::In));
    }

    fn end(&self, id: i64, outcome: Outcome) {
        self.add(&marker(id, 0, outcome).batch(Timestamp(self.host.wall_ms())), Role::Ends(id, outcome));
    }

    fn add(&self, batch: &Checked, role: Role) {
        let model = &mut *self.model.lock();
        model.records.extend(records_in(&batch.header, &batch.bytes).into_values());
        model.ledger.0.resize(model.records.len(), role);
        model.ends.push(model.records.len());
        self.log.lock().append_new(batch.header, &batch.bytes, LeaderEpoch(1), Timestamp(self.host.wall_ms()));
    }

    async fn commit(&self, end: usize) {
        until_stored(&self.host, &self.log).await;
        let model = &mut *self.model.lock();
        (model.stored, model.committed) = (model.records.len(), model.committed.max(end));
        self.log.lock().raise_high_watermark(Offset(end as i64));
    }

    /// Acts as the other replicas do when they have caught up.
    fn agree(&self) {
        let mut log = self.log.lock();
        let compacted_to = log.stored().compacted_to;
        log.set_goal(Goal { leader: compacted_to, everywhere: compacted_to });
        self.model.lock().everywhere.push((index(compacted_to), self.host.wall_ms()));
    }

    async fn retain(&self, retention: Retention) {
        let held = self.read().await;
        let (mut log, model, now) = (self.log.lock(), &mut *self.model.lock(), self.host.wall_ms());
        let before = log.start();
        log.retain(retention);
        assert!(before <= log.start() && index(log.start()) <= model.committed, "K1");
        let newest = model.newest(model.committed);
        let mut lost = (held.range(index(before)..index(log.start())))
            .filter(|&(at, record)| newest.get(&record.key[..]) == Some(at));
        let too_old =
            lost.all(|(_, record)| record.value.is_none() || retention.ms.is_some_and(|ms| now - record.time > ms));
        assert!(
            too_old || retention.bytes.is_some_and(|bytes| log.size() >= bytes),
            "records left before their retention"
        );
        model.deleted = model.deleted.max(index(log.start()));
    }

    /// Every record from the start on, markers and aborted ones too.
    async fn read(&self) -> BTreeMap<usize, Record> {
        let compacted_to = self.log.lock().stored().compacted_to;
        let (start, below) = (self.log.lock().start(), self.model.lock().records.len());
        let (mut from, below, mut found) = (start, Offset(below as i64), BTreeMap::new());
        while from < below {
            let bytes = self.log.read_bytes(Read { from, below, max_bytes: 30_000, oversized: true }).await.unwrap();
            assert!(!bytes.is_empty(), "a reader is stuck at {from}, before {below}");
            for (header, batch) in batch::split(&bytes).map(Result::unwrap) {
                assert!(batch::crc_matches(batch) && header.end_offset() > from);
                let is_compacted = (start..compacted_to).contains(&header.base_offset);
                assert!(!is_compacted || header.is_control() || !header.is_transactional(), "K2: {header:?}");
                for (at, record) in records_in(&header, batch).split_off(&index(start)) {
                    assert!(found.insert(at, record).is_none());
                }
                from = header.end_offset();
            }
        }
        found
    }

    async fn check(&self) {
        let Subject { log, settings, .. } = self;
        let compacted_to = index(log.lock().stored().compacted_to);
        let start = index(log.lock().start());
        self.check_committed(log).await;
        let found = self.read().await;
        let (model, now, log) = (&*self.model.lock(), self.host.wall_ms(), log.lock());
        assert_eq!(index(log.last_stable()), model.ledger.stable(index(log.high_watermark())).max(start), "T9");
        let stable = model.ledger.stable(model.committed).max(start);
        assert!(start <= model.deleted && compacted_to <= stable, "K1");
        let (newest, compacted) = (model.newest(stable), model.newest(compacted_to));
        let visible = BTreeSet::from_iter(model.ledger.visible(0..stable));
        for (at, record) in model.records.iter().enumerate().skip(start) {
            let key = &record.key[..];
            let is_marker = matches!(model.ledger.0[at], Role::Ends(..));
            if let Some(found) = found.get(&at) {
                assert_eq!(found, record, "at {at}");
                assert!(at >= compacted_to || is_marker || compacted.get(key) == Some(&at), "{at} should be gone");
                continue;
            }
            assert!(at < stable, "K1: {at} is undecided, and is gone");
            assert!(now - record.time >= settings.min_lag_ms, "{at} was compacted too young");
            if is_marker || (visible.contains(&at) && newest[key] == at) {
                assert!(
                    is_marker || record.value.is_none(),
                    "K1: {at} is the newest committed value of its key, and is gone"
                );
                let since = model.everywhere.iter().find(|&&(to, _)| to > at).map(|&(_, since)| since);
                assert!(since.is_some_and(|since| now - since >= settings.delete_retention_ms), "K2, K3: {at}");
                assert!(is_marker || found.range(..at).all(|(_, it)| it.key != key), "K2: a deleted key is back");
            }
        }
    }

    /// A reader of committed records gets no others, and every key's newest value.
    async fn check_committed(&self, log: &Arc<Log>) {
        let start = index(log.lock().start());
        let stable = index(log.lock().last_stable());
        let given = BTreeSet::from_iter(read_committed(log, start, 30_000).await);
        let model = &*self.model.lock();
        let visible = BTreeSet::from_iter(model.ledger.visible(start..stable));
        assert_eq!(given.difference(&visible).next(), None, "T10: an aborted record is read");
        for at in model.newest(model.records.len()).into_values().filter(|at| (start..stable).contains(at)) {
            assert!(given.contains(&at) || model.records[at].value.is_none(), "T10: {at} is hidden");
        }
    }

    /// A replica that copies the log comes to the same outcomes, while both are cleaned.
    async fn check_copy(&self, storage: &Storage) {
        let replica = open_log(storage, 1);
        replica.lock().configure(LogConfig { compaction: Some(self.settings), ..LogConfig::default() });
        copy(&self.log, &replica).await;
        assert!(replica.lock().last_stable() >= self.log.lock().last_stable(), "K3: the copy is stuck");
        let open = |log: &Arc<Log>| Vec::from_iter(log.lock().open_transactions().map(|(id, ..)| id));
        assert_eq!(open(&replica), open(&self.log));
        self.check_committed(&replica).await;
        replica.remove();
    }

    async fn check_times(&self, rng: &mut Rng) {
        let offsets = self.log.lock().start()..Offset(self.model.lock().records.len() as i64);
        let (found, time) = (self.read().await, self.host.wall_ms() - rng.i64(0..60_000));
        let answers =
            [self.log.find_time(Timestamp(time), offsets.clone()).await, self.log.find_max_timestamp(offsets).await];
        if self.read().await == found {
            let times = found.iter().map(|(&at, record)| (Offset(at as i64), Timestamp(record.time)));
            let expected = [times.clone().find(|(_, at)| at.0 >= time), times.rev().max_by_key(|&(_, at)| at)];
            assert_eq!(answers.map(Result::unwrap), expected);
        }
    }

    async fn step(&self, storage: &Storage, rng: &mut Rng) {
        let (committed, boundary) = {
            let model = self.model.lock();
            (
                model.committed,
                rng.choice(&model.ends[model.ends.partition_point(|&end| end < model.committed)..]).copied(),
            )
        };
        match (rng.u8(..100), boundary) {
            (..50, _) | (_, None) => self.append(rng),
            (50..64, Some(end)) => self.commit(end).await,
            (64..67, Some(end)) => {
                let cut = self.log.cut_at(Offset(end as i64)).await;
                self.log.lock().truncate(cut);
                // The model keeps the records until no crash can undo their truncation.
                let end = index(self.log.lock().end());
                self.model.lock().may_lose(end);
                storage.checkpoint().await;
                self.model.lock().truncate(end);
            }
            (67..69, _) => {
                let start = rng.usize(..=committed) / 2;
                let model = &mut *self.model.lock();
                model.deleted = model.deleted.max(start);
                self.log.lock().trim(Offset(start as i64));
            }
            (69..71, _) => {
                let (ms, bytes) =
                    (rng.bool().then(|| rng.i64(20_000..200_000)), rng.bool().then(|| rng.u64(50_000..400_000)));
                self.retain(Retention { ms, bytes }).await;
            }
            (71..78, _) => self.agree(),
            (78..83, _) => self.check().await,
            (83..85, _) => self.check_times(rng).await,
            (85..86, _) => self.check_copy(storage).await,
            _ => self.host.sleep(millis([1, 10, 300, 4000][rng.usize(..4)])).await,
        }
    }

    /// With time, only each key's newest value and each producer's last marker are left, in files that hold nothing
    /// else; and then not even those.
    async fn finish(&self, storage: &Storage) {
        let last_markers = self.model.lock().records.len();
        (0..PRODUCERS).filter(|_| self.has_transactions).for_each(|id| self.end(id, Outcome::Commit));
        let end = self.model.lock().records.len();
        self.commit(end).await;
        for _ in 0..4 {
            self.host.sleep(seconds(40)).await;
            self.agree();
        }
        let found = self.read().await;
        let start = index(self.log.lock().start());
        let mut expected = {
            let model = self.model.lock();
            Vec::from_iter(
                model.newest(end).into_values().filter(|&at| at >= start && model.records[at].value.is_some()),
            )
        };
        expected.sort();
        expected.extend(last_markers..end);
        assert_eq!(Vec::from_iter(found.into_keys()), expected);
        assert_eq!(self.bytes_on_disk(storage).await, self.log.lock().size());

        self.retain(Retention { ms: Some(100_000), bytes: None }).await;
        assert_eq!((self.bytes_on_disk(storage).await, index(self.log.lock().start())), (0, end));
    }

    async fn bytes_on_disk(&self, storage: &Storage) -> u64 {
        storage.checkpoint().await;
        self.host.sleep(seconds(1)).await;
        let sizes = self.host.blocking(sortie_host::Queue::Read, |disk| {
            let files = disk.list("logs").unwrap().into_iter().flat_map(|dir| {
                disk.list(&format!("logs/{dir}")).unwrap().into_iter().map(move |name| format!("logs/{dir}/{name}"))
            });
            files.filter(|path| !path.ends_with(".idx")).map(|path| disk.open(&path).unwrap().size().unwrap()).sum()
        });
        sizes.await
    }
}

#[test]
fn k1_k2_k4_cleaning_agrees_with_a_model_through_any_crash() {
    const LIVES: i64 = 10;
    for seed in sortie_sim::seeds(12) {
        sortie_sim::run(seed, async |world| {
            let (machine, mut rng) = (world.machine("node"), world.rng("cleaning"));
            let settings = Compaction {
                min_lag_ms: [0, 3000][rng.usize(..2)],
                max_lag_ms: rng.i64(3000..30_000),
                min_dirty_ratio: rng.f64() * 0.7,
                delete_retention_ms: rng.i64(5000..20_000),
                join_within_ms: [i64::MAX, 10_000][rng.usize(..2)],
            };
            let (syncs, keys, model) = (rng.u8(..4) > 0, 1 << rng.u8(2..9), Arc::<Mutex<Model>>::default());
            let has_transactions = rng.u8(..4) > 0;
            for life in 1..=LIVES {
                let options = Options::fixed(1 << 20, 256 << 10);
                let cleaner = CleanerOptions {
                    map_bytes: 1 << rng.u8(8..14),
                    backoff: millis(rng.u64(10..2000)),
                    bytes_per_second: (rng.bool() && life < LIVES).then_some(100_000),
                };
                let config = LogConfig {
                    segment_bytes: 1 << rng.u8(12..18),
                    flush_messages: if syncs { 1 } else { i64::MAX },
                    compaction: Some(settings),
                    ..LogConfig::default()
                };
                let fault = if syncs && rng.bool() { DiskFault::PowerCut } else { DiskFault::Kill };
                if life < LIVES {
                    machine.plant(fault, ["", "manifest", "logs", "logs"][rng.usize(..4)], rng.u32(..200));
                }
                let (model, mut rng) = (model.clone(), rng.fork());
                let work = machine.run(async move |host| {
                    let storage = Storage::open(&host, options).await.unwrap();
                    let subject = Subject { log: open_log(&storage, 0), host, settings, keys, has_transactions, model };
                    open_log(&storage, 1).remove();
                    let end = index(subject.log.lock().end());
                    subject.model.lock().truncate(end);
                    subject.log.lock().configure(config);
                    subject.check().await;
                    let cleaning = subject.host.spawn(storage.clean(Box::new(move || cleaner)));
                    for _ in 0..rng.usize(..200) {
                        subject.step(&storage, &mut rng).await;
                    }
                    if life == LIVES {
                        subject.finish(&storage).await;
                    } else if rng.u8(..4) == 0 {
                        drop(cleaning);
                        storage.close(Some(BrokerEpoch(life))).await;
                    }
                });
                assert!(work.await.is_some() || life < LIVES);
                machine.defuse();
                if fault == DiskFault::PowerCut { machine.cut_power() } else { machine.kill() }
            }
        });
    }
}
