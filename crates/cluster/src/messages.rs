//! What nodes ask of each other, apart from replicating partitions.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use sortie_controller::{Alteration, Comparison, IsrChange, LogEnd, NewPartitions, NewTopic, Registration};
use sortie_metadata::{DiskId, Founding, ProcessId};
use sortie_peer::Catalogue;
use sortie_protocol::{BrokerEpoch, BrokerId, LeaderEpoch, PartitionId, TopicId};

use crate::raft;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Heartbeat,
    Raft(raft::Request),
    /// Asks the controller to send us the log.
    Admit,
    Command(Command),
    LogEnds(Vec<PartitionId>),
}

/// In the order of the requests. Untagged, because the caller knows which to expect.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Reply {
    Heartbeat(Pulse),
    Raft(raft::Reply),
    Admit(()),
    /// `None` from a node that is not the controller, or stopped being it before it knew the outcome.
    Command(Option<Decided>),
    LogEnds(LogEnds),
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Pulse {
    pub(crate) process: ProcessId,
    /// Of its image.
    pub(crate) version: u64,
    pub(crate) stopping: bool,
    pub(crate) is_controller: bool,
    /// It is the controller, and a majority has lately said so.
    pub(crate) has_majority: bool,
}

/// Work for the controller. Each may arrive twice, or late.
#[derive(Clone, Serialize, Deserialize)]
pub(crate) enum Command {
    /// Does nothing, but its answer has the committed version.
    Barrier,
    Register(Registration),
    ShutDown(BrokerId, BrokerEpoch),
    /// Each topic comes with a random token.
    CreateTopics {
        topics: Vec<(NewTopic, u128)>,
        validate_only: bool,
    },
    DeleteTopics(Vec<TopicId>),
    ChangeIsr(Vec<IsrChange>),
    IssueProducerIds,
    CreatePartitions {
        topics: Vec<NewPartitions>,
        validate_only: bool,
    },
    AlterConfigs {
        alterations: Vec<Alteration>,
        validate_only: bool,
    },
    ElectPreferred(Vec<PartitionId>),
    /// Each comparison comes with its candidates' answers.
    ElectByLogs(Vec<(Comparison, Vec<Option<LogEnd>>)>),
    DescribeQuorum,
    Resign(PartitionId, LeaderEpoch),
}

impl Command {
    /// Clients can cause any number of these at once. A node sends the others one at a time.
    pub(crate) fn is_from_a_client(&self) -> bool {
        !matches!(
            self,
            Self::Barrier | Self::Register(_) | Self::ShutDown(..) | Self::ChangeIsr(_) | Self::IssueProducerIds
        )
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Decided {
    /// An image of this version shows the outcome.
    pub(crate) version: u64,
    /// Encoded, since its type depends on the command.
    pub(crate) outcome: Vec<u8>,
}

#[derive(Serialize, Deserialize)]
pub(crate) struct LogEnds {
    pub(crate) process: ProcessId,
    /// `None` declines to answer.
    pub(crate) ends: Vec<Option<LogEnd>>,
}

/// The metadata log, as its leader sees it. Positions count entries.
#[derive(Serialize, Deserialize)]
pub struct QuorumReport {
    pub leader: DiskId,
    pub term: u64,
    pub committed: u64,
    /// The leader is among them.
    pub members: Vec<QuorumMember>,
}

#[derive(Serialize, Deserialize)]
pub struct QuorumMember {
    pub disk: DiskId,
    pub votes: bool,
    /// `None`, as is the next, if it has not answered this leader.
    pub end: Option<u64>,
    pub silent_for: Option<Duration>,
}

/// The one reply of the discovery service.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Status {
    pub(crate) founding: Option<Founding>,
    /// Its `--peers`, sorted.
    pub(crate) peers: Vec<String>,
    /// The controller's disk and address.
    pub(crate) controller: Option<(DiskId, String)>,
}

/// The requests, each reply, and the outcomes of commands.
pub fn list_messages(catalogue: &mut impl Catalogue) {
    use sortie_controller::{CreatedTopic, IsrOutcome, RegistrationError};
    use sortie_protocol::{ApiError, ProducerId};

    catalogue.add::<Request>();
    raft::list_messages(catalogue);
    catalogue.add::<Command>();
    catalogue.add::<Pulse>();
    catalogue.add::<Option<Decided>>();
    catalogue.add::<LogEnds>();
    catalogue.add::<Status>();
    catalogue.add::<Result<(BrokerId, BrokerEpoch), RegistrationError>>();
    catalogue.add::<Vec<Result<CreatedTopic, ApiError>>>();
    catalogue.add::<Vec<Result<(), ApiError>>>();
    catalogue.add::<QuorumReport>();
    catalogue.add::<Vec<IsrOutcome>>();
    catalogue.add::<std::ops::Range<ProducerId>>();
}
