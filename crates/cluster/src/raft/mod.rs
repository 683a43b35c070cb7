//! The metadata log. All of openraft stays behind this module.

mod check;
mod inspect;
mod log;
mod log_file;
mod machine;
mod mark;
mod network;
mod remains;
mod runtime;
mod stored;
#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;
use std::{fmt, io};

use openraft::async_runtime::watch::WatchReceiver;
use openraft::raft::TransferLeaderRequest;
use openraft::{ChangeMembers, Config, EmptyNode, Instant, ReadPolicy, ServerState, SnapshotPolicy};
use serde::{Deserialize, Serialize};
use sortie_config::Settings;
use sortie_controller::{Quorum, QuorumStep};
use sortie_host::{Host, Queue};
use sortie_metadata::{Change, DiskId, Image};
use tokio::sync::watch;

pub(crate) use self::inspect::inspect;
pub(crate) use self::network::{Reply, Request, list_messages};
pub(crate) use self::remains::Remains;
use crate::messages::{QuorumMember, QuorumReport};
use crate::peers::Peers;

pub(crate) const DIRECTORY: &str = "raft";

openraft::declare_raft_types!(
    pub(crate) Types: D = Proposal, R = bool, NodeId = DiskId, Node = EmptyNode, AsyncRuntime = runtime::HostRuntime
);

type Vote = openraft::type_config::alias::VoteOf<Types>;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Proposal(Arc<Change>);

impl fmt::Display for Proposal {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} records on version {}", self.0.records.len(), self.0.base)
    }
}

/// The snapshot must have all that the log has dropped.
/// What `raft/` holds.
pub(crate) struct Storage {
    log: log::Log,
    machine: machine::Machine,
}

impl Storage {
    /// Only a new node may lack a log: one that has forgotten its vote must not vote again under the same name (C2).
    pub(crate) async fn open(host: &Host, is_new: bool) -> io::Result<Self> {
        let open = move |disk: &_| io::Result::Ok((log_file::LogFile::open(disk, is_new)?, machine::load(disk)?));
        let ((file, steps), snapshot) = host.blocking(Queue::Metadata, open).await?;
        let state = log::State::after(steps);
        check::replay(&state, &snapshot, &mut Image::clone(&snapshot.image))?;
        Ok(Self { log: log::Log::start(host, file, state), machine: machine::Machine::new(host, snapshot) })
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.log.is_empty()
    }

    pub(crate) fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.machine.images()
    }
}

/// One node's time as leader.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Term(Vote);

impl Term {
    pub(crate) fn leader(self) -> DiskId {
        self.0.leader_id.node_id
    }
}

/// This node's part in the log.
pub(crate) struct Raft(openraft::Raft<Types, machine::Machine>);

impl Raft {
    pub(crate) async fn start(
        host: &Host,
        settings: &Settings,
        storage: Storage,
        peers: Arc<Peers>,
    ) -> io::Result<Self> {
        let me = peers.me().disk;
        let network = network::Network { peers, timeout: crate::patience(settings) };
        let started = openraft::Raft::new(me, Arc::new(config(settings)), network, storage.log, storage.machine);
        runtime::scope(host, started).await.map(Self).map_err(io::Error::other)
    }

    /// Writes the first entry and stands for election, unless there is a log already.
    pub(crate) async fn initialize(&self, voters: BTreeSet<DiskId>) {
        _ = self.0.initialize(nodes(voters)).await;
    }

    /// `None` during an election. The leader may have died since it was last heard.
    pub(crate) fn term(&self) -> Option<Term> {
        let metrics = self.0.server_metrics();
        let metrics = metrics.borrow_watched();
        let leads_if_ours = metrics.vote.leader_id.node_id != metrics.id || metrics.state == ServerState::Leader;
        (metrics.vote.committed && metrics.vote.leader_id.term > 0 && leads_if_ours).then_some(Term(metrics.vote))
    }

    pub(crate) fn is_leader(&self) -> bool {
        self.term().is_some_and(|term| term.leader() == *self.0.node_id())
    }

    /// Whether this node leads, and a majority has said so within that time.
    pub(crate) fn has_majority(&self, within: Duration) -> bool {
        let confirmed = self.0.data_metrics().borrow_watched().last_quorum_acked;
        self.is_leader() && (self.quorum().voters.len() == 1 || confirmed.is_some_and(|at| at.elapsed() < within))
    }

    pub(crate) fn quorum(&self) -> Quorum {
        let membership = self.0.server_metrics().borrow_watched().membership_config.clone();
        Quorum { voters: membership.voter_ids().collect(), members: membership.nodes().map(|(&id, _)| id).collect() }
    }

