//! The history of one partition, while clients are at work.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use crate::copy::Copy;
use crate::{Anomaly, Gauge, Key, Record, Stored, Value};

/// An offset this far past the number of sends is nonsense, and gets no memory.
const MOST_EXTRA_OFFSETS: usize = 1 << 24;
/// No record takes more room than this beyond its value, even in a compressed batch of its own.
const MOST_OVERHEAD: u64 = 128;

#[derive(Default)]
pub struct History {
    tag: u32,
    pub(crate) is_compacted: bool,
    /// Some offsets have nothing for a reader, because of compaction, markers or aborts.
    pub(crate) has_gaps: bool,
    writes: Vec<Write>,
    /// By offset, all that was acknowledged or read.
    pub(crate) log: Vec<Slot>,
    pub(crate) keys: BTreeMap<Key, KeyState>,
    /// For each [`Gauge`], the most that a client has been promised.
    floors: [i64; 4],
    leaders: BTreeMap<i32, i32>,
    fenced: BTreeSet<u64>,
    /// The timestamp of the next send.
    time: i64,
    deletable_before: i64,
    expirable_before: i64,
    retention_bytes: Option<u64>,
    /// Of all sends but those known to be before `judged_start`, so the log from there on is no larger.
    most_bytes: u64,
    /// The start has been seen this far on.
    judged_start: i64,
    pub(crate) last_copy: Option<Copy>,
    pub(crate) anomalies: Vec<Anomaly>,
}

struct Write {
    writer: u64,
    key: Option<Key>,
    /// `None` for a tombstone.
    size: Option<u32>,
    time: i64,
    /// The known end when it was sent.
    floor: i64,
    offset: Option<i64>,
    /// Acknowledged with no offset.
    promised: bool,
    refused: bool,
    fenced: bool,
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Slot {
    pub record: Option<Stored>,
    /// A reader of a log with gaps found nothing here.
    skipped: bool,
}

#[derive(Default)]
pub(crate) struct KeyState {
    pub newest: i64,
    /// Those that were sent and not refused, less those that have been seen.
    unseen_tombstones: i64,
}

impl History {
    /// Give each partition of each topic its own tag, so that a record that strays is noticed.
    pub fn new(tag: u32) -> Self {
        Self { tag, ..Self::default() }
    }

    /// For a log in which a record may vanish once a later one has its key, and a tombstone at any time.
    pub fn compacted(tag: u32) -> Self {
        Self { is_compacted: true, has_gaps: true, ..Self::new(tag) }
    }

    /// Makes a value of about `size` bytes. Those of one `writer` must be stored in the order of these calls.
    pub fn send(&mut self, writer: u64, size: usize) -> (Value, Vec<u8>) {
        let value = self.add_write(writer, None, Some(size));
        (value, value.bytes(self.tag, size))
    }

    /// The same for a record whose key is [`Key::bytes`]. With no size it is a tombstone.
    pub fn send_keyed(&mut self, writer: u64, key: Key, size: Option<usize>) -> (Value, Option<Vec<u8>>) {
        self.keys.entry(key).or_default().unseen_tombstones += i64::from(size.is_none());
        let value = self.add_write(writer, Some(key), size);
        (value, size.map(|size| value.bytes(self.tag, size)))
    }

    fn add_write(&mut self, writer: u64, key: Option<Key>, size: Option<usize>) -> Value {
        let value = Value(self.writes.len().try_into().expect("a history holds under 2^32 sends"));
        let (size, fenced) = (size.map(|size| size as u32), self.fenced.contains(&writer));
        self.most_bytes += u64::from(size.unwrap_or(0)) + MOST_OVERHEAD;
        let (time, floor) = (self.time, self.known_end());
        self.writes.push(Write {
            writer,
            key,
            size,
            time,
            floor,
            offset: None,
            promised: false,
            refused: false,
            fenced,
        });
        value
    }

    pub fn acknowledged(&mut self, value: Value, offset: i64) {
        let write = &mut self.writes[value.0 as usize];
        let tombstone = write.key.filter(|_| write.size.is_none());
        if tombstone.is_some() {
            write.offset = Some(offset);
        }
        self.observe(tombstone.map_or(Stored::Value(value), Stored::Tombstone), offset);
    }

    /// The write succeeded, but the client does not say at which offset. This counts only where nothing is cleaned.
    pub fn acknowledged_somewhere(&mut self, value: Value) {
        self.writes[value.0 as usize].promised = true;
    }

    /// The write failed with an error that means "not written", and no earlier attempt can have written it.
    pub fn refused(&mut self, value: Value) {
        self.writes[value.0 as usize].refused = true;
        self.withdraw(value);
    }

    /// If the write is a tombstone, it no longer explains why a value is gone.
    pub(crate) fn withdraw(&mut self, value: Value) {
        let write = &self.writes[value.0 as usize];
        if let (Some(key), None) = (write.key, write.size) {
            self.keys.entry(key).or_default().unseen_tombstones -= 1;
        }
    }

