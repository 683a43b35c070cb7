//! The check of what one reader gets from one partition.

use std::collections::{BTreeMap, BTreeSet};

use sortie_protocol::batch::{self, BatchError, Header};
use sortie_protocol::{Offset, ProducerEpoch, ProducerId};

use crate::gate::Micros;
use crate::template::Template;

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    #[error("the batch at offset {0} is damaged: its CRC does not match")]
    Damaged(Offset),
    #[error("the batch at offset {0} is damaged: {1}")]
    Malformed(Offset, BatchError),
    #[error("records are missing: offset {found} came in place of {expected}")]
    Gap { expected: Offset, found: Offset },
    #[error("records are repeated: offset {found} came in place of {expected}")]
    Repeat { expected: Offset, found: Offset },
    #[error("records are {}: at offset {at}, producer {producer} has sequence {found} in place of {expected}",
        if found < expected { "repeated" } else { "missing or out of order" })]
    Sequence { at: Offset, producer: ProducerId, expected: i32, found: i32 },
}

/// Which batches count.
pub enum Scope<'a> {
    /// Those that this run wrote, with one of these producer ids if there are any. Others may write to the topic too.
    Own(&'a Template, &'a BTreeSet<ProducerId>),
    /// All that start before this offset, whoever wrote them.
    Before(Offset),
}

pub struct Check {
    start: Offset,
    position: Offset,
    /// Each producer's next sequence number.
    sequences: BTreeMap<ProducerId, (ProducerEpoch, i32)>,
}

/// What was read and counts.
#[derive(Default)]
pub struct Haul {
    pub records: u64,
    pub bytes: u64,
    /// When each of this run's batches was due.
    pub dues: Vec<Micros>,
}

impl Check {
    pub fn new(start: Offset) -> Self {
        Self { start, position: start, sequences: BTreeMap::new() }
    }

    /// Where to read on from.
    pub fn position(&self) -> Offset {
        self.position
    }

    pub fn skip_to(&mut self, offset: Offset) {
        self.position = self.position.max(offset);
    }

    /// Takes the answer to a fetch from [`Check::position`].
    pub fn take(&mut self, batches: &[u8], scope: &Scope<'_>, haul: &mut Haul) -> Result<(), Violation> {
        for batch in batch::split(batches) {
            let expected = self.position;
            let (header, bytes) = match batch {
                _ if matches!(*scope, Scope::Before(end) if expected >= end) => break,
                // Kafka cuts an answer at its size limit, in the middle of a batch.
                Err(BatchError::Truncated) => break,
                batch => batch.map_err(|error| Violation::Malformed(expected, error))?,
            };
            let found = header.base_offset;
            if !batch::crc_matches(bytes) {
                return Err(Violation::Damaged(expected));
            } else if found > expected {
                return Err(Violation::Gap { expected, found });
            // A log may start in the middle of a batch.
            } else if found < expected && (expected > self.start || header.end_offset() <= expected) {
                return Err(Violation::Repeat { expected, found });
            }
            self.position = header.end_offset();
            match *scope {
                Scope::Before(_) if header.is_control() => continue,
                Scope::Before(_) => self.follow_producer(&header, None)?,
                Scope::Own(template, ids) => {
                    let known = header.producer.map_or(ids.is_empty(), |producer| ids.contains(&producer.id));
                    let Some(due) = template.due(&header, bytes).filter(|_| known) else { continue };
                    self.follow_producer(&header, Some(0))?;
                    haul.dues.push(due);
                }
            }
            haul.records += (i64::from(header.record_count) - (expected - found)).max(0) as u64;
            haul.bytes += bytes.len() as u64;
        }
        Ok(())
    }

    /// `first` is the sequence number that a producer starts with, if its first batch is sure to be seen.
    fn follow_producer(&mut self, header: &Header, first: Option<i32>) -> Result<(), Violation> {
        let (Some(producer), Some(next)) = (header.producer, header.next_sequence()) else { return Ok(()) };
        let last = self.sequences.insert(producer.id, (producer.epoch, next));
        match last.filter(|&(epoch, _)| epoch == producer.epoch).map(|(_, next)| next).or(first) {
            Some(expected) if expected != producer.first_sequence => Err(Violation::Sequence {
                at: header.base_offset,
                producer: producer.id,
                expected,
                found: producer.first_sequence,
            }),
            _ => Ok(()),
        }
    }
}
