//! The journal's file: a ring of rounds, overwritten in place so that a sync has no metadata to write.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use sortie_host::{BLOCK, Buffer, File, Output, checksum};

use crate::layout::JOURNAL;
use crate::manifest::damaged;

const VERSION: u64 = 1;
const HEADER: usize = 64;
const ZEROS: [u8; BLOCK] = [0; BLOCK];

/// One process's use of the file. A *cursor* counts the bytes that it has written, laps included.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Ring {
    /// Random and never shown to clients, so that no record can pose as the start of a round.
    pub salt: u64,
    /// Rises at each start, so that an earlier process's rounds are never taken for this one's.
    pub life: u64,
    pub capacity: u64,
}

/// Starts each round, on a fresh block.
struct Header {
    life: u64,
    cursor: u64,
    /// Every round before this cursor was synced before this one was written.
    vouches_for: u64,
    size: u64,
    checksum: u64,
}

/// How the rounds ended.
#[derive(PartialEq)]
pub(crate) enum End {
    Whole,
    Torn,
}

/// The room that a round with these entries takes.
pub(crate) fn round_size(entries: &Output) -> u64 {
    (HEADER + entries.len()).next_multiple_of(BLOCK) as u64
}

/// Hands the entries of every intact round in the file to `visit`, oldest first, whichever process wrote them and
/// whatever lies between them. Without the manifest's `ring`, the salt is the one that most of them have.
pub(crate) fn intact_rounds(file: &dyn File, ring: Option<Ring>, mut visit: impl FnMut(&[u8])) -> io::Result<()> {
    let size = file.size()?;
    let capacity = ring.map_or(size, |ring| ring.capacity);
    let (mut by_salt, mut position, mut round) = (BTreeMap::<u64, Vec<_>>::new(), 0, Vec::new());
    while position + BLOCK as u64 <= size.min(capacity) {
        let mut block = [0; HEADER];
        file.read_at(position, &mut block)?;
        let salt = ring.map_or(u64::from_le_bytes(block.as_chunks().0[0]), |ring| ring.salt);
        let guess = Ring { salt, life: 0, capacity };
        match guess.header(&block) {
            Some(header) if guess.read_entries(file, position, &header, &mut round)? => {
                by_salt.entry(salt).or_default().push((guess, position, header));
                position += round.len() as u64;
            }
            _ => position += BLOCK as u64,
        }
    }
    let mut rounds = by_salt.into_values().max_by_key(Vec::len).unwrap_or_default();
    rounds.sort_by_key(|(_, _, header)| (header.life, header.cursor));
    for (ring, position, header) in rounds {
        if ring.read_entries(file, position, &header, &mut round)? {
            visit(&round[HEADER..][..header.size as usize]);
        }
    }
    Ok(())
}

impl Ring {
    /// Lays a round out in `buffer`, which is empty and large enough.
    pub fn frame(&self, cursor: u64, vouches_for: u64, entries: &Output, buffer: &mut Buffer) {
        buffer.append(&ZEROS[..HEADER]);
        entries.runs().for_each(|bytes| _ = buffer.append(bytes));
        let sum = checksum(&buffer[HEADER..]);
        buffer.append(&ZEROS[..round_size(entries) as usize - buffer.len()]);
        let mut fields = [self.salt, VERSION, self.life, cursor, vouches_for, entries.len() as u64, sum.into(), 0]
            .map(u64::to_le_bytes);
        fields[7] = u64::from(checksum(fields[..7].as_flattened())).to_le_bytes();
        buffer.get_mut().expect("the buffer is not shared")[..HEADER].copy_from_slice(fields.as_flattened());
    }

    /// The file is durably this long before a round that ends at `cursor` is written. So a file that ends with its
    /// rounds, or in one, has been cut short.
    pub fn least_size(&self, cursor: u64) -> u64 {
        self.capacity.min(cursor.saturating_add(BLOCK as u64))
    }

    pub fn write(&self, file: &dyn File, cursor: u64, round: &[u8], uncached: bool) -> io::Result<()> {
        let position = cursor % self.capacity;
        let (first, wrapped) = round.split_at(round.len().min((self.capacity - position) as usize));
        [(position, first), (0, wrapped)].into_iter().filter(|(_, part)| !part.is_empty()).try_for_each(|(at, part)| {
            if uncached { file.write_uncached(at, &[part]) } else { file.write_at(at, part) }
        })
    }

