//! A node's membership of its cluster: the Raft log of metadata, founding and joining, and liveness. It drives the
//! decisions of `sortie-controller`, and knows nothing of client requests.
//!
//! Everything here runs on a thread and on connections of its own, so that data traffic cannot cause an election.

mod addresses;
mod admin;
mod barriers;
mod commands;
mod controller;
mod damaged;
mod error;
mod heartbeats;
mod identity;
mod inspect;
mod join;
mod messages;
mod opening;
mod peers;
mod raft;
mod salvage;
mod server;
mod survey;
#[cfg(test)]
mod tests;

use std::io;
use std::net::SocketAddr;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

pub use admin::Items;
pub use error::StartError;
pub use inspect::StoredMetadata;
pub use messages::{QuorumMember, QuorumReport, list_messages};
use parking_lot::Mutex;
pub use salvage::{new_quorum, salvage};
use sortie_config::Settings;
pub use sortie_controller::{
    Alteration, CreatedTopic, Edit, IsrChange, IsrOutcome, LogEnd, NewPartitions, NewTopic, Target, check_topic_name,
};
use sortie_controller::{QuorumStep, Verdict};
use sortie_host::{Host, Instant, Listener, Stream, Task};
use sortie_metadata::{DiskId, Founding, Image, LastStop, ProcessId};
pub use sortie_peer::Catalogue;
use sortie_peer::{Introduction, Service};
use sortie_protocol::{BrokerEpoch, BrokerId, PartitionId, ProducerId};
use tokio::sync::{Semaphore, watch};

use crate::barriers::Barriers;
use crate::controller::Controller;
use crate::identity::Identity;
use crate::messages::Command;
use crate::peers::Peers;
use crate::raft::Raft;
use crate::server::Lobby;

/// The pause before trying again what may succeed at any moment.
const RETRY: Duration = Duration::from_millis(20);
/// How many commands for clients a node has under way at once.
const CLIENT_COMMANDS: usize = 32;

/// The node's replicas, as far as elections need to know them. Called on the controller's thread, so it must not block.
pub trait LocalLogs: Send + Sync {
    /// `None` declines to answer, since the disk may hold records that the log lacks. Only an operator can then make
    /// this replica the leader.
    fn end(&self, partition: PartitionId) -> Option<LogEnd>;
    /// There is no replica on this disk.
    fn is_empty(&self) -> bool;
    /// Storage was moved aside, which may or may not hold replicas.
    fn has_damaged(&self) -> bool;
}

pub struct Startup {
    pub peer_listener: Listener,
    /// As bound.
    pub client_address: SocketAddr,
    pub last_stop: LastStop,
    pub logs: Arc<dyn LocalLogs>,
}

/// This process's registration.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Me {
    pub id: BrokerId,
    pub epoch: BrokerEpoch,
}

/// Cheap to clone.
#[derive(Clone)]
pub struct Cluster {
    node: Arc<Node>,
    tasks: Arc<Mutex<Vec<Task>>>,
    producer_ids: Arc<tokio::sync::Mutex<Range<ProducerId>>>,
}

/// What the tasks share.
struct Node {
    host: Host,
    settings: Arc<Settings>,
    disk: DiskId,
    process: ProcessId,
    founding: OnceLock<Founding>,
    /// As last saved.
    identity: Mutex<Identity>,
    logs: Arc<dyn LocalLogs>,
    peers: Arc<Peers>,
    raft: Raft,
    images: watch::Receiver<Arc<Image>>,
    controller: Controller,
    client_commands: Semaphore,
    barriers: Barriers,
    /// Connections for the services of other crates.
    replication: Lobby,
    transactions: Lobby,
    joined: watch::Sender<Option<Result<Me, StartError>>>,
    last_contact: Mutex<Instant>,
    controller_version: AtomicU64,
    stopping: Mutex<bool>,
}

impl Cluster {
    /// The caller has locked the disk. Returns without waiting for any other node.
    pub async fn start(host: &Host, settings: Arc<Settings>, startup: Startup) -> Result<Self, StartError> {
        let Startup { peer_listener, client_address, last_stop, logs } = startup;
        let host = host.dedicated("controller");
        let (identity, storage) = opening::open(&host, !settings.peers.is_empty(), &*logs).await?;
        let (disk, founding) = (identity.disk, identity.founding.clone());
        let (process, images) = (ProcessId(host.random()), storage.images());
        let me = Introduction { cluster: founding.as_ref().map(|f| f.cluster), disk, process, address: None };
        let peers = Arc::new(Peers::new(&host, &settings, me, images.clone()));
        let (controller, inbox) = Controller::new();
        let (barriers, waiting) = Barriers::new();
        let node = Arc::new(Node {
            raft: Raft::start(&host, &settings, storage, peers.clone()).await?,
            host: host.clone(),
            settings,
            disk,
            process,
            founding: founding.map_or_else(OnceLock::new, OnceLock::from),
            identity: Mutex::new(identity),
            logs,
            peers,
            images,
            controller,
            client_commands: Semaphore::new(CLIENT_COMMANDS),
            barriers,
            replication: Lobby::new(),
            transactions: Lobby::new(),
            joined: watch::Sender::new(None),
            last_contact: Mutex::new(host.now()),
            controller_version: AtomicU64::new(0),
            stopping: Mutex::new(false),
        });
        let arrival = join::Arrival { peer_address: peer_listener.local_address(), client_address, last_stop };
        let tasks = vec![
            host.spawn(server::run(node.clone(), peer_listener)),
            host.spawn(controller::run(node.clone(), inbox)),
            host.spawn(barriers::run(node.clone(), waiting)),
            host.spawn(heartbeats::run(node.clone())),
            host.spawn(join::run(node.clone(), arrival)),
            host.spawn(halt_if_raft_fails(node.clone())),
        ];
        Ok(Self { node, tasks: Arc::new(Mutex::new(tasks)), producer_ids: Arc::default() })
    }

