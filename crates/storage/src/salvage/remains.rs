//! Gathers what is left of each log: its part of the manifest, its files, and its entries in the journal. Any of them
//! may be missing, so nothing is replayed. Batches say for themselves where they belong.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;

use sortie_host::{Disk, File, FileRange};
use sortie_protocol::batch::{self, HEADER_LEN, Header};
use sortie_protocol::{LeaderEpoch, Offset, PartitionId};

use crate::inspect::{StoredLog, StoredSegment};
use crate::journal::{Body, Entry, intact_rounds};
use crate::layout::{JOURNAL, LOGS, MANIFEST, list_if_any, number_in};
use crate::log::{Change, Contents};
use crate::manifest::{self, Head, Snapshot};
use crate::quarantine::MOVING;
use crate::segment::Tail;

pub(super) struct Wreck {
    pub logs: BTreeMap<PartitionId, Remains>,
    /// How many batches belong to no known partition.
    pub nameless: usize,
}

pub(super) struct Remains {
    /// Its `contents` are the manifest's, less what the journal truncated. Its segments may overlap.
    pub log: StoredLog,
    pub journaled: Journaled,
    /// Nothing is missing that could have moved its bounds.
    pub is_certain: bool,
}

/// What the journal adds to the manifest.
#[derive(Default)]
pub(super) struct Journaled {
    pub start: Option<Offset>,
    /// Offsets below this have been given out.
    pub end: Offset,
    pub last_epoch: Option<LeaderEpoch>,
    /// In ascending order.
    pub batches: Vec<(Header, Vec<u8>)>,
}

impl Wreck {
    /// Of an incident, or with `""` of the data directory itself, which may be half moved.
    pub fn read(disk: &dyn Disk, dir: &str) -> io::Result<Self> {
        let moved = list_if_any(disk, MOVING)?;
        let path = |name: &str| match dir {
            "" if moved.iter().any(|it| it == name) => format!("{MOVING}/{name}"),
            "" => name.to_owned(),
            dir => format!("{dir}/{name}"),
        };
        let manifest = match open_if_any(disk, &path(MANIFEST))? {
            Some(file) => FileRange { range: 0..file.size()?, file }.read()?,
            None => Vec::new(),
        };
        let (head, snapshots) = manifest::intact_parts(&manifest);
        let mut logs = BTreeMap::new();
        for log in StoredLog::under(disk, &path(LOGS))? {
            logs.extend(log.dir.rsplit('/').next().and_then(number_in).map(|number| (number, log)));
        }
        let mut journaled: BTreeMap<u64, Journaled> = BTreeMap::new();
        for snapshot in snapshots {
            let Contents { partition, number, .. } = snapshot.contents;
            let log = logs.entry(number).or_insert_with(|| StoredLog::without_files(partition));
            journaled.insert(number, adopt(log, snapshot, &path(LOGS), head.as_ref()));
        }

        let journal = open_if_any(disk, &path(JOURNAL))?;
        if let Some(file) = &journal {
            intact_rounds(&**file, head.as_ref().map(|head| head.ring), |mut round| {
                while let Ok((entry, attached)) = Entry::take(&mut round) {
                    if let Body::Change(Change::Create(partition)) = entry.body {
                        logs.entry(entry.log).or_insert_with(|| StoredLog::without_files(partition));
                    }
                    journaled.entry(entry.log).or_default().add(disk, logs.get_mut(&entry.log), &entry, attached);
                }
            })?;
        }
        let head = head.filter(|head| match &journal {
            Some(file) if head.closed => head.ring.check_unused(&**file).is_ok(),
            Some(file) => head.ring.replay(&**file, head.cursor, |_| Ok(())).is_ok(),
            None => head.closed,
        });
        // Of two incarnations, the later stays.
        let logs = BTreeMap::from_iter(logs.into_iter().map(|(number, log)| {
            let is_certain = head.as_ref().is_some_and(|head| log.contents.is_some() || number >= head.next_number);
            (log.partition, Remains { log, journaled: journaled.remove(&number).unwrap_or_default(), is_certain })
        }));
        Ok(Self { logs, nameless: journaled.values().map(|log| log.batches.len()).sum() })
    }
}

pub(super) fn open_if_any(disk: &dyn Disk, path: &str) -> io::Result<Option<Arc<dyn File>>> {
    match disk.open(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        file => file.map(Some),
    }
}

