//! What clients wrote and saw, and the anomalies in it.
//!
//! Every record has a value of its own. A write is acknowledged, refused for certain, or of unknown outcome. Calls must
//! come in the order of the events that they report. Only writes that were promised to survive belong here.

#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

/// The history of one partition.
#[derive(Default)]
pub struct History {
    writes: Vec<Write>,
    /// All that was acknowledged or read.
    log: BTreeMap<i64, Value>,
    /// Some client has been told that the log is at least this long.
    known_end: i64,
    anomalies: Vec<Anomaly>,
}

/// Names one record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Value(usize);

struct Write {
    writer: u64,
    size: usize,
    /// `known_end` when it was sent.
    floor: i64,
    offset: Option<i64>,
    refused: bool,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Anomaly {
    /// Acknowledged or once read, but not in a final copy of the log.
    Lost {
        value: Value,
        offset: i64,
        copy: String,
    },
    Duplicate {
        value: Value,
        offsets: [i64; 2],
    },
    InconsistentOffset {
        offset: i64,
        values: [Value; 2],
    },
    /// Nobody wrote these bytes here.
    Phantom {
        offset: i64,
    },
    /// Stored before something that was sent earlier by its writer, or was committed before it was sent.
    Reordered {
        value: Value,
        offset: i64,
    },
    /// A reader was given `offset` when `expected` was next.
    Skipped {
        expected: i64,
        offset: i64,
    },
    RefusedButRead {
        value: Value,
        offset: i64,
    },
    EndWentBack {
        from: i64,
        to: i64,
    },
}

impl History {
    /// Makes a record of about `size` bytes. Those of one `writer` must be stored in the order of these calls.
    pub fn send(&mut self, writer: u64, size: usize) -> (Value, Vec<u8>) {
        let value = Value(self.writes.len());
        self.writes.push(Write { writer, size, floor: self.known_end, offset: None, refused: false });
        (value, bytes_of(value, size))
    }

    pub fn acknowledged(&mut self, value: Value, offset: i64) {
        self.observe(value, offset);
    }

    /// The write failed with an error that means "not written".
    pub fn refused(&mut self, value: Value) {
        self.writes[value.0].refused = true;
    }

    /// A reader at `position` was given these records.
    pub fn read<'a>(&mut self, position: i64, records: impl IntoIterator<Item = (i64, &'a [u8])>) {
        let mut expected = position;
        for (offset, bytes) in records {
            if offset != expected {
                self.anomalies.push(Anomaly::Skipped { expected, offset });
            }
            expected = offset + 1;
            match self.value_of(bytes) {
                Some(value) => self.observe(value, offset),
                None => self.anomalies.push(Anomaly::Phantom { offset }),
            }
        }
    }

    /// The least that a request for the end offset may answer, if it is sent after this call.
    pub fn known_end(&self) -> i64 {
        self.known_end
    }

    /// A request sent when [`History::known_end`] was `floor` has answered `end`.
    pub fn end_offset(&mut self, floor: i64, end: i64) {
        if end < floor {
            self.anomalies.push(Anomaly::EndWentBack { from: floor, to: end });
        }
        self.known_end = self.known_end.max(end);
    }

    /// The log from `start` on as `copy` has it, after all faults were healed and all writers have stopped.
    pub fn final_copy(&mut self, copy: &str, start: i64, records: &[(i64, Vec<u8>)]) {
        self.end_offset(self.known_end, records.last().map_or(start, |(offset, _)| offset + 1));
        self.read(start, records.iter().map(|(offset, bytes)| (*offset, &bytes[..])));
        let held: BTreeMap<_, _> = records.iter().map(|(offset, bytes)| (*offset, self.value_of(bytes))).collect();
        let lost = self.log.range(start..).filter(|&(offset, &value)| held.get(offset) != Some(&Some(value)));
        self.anomalies.extend(lost.map(|(&offset, &value)| Anomaly::Lost { value, offset, copy: copy.to_owned() }));
    }

    pub fn take_anomalies(&mut self) -> Vec<Anomaly> {
        let mut latest_of_writer = BTreeMap::new();
        for (index, write) in self.writes.iter().enumerate() {
            let (value, Some(offset)) = (Value(index), write.offset) else { continue };
            if write.refused {
                self.anomalies.push(Anomaly::RefusedButRead { value, offset });
            }
            if latest_of_writer.insert(write.writer, offset) > Some(offset) || offset < write.floor {
                self.anomalies.push(Anomaly::Reordered { value, offset });
            }
        }
        std::mem::take(&mut self.anomalies)
    }

    fn observe(&mut self, value: Value, offset: i64) {
        self.known_end = self.known_end.max(offset + 1);
        let first_offset = *self.writes[value.0].offset.get_or_insert(offset);
        if first_offset != offset {
            self.anomalies.push(Anomaly::Duplicate { value, offsets: [first_offset, offset] });
        }
        let first_value = *self.log.entry(offset).or_insert(value);
        if first_value != value {
            self.anomalies.push(Anomaly::InconsistentOffset { offset, values: [first_value, value] });
        }
    }

    fn value_of(&self, bytes: &[u8]) -> Option<Value> {
        let value = Value(usize::try_from(u64::from_be_bytes(*bytes.first_chunk()?)).ok()?);
        (bytes_of(value, self.writes.get(value.0)?.size) == bytes).then_some(value)
    }
}

/// The value's number, over and over, so that any part of a record shows whose it is.
fn bytes_of(value: Value, size: usize) -> Vec<u8> {
    (value.0 as u64).to_be_bytes().repeat(size.div_ceil(8).max(1))
}
