//! Storage that could not be recovered, kept in `damaged/` until each partition in it is known to be whole elsewhere,
//! or has been salvaged (D5).
//!
//! A damaged manifest or journal cannot say which partitions had records, so an incident holds every partition that
//! the node had then.

use std::collections::BTreeSet;
use std::io::{self, ErrorKind};

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sortie_host::{Disk, Format, Host, Queue};
use sortie_protocol::PartitionId;

use crate::layout::{DAMAGED, JOURNAL, LOGS, MANIFEST, list_if_any, log_named, number_in};
use crate::manifest::{damaged, put, take};
use crate::{Options, Storage};

/// Gathers the files, so that an incident is there whole or not at all.
pub(crate) const MOVING: &str = "damaged/moving";
/// An incident that is being deleted.
const SPENT: &str = "damaged/spent";
const INCIDENT: &str = "storage.";
const FORMAT: Format = Format { magic: b"SORTIEHD", version: 1 };

pub struct Quarantine {
    host: Host,
    incidents: Mutex<Vec<Incident>>,
}

/// One manifest, journal and folder of logs.
#[derive(Clone)]
pub(crate) struct Incident {
    pub dir: String,
    /// `None`, which holds every partition, until the metadata has said which the node had.
    pub held: Option<Held>,
}

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Held {
    pub partitions: BTreeSet<PartitionId>,
    /// A salvage could not read everything, so what is left in the end is for an operator to delete.
    pub keep: bool,
}

impl Quarantine {
    /// Opens the storage. If it is damaged and `can_refill`, this moves it aside and opens an empty one. Otherwise
    /// damage is an `InvalidData` error.
    pub async fn open(host: &Host, options: Options, can_refill: bool) -> io::Result<(Storage, Self)> {
        let opened = match host.blocking(Queue::Write, |disk| resume(disk).and_then(|()| check_presence(disk))).await {
            Ok(()) => Storage::open(host, options).await,
            Err(error) => Err(error),
        };
        let storage = match opened {
            Err(error) if error.kind() == ErrorKind::InvalidData && can_refill => {
                let dir = host.blocking(Queue::Write, move_aside).await?;
                tracing::error!("{error}; this node's logs were moved to {dir}, and it refills from the other nodes");
                Storage::open(host, options).await?
            }
            opened => opened?,
        };
        let incidents = host.blocking(Queue::Write, Incident::all).await?;
        Ok((storage, Self { host: host.clone(), incidents: Mutex::new(incidents) }))
    }

    pub fn is_empty(&self) -> bool {
        self.incidents.lock().is_empty()
    }

    /// Whether the partition may have records here that its log lacks.
    pub fn holds(&self, partition: PartitionId) -> bool {
        self.incidents.lock().iter().any(|incident| incident.holds(partition))
    }

    /// Deletes the files of the partitions that are no longer `needed`, and returns those that are. A new incident
    /// takes in the `assigned` ones. Only one call may be under way.
    pub async fn review(
        &self,
        assigned: impl Fn() -> BTreeSet<PartitionId>,
        needed: impl Fn(PartitionId) -> bool,
    ) -> io::Result<BTreeSet<PartitionId>> {
        let (incidents, mut still_held) = (self.incidents.lock().clone(), BTreeSet::new());
        for incident in incidents {
            let mut held = match incident.held.clone() {
                Some(held) => held,
                None => {
                    let own = incident.clone();
                    let on_disk = self.host.blocking(Queue::Write, move |disk| own.log_dirs(disk)).await?;
                    let partitions = on_disk.into_iter().map(|(partition, _)| partition).chain(assigned()).collect();
                    Held { partitions, keep: false }
                }
            };
            let released = BTreeSet::from_iter(held.partitions.extract_if(.., |&partition| !needed(partition)));
            still_held.extend(&held.partitions);
            if incident.held.as_ref() != Some(&held) || held.partitions.is_empty() {
                let dir = incident.dir.clone();
                let left = self.host.blocking(Queue::Write, move |disk| incident.update(disk, held, &released)).await?;
                let mut incidents = self.incidents.lock();
                incidents.retain(|incident| incident.dir != dir);
                incidents.extend(left);
            }
        }
        Ok(still_held)
    }
}

