//! The metadata in `raft/`, with no Raft running.

use std::sync::Arc;

use sortie_host::Disk;

use super::{check, log, log_file, machine};
use crate::StoredMetadata;

pub(crate) fn inspect(disk: &dyn Disk, found: &mut StoredMetadata) {
    // The log first: a running node drops entries only once its snapshot has them.
    let mut state = log::State::default();
    match log_file::read(disk) {
        Ok((steps, torn_at)) => {
            state = log::State::after(steps);
            found.torn_at = torn_at.map(|position| (log_file::PATH, position));
        }
        Err(error) => found.errors.push(error),
    }
    let snapshot = match machine::load(disk) {
        Ok(snapshot) => snapshot,
        Err(error) => return found.errors.push(error),
    };
    found.image = snapshot.image.clone();
    found.errors.extend(check::replay(&state, &snapshot, Arc::make_mut(&mut found.image)).err());
}
