//! Saves what can be saved when no other replica can help: logs in `damaged/`, and damaged segments.
//!
//! Everything is copied, and an original goes only after a checkpoint has its copy. So it can be interrupted anywhere.

mod markers;
mod merge;
mod remains;
mod write;

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, Host, Queue};
use sortie_protocol::{LeaderEpoch, Offset, PartitionId};

use self::merge::Merged;
use self::remains::{Remains, Wreck};
use crate::inspect::StoredLog;
use crate::layout::{MANIFEST, list_if_any};
use crate::log::Change;
use crate::quarantine::{self, Held, Incident};
use crate::{LastStop, Options, Quarantine, Storage};

/// Originals are deleted whenever this much has been copied.
const COPIED_BYTES: u64 = 256 << 20;

pub struct Request {
    /// Only report.
    pub dry_run: bool,
    /// The node's partitions, as far as they are known.
    pub assigned: BTreeSet<PartitionId>,
    /// Those that must not be touched.
    pub leave: BTreeSet<PartitionId>,
}

pub enum Finding {
    /// The manifest or journal, which a start would refuse.
    Unusable(String),
    /// Made anew from what was left of it. Unless it `is_certain`, it may have had more offsets than these.
    Log { partition: PartitionId, offsets: Range<Offset>, lost: Vec<Range<Offset>>, is_certain: bool },
    /// Written anew.
    Segment { partition: PartitionId, path: String, lost: Vec<Range<Offset>> },
    /// A batch that was kept has the wrong offset or leader epoch, but nothing says which.
    Misfit(PartitionId),
    /// They need salvaging, but were to be left.
    Left(Vec<PartitionId>),
    /// Nothing was found of them.
    Empty(Vec<PartitionId>),
    /// So many batches in the journal belong to logs that nothing names.
    Nameless(usize),
    /// Originals stay in this directory.
    Kept(String),
}

struct Salvage<'a> {
    host: &'a Host,
    request: Request,
    /// `None` in a dry run.
    storage: Option<Storage>,
    /// The last epoch and the end of each log outside `damaged/`.
    ends: BTreeMap<PartitionId, (Option<LeaderEpoch>, Offset)>,
    left: BTreeSet<PartitionId>,
    empty: BTreeSet<PartitionId>,
    kept: BTreeSet<String>,
    findings: &'a mut Vec<Finding>,
}

/// The caller has locked the directory. After an error, `findings` has what was done before it.
pub async fn run(host: &Host, options: Options, request: Request, findings: &mut Vec<Finding>) -> io::Result<()> {
    let own = host.clone();
    let (mut logs, is_unusable) = match host.blocking(Queue::Read, move |disk| recover(&own, disk)).await {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            findings.push(Finding::Unusable(error.to_string()));
            (Vec::new(), true)
        }
        logs => (logs?, false),
    };
    let storage = if request.dry_run { None } else { Some(Quarantine::open(host, options, true).await?.0) };
    let mut incidents = host.blocking(Queue::Read, Incident::all).await?;
    match &storage {
        Some(storage) => logs = storage.logs().into_iter().map(StoredLog::of).collect(),
        None if is_unusable => incidents.push(Incident { dir: String::new(), held: None }),
        None => {}
    }

    let (ends, left, empty, kept) = Default::default();
    let mut salvage = Salvage { host, request, storage, ends, left, empty, kept, findings };
    for log in logs {
        salvage.segments(log).await?;
    }
    for incident in incidents {
        salvage.incident(incident).await?;
    }
    let Salvage { storage, left, empty, kept, findings, .. } = salvage;
    findings.extend((!empty.is_empty()).then(|| Finding::Empty(empty.into_iter().collect())));
    findings.extend((!left.is_empty()).then(|| Finding::Left(left.into_iter().collect())));
    findings.extend(kept.into_iter().map(Finding::Kept));
    if let Some(storage) = storage {
        storage.close(if let LastStop::Clean(epoch) = storage.last_stop() { Some(epoch) } else { None }).await;
    }
    Ok(())
}

fn recover(host: &Host, disk: &dyn Disk) -> io::Result<Vec<StoredLog>> {
    quarantine::check_presence(disk)?;
    let is_new = !disk.list("")?.iter().any(|name| name == MANIFEST) && !Incident::all(disk)?.is_empty();
    if is_new && list_if_any(disk, quarantine::MOVING)?.is_empty() {
        return Ok(Vec::new());
    }
    Ok(StoredLog::recover(host, disk)?.1)
}

