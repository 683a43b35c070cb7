//! The names of files in a data directory.

use sortie_protocol::{Offset, PartitionId};

pub(crate) const MANIFEST: &str = "manifest";
pub(crate) const JOURNAL: &str = "journal";
pub(crate) const LOGS: &str = "logs";
/// Holds data that nothing explains. Only an operator deletes it.
pub(crate) const UNEXPLAINED: &str = "unexplained";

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
