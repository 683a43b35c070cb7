//! A network that behaves as TCP does: bytes arrive in order or not at all, after a seeded delay.

mod connection;
mod socket;

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::task::Waker;
use std::time::Duration;

use fastrand::Rng;
use tokio::time::Instant;

use self::connection::Connection;
pub(crate) use self::socket::{connect, listen};
use crate::trace::Recorder;

/// Which of the connections between two machines a fault applies to.
#[derive(Clone, Copy)]
pub enum Traffic {
    All,
    /// Those for which this is true of the first bytes that the dialler sent.
    Opening(fn(&[u8]) -> bool),
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Block {
    Cut,
    Hold,
}

/// The machines at the sending and the receiving end.
type Link = (usize, usize);

pub(crate) struct Network {
    names: Vec<String>,
    wires: Wires,
    ports: BTreeMap<u64, Port>,
    connections: BTreeMap<u64, Connection>,
    last_id: u64,
}

/// All that decides whether and when a packet arrives.
struct Wires {
    rng: Rng,
    recorder: Arc<Recorder>,
    powered: Vec<bool>,
    blocked: BTreeMap<Link, Blockage>,
    slow: BTreeMap<Link, Duration>,
}

#[derive(Clone, Copy)]
struct Blockage {
    block: Block,
    traffic: Traffic,
    /// If it spares some of that traffic: the machine that dialled the rest, and the newest id that they can have.
    only: Option<(usize, u64)>,
    since: Instant,
}

/// What a fault can tell of a connection.
#[derive(Clone, Copy)]
struct Traits<'a> {
    id: u64,
    dialler: usize,
    opening: &'a [u8],
}

struct Port {
    machine: usize,
    address: SocketAddr,
    backlog: VecDeque<u64>,
    acceptor: Option<Waker>,
}

impl Wires {
    /// Mostly a millisecond or two, and now and then long enough to be overtaken on another connection.
    fn latency(&mut self) -> Duration {
        Duration::from_millis(if self.rng.u32(..100) == 0 { self.rng.u64(5..40) } else { self.rng.u64(1..3) })
    }

    fn latency_of(&mut self, link: Link) -> Duration {
        self.latency() + self.slow.get(&link).map_or(Duration::ZERO, |most| most.mul_f32(self.rng.f32()))
    }

    fn blockage(&self, link: Link, it: Traits<'_>) -> Option<&Blockage> {
        let blockage = self.blocked.get(&link)?;
        let is_of_kind = match blockage.traffic {
            Traffic::All => true,
            Traffic::Opening(matches) => matches(it.opening),
        };
        let is_chosen = blockage.only.is_none_or(|(dialler, newest)| it.dialler == dialler && it.id <= newest);
        (is_of_kind && is_chosen).then_some(blockage)
    }

    /// Whether `to` gets what `from` sends now, and can answer.
    fn round_trip(&self, (from, to): Link, it: Traits<'_>) -> bool {
        self.powered[to] && [(from, to), (to, from)].iter().all(|&link| self.blockage(link, it).is_none())
    }
}

impl Network {
    pub(crate) fn new(rng: Rng, recorder: Arc<Recorder>) -> Self {
        let wires = Wires { rng, recorder, powered: Vec::new(), blocked: BTreeMap::new(), slow: BTreeMap::new() };
        Self { names: Vec::new(), wires, ports: BTreeMap::new(), connections: BTreeMap::new(), last_id: 0 }
    }

    pub(crate) fn add_machine(&mut self, name: &str) -> usize {
        assert!(self.names.iter().all(|taken| taken != name), "two machines are named {name}");
        self.names.push(name.to_owned());
        self.wires.powered.push(true);
        self.names.len() - 1
    }

    pub(crate) fn resolve(&self, address: &str) -> io::Result<SocketAddr> {
        let by_name = || {
            let (name, port) = address.rsplit_once(':')?;
            let ip = match name {
                "localhost" => Ipv4Addr::LOCALHOST.into(),
                _ => ip_of(self.names.iter().position(|known| known == name)?),
            };
            Some(SocketAddr::new(ip, port.parse().ok()?))
        };
        address.parse().ok().or_else(by_name).ok_or_else(|| io::Error::other(format!("cannot resolve {address}")))
    }

    pub(crate) fn block(&mut self, from: usize, to: usize, traffic: Traffic, block: Block) {
        let since = self.wires.blocked.get(&(from, to)).map_or_else(Instant::now, |earlier| earlier.since);
        self.wires.blocked.insert((from, to), Blockage { block, traffic, only: None, since });
    }

