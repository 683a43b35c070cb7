//! Moves entries from memory to files, and makes a file anew from the log when it is lost or damaged.

use std::io;
use std::sync::Arc;

use sortie_host::{Disk, Queue};

use super::{Aborted, Part, file, first_bad_slot};
use crate::checkpoint::Garbage;
use crate::log::{Change, Log, LogGuard};

/// With this many entries in memory, the oldest go to a file. The newest few stay, for readers at the end.
pub(super) const MOST_RECENT: usize = 128;
const KEPT: usize = 32;
/// Bounds what a read costs while one transaction spans a great many others.
const MOST_IN_PART: u32 = 32 << 10;

/// Starts writing if the log has too many entries in memory.
pub(crate) fn if_due(log: &mut LogGuard) {
    if log.has_surplus() && !std::mem::replace(&mut log.state.indexing, true) {
        let (host, log) = (&log.log.shared.host, log.log.clone());
        host.spawn(async move { log.shared.or_halt(log.index_aborts().await).await }).detach();
    }
}

impl LogGuard<'_> {
    fn has_surplus(&self) -> bool {
        self.state.contents.aborts().is_some_and(|aborts| aborts.recent.len() >= MOST_RECENT)
    }

    /// The oldest entries in memory that belong in one part, and that part with them.
    fn next_to_index(&self) -> Option<(Part, Vec<Aborted>)> {
        let contents = &self.state.contents;
        let aborts = contents.aborts().filter(|_| self.has_surplus())?;
        let due = &aborts.recent[..aborts.recent.len() - KEPT];
        let first = due[0].marker;
        let segment = contents.segment_holding(first).map_or(first..first + 1, |segment| segment.base..segment.end);
        let last = aborts.parts.last().filter(|it| !it.sealed && it.count < MOST_IN_PART && it.base >= segment.start);
        let part = last.copied().unwrap_or_else(|| Part::new(self.log.shared.new_number(), first));
        let entries = due.iter().take_while(|entry| entry.marker < segment.end);
        let entries = Vec::from_iter(entries.take((MOST_IN_PART - part.count) as usize).copied());
        Some((entries.iter().fold(part, Part::with), entries))
    }
}

impl Log {
    pub(crate) async fn index_aborts(self: &Arc<Self>) -> io::Result<()> {
        loop {
            let _files = self.files.lock().await;
            let (part, entries, last, rollbacks) = {
                let mut log = self.lock();
                let Some((part, entries)) = log.next_to_index() else {
                    log.state.indexing = false;
                    return Ok(());
                };
                (part, entries, log.state.contents.parts().last().copied(), log.state.rollbacks)
            };
            let stands =
                |log: &LogGuard| log.state.rollbacks == rollbacks && log.state.contents.parts().last() == last.as_ref();
            self.store(part, entries, stands).await?;
        }
    }

    /// Writes the part's last `entries`, and then makes it known if it still `stands`. The caller holds `files`.
    async fn store(
        self: &Arc<Self>,
        part: Part,
        entries: Vec<Aborted>,
        stands: impl Fn(&LogGuard) -> bool,
    ) -> io::Result<()> {
        let name = self.lock().state.contents.name();
        if name.number == 0 {
            return Ok(());
        }
        let write = move |disk: &dyn Disk| file::write(disk, &name.dir(), &part, &entries);
        let written = self.shared.host.blocking(Queue::Write, write).await;
        let mut log = self.lock();
        if written.is_ok() && log.state.contents.number == name.number && stands(&log) {
            log.record(Change::Indexed(part));
        } else if !log.has_part(&part) {
            self.shared.checkpoints.discard(self, Garbage::Path(part.path(&name.dir())));
        }
        written
    }

    /// Goes on if the caller gives up, since it may take longer than a client waits.
    pub(super) async fn rebuild(self: &Arc<Self>, part: Part, cause: io::Error) -> io::Result<()> {
        let (log, (done, outcome)) = (self.clone(), tokio::sync::oneshot::channel());
        self.shared.host.spawn(async move { _ = done.send(log.replace_part(part.generation, cause).await) }).detach();
        outcome.await.unwrap_or_else(|ended| Err(io::Error::other(ended)))
    }

    async fn replace_part(self: &Arc<Self>, generation: u64, cause: io::Error) -> io::Result<()> {
        let _turn = self.shared.rebuilding.lock().await;
        let (old, path) = {
            let mut log = self.lock();
            let contents = &log.state.contents;
            let Some(&part) = contents.parts().iter().find(|part| part.generation == generation) else { return Ok(()) };
            let (sealed, path) = (Part { sealed: true, ..part }, part.path(&contents.name().dir()));
            if sealed != part {
                log.record(Change::Indexed(sealed));
            }
            (sealed, path)
        };
        let mut entries = self.retrace(old.reach..old.end).await?.into_aborted();
        entries.retain(|entry| entry.marker >= old.base);
        let empty = Part { end: old.end, sealed: true, ..Part::new(self.shared.new_number(), old.base) };
        let _files = self.files.lock().await;
        let stands = |log: &LogGuard| log.state.contents.parts().contains(&old);
        self.store(entries.iter().fold(empty, Part::with), entries, stands).await?;
        tracing::warn!("rebuilt {path} from the log, as it could not be read: {cause}");
        Ok(())
    }

    /// Rebuilds the part if any of it is damaged.
    pub(crate) async fn scrub_part(self: &Arc<Self>, part: Part) {
        let path = part.path(&self.lock().state.contents.name().dir());
        let check = move |disk: &dyn Disk| match first_bad_slot(&*disk.open(&path)?, &part)? {
            Some(slot) => Err(crate::manifest::damaged(format!("slot {slot} is damaged"))),
            None => Ok(()),
        };
        if let Err(cause) = self.shared.host.blocking(Queue::Background, check).await {
            // A segment that cannot be read is noted as damage, and the next reader tries again.
            _ = self.rebuild(part, cause).await;
        }
    }
}
