//! Starts a node's parts in order, and stops them.

use std::io::{self, ErrorKind};
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sortie_cluster::{Cluster, Startup};
use sortie_config::Settings;
use sortie_coordinator::{Groups, Transactions};
use sortie_host::{Host, Listener, Queue, Task};
use sortie_metadata::LastStop;
use sortie_protocol::BrokerId;
use sortie_replica::{Logs, Replicas};
use sortie_storage::Quarantine;
use tokio::sync::watch;

use crate::memory::Memory;
use crate::{Broker, connection};

/// Until the node serves, clients are kept waiting for this long and then turned away, to try another node.
const PATIENCE: Duration = Duration::from_secs(1);
/// After a handover, the time for the answers that send clients to the new leaders to get out.
const FAREWELL: Duration = Duration::from_millis(50);

/// Each is one line that says what to do.
#[derive(Clone, Debug, thiserror::Error)]
pub enum StartError {
    #[error("another node is using the data directory {0}; stop it, or choose another with --data-dir")]
    DirectoryInUse(String),
    #[error("cannot use the data directory: {0}; fix that, or choose another with --data-dir")]
    Directory(String),
    #[error(
        "the data directory {dir} is damaged: {cause}; nothing was changed. With no --peers to refill from, run \
         `sortie repair {dir}` to salvage what is left"
    )]
    Damaged { dir: String, cause: String },
    #[error("cannot listen on {address}: {cause}; choose another address with {flag}")]
    Listen { address: String, flag: &'static str, cause: String },
    #[error(transparent)]
    Cluster(Arc<sortie_cluster::StartError>),
}

#[derive(Clone)]
pub struct Node(Arc<Parts>);

struct Parts {
    host: Host,
    cluster: Cluster,
    logs: Arc<Logs>,
    client_address: SocketAddr,
    joined: watch::Receiver<Option<Result<Arc<Broker>, StartError>>>,
    /// Joins, and then owns every client connection.
    server: Mutex<Option<Task>>,
    stopping: Mutex<bool>,
}

impl Node {
    /// Recovers the data directory and opens the ports. It does not wait for other nodes.
    pub async fn start(host: Host, settings: Arc<Settings>) -> Result<Self, StartError> {
        let dir = settings.data_dir.display().to_string();
        let unusable = |error: io::Error| match error.kind() {
            ErrorKind::WouldBlock => StartError::DirectoryInUse(dir.clone()),
            ErrorKind::InvalidData => StartError::Damaged { dir: dir.clone(), cause: error.to_string() },
            _ => StartError::Directory(error.to_string()),
        };
        host.blocking(Queue::Metadata, |disk| disk.lock()).await.map_err(unusable)?;
        let clients = listen(&host, &settings.listen, "--listen").await?;
        let peer_listener = listen(&host, &settings.peer_listen, "--peer-listen").await?;
        let options = crate::memory::storage_options(&settings);
        let can_refill = !settings.peers.is_empty();
        let (storage, quarantine) = Quarantine::open(&host, options, can_refill).await.map_err(unusable)?;
        let logs = Logs::new(storage, quarantine);

        let client_address = clients.local_address();
        let last_stop = match logs.storage.last_stop() {
            sortie_storage::LastStop::Clean(epoch) => LastStop::Clean(epoch),
            sortie_storage::LastStop::Crash => LastStop::Crash,
            sortie_storage::LastStop::CrashWithTornRound => LastStop::CrashWithTornRound,
            sortie_storage::LastStop::DataLost => LastStop::DataLost,
        };
        let startup = Startup { peer_listener, client_address, last_stop, logs: logs.clone() };
        let cluster = Cluster::start(&host, settings.clone(), startup)
            .await
            .map_err(|error| StartError::Cluster(error.into()))?;

        let (announce, joined) = watch::channel(None);
        let joining = join(host.clone(), settings, cluster.clone(), logs.clone());
        let server = host.spawn(serve(host.clone(), clients, joining, announce));
        let (server, stopping) = (Mutex::new(Some(server)), Mutex::new(false));
        Ok(Self(Arc::new(Parts { host, cluster, logs, client_address, joined, server, stopping })))
    }

