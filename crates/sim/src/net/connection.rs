//! The two ends of a connection, and the packets on their way between them.

use std::collections::VecDeque;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::task::{Poll, Waker};

use bytes::{Buf, Bytes};
use tokio::io::ReadBuf;
use tokio::time::Instant;

use super::{Link, Traits, Wires};

pub(super) const DIALLER: usize = 0;
pub(super) const ACCEPTOR: usize = 1;
/// How much may be sent but not yet read, in each direction.
const WINDOW: usize = 128 << 10;
/// How much of the start of a connection is kept to tell what it is for.
const OPENING: usize = 256;

pub(super) struct Connection {
    id: u64,
    ends: [End; 2],
    opening: Vec<u8>,
}

struct End {
    machine: usize,
    address: SocketAddr,
    closed: bool,
    /// Writes fail, because this end has finished sending or was reset.
    shut: bool,
    /// Each packet with its time of arrival at this end.
    incoming: VecDeque<(Instant, Packet)>,
    unread: usize,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

enum Packet {
    Data(Bytes),
    Finish,
    Reset,
}

pub(super) enum Read {
    Done(io::Result<()>),
    /// Nothing to read before this time, or before the reader is woken.
    Wait(Option<Instant>),
}

impl End {
    fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }

    /// Drops the packets due after `time`, and says whether there were any.
    fn drop_after(&mut self, time: Instant) -> bool {
        let lost = self.incoming.split_off(self.incoming.partition_point(|(arrival, _)| *arrival <= time));
        for (_, packet) in &lost {
            if let Packet::Data(bytes) = packet {
                self.unread -= bytes.len();
            }
        }
        !lost.is_empty()
    }
}

impl Connection {
    pub(super) fn new(id: u64, ends: [(usize, SocketAddr); 2]) -> Self {
        let ends = ends.map(|(machine, address)| End {
            machine,
            address,
            closed: false,
            shut: false,
            incoming: VecDeque::new(),
            unread: 0,
            reader: None,
            writer: None,
        });
        Self { id, ends, opening: Vec::new() }
    }

    pub(super) fn address(&self, side: usize) -> SocketAddr {
        self.ends[side].address
    }

    pub(super) fn is_over(&self) -> bool {
        self.ends.iter().all(|end| end.closed)
    }

    pub(super) fn read(&mut self, side: usize, out: &mut ReadBuf<'_>, waker: &Waker, wires: &Wires) -> Read {
        let blockage = wires.blockage(self.link_to(side), self.traits());
        let horizon = blockage.map_or_else(Instant::now, |blockage| blockage.since);
        let (end, before) = (&mut self.ends[side], out.filled().len());
        while let Some((_, Packet::Data(bytes))) = end.incoming.front_mut().filter(|(arrival, _)| *arrival <= horizon)
            && out.remaining() > 0
        {
            let taken = bytes.len().min(out.remaining());
            out.put_slice(&bytes[..taken]);
            bytes.advance(taken);
            end.unread -= taken;
            if bytes.is_empty() {
                end.incoming.pop_front();
            }
        }
        if out.filled().len() > before || out.remaining() == 0 {
            wires.recorder.delivery(self.id, side, &out.filled()[before..]);
            self.ends[1 - side].writer.take().into_iter().for_each(Waker::wake);
            return Read::Done(Ok(()));
        }
        match end.incoming.front() {
            Some((arrival, Packet::Finish)) if *arrival <= horizon => Read::Done(Ok(())),
            Some((arrival, Packet::Reset)) if *arrival <= horizon => Read::Done(Err(ErrorKind::ConnectionReset.into())),
            next => {
                end.reader = Some(waker.clone());
                Read::Wait(next.filter(|_| blockage.is_none()).map(|(arrival, _)| *arrival))
            }
        }
    }

