//! Damaged segments (D5). Each is written anew, from what is left of it and from other replicas.
//!
//! Damage never shortens a log, whose end and epochs are in the manifest. So a damaged replica can stay in sync and even
//! lead: it cannot make another drop anything, and until it is repaired it only fails to read those records.

pub(crate) mod scrub;

use std::io;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use sortie_host::{BoxFuture, Disk, Queue};
use sortie_protocol::Offset;
use sortie_protocol::batch::{self, Header};

use crate::log::{Change, Log, LogGuard, Read, Segment};
use crate::segment::{Output, Place};

/// How much is copied at a time: as much as is quick, or else one batch, to get as near to damage as can be.
const STEPS: [usize; 2] = [1 << 20, 1];

/// A segment that could not be read.
#[derive(Clone, Debug)]
pub struct Damage {
    pub(crate) generation: u64,
    /// Names the file and the place.
    pub cause: String,
    /// The first offset that no replica could supply at the last attempt.
    pub lacking: Option<Offset>,
}

/// Batches that one replica gives another.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Loan {
    /// Of the lender's log, before the batches were read.
    pub compacted_to: Offset,
    #[serde(skip)]
    pub batches: Vec<u8>,
}

/// Asks another replica for [`Log::lend`]. `None` if it does not answer.
pub type Lender = Box<dyn Fn(Offset, usize) -> BoxFuture<'static, Option<Loan>> + Send + Sync>;

pub enum Repair {
    /// The damaged segment is gone, one way or another.
    Done,
    /// Some records are nowhere to be had.
    Lacking(Offset),
    /// The same, but they may be uncommitted, and another replica has said that it lacks them.
    Stump(Stump),
}

/// What comes before the records that are lacking.
pub struct Stump(Box<Copy>);

struct Copy {
    damaged: Segment,
    output: Output,
    /// The least of the lenders'.
    compacted_to: Offset,
    /// The first whose records still depend on a marker.
    transactional: Option<Header>,
}

struct Sources<'a> {
    log: &'a Arc<Log>,
    lenders: &'a [Lender],
    /// The one that worked last, where 0 is the log itself.
    turn: usize,
    has_answer: bool,
}

impl LogGuard<'_> {
    pub fn damage(&self) -> &[Damage] {
        &self.state.damage
    }

    pub(crate) fn note_damage(&mut self, generation: u64, cause: &io::Error) {
        if !self.damage().iter().any(|known| known.generation == generation) {
            tracing::error!("{cause}");
            self.state.damage.push(Damage { generation, cause: cause.to_string(), lacking: None });
            self.log.shared.damage_found.notify_one();
        }
    }

    /// Ends the log with the stump, unless its segment has changed.
    pub fn end_with(&mut self, Stump(copy): Stump) {
        if self.state.contents.segment(copy.damaged.generation) == Some(&copy.damaged) {
            self.record(Change::Truncate(Place { offset: copy.output.segment.end, ..copy.damaged.end_place() }));
            if copy.output.segment.size > 0 {
                copy.install(self);
            }
        }
    }
}

impl Stump {
    pub fn end(&self) -> Offset {
        self.0.output.segment.end
    }
}

impl Copy {
    fn install(self, log: &mut LogGuard) {
        // A lender may still have had records that were compacted away here.
        let compacted = &log.state.contents.compacted;
        let to = compacted.to.min(self.compacted_to.max(self.damaged.base));
        let tombstones_from = compacted.tombstones_from.min(self.damaged.base);
        log.record(Change::Compacted { to, tombstones_from });
        log.state.rollbacks += 1;
        self.output.install(log);
        tracing::warn!(
            "repaired offsets {} to {} of partition {}",
            self.damaged.base,
            self.damaged.end,
            log.log.partition()
        );
    }
}

impl Log {
    /// The batches from the one that holds `from`, for a replica that has lost them; none if this one has not got them.
    pub async fn lend(self: &Arc<Self>, from: Offset, max_bytes: usize) -> Loan {
        let (below, compacted_to) = {
            let log = self.lock();
            (log.end(), log.state.contents.compacted.to)
        };
        let batches = self.read_bytes(Read { from, below, max_bytes, oversized: true }).await;
        // Records that retention took must not pass for a gap.
        let batches = batches.ok().filter(|_| self.lock().start() <= from).unwrap_or_default();
        Loan { compacted_to, batches }
    }

