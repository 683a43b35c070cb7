//! A log's changes on their way into the journal, and their way back out of it after a crash.

use std::collections::VecDeque;
use std::io;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use sortie_host::Output;
use sortie_protocol::Offset;
use sortie_protocol::batch::{HEADER_LEN, Header};

use crate::log::{Change, Contents, LogGuard, State, is_possible};
use crate::manifest::{damaged, put, take};
use crate::segment::Tail;

/// A log with this much to store writes it to its segment and syncs that, to save writing it twice.
const BYPASS_BYTES: u64 = 512 << 10;

#[derive(Default)]
pub(crate) struct Outbox {
    pending: VecDeque<Pending>,
    /// This many of the pending entries are waiting for their bytes to be synced in their segment.
    bypassing: usize,
    /// Entries that were encoded ahead of their round, and the log after them.
    encoded: Option<Box<(Output, Stored)>>,
    /// The log after the round that is being written.
    writing: Option<Stored>,
    pub stored: Stored,
    unsynced_records: i64,
    /// The journal knows that this log has something for it.
    pub queued: bool,
}

/// A log as it would be found after a crash.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stored {
    pub start: Offset,
    pub end: Offset,
    pub compacted_to: Offset,
}

impl Stored {
    fn of(contents: &Contents) -> Self {
        Self { start: contents.start, end: contents.end, compacted_to: contents.compacted.to }
    }
}

struct Pending {
    first_change: u64,
    after: Stored,
    what: What,
}

enum What {
    Change(Change),
    Batches { generation: u64, bytes: Range<u64> },
}

/// One entry of a round.
#[derive(Serialize, Deserialize)]
pub(crate) struct Entry {
    pub log: u64,
    /// How many changes the log had before this entry. Each batch is one.
    pub first_change: u64,
    pub high_watermark: Offset,
    pub body: Body,
}

#[derive(Serialize, Deserialize)]
pub(crate) enum Body {
    Change(Change),
    /// Batches from `position` in the last segment. Its file is synced through the first `bypassed` of their bytes.
    /// What follows is the header of each batch that starts in those, and then the other `inline` bytes.
    Batches {
        position: u64,
        bypassed: u64,
        headers: usize,
        inline: usize,
    },
}

/// What a log put into a round.
#[derive(Default)]
pub(crate) struct Taken {
    pub anything: bool,
    pub needs_sync: bool,
    pub bypass: bool,
}

impl Outbox {
    pub fn new(contents: &Contents) -> Self {
        Self { stored: Stored::of(contents), ..Self::default() }
    }

    /// `contents` already has the change, here and in `push_batch`.
    pub fn push_change(&mut self, contents: &Contents, change: Change) {
        // What was stored before a truncation says nothing of what is appended after it at the same offsets.
        let unchanged = if matches!(change, Change::Reset(_)) { Offset(0) } else { contents.end };
        let encoded = self.encoded.as_mut().map(|encoded| &mut encoded.1);
        for stored in [Some(&mut self.stored), self.writing.as_mut(), encoded].into_iter().flatten() {
            for offset in [&mut stored.start, &mut stored.end, &mut stored.compacted_to] {
                *offset = unchanged.min(*offset);
            }
        }
        if matches!(change, Change::Compacted { .. }) {
            // Other replicas remove tombstones on the strength of it, so it is synced in either mode (K3).
            self.unsynced_records = i64::MAX;
        }
        self.push(contents, What::Change(change));
    }

    pub fn push_batch(&mut self, contents: &Contents, generation: u64, batch: Range<u64>, last_offset_delta: i32) {
        self.unsynced_records = self.unsynced_records.saturating_add(i64::from(last_offset_delta) + 1);
        let open = self.pending.len() > self.bypassing;
        match self.pending.back_mut() {
            Some(Pending { after, what: What::Batches { bytes, .. }, .. }) if open => {
                (after.end, bytes.end) = (contents.end, batch.end)
            }
            _ => self.push(contents, What::Batches { generation, bytes: batch }),
        }
    }