    pub(super) fn write(
        &mut self,
        side: usize,
        slices: &[IoSlice<'_>],
        waker: &Waker,
        wires: &mut Wires,
    ) -> Poll<io::Result<usize>> {
        if self.ends[side].shut {
            return Poll::Ready(Err(ErrorKind::BrokenPipe.into()));
        }
        let room = WINDOW - self.ends[1 - side].unread;
        if room == 0 {
            self.ends[side].writer = Some(waker.clone());
            return Poll::Pending;
        }
        let mut bytes = Vec::new();
        for slice in slices {
            bytes.extend_from_slice(&slice[..slice.len().min(room - bytes.len())]);
        }
        let (written, mut bytes) = (bytes.len(), Bytes::from(bytes));
        if side == DIALLER {
            self.opening.extend_from_slice(&bytes[..written.min(OPENING - self.opening.len())]);
        }
        self.ends[1 - side].unread += written;
        // A reader must cope with a frame that arrives in pieces.
        if written > 1 && wires.rng.u32(..16) == 0 {
            let first = bytes.split_to(wires.rng.usize(1..written));
            self.send(side, Packet::Data(first), wires);
        }
        if written > 0 {
            self.send(side, Packet::Data(bytes), wires);
        }
        self.bounce(wires);
        Poll::Ready(Ok(written))
    }

    pub(super) fn finish_sending(&mut self, side: usize, wires: &mut Wires) {
        if !std::mem::replace(&mut self.ends[side].shut, true) {
            self.send(side, Packet::Finish, wires);
        }
    }

    pub(super) fn close(&mut self, side: usize, wires: &mut Wires) {
        self.finish_sending(side, wires);
        self.ends[side].closed = true;
        self.bounce(wires);
    }

    pub(super) fn close_on(&mut self, machine: usize, wires: &mut Wires) {
        for side in [DIALLER, ACCEPTOR] {
            if self.ends[side].machine == machine {
                self.close(side, wires);
            }
        }
    }

    /// The machine lost power, so the other end is not told. It finds out if it writes after the machine is back.
    pub(super) fn vanish(&mut self, machine: usize) {
        for side in [DIALLER, ACCEPTOR] {
            if self.ends[side].machine == machine {
                (self.ends[side].closed, self.ends[side].shut) = (true, true);
                self.ends[1 - side].drop_after(Instant::now());
            }
        }
    }

    /// Resets the connection if it had anything to send over `link` after `since`.
    pub(super) fn lose(&mut self, link: Link, since: Instant, wires: &mut Wires) {
        for side in [DIALLER, ACCEPTOR] {
            if self.link_to(side) == link && self.ends[side].drop_after(since) {
                self.reset(side, wires);
                self.reset(1 - side, wires);
            }
        }
    }

    /// Answers bytes sent to a closed end with a reset, if its machine can be reached.
    pub(super) fn bounce(&mut self, wires: &mut Wires) {
        for side in [DIALLER, ACCEPTOR] {
            let end = &self.ends[side];
            if end.closed && end.unread > 0 && wires.round_trip(self.link_to(side), self.traits()) {
                self.ends[side].incoming.clear();
                self.ends[side].unread = 0;
                self.reset(1 - side, wires);
            }
        }
    }

    pub(super) fn wake(&mut self, wires: &mut Wires) {
        self.bounce(wires);
        self.ends.iter_mut().for_each(End::wake);
    }

    fn reset(&mut self, side: usize, wires: &mut Wires) {
        self.send(1 - side, Packet::Reset, wires);
        self.ends[side].shut = true;
        self.ends[side].wake();
    }

    fn send(&mut self, from: usize, packet: Packet, wires: &mut Wires) {
        let arrival = Instant::now() + wires.latency_of(self.link_to(1 - from));
        let to = &mut self.ends[1 - from];
        to.incoming.push_back((to.incoming.back().map_or(arrival, |(last, _)| arrival.max(*last)), packet));
        if to.incoming.len() == 1 {
            to.reader.take().into_iter().for_each(Waker::wake);
        }
    }

    fn traits(&self) -> Traits<'_> {
        Traits { id: self.id, dialler: self.ends[DIALLER].machine, opening: &self.opening }
    }

    fn link_to(&self, side: usize) -> Link {
        (self.ends[1 - side].machine, self.ends[side].machine)
    }
}
