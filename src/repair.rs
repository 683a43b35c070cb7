//! `sortie repair`: salvages the data directory of a stopped node.

use std::io::ErrorKind;
use std::path::PathBuf;

use anyhow::{Context, Result, bail};
use sortie_host::Host;

use crate::{inspect, logging};

#[derive(clap::Args)]
pub struct Repair {
    /// The data directory of a stopped node
    dir: PathBuf,
    /// Say what would be lost, and change nothing
    #[arg(long)]
    dry_run: bool,
    /// Also salvage partitions that another replica was in sync on
    #[arg(long)]
    force: bool,
    /// Make this node the only voter, for when most voters have lost their metadata for good
    #[arg(long)]
    new_quorum: bool,
}

impl Repair {
    pub fn run(self) -> Result<()> {
        let Self { dir, dry_run, force, new_quorum } = self;
        inspect::check_is_data_dir(&dir)?;
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let mut report = Vec::new();
        let repair = sortie_broker::Repair { dry_run, force, new_quorum };
        let outcome = runtime.block_on(async { repair.run(&Host::real(&dir), &mut report).await });
        report.iter().for_each(|line| logging::print(line));
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock) {
            bail!("{} is in use; stop its node first", dir.display());
        }
        outcome.with_context(|| format!("the repair of {} stopped early, and can be run again", dir.display()))?;
        logging::print(match (report.is_empty(), dry_run) {
            (true, _) => "nothing needs repair",
            (false, true) => "this was a dry run, and nothing was changed",
            (false, false) => "done; the node can be started",
        });
        Ok(())
    }
}
