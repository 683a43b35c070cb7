//! The `identity` file: which disk this is, and which cluster it belongs to.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use sortie_host::{Disk, Format, Host, Queue};
use sortie_metadata::{DiskId, Founding};

const PATH: &str = "identity";
const FORMAT: Format = Format { magic: b"sortiden", version: 1 };

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) disk: DiskId,
    /// Set once and for good, before the node exchanges a single Raft message.
    pub(crate) founding: Option<Founding>,
}

impl Identity {
    pub(crate) async fn load(host: &Host) -> io::Result<Option<Self>> {
        // A killed process may have renamed the file into place without making that durable.
        host.blocking(Queue::Metadata, |disk| disk.sync_dir("").and_then(|()| Self::read(disk))).await
    }

    pub(crate) fn read(disk: &dyn Disk) -> io::Result<Option<Self>> {
        let undecodable = |_| io::Error::new(ErrorKind::InvalidData, format!("{PATH} cannot be decoded"));
        FORMAT.load(disk, PATH)?.map(|bytes| postcard::from_bytes(&bytes).map_err(undecodable)).transpose()
    }

    pub(crate) async fn save(&self, host: &Host) -> io::Result<()> {
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        host.blocking(Queue::Metadata, move |disk| FORMAT.save(disk, PATH, &bytes)).await
    }
}
