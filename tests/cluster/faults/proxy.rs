//! Stands in front of every node's client and peer ports, so that links can be cut without root.
//!
//! A cut link behaves as TCP does when its packets are dropped: nothing arrives, not even the end of the stream, and if
//! the link is mended in time all of it arrives late.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::tcp::{ReadHalf, WriteHalf};
use tokio::net::{TcpListener, TcpStream};
use tokio::runtime::Runtime;
use tokio::sync::watch;

use super::NODES;
use crate::harness::{Node, Ports, raw};

/// Clients with this id have their requests dropped by a cut, and not delivered late. A commit that arrives after its
/// successor moves the group's offset back, in Kafka too.
pub const NEVER_LATE: &str = "never-late";
/// What both ends of a peer connection send before the caller introduces itself.
const PEER_GREETING_BYTES: usize = 26;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Party {
    Clients,
    Node(usize),
}

pub struct Proxy {
    network: watch::Sender<Network>,
    _runtime: Runtime,
    ports: Ports,
}

#[derive(Default)]
struct Network {
    /// From and to.
    cut: BTreeSet<(Party, Party)>,
    refusing: [bool; NODES],
    resets: [u64; NODES],
}

/// One port of one node.
struct Door {
    node: usize,
    front: String,
    back: String,
    /// The address that each node introduces itself with. Empty at a client port.
    peers: Vec<String>,
    network: watch::Receiver<Network>,
}

impl Proxy {
    pub fn start(nodes: &[Node]) -> Self {
        let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap();
        let tasks = runtime.handle().clone();
        let proxy = Self { network: watch::Sender::default(), _runtime: runtime, ports: Ports::claim() };
        for (node, Node { address, peer_address, .. }) in nodes.iter().enumerate() {
            let doors =
                [(proxy.address(node), address, vec![]), (proxy.peer_address(node), peer_address, proxy.peers())];
            for (front, back, peers) in doors {
                let door = Door { node, front, back: back.clone(), peers, network: proxy.network.subscribe() };
                tasks.spawn(Arc::new(door).serve());
            }
        }
        proxy
    }

    pub fn address(&self, node: usize) -> String {
        self.ports.address(node)
    }

    pub fn peer_address(&self, node: usize) -> String {
        self.ports.address(NODES + node)
    }

    pub fn peers(&self) -> Vec<String> {
        (0..NODES).map(|node| self.peer_address(node)).collect()
    }

    pub fn bootstrap(&self) -> String {
        Vec::from_iter((0..NODES).map(|node| self.address(node))).join(",")
    }

    /// In this direction only.
    pub fn cut(&self, from: Party, to: Party) {
        self.network.send_modify(|network| _ = network.cut.insert((from, to)));
    }

    pub fn mend_all(&self) {
        self.network.send_modify(|network| network.cut.clear());
    }

    /// Breaks every connection of the node, and loses what was on its way.
    pub fn reset(&self, node: usize) {
        self.network.send_modify(|network| network.resets[node] += 1);
    }

    /// A refused connection tells the other nodes that the process is dead, so they do not wait for a timeout.
    pub fn refuse(&self, node: usize, refusing: bool) {
        self.network.send_modify(|network| network.refusing[node] = refusing);
    }
}

impl Door {
    async fn serve(self: Arc<Self>) {
        loop {
            self.until(|network| !network.refusing[self.node]).await;
            // A child that is being started may hold a copy of the last listener for a moment.
            let Ok(listener) = TcpListener::bind(&self.front).await else {
                tokio::time::sleep(Duration::from_millis(10)).await;
                continue;
            };
            loop {
                tokio::select! {
                    Ok((caller, _)) = listener.accept() => drop(tokio::spawn(self.clone().relay(caller))),
                    () = self.until(|network| network.refusing[self.node]) => break,
                }
            }
        }
    }

    async fn relay(self: Arc<Self>, mut caller: TcpStream) -> io::Result<()> {
        let mut node = TcpStream::connect(&self.back).await?;
        caller.set_nodelay(true)?;
        node.set_nodelay(true)?;
        let first = self.first_message(&mut caller, &mut node).await?;
        let mentions = |text: &str| first.windows(text.len()).any(|window| window == text.as_bytes());
        let callers = match self.peers.iter().position(|peer| mentions(peer)) {
            Some(peer) => vec![Party::Node(peer)],
            None if self.peers.is_empty() => vec![Party::Clients],
            // A node that has only just started gives no address, so it suffers the cuts of both that it could be.
            None => (0..NODES).map(Party::Node).collect(),
        };
        let (callee, never_late) = (Party::Node(self.node), mentions(NEVER_LATE));
        let resets = |network: &Network| -> u64 {
            let involved = (0..NODES).filter(|&node| node == self.node || callers.contains(&Party::Node(node)));
            involved.map(|node| network.resets[node]).sum()
        };
        let resets_before = resets(&self.network.borrow());
        let inward = Vec::from_iter(callers.iter().map(|&caller| (caller, callee)));
        let outward = Vec::from_iter(callers.iter().map(|&caller| (callee, caller)));
        let ((from_caller, to_caller), (from_node, to_node)) = (caller.split(), node.split());
        tokio::select! {
            end = self.carry(raw::framed(&first), from_caller, to_node, &inward, never_late) => end,
            end = self.carry(Vec::new(), from_node, to_caller, &outward, false) => end,
            () = self.until(|network| resets(network) != resets_before) => Ok(()),
        }
    }

    /// It says who is calling: a node gives its address, and a client its id.
    async fn first_message(&self, caller: &mut TcpStream, node: &mut TcpStream) -> io::Result<Vec<u8>> {
        if !self.peers.is_empty() {
            let mut greeting = [0; PEER_GREETING_BYTES];
            caller.read_exact(&mut greeting).await?;
            node.write_all(&greeting).await?;
            node.read_exact(&mut greeting).await?;
            caller.write_all(&greeting).await?;
        }
        let length = caller.read_u32().await?;
        let mut message = Vec::new();
        caller.take(length.into()).read_to_end(&mut message).await?;
        Ok(message)
    }

    /// Passes on `bytes` and then the rest of the stream, whenever none of the `links` is cut.
    async fn carry(
        &self,
        mut bytes: Vec<u8>,
        mut from: ReadHalf<'_>,
        mut to: WriteHalf<'_>,
        links: &[(Party, Party)],
        never_late: bool,
    ) -> io::Result<()> {
        let is_whole = |network: &Network| !links.iter().any(|link| network.cut.contains(link));
        bytes.reserve(64 << 10);
        loop {
            let ended = bytes.is_empty() && from.read_buf(&mut bytes).await.unwrap_or(0) == 0;
            let is_late = !is_whole(&self.network.borrow());
            self.until(is_whole).await;
            if ended || (is_late && never_late) {
                return Ok(());
            }
            to.write_all(&bytes).await?;
            bytes.clear();
        }
    }

    async fn until(&self, holds: impl Fn(&Network) -> bool) {
        if self.network.clone().wait_for(holds).await.is_err() {
            std::future::pending().await
        }
    }
}
