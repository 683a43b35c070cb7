//! One pass over one log, in small steps on the background thread. Appends, reads and retention go on meanwhile.

use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use sortie_host::{Disk, Queue};
use sortie_protocol::Offset;
use sortie_protocol::batch::{self, Header};

use super::Tuning;
use super::keys::Keys;
use super::plan::{Plan, Run};
use super::sieve::{Seen, Sieve, Sifted};
use crate::aborts::Outcomes;
use crate::log::{Change, Log, LogGuard};
use crate::manifest::damaged;
use crate::segment::Output;

const STEP_BYTES: u64 = 1 << 20;

pub(super) enum Stop {
    /// The log lost committed records, was deleted, or has other settings now.
    Cancelled,
    Failed(io::Error),
}

/// Sees one batch, with the state that a scan carries from step to step.
type Visit<S> = fn(&mut S, &dyn Disk, Seen) -> io::Result<ControlFlow<()>>;

pub(super) struct Pass<'a> {
    log: &'a Arc<Log>,
    plan: Plan,
    options: &'a Tuning,
}

impl<'a> Pass<'a> {
    pub fn new(log: &'a Arc<Log>, plan: Plan, options: &'a Tuning) -> Self {
        Self { log, plan, options }
    }

    pub async fn run(self) -> Result<(), Stop> {
        let (keys, noted) = self.note_keys().await?;
        let (mut sieve, mut offsets) = {
            let contents = &self.lock()?.state.contents;
            let mut pinned = Vec::from_iter(contents.epochs.starts().chain(contents.producers.remembered()));
            let mut last_markers = Vec::from_iter(contents.producers.last_markers().map(|last| last.offset));
            pinned.sort_unstable();
            last_markers.sort_unstable();
            let (start, purge_below) = (contents.start, self.plan.purge_below);
            let offsets =
                if noted.is_empty() { contents.compacted.tombstones_from..purge_below } else { start..noted.end };
            (
                Sieve { keys, start, noted_to: noted.end, purge_below, pinned, last_markers, first_tombstone: None },
                offsets,
            )
        };
        while !offsets.is_empty() {
            let Some(run) = self.lock()?.run_of_segments(offsets.clone(), &self.plan.settings) else { break };
            let done;
            (sieve, done) = self.clean(sieve, run).await?;
            if done {
                offsets.start = run.last.end;
            }
        }
        let tombstones_from = sieve.first_tombstone.unwrap_or(offsets.start.max(offsets.end).min(noted.end));
        self.lock()?.record(Change::Compacted { to: noted.end, tombstones_from });
        tracing::debug!("compacted partition {} up to offset {}", self.log.partition(), noted.end);
        Ok(())
    }

    /// The keys of the dirty records, as far as they fit, and the offsets that they cover.
    async fn note_keys(&self) -> Result<(Keys, Range<Offset>), Stop> {
        let dirty = self.plan.dirty.clone();
        let keys = Keys::new(
            &self.log.shared.host.random_bytes(),
            (dirty.end - dirty.start) as u64,
            (self.options)().map_bytes,
        );
        let note: Visit<(Keys, Range<Offset>)> = |(keys, noted), _, Seen { header, batch, is_aborted }| {
            let mut flow = ControlFlow::Continue(());
            if is_aborted || header.is_control() {
                return Ok(flow);
            }
            let each = |record: batch::Record| {
                if record.offset >= noted.start && record.key.is_some_and(|key| !keys.note(key, record.offset)) {
                    (noted.end, flow) = (record.offset, ControlFlow::Break(()));
                }
                flow
            };
            batch::for_each_record(batch, each).map_err(|error| damaged(error.to_string()))?;
            Ok(flow)
        };
        self.scan(dirty.clone(), (keys, dirty), note).await
    }

    /// Puts one segment in the place of the run. False if retention took some of the run first.
    async fn clean(&self, mut sieve: Sieve, run: Run) -> Result<(Sieve, bool), Stop> {
        if run.first == run.last {
            let changed;
            (sieve, changed) = self.would_change(sieve, run).await?;
            if !changed {
                return Ok((sieve, true));
            }
        }
        self.replace(sieve, run).await
    }

