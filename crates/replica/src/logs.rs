//! The logs on this node's disk, by partition.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use sortie_cluster::{LocalLogs, LogEnd};
use sortie_metadata::Image;
use sortie_protocol::{BrokerId, Offset, PartitionId};
use sortie_storage::{Log, Quarantine, Storage};

pub struct Logs {
    pub storage: Storage,
    pub(crate) quarantine: Quarantine,
    by_partition: Mutex<BTreeMap<PartitionId, Arc<Log>>>,
}

impl Logs {
    pub fn new(storage: Storage, quarantine: Quarantine) -> Arc<Self> {
        let by_partition = storage.logs().into_iter().map(|log| (log.partition(), log)).collect();
        Arc::new(Self { storage, quarantine, by_partition: Mutex::new(by_partition) })
    }

    pub(crate) fn open(&self, id: PartitionId) -> Arc<Log> {
        self.by_partition.lock().entry(id).or_insert_with(|| self.storage.new_log(id)).clone()
    }

    pub(crate) fn has_any(&self, id: PartitionId) -> bool {
        let log = self.by_partition.lock().get(&id).cloned();
        log.is_some_and(|log| log.lock().end() > Offset(0))
    }

    pub(crate) fn remove(&self, id: PartitionId) {
        let log = self.by_partition.lock().remove(&id);
        log.inspect(|log| log.remove());
    }

    /// Deletes the logs that were taken from this node while it was down. One that the metadata does not explain is
    /// kept aside, since the metadata may be what is wrong (C3).
    pub(crate) async fn drop_unassigned(&self, image: &Image, me: BrokerId) {
        let assigned = |id| image.partition(id).is_some_and(|partition| partition.replicas.contains(&me));
        let unassigned: Vec<_> = self.by_partition.lock().extract_if(.., |&id, _| !assigned(id)).collect();
        for (id, log) in unassigned {
            if image.partition(id).is_some() || image.was_deleted(id.topic) {
                log.remove();
            } else {
                let path = log.set_aside().await;
                tracing::warn!("the cluster does not know partition {id}; its files were moved to {path}");
            }
        }
    }
}

impl LocalLogs for Logs {
    fn end(&self, partition: PartitionId) -> Option<LogEnd> {
        if self.quarantine.holds(partition) {
            return None;
        }
        let Some(log) = self.by_partition.lock().get(&partition).cloned() else { return Some(LogEnd::default()) };
        let log = log.lock();
        Some(LogEnd { last_epoch: log.last_epoch(), offset: log.end(), start: log.start() })
    }

    fn is_empty(&self) -> bool {
        self.by_partition.lock().is_empty()
    }

    fn has_damaged(&self) -> bool {
        !self.quarantine.is_empty()
    }
}
