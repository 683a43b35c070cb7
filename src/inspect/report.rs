//! What `sortie inspect` prints: one line for each thing, as text or as JSON.

use std::fmt;
use std::io::{self, BufWriter, StdoutLock, Write};
use std::time::{Duration, UNIX_EPOCH};

use serde::Serialize;

use super::text::{Text, is_printable};
use crate::logging::printable;

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Line<'a> {
    Node {
        id: Option<i32>,
        cluster: Option<String>,
        state: &'a str,
    },
    Topic {
        name: Option<&'a str>,
        id: String,
        partitions: Option<usize>,
        logs: usize,
    },
    Partition {
        topic: &'a str,
        partition: i32,
        dir: &'a str,
        #[serde(flatten)]
        bounds: Option<Bounds>,
        bytes: u64,
    },
    Segment {
        file: &'a str,
        base: i64,
        end: Option<i64>,
        bytes: u64,
        bytes_in_file: u64,
    },
    /// One that has no marker.
    Transaction {
        producer: i64,
        epoch: i16,
        first: i64,
    },
    AbortIndex {
        file: &'a str,
        base: i64,
        end: i64,
        entries: u32,
    },
    Record(Record<'a>),
    Warning {
        message: &'a str,
    },
    Damage {
        file: &'a str,
        position: Option<u64>,
        message: &'a str,
    },
    Summary(&'a Summary),
}

#[derive(Serialize)]
pub struct Bounds {
    pub start: i64,
    pub end: i64,
    pub high_watermark: i64,
    pub last_stable: i64,
}

#[derive(Serialize)]
pub struct Record<'a> {
    pub topic: &'a str,
    pub partition: i32,
    pub offset: i64,
    pub timestamp: i64,
    pub leader_epoch: i32,
    pub producer: Option<Producer>,
    /// What became of it, if the record is in one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub transaction: Option<&'static str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub marker: Option<Marker>,
    pub key: Option<Text<'a>>,
    /// `None` for a tombstone.
    pub value_bytes: Option<usize>,
    #[serde(flatten)]
    pub contents: Option<Contents<'a>>,
    pub file: &'a str,
    /// Of its batch.
    pub position: u64,
    pub in_file: bool,
}

#[derive(Serialize)]
pub struct Producer {
    pub id: i64,
    pub epoch: i16,
    /// Markers have none, nor do the offsets that a transaction commits.
    pub sequence: Option<i32>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Marker {
    pub outcome: &'static str,
    pub coordinator_epoch: i32,
}

#[derive(Serialize)]
pub struct Contents<'a> {
    pub value: Option<Text<'a>>,
    pub headers: Vec<(Text<'a>, Option<Text<'a>>)>,
}

/// What was checked, and how many faults were found.
#[derive(Default, Serialize)]
pub struct Summary {
    pub segments: u64,
    pub batches: u64,
    pub records: u64,
    pub bytes: u64,
    pub damage: u64,
}

pub struct Report {
    out: BufWriter<StdoutLock<'static>>,
    json: bool,
}

impl Report {
    pub fn new(json: bool) -> Self {
        Self { out: BufWriter::with_capacity(64 << 10, io::stdout().lock()), json }
    }

    pub fn print(&mut self, line: &Line) -> io::Result<()> {
        if self.json {
            line.serialize(&mut serde_json::Serializer::with_formatter(&mut self.out, Escaping))?;
            return writeln!(self.out);
        }
        if matches!(line, Line::Warning { .. } | Line::Damage { .. }) {
            self.flush()?;
            return writeln!(io::stderr(), "{line}");
        }
        writeln!(self.out, "{line}")
    }

    pub fn flush(&mut self) -> io::Result<()> {
        self.out.flush()
    }
}

/// JSON itself escapes only the lowest control characters.
struct Escaping;

