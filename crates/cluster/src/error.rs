//! Why a node cannot take its place in a cluster. Each is one line that says what to do.

use std::io::{self, ErrorKind};

use sortie_controller::RegistrationError;
use sortie_metadata::ClusterId;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StartError {
    #[error("cannot use the data directory: {0}")]
    Disk(String),
    #[error(
        "{0}; start the node with --peers if other nodes have its metadata, or else run `sortie repair` on its data \
         directory to salvage what is left"
    )]
    Damaged(String),
    #[error(
        "{0}, and the metadata log does not say which cluster the data directory belongs to; nothing was changed. \
         Move the directory away and start again: `sortie inspect` can still read its records"
    )]
    Nameless(String),
    #[error(
        "the data directory is from another cluster than the node at {peer}, which is in {theirs}; \
         correct --data-dir or --peers, or empty the directory to join that cluster"
    )]
    OtherCluster { peer: String, theirs: ClusterId },
    #[error(
        "the node at {peer} has another cluster secret; give every node the same SORTIE_CLUSTER_SECRET or \
         --cluster-secret-file"
    )]
    WrongSecret { peer: String },
    #[error("cannot talk to {peer}: {cause}; check --peers, and that the nodes run releases that work together")]
    Incompatible { peer: String, cause: String },
    #[error("--peers lists only this node, which is empty; list the other nodes too, or leave it out to run alone")]
    ListsOnlyItself,
    #[error(transparent)]
    Registration(#[from] RegistrationError),
    #[error("the node stopped before it had joined its cluster")]
    Stopped,
}

impl From<io::Error> for StartError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::InvalidData => Self::Damaged(error.to_string()),
            _ => Self::Disk(error.to_string()),
        }
    }
}