/// Puts the segments as the manifest has them before the files, of which only those stay that may add something.
fn adopt(
    log: &mut StoredLog,
    Snapshot { contents, carried }: Snapshot,
    parent: &str,
    head: Option<&Head>,
) -> Journaled {
    let last = contents.segments.back();
    log.segments.retain(|file| match contents.segment(file.name.generation) {
        Some(known) => Some(known) == last && !known.cut && file.size > known.size,
        None => head.is_none_or(|head| file.name.generation >= head.next_number),
    });
    let known = contents.segments.iter().map(|segment| {
        let carried = if Some(segment) == last { carried } else { &[] };
        let mut tail = Tail::new(segment.generation, segment.size.saturating_sub(carried.len() as u64));
        tail.append(carried, 0, |_, _| {});
        let mut stored = StoredSegment::recovered(contents.name_of(segment), segment, Some(&tail));
        stored.path = stored.path.replacen(LOGS, parent, 1);
        stored
    });
    // The journal may have lost the truncation that made a new file start in the middle of a segment.
    let is_inside = |&base: &Offset| contents.segment_holding(base).is_some_and(|segment| segment.base < base);
    let truncated = log.segments.iter().map(|file| file.base).find(is_inside);
    log.segments.splice(..0, known);
    let (start, end, last_epoch) = (Some(contents.start), contents.end, contents.epochs.last());
    let mut journaled = Journaled { start, end, last_epoch, batches: Vec::new() };
    log.contents = Some(Arc::new(contents));
    if let Some(end) = truncated {
        journaled.cut(Some(log), end);
    }
    journaled
}

impl Remains {
    /// Each segment of a recovered log, as if it were a log by itself.
    pub fn of_each_segment(mut log: StoredLog) -> impl Iterator<Item = Self> {
        std::mem::take(&mut log.segments).into_iter().map(move |segment| {
            let end = segment.end.unwrap_or(segment.base);
            let last_epoch = log.contents.as_ref().and_then(|contents| contents.epochs.at(end + -1));
            let journaled = Journaled { start: Some(segment.base), end, last_epoch, batches: Vec::new() };
            let (segments, contents) = (vec![segment], log.contents.clone());
            let log = StoredLog { segments, contents, dir: log.dir.clone(), ..StoredLog::without_files(log.partition) };
            Self { log, journaled, is_certain: true }
        })
    }
}

impl Journaled {
    fn add(&mut self, disk: &dyn Disk, mut log: Option<&mut StoredLog>, entry: &Entry, attached: &[u8]) {
        let known = log.as_ref().and_then(|log| log.contents.as_ref()).map_or(0, |contents| contents.changes);
        match entry.body {
            Body::Change(_) if entry.first_change < known => return,
            Body::Change(Change::Create(_)) => self.start = Some(Offset(0)),
            Body::Change(Change::Trim(start)) => self.start = Some(start),
            Body::Change(Change::Truncate(place)) => self.cut(log, place.offset),
            Body::Change(Change::Reset(ref beginning)) => {
                self.cut(log, Offset(0));
                (self.start, self.end) = (Some(beginning.start), beginning.start);
            }
            Body::Change(_) => {}
            Body::Batches { position, bypassed, headers, .. } => {
                let (headers, inline) = attached.split_at(headers * HEADER_LEN);
                let files = log.as_ref().map_or(&[][..], |log| &log.segments);
                let batches = batches_in(disk, files, headers, position..position.saturating_add(bypassed), inline);
                let skipped = known.saturating_sub(entry.first_change) as usize;
                if skipped >= batches.len() {
                    return;
                }
                for (header, bytes) in batches.into_iter().skip(skipped) {
                    // The truncation in between may be in a round that is lost.
                    self.cut(log.as_deref_mut(), header.base_offset);
                    (self.end, self.last_epoch) = (header.end_offset(), Some(header.leader_epoch));
                    self.batches.extend(bytes.map(|bytes| (header, bytes)));
                }
            }
        }
        self.end = self.end.max(entry.high_watermark);
    }

    fn cut(&mut self, log: Option<&mut StoredLog>, end: Offset) {
        self.batches.truncate(self.batches.partition_point(|(header, _)| header.end_offset() <= end));
        (self.start, self.end, self.last_epoch) = (self.start.map(|start| start.min(end)), end, None);
        if let Some(contents) = log.and_then(|log| log.contents.as_mut()).filter(|contents| end < contents.end) {
            let contents = Arc::make_mut(contents);
            contents.end = end;
            contents.epochs.truncate(end);
            contents.producers.truncate(end);
            contents.marks.truncate(end);
        }
    }
}

/// The batches of an entry, with the bytes of those that are not wholly in their file.
fn batches_in(
    disk: &dyn Disk,
    files: &[StoredSegment],
    headers: &[u8],
    mut bypassed: Range<u64>,
    mut inline: &[u8],
) -> Vec<(Header, Option<Vec<u8>>)> {
    let mut batches = Vec::new();
    for header in headers.chunks(HEADER_LEN).map_while(|bytes| Header::parse(bytes).ok()) {
        let end = bypassed.start.saturating_add(header.size as u64);
        let rest = inline.split_off(..end.saturating_sub(bypassed.end) as usize).unwrap_or_default();
        let joined = |file: &StoredSegment| {
            let mut bytes = FileRange { file: disk.open(&file.path).ok()?, range: bypassed.clone() }.read().ok()?;
            bytes.extend(rest);
            (Header::parse(&bytes) == Ok(header) && batch::crc_matches(&bytes)).then_some(bytes)
        };
        let candidates = files.iter().rev().filter(|file| !rest.is_empty() && file.base <= header.base_offset);
        batches.push((header, candidates.into_iter().find_map(joined)));
        bypassed.start = end;
    }
    batches.extend(batch::split(inline).map_while(Result::ok).map(|(header, bytes)| (header, Some(bytes.to_vec()))));
    batches
}