    fn push(&mut self, contents: &Contents, what: What) {
        self.pending.push_back(Pending { first_change: contents.changes - 1, after: Stored::of(contents), what });
    }

    fn pending_bytes(&self) -> impl Iterator<Item = (u64, &Range<u64>)> {
        self.pending.iter().filter_map(|pending| match &pending.what {
            What::Batches { generation, bytes } => Some((*generation, bytes)),
            What::Change(_) => None,
        })
    }

    /// Whether the journal has yet to take any of a segment's bytes before `position`.
    pub fn needs(&self, segment: u64, position: u64) -> bool {
        self.pending_bytes().any(|(generation, bytes)| generation == segment && bytes.start < position)
    }
}

impl LogGuard<'_> {
    /// Adds this log's changes to a round, unless they are so large that they should first bypass the journal.
    pub(crate) fn take_changes(&mut self, round: &mut Output) -> Taken {
        let state = &mut *self.state;
        let mut taken = Taken::default();
        state.outbox.queued = false;
        if let Some(mut encoded) = state.outbox.encoded.take() {
            round.append(&mut encoded.0);
            state.outbox.writing = Some(encoded.1);
        }
        if state.outbox.bypassing == 0 {
            let pending = state.outbox.pending.len();
            taken.bypass =
                state.outbox.pending_bytes().map(|(_, bytes)| bytes.end - bytes.start).sum::<u64>() >= BYPASS_BYTES;
            if taken.bypass {
                state.outbox.bypassing = pending;
            } else {
                state.outbox.writing = encode(state, pending, round).or(state.outbox.writing);
            }
        }
        let State { outbox, config, .. } = state;
        taken.anything = outbox.writing.is_some();
        taken.needs_sync =
            taken.anything && (config.flush_messages == 1 || outbox.unsynced_records >= config.flush_messages);
        if taken.needs_sync && outbox.pending.is_empty() {
            outbox.unsynced_records = 0;
        }
        taken
    }

    /// The round that took this log's changes is stored.
    pub(crate) fn round_stored(&mut self) {
        let outbox = &mut self.state.outbox;
        outbox.stored = outbox.writing.take().unwrap_or(outbox.stored);
    }

    /// The bytes that bypassed the journal are synced, so their entries can go.
    pub(crate) fn end_bypass(&mut self) {
        self.encode_ahead(self.state.outbox.bypassing);
        self.enqueue();
    }

    pub(crate) fn encode_pending(&mut self) {
        self.encode_ahead(self.state.outbox.pending.len());
    }

    fn encode_ahead(&mut self, count: usize) {
        if count > 0 {
            let mut encoded = self.state.outbox.encoded.take().unwrap_or_default();
            encoded.1 = encode(&mut self.state, count, &mut encoded.0).unwrap_or(encoded.1);
            self.state.outbox.encoded = Some(encoded);
        }
    }

    /// Applies whatever part of the entry the log does not have yet. `attached` is from [`Entry::take`].
    pub(crate) fn replay(&mut self, entry: &Entry, attached: &[u8]) -> io::Result<()> {
        let Some(known) = self.state.contents.changes.checked_sub(entry.first_change) else {
            return Err(damaged(format!("the journal lacks changes to {}", self.log.partition())));
        };
        let before = self.state.contents.changes;
        match entry.body {
            Body::Change(ref change) if known == 0 => {
                self.state.contents.check_change(change)?;
                self.apply(change);
            }
            Body::Change(_) => {}
            Body::Batches { position, bypassed, headers, .. } => {
                let (headers, inline) = attached.split_at(headers * HEADER_LEN);
                self.replay_batches(position, headers, position.saturating_add(bypassed), inline, known)?;
            }
        }
        if self.state.contents.changes > before {
            self.raise_high_watermark(entry.high_watermark);
        }
        Ok(())
    }

    fn replay_batches(
        &mut self,
        mut position: u64,
        mut headers: &[u8],
        inline_from: u64,
        inline: &[u8],
        mut known: u64,
    ) -> io::Result<()> {
        let (end, mut added) = (inline_from.saturating_add(inline.len() as u64), false);
        while position < end {
            let bytes = match position.checked_sub(inline_from) {
                Some(at) => &inline[at as usize..],
                None => headers.split_off(..HEADER_LEN).unwrap_or_default(),
            };
            let header =
                Header::parse(bytes).map_err(|error| damaged(format!("the journal holds a bad batch: {error}")))?;
            if header.size as u64 > end - position {
                return Err(damaged("a batch in the journal is cut short"));
            } else if known > 0 {
                known -= 1;
            } else {
                self.state.contents.check_batch(&header, position)?;
                self.add_header(&header);
                added = true;
            }
            position += header.size as u64;
        }
        if added {
            let tail = self.state.last_tail();
            let freed = if inline_from > tail.size { tail.skip_to(inline_from) } else { 0 };
            let known_bytes = (tail.size - inline_from) as usize;
            self.log.shared.memory.release(freed);
            self.add_bytes(&inline[known_bytes..], 0);
        }
        Ok(())
    }
}

