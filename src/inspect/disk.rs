//! A data directory that is opened only for reading, so that nothing above it can change it.
#![allow(clippy::disallowed_types, reason = "this is a disk")]

use std::fs::{self, TryLockError};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, bail};
use sortie_host::{Disk, File};

pub struct ReadOnly(PathBuf);

impl ReadOnly {
    pub fn new(root: &Path) -> Result<Self> {
        let (disk, dir) = (Self(root.into()), root.display());
        let is_data = |dir: &Path| ["manifest", "identity", "raft/log"].iter().any(|name| dir.join(name).is_file());
        fs::read_dir(root).with_context(|| format!("cannot read the directory {dir}"))?;
        if is_data(root) {
            return Ok(disk);
        }
        let nearby = disk.list("")?.into_iter().map(|name| root.join(name));
        match nearby.chain(root.ancestors().map(PathBuf::from)).find(|dir| dir != Path::new("") && is_data(dir)) {
            Some(meant) => bail!("{dir} is not a Sortie node's data directory, but {} is", meant.display()),
            None => bail!("{dir} is not a Sortie node's data directory: it has no manifest, identity or raft/log"),
        }
    }

    /// The lock is let go at once, so as not to keep a node from starting.
    pub fn is_in_use(&self) -> bool {
        fs::File::open(&self.0).is_ok_and(|dir| matches!(dir.try_lock_shared(), Err(TryLockError::WouldBlock)))
    }
}

impl Disk for ReadOnly {
    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(Arc::new(ReadOnlyFile { file: named(path, fs::File::open(self.0.join(path)))?, path: path.into() }))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        let entries = named(dir, fs::read_dir(self.0.join(dir)))?;
        let names = entries.map(|entry| Ok(named(dir, entry)?.file_name().to_string_lossy().into_owned()));
        let mut names = names.collect::<io::Result<Vec<_>>>()?;
        names.sort();
        Ok(names)
    }

    fn lock(&self) -> io::Result<()> {
        refuse()
    }

    fn open_or_create(&self, _: &str) -> io::Result<Arc<dyn File>> {
        refuse()
    }

    fn create_dir(&self, _: &str) -> io::Result<()> {
        refuse()
    }

    fn rename(&self, _: &str, _: &str) -> io::Result<()> {
        refuse()
    }

    fn remove(&self, _: &str) -> io::Result<()> {
        refuse()
    }

    fn sync_dir(&self, _: &str) -> io::Result<()> {
        refuse()
    }
}

struct ReadOnlyFile {
    file: fs::File,
    path: String,
}

impl File for ReadOnlyFile {
    fn size(&self) -> io::Result<u64> {
        Ok(named(&self.path, self.file.metadata())?.len())
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        named(&self.path, self.file.read_exact_at(bytes, position))
    }

    fn write_at(&self, _: u64, _: &[u8]) -> io::Result<()> {
        refuse()
    }

    fn set_size(&self, _: u64) -> io::Result<()> {
        refuse()
    }

    fn sync(&self) -> io::Result<()> {
        refuse()
    }
}

fn named<T>(path: &str, result: io::Result<T>) -> io::Result<T> {
    result.map_err(|error| io::Error::new(error.kind(), format!("{path} cannot be read: {error}")))
}

fn refuse<T>() -> io::Result<T> {
    Err(ErrorKind::ReadOnlyFilesystem.into())
}
