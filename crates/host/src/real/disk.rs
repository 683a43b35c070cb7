//! A data directory on the real file system.

use std::fs::{self, OpenOptions};
use std::io::{self, ErrorKind};
#[cfg(target_os = "linux")]
use std::ops::Range;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};

use crate::{Disk, File, Space};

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
            Ok(Arc::new(RealFile {
                file,
                path: path.to_owned(),
                #[cfg(target_os = "linux")]
                direct: OnceLock::new(),
            }) as Arc<dyn File>)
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

    fn space(&self) -> io::Result<Option<Space>> {
        let blocks = self.at("", |root| Ok(rustix::fs::statvfs(root)?))?;
        Ok(Some(Space { total: blocks.f_blocks * blocks.f_frsize, available: blocks.f_bavail * blocks.f_frsize }))
    }
}

struct RealFile {
    file: fs::File,
    path: PathBuf,
    /// The same file opened for direct I/O on first use, if its file system has that.
    #[cfg(target_os = "linux")]
    direct: OnceLock<Option<fs::File>>,
}

impl RealFile {
    fn named<T>(&self, result: io::Result<T>) -> io::Result<T> {
        result.map_err(|error| naming(&self.path, error))
    }
}

impl File for RealFile {
    fn size(&self) -> io::Result<u64> {
        Ok(self.named(self.file.metadata())?.len())
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.named(self.file.read_exact_at(bytes, position))
    }

    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.named(self.file.write_all_at(bytes, position))
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.named(self.file.set_len(size))
    }

    fn sync(&self) -> io::Result<()> {
        self.named(self.file.sync_data())
    }

    #[cfg(target_os = "linux")]
    fn write_uncached(&self, mut position: u64, parts: &[&[u8]]) -> io::Result<()> {
        use std::os::unix::fs::OpenOptionsExt;

        use crate::BLOCK;

        let flag = rustix::fs::OFlags::DIRECT.bits() as i32;
        let direct =
            self.direct.get_or_init(|| OpenOptions::new().write(true).custom_flags(flag).open(&self.path).ok());
        let mut slices: Vec<_> =
            parts.iter().filter(|part| !part.is_empty()).map(|part| io::IoSlice::new(part)).collect();
        let mut rest = &mut slices[..];
        while let Some(first) = rest.first() {
            let misplaced = position as usize % BLOCK;
            let starts_a_block = |slice: &[u8]| misplaced == 0 && (slice.as_ptr() as usize).is_multiple_of(BLOCK);
            let whole = rest.iter().take_while(|slice| starts_a_block(slice) && slice.len().is_multiple_of(BLOCK));
            let written = match (direct, whole.take(1024).count()) {
                (Some(direct), count @ 1..) => {
                    rustix::io::pwritev(direct, &rest[..count], position).map_err(Into::into)
                }
                (Some(direct), 0) if starts_a_block(first) && first.len() > BLOCK => {
                    direct.write_at(&first[..first.len() / BLOCK * BLOCK], position)
                }
                (Some(_), 0) if misplaced > 0 => {
                    self.file.write_at(&first[..first.len().min(BLOCK - misplaced)], position)
                }
                _ => self.file.write_at(first, position),
            };
            let written = match written {
                Ok(0) => Err(ErrorKind::WriteZero.into()),
                Err(error) if error.kind() == ErrorKind::Interrupted => Ok(0),
                written => written,
            };
            let written = self.named(written)?;
            position += written as u64;
            io::IoSlice::advance_slices(&mut rest, written);
        }
        Ok(())
    }

    /// Sending the range to nowhere copies nothing, waits for every page, and sets off the kernel's read-ahead.
    #[cfg(target_os = "linux")]
    fn load(&self, mut range: Range<u64>) -> io::Result<()> {
        let nowhere = OpenOptions::new().write(true).open("/dev/null")?;
        while !range.is_empty() {
            let size = (range.end - range.start) as usize;
            let sent = rustix::fs::sendfile(&nowhere, &self.file, Some(&mut range.start), size);
            if self.named(sent.map_err(Into::into))? == 0 {
                return self.named(Err(ErrorKind::UnexpectedEof.into()));
            }
        }
        Ok(())
    }

    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.file.as_fd())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{BLOCK, Buffer, FileRange, Format};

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
