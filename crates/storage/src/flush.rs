//! Writes tails to their segment files.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_util::future::try_join_all;
use sortie_host::{BLOCK, Disk, File, Host, Queue, checksum};

use crate::layout::{LOGS, SegmentName, UNEXPLAINED};
use crate::log::{Log, LogGuard, State};
use crate::segment::{Slices, Tail};

/// A tail with this much unwritten makes a write large enough for the disk's full speed.
pub(crate) const WORTH_WRITING: u64 = 1 << 20;
/// From this many files on, one sync of their file system is quicker than a sync of each.
const MANY_FILES: usize = 64;
/// How many threads sync files one by one, which leaves some for other writes.
const SYNCS_AT_ONCE: usize = 4;

/// What to do with the tail of a log's last segment. Earlier segments are always written whole and synced.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Flush {
    /// Write nothing more, but sync what has been written.
    SyncOnly,
    /// Write whole blocks, which need no page cache. The rest stays in memory and in the journal.
    Blocks,
    SyncedBlocks,
    Everything,
}

/// Work on one segment's file.
pub(crate) struct Write {
    name: SegmentName,
    position: u64,
    bytes: Slices,
    pub end: u64,
    sync: bool,
    /// The file's name, and its directory's, may not have been synced yet.
    new: bool,
    /// Nothing on disk refers to whatever lies past `end`.
    trim: bool,
}

/// A sync that was left out of a [`Write`], to be made together with other logs'.
pub(crate) struct Owed {
    log: Arc<Log>,
    name: SegmentName,
    end: u64,
    new: bool,
}

impl State {
    pub fn plan(&self, flush: Flush) -> Vec<Write> {
        let writes = self.tails.iter().filter_map(|tail| {
            let segment = self.contents.segment(tail.generation).expect("a tail goes with its segment");
            let flush = if self.is_active(tail.generation) { flush } else { Flush::Everything };
            Write::plan(self.contents.name_of(segment), tail, flush, !segment.cut)
        });
        writes.collect()
    }
}

impl Write {
    /// `may_trim` if no manifest can refer to bytes past the tail's end.
    pub fn plan(name: SegmentName, tail: &Tail, flush: Flush, may_trim: bool) -> Option<Self> {
        let end = match flush {
            Flush::SyncOnly => tail.written,
            Flush::Blocks | Flush::SyncedBlocks => tail.written.max(tail.blocks_end()),
            Flush::Everything => tail.size,
        };
        // Part of a block goes through the page cache, and only a sync on the same open file is sure to report
        // that its write failed.
        let sync = flush != Flush::Blocks || !tail.written.is_multiple_of(BLOCK as u64);
        (end > if flush == Flush::Blocks { tail.written } else { tail.synced }).then(|| Write {
            name,
            position: tail.written,
            bytes: tail.slices(tail.written..end),
            end,
            sync,
            new: tail.synced == 0,
            trim: flush == Flush::Everything && may_trim,
        })
    }

    pub fn generation(&self) -> u64 {
        self.name.generation
    }

    /// Leaves the sync out, if the write cannot fail unnoticed without it.
    pub fn defer_sync(&mut self, log: &Arc<Log>) -> Option<Owed> {
        let is_direct = [self.position, self.end].iter().all(|at| at.is_multiple_of(BLOCK as u64)) && !self.trim;
        self.sync &= !is_direct;
        is_direct.then(|| Owed { log: log.clone(), name: self.name, end: self.end, new: self.new })
    }

    pub fn run(&self, disk: &dyn Disk) -> io::Result<()> {
        let (dir, path) = (self.name.log.dir(), self.name.data());
        let file = match disk.open(&path) {
            // Unless it is new, it was lost. That is damage, which a read will find and a repair put right.
            Err(error) if error.kind() == ErrorKind::NotFound => {
                disk.create_dir(&dir).and_then(|()| disk.open_or_create(&path))
            }
            file => file,
        }?;
        file.write_uncached(self.position, &self.bytes.iter().map(|slice| &slice[..]).collect::<Vec<_>>())?;
        // A crash can leave bytes there that never reached the journal.
        if self.trim && file.size()? > self.end {
            file.set_size(self.end)?;
        }
        if self.sync { sync(disk, &*file, &self.name, self.new) } else { Ok(()) }
    }
}

fn sync(disk: &dyn Disk, file: &dyn File, name: &SegmentName, new: bool) -> io::Result<()> {
    file.sync()?;
    if new {
        let dir = name.log.dir();
        disk.sync_dir(&dir)?;
        disk.sync_dir(LOGS)?;
    }
    Ok(())
}

