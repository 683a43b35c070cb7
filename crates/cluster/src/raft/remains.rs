//! What can still be read of damaged metadata logs, and a new log made of it.

use std::io;
use std::sync::Arc;

use sortie_host::Disk;
use sortie_metadata::{DiskId, Founding, Image, Record};

use super::log::State;
use super::log_file::{self, LogFile};
use super::stored::{Ballot, Members, Payload, Position, Snapshot, Step};
use super::{DIRECTORY, machine};
use crate::damaged;

/// More terms and entries than a node can have missed.
const LEAP: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Remains {
    pub(crate) image: Image,
    /// Changes are missing from before the last one that could be read.
    pub(crate) has_gaps: bool,
    /// The version of the metadata after that one.
    pub(crate) version: u64,
    /// The highest in any of the logs, as is the index.
    term: u64,
    index: u64,
}

impl Remains {
    /// Of `raft/` and those in `damaged/`, the one that got furthest.
    pub(crate) fn best(disk: &dyn Disk, founding: Option<&Founding>) -> io::Result<Self> {
        let mut best = Self::default();
        for dir in damaged::raft_directories(disk)?.iter().map(String::as_str).chain([DIRECTORY]) {
            let found = Self::read(disk, dir, founding)?;
            let (term, index) = (best.term.max(found.term), best.index.max(found.index));
            best = Self { term, index, ..if found.version >= best.version { found } else { best } };
        }
        Ok(best)
    }

    fn read(disk: &dyn Disk, dir: &str, founding: Option<&Founding>) -> io::Result<Self> {
        let snapshot = machine::load_intact(disk, dir)?;
        let log = State::after(log_file::read_intact(disk, &format!("{dir}/log"))?);
        let positions = || snapshot.applied.iter().chain(&log.purged).chain(log.entries.values().map(|(at, _)| at));
        let mut found = Self {
            image: Image::clone(&snapshot.image),
            has_gaps: false,
            version: snapshot.image.version(),
            term: positions().map(|at| at.term).chain(log.vote.map(|vote| vote.term)).max().unwrap_or(0),
            index: positions().map(|at| at.index).max().unwrap_or(0),
        };
        founding.inspect(|&founding| found.image.apply_what_fits(&Record::Found(founding.clone())));
        for (_, payload) in log.entries.values() {
            // One with an earlier base is in the snapshot, or never took effect.
            if let Payload::Change(change) = payload
                && change.base >= found.version
            {
                found.has_gaps |= change.base > found.version;
                found.version = change.base.saturating_add(change.records.len() as u64);
                change.records.iter().for_each(|record| found.image.apply_what_fits(record));
            }
        }
        Ok(found)
    }

    /// Writes a `raft/` that holds the image, with one voter. It is ahead of any other node's, and so replaces that.
    pub(crate) fn install(self, disk: &dyn Disk, voter: DiskId, least_index: u64) -> io::Result<()> {
        let (term, index) = (self.term.saturating_add(LEAP), self.index.saturating_add(LEAP).max(least_index));
        let position = Position { term, leader: voter, index };
        let (applied, members, image) = (Some(position), Members::only(voter), Arc::new(self.image));
        disk.create_dir(DIRECTORY)?;
        disk.sync_dir("")?;
        machine::save(disk, &Snapshot { applied, members_since: applied, members, image })?;
        // Last, since without a log the directory still counts as damaged.
        let vote = Ballot { term, candidate: voter, committed: false };
        LogFile::create(disk, &[Step::Vote(vote), Step::Purge(position)]).map(drop)
    }
}
