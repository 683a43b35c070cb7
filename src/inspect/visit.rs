//! Goes through the chosen topics, partitions and segments, and prints as it goes.

use std::io::{self, ErrorKind};
use std::ops::{ControlFlow, RangeInclusive};

use anyhow::{Result, bail};
use sortie_protocol::batch::{self, Header, Outcome};
use sortie_protocol::{Offset, Uuid};
use sortie_storage::inspect::{Fate, Fates, Found, StoredAborts, StoredLog, StoredSegment};

use super::Inspect;
use super::disk::ReadOnly;
use super::report::{Bounds, Contents, Line, Marker, Producer, Record, Report, Summary};
use super::survey::{Survey, Topic};
use super::text::Text;

pub struct Visit<'a> {
    options: &'a Inspect,
    disk: &'a ReadOnly,
    survey: &'a Survey,
    report: Report,
    summary: Summary,
    /// Of the log that is being visited.
    fates: Fates,
}

/// Where a batch was found, and which of its offsets are wanted.
struct Source<'a> {
    topic: &'a str,
    log: &'a StoredLog,
    segment: &'a StoredSegment,
    offsets: RangeInclusive<Offset>,
}

impl<'a> Visit<'a> {
    pub fn new(options: &'a Inspect, disk: &'a ReadOnly, survey: &'a Survey) -> Self {
        Self {
            options,
            disk,
            survey,
            report: Report::new(options.json),
            summary: Summary::default(),
            fates: Fates::default(),
        }
    }

    pub fn faults(&self) -> u64 {
        self.summary.damage
    }

    /// An `io::Error` is a failure to print.
    pub fn run(&mut self) -> Result<()> {
        let (options, survey) = (self.options, self.survey);
        survey.errors.iter().try_for_each(|error| self.unreadable(error))?;
        survey.warnings.iter().try_for_each(|message| self.report.print(&Line::Warning { message }))?;
        let topics = self.chosen()?;
        let cluster = survey.metadata.image.cluster_id().map(|id| id.to_string());
        self.list(&Line::Node { id: survey.metadata.node.map(|id| id.0), cluster, state: survey.state() })?;
        for Topic { id, name, partitions, logs } in topics {
            let (id, name) = (id.to_string(), name.as_deref());
            self.list(&Line::Topic { name, id: id.clone(), partitions: *partitions, logs: logs.len() })?;
            for log in logs.iter().filter(|log| options.partition.is_none_or(|index| index == log.partition.index)) {
                self.log(name.unwrap_or(&id), log)?;
            }
        }
        if !options.no_verify && !options.prints_records() {
            self.report.print(&Line::Summary(&self.summary))?;
        }
        Ok(self.report.flush()?)
    }