impl Entry {
    /// The next entry of a round, and the bytes that go with it.
    pub fn take<'a>(round: &mut &'a [u8]) -> io::Result<(Self, &'a [u8])> {
        let entry: Self = take(round)?;
        if !is_possible(entry.high_watermark) || matches!(&entry.body, Body::Change(change) if !change.is_possible()) {
            return Err(damaged("a journal entry holds an impossible offset"));
        }
        let size = match entry.body {
            Body::Change(_) => 0,
            Body::Batches { headers, inline, .. } => headers.saturating_mul(HEADER_LEN).saturating_add(inline),
        };
        Ok((entry, round.split_off(..size).ok_or_else(|| damaged("a journal entry is cut short"))?))
    }
}

/// Encodes the first `count` pending entries, and returns the log after them.
fn encode(state: &mut State, count: usize, out: &mut Output) -> Option<Stored> {
    let State { outbox, contents, tails, .. } = state;
    outbox.bypassing = 0;
    let mut last = None;
    for Pending { first_change, after, what } in outbox.pending.drain(..count) {
        let entry = |body| Entry { log: contents.number, first_change, high_watermark: contents.high_watermark, body };
        match what {
            What::Change(change) => put(out.bytes(), &entry(Body::Change(change))),
            What::Batches { generation, bytes } => {
                let tail =
                    tails.iter().rfind(|tail| tail.generation == generation).expect("pending bytes stay in memory");
                let inline = tail.synced.clamp(bytes.start, bytes.end)..bytes.end;
                let headers = headers_in(tail, bytes.start..inline.start);
                let body = Body::Batches {
                    position: bytes.start,
                    bypassed: inline.start - bytes.start,
                    headers: headers.len() / HEADER_LEN,
                    inline: (inline.end - inline.start) as usize,
                };
                put(out.bytes(), &entry(body));
                out.bytes().extend_from_slice(&headers);
                tail.for_each(inline, |chunk, part| out.push_slice(chunk, part));
            }
        }
        last = Some(after);
    }
    last
}

/// The headers of the batches that start in `starts`, the first of them at its start.
fn headers_in(tail: &Tail, mut starts: Range<u64>) -> Vec<u8> {
    let mut headers = Vec::new();
    while !starts.is_empty() {
        let at = headers.len();
        tail.for_each(starts.start..starts.start + HEADER_LEN as u64, |chunk, part| {
            headers.extend_from_slice(&chunk[part])
        });
        starts.start += Header::parse(&headers[at..]).expect("the batch was checked on its way in").size as u64;
    }
    headers
}