    /// An error is a failure to write the new segment.
    pub async fn repair(self: &Arc<Self>, damage: &Damage, lenders: &[Lender]) -> io::Result<Repair> {
        let mut sources = Sources { log: self, lenders, turn: 0, has_answer: false };
        // Before copying up to there again, see whether that has any point.
        let is_committed = |offset: &Offset| {
            let log = self.lock();
            (log.start()..log.high_watermark()).contains(offset)
        };
        if let Some(lacking) = damage.lacking.filter(is_committed)
            && sources.batches(lacking).await.is_none()
        {
            return Ok(Repair::Lacking(lacking));
        }
        let Some(mut copy) = self.begin_copy(damage) else { return Ok(Repair::Done) };
        let (host, end) = (&self.shared.host, copy.damaged.end);
        let mut lacking = None;
        while copy.output.segment.end < end && lacking.is_none() {
            let from = copy.output.segment.end.max(self.lock().start());
            if self.lock().state.contents.segment(damage.generation) != Some(&copy.damaged) {
                return Ok(Repair::Done);
            }
            match sources.batches(from).await {
                Some(loan) => {
                    let epoch = self.lock().epoch_at(end + -1).unwrap_or_default();
                    let filler = batch::filler(end + -1, epoch);
                    copy = host.blocking(Queue::Read, move |disk| copy.add(disk, &loan, &filler)).await?;
                }
                None => lacking = Some(from).filter(|&from| from >= self.lock().start()),
            }
        }
        if let Some(lacking) = lacking {
            let mut log = self.lock();
            log.state
                .damage
                .iter_mut()
                .filter(|it| it.generation == damage.generation)
                .for_each(|it| it.lacking = Some(lacking));
            if lacking < log.high_watermark() || lacking > copy.output.segment.end || !sources.has_answer {
                return Ok(Repair::Lacking(lacking));
            }
        }
        let finish = move |disk: &dyn Disk| copy.output.finish(disk).map(|output| Copy { output, ..copy });
        let copy = host.blocking(Queue::Read, finish).await?;
        if lacking.is_some() {
            return Ok(Repair::Stump(Stump(Box::new(copy))));
        }
        let mut log = self.lock();
        let contents = &log.state.contents;
        // If the lender has compacted meanwhile, the next attempt gets what it has now.
        let is_outdated = copy.transactional.is_some_and(|batch| contents.has_outlived(&batch));
        if contents.segment(damage.generation) == Some(&copy.damaged) && !is_outdated {
            copy.install(&mut log);
        }
        Ok(Repair::Done)
    }

    fn begin_copy(self: &Arc<Self>, damage: &Damage) -> Option<Copy> {
        let mut log = self.lock();
        if log.state.is_active(damage.generation) {
            log.seal();
        }
        let damaged = *log.state.contents.segment(damage.generation)?;
        let output = Output::new(self, log.state.contents.name(), &damaged, &damaged);
        Some(Copy { damaged, output, compacted_to: Offset(i64::MAX), transactional: None })
    }
}

impl Copy {
    fn add(mut self, disk: &dyn Disk, loan: &Loan, filler: &batch::Checked) -> io::Result<Self> {
        self.compacted_to = self.compacted_to.min(loan.compacted_to);
        for (header, batch) in batch::split(&loan.batches).flatten() {
            if self.output.segment.end == self.damaged.end {
                break;
            } else if header.end_offset() > self.damaged.end {
                // The lender has compacted away the batch that the segment ended with.
                self.output.push(disk, &filler.header, &filler.bytes)?;
            } else {
                self.output.push(disk, &header, batch)?;
                self.transactional = self.transactional.or(header.awaits_marker().then_some(header));
            }
        }
        Ok(self)
    }
}

impl Sources<'_> {
    /// At least one of the batches that the log had from `from` on, if any replica has them.
    async fn batches(&mut self, from: Offset) -> Option<Loan> {
        self.has_answer = false;
        for max_bytes in STEPS {
            for _ in 0..=self.lenders.len() {
                let loan = match self.turn.checked_sub(1) {
                    None => Some(self.log.lend(from, max_bytes).await),
                    Some(other) => self.lenders[other](from, max_bytes).await.inspect(|_| self.has_answer = true),
                };
                if let Some(loan) = loan.and_then(|loan| self.keep_ours(loan, from)) {
                    return Some(loan);
                }
                self.turn = (self.turn + 1) % (self.lenders.len() + 1);
            }
        }
        None
    }

    /// Only one leader wrote in an epoch, so a batch is ours if our log has the same epoch at its offset.
    fn keep_ours(&self, mut loan: Loan, from: Offset) -> Option<Loan> {
        let intact =
            batch::split(&loan.batches).map_while(|batch| batch.ok().filter(|(_, bytes)| batch::crc_matches(bytes)));
        let headers: Vec<Header> = intact.map(|(header, _)| header).collect();
        let log = self.log.lock();
        let base = log.state.contents.segment_holding(from)?.base;
        let mut end = if from == log.start() { base } else { from };
        let is_ours = |header: &&Header| {
            let follows = header.base_offset >= std::mem::replace(&mut end, header.end_offset()) && end > from;
            follows
                && !log.state.contents.has_outlived(header)
                && log.epoch_at(header.base_offset.max(from)) == Some(header.leader_epoch)
        };
        loan.batches.truncate(headers.iter().take_while(is_ours).map(|header| header.size).sum());
        (!loan.batches.is_empty()).then_some(loan)
    }
}
