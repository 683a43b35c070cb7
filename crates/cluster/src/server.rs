//! The peer port: shakes hands, and hands each connection to its service.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use sortie_host::{Listener, Stream, Task};
use sortie_metadata::DiskId;
use sortie_peer::{Channel, Service};
use sortie_protocol::PartitionId;
use tokio::sync::{Mutex, mpsc, oneshot};
use tracing::debug;

use crate::Node;
use crate::messages::{LogEnds, Pulse, Reply, Request, Status};

/// Of the connections that have yet to prove the secret, only this many are kept. The oldest goes first, so silent
/// ones cannot keep a peer out.
const MAX_HANDSHAKES: usize = 256;
const MAX_UNCLAIMED: usize = 256;

/// Where connections wait for the thread that serves them.
pub(crate) struct Lobby(mpsc::Sender<Stream>, Mutex<mpsc::Receiver<Stream>>);

impl Lobby {
    pub(crate) fn new() -> Self {
        let (entrance, exit) = mpsc::channel(MAX_UNCLAIMED);
        Self(entrance, Mutex::new(exit))
    }

    /// If nobody takes them, the caller finds its connection closed and tries again.
    fn leave(&self, stream: Stream) -> io::Result<()> {
        self.0.try_send(stream).map_err(|_| io::ErrorKind::ResourceBusy.into())
    }

    pub(crate) async fn take(&self) -> Stream {
        let mut exit = self.1.lock().await;
        loop {
            if let Some(Ok(stream)) = exit.recv().await.map(Stream::adopt) {
                return stream;
            }
        }
    }
}

pub(crate) async fn run(node: Arc<Node>, mut listener: Listener) {
    let mut handshakes: VecDeque<oneshot::Sender<()>> = VecDeque::new();
    let mut connections: Vec<Task> = Vec::new();
    loop {
        // The listener was bound on a thread that also carries data.
        match listener.accept().await.and_then(Stream::adopt) {
            Ok(stream) => {
                let (place, evicted) = oneshot::channel();
                handshakes.retain(|place| !place.is_closed());
                handshakes.push_back(place);
                connections.retain(|connection| !connection.is_finished());
                connections.push(node.host.spawn(serve(node.clone(), stream, evicted)));
                if handshakes.len() > MAX_HANDSHAKES {
                    handshakes.pop_front();
                    // Lets it close its socket.
                    tokio::task::yield_now().await;
                }
            }
            Err(error) => {
                debug!("cannot accept a peer connection: {error}");
                node.host.sleep(Duration::from_millis(10)).await;
            }
        }
    }
}

async fn serve(node: Arc<Node>, mut stream: Stream, evicted: oneshot::Receiver<()>) {
    let (remote, credentials) = (stream.remote, node.peers.credentials());
    let (service, peer) = tokio::select! {
        biased;
        accepted = credentials.accept(&node.host, &mut stream) => match accepted {
            Ok(accepted) => accepted,
            Err(error) => return debug!("refused a peer connection from {remote}: {error}"),
        },
        _ = evicted => return debug!("closed the peer connection from {remote} to make room for newer ones"),
    };
    node.peers.met(&peer);
    let node = &*node;
    let served = match service {
        Service::Discovery => Channel::new(stream).serve(|()| async { Some(node.status()) }).await,
        Service::Control => Channel::new(stream).serve(|request| node.answer(peer.disk, request)).await,
        Service::Replication => node.replication.leave(stream),
        Service::Transactions => node.transactions.leave(stream),
    };
    if let Err(error) = served {
        debug!("the peer connection from {remote} failed: {error}");
    }
}

impl Node {
    async fn answer(&self, from: DiskId, request: Request) -> Option<Reply> {
        Some(match request {
            Request::Heartbeat => Reply::Heartbeat(self.pulse()),
            Request::Raft(request) => Reply::Raft(self.raft.answer(request).await?),
            Request::Admit => {
                self.controller.admit(from, self.host.now());
                Reply::Admit(())
            }
            Request::Command(command) => Reply::Command(self.execute(command).await),
            Request::LogEnds(partitions) => Reply::LogEnds(self.log_ends(&partitions)),
        })
    }

    pub(crate) fn pulse(&self) -> Pulse {
        Pulse {
            process: self.process,
            version: self.images.borrow().version(),
            stopping: *self.stopping.lock(),
            is_controller: self.raft.is_leader(),
            has_majority: self.raft.has_majority(crate::patience(&self.settings) / 2),
        }
    }

    pub(crate) fn log_ends(&self, partitions: &[PartitionId]) -> LogEnds {
        let ends = partitions.iter().map(|&partition| self.logs.end(partition));
        LogEnds { process: self.process, ends: ends.collect() }
    }

    fn status(&self) -> Status {
        let address_of = |disk| match disk == self.disk {
            true => self.peers.me().address.clone(),
            false => self.peers.addresses_of(disk).into_iter().next(),
        };
        // A node that has just started still believes in the controller that it last had.
        let controller = self.raft.term().map(|term| term.leader()).filter(|_| self.has_joined());
        let mut peers = self.settings.peers.clone();
        peers.sort();
        Status {
            founding: self.founding.get().cloned(),
            peers,
            controller: controller.and_then(|disk| Some((disk, address_of(disk)?))),
        }
    }
}
