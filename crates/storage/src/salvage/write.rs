//! Turns merged batches into segments of an open storage.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, FileRange, Queue};
use sortie_protocol::{Offset, Timestamp};

use super::remains::{Remains, open_if_any};
use crate::Storage;
use crate::cleaner::Compacted;
use crate::flush::WORTH_WRITING;
use crate::journal::Outbox;
use crate::layout::{DAMAGED, LOGS};
use crate::log::{Contents, Log, Mark, Segment};
use crate::segment::Output;

/// Replaces a damaged segment. Returns the directory that keeps a copy of its file, if it had one.
pub(super) async fn segment(
    log: &Arc<Log>,
    segment: Segment,
    remains: Arc<Remains>,
    lost: Vec<Range<Offset>>,
) -> io::Result<Option<String>> {
    let name = {
        let mut log = log.lock();
        if log.state.is_active(segment.generation) {
            log.seal();
        }
        log.state.contents.name_of(&segment)
    };
    let mut output = Output::new(log, name.log, &segment, &segment);
    let write = move |disk: &dyn Disk| {
        remains.merge_with_markers(disk, &lost, &mut |header, bytes, _| output.push(disk, header, bytes))?;
        io::Result::Ok((output.finish(disk)?, keep_copy(disk, &name.data())?))
    };
    let (output, kept) = log.shared.host.blocking(Queue::Write, write).await?;
    output.install(&mut log.lock());
    Ok(kept)
}

/// A move would leave the manifest without the file, if a crash followed.
fn keep_copy(disk: &dyn Disk, path: &str) -> io::Result<Option<String>> {
    let Some(file) = open_if_any(disk, path)? else { return Ok(None) };
    let dir = format!("{DAMAGED}/segments");
    disk.create_dir(&dir)?;
    let (copy, size) =
        (disk.open_or_create(&format!("{dir}/{}", path[LOGS.len() + 1..].replace('/', ".")))?, file.size()?);
    for position in (0..size).step_by(WORTH_WRITING as usize) {
        let part = FileRange { file: file.clone(), range: position..size.min(position + WORTH_WRITING) };
        copy.write_at(position, &part.read()?)?;
    }
    copy.sync()?;
    [&dir, DAMAGED, ""].into_iter().try_for_each(|dir| disk.sync_dir(dir))?;
    Ok(Some(dir))
}

/// Makes a log, which the next checkpoint stores. The journal never hears of its creation, so a crash before then leaves only
/// files for the sweep.
pub(super) async fn log(storage: &Storage, remains: Arc<Remains>, lost: Vec<Range<Offset>>) -> io::Result<()> {
    let (shared, partition) = (&storage.shared, remains.log.partition);
    let log = Log::holding(shared, Contents { number: shared.new_number(), ..Contents::new(partition) });
    let (own, now) = (log.clone(), Timestamp(shared.host.wall_ms()));
    let contents = shared.host.blocking(Queue::Write, move |disk| fill(disk, &own, &remains, &lost, now)).await?;
    let (number, has_transactions) = (contents.number, contents.producers.transactions().is_some());
    log.lock().state.contents = contents;
    let retraced = if has_transactions { Some(log.retrace_all().await?) } else { None };
    // Part of a refill, which may have what the salvage lost.
    if let Some(shorter) = storage.logs().into_iter().find(|log| log.partition() == partition) {
        shorter.set_aside().await;
    }
    {
        let state = &mut log.lock().state;
        retraced.inspect(|change| _ = state.contents.apply(change));
        state.outbox = Outbox::new(&state.contents);
    }
    shared.logs.lock().insert(number, log.clone());
    log.index_aborts().await
}

fn fill(
    disk: &dyn Disk,
    log: &Arc<Log>,
    remains: &Remains,
    lost: &[Range<Offset>],
    now: Timestamp,
) -> io::Result<Contents> {
    let mut contents = log.lock().state.contents.clone();
    let known = remains.log.contents.as_deref().unwrap_or(&contents).clone();
    Contents { epochs: contents.epochs, producers: contents.producers, marks: contents.marks, .. } = known;
    let (mut output, mut first_new) = (None::<Output>, None);
    let merged = remains.merge_with_markers(disk, lost, &mut |header, bytes, is_new_file| {
        if let Some(full) = output.take_if(|_| is_new_file) {
            contents.segments.push_back(full.finish(disk)?.keep());
        }
        let empty = Segment::new(contents.segments.back().map_or(header.base_offset, |last| last.end), 0, now);
        output.get_or_insert_with(|| Output::new(log, contents.name(), &empty, &empty)).push(disk, header, bytes)?;
        if header.is_transactional() {
            contents.producers.expect_transactions();
        }
        if header.base_offset >= known.end {
            first_new.get_or_insert(header.base_offset);
            contents.epochs.note(header.leader_epoch, header.base_offset);
            contents.producers.note(header, now);
        }
        Ok(())
    })?;
    if let Some(last) = output {
        contents.segments.push_back(last.finish(disk)?.keep());
    }
    if let Some(offset) = first_new {
        contents.marks.add(Mark { offset, time: now });
    }
    // A producer whose batches were all deleted or lost must be able to go on (P3).
    if let Some(last) = contents.producers.summaries().map(|producer| producer.id).max() {
        contents.producers.forget_up_to(last);
    }
    let Range { start, end } = merged.offsets;
    contents.epochs.trim(start);
    contents.marks.trim(start);
    let high_watermark = known.high_watermark.clamp(start, end);
    Ok(Contents { start, end, high_watermark, compacted: Compacted::new(start), ..contents })
}
