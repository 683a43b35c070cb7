//! Removes, in the background, the files that a crash left behind: those whose removal was recorded but not carried
//! out, and those whose creation never reached the journal.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sortie_host::{Disk, Queue};

use crate::Shared;
use crate::layout::{LOGS, number_in};

/// Call this while the logs are just as the manifest on disk has them.
pub(crate) fn start(shared: Arc<Shared>) -> impl Future<Output = ()> {
    let first_new = shared.next_number.load(Relaxed);
    let logs: Vec<_> = shared.logs.lock().values().cloned().collect();
    let mut known = BTreeSet::new();
    for log in logs {
        let contents = &log.lock().state.contents;
        known.insert(contents.number);
        known.extend(contents.segments.iter().map(|segment| segment.generation));
        known.extend(contents.parts().iter().map(|part| part.generation));
    }
    let is_stale =
        move |name: &str| number_in(name).is_some_and(|number| number < first_new && !known.contains(&number));
    async move {
        if let Err(error) = shared.host.blocking(Queue::Write, move |disk| sweep(disk, is_stale)).await {
            tracing::warn!("cannot remove leftover files: {error}");
        }
    }
}

fn sweep(disk: &dyn Disk, is_stale: impl Fn(&str) -> bool) -> io::Result<()> {
    for name in disk.list(LOGS)? {
        let dir = format!("{LOGS}/{name}");
        if is_stale(&name) {
            disk.remove(&dir)?;
        } else {
            // The log may have been deleted since the listing.
            for file in disk.list(&dir).unwrap_or_default().iter().filter(|file| is_stale(file)) {
                disk.remove(&format!("{dir}/{file}"))?;
            }
        }
    }
    Ok(())
}