    /// The writer has been replaced, so nothing that it sends from now on may be stored.
    pub fn fence(&mut self, writer: u64) {
        self.fenced.insert(writer);
    }

    /// A reader at `position` was given these records.
    pub fn read<'a>(&mut self, position: i64, records: impl IntoIterator<Item = impl Into<Record<'a>>>) {
        let mut expected = position;
        for record in records {
            let record @ Record { offset, .. } = record.into();
            self.see(record);
            if offset < expected {
                self.anomalies.push(Anomaly::Replayed { expected, offset });
            } else if self.has_gaps {
                self.skip(expected..offset);
            } else if offset > expected {
                self.anomalies.push(Anomaly::Skipped { expected, offset });
            }
            expected = offset.saturating_add(1);
        }
    }

    /// A reader was given nothing for these offsets.
    pub(crate) fn skip(&mut self, gap: Range<i64>) {
        let end = (gap.end.max(0) as usize).min(self.writes.len() + MOST_EXTRA_OFFSETS);
        self.log.resize(self.log.len().max(end), Slot::default());
        self.log.iter_mut().take(end).skip(gap.start.max(0) as usize).for_each(|slot| slot.skipped = true);
    }

    /// A reader was told that `position`, which it had been given or had read up to, is out of range.
    pub fn out_of_range(&mut self, position: i64) {
        if position >= self.judged_start && !self.may_be_deleted(position) {
            self.anomalies.push(Anomaly::FalseReset { position });
        }
    }

    /// A reader that had read up to `position` was told that the leader epoch of its last record ends at `end`.
    pub fn end_of_epoch(&mut self, position: i64, end: i64) {
        if end < position {
            self.anomalies.push(Anomaly::FalseTruncation { position, end });
        }
    }

    /// The least that a request may answer, if it is sent after this call.
    pub fn floor(&self, gauge: Gauge) -> i64 {
        self.floors[gauge as usize]
    }

    /// Some client has been told that the log is at least this long.
    pub fn known_end(&self) -> i64 {
        self.floor(Gauge::End)
    }

    /// A request that was sent at this [`History::floor`] has answered `end`.
    pub fn end_offset(&mut self, floor: i64, end: i64) {
        self.compare(Gauge::End, floor, end);
        self.raise(Gauge::End, end);
    }

    /// The same for the last stable offset.
    pub fn last_stable_offset(&mut self, floor: i64, stable: i64) {
        self.compare(Gauge::LastStable, floor, stable);
        [Gauge::LastStable, Gauge::End].into_iter().for_each(|gauge| self.raise(gauge, stable));
    }

    /// The same for the start. That promises nothing, since a new leader may have yet to apply the retention.
    pub fn start_offset(&mut self, floor: i64, start: i64) {
        self.compare(Gauge::Start, floor, start);
        if let Some(offset) = (self.judged_start..start).find(|&offset| !self.may_be_deleted(offset)) {
            self.anomalies.push(Anomaly::DeletedEarly { offset });
        }
        for slot in self.log.iter().take(start.max(0) as usize).skip(self.judged_start as usize) {
            if let Some(Stored::Value(value)) = slot.record {
                let size = self.writes[value.0 as usize].size.unwrap_or(0);
                self.most_bytes = self.most_bytes.saturating_sub(u64::from(size) + MOST_OVERHEAD);
            }
        }
        if start > self.judged_start.max(self.deletable_before) && Some(self.most_bytes) < self.retention_bytes {
            self.anomalies.push(Anomaly::DeletedEarly { offset: start - 1 });
        }
        self.judged_start = self.judged_start.max(start);
    }

    /// The same for the leader epoch in which `node` has confirmed that it leads.
    pub fn leader(&mut self, floor: i64, epoch: i32, node: i32) {
        self.compare(Gauge::LeaderEpoch, floor, epoch.into());
        self.raise(Gauge::LeaderEpoch, epoch.into());
        let first = *self.leaders.entry(epoch).or_insert(node);
        if first != node {
            self.anomalies.push(Anomaly::TwoLeaders { epoch, nodes: [first, node] });
        }
    }

    /// A request to delete the records before `offset` is about to be sent.
    pub fn may_delete_before(&mut self, offset: i64) {
        self.deletable_before = self.deletable_before.max(offset);
    }

    /// Such a request has succeeded.
    pub fn deleted_before(&mut self, offset: i64) {
        self.raise(Gauge::Start, offset);
    }

    /// The oldest records may go at any age, as long as the rest come to this much.
    pub fn retain_bytes(&mut self, bytes: u64) {
        self.retention_bytes = Some(bytes);
    }

    /// Records that are sent from now on carry this timestamp.
    pub fn stamp(&mut self, time: i64) {
        self.time = time;
    }

    /// By some node's clock, records with a timestamp before `time` are past their retention.
    pub fn may_expire_before(&mut self, time: i64) {
        self.expirable_before = self.expirable_before.max(time);
    }

