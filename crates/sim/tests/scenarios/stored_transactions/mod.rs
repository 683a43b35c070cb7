//! What a log makes of the batches and markers of transactions, whatever happens to it. All but `served` run storage
//! alone.

mod index;
mod mending;
mod served;
mod state;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::Host;
use sortie_protocol::batch::{self, Builder, Checked, Codec, Marker, Outcome, Producer};
use sortie_protocol::{LeaderEpoch, Offset, ProducerEpoch, ProducerId, Timestamp};
use sortie_sim::{Machine, Rng};
use sortie_storage::{Log, LogConfig, Read, Storage};

use crate::storage::{SMALL, open_log, until_stored};

/// What a record is to the transactions of the producer with this id.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Role {
    Plain,
    In(i64),
    Ends(i64, Outcome),
}

/// A log as it should be. A record's index is its offset.
#[derive(Clone, Default)]
pub struct Ledger(pub Vec<Role>);

/// An aborted transaction's first offset, producer and marker.
type Abort = (usize, i64, usize);

impl Ledger {
    /// Where each transaction began that has no marker before `end`, and those that were aborted before it.
    fn at(&self, end: usize) -> (BTreeMap<i64, usize>, Vec<Abort>) {
        let (mut open, mut aborts) = (BTreeMap::new(), Vec::new());
        for (at, &role) in self.0[..end].iter().enumerate() {
            match role {
                Role::Plain => {}
                Role::In(id) => _ = open.entry(id).or_insert(at),
                Role::Ends(id, Outcome::Commit) => _ = open.remove(&id),
                Role::Ends(id, Outcome::Abort) => aborts.extend(open.remove(&id).map(|first| (first, id, at))),
            }
        }
        aborts.sort_unstable();
        (open, aborts)
    }

    pub fn stable(&self, high_watermark: usize) -> usize {
        self.at(high_watermark).0.into_values().min().unwrap_or(high_watermark)
    }

    /// The records that are in no transaction, or in one that commits.
    pub fn visible(&self, offsets: Range<usize>) -> impl Iterator<Item = usize> + use<> {
        let (mut outcomes, mut visible) = (BTreeMap::new(), Vec::new());
        for (at, &role) in self.0.iter().enumerate().rev() {
            match role {
                Role::Ends(id, outcome) => _ = outcomes.insert(id, outcome),
                Role::In(id) if outcomes.get(&id) != Some(&Outcome::Commit) => {}
                _ => visible.extend(offsets.contains(&at).then_some(at)),
            }
        }
        visible.into_iter().rev()
    }

    /// Each marker raises it, as under the newer protocol.
    fn epoch(&self, id: i64) -> i16 {
        self.0.iter().filter(|role| matches!(role, Role::Ends(own, _) if *own == id)).count() as i16
    }
}

pub fn producer(id: i64, epoch: i16) -> Producer {
    Producer { id: ProducerId(id), epoch: ProducerEpoch(epoch), first_sequence: 0 }
}

pub fn marker(id: i64, epoch: i16, outcome: Outcome) -> Marker {
    Marker { producer: ProducerId(id), epoch: ProducerEpoch(epoch), coordinator_epoch: 100 + i32::from(epoch), outcome }
}

/// A marker, or a batch of one record with a key of its own.
fn batch_for(role: Role, epoch: i16, key: usize, size: usize) -> Checked {
    let mut builder = match role {
        Role::Ends(id, outcome) => return marker(id, epoch, outcome).batch(Timestamp(1)),
        Role::In(id) => Builder::new(Codec::None).transactional(producer(id, epoch)),
        Role::Plain => Builder::new(Codec::None),
    };
    builder.push(Timestamp(1), Some(&key.to_be_bytes()), Some(&vec![0; size]), &[]);
    builder.finish()
}

/// The offsets that a client keeps, of all that it is given from `from` to the last stable offset.
pub async fn read_committed(log: &Arc<Log>, from: usize, max_bytes: usize) -> Vec<usize> {
    let (start, below) = (Offset(from as i64), log.lock().last_stable());
    let (mut from, mut kept) = (start, Vec::new());
    while from < below {
        let read = Read { from, below, max_bytes, oversized: true };
        let in_memory = log.lock().read_tail_committed(read);
        let records = match in_memory {
            Some(records) => records,
            None => log.read_committed(read).await.unwrap(),
        };
        let (mut listed, mut dropping) = (records.aborted.iter().peekable(), BTreeSet::new());
        for (header, bytes) in batch::split(&records.to_vec()).map(Result::unwrap) {
            assert!(header.base_offset < below, "T9: {header:?} is past {below}");
            while let Some(aborted) = listed.next_if(|aborted| aborted.first < header.end_offset()) {
                dropping.insert(aborted.producer);
            }
            let id = header.producer.filter(|_| header.is_transactional()).map(|producer| producer.id);
            if let Some(marker) = Marker::parse(&header, bytes) {
                dropping.retain(|&id| id != marker.producer || marker.outcome == Outcome::Commit);
            } else if id.is_none_or(|id| !dropping.contains(&id)) {
                let keep = |record: batch::Record| {
                    kept.extend((record.offset >= start).then_some(record.offset.0 as usize));
                    ControlFlow::Continue(())
                };
                batch::for_each_record(bytes, keep).unwrap();
            }
        }
        assert!(std::mem::replace(&mut from, records.next) < from, "a reader is stuck at {from}");
    }
    kept
}

