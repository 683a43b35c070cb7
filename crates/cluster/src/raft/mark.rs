//! `raft.mark`: how many writes to the log have been synced.
//!
//! The log alone cannot tell a damaged or missing end from a write that a power cut tore. Raft hears of a write only
//! once the mark counts it, so a log with fewer writes has forgotten a promise (C2). The mark lies outside `raft/` so
//! that it also gives away an old copy of that.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use sortie_host::{Disk, File, checksum};

const PATH: &str = "raft.mark";

pub(super) struct Mark {
    file: Arc<dyn File>,
    pub(super) writes: u64,
}

impl Mark {
    /// Zero if it is damaged or missing. It is overwritten in place, so a power cut can tear it.
    pub(super) fn read(disk: &dyn Disk) -> io::Result<u64> {
        let mut bytes = [0; 12];
        match disk.open(PATH).and_then(|file| file.read_at(0, &mut bytes)) {
            Err(error) if [ErrorKind::NotFound, ErrorKind::UnexpectedEof].contains(&error.kind()) => return Ok(0),
            read => read?,
        }
        let writes = u64::from_le_bytes(*bytes.first_chunk().expect("there are twelve bytes"));
        Ok(if bytes[..] == encode(writes) { writes } else { 0 })
    }

    pub(super) fn create(disk: &dyn Disk, writes: u64) -> io::Result<Self> {
        let mark = Self { file: disk.open_or_create(PATH)?, writes }.set(writes)?;
        disk.sync_dir("").map(|()| mark)
    }

    pub(super) fn set(self, writes: u64) -> io::Result<Self> {
        self.file.write_at(0, &encode(writes))?;
        self.file.sync().map(|()| Self { writes, ..self })
    }
}

fn encode(writes: u64) -> Vec<u8> {
    let count = writes.to_le_bytes();
    [&count[..], &checksum(&count).to_le_bytes()].concat()
}
