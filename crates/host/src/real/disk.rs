//! A data directory on the real file system.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use crate::{BLOCK, Buffer, Disk, File, Space};

/// ext4, XFS and Btrfs. Others, such as FUSE, may take a sync of the whole for a hint.
#[cfg(target_os = "linux")]
const SYNC_WHOLE: [u32; 3] = [0xef53, 0x5846_5342, 0x9123_683e];
/// Earlier kernels drop some of the errors of such a sync.
#[cfg(target_os = "linux")]
const SYNC_WHOLE_SINCE: [u32; 2] = [5, 17];

pub struct RealDisk {
    root: PathBuf,
    lock: OnceLock<fs::File>,
}

impl RealDisk {
    pub fn new(root: PathBuf) -> Self {
        Self { root, lock: OnceLock::new() }
    }

    /// Runs `action` on the full path, which it names in any error.
    fn at<T>(&self, path: &str, action: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
        let path = self.root.join(path);
        action(&path).map_err(|error| naming(&path, error))
    }

    fn open_with(&self, path: &str, create: bool) -> io::Result<Arc<dyn File>> {
        self.at(path, |path| {
            let file = OpenOptions::new().read(true).write(true).create(create).truncate(false).open(path)?;
            Ok(Arc::new(RealFile { file, path: path.to_owned(), direct: false.into() }) as Arc<dyn File>)
        })
    }
}

fn naming(path: &Path, error: io::Error) -> io::Error {
    io::Error::new(error.kind(), format!("{}: {error}", path.display()))
}

impl Disk for RealDisk {
    fn lock(&self) -> io::Result<()> {
        self.at("", |root| {
            let root = std::path::absolute(root)?;
            let missing = root.ancestors().take_while(|dir| !dir.exists()).count();
            fs::create_dir_all(&root)?;
            for parent in root.ancestors().skip(1).take(missing) {
                fs::File::open(parent)?.sync_all()?;
            }
            let directory = fs::File::open(root)?;
            directory.try_lock()?;
            _ = self.lock.set(directory);
            Ok(())
        })
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.open_with(path, false)
    }

    fn open_or_create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        self.open_with(path, true)
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        self.at(path, |path| fs::create_dir_all(path))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        self.at(dir, |dir| {
            let names = fs::read_dir(dir)?.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned()));
            let mut names = names.collect::<io::Result<Vec<_>>>()?;
            names.sort();
            Ok(names)
        })
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.at(from, |from| fs::rename(from, self.root.join(to)))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.at(path, |path| match if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) } {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            result => result,
        })
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.at(dir, |dir| fs::File::open(dir)?.sync_all())
    }

    #[cfg(target_os = "linux")]
    fn sync_whole(&self, top: &str) -> io::Result<bool> {
        let release = rustix::system::uname().release().to_string_lossy().into_owned();
        let is_recent = release.split(['.', '-']).map_while(|number| number.parse::<u32>().ok()).ge(SYNC_WHOLE_SINCE);
        self.at(top, |top| {
            let top = fs::File::open(top)?;
            let is_trusted = is_recent && SYNC_WHOLE.contains(&(rustix::fs::fstatfs(&top)?.f_type as u32));
            Ok(is_trusted && rustix::fs::syncfs(&top).map(|()| true)?)
        })
    }

    fn space(&self) -> io::Result<Option<Space>> {
        let blocks = self.at("", |root| Ok(rustix::fs::statvfs(root)?))?;
        Ok(Some(Space { total: blocks.f_blocks * blocks.f_frsize, available: blocks.f_bavail * blocks.f_frsize }))
    }
}

struct RealFile {
    file: fs::File,
    path: PathBuf,
    /// Whether the descriptor is set for direct I/O. Held during each read and write.
    direct: Mutex<bool>,
}

impl RealFile {
    fn named<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.map_err(|error| naming(&self.path, error))
    }

    /// Reads or writes, with direct I/O if that is `wanted` and the file system has it.
    fn transfer<T>(&self, wanted: bool, action: impl FnOnce(&fs::File) -> io::Result<T>) -> io::Result<T> {
        let mut direct = self.direct.lock();
        if *direct != wanted && set_direct(&self.file, wanted).is_ok() {
            *direct = wanted;
        }
        self.named(action(&self.file))
    }
}

#[cfg(target_os = "linux")]
fn set_direct(file: &fs::File, direct: bool) -> io::Result<()> {
    use rustix::fs::OFlags;

    Ok(rustix::fs::fcntl_setfl(file, if direct { OFlags::DIRECT } else { OFlags::empty() })?)
}

#[cfg(not(target_os = "linux"))]
fn set_direct(_: &fs::File, _: bool) -> io::Result<()> {
    Err(ErrorKind::Unsupported.into())
}

/// The bytes that one call has moved, which may be none only if it was interrupted.
fn progress(moved: io::Result<usize>, stuck: ErrorKind) -> io::Result<usize> {
    match moved {
        Ok(0) => Err(stuck.into()),
        Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
        moved => moved,
    }
}

