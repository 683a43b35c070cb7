//! The data directory, as plain blocking calls, and the frame that every small file is stored in.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use crate::Buffer;

/// Paths are relative to the data directory, which is `""`, with `/` between their parts. A new, renamed or removed
/// entry survives a power cut only once its directory is synced.
pub trait Disk: Send + Sync + 'static {
    /// Creates the data directory if need be, and holds it until the node ends. `WouldBlock` if another node has it.
    fn lock(&self) -> io::Result<()>;
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>>;
    /// Opens the file, which it creates empty if there is none.
    fn open_or_create(&self, path: &str) -> io::Result<Arc<dyn File>>;
    /// Creates missing parents too.
    fn create_dir(&self, path: &str) -> io::Result<()>;
    /// The names in a directory, sorted.
    fn list(&self, dir: &str) -> io::Result<Vec<String>>;
    fn rename(&self, from: &str, to: &str) -> io::Result<()>;
    /// Removes a file, or a directory with all in it. Succeeds if there is none. Open files stay usable.
    fn remove(&self, path: &str) -> io::Result<()>;
    fn sync_dir(&self, dir: &str) -> io::Result<()>;

    /// Syncs every file and directory under `top` at once, or returns false if it cannot be sure to report a failure.
    fn sync_whole(&self, _top: &str) -> io::Result<bool> {
        Ok(false)
    }

    /// Of the file system that holds the directory, if it has a size.
    fn space(&self) -> io::Result<Option<Space>> {
        Ok(None)
    }
}

/// In bytes.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub available: u64,
}

pub trait File: Send + Sync + 'static {
    fn size(&self) -> io::Result<u64>;
    /// Fills `bytes`, or fails with `UnexpectedEof`.
    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()>;
    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()>;
    fn set_size(&self, size: u64) -> io::Result<()>;
    /// Makes the contents and the size survive a power cut. Never try again after a failure: the data may be gone.
    fn sync(&self) -> io::Result<()>;

    /// Writes `parts` end to end, past the page cache where they are aligned to blocks in memory and in the file.
    fn write_uncached(&self, mut position: u64, parts: &[&[u8]]) -> io::Result<()> {
        for part in parts {
            self.write_at(position, part)?;
            position += part.len() as u64;
        }
        Ok(())
    }

    /// Appends the range to `buffer`, which has room for it, or fails with `UnexpectedEof`. With `uncached` it goes
    /// past the page cache, if the range and the room both start at a block.
    fn read_to(&self, range: Range<u64>, buffer: &mut Buffer, _uncached: bool) -> io::Result<()> {
        let mut bytes = vec![0; (range.end - range.start) as usize];
        self.read_at(range.start, &mut bytes).map(|()| _ = buffer.append(&bytes))
    }
}

/// Bytes of an open file.
#[derive(Clone)]
pub struct FileRange {
    pub file: Arc<dyn File>,
    pub range: Range<u64>,
}

impl FileRange {
    pub fn size(&self) -> usize {
        (self.range.end - self.range.start) as usize
    }

    pub fn read(&self) -> io::Result<Vec<u8>> {
        let mut bytes = vec![0; self.size()];
        self.file.read_at(self.range.start, &mut bytes)?;
        Ok(bytes)
    }
}

/// CRC-32C.
pub fn checksum(bytes: &[u8]) -> u32 {
    crc_fast::crc32_iscsi(bytes)
}

/// A kind of file that is replaced whole: eight bytes of magic, a version, the payload, and a checksum of them all.
#[derive(Clone, Copy)]
pub struct Format {
    pub magic: &'static [u8; 8],
    pub version: u32,
}

impl Format {
    /// Replaces the file. After a crash it is the old one or the new one; after this returns, the new one.
    pub fn save(self, disk: &dyn Disk, path: &str, payload: &[u8]) -> io::Result<()> {
        let mut bytes = Buffer::new(payload.len() + 16, 0);
        [self.magic, &self.version.to_le_bytes()[..], payload].iter().for_each(|part| _ = bytes.append(part));
        bytes.append(&checksum(&bytes).to_le_bytes());
        let temporary = format!("{path}.new");
        let file = disk.open_or_create(&temporary)?;
        file.write_uncached(0, &[&bytes])?;
        file.set_size(bytes.len() as u64)?;
        file.sync()?;
        disk.rename(&temporary, path)?;
        disk.sync_dir(path.rsplit_once('/').map_or("", |(dir, _)| dir))
    }

    /// The payload, or `None` if there is no such file. Damage is `InvalidData`; another version is `Unsupported`.
    pub fn load(self, disk: &dyn Disk, path: &str) -> io::Result<Option<Vec<u8>>> {
        let file = match disk.open(path) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            file => file?,
        };
        let bytes = FileRange { range: 0..file.size()?, file }.read()?;
        let intact = bytes.split_last_chunk().filter(|(framed, sum)| checksum(framed).to_le_bytes() == **sum);
        let Some((version, payload)) =
            intact.and_then(|(framed, _)| framed.strip_prefix(self.magic)?.split_first_chunk())
        else {
            return Err(io::Error::new(ErrorKind::InvalidData, format!("{path} is damaged: its checksum is wrong")));
        };
        match u32::from_le_bytes(*version) {
            version if version == self.version => Ok(Some(payload.to_vec())),
            version => Err(io::Error::new(
                ErrorKind::Unsupported,
                format!("{path} has format version {version}, which only a newer release of Sortie can read"),
            )),
        }
    }
}