    /// Resolves when the image shows this process as registered and active, and so is caught up (C3). An error cannot
    /// be waited out.
    pub async fn joined(&self) -> Result<Me, StartError> {
        let mut joined = self.node.joined.subscribe();
        joined
            .wait_for(Option::is_some)
            .await
            .ok()
            .and_then(|joined| joined.clone())
            .unwrap_or(Err(StartError::Stopped))
    }

    /// The images only move forward.
    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.node.images.clone()
    }

    /// What this node started with, and on top of that what admin clients have changed. It is worked out at each call.
    pub fn settings(&self) -> Settings {
        let image = self.node.image();
        let me = image.broker_with_disk(self.node.disk).map(|broker| broker.id);
        image.configs().layers(&self.node.settings, me).settings()
    }

    pub fn controller(&self) -> Option<BrokerId> {
        let leader = self.node.raft.term()?.leader();
        self.node.image().broker_with_disk(leader).map(|broker| broker.id)
    }

    /// When a controller with a majority last answered our heartbeat.
    pub fn last_contact(&self) -> Instant {
        *self.node.last_contact.lock()
    }

    /// The version of the controller's image at that time. Zero on the first controller itself.
    pub fn controller_version(&self) -> u64 {
        self.node.controller_version.load(SeqCst)
    }

    /// Until a new disk has the vote of the one that it replaced, the quorum survives one failure fewer.
    pub fn voters_are_changing(&self) -> bool {
        let quorum = self.node.raft.quorum();
        let next = quorum.next_step(&self.node.image(), &Default::default(), quorum.voters.len());
        !self.node.raft.quorum_is_settled()
            || matches!(next, Some(QuorumStep::AddLearners(_) | QuorumStep::SetVoters(_)))
    }

    pub async fn dial_replication(&self, to: BrokerId) -> io::Result<Stream> {
        self.dial(to, Service::Replication).await
    }

    pub async fn dial_transactions(&self, to: BrokerId) -> io::Result<Stream> {
        self.dial(to, Service::Transactions).await
    }

    /// An authenticated stream on the caller's thread, with nothing read beyond the handshake.
    async fn dial(&self, to: BrokerId, service: Service) -> io::Result<Stream> {
        let disk = self.node.image().broker(to).map(|broker| broker.disk).ok_or(io::ErrorKind::NotFound)?;
        self.node.peers.dial(disk, service).await
    }

    /// The other end of [`Cluster::dial_replication`]. Safe to cancel.
    pub async fn accept_replication(&self) -> Stream {
        self.node.replication.take().await
    }

    /// The same for transactions.
    pub async fn accept_transactions(&self) -> Stream {
        self.node.transactions.take().await
    }

    /// Has other nodes take over whatever they can, the controller's work included. Every wait is bounded.
    pub async fn hand_over(&self) {
        let node = &self.node;
        *node.stopping.lock() = true;
        let Some(Ok(me)) = node.joined.borrow().clone() else { return };
        let steps = async {
            if node.image().brokers().any(|broker| broker.id != me.id && broker.is_active()) {
                _ = node.command::<()>(Command::ShutDown(me.id, me.epoch), node.usual_deadline()).await;
            }
            let (image, voters) = (node.image(), node.raft.quorum().voters);
            let heirs = image.brokers().filter(|b| b.id != me.id && b.is_active() && voters.contains(&b.disk));
            if let Some(heir) = heirs.min_by_key(|broker| node.verdict(broker) != Verdict::Alive)
                && node.raft.is_leader()
            {
                node.raft.transfer_leadership(heir.disk).await;
                // The heir may need this node's vote.
                while node.raft.term().is_none_or(|term| term.leader() == node.disk) {
                    node.raft.term_differs_from(node.raft.term()).await;
                }
            }
        };
        // When all nodes are stopped at once, the last ones have nobody left to ask.
        let hopeless = async {
            while !node.quorum_is_gone() {
                node.host.sleep(RETRY).await;
            }
        };
        let either = async {
            tokio::select! {
                biased;
                () = hopeless => {}
                () = steps => {}
            }
        };
        _ = node.host.timeout_at(node.usual_deadline(), either).await;
    }

    /// Closes the peer port, and leaves the metadata log.
    pub async fn stop(&self) {
        self.tasks.lock().clear();
        self.node.joined.send_modify(|joined| _ = joined.get_or_insert(Err(StartError::Stopped)));
        self.node.raft.stop().await;
        self.node.peers.close_idle();
    }
}

impl Node {
    fn image(&self) -> Arc<Image> {
        self.images.borrow().clone()
    }

    /// Only the task that joins calls it.
    async fn change_identity(&self, change: impl FnOnce(&mut Identity)) -> io::Result<()> {
        let mut identity = self.identity.lock().clone();
        change(&mut identity);
        let saved = identity.save(&self.host).await?;
        *self.identity.lock() = saved;
        Ok(())
    }

    fn has_joined(&self) -> bool {
        matches!(*self.joined.borrow(), Some(Ok(_)))
    }

    fn had_contact(&self, at: Instant) {
        let mut last = self.last_contact.lock();
        *last = at.max(*last);
    }
}

/// How long a healthy node may take to answer.
fn patience(settings: &Settings) -> Duration {
    8 * settings.broker_heartbeat_interval
}

async fn halt_if_raft_fails(node: Arc<Node>) {
    let cause = node.raft.failure().await;
    node.host.halt(format!("the metadata log failed: {cause}")).await
}
