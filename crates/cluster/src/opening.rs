//! Opens the identity and the metadata log, and deals with any damage to them (D5).
//!
//! A node that may have forgotten a vote or an entry takes a new disk id, so it learns the log before it votes again
//! (C2). It keeps its cluster, so it founds no other, and it keeps its partitions' logs (C3).

use std::io::{self, ErrorKind};

use sortie_host::{Disk, Host, Queue};
use sortie_metadata::DiskId;
use tracing::{error, warn};

use crate::identity::{Copies, Identity, Incident};
use crate::raft::{Remains, Storage};
use crate::{LocalLogs, StartError, damaged};

pub(crate) async fn open(
    host: &Host,
    has_peers: bool,
    logs: &dyn LocalLogs,
) -> Result<(Identity, Storage), StartError> {
    // A killed process may have renamed a file into place without making that durable.
    let copies = host.blocking(Queue::Metadata, |disk| disk.sync_dir("").and_then(|()| Identity::read(disk))).await?;
    let Some(mut identity) = copies.newest.clone() else { return open_nameless(host, has_peers, logs, copies).await };
    let storage = match Storage::open(host, false).await {
        Err(error) if error.kind() == ErrorKind::InvalidData => {
            let incident = Incident { cause: error.to_string(), is_nameless: false };
            return start_over(host, has_peers, identity, incident, copies).await;
        }
        storage => storage?,
    };
    if !copies.agree || (has_peers && !identity.had_peers) {
        if !copies.faults.is_empty() {
            warn!("{}; it is written anew from the other copy", copies.describe_faults());
        }
        identity.had_peers |= has_peers;
        host.blocking(Queue::Metadata, move |disk| damaged::keep_identities(disk, &copies)).await?;
        identity = identity.save(host).await?;
    }
    Ok((identity, storage))
}

/// The directory is new, or else has lost both copies of its identity.
async fn open_nameless(
    host: &Host,
    has_peers: bool,
    logs: &dyn LocalLogs,
    copies: Copies,
) -> Result<(Identity, Storage), StartError> {
    let remains = host.blocking(Queue::Metadata, |disk| Remains::best(disk, None)).await?;
    let (founding, cause) = (remains.image.founding().cloned(), copies.describe_faults());
    if founding.is_some() {
        let identity = Identity { founding, ..Identity::default() };
        return start_over(host, has_peers, identity, Incident { cause, is_nameless: true }, copies).await;
    }
    if !logs.is_empty() || logs.has_damaged() {
        return Err(StartError::Nameless(cause));
    }
    // The log is made before the identity, so an empty one is no sign of a loss.
    match Storage::open(host, true).await {
        Ok(storage) if storage.is_empty() => {
            let identity = Identity { disk: new_disk_id(host), had_peers: has_peers, ..Identity::default() };
            Ok((identity.save(host).await?, storage))
        }
        Err(error) if error.kind() != ErrorKind::InvalidData => Err(error.into()),
        _ => Err(StartError::Nameless(cause)),
    }
}

/// The old log is out of the way before the new one is made, so after a crash at any step a start comes here again.
async fn start_over(
    host: &Host,
    has_peers: bool,
    mut identity: Identity,
    incident: Incident,
    copies: Copies,
) -> Result<(Identity, Storage), StartError> {
    let cause = incident.cause.clone();
    if !has_peers && identity.founding.is_some() {
        return Err(StartError::Damaged(cause));
    }
    let old = std::mem::replace(&mut identity.disk, new_disk_id(host));
    identity.former.extend((!incident.is_nameless).then_some(old));
    identity.incident.get_or_insert(incident);
    identity.had_peers |= has_peers;
    let steps = move |disk: &dyn Disk| {
        damaged::keep_identities(disk, &copies)?;
        identity.write(disk)?;
        io::Result::Ok((identity, damaged::move_raft(disk)?))
    };
    let (identity, place) = host.blocking(Queue::Metadata, steps).await?;
    let moved = place.map_or(String::new(), |place| format!("the metadata log was moved to {place}, and "));
    error!("{cause}; {moved}this node keeps its partitions and learns the metadata anew from the other nodes");
    Ok((identity, Storage::open(host, true).await?))
}

pub(crate) fn new_disk_id(host: &Host) -> DiskId {
    DiskId(u128::from_le_bytes(host.random_bytes()))
}