impl Salvage<'_> {
    async fn segments(&mut self, log: StoredLog) -> io::Result<()> {
        let (partition, contents) = (log.partition, log.contents.clone().expect("it was recovered"));
        self.ends.insert(partition, (contents.epochs.last(), contents.end));
        let live = |storage: &Storage| {
            storage.logs().into_iter().find(|log| log.partition() == partition).expect("it was listed")
        };
        let mut is_stale = contents.producers.transactions().is_some_and(|transactions| transactions.is_stale);
        for (remains, segment) in Remains::of_each_segment(log).zip(contents.segments.iter().copied()) {
            let (remains, path) = (Arc::new(remains), contents.name_of(&segment).data());
            let Merged { mut lost, is_damaged, has_misfit, .. } = self.read(&remains).await?;
            if !is_damaged && lost.is_empty() {
                continue;
            }
            if self.request.leave.contains(&partition) {
                self.left.insert(partition);
                return Ok(());
            }
            if let Some(storage) = &self.storage {
                let log = live(storage);
                if !lost.is_empty() && contents.producers.transactions().is_some() {
                    log.lock().record(Change::Untraced);
                    is_stale = true;
                }
                let kept = write::segment(&log, segment, remains, lost.clone()).await?;
                storage.checkpoint().await;
                self.kept.extend(kept);
            }
            lost.iter_mut().for_each(|lost| lost.start = lost.start.max(contents.start));
            lost.retain(|lost| !lost.is_empty());
            self.findings.push(Finding::Segment { partition, path, lost });
            self.findings.extend(has_misfit.then_some(Finding::Misfit(partition)));
        }
        if let Some(log) = self.storage.as_ref().filter(|_| is_stale).map(live) {
            let retraced = log.retrace_all().await?;
            log.lock().record(retraced);
            log.index_aborts().await?;
        }
        Ok(())
    }

    async fn incident(&mut self, incident: Incident) -> io::Result<()> {
        let dir = incident.dir.clone();
        let Wreck { mut logs, nameless } = self.host.blocking(Queue::Read, move |disk| Wreck::read(disk, &dir)).await?;
        let all = || logs.keys().chain(&self.request.assigned).copied().collect();
        let mut held = incident.held.as_ref().map_or_else(all, |held| held.partitions.clone());
        let (left, wanted): (Vec<PartitionId>, Vec<_>) =
            held.iter().partition(|partition| self.request.leave.contains(partition));
        self.left.extend(&left);
        if wanted.is_empty() && !left.is_empty() {
            return Ok(());
        }

        let (mut spent, mut copied) = (BTreeSet::new(), 0);
        for partition in wanted {
            held.remove(&partition);
            let present = self.ends.get(&partition).copied().unwrap_or((None, Offset(0)));
            let Some(remains) = logs.remove(&partition).map(Arc::new) else {
                self.empty.extend((present.1 == Offset(0)).then_some(partition));
                continue;
            };
            let Merged { offsets, last_epoch, lost, is_damaged, has_misfit, bytes } = self.read(&remains).await?;
            let (end, is_certain) = ((last_epoch, offsets.end), remains.is_certain);
            // A refill, or another incident, got further.
            if end < present {
                continue;
            }
            if let Some(storage) = self.storage.as_ref().filter(|_| end > present) {
                write::log(storage, remains, lost.clone()).await?;
            }
            self.ends.insert(partition, end);
            self.empty.remove(&partition);
            spent.extend((!is_damaged && lost.is_empty()).then_some(partition));
            self.findings.push(Finding::Log { partition, offsets, lost, is_certain });
            self.findings.extend(has_misfit.then_some(Finding::Misfit(partition)));
            copied += bytes;
            if copied >= COPIED_BYTES && !held.is_empty() {
                self.release(&incident, &held, &spent).await?;
                copied = 0;
            }
        }
        self.findings.extend((nameless > 0).then_some(Finding::Nameless(nameless)));
        self.release(&incident, &held, &spent).await?;
        if self.storage.is_some() {
            self.kept.insert(if held.is_empty() { incident.salvaged_dir() } else { incident.dir });
        }
        Ok(())
    }

    async fn release(
        &self,
        incident: &Incident,
        held: &BTreeSet<PartitionId>,
        spent: &BTreeSet<PartitionId>,
    ) -> io::Result<()> {
        let Some(storage) = &self.storage else { return Ok(()) };
        storage.checkpoint().await;
        let (own, held, spent) = (incident.clone(), Held { partitions: held.clone(), keep: true }, spent.clone());
        self.host.blocking(Queue::Write, move |disk| own.update(disk, held, &spent).map(drop)).await
    }

    async fn read(&self, remains: &Arc<Remains>) -> io::Result<Merged> {
        let remains = remains.clone();
        self.host.blocking(Queue::Read, move |disk| remains.merge(disk, &mut |_, _, _| Ok(()))).await
    }
}
