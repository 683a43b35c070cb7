//! The names of files in a data directory.

use std::io::{self, ErrorKind};

use sortie_host::Disk;
use sortie_protocol::{Offset, PartitionId, TopicId, Uuid};

pub(crate) const MANIFEST: &str = "manifest";
pub(crate) const JOURNAL: &str = "journal";
pub(crate) const LOGS: &str = "logs";
/// Holds data that nothing explains. Only an operator deletes it.
pub(crate) const UNEXPLAINED: &str = "unexplained";
/// Holds files that a start or a salvage could not use.
pub(crate) const DAMAGED: &str = "damaged";

/// Names one incarnation of a replica.
#[derive(Clone, Copy)]
pub(crate) struct LogName {
    pub partition: PartitionId,
    pub number: u64,
}

#[derive(Clone, Copy)]
pub(crate) struct SegmentName {
    pub log: LogName,
    pub base: Offset,
    pub generation: u64,
}

impl LogName {
    pub fn dir(&self) -> String {
        format!("{LOGS}/{}.{}", self.partition, self.number)
    }
}

impl SegmentName {
    pub fn data(&self) -> String {
        self.file("log")
    }

    pub fn index(&self) -> String {
        self.file("idx")
    }

    fn file(&self, extension: &str) -> String {
        format!("{}/{:020}.{}.{extension}", self.log.dir(), self.base.0, self.generation)
    }
}

/// The number in the name of a log's directory, or the generation in the name of a segment's file.
pub(crate) fn number_in(name: &str) -> Option<u64> {
    name.split('.').nth(1)?.parse().ok()
}

pub(crate) fn log_named(name: &str) -> Option<LogName> {
    let (topic, index) = name.split('.').next()?.split_once('-')?;
    let partition = PartitionId { topic: TopicId(Uuid::try_parse(topic).ok()?), index: index.parse().ok()? };
    Some(LogName { partition, number: number_in(name)? })
}

pub(crate) fn segment_named(log: LogName, file: &str) -> Option<SegmentName> {
    let base = Offset(file.strip_suffix(".log")?.split('.').next()?.parse().ok()?);
    Some(SegmentName { log, base, generation: number_in(file)? })
}

/// A directory that does not exist has no names.
pub(crate) fn list_if_any(disk: &dyn Disk, dir: &str) -> io::Result<Vec<String>> {
    match disk.list(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(Vec::new()),
        names => names,
    }
}
