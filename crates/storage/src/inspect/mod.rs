//! A look at a data directory that writes nothing and starts no task.

mod segment;
mod transactions;
mod window;

use std::io;
use std::sync::Arc;

use sortie_host::{Disk, Host};
use sortie_protocol::{LeaderEpoch, Offset, PartitionId};

pub use self::segment::{Found, StoredSegment};
pub use self::transactions::{Fate, Fates, StoredAborts};
use crate::layout::{LOGS, MANIFEST, UNEXPLAINED, list_if_any, log_named, segment_named};
use crate::log::Contents;
use crate::manifest::damaged;
use crate::quarantine::Incident;
use crate::{LastStop, Log, Options, Storage, recovery};

/// One replica, as the next start would have it.
pub struct StoredLog {
    pub partition: PartitionId,
    pub dir: String,
    /// `None` if only its files are known.
    pub bounds: Option<Bounds>,
    pub segments: Vec<StoredSegment>,
    pub(crate) contents: Option<Arc<Contents>>,
}

#[derive(Clone, Copy)]
pub struct Bounds {
    pub start: Offset,
    pub end: Offset,
    /// It may lag.
    pub high_watermark: Offset,
    pub last_stable: Offset,
}

/// The directories in `damaged/` that some partition still depends on.
pub fn incidents(disk: &dyn Disk) -> io::Result<Vec<String>> {
    Ok(Incident::all(disk)?.into_iter().map(|incident| incident.dir).collect())
}

impl StoredLog {
    /// Runs a start's recovery, which checks the manifest and the journal. Returns how the node stopped, and its logs.
    pub fn recover(host: &Host, disk: &dyn Disk) -> io::Result<(LastStop, Vec<Self>)> {
        // Recovery would take this for a new directory.
        if !disk.list("")?.iter().any(|name| name == MANIFEST) {
            return Err(damaged(format!("{MANIFEST} is missing")));
        }
        let options = Options::fixed(0, usize::MAX);
        let storage = Storage { shared: recovery::read(host.clone(), disk, options, 0)?, tasks: Default::default() };
        Ok((storage.last_stop(), storage.logs().into_iter().map(Self::of).collect()))
    }

    pub(crate) fn of(log: Arc<Log>) -> Self {
        let guard = log.lock();
        let contents = &guard.state.contents;
        let segments = contents.segments.iter().map(|segment| {
            StoredSegment::recovered(contents.name_of(segment), segment, guard.state.tail(segment.generation))
        });
        Self {
            partition: log.partition(),
            dir: contents.name().dir(),
            bounds: Some(Bounds {
                start: guard.start(),
                end: guard.end(),
                high_watermark: guard.high_watermark(),
                last_stable: guard.last_stable(),
            }),
            segments: segments.collect(),
            contents: Some(Arc::new(contents.clone())),
        }
    }

    /// For when recovery fails: the logs as their files alone show them.
    pub fn from_files(disk: &dyn Disk) -> io::Result<Vec<Self>> {
        Self::under(disk, LOGS)
    }

    /// The logs that were moved aside.
    pub fn unexplained(disk: &dyn Disk) -> io::Result<Vec<Self>> {
        Self::under(disk, UNEXPLAINED)
    }

    pub(crate) fn without_files(partition: PartitionId) -> Self {
        Self { partition, dir: String::new(), bounds: None, segments: Vec::new(), contents: None }
    }

    pub(crate) fn under(disk: &dyn Disk, parent: &str) -> io::Result<Vec<Self>> {
        let names = list_if_any(disk, parent)?;
        let mut logs = Vec::new();
        for (log, name) in names.iter().filter_map(|name| Some((log_named(name)?, name))) {
            let dir = format!("{parent}/{name}");
            let mut segments = Vec::new();
            for file in disk.list(&dir)? {
                if let Some(name) = segment_named(log, &file) {
                    segments.push(StoredSegment::of_file(disk, name, format!("{dir}/{file}"))?);
                }
            }
            logs.push(Self { dir, segments, ..Self::without_files(log.partition) });
        }
        Ok(logs)
    }

    /// A batch's checksum leaves out its leader epoch, but the manifest has a record of it.
    fn epoch_at(&self, offset: Offset) -> Option<LeaderEpoch> {
        self.contents.as_ref().filter(|contents| (contents.start..contents.end).contains(&offset))?.epochs.at(offset)
    }
}