impl File for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.named(self.file.metadata())?.len())
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.transfer(false, |file| file.read_exact_at(bytes, position))
    }

    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.transfer(false, |file| file.write_all_at(bytes, position))
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.named(self.file.set_len(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.named(self.file.sync_data())
    }

    #[cfg(target_os = "linux")]
    fn write_uncached(&self, mut position: u64, parts: &[&[u8]]) -> io::Result<()> {
        let mut slices: Vec<_> =
            parts.iter().filter(|part| !part.is_empty()).map(|part| io::IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while let Some(first) = rest.first() {
            let misplaced = position as usize % BLOCK;
            let starts_a_block = |slice: &[u8]| misplaced == 0 && (slice.as_ptr() as usize).is_multiple_of(BLOCK);
            let whole = rest.iter().take_while(|slice| starts_a_block(slice) && slice.len().is_multiple_of(BLOCK));
            let write = |direct, size: usize| {
                self.transfer(direct, |file| progress(file.write_at(&first[..size], position), ErrorKind::WriteZero))
            };
            let written = match whole.take(1024).count() {
                0 if starts_a_block(first) && first.len() > BLOCK => write(true, first.len() / BLOCK * BLOCK),
                0 if misplaced > 0 => write(false, first.len().min(BLOCK - misplaced)),
                0 => write(false, first.len()),
                count => self.transfer(true, |file| {
                    let written = rustix::io::pwritev(file, &rest[..count], position);
                    progress(written.map_err(Into::into), ErrorKind::WriteZero)
                }),
            }?;
            position += written as u64;
            io::IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    fn read_to(&self, mut range: Range<u64>, buffer: &mut Buffer, uncached: bool) -> io::Result<()> {
        while !range.is_empty() {
            let wanted = (range.end - range.start) as usize;
            let is_aligned = (range.start as usize).is_multiple_of(BLOCK) && buffer.room().is_multiple_of(BLOCK);
            let direct = uncached && is_aligned;
            let size = if direct { wanted.next_multiple_of(BLOCK) } else { wanted };
            range.start += self.transfer(direct, |file| {
                let read = buffer.fill(wanted, |room| Ok(rustix::io::pread(file, &mut room[..size], range.start)?.0));
                progress(read, ErrorKind::UnexpectedEof)
            })? as u64;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{FileRange, Format};

    #[test]
    fn uncached_writes_land_whatever_their_alignment() {
        let dir = tempfile::tempdir().unwrap();
        let file = RealDisk::new(dir.path().into()).open_or_create("file").unwrap();
        let mut expected = Vec::new();
        for size in [3 * BLOCK, 10, 5 * BLOCK, BLOCK - 10, 2 * BLOCK + 1] {
            let position = expected.len() as u64;
            expected.extend((0..size).map(|n| (n % 251) as u8));
            let mut buffer = Buffer::new(size + BLOCK, position);
            buffer.append(&expected[position as usize..]);
            let (first, second) = buffer.split_at(size.min(BLOCK));
            file.write_uncached(position, &[first, second]).unwrap();
        }
        assert_eq!(FileRange { range: 0..file.size().unwrap(), file }.read().unwrap(), expected);
    }

    #[test]
    fn reads_give_their_range_whatever_its_alignment_and_fail_past_the_end() {
        let dir = tempfile::tempdir().unwrap();
        let file = RealDisk::new(dir.path().into()).open_or_create("file").unwrap();
        let stored = Vec::from_iter((0..3 * BLOCK + 10).map(|n| (n % 251) as u8));
        file.write_at(0, &stored).unwrap();
        for uncached in [false, true] {
            let read = |range: Range<usize>| {
                let mut buffer = Buffer::new(range.len(), 0);
                file.read_to(range.start as u64..range.end as u64, &mut buffer, uncached).map(|()| buffer.to_vec())
            };
            for range in [0..BLOCK, 0..10, BLOCK..stored.len(), 7..2 * BLOCK] {
                assert_eq!(read(range.clone()).unwrap(), stored[range]);
            }
            assert_eq!(read(BLOCK..stored.len() + 1).unwrap_err().kind(), ErrorKind::UnexpectedEof);
        }
    }

    #[test]
    fn a_saved_file_tells_damage_from_a_newer_version() {
        let dir = tempfile::tempdir().unwrap();
        let disk = RealDisk::new(dir.path().into());
        let format = Format { magic: b"testfile", version: 1 };
        assert_eq!(format.load(&disk, "file").unwrap(), None);
        format.save(&disk, "file", b"payload").unwrap();
        assert_eq!(format.load(&disk, "file").unwrap().unwrap(), b"payload");
        assert_eq!(Format { version: 0, ..format }.load(&disk, "file").unwrap_err().kind(), ErrorKind::Unsupported);
        disk.open("file").unwrap().write_at(13, b"!").unwrap();
        assert_eq!(format.load(&disk, "file").unwrap_err().kind(), ErrorKind::InvalidData);
    }

    #[test]
    fn one_node_holds_a_directory() {
        let dir = tempfile::tempdir().unwrap();
        let [first, second] = [(); 2].map(|()| RealDisk::new(dir.path().join("new/data")));
        first.lock().unwrap();
        assert_eq!(second.lock().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
}