    pub(crate) fn hold_dialled(&mut self, link: Link, dialler: usize, traffic: Traffic) {
        let only = Some((dialler, self.last_id));
        self.wires.blocked.insert(link, Blockage { block: Block::Hold, traffic, only, since: Instant::now() });
    }

    pub(crate) fn slow_down(&mut self, link: Link, most: Duration) {
        self.wires.slow.insert(link, most);
    }

    pub(crate) fn heal(&mut self, chosen: impl Fn(Link) -> bool) {
        self.wires.slow.retain(|&link, _| !chosen(link));
        let healed: Vec<_> = self.wires.blocked.extract_if(.., |&link, _| chosen(link)).collect();
        for (link, blockage) in healed.into_iter().filter(|(_, blockage)| blockage.block == Block::Cut) {
            self.each_connection(|connection, wires| connection.lose(link, blockage.since, wires));
        }
        self.each_connection(Connection::wake);
    }

    pub(crate) fn power_on(&mut self, machine: usize) {
        self.wires.powered[machine] = true;
        self.each_connection(Connection::bounce);
    }

    pub(crate) fn power_off(&mut self, machine: usize) {
        self.wires.powered[machine] = false;
        self.each_connection(|connection, _| connection.vanish(machine));
    }

    /// What the kernel does when a process ends.
    pub(crate) fn close_all(&mut self, machine: usize) {
        self.ports.retain(|_, port| port.machine != machine);
        self.each_connection(|connection, wires| connection.close_on(machine, wires));
    }

    fn each_connection(&mut self, mut action: impl FnMut(&mut Connection, &mut Wires)) {
        self.connections.retain(|_, connection| {
            action(connection, &mut self.wires);
            !connection.is_over()
        });
    }

    fn bind(&mut self, machine: usize, mut address: SocketAddr) -> io::Result<(u64, SocketAddr)> {
        if self.machine_at(address.ip(), machine) != Some(machine) {
            return Err(ErrorKind::AddrNotAvailable.into());
        }
        let (id, free_port) = self.new_id();
        if address.port() == 0 {
            address.set_port(free_port);
        }
        if self.ports.values().any(|port| port.machine == machine && port.address.port() == address.port()) {
            return Err(ErrorKind::AddrInUse.into());
        }
        self.ports.insert(id, Port { machine, address, backlog: VecDeque::new(), acceptor: None });
        Ok((id, address))
    }

    fn unbind(&mut self, port: u64) {
        for id in self.ports.remove(&port).into_iter().flat_map(|port| port.backlog) {
            self.close(id, connection::ACCEPTOR);
        }
    }

    /// `None` if there is no answer.
    fn dial(&mut self, from: usize, mut target: SocketAddr) -> Option<io::Result<u64>> {
        let new = Traits { id: self.last_id + 1, dialler: from, opening: &[] };
        let to = self.machine_at(target.ip(), from).filter(|&to| self.wires.round_trip((from, to), new))?;
        if target.ip().is_unspecified() {
            target.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        let (id, free_port) = self.new_id();
        let serves =
            |bound: SocketAddr| bound == target || bound.ip().is_unspecified() && bound.port() == target.port();
        let Some(port) = self.ports.values_mut().find(|port| port.machine == to && serves(port.address)) else {
            return Some(Err(ErrorKind::ConnectionRefused.into()));
        };
        port.backlog.push_back(id);
        port.acceptor.take().into_iter().for_each(Waker::wake);
        let source = SocketAddr::new(if target.ip().is_loopback() { target.ip() } else { ip_of(from) }, free_port);
        self.connections.insert(id, Connection::new(id, [(from, source), (to, target)]));
        Some(Ok(id))
    }

    fn close(&mut self, id: u64, side: usize) {
        let Some(connection) = self.connections.get_mut(&id) else { return };
        connection.close(side, &mut self.wires);
        if connection.is_over() {
            self.connections.remove(&id);
        }
    }

    fn machine_at(&self, ip: IpAddr, asking: usize) -> Option<usize> {
        let own = ip.is_loopback() || ip.is_unspecified();
        if own { Some(asking) } else { (0..self.names.len()).find(|&machine| ip_of(machine) == ip) }
    }

    /// An id for a port or a connection, and an ephemeral port number to go with it.
    fn new_id(&mut self) -> (u64, u16) {
        self.last_id += 1;
        (self.last_id, 32768 | self.last_id as u16)
    }
}

fn ip_of(machine: usize) -> IpAddr {
    Ipv4Addr::from_bits(Ipv4Addr::new(10, 0, 0, 1).to_bits() + machine as u32).into()
}
