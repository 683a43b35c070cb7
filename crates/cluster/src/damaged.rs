//! The metadata files in `damaged/`. Each has a number, so that no incident overwrites another.

use std::io::{self, ErrorKind};

use sortie_host::{Disk, FileRange};

use crate::identity::Copies;
use crate::raft;

const DIRECTORY: &str = "damaged";

/// Every metadata log that was moved aside, oldest first.
pub(crate) fn raft_directories(disk: &dyn Disk) -> io::Result<Vec<String>> {
    Ok(numbers(disk, raft::DIRECTORY)?.into_iter().map(|number| place(raft::DIRECTORY, number)).collect())
}

/// Returns where it went, if it was there. Until a new log is made, a start finds that one is missing.
pub(crate) fn move_raft(disk: &dyn Disk) -> io::Result<Option<String>> {
    if !disk.list("")?.iter().any(|name| name == raft::DIRECTORY) {
        return Ok(None);
    }
    let to = make_room(disk, raft::DIRECTORY)?;
    disk.rename(raft::DIRECTORY, &to)?;
    [DIRECTORY, ""].into_iter().try_for_each(|dir| disk.sync_dir(dir))?;
    Ok(Some(to))
}

/// The damaged ones are copied and not moved, so that they still show as damage until they are replaced.
pub(crate) fn keep_identities(disk: &dyn Disk, copies: &Copies) -> io::Result<()> {
    for (path, _) in &copies.faults {
        let file = match disk.open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file?,
        };
        let kept = disk.open_or_create(&make_room(disk, path)?)?;
        kept.write_at(0, &FileRange { range: 0..file.size()?, file }.read()?)?;
        kept.sync()?;
        disk.sync_dir(DIRECTORY)?;
    }
    Ok(())
}

fn make_room(disk: &dyn Disk, name: &str) -> io::Result<String> {
    disk.create_dir(DIRECTORY)?;
    disk.sync_dir("")?;
    Ok(place(name, numbers(disk, name)?.last().map_or(1, |last| last.saturating_add(1))))
}

fn place(name: &str, number: u64) -> String {
    format!("{DIRECTORY}/{name}.{number}")
}

fn numbers(disk: &dyn Disk, name: &str) -> io::Result<Vec<u64>> {
    let names = match disk.list(DIRECTORY) {
        Err(error) if error.kind() == ErrorKind::NotFound => Vec::new(),
        names => names?,
    };
    let number = |found: &String| found.strip_prefix(name)?.strip_prefix('.')?.parse().ok();
    let mut numbers: Vec<_> = names.iter().filter_map(number).collect();
    numbers.sort();
    Ok(numbers)
}