    fn chosen(&mut self) -> Result<&'a [Topic]> {
        let (options, topics) = (self.options, &self.survey.topics);
        let Some(wanted) = &options.topic else { return Ok(topics) };
        let by_name = topics.iter().find(|topic| topic.name.as_ref() == Some(wanted));
        let Some(topic) = by_name.or_else(|| topics.iter().find(|topic| Uuid::try_parse(wanted) == Ok(topic.id.0)))
        else {
            bail!("{} has no topic {wanted}; leave out --topic to list those that it has", options.dir.display());
        };
        let is_held = topic.logs.iter().any(|log| options.partition.is_none_or(|index| index == log.partition.index));
        match options.partition.zip(topic.partitions) {
            Some((index, count)) if index as usize >= count => {
                bail!("{wanted} has no partition {index}: its last is {}", count - 1)
            }
            _ if !is_held => {
                let message = "this node holds none of that: it has no replica, or nothing was ever written";
                self.report.print(&Line::Warning { message })?;
            }
            _ => {}
        }
        Ok(std::slice::from_ref(topic))
    }

    fn log(&mut self, topic: &str, log: &StoredLog) -> io::Result<()> {
        let options = self.options;
        let bounds = log.bounds.map(|it| Bounds {
            start: it.start.0,
            end: it.end.0,
            high_watermark: it.high_watermark.0,
            last_stable: it.last_stable.0,
        });
        // A first segment may still hold records from before the start. They are checked, but are not in the log.
        let start = bounds.as_ref().filter(|_| options.prints_records()).map_or(0, |bounds| bounds.start);
        let offsets = Offset(start.max(options.from.unwrap_or(0)))..=Offset(options.to.unwrap_or(i64::MAX));
        let bytes = log.segments.iter().map(|segment| segment.size).sum();
        self.list(&Line::Partition { topic, partition: log.partition.index, dir: &log.dir, bounds, bytes })?;
        for (producer, epoch, first) in log.open_transactions() {
            self.list(&Line::Transaction { producer: producer.0, epoch: epoch.0, first: first.0 })?;
        }
        self.fates = Fates::default();
        for segment in &log.segments {
            let StoredSegment { path, base, end, size, in_file, .. } = segment;
            let (base, end) = (base.0, end.map(|end| end.0));
            self.list(&Line::Segment { file: path, base, end, bytes: *size, bytes_in_file: *in_file })?;
            if !options.no_verify && base <= offsets.end().0 && end.is_none_or(|end| end > offsets.start().0) {
                self.segment(&Source { topic, log, segment, offsets: offsets.clone() })?;
            }
        }
        log.abort_files().try_for_each(|file| self.abort_file(&file))
    }

    fn abort_file(&mut self, file: &StoredAborts) -> io::Result<()> {
        let StoredAborts { path, entries, offsets, .. } = file;
        self.list(&Line::AbortIndex { file: path, base: offsets.start.0, end: offsets.end.0, entries: *entries })?;
        if self.options.no_verify || self.options.prints_records() {
            return Ok(());
        }
        let what = "a slot is missing or does not match its checksum; a node rebuilds the file from the log";
        match file.first_fault(self.disk) {
            Ok(fault) => fault.into_iter().try_for_each(|position| self.damage(path, position, what)),
            Err(error) => self.unreadable(&error),
        }
    }

    fn segment(&mut self, source: &Source) -> io::Result<()> {
        let Source { log, segment, offsets, .. } = source;
        self.summary.segments += 1;
        let walked = log.walk(self.disk, segment, *offsets.start(), |found| {
            let printed = match found {
                Found::Batch(_, header, _) if header.base_offset > *offsets.end() => return ControlFlow::Break(Ok(())),
                Found::Batch(position, header, bytes) => self.batch(source, position, header, bytes),
                Found::Damage(position, what) => self.damage(&segment.path, position, &what),
            };
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(printed) }
        });
        match walked {
            Ok(printed) => printed.unwrap_or(Ok(()))?,
            Err(error) if error.kind() == ErrorKind::NotFound && self.survey.is_running => {
                let message = &format!("{} has been removed meanwhile", segment.path);
                self.report.print(&Line::Warning { message })?;
            }
            Err(error) => self.unreadable(&error)?,
        }
        if self.options.prints_records() {
            return Ok(());
        }
        let what = "a slot does not match its checksum; a node rebuilds it, and no record is affected";
        match segment.bad_slots(self.disk) {
            Ok(bad) => bad.into_iter().try_for_each(|position| self.damage(&segment.index_path(), position, what)),
            Err(error) => self.unreadable(&error),
        }
    }

    fn batch(&mut self, source: &Source, position: u64, header: &Header, bytes: &[u8]) -> io::Result<()> {
        let (options, Source { topic, log, segment, offsets }) = (self.options, source);
        self.summary.batches += 1;
        self.summary.records += header.record_count.max(0) as u64;
        self.summary.bytes += bytes.len() as u64;
        if !options.prints_records() || header.record_count == 0 || header.end_offset() <= *offsets.start() {
            return Ok(());
        }
        let transaction = self.fates.of(log, self.disk, header).map(|fate| match fate {
            Fate::Open => "open",
            Fate::Committed => "committed",
            Fate::Aborted => "aborted",
            Fate::Unknown => "unknown",
        });
        let marker = batch::Marker::parse(header, bytes).map(|marker| Marker {
            outcome: if marker.outcome == Outcome::Commit { "commit" } else { "abort" },
            coordinator_epoch: marker.coordinator_epoch,
        });
        let mut printed = Ok(());
        let decoded = batch::for_each_record(bytes, |record| {
            if !offsets.contains(&record.offset) || options.key.as_deref().is_some_and(|key| record.key != Some(key)) {
                return ControlFlow::Continue(());
            }
            let headers = record.headers.map(|(name, value)| (Text(name), value.map(Text)));
            printed = self.report.print(&Line::Record(Record {
                topic,
                partition: log.partition.index,
                offset: record.offset.0,
                timestamp: record.timestamp.0,
                leader_epoch: header.leader_epoch.0,
                producer: header.producer.map(|producer| Producer {
                    id: producer.id.0,
                    epoch: producer.epoch.0,
                    sequence: Some(producer.first_sequence)
                        .filter(|&first| first >= 0)
                        .map(|first| first.wrapping_add((record.offset - header.base_offset) as i32) & i32::MAX),
                }),
                transaction,
                marker,
                key: record.key.map(Text),
                value_bytes: record.value.map(<[u8]>::len),
                contents: options
                    .values
                    .then(|| Contents { value: record.value.map(Text), headers: headers.collect() }),
                file: &segment.path,
                position,
                in_file: position + bytes.len() as u64 <= segment.in_file,
            }));
            if printed.is_ok() { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        });
        printed?;
        decoded.or_else(|error| self.damage(&segment.path, position, &error.to_string()))
    }

    fn list(&mut self, line: &Line) -> io::Result<()> {
        if self.options.prints_records() { Ok(()) } else { self.report.print(line) }
    }

    fn damage(&mut self, file: &str, position: u64, what: &str) -> io::Result<()> {
        self.summary.damage += 1;
        let message = &format!("{file} is damaged at byte {position}: {what}");
        self.report.print(&Line::Damage { file, position: Some(position), message })
    }

    /// These are the errors with which a node refuses to start. Each leads with its file, and may give a byte.
    fn unreadable(&mut self, error: &io::Error) -> io::Result<()> {
        self.summary.damage += 1;
        let message = &error.to_string();
        let file = message.trim_start_matches("the ").split(' ').next().unwrap_or_default();
        let position = message.rsplit_once(" at byte ").and_then(|(_, position)| position.parse().ok());
        self.report.print(&Line::Damage { file, position, message })
    }
}