    async fn would_change(&self, sieve: Sieve, run: Run) -> Result<(Sieve, bool), Stop> {
        let look: Visit<(Sieve, Offset, bool)> = |(sieve, end, changed), _, seen| {
            let sifted = sieve.sift(seen, *end).map_err(|error| damaged(error.to_string()))?;
            *changed = !matches!(sifted, Sifted::Whole);
            Ok(if *changed { ControlFlow::Break(()) } else { ControlFlow::Continue(()) })
        };
        let (sieve, _, changed) = self.scan(run.offsets(), (sieve, run.last.end, false), look).await?;
        Ok((sieve, changed))
    }

    async fn replace(&self, sieve: Sieve, run: Run) -> Result<(Sieve, bool), Stop> {
        let copy: Visit<(Sieve, Offset, Output)> = |(sieve, end, output), disk, seen| {
            match sieve.sift(seen, *end).map_err(|error| damaged(error.to_string()))? {
                Sifted::Whole => output.push(disk, seen.header, seen.batch)?,
                Sifted::Part(part) => output.push(disk, &part.header, &part.bytes)?,
                Sifted::Nothing => {}
            }
            Ok(ControlFlow::Continue(()))
        };
        let output = Output::new(self.log, self.lock()?.state.contents.name(), &run.first, &run.last);
        let (sieve, _, output) = self.scan(run.offsets(), (sieve, run.last.end, output), copy).await?;
        let finished = self.log.shared.host.blocking(Queue::Background, |disk| output.finish(disk)).await;
        let mut log = self.lock()?;
        let output = finished.map_err(Stop::Failed)?;
        let intact = log.state.contents.segment(run.first.generation).is_some();
        if intact {
            assert_eq!(output.segment.end, run.last.end, "a cleaned segment must cover all that it replaces");
            output.install(&mut log);
        }
        Ok((sieve, intact))
    }

    /// Shows `visit` the batches within `offsets`, which end with a segment, apart from any that retention takes first.
    async fn scan<S: Send + 'static>(
        &self,
        mut offsets: Range<Offset>,
        mut state: S,
        visit: Visit<S>,
    ) -> Result<S, Stop> {
        let (host, mut outcomes) = (&self.log.shared.host, Outcomes::default());
        while !offsets.is_empty() {
            let view = {
                let log = self.lock()?;
                let segment = log.state.contents.segment_holding(offsets.start);
                let Some(segment) = segment.filter(|segment| segment.base < offsets.end) else { break };
                log.view(segment)
            };
            let (began, from, generation) = (host.now(), offsets.start, view.segment.generation);
            let step = host.blocking(Queue::Background, move |disk| {
                let mut unknown = None;
                let visit = |header: &Header, batch: &[u8]| match outcomes.is_aborted(header) {
                    Some(is_aborted) => visit(&mut state, disk, Seen { header, batch, is_aborted }),
                    None => {
                        unknown = Some(header.base_offset);
                        Ok(ControlFlow::Break(()))
                    }
                };
                let scanned = view.open(disk).map(|mut reader| reader.scan(from, STEP_BYTES, visit));
                (state, outcomes, unknown, scanned)
            });
            let (unknown, scanned);
            (state, outcomes, unknown, scanned) = step.await;
            let scanned = {
                let mut log = self.lock()?;
                let is_there = log.state.contents.segment(generation).is_some();
                let error = match scanned {
                    Ok(Ok(scanned)) => Ok(scanned),
                    Err(_) if !is_there => continue,
                    Ok(Err(error)) | Err(error) => Err(error),
                };
                error.map_err(|error| {
                    if is_there && matches!(error.kind(), ErrorKind::InvalidData | ErrorKind::NotFound) {
                        log.note_damage(generation, &error);
                    }
                    Stop::Failed(error)
                })?
            };
            crate::pace(host, began, scanned.bytes, || {
                (self.options)().bytes_per_second.filter(|_| self.lock().is_ok())
            })
            .await;
            if let Some(from) = unknown {
                let stretch = Outcomes::stretch(from);
                outcomes = Outcomes::new(stretch.clone(), self.log.aborted(stretch).await.map_err(Stop::Failed)?);
            }
            let Some(next) = unknown.or(scanned.next) else { break };
            offsets.start = next;
        }
        Ok(state)
    }

    fn lock(&self) -> Result<LogGuard<'a>, Stop> {
        let log = self.log.lock();
        let stands =
            log.state.config.compaction == Some(self.plan.settings) && log.state.rollbacks == self.plan.rollbacks;
        if stands { Ok(log) } else { Err(Stop::Cancelled) }
    }
}
