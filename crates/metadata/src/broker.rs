//! A node, as the rest of the cluster knows it.

use std::fmt;
use std::ops::RangeInclusive;

use serde::{Deserialize, Serialize};
use sortie_protocol::{BrokerEpoch, BrokerId};

use crate::ClusterVersion;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Broker {
    pub id: BrokerId,
    /// The image's version just after this registration. Zero for a founder that has yet to register.
    pub epoch: BrokerEpoch,
    pub disk: DiskId,
    /// The process that registered.
    pub process: ProcessId,
    /// `None` for a lone node on a wildcard address, whose clients are given the address that they reached.
    pub client: Option<Endpoint>,
    /// `HOST:PORT`.
    pub peer: String,
    pub rack: Option<String>,
    pub versions: RangeInclusive<ClusterVersion>,
    pub state: BrokerState,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum BrokerState {
    Active,
    /// Still serves what no other node can take over, and is given nothing new.
    ShuttingDown,
    /// Taken for dead: it leads nothing and is in no ISR.
    Fenced,
}

impl Broker {
    /// Whether it may be elected or join an ISR.
    pub fn is_active(&self) -> bool {
        self.state == BrokerState::Active
    }

    pub fn is_fenced(&self) -> bool {
        self.state == BrokerState::Fenced
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Endpoint {
    /// A name or an address. An IPv6 address has no brackets.
    pub host: String,
    pub port: u16,
}

impl Endpoint {
    /// Reads `HOST:PORT`.
    pub fn parse(address: &str) -> Option<Self> {
        let (host, port) = address.rsplit_once(':')?;
        Some(Self { host: host.trim_matches(['[', ']']).to_owned(), port: port.parse().ok()? })
    }
}

impl fmt::Display for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { host, port } = self;
        if host.contains(':') { write!(f, "[{host}]:{port}") } else { write!(f, "{host}:{port}") }
    }
}

/// Names one life of a data directory: it is drawn at random when the directory is first used.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct DiskId(pub u128);

impl From<u64> for DiskId {
    fn from(number: u64) -> Self {
        Self(number.into())
    }
}

impl fmt::Display for DiskId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:032x}", self.0)
    }
}

/// Drawn at random each time that a node starts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProcessId(pub u64);

/// How a node's previous process ended, as far as its disk can tell. It decides what the node is still trusted to hold.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum LastStop {
    /// The process with this epoch synced everything.
    Clean(BrokerEpoch),
    /// Most likely only what was never synced is gone. But a copy of the disk that was taken while the node ran looks
    /// the same.
    Crash,
    /// The journal's last round was damaged and dropped. Most likely it was never synced, but nothing proves that.
    CrashWithTornRound,
    /// The directory is new or was wiped.
    DataLost,
}