    /// `None` unless this node leads.
    pub(crate) fn report(&self) -> Option<QuorumReport> {
        let (term, quorum) = (self.term().filter(|_| self.is_leader())?, self.quorum());
        let metrics = self.0.data_metrics().borrow_watched().clone();
        let (matched, heard) = (metrics.replication?, metrics.heartbeat?);
        let member = |&disk: &DiskId| {
            let (last, silent_for) = match disk == term.leader() {
                true => (metrics.last_log, Some(Duration::ZERO)),
                false => (
                    matched.get(&disk).copied().flatten(),
                    heard.get(&disk).and_then(Option::as_ref).map(|at| at.elapsed()),
                ),
            };
            QuorumMember { disk, votes: quorum.voters.contains(&disk), end: last.map(|id| id.index + 1), silent_for }
        };
        Some(QuorumReport {
            leader: term.leader(),
            term: term.0.leader_id.term,
            committed: metrics.local_committed.map_or(0, |id| id.index + 1),
            members: quorum.members.iter().map(member).collect(),
        })
    }

    pub(crate) async fn term_differs_from(&self, term: Option<Term>) {
        let mut metrics = self.0.server_metrics();
        while self.term() == term {
            if metrics.changed().await.is_err() {
                std::future::pending().await
            }
        }
    }

    /// Resolves, with the cause, if Raft stops.
    pub(crate) async fn failure(&self) -> String {
        let mut changes = self.0.server_metrics();
        while changes.changed().await.is_ok() {}
        let state = self.0.metrics().borrow_watched().running_state.clone();
        state.err().map_or_else(|| "it ended unexpectedly".to_owned(), |error| error.to_string())
    }

    /// Whether the change is known to have taken effect. If not, it may yet.
    pub(crate) async fn commit(&self, change: Change) -> bool {
        self.0.client_write(Proposal(Arc::new(change))).await.is_ok_and(|response| response.data)
    }

    /// Whether this node still leads. If so, its image holds all that was committed before the call.
    pub(crate) async fn confirm_leadership(&self) -> bool {
        self.0.ensure_linearizable(ReadPolicy::ReadIndex).await.is_ok()
    }

    /// A change of voters goes through a joint configuration, which an earlier leader may have left half done.
    pub(crate) fn unfinished_step(&self) -> Option<QuorumStep> {
        match &self.0.server_metrics().borrow_watched().membership_config.get_joint_config()[..] {
            [_, .., last] => Some(QuorumStep::SetVoters(last.clone())),
            _ => None,
        }
    }

    /// Whether the latest change of members that this node knows of is whole and committed.
    pub(crate) fn quorum_is_settled(&self) -> bool {
        let metrics = self.0.server_metrics().borrow_watched().clone();
        self.unfinished_step().is_none() && metrics.membership_config == metrics.committed_membership_config
    }

    pub(crate) async fn change_quorum(&self, step: QuorumStep) -> bool {
        let change = match step {
            QuorumStep::AddLearners(disks) => ChangeMembers::AddNodes(nodes(disks)),
            QuorumStep::SetVoters(disks) => ChangeMembers::ReplaceAllVoters(disks),
            QuorumStep::RemoveLearners(disks) => ChangeMembers::RemoveNodes(disks),
        };
        self.0.change_membership(change, true).await.is_ok()
    }

    pub(crate) async fn transfer_leadership(&self, to: DiskId) {
        _ = self.0.trigger().transfer_leader(to).await;
    }

    /// Stops waiting for a leader that is known to be gone. A majority has to agree, through the pre-vote.
    pub(crate) async fn give_up_on(&self, term: Term) {
        if self.term() == Some(term) {
            // A transfer is openraft's only way to end a lease early. It is safe because no read relies on leases.
            _ = self.0.handle_transfer_leader(TransferLeaderRequest::new(term.0, term.leader(), None)).await;
            _ = self.0.trigger().elect(true).await;
        }
    }

    pub(crate) async fn stop(&self) {
        _ = self.0.shutdown().await;
    }
}

fn nodes(disks: BTreeSet<DiskId>) -> BTreeMap<DiskId, EmptyNode> {
    disks.into_iter().map(|disk| (disk, EmptyNode::default())).collect()
}

fn config(settings: &Settings) -> Config {
    let heartbeat_interval = settings.broker_heartbeat_interval.as_millis() as u64;
    // A follower waits for the maximum and then for a drawn timeout. So a frozen leader is replaced after six or seven
    // heartbeats, which by default is in time for its successor to fence it at the eighth.
    let election_timeout_min = (heartbeat_interval * 12).div_ceil(5);
    Config {
        heartbeat_interval,
        election_timeout_min,
        election_timeout_max: election_timeout_min * 3 / 2,
        enable_pre_vote: Some(true),
        // A former leader would campaign at its start without a pre-vote, and unseat its successor.
        enable_leader_restore: Some(false),
        // A node may be started on an old copy of its directory. The leader then sends the missing entries again.
        allow_log_reversion: Some(true),
        backoff: Some("100ms".to_owned()),
        // One entry can touch every partition, so few are kept.
        snapshot_policy: SnapshotPolicy::LogsSinceLast(256),
        max_in_snapshot_log_to_keep: 64,
        install_snapshot_timeout: 60_000,
        ..Config::default()
    }
}