impl Log {
    pub(crate) async fn flush(self: &Arc<Self>, flush: Flush) {
        let _files = self.files.lock().await;
        let writes = self.lock().state.plan(flush);
        self.shared.or_halt(self.write(writes).await).await;
    }

    /// The caller has held `files` since it planned the writes.
    pub(crate) async fn write(self: &Arc<Self>, mut writes: Vec<Write>) -> io::Result<()> {
        writes.retain(|write| write.sync || write.end > write.position);
        if writes.is_empty() {
            return Ok(());
        }
        let run = move |disk: &dyn Disk| writes.iter().try_for_each(|write| write.run(disk)).map(|()| writes);
        let writes = self.shared.host.blocking(Queue::Write, run).await?;
        let state = &mut self.lock().state;
        for write in writes {
            if let Some(tail) = state.tail_mut(write.generation()) {
                self.shared.checkpoints.note_written(write.end - write.position);
                tail.written = write.end.min(tail.size);
                tail.synced = if write.sync { tail.written } else { tail.synced };
            }
        }
        state.drop_spent_tails();
        Ok(())
    }

    /// Like [`Log::remove`], but keeps the records in a directory that only an operator deletes, and returns its path.
    pub async fn set_aside(self: &Arc<Self>) -> String {
        self.flush(Flush::Everything).await;
        // Now the manifest carries none of its bytes, so a crash after the move leaves nothing to write there.
        self.shared.checkpoints.next().await;
        let from = self.lock().state.contents.name().dir();
        let to = format!("{}.{:x}", from.replacen(LOGS, UNEXPLAINED, 1), self.shared.host.random());
        let target = to.clone();
        let moved = self.shared.host.blocking(Queue::Write, move |disk| {
            disk.create_dir(UNEXPLAINED)?;
            match disk.rename(&from, &target) {
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                moved => {
                    moved.and_then(|()| [UNEXPLAINED, "", LOGS].into_iter().try_for_each(|dir| disk.sync_dir(dir)))
                }
            }
        });
        self.shared.or_halt(moved.await).await;
        self.remove();
        to
    }
}

pub(crate) async fn settle(host: &Host, owed: Vec<Owed>) -> io::Result<()> {
    if owed.len() < MANY_FILES || !host.blocking(Queue::Write, |disk| disk.sync_whole(LOGS)).await? {
        let shares = owed.chunks(owed.len().div_ceil(SYNCS_AT_ONCE).max(1)).map(|share| {
            let share = Vec::from_iter(share.iter().map(|owed| (owed.name, owed.new)));
            host.blocking(Queue::Write, move |disk| {
                share.iter().try_for_each(|(name, new)| match disk.open(&name.data()) {
                    // It was lost, which a read will find.
                    Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
                    file => sync(disk, &*file?, name, *new),
                })
            })
        });
        try_join_all(shares).await?;
    }
    for Owed { log, name, end, .. } in owed {
        let state = &mut log.lock().state;
        if let Some(tail) = state.tail_mut(name.generation) {
            tail.synced = tail.synced.max(end.min(tail.written));
        }
        state.drop_spent_tails();
    }
    Ok(())
}

/// Syncs a log's pending bytes in its segment, and then lets the journal record only where they are.
pub(crate) fn bypass(log: &Arc<Log>) {
    tracing::debug!("partition {} bypasses the journal", log.partition());
    let (host, log) = (&log.shared.host, log.clone());
    let task = host.spawn(async move {
        log.flush(Flush::SyncedBlocks).await;
        log.lock().end_bypass();
    });
    task.detach();
}

/// True from somewhere between a half and the whole of [`WORTH_WRITING`] on. Logs that fill at the same pace would
/// otherwise all be written at the same moment, and the journal would wait behind them.
fn is_worth_writing(tail: &Tail) -> bool {
    let scatter = || u64::from(checksum([tail.generation, tail.written].map(u64::to_le_bytes).as_flattened()));
    let half = WORTH_WRITING / 2;
    (tail.size - tail.written).checked_sub(half).is_some_and(|beyond| beyond >= scatter() % half)
}

/// Starts writing if the log has a large tail or a finished segment.
pub(crate) fn if_due(mut guard: LogGuard<'_>) {
    let state = &mut *guard.state;
    let due = |tail: &Tail| is_worth_writing(tail) || (tail.synced < tail.size && !state.is_active(tail.generation));
    if state.flushing || !state.tails.iter().any(due) {
        return;
    }
    state.flushing = true;
    let (host, log) = (&guard.log.shared.host, guard.log.clone());
    drop(guard);
    let task = host.spawn(async move {
        log.flush(Flush::Blocks).await;
        log.lock().state.flushing = false;
    });
    task.detach();
}
