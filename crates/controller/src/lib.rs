//! Elections, ISR changes, placement and liveness, as pure decisions. This crate knows nothing of I/O or Raft.
//!
//! A [`Decision`] starts from a committed image and gathers records, each decided on the image as the earlier ones
//! left it. Its results mean nothing until its [`Change`] has been committed.

mod brokers;
mod configs;
mod elections;
mod isr;
mod liveness;
mod partitions;
mod placement;
#[cfg(test)]
mod tests;
mod topics;
mod voters;
mod watchlist;

use std::ops::Range;

pub use brokers::{Registration, RegistrationError};
pub use configs::{Alteration, Edit, Target};
pub use elections::{Comparison, LogEnd};
pub use isr::{IsrChange, IsrOutcome};
pub use liveness::{Liveness, Verdict};
pub use partitions::NewPartitions;
use sortie_config::{Settings, TopicConfig};
use sortie_metadata::{Change, Founding, Image, Record};
use sortie_protocol::ProducerId;
pub use topics::{CreatedTopic, NewTopic, check_topic_name};
pub use voters::{Quorum, QuorumStep, voter_count};
pub use watchlist::Watchlist;

const PRODUCER_ID_BLOCK: i64 = 1000;

pub struct Decision<'a> {
    settings: &'a Settings,
    image: Image,
    change: Change,
    notices: Vec<Notice>,
    /// Counted when first needed, since that reads every partition.
    load: Option<placement::Load>,
}

/// A line for the log, once the change has been committed.
#[derive(Debug, PartialEq, Eq)]
pub enum Notice {
    Info(String),
    Warning(String),
}

impl<'a> Decision<'a> {
    pub fn new(image: &Image, settings: &'a Settings) -> Self {
        let change = Change { base: image.version(), records: Vec::new() };
        Self { settings, image: image.clone(), change, notices: Vec::new(), load: None }
    }

    /// The image as it will be once the records so far are committed.
    pub fn image(&self) -> &Image {
        &self.image
    }

    pub fn record_count(&self) -> usize {
        self.change.records.len()
    }

    pub fn finish(self) -> (Change, Vec<Notice>) {
        (self.change, self.notices)
    }

    /// Does nothing if the cluster has been founded.
    pub fn found(&mut self, founding: &Founding) {
        if self.image.cluster_id().is_none() {
            self.notices.push(Notice::Info(format!("founded cluster {}", founding.cluster)));
            self.record(Record::Found(founding.clone()));
        }
    }

    pub fn issue_producer_ids(&mut self) -> Range<ProducerId> {
        let first = self.image.next_producer_id();
        self.record(Record::IssueProducerIds(first + PRODUCER_ID_BLOCK));
        first..first + PRODUCER_ID_BLOCK
    }

    fn topic_defaults(&self) -> TopicConfig {
        topic_defaults(&self.image, self.settings)
    }

    fn record(&mut self, record: Record) {
        self.image.apply(&record);
        self.change.records.push(record);
    }
}

/// The defaults that the controller decides by, which leave out any one node's own.
fn topic_defaults(image: &Image, started: &Settings) -> TopicConfig {
    image.configs().layers(started, None).settings().topic_defaults
}
