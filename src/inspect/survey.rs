//! All that a directory holds, short of reading its segments.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::path::Path;

use anyhow::{Result, bail};
use sortie_cluster::StoredMetadata;
use sortie_host::Host;
use sortie_protocol::TopicId;
use sortie_storage::LastStop;
use sortie_storage::inspect::{StoredLog, incidents};

use super::disk::ReadOnly;

/// A running node may take a checkpoint between the reads of its manifest and its journal.
const ATTEMPTS: usize = 3;

pub struct Survey {
    pub is_running: bool,
    /// `None` if recovery failed.
    pub last_stop: Option<LastStop>,
    pub metadata: StoredMetadata,
    /// By name, and then those that have none.
    pub topics: Vec<Topic>,
    pub warnings: Vec<String>,
    /// Each starts with the name of its file.
    pub errors: Vec<io::Error>,
}

pub struct Topic {
    pub id: TopicId,
    /// `None`, like `partitions`, if the metadata does not have it.
    pub name: Option<String>,
    pub partitions: Option<usize>,
    /// In order of partition.
    pub logs: Vec<StoredLog>,
}

impl Survey {
    pub fn take(dir: &Path, disk: &ReadOnly) -> Result<Self> {
        // Recovery wants a host, but reads through `disk` and starts no task.
        let runtime = tokio::runtime::Builder::new_current_thread().build()?;
        let host = runtime.block_on(async { Host::real(dir) });
        let is_running = disk.is_in_use();
        let mut recovered = StoredLog::recover(&host, disk);
        for _ in 1..if is_running { ATTEMPTS } else { 1 } {
            recovered = recovered.or_else(|_| StoredLog::recover(&host, disk));
        }
        let mut metadata = StoredMetadata::read(disk);
        let (mut warnings, mut errors) = (Vec::new(), std::mem::take(&mut metadata.errors));
        if is_running {
            warnings.push("a node is running on this directory, so this is what it held a moment ago".into());
        }

        let last_stop = recovered.as_ref().ok().map(|(last_stop, _)| *last_stop);
        let logs = recovered.map(|(_, logs)| logs).or_else(|error| {
            errors.push(error);
            warnings.push(
                "without the manifest and journal, segment files are shown as they are: they may lack the newest \
                 records, and hold some that were removed"
                    .into(),
            );
            StoredLog::from_files(disk)
        });
        let mut found = Vec::new();
        for logs in [logs, StoredLog::unexplained(disk)] {
            logs.map_or_else(|error| errors.push(error), |logs| found.extend(logs));
        }
        let waiting = |dir| format!("{dir} holds logs that have been neither refilled nor repaired, and are not shown");
        incidents(disk).map_or_else(|error| errors.push(error), |dirs| warnings.extend(dirs.into_iter().map(waiting)));
        if let Some(error) = errors.iter().find(|error| is_ours(error)) {
            bail!("{error}");
        }

        const TORN: &str = "is incomplete, which a crash can cause; it is ignored, as it would be by a start";
        match (metadata.torn_at, last_stop) {
            (Some((file, position)), Some(LastStop::Clean(_))) => {
                errors.push(io::Error::new(ErrorKind::InvalidData, format!("{file} is damaged at byte {position}")));
            }
            (Some((file, position)), _) if !is_running => warnings.push(format!("{file} from byte {position} {TORN}")),
            _ => {}
        }
        if last_stop == Some(LastStop::CrashWithTornRound) && !is_running {
            warnings.push(format!("the journal's last round {TORN}"));
        }
        Ok(Self { is_running, last_stop, topics: by_topic(&metadata, found), metadata, warnings, errors })
    }

    pub fn state(&self) -> &'static str {
        match self.last_stop {
            _ if self.is_running => "running",
            Some(LastStop::Clean(_)) => "stopped cleanly",
            Some(LastStop::Crash | LastStop::CrashWithTornRound) => "stopped suddenly",
            Some(LastStop::DataLost) => "stopped before it joined",
            None => "cannot start",
        }
    }
}

/// The fault is this process's, and says nothing of the directory.
fn is_ours(error: &io::Error) -> bool {
    matches!(error.kind(), ErrorKind::PermissionDenied | ErrorKind::Unsupported)
}

fn by_topic(metadata: &StoredMetadata, mut logs: Vec<StoredLog>) -> Vec<Topic> {
    let known = metadata.image.topics().map(|topic| {
        let (name, partitions) = (Some(topic.name.clone()), Some(topic.partitions.len()));
        (topic.id, Topic { id: topic.id, name, partitions, logs: Vec::new() })
    });
    let mut topics = BTreeMap::from_iter(known);
    logs.sort_by_key(|log| log.partition);
    for log in logs {
        let id = log.partition.topic;
        topics.entry(id).or_insert(Topic { id, name: None, partitions: None, logs: Vec::new() }).logs.push(log);
    }
    let mut topics = Vec::from_iter(topics.into_values());
    topics.sort_by(|a, b| (a.name.is_none(), &a.name).cmp(&(b.name.is_none(), &b.name)));
    topics
}