impl serde_json::ser::Formatter for Escaping {
    fn write_string_fragment<W: ?Sized + Write>(&mut self, out: &mut W, mut text: &str) -> io::Result<()> {
        while let Some((at, c)) = text.char_indices().find(|&(_, c)| !is_printable(c)) {
            out.write_all(&text.as_bytes()[..at])?;
            c.encode_utf16(&mut [0; 2]).iter().try_for_each(|unit| write!(out, "\\u{unit:04x}"))?;
            text = &text[at + c.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

impl fmt::Display for Line<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Node { id, cluster, state } => {
                write!(f, "node {} of cluster {}: {state}", Or(*id, "?"), Or(cluster.as_ref(), "?"))
            }
            Self::Topic { name, id, partitions, logs } => {
                let (name, partitions) = (name.unwrap_or("(not in the metadata)"), Or(*partitions, "?"));
                write!(f, "topic {name} id={id} partitions={partitions} logs={logs}")
            }
            Self::Partition { partition, dir, bounds, bytes, .. } => {
                write!(f, "  partition {partition}")?;
                if let Some(Bounds { start, end, high_watermark, last_stable }) = bounds {
                    write!(f, " start={start} end={end} high-watermark={high_watermark} last-stable={last_stable}")?;
                }
                write!(f, " bytes={bytes} dir={}", printable(dir))
            }
            Self::Segment { file, base, end, bytes, bytes_in_file } => {
                let file = name(file);
                write!(f, "    segment {file} base={base} end={} bytes={bytes}", Or(*end, "?"))?;
                match bytes - bytes_in_file {
                    0 => Ok(()),
                    rest => write!(f, " (the last {rest} from the journal or manifest)"),
                }
            }
            Self::Transaction { producer, epoch, first } => {
                write!(f, "    open transaction producer={producer} epoch={epoch} first={first}")
            }
            Self::AbortIndex { file, base, end, entries } => {
                write!(f, "    abort index {} base={base} end={end} entries={entries}", name(file))
            }
            Self::Record(record) => record.fmt(f),
            Self::Warning { message } => write!(f, "warning: {}", printable(message)),
            Self::Damage { message, .. } => write!(f, "damage: {}", printable(message)),
            Self::Summary(Summary { segments, batches, records, bytes, damage }) => {
                write!(f, "checked segments={segments} batches={batches} records={records} bytes={bytes}: ")?;
                f.write_str(if *damage == 0 { "no damage" } else { "DAMAGED" })
            }
        }
    }
}

impl fmt::Display for Record<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        /// The year 10000.
        const LATEST_MS: u64 = 253_402_300_800_000;
        write!(f, "{}-{} offset={} time=", self.topic, self.partition, self.offset)?;
        match u64::try_from(self.timestamp) {
            Ok(ms @ ..LATEST_MS) => humantime::format_rfc3339_millis(UNIX_EPOCH + Duration::from_millis(ms)).fmt(f)?,
            _ => self.timestamp.fmt(f)?,
        }
        match self.producer {
            Some(Producer { id, epoch, sequence }) => {
                write!(f, " producer={id} epoch={epoch}")?;
                sequence.iter().try_for_each(|sequence| write!(f, " sequence={sequence}"))?;
            }
            None => f.write_str(" producer=none")?,
        }
        if let Some(Marker { outcome, coordinator_epoch }) = self.marker {
            return write!(f, " marker={outcome} coordinator-epoch={coordinator_epoch}");
        }
        self.transaction.iter().try_for_each(|fate| write!(f, " transaction={fate}"))?;
        write!(f, " key={}", Or(self.key, "null"))?;
        match (&self.contents, self.value_bytes) {
            (None, Some(bytes)) => write!(f, " bytes={bytes}"),
            (None, None) => f.write_str(" value=null"),
            (Some(Contents { value, headers }), _) => {
                write!(f, " value={}", Or(*value, "null"))?;
                headers.iter().try_for_each(|(name, value)| write!(f, " header={name}:{}", Or(*value, "null")))
            }
        }
    }
}

fn name(path: &str) -> impl fmt::Display {
    printable(path.rsplit('/').next().unwrap_or(path))
}

/// A value, or a word for its absence.
struct Or<T>(Option<T>, &'static str);

impl<T: fmt::Display> fmt::Display for Or<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.0 {
            Some(value) => value.fmt(f),
            None => f.write_str(self.1),
        }
    }
}
