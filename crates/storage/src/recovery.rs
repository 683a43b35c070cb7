//! Start-up: the manifest, plus the journal's rounds since. It reads no segment and overwrites nothing, so
//! its time does not depend on how much is stored, and a crash in the middle of it is harmless.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use sortie_host::{BLOCK, Disk, Host, Queue};

use crate::aborts::Part;
use crate::checkpoint::Checkpoints;
use crate::journal::{self, Body, EMPTY_SIZE, End, Entry, Journal, Outbox, Ring};
use crate::layout::{JOURNAL, LOGS, MANIFEST, number_in};
use crate::log::{Change, Contents, LARGEST, Log, Segment};
use crate::manifest::{self, Head, LastStop, Snapshot, damaged, take_part};
use crate::memory::Memory;
use crate::segment::Tail;
use crate::{Options, Shared};

/// After a crash, numbering skips ahead by this much: files may carry numbers that never reached the journal.
const NUMBER_GAP: u64 = 10_000_000;

pub(crate) async fn recover(host: &Host, options: Options) -> io::Result<Arc<Shared>> {
    let (salt, own) = (host.random(), host.clone());
    let recover = move |disk: &dyn Disk| {
        let shared = read(own, disk, options, salt)?;
        journal::prepare(&*disk.open(JOURNAL)?).map(|()| shared)
    };
    host.blocking(Queue::Write, recover).await
}

pub(crate) fn read(host: Host, disk: &dyn Disk, options: Options, salt: u64) -> io::Result<Arc<Shared>> {
    let capacity = options.journal_bytes.next_multiple_of(BLOCK as u64);
    let manifest = manifest::load(disk)?;
    let mut snapshots = manifest.as_deref().unwrap_or_default();
    let head = match manifest {
        Some(_) => take_part(&mut snapshots).and_then(Head::checked)?,
        None => {
            create(disk)?;
            Head {
                stop: LastStop::DataLost,
                closed: true,
                ring: Ring { salt, life: 0, capacity },
                cursor: 0,
                next_number: 1,
            }
        }
    };
    let file = disk.open(JOURNAL).map_err(|error| match error.kind() {
        ErrorKind::NotFound => damaged(format!("{JOURNAL} is missing")),
        _ => error,
    })?;
    let shared = Arc::new(Shared {
        logs: Default::default(),
        next_number: head.next_number.into(),
        journal: Journal::new(
            Ring { life: head.ring.life + 1, capacity, ..head.ring },
            options.most_journal_bytes,
            file.clone(),
        ),
        memory: Memory::new(&host, options),
        checkpoints: Checkpoints::new(head.stop),
        clock: crate::clock::Clock::new(&host),
        damage_found: Default::default(),
        rebuilding: Default::default(),
        host,
    });

    let mut logs = BTreeMap::new();
    while !snapshots.is_empty() {
        let snapshot: Snapshot = take_part(&mut snapshots)?;
        logs.insert(snapshot.contents.number, restore(&shared, snapshot)?);
    }
    if head.closed {
        head.ring.check_unused(&*file)?;
    } else {
        let end = head.ring.replay(&*file, head.cursor, |round| replay(&shared, &head, &mut logs, round))?;
        logs.values().try_for_each(|log| log.lock().state.contents.check())?;
        if end == End::Torn {
            tracing::debug!("the journal ends in a torn round");
            *shared.checkpoints.last_stop.lock() = Some(head.stop.max(LastStop::CrashWithTornRound));
        }
        let next_number = shared.next_number.load(Relaxed).next_multiple_of(NUMBER_GAP) + NUMBER_GAP;
        shared.next_number.store(next_number, Relaxed);
    }

    // A removal is not journaled, so a replica that was removed and made again can come back twice.
    let newest: BTreeMap<_, _> = logs.iter().map(|(&number, log)| (log.partition(), number)).collect();
    logs.retain(|number, log| {
        let mut guard = log.lock();
        guard.state.outbox = Outbox::new(&guard.state.contents);
        let keep = newest[&log.partition()] == *number;
        if !keep {
            guard.discard();
        }
        keep
    });
    *shared.logs.lock() = logs;
    Ok(shared)
}

fn create(disk: &dyn Disk) -> io::Result<()> {
    let names = disk.list("")?;
    let has = |name| names.iter().any(|found| found == name);
    if has("meta.properties") {
        return Err(io::Error::other("it holds Apache Kafka's data, which Sortie cannot open"));
    }
    if has(LOGS) && !has(JOURNAL) && disk.list(LOGS)?.iter().any(|name| number_in(name).is_none()) {
        return Err(io::Error::other(format!("its folder {LOGS} holds another program's files")));
    }
    disk.create_dir(LOGS)?;
    let journal = disk.open_or_create(JOURNAL)?;
    if journal.size()? > EMPTY_SIZE || !disk.list(LOGS)?.is_empty() {
        return Err(damaged(format!("{MANIFEST} is missing")));
    }
    journal.sync()?;
    disk.sync_dir("")
}

fn restore(shared: &Arc<Shared>, Snapshot { contents, carried }: Snapshot) -> io::Result<Arc<Log>> {
    contents.check()?;
    let last = contents.segments.back().copied();
    let log = Log::holding(shared, contents);
    if !carried.is_empty() {
        let tail = last.and_then(|last| Some(Tail::new(last.generation, last.size.checked_sub(carried.len() as u64)?)));
        let mut guard = log.lock();
        guard.state.tails.push_back(tail.ok_or_else(|| damaged("the manifest carries more than a segment holds"))?);
        guard.add_bytes(carried, 0);
    }
    Ok(log)
}

fn replay(shared: &Arc<Shared>, head: &Head, logs: &mut BTreeMap<u64, Arc<Log>>, mut round: &[u8]) -> io::Result<()> {
    while !round.is_empty() {
        let (entry, attached) = Entry::take(&mut round)?;
        match entry.body {
            Body::Change(Change::Create(partition)) if entry.log >= head.next_number => {
                logs.insert(
                    entry.log,
                    Log::holding(shared, Contents { number: entry.log, ..Contents::new(partition) }),
                );
                shared.next_number.fetch_max(LARGEST.min(entry.log) + 1, Relaxed);
            }
            Body::Change(
                Change::Roll { generation }
                | Change::Replace(Segment { generation, .. })
                | Change::Indexed(Part { generation, .. }),
            ) => {
                shared.next_number.fetch_max(LARGEST.min(generation) + 1, Relaxed);
            }
            _ => {}
        }
        // An unknown log was removed before the manifest was written.
        if let Some(log) = logs.get(&entry.log) {
            log.lock().replay(&entry, attached)?;
        }
    }
    Ok(())
}
