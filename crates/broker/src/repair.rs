//! Salvages the directory of a stopped node, and says in the metadata's words what was lost.

use std::collections::BTreeSet;
use std::io;
use std::ops::Range;

use sortie_cluster::StoredMetadata;
use sortie_config::Settings;
use sortie_host::{Host, Queue};
use sortie_metadata::{Image, Partition};
use sortie_protocol::{Offset, PartitionId};
use sortie_storage::salvage::{self, Finding, Request};

#[derive(Clone, Copy, Debug, Default)]
pub struct Repair {
    /// Only report.
    pub dry_run: bool,
    /// Also salvage partitions that another replica may have whole.
    pub force: bool,
    /// Make this node the only voter.
    pub new_quorum: bool,
}

impl Repair {
    /// Adds a line to `report` for each finding, even if it then fails. `WouldBlock` if a node has the directory.
    pub async fn run(self, host: &Host, report: &mut Vec<String>) -> io::Result<()> {
        host.blocking(Queue::Metadata, |disk| disk.lock()).await?;
        // Salvaged metadata no longer says which replicas were in sync.
        let before = host.blocking(Queue::Metadata, StoredMetadata::read).await;
        report.extend(match self.new_quorum {
            true => sortie_cluster::new_quorum(host, self.dry_run).await?,
            false => sortie_cluster::salvage(host, self.dry_run).await?,
        });
        let metadata = host.blocking(Queue::Metadata, StoredMetadata::read).await;

        if before.awaits_peers && !self.new_quorum && !self.force {
            let why = "the logs are left alone too, since only the metadata can tell which of them other nodes have \
                       whole. Start the node, and run this again if it asks; or add --force";
            report.push(why.into());
            return Ok(());
        }

        // A salvaged log has gaps where a refilled one would not, and no leader would ever fill them.
        let is_elsewhere = |state: &Partition| {
            state.replicas.len() > 1 && state.isr.iter().chain(&state.elr).any(|&id| Some(id) != before.node)
        };
        let is_assigned = |state: &Partition| metadata.node.is_some_and(|me| state.replicas.contains(&me));
        let mut leave = those(&before.image, is_elsewhere);
        if self.new_quorum {
            leave.extend(those(&metadata.image, |state| state.replicas.len() > 1));
        }
        let request = Request {
            dry_run: self.dry_run,
            assigned: those(&metadata.image, is_assigned),
            leave: if self.force { BTreeSet::new() } else { leave },
        };
        let settings = Settings::default();
        let options = crate::memory::storage_options(&settings);
        let mut findings = Vec::new();
        let outcome = salvage::run(host, options, request, &mut findings).await;
        let name = |id: &PartitionId| match metadata.image.topic(id.topic) {
            Some(topic) => format!("{}-{}", topic.name, id.index),
            None => id.to_string(),
        };
        report.extend(findings.iter().map(|finding| describe(finding, name)));
        outcome
    }
}

fn those(image: &Image, is_wanted: impl Fn(&Partition) -> bool) -> BTreeSet<PartitionId> {
    image.partitions().filter(|(_, state)| is_wanted(state)).map(|(id, _)| id).collect()
}

fn describe(finding: &Finding, name: impl Fn(&PartitionId) -> String) -> String {
    let names = |ids: &[PartitionId]| Vec::from_iter(ids.iter().map(&name)).join(", ");
    match finding {
        Finding::Unusable(cause) => cause.clone(),
        Finding::Log { partition, offsets, lost, is_certain } => {
            let rebuilt = if offsets.is_empty() { "no records".into() } else { list(std::slice::from_ref(offsets)) };
            let doubt = if *is_certain { "" } else { "; there is no telling whether it went on from there" };
            format!("{}: rebuilt with {rebuilt}; lost {}{doubt}", name(partition), list(lost))
        }
        Finding::Segment { partition, path, lost } => {
            format!("{}: rewrote {path}; lost {}", name(partition), list(lost))
        }
        Finding::Misfit(partition) => {
            format!("{}: one of the batches that were kept has the wrong offset or leader epoch", name(partition))
        }
        Finding::Left(partitions) => format!(
            "left for the node to refill, since another replica was in sync when it stopped (if none can help, add \
             --force): {}",
            names(partitions)
        ),
        Finding::Empty(partitions) => format!("no trace of any record, so these start empty: {}", names(partitions)),
        Finding::Nameless(count) => format!("lost {count} batches in the journal, since nothing names their partition"),
        Finding::Kept(dir) => format!("the damaged originals are in {dir}"),
    }
}

fn list(ranges: &[Range<Offset>]) -> String {
    let one = |range: &Range<Offset>| match range.end - range.start {
        1 => range.start.to_string(),
        _ => format!("{} to {}", range.start, range.end + -1),
    };
    match ranges {
        [] => "nothing".into(),
        [only] if only.end - only.start == 1 => format!("offset {}", only.start),
        _ => format!("offsets {}", Vec::from_iter(ranges.iter().map(one)).join(", ")),
    }
}
