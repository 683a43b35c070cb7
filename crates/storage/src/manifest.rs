//! The snapshot of every log that a checkpoint leaves. The journal holds the changes since.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use sortie_host::{BLOCK, Disk, Format, checksum};
use sortie_protocol::BrokerEpoch;

use crate::journal::Ring;
use crate::layout::MANIFEST;
use crate::log::{Contents, LARGEST};

const FORMAT: Format = Format { magic: b"SORTIEMF", version: 1 };
/// The head and each snapshot follow their size, their checksum and a checksum of those, so that a salvage can use
/// whichever are intact.
const PART_HEADER: usize = 12;
/// The first byte of a part.
const HEAD: u8 = 0;
const SNAPSHOT: u8 = 1;

/// How a process ended, from best to worst.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum LastStop {
    /// With everything synced, while it was registered at this epoch.
    Clean(BrokerEpoch),
    /// Suddenly. All that was synced is still there.
    Crash,
    /// Suddenly, and the journal ended in an incomplete round. That is usually a write which was never acknowledged,
    /// but damage to the very last round looks the same.
    CrashWithTornRound,
    /// The directory was empty, or had lost its manifest.
    DataLost,
}

/// The start of the file. The logs follow, each as a [`Snapshot`].
#[derive(Serialize, Deserialize)]
pub(crate) struct Head {
    /// What the next start should conclude, unless the journal tells it worse.
    pub stop: LastStop,
    /// The journal was stopped first, so it holds nothing to replay.
    pub closed: bool,
    pub ring: Ring,
    /// Where in the journal to replay from.
    pub cursor: u64,
    /// Every log with a lower number is in this manifest, or was removed.
    pub next_number: u64,
}

impl Head {
    pub fn checked(self) -> io::Result<Self> {
        let Self { ring: Ring { life, capacity, .. }, cursor, next_number, .. } = self;
        let is_possible = [life, capacity, cursor, next_number].iter().all(|&number| number < LARGEST)
            && [capacity, cursor].iter().all(|bytes| bytes.is_multiple_of(BLOCK as u64))
            && capacity > 0
            && next_number > 0;
        is_possible.then_some(self).ok_or_else(|| damaged(format!("{MANIFEST} starts with impossible numbers")))
    }
}

#[derive(Deserialize)]
pub(crate) struct Snapshot<'a> {
    pub contents: Contents,
    /// The last bytes of the last segment, which its file may lack.
    pub carried: &'a [u8],
}

/// Appends one [`Snapshot`], without copying its parts together first.
pub(crate) fn put_snapshot(out: &mut Vec<u8>, contents: &Contents, carried: &[sortie_host::Slice]) {
    put_part(out, |out| {
        put(out, &(SNAPSHOT, contents, carried.iter().map(|slice| slice.len()).sum::<usize>()));
        carried.iter().for_each(|slice| out.extend_from_slice(slice));
    });
}

pub(crate) fn put_head(out: &mut Vec<u8>, head: &Head) {
    put_part(out, |out| put(out, &(HEAD, head)));
}

fn put_part(out: &mut Vec<u8>, write: impl FnOnce(&mut Vec<u8>)) {
    let at = out.len();
    out.extend([0; PART_HEADER]);
    write(out);
    let (header, part) = out[at..].split_at_mut(PART_HEADER);
    let mut fields = [part.len() as u32, checksum(part), 0].map(u32::to_le_bytes);
    fields[2] = checksum(fields[..2].as_flattened()).to_le_bytes();
    header.copy_from_slice(fields.as_flattened());
}

/// The next part of a manifest that is intact as a whole.
pub(crate) fn take_part<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> io::Result<T> {
    *bytes = bytes.get(PART_HEADER + 1..).unwrap_or_default();
    take(bytes)
}

/// Whatever can be trusted in a damaged file.
pub(crate) fn intact_parts(mut bytes: &[u8]) -> (Option<Head>, Vec<Snapshot<'_>>) {
    let (mut head, mut snapshots) = (None, Vec::new());
    while let Some((header, rest)) = bytes.split_first_chunk::<PART_HEADER>() {
        let [size, sum, own_sum] = std::array::from_fn(|n| u32::from_le_bytes(header.as_chunks().0[n]));
        let Some((part, rest)) = rest.split_at_checked(size as usize).filter(|_| own_sum == checksum(&header[..8]))
        else {
            bytes = &bytes[1..];
            continue;
        };
        match part.split_first().filter(|_| sum == checksum(part)) {
            Some((&HEAD, mut part)) => head = head.or(take(&mut part).and_then(Head::checked).ok()),
            Some((&SNAPSHOT, mut part)) => {
                snapshots.extend(take(&mut part).ok().filter(|it: &Snapshot| it.contents.check().is_ok()))
            }
            _ => {}
        }
        bytes = rest;
    }
    (head, snapshots)
}

pub(crate) fn put(out: &mut Vec<u8>, value: &impl Serialize) {
    postcard::to_io(value, out).expect("our own types serialise");
}

pub(crate) fn take<'a, T: Deserialize<'a>>(bytes: &mut &'a [u8]) -> io::Result<T> {
    let (value, rest) =
        postcard::take_from_bytes(bytes).map_err(|error| damaged(format!("unreadable state: {error}")))?;
    *bytes = rest;
    Ok(value)
}

pub(crate) fn damaged(what: impl Into<String>) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, what.into())
}

pub(crate) fn save(disk: &dyn Disk, bytes: &[u8]) -> io::Result<()> {
    FORMAT.save(disk, MANIFEST, bytes)
}

pub(crate) fn load(disk: &dyn Disk) -> io::Result<Option<Vec<u8>>> {
    FORMAT.load(disk, MANIFEST)
}
