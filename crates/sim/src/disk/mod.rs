//! A disk in memory that promises no more than POSIX does.

mod inode;
mod tree;

use std::io::{self, ErrorKind};
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;
use sortie_host::{Disk, File, Space};

use self::inode::Inode;
use self::tree::Tree;
use crate::Machine;
use crate::process::{Died, Process};

/// A fault that strikes at one operation, even in the middle of a piece of blocking work.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskFault {
    /// The process is killed before a write, a sync or a change to a directory.
    Kill,
    /// The power fails at such a moment.
    PowerCut,
    /// A write stores half its bytes and reports a full disk.
    FailWrite,
    /// A file's sync reports an I/O error. As on Linux, what it should have saved stays readable from the cache, and
    /// no later sync saves it.
    FailSync,
}

pub(crate) struct Drive {
    tree: Tree,
    rng: Rng,
    locked: bool,
    planted: Option<Planted>,
    /// By how many bytes files can still grow.
    pub(crate) room: Option<u64>,
}

struct Planted {
    fault: DiskFault,
    path: String,
    skip: u32,
}

impl Drive {
    pub(crate) fn new(rng: Rng) -> Self {
        Self { tree: Tree::new(), rng, locked: false, planted: None, room: None }
    }

    pub(crate) fn lose_power(&mut self) {
        self.tree.lose_power(&mut self.rng);
    }

    pub(crate) fn wipe(&mut self) {
        self.tree = Tree::new();
    }

    pub(crate) fn unlock(&mut self) {
        self.locked = false;
    }

    pub(crate) fn plant(&mut self, fault: DiskFault, path: &str, skip: u32) {
        self.planted = Some(Planted { fault, path: path.to_owned(), skip });
    }

    pub(crate) fn defuse(&mut self) -> bool {
        self.planted.take().is_some()
    }

    pub(crate) fn files(&self) -> Vec<(String, u64)> {
        let (mut files, mut unvisited) = (Vec::new(), self.tree.list("").unwrap_or_default());
        while let Some(path) = unvisited.pop() {
            match self.tree.file(&path) {
                Ok(inode) => files.push((path, inode.lock().contents().len() as u64)),
                Err(_) => unvisited.extend(self.tree.list(&path).iter().flatten().map(|name| format!("{path}/{name}"))),
            }
        }
        files
    }

    pub(crate) fn flip_bit(&mut self, path: &str, bit: u64) {
        self.tree.file(path).expect("the file exists").lock().flip_bit(bit as usize);
    }

    /// How many of a write's bytes there is room for, if the first `inside` of them overwrite others.
    fn allot(&mut self, bytes: usize, inside: u64) -> usize {
        let Some(room) = &mut self.room else { return bytes };
        let allotted = (bytes as u64).min(inside + *room);
        *room -= allotted.saturating_sub(inside);
        allotted as usize
    }

    fn fault_due(&mut self, failure: Option<DiskFault>, path: &str) -> Option<DiskFault> {
        let planted = self.planted.as_mut().filter(|planted| path.contains(&planted.path))?;
        if !matches!(planted.fault, DiskFault::Kill | DiskFault::PowerCut) && Some(planted.fault) != failure {
            return None;
        }
        if planted.skip > 0 {
            planted.skip -= 1;
            return None;
        }
        self.planted.take().map(|planted| planted.fault)
    }
}

/// Decides which of a series of unsynced changes reached the disk before the power failed.
enum Luck {
    /// Each by itself, with this chance in a hundred.
    Scattered(u32),
    /// This many of the first.
    InOrder(usize),
}

impl Luck {
    fn draw(rng: &mut Rng, changes: usize) -> Self {
        match rng.u32(..6) {
            0 | 1 => Self::InOrder(0),
            2 => Self::InOrder(changes),
            3 => Self::InOrder(rng.usize(..=changes)),
            4 => Self::Scattered(50),
            _ => Self::Scattered(90),
        }
    }

    fn next_survives(&mut self, rng: &mut Rng) -> bool {
        match self {
            Self::Scattered(chance) => rng.u32(..100) < *chance,
            Self::InOrder(left) => std::mem::replace(left, left.saturating_sub(1)) > 0,
        }
    }
}

/// A machine's disk as one process sees it, which is not at all once that process has ended.
#[derive(Clone)]
pub(crate) struct Mount {
    machine: Machine,
    process: Option<Arc<Process>>,
}

impl Mount {
    pub(crate) fn for_process(machine: &Machine, process: &Arc<Process>) -> Self {
        Self { machine: machine.clone(), process: Some(process.clone()) }
    }

    pub(crate) fn for_operator(machine: &Machine) -> Self {
        Self { machine: machine.clone(), process: None }
    }

    /// Comes before every operation.
    fn record(&self, name: &str, path: &str, position: u64, bytes: &[u8]) -> io::Result<()> {
        if self.process.as_ref().is_some_and(|process| process.has_ended()) {
            return Err(io::Error::other("the process has ended"));
        }
        self.machine.0.world.recorder().disk_operation(self.machine.index(), name, path, position, bytes);
        Ok(())
    }