/// Does what a follower does that has nothing.
pub async fn copy(leader: &Arc<Log>, follower: &Arc<Log>) {
    let end_of = |log: &Arc<Log>| log.lock().end();
    let below = end_of(leader);
    let start = leader.lock().start();
    follower.lock().reset(leader.lock().beginning_at(start));
    while end_of(follower) < below {
        let from = end_of(follower);
        let bytes = leader.read_bytes(Read { from, below, max_bytes: 50_000, oversized: true }).await.unwrap();
        let (high_watermark, mut log) = (leader.lock().high_watermark(), follower.lock());
        for (header, batch) in batch::split(&bytes).map(Result::unwrap) {
            if header.base_offset < log.end() {
                log.reset(log.beginning_at(header.base_offset));
            }
            log.append(&header, batch);
        }
        log.raise_high_watermark(high_watermark);
        log.trim(start);
    }
}

/// One life of a storage, and its first log.
struct Subject {
    host: Host,
    storage: Storage,
    log: Arc<Log>,
}

impl Subject {
    async fn open(host: Host, segment_bytes: u64) -> Self {
        let storage = Storage::open(&host, SMALL).await.unwrap();
        let log = open_log(&storage, 0);
        log.lock().configure(LogConfig { segment_bytes, ..LogConfig::default() });
        Self { host, storage, log }
    }

    fn append(&self, ledger: &mut Ledger, role: Role, size: usize) {
        ledger.0.push(role);
        let epoch = if let Role::In(id) | Role::Ends(id, _) = role { ledger.epoch(id) } else { 0 };
        let batch = batch_for(role, epoch, ledger.0.len(), size);
        self.log.lock().append_new(batch.header, &batch.bytes, LeaderEpoch(1), Timestamp(self.host.wall_ms()));
    }

    /// Writes a script, in which a letter is a producer's record, `+` and `-` end the transaction of the letter that
    /// follows, and `.` is a plain record.
    fn write(&self, ledger: &mut Ledger, script: &str) {
        for word in script.split(' ') {
            let role = match *word.as_bytes() {
                [b'.'] => Role::Plain,
                [id] => Role::In(id.into()),
                [sign, id] => Role::Ends(id.into(), Outcome::from_wire(sign == b'+')),
                _ => panic!("{word} means nothing"),
            };
            self.append(ledger, role, 10);
        }
    }

    /// Commits all, and lets the index reach its files.
    async fn commit(&self) {
        until_stored(&self.host, &self.log).await;
        let end = self.log.lock().end();
        self.log.lock().raise_high_watermark(end);
        self.log.lock().mark(Timestamp(self.host.wall_ms()));
        self.host.sleep(crate::harness::seconds(5)).await;
    }

    async fn truncate(&self, end: usize) {
        let cut = self.log.cut_at(Offset(end as i64)).await;
        self.log.lock().truncate(cut);
    }
}

/// A record or a marker. The first two producers' transactions are long, and most are aborted.
fn any_role(rng: &mut Rng) -> Role {
    let id = rng.i64(0..6);
    match rng.u8(..100) {
        chance if chance < if id < 2 { 2 } else { 45 } => Role::Ends(id, Outcome::from_wire(rng.u8(..4) == 0)),
        95.. => Role::Plain,
        _ => Role::In(id),
    }
}

/// Runs `work` in a process that then ends.
async fn live<T: Send + 'static, F: Future<Output = T> + Send + 'static>(
    machine: &Machine,
    segment_bytes: u64,
    work: impl FnOnce(Subject) -> F + Send + 'static,
) -> T {
    let outcome = machine.run(async move |host| work(Subject::open(host, segment_bytes).await).await).await;
    machine.kill();
    outcome.expect("the process runs to its end")
}

/// The paths of the machine's files with this ending, in order.
fn files(machine: &Machine, ending: &str) -> Vec<String> {
    let paths = BTreeSet::from_iter(machine.files().into_iter().map(|(path, _)| path));
    paths.into_iter().filter(|path| path.ends_with(ending)).collect()
}

/// Reads from each of the offsets, and demands just the aborted transactions that overlap what it gets.
async fn check_lists(log: &Arc<Log>, ledger: &Ledger, offsets: impl Iterator<Item = usize>) {
    let (below, aborts) = (log.lock().last_stable(), ledger.at(ledger.0.len()).1);
    for from in offsets.filter(|&from| from < below.0 as usize) {
        let read = Read { from: Offset(from as i64), below, max_bytes: [1, 500, 1 << 20][from % 3], oversized: true };
        let from_disk = log.read_committed(read).await.unwrap();
        for records in [Some(from_disk), log.lock().read_tail_committed(read)].into_iter().flatten() {
            let listed = records.aborted.iter().map(|it| (it.first.0 as usize, it.producer.0, it.marker.0 as usize));
            let overlaps = |&(first, _, marker): &Abort| first < records.next.0 as usize && marker >= from;
            assert_eq!(Vec::from_iter(listed), Vec::from_iter(aborts.iter().copied().filter(overlaps)), "from {from}");
        }
    }
}