impl Incident {
    pub fn all(disk: &dyn Disk) -> io::Result<Vec<Self>> {
        let read = |name| {
            let dir = format!("{DAMAGED}/{name}");
            let held = FORMAT.load(disk, &format!("{dir}/held"));
            match held.and_then(|bytes| bytes.map(|bytes| take(&mut &bytes[..])).transpose()) {
                Err(error) if error.kind() == ErrorKind::InvalidData => Ok(Self { dir, held: None }),
                held => Ok(Self { dir, held: held? }),
            }
        };
        list_if_any(disk, DAMAGED)?.into_iter().filter(|name| name.starts_with(INCIDENT)).map(read).collect()
    }

    pub fn holds(&self, partition: PartitionId) -> bool {
        self.held.as_ref().is_none_or(|held| held.partitions.contains(&partition))
    }

    pub fn salvaged_dir(&self) -> String {
        self.dir.replace(INCIDENT, "salvaged.")
    }

    fn log_dirs(&self, disk: &dyn Disk) -> io::Result<Vec<(PartitionId, String)>> {
        let names = list_if_any(disk, &format!("{}/{LOGS}", self.dir))?.into_iter();
        Ok(names
            .filter_map(|name| Some((log_named(&name)?.partition, format!("{}/{LOGS}/{name}", self.dir))))
            .collect())
    }

    /// Notes what it holds from now on, and then deletes the segments of the `spent` partitions. `None` if that was all.
    pub fn update(self, disk: &dyn Disk, held: Held, spent: &BTreeSet<PartitionId>) -> io::Result<Option<Self>> {
        let mut bytes = Vec::new();
        put(&mut bytes, &held);
        FORMAT.save(disk, &format!("{}/held", self.dir), &bytes)?;
        let mut dirs = self.log_dirs(disk)?;
        dirs.retain(|(partition, _)| spent.contains(partition));
        if !dirs.is_empty() {
            dirs.iter().try_for_each(|(_, dir)| disk.remove(dir))?;
            disk.sync_dir(&format!("{}/{LOGS}", self.dir))?;
        }
        if !held.partitions.is_empty() {
            return Ok(Some(Self { held: Some(held), ..self }));
        }
        // Without its list, half an incident would hold every partition again.
        disk.remove(SPENT)?;
        disk.rename(&self.dir, &if held.keep { self.salvaged_dir() } else { SPENT.into() })?;
        disk.sync_dir(DAMAGED)?;
        disk.remove(SPENT).map(|()| None)
    }
}

/// Finishes what a crash interrupted.
fn resume(disk: &dyn Disk) -> io::Result<()> {
    let names = list_if_any(disk, DAMAGED)?;
    let has = |path: &str| names.iter().any(|name| path == format!("{DAMAGED}/{name}"));
    if has(SPENT) {
        disk.remove(SPENT)?;
    }
    if has(MOVING) {
        move_aside(disk)?;
    }
    // A kill may have come just before this sync, and new files must not outlast the move of the old.
    if names.is_empty() { Ok(()) } else { disk.sync_dir(DAMAGED) }
}

/// Recovery takes a directory with no storage for a new one. But a node has a manifest before it has any metadata.
pub(crate) fn check_presence(disk: &dyn Disk) -> io::Result<()> {
    let names = disk.list("")?;
    let has = |name| names.iter().any(|found| found == name);
    if has(MANIFEST) || !(has("identity") || has("raft")) {
        return Ok(());
    }
    let was_just_moved = Incident::all(disk)?.iter().any(|incident| incident.held.is_none());
    if was_just_moved { Ok(()) } else { Err(damaged(format!("{MANIFEST} is missing"))) }
}

/// Returns the new incident's directory.
fn move_aside(disk: &dyn Disk) -> io::Result<String> {
    disk.create_dir(MOVING)?;
    [DAMAGED, ""].into_iter().try_for_each(|dir| disk.sync_dir(dir))?;
    for name in disk.list("")?.iter().filter(|name| [MANIFEST, JOURNAL, LOGS].contains(&name.as_str())) {
        disk.rename(name, &format!("{MOVING}/{name}"))?;
    }
    [MOVING, ""].into_iter().try_for_each(|dir| disk.sync_dir(dir))?;
    let last = disk.list(DAMAGED)?.iter().filter_map(|name| number_in(name)).max();
    let dir = format!("{DAMAGED}/{INCIDENT}{}", last.unwrap_or(0).saturating_add(1));
    disk.rename(MOVING, &dir)?;
    disk.sync_dir(DAMAGED).map(|()| dir)
}