    /// Comes before every change. Says whether the change should suffer `failure`, and unwinds if the process dies.
    fn tempt(&self, failure: Option<DiskFault>, path: &str) -> bool {
        let due = self.process.as_ref().and_then(|_| self.machine.0.drive.lock().fault_due(failure, path));
        let Some(fault) = due else { return false };
        tracing::info!("{fault:?} strikes at {path:?}");
        match fault {
            DiskFault::Kill => self.machine.kill(),
            DiskFault::PowerCut => self.machine.cut_power(),
            DiskFault::FailWrite | DiskFault::FailSync => return true,
        }
        std::panic::resume_unwind(Box::new(Died))
    }

    fn look<T>(&self, name: &str, path: &str, look: impl FnOnce(&Tree) -> Result<T, ErrorKind>) -> io::Result<T> {
        self.record(name, path, 0, &[])?;
        look(&self.machine.0.drive.lock().tree).map_err(|kind| naming(path, kind))
    }

    fn edit<T>(&self, name: &str, path: &str, edit: impl FnOnce(&mut Tree) -> Result<T, ErrorKind>) -> io::Result<T> {
        self.record(name, path, 0, &[])?;
        self.tempt(None, path);
        edit(&mut self.machine.0.drive.lock().tree).map_err(|kind| naming(path, kind))
    }

    fn opened(&self, path: &str, inode: Arc<Mutex<Inode>>) -> Arc<dyn File> {
        Arc::new(OpenFile { mount: self.clone(), path: path.to_owned(), inode })
    }
}

fn naming(path: &str, kind: ErrorKind) -> io::Error {
    io::Error::new(kind, format!("{path}: {kind}"))
}

impl Disk for Mount {
    fn lock(&self) -> io::Result<()> {
        self.record("lock", "", 0, &[])?;
        let taken = std::mem::replace(&mut self.machine.0.drive.lock().locked, true);
        if taken { Err(ErrorKind::WouldBlock.into()) } else { Ok(()) }
    }

    fn open(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.opened(path, self.look("open", path, |tree| tree.file(path))?))
    }

    fn open_or_create(&self, path: &str) -> io::Result<Arc<dyn File>> {
        Ok(self.opened(path, self.edit("create", path, |tree| tree.file_or_create(path))?))
    }

    fn create_dir(&self, path: &str) -> io::Result<()> {
        self.edit("create_dir", path, |tree| tree.create_dir(path))
    }

    fn list(&self, dir: &str) -> io::Result<Vec<String>> {
        self.look("list", dir, |tree| tree.list(dir))
    }

    fn rename(&self, from: &str, to: &str) -> io::Result<()> {
        self.edit("rename", from, |tree| tree.rename(from, to))
    }

    fn remove(&self, path: &str) -> io::Result<()> {
        self.edit("remove", path, |tree| tree.remove(path))
    }

    fn sync_dir(&self, dir: &str) -> io::Result<()> {
        self.edit("sync_dir", dir, |tree| tree.sync_dir(dir))
    }

    /// Only a fault fills this disk.
    fn space(&self) -> io::Result<Option<Space>> {
        Ok(Some(Space { total: 1 << 40, available: 1 << 40 }))
    }
}

/// Holds the inode, so it outlives a rename or removal of its path.
struct OpenFile {
    mount: Mount,
    path: String,
    inode: Arc<Mutex<Inode>>,
}

impl File for OpenFile {
    fn size(&self) -> io::Result<u64> {
        self.mount.record("size", &self.path, 0, &[])?;
        Ok(self.inode.lock().contents().len() as u64)
    }

    fn read_at(&self, position: u64, bytes: &mut [u8]) -> io::Result<()> {
        self.mount.record("read", &self.path, position, &[])?;
        if !bytes.is_empty() {
            let (inode, start) = (self.inode.lock(), position as usize);
            let stored = inode.contents().get(start..start + bytes.len());
            bytes.copy_from_slice(stored.ok_or_else(|| naming(&self.path, ErrorKind::UnexpectedEof))?);
        }
        Ok(())
    }

    fn write_at(&self, position: u64, bytes: &[u8]) -> io::Result<()> {
        self.mount.record("write", &self.path, position, bytes)?;
        let fails = self.mount.tempt(Some(DiskFault::FailWrite), &self.path);
        let inside = (self.inode.lock().contents().len() as u64).saturating_sub(position);
        let written = self.mount.machine.0.drive.lock().allot(bytes.len() >> u8::from(fails), inside);
        self.inode.lock().write(position as usize, &bytes[..written]);
        if fails || written < bytes.len() { Err(naming(&self.path, ErrorKind::StorageFull)) } else { Ok(()) }
    }

    fn set_size(&self, size: u64) -> io::Result<()> {
        self.mount.record("set_size", &self.path, size, &[])?;
        self.mount.tempt(None, &self.path);
        self.inode.lock().set_size(size as usize);
        Ok(())
    }

    fn sync(&self) -> io::Result<()> {
        self.mount.record("sync", &self.path, 0, &[])?;
        if self.mount.tempt(Some(DiskFault::FailSync), &self.path) {
            self.inode.lock().forget_unsynced();
            return Err(io::Error::other(format!("{}: input/output error", self.path)));
        }
        self.inode.lock().sync();
        Ok(())
    }
}