    /// Hands the entries of each intact round from `cursor` on to `visit`. It is an error if a round is missing though
    /// a later one says that it was synced.
    pub fn replay(
        &self,
        file: &dyn File,
        mut cursor: u64,
        mut visit: impl FnMut(&[u8]) -> io::Result<()>,
    ) -> io::Result<End> {
        let file_size = file.size()?;
        let lap_end = cursor + self.capacity;
        let mut round = Vec::new();
        while let Some(header) = self.read_round(file, cursor, &mut round)? {
            visit(&round[HEADER..][..header.size as usize])?;
            cursor += round.len() as u64;
        }
        let begun = self.read_header(file, cursor)?.map_or(0, |header| header.size.saturating_add(HEADER as u64));
        if file_size < self.least_size(cursor.saturating_add(begun)) {
            return Err(damaged(format!("{JOURNAL} is cut short at byte {file_size}")));
        }
        let mut end = End::Whole;
        let mut scanned = cursor;
        while scanned < lap_end {
            let position = scanned % self.capacity;
            // The file may not have grown to its capacity.
            let step = if position < file_size { 1 << 20 } else { u64::MAX };
            let size = step.min(lap_end - scanned).min(self.capacity - position);
            round.resize(size.min(file_size.saturating_sub(position)) as usize, 0);
            file.read_at(position, &mut round)?;
            for header in round.chunks(BLOCK).filter_map(|block| self.header(block)) {
                self.check_life(&header)?;
                if header.life == self.life && header.cursor >= cursor {
                    if header.vouches_for > cursor {
                        return Err(damaged(format!("{JOURNAL} is damaged at byte {}", cursor % self.capacity)));
                    }
                    end = End::Torn;
                }
            }
            scanned += size;
        }
        Ok(end)
    }

    /// For a journal with nothing to replay: a quick check that no later process has used it.
    pub fn check_unused(&self, file: &dyn File) -> io::Result<()> {
        let mut block = [0; HEADER];
        self.read(file, 0, &mut block)?;
        self.header(&block).map_or(Ok(()), |header| self.check_life(&header))
    }

    fn check_life(&self, header: &Header) -> io::Result<()> {
        if header.life > self.life { Err(damaged("the manifest is older than the journal")) } else { Ok(()) }
    }

    fn read_header(&self, file: &dyn File, cursor: u64) -> io::Result<Option<Header>> {
        let mut block = [0; HEADER];
        let whole = self.read(file, cursor, &mut block)?;
        let expected = |header: &Header| whole && header.life == self.life && header.cursor == cursor;
        Ok(self.header(&block).filter(expected))
    }

    fn read_round(&self, file: &dyn File, cursor: u64, round: &mut Vec<u8>) -> io::Result<Option<Header>> {
        let Some(header) = self.read_header(file, cursor)? else { return Ok(None) };
        Ok(self.read_entries(file, cursor, &header, round)?.then_some(header))
    }

    /// Reads the whole round that has this header, and says whether it is intact.
    fn read_entries(&self, file: &dyn File, cursor: u64, header: &Header, round: &mut Vec<u8>) -> io::Result<bool> {
        if header.size >= self.capacity.min(file.size()?) {
            return Ok(false);
        }
        round.resize((HEADER + header.size as usize).next_multiple_of(BLOCK), 0);
        Ok(self.read(file, cursor, round)?
            && u64::from(checksum(&round[HEADER..][..header.size as usize])) == header.checksum)
    }

    /// False if the file ends first.
    fn read(&self, file: &dyn File, cursor: u64, bytes: &mut [u8]) -> io::Result<bool> {
        let position = cursor % self.capacity;
        let (first, wrapped) = bytes.split_at_mut(bytes.len().min((self.capacity - position) as usize));
        match file.read_at(position, first).and_then(|()| file.read_at(0, wrapped)) {
            Err(error) if error.kind() == ErrorKind::UnexpectedEof => Ok(false),
            result => result.map(|()| true),
        }
    }

    fn header(&self, block: &[u8]) -> Option<Header> {
        let bytes = block.first_chunk::<HEADER>()?;
        let [salt, version, life, cursor, vouches_for, size, sum, own_sum] =
            std::array::from_fn(|n| u64::from_le_bytes(bytes.as_chunks().0[n]));
        let intact = salt == self.salt && version == VERSION && own_sum == u64::from(checksum(&bytes[..HEADER - 8]));
        intact.then_some(Header { life, cursor, vouches_for, size, checksum: sum })
    }
}
