//! The `identity` file and its copy: which disk this is, and which cluster it belongs to.

use std::io::{self, ErrorKind};

use serde::{Deserialize, Serialize};
use sortie_host::{Disk, Format, Host, Queue};
use sortie_metadata::{DiskId, Founding};

/// Without either, nothing would say whose logs the directory holds.
const PATHS: [&str; 2] = ["identity", "identity.copy"];
const FORMAT: Format = Format { magic: b"sortiden", version: 1 };

#[derive(Clone, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Identity {
    pub(crate) disk: DiskId,
    /// Set once and for good, before the node exchanges a single Raft message.
    pub(crate) founding: Option<Founding>,
    /// Grows with every save, so that an old file put back loses to the other.
    pub(crate) saves: u64,
    /// The ids that it gave up along with a damaged metadata log. The cluster may still know it by any of them.
    pub(crate) former: Vec<DiskId>,
    /// From such damage until the node has registered again.
    pub(crate) incident: Option<Incident>,
    /// It has been started with `--peers`, so other nodes may have its metadata.
    pub(crate) had_peers: bool,
    pub(crate) salvaged: Counts,
}

/// Where the last salvage started the counts, since the next may have only older metadata to go by.
#[derive(Clone, Copy, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Counts {
    pub(crate) leader_epoch: i32,
    pub(crate) producer_id: i64,
    pub(crate) version: u64,
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub(crate) struct Incident {
    pub(crate) cause: String,
    /// Both files were lost, so only its peer address tells which node this was.
    pub(crate) is_nameless: bool,
}

/// What the two files hold.
pub(crate) struct Copies {
    pub(crate) newest: Option<Identity>,
    /// The files that are damaged or missing.
    pub(crate) faults: Vec<(&'static str, io::Error)>,
    pub(crate) agree: bool,
}

impl Identity {
    pub(crate) fn read(disk: &dyn Disk) -> io::Result<Copies> {
        let (mut intact, mut faults) = (Vec::new(), Vec::new());
        for path in PATHS {
            match Self::read_one(disk, path) {
                Ok(identity) => intact.push(identity),
                Err(error) if error.kind() == ErrorKind::InvalidData => faults.push((path, error)),
                Err(error) => return Err(error),
            }
        }
        let agree = matches!(&intact[..], [one, other] if one == other);
        Ok(Copies { newest: intact.into_iter().rev().max_by_key(|identity| identity.saves), faults, agree })
    }

    fn read_one(disk: &dyn Disk, path: &str) -> io::Result<Self> {
        let damaged = |how| io::Error::new(ErrorKind::InvalidData, format!("{path} {how}"));
        let bytes = FORMAT.load(disk, path)?.ok_or_else(|| damaged("is missing"))?;
        let is_possible = |identity: &Self| identity.founding.iter().all(Founding::is_possible);
        postcard::from_bytes(&bytes).ok().filter(is_possible).ok_or_else(|| damaged("cannot be decoded"))
    }

    pub(crate) fn write(&mut self, disk: &dyn Disk) -> io::Result<()> {
        self.saves = self.saves.saturating_add(1);
        let bytes = postcard::to_stdvec(self).map_err(io::Error::other)?;
        PATHS.into_iter().try_for_each(|path| FORMAT.save(disk, path, &bytes))
    }

    pub(crate) async fn save(mut self, host: &Host) -> io::Result<Self> {
        host.blocking(Queue::Metadata, move |disk| self.write(disk).map(|()| self)).await
    }
}

impl Copies {
    pub(crate) fn describe_faults(&self) -> String {
        Vec::from_iter(self.faults.iter().map(|(_, error)| error.to_string())).join(", and ")
    }
}
