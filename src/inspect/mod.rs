//! `sortie inspect`: shows and checks a data directory, and changes nothing in it.

mod disk;
mod report;
mod survey;
mod text;
mod visit;

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use clap::value_parser;

use disk::ReadOnly;
use survey::Survey;
use visit::Visit;

#[derive(clap::Args)]
pub struct Inspect {
    /// A node's data directory
    dir: PathBuf,
    /// Only this topic, by name or id
    #[arg(long)]
    topic: Option<String>,
    /// Only this partition of the topic
    #[arg(long, requires = "topic", value_parser = value_parser!(i32).range(0..), allow_negative_numbers = true)]
    partition: Option<i32>,
    /// List the topics, partitions and segments without reading the segments
    #[arg(long, conflicts_with_all = ["records", "values", "key", "from", "to"])]
    no_verify: bool,
    /// Print a JSON object on each line
    #[arg(long)]
    json: bool,

    /// Print records instead of the list. Each option below implies this
    #[arg(long, help_heading = "Records")]
    records: bool,
    /// With their values and headers
    #[arg(long, help_heading = "Records")]
    values: bool,
    /// Only those with this key, in which \xNN is any byte and \\ a backslash
    #[arg(long, help_heading = "Records", value_parser = text::parse, allow_hyphen_values = true)]
    key: Option<Box<[u8]>>,
    /// Only those from this offset on
    #[arg(long, help_heading = "Records", value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    #[arg(allow_negative_numbers = true)]
    from: Option<i64>,
    /// Only those up to and including this offset
    #[arg(long, help_heading = "Records", value_name = "OFFSET", value_parser = value_parser!(i64).range(0..))]
    #[arg(allow_negative_numbers = true)]
    to: Option<i64>,
}

/// If it is not, the error names one nearby that is.
pub fn check_is_data_dir(dir: &Path) -> Result<()> {
    ReadOnly::new(dir).map(drop)
}

impl Inspect {
    pub fn run(self) -> Result<()> {
        if let Some((from, to)) = self.from.zip(self.to) {
            ensure!(from <= to, "--from {from} is after --to {to}");
        }
        let disk = ReadOnly::new(&self.dir)?;
        let survey = Survey::take(&self.dir, &disk)?;
        let mut visit = Visit::new(&self, &disk, &survey);
        let outcome = visit.run();
        let is_closed_pipe = |error: &anyhow::Error| {
            error.downcast_ref::<io::Error>().is_some_and(|error| error.kind() == ErrorKind::BrokenPipe)
        };
        match outcome {
            Err(error) if is_closed_pipe(&error) => {}
            Err(error) if error.is::<io::Error>() => return Err(error).context("cannot write the output"),
            outcome => outcome?,
        }
        match (visit.faults(), self.dir.display()) {
            (0, _) => Ok(()),
            (_, dir) if survey.is_running || disk.is_in_use() => {
                bail!("{dir} seems damaged, but a node was changing it meanwhile; stop the node and look again")
            }
            (1, dir) => bail!("{dir} has 1 fault"),
            (faults, dir) => bail!("{dir} has {faults} faults"),
        }
    }

    fn prints_records(&self) -> bool {
        self.records || self.values || self.key.is_some() || self.from.is_some() || self.to.is_some()
    }
}
