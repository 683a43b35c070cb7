//! What a data directory says of its cluster, read without changing it.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use sortie_host::Disk;
use sortie_metadata::Image;
use sortie_protocol::BrokerId;

use crate::identity::Identity;
use crate::raft;

#[derive(Default)]
pub struct StoredMetadata {
    /// After the last entry of the Raft log, committed or not. If there are errors, as much as could be read.
    pub image: Arc<Image>,
    pub node: Option<BrokerId>,
    /// The node has peers, and has yet to learn from them what it lost of the metadata.
    pub awaits_peers: bool,
    /// Where the Raft log's intact frames end, if something follows that a start would take for a torn write.
    pub torn_at: Option<(&'static str, u64)>,
    /// Each names its file.
    pub errors: Vec<io::Error>,
}

impl StoredMetadata {
    pub fn read(disk: &dyn Disk) -> Self {
        let mut found = Self::default();
        raft::inspect(disk, &mut found);
        match Identity::read(disk) {
            Ok(copies) => {
                found.awaits_peers = copies.newest.as_ref().map_or(found.image.brokers().count() > 1, |identity| {
                    identity.had_peers && (identity.incident.is_some() || !found.errors.is_empty())
                });
                let disks = copies.newest.map_or(Vec::new(), |it| [it.former, vec![it.disk]].concat());
                found.node = found.image.brokers().find(|broker| disks.contains(&broker.disk)).map(|broker| broker.id);
                found.errors.extend(copies.faults.into_iter().map(|(_, error)| error));
            }
            Err(error) => found.errors.push(error),
        }
        found
    }

    /// What is wrong with `raft/`. Any other failure to read it is an error.
    pub(crate) fn raft_damage(disk: &dyn Disk) -> io::Result<Vec<String>> {
        let mut found = Self::default();
        raft::inspect(disk, &mut found);
        let damage = |error: io::Error| match error.kind() {
            ErrorKind::InvalidData => Ok(error.to_string()),
            _ => Err(error),
        };
        found.errors.into_iter().map(damage).collect()
    }
}
