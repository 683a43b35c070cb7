//! Directories, whose entries survive a power cut for certain only once they are synced.

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::sync::Arc;

use fastrand::Rng;
use parking_lot::Mutex;

use super::{Inode, Luck};

const ROOT: usize = 0;

pub(super) struct Tree {
    directories: Vec<Directory>,
    /// Oldest first. The edits of one change, such as a rename, reach the disk together or not at all.
    unsynced: Vec<Vec<Edit>>,
}

#[derive(Default)]
struct Directory {
    cached: BTreeMap<String, Entry>,
    durable: BTreeMap<String, Entry>,
}

#[derive(Clone)]
enum Entry {
    Directory(usize),
    File(Arc<Mutex<Inode>>),
}

struct Edit {
    directory: usize,
    name: String,
    entry: Option<Entry>,
}

impl Edit {
    fn new((directory, name): (usize, &str), entry: Option<Entry>) -> Self {
        Self { directory, name: name.to_owned(), entry }
    }

    fn apply(&self, entries: &mut BTreeMap<String, Entry>) {
        match &self.entry {
            Some(entry) => entries.insert(self.name.clone(), entry.clone()),
            None => entries.remove(&self.name),
        };
    }
}

impl Tree {
    pub(super) fn new() -> Self {
        Self { directories: vec![Directory::default()], unsynced: Vec::new() }
    }

    pub(super) fn file(&self, path: &str) -> Result<Arc<Mutex<Inode>>, ErrorKind> {
        match self.entry(self.place(path)?)? {
            Entry::File(inode) => Ok(inode),
            Entry::Directory(_) => Err(ErrorKind::IsADirectory),
        }
    }

    pub(super) fn file_or_create(&mut self, path: &str) -> Result<Arc<Mutex<Inode>>, ErrorKind> {
        let place = self.place(path)?;
        if self.entry(place).is_err() {
            self.change(vec![Edit::new(place, Some(Entry::File(Arc::default())))]);
        }
        self.file(path)
    }

    pub(super) fn create_dir(&mut self, path: &str) -> Result<(), ErrorKind> {
        let mut parent = ROOT;
        for name in parts(path) {
            if self.entry((parent, name)).is_err() {
                self.directories.push(Directory::default());
                self.change(vec![Edit::new((parent, name), Some(Entry::Directory(self.directories.len() - 1)))]);
            }
            parent = self.subdirectory(parent, name)?;
        }
        Ok(())
    }

    pub(super) fn list(&self, path: &str) -> Result<Vec<String>, ErrorKind> {
        Ok(self.directories[self.directory(path)?].cached.keys().cloned().collect())
    }

    pub(super) fn rename(&mut self, from: &str, to: &str) -> Result<(), ErrorKind> {
        let (from, to) = (self.place(from)?, self.place(to)?);
        if matches!(self.entry(to), Ok(Entry::Directory(old)) if !self.directories[old].cached.is_empty()) {
            return Err(ErrorKind::DirectoryNotEmpty);
        }
        self.change(vec![Edit::new(from, None), Edit::new(to, Some(self.entry(from)?))]);
        Ok(())
    }

    pub(super) fn remove(&mut self, path: &str) -> Result<(), ErrorKind> {
        let Some(place) = self.place(path).ok().filter(|&place| self.entry(place).is_ok()) else { return Ok(()) };
        // One by one, so that a power cut can leave part of a directory behind.
        for name in self.list(path).unwrap_or_default() {
            self.remove(&format!("{path}/{name}"))?;
        }
        self.change(vec![Edit::new(place, None)]);
        Ok(())
    }

    pub(super) fn sync_dir(&mut self, path: &str) -> Result<(), ErrorKind> {
        let directory = self.directory(path)?;
        // A move between directories takes with it the earlier changes to the names that it touches.
        let mut synced: Vec<Vec<Edit>> = Vec::new();
        for index in (0..self.unsynced.len()).rev() {
            let needed = |edit: &Edit| {
                edit.directory == directory
                    || synced.iter().flatten().any(|later| later.directory == edit.directory && later.name == edit.name)
            };
            if self.unsynced[index].iter().any(needed) {
                synced.push(self.unsynced.remove(index));
            }
        }
        synced.iter().rev().for_each(|change| self.make_durable(change));
        Ok(())
    }

    pub(super) fn lose_power(&mut self, rng: &mut Rng) {
        let mut luck = Luck::draw(rng, self.unsynced.len());
        for change in std::mem::take(&mut self.unsynced) {
            if luck.next_survives(rng) {
                self.make_durable(&change);
            }
        }
        for directory in &mut self.directories {
            directory.cached.clone_from(&directory.durable);
            for entry in directory.cached.values() {
                if let Entry::File(inode) = entry {
                    inode.lock().lose_power(rng);
                }
            }
        }
    }

    fn change(&mut self, edits: Vec<Edit>) {
        edits.iter().for_each(|edit| edit.apply(&mut self.directories[edit.directory].cached));
        self.unsynced.push(edits);
    }

    fn make_durable(&mut self, edits: &[Edit]) {
        edits.iter().for_each(|edit| edit.apply(&mut self.directories[edit.directory].durable));
    }

    /// The directory that holds `path`, and its name there.
    fn place<'a>(&self, path: &'a str) -> Result<(usize, &'a str), ErrorKind> {
        let (parent, name) = path.rsplit_once('/').unwrap_or(("", path));
        Ok((self.directory(parent)?, name))
    }

    fn directory(&self, path: &str) -> Result<usize, ErrorKind> {
        parts(path).try_fold(ROOT, |parent, name| self.subdirectory(parent, name))
    }

    fn subdirectory(&self, parent: usize, name: &str) -> Result<usize, ErrorKind> {
        match self.entry((parent, name))? {
            Entry::Directory(directory) => Ok(directory),
            Entry::File(_) => Err(ErrorKind::NotADirectory),
        }
    }

    fn entry(&self, (directory, name): (usize, &str)) -> Result<Entry, ErrorKind> {
        self.directories[directory].cached.get(name).cloned().ok_or(ErrorKind::NotFound)
    }
}

fn parts(path: &str) -> impl Iterator<Item = &str> {
    path.split('/').filter(|part| !part.is_empty())
}