    /// All that is wrong so far. This looks at the whole history, so call it at the end.
    pub fn take_anomalies(&mut self) -> Vec<Anomaly> {
        let mut latest_of_writer = BTreeMap::new();
        let has_seen_all = self.last_copy.is_some() && !self.is_compacted && self.judged_start == 0;
        for (value, write) in (0..).map(Value).zip(&self.writes) {
            if has_seen_all && write.promised && write.offset.is_none() {
                self.anomalies.push(Anomaly::Nowhere { value });
            }
            let Some(offset) = write.offset else { continue };
            if write.refused {
                self.anomalies.push(Anomaly::RefusedButRead { value, offset });
            }
            if write.fenced {
                self.anomalies.push(Anomaly::FencedWrite { value, offset });
            }
            if latest_of_writer.insert(write.writer, offset) > Some(offset) || offset < write.floor {
                self.anomalies.push(Anomaly::Reordered { value, offset });
            }
        }
        for (offset, slot) in (0..).zip(&self.log).filter(|(_, slot)| slot.skipped) {
            let Some(record) = slot.record else { continue };
            if !self.is_compacted {
                self.anomalies.push(Anomaly::Skipped { expected: offset, offset: offset + 1 });
            } else if let Some(key) = self.key_that_needs(record, offset) {
                self.anomalies.push(Anomaly::NewestMissing { key, offset, from: "a read".into() });
            }
        }
        std::mem::take(&mut self.anomalies)
    }

    pub(crate) fn key_of(&self, record: Stored) -> Option<Key> {
        match record {
            Stored::Value(value) => self.writes[value.0 as usize].key,
            Stored::Tombstone(key) => Some(key),
        }
    }

    /// The record's key, if compaction must keep the record. A tombstone that nobody saw may have come and gone.
    pub(crate) fn key_that_needs(&self, record: Stored, offset: i64) -> Option<Key> {
        let is_last = |key: &Key| self.keys[key].newest == offset && self.keys[key].unseen_tombstones <= 0;
        self.key_of(record).filter(|key| matches!(record, Stored::Value(_)) && is_last(key))
    }

    /// Takes in a record that was read, and says which it is.
    pub(crate) fn see(&mut self, record: Record) -> Option<Stored> {
        let stored = self.identify(record);
        match stored {
            Some(stored) => self.observe(stored, record.offset),
            None => self.anomalies.push(Anomaly::Phantom { offset: record.offset }),
        }
        stored
    }

    pub(crate) fn identify(&self, Record { key, value: bytes, .. }: Record) -> Option<Stored> {
        let key = key.and_then(Key::of);
        let Some(bytes) = bytes else { return key.filter(|key| self.keys.contains_key(key)).map(Stored::Tombstone) };
        let value = Value::claimed_by(bytes)?;
        let write = self.writes.get(value.0 as usize).filter(|write| write.key.is_none() || write.key == key)?;
        (value.bytes(self.tag, write.size? as usize) == bytes).then_some(Stored::Value(value))
    }

    fn observe(&mut self, record: Stored, offset: i64) {
        let Some(index) = usize::try_from(offset).ok().filter(|&at| at < self.writes.len() + MOST_EXTRA_OFFSETS) else {
            return self.anomalies.push(Anomaly::Phantom { offset });
        };
        self.raise(Gauge::End, offset + 1);
        if let Stored::Value(value) = record {
            let first = *self.writes[value.0 as usize].offset.get_or_insert(offset);
            if first != offset {
                self.anomalies.push(Anomaly::Duplicate { value, offsets: [first, offset] });
            }
        }
        self.log.resize(self.log.len().max(index + 1), Slot::default());
        if let Some(first) = self.log[index].record {
            if first != record {
                self.anomalies.push(Anomaly::InconsistentOffset { offset, records: [first, record] });
            }
            return;
        }
        self.log[index].record = Some(record);
        let Some(state) = self.key_of(record).and_then(|key| self.keys.get_mut(&key)) else { return };
        state.newest = state.newest.max(offset);
        if matches!(record, Stored::Tombstone(_)) {
            state.unseen_tombstones -= 1;
            if state.unseen_tombstones < 0 {
                self.anomalies.push(Anomaly::Phantom { offset });
            }
        }
    }

    fn may_be_deleted(&self, offset: i64) -> bool {
        let may_expire = |slot: &Slot| match slot.record {
            // Compaction can have removed a young record from an old segment.
            Some(Stored::Value(value)) if !self.is_compacted => {
                self.writes[value.0 as usize].time < self.expirable_before
            }
            _ => true,
        };
        // Nothing is known of the age of a record that nobody saw.
        let has_expired = || self.expirable_before > 0 && self.log.get(offset as usize).is_none_or(may_expire);
        offset < self.deletable_before || self.retention_bytes.is_some() || has_expired()
    }

    fn compare(&mut self, gauge: Gauge, floor: i64, answer: i64) {
        if answer < floor {
            self.anomalies.push(Anomaly::WentBack { gauge, from: floor, to: answer });
        }
    }

    fn raise(&mut self, gauge: Gauge, to: i64) {
        self.floors[gauge as usize] = self.floor(gauge).max(to);
    }
}