    /// Waits until the node has joined its cluster and answers clients.
    pub async fn serving(&self) -> Result<BrokerId, StartError> {
        let mut joined = self.0.joined.clone();
        let outcome = joined.wait_for(Option::is_some).await.ok().and_then(|outcome| outcome.clone());
        match outcome {
            Some(outcome) => outcome.map(|broker| broker.me.id),
            None => std::future::pending().await,
        }
    }

    pub fn client_address(&self) -> SocketAddr {
        self.0.client_address
    }

    fn broker(&self) -> Option<Arc<Broker>> {
        self.0.joined.borrow().clone()?.ok()
    }

    /// Whether it is safe to restart the next node, and if not, why.
    pub fn readiness(&self) -> Result<(), String> {
        let broker = self.broker().ok_or("the node has not joined its cluster yet")?;
        if *self.0.stopping.lock() {
            return Err("the node is stopping".into());
        }
        if broker.host.now().saturating_duration_since(broker.cluster.last_contact())
            > broker.settings.broker_session_timeout
        {
            return Err("the controller does not answer".into());
        }
        let image = broker.replicas.image();
        if image.version() < broker.cluster.controller_version() {
            return Err("the node's metadata is behind the controller's".into());
        }
        if !image.is_active(broker.me.id) {
            return Err("the controller has taken the node for dead".into());
        }
        if broker.cluster.voters_are_changing() {
            return Err("the voters of the metadata log are changing".into());
        }
        match broker.replicas.out_of_sync() {
            0 => Ok(()),
            count => Err(format!("{count} of the node's replicas are not in sync")),
        }
    }

    /// Hands leadership over, closes every connection, and marks the stop as clean.
    pub async fn stop(&self) {
        let Parts { host, cluster, logs, server, stopping, .. } = &*self.0;
        *stopping.lock() = true;
        let broker = self.broker();
        if let Some(broker) = &broker {
            cluster.hand_over().await;
            if broker.replicas.image().brokers().count() > 1 {
                host.sleep(FAREWELL).await;
            }
        }
        drop(server.lock().take());
        if let Some(broker) = &broker {
            broker.replicas.stop();
        }
        logs.storage.close(broker.map(|broker| broker.me.epoch)).await;
        cluster.stop().await;
    }
}

async fn listen(host: &Host, address: &str, flag: &'static str) -> Result<Listener, StartError> {
    host.listen(address).await.map_err(|error| StartError::Listen {
        address: address.into(),
        flag,
        cause: error.to_string(),
    })
}

async fn join(
    host: Host,
    settings: Arc<Settings>,
    cluster: Cluster,
    logs: Arc<Logs>,
) -> Result<Arc<Broker>, StartError> {
    let me = cluster.joined().await.map_err(|error| StartError::Cluster(error.into()))?;
    logs.storage.acknowledge_stop().await;
    let replicas = Replicas::start(&host, settings.clone(), cluster.clone(), me, logs).await;
    let groups = Groups::start(host.clone(), settings.clone(), replicas.clone(), me.id);
    let transactions =
        Transactions::start(host.clone(), settings.clone(), cluster.clone(), replicas.clone(), groups.clone(), me.id);
    let memory = Memory::new(&settings);
    Ok(Arc::new(Broker { host, settings, me, cluster, replicas, groups, transactions, memory }))
}

async fn serve(
    host: Host,
    mut clients: Listener,
    joining: impl Future<Output = Result<Arc<Broker>, StartError>>,
    announce: watch::Sender<Option<Result<Arc<Broker>, StartError>>>,
) {
    let turn_away = async {
        host.sleep(PATIENCE).await;
        loop {
            drop(connection::next(&host, &mut clients).await);
        }
    };
    let joined = tokio::select! {
        biased;
        joined = joining => joined,
        never = turn_away => never,
    };
    announce.send_replace(Some(joined.clone()));
    if let Ok(broker) = joined {
        connection::accept(broker, clients).await;
    }
}
