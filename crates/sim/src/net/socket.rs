//! A process's handles on the network: listeners and the halves of its streams.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{BoxFuture, Listen, Listener, Reader, Stream, Writer};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Sleep, sleep};

use super::connection::{ACCEPTOR, Connection, DIALLER, Read};
use super::{Network, Wires};

/// The seconds that Linux waits after each unanswered attempt to connect.
const PATIENCE: [u64; 7] = [1, 2, 4, 8, 16, 32, 64];

pub(crate) fn listen(network: &Arc<Mutex<Network>>, machine: usize, address: &str) -> io::Result<Listener> {
    let address = network.lock().resolve(address)?;
    let (id, address) = network.lock().bind(machine, address)?;
    Ok(Box::new(Listening { network: network.clone(), id, address }))
}

pub(crate) async fn connect(network: &Arc<Mutex<Network>>, machine: usize, address: &str) -> io::Result<Stream> {
    let target = network.lock().resolve(address)?;
    for seconds in PATIENCE {
        let latency = network.lock().wires.latency();
        sleep(latency).await;
        let answer = network.lock().dial(machine, target);
        match answer {
            Some(id) => return stream(network, id?, DIALLER),
            None => sleep(Duration::from_secs(seconds)).await,
        }
    }
    Err(ErrorKind::TimedOut.into())
}

fn stream(network: &Arc<Mutex<Network>>, id: u64, side: usize) -> io::Result<Stream> {
    let socket = Arc::new(Socket { network: network.clone(), id, side });
    let (local, remote) = socket.with(|connection, _| (connection.address(side), connection.address(1 - side)))?;
    let reader = Receiving { socket: socket.clone(), arrival: Box::pin(sleep(Duration::ZERO)) };
    Ok(Stream {
        reader: Reader::Pipe(Box::new(reader)),
        writer: Writer::Pipe(Box::new(Sending(socket))),
        local,
        remote,
    })
}

struct Listening {
    network: Arc<Mutex<Network>>,
    id: u64,
    address: SocketAddr,
}

impl Listen for Listening {
    fn local_address(&self) -> SocketAddr {
        self.address
    }

    fn accept(&mut self) -> BoxFuture<'_, io::Result<Stream>> {
        Box::pin(poll_fn(|cx| {
            let next = self.network.lock().ports.get_mut(&self.id).and_then(|port| {
                port.acceptor = Some(cx.waker().clone());
                port.backlog.pop_front()
            });
            next.map_or(Poll::Pending, |id| Poll::Ready(stream(&self.network, id, ACCEPTOR)))
        }))
    }
}

impl Drop for Listening {
    fn drop(&mut self) {
        self.network.lock().unbind(self.id);
    }
}

/// One end of a connection, shared by the two halves of its stream.
struct Socket {
    network: Arc<Mutex<Network>>,
    id: u64,
    side: usize,
}

impl Socket {
    fn with<T>(&self, action: impl FnOnce(&mut Connection, &mut Wires) -> T) -> io::Result<T> {
        let Network { connections, wires, .. } = &mut *self.network.lock();
        Ok(action(connections.get_mut(&self.id).ok_or(ErrorKind::ConnectionReset)?, wires))
    }

    fn finish_sending(&self) -> io::Result<()> {
        self.with(|connection, wires| connection.finish_sending(self.side, wires))
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        self.network.lock().close(self.id, self.side);
    }
}

struct Receiving {
    socket: Arc<Socket>,
    arrival: Pin<Box<Sleep>>,
}

impl AsyncRead for Receiving {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, out: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        loop {
            match self.socket.with(|connection, wires| connection.read(self.socket.side, out, cx.waker(), wires))? {
                Read::Done(result) => return Poll::Ready(result),
                Read::Wait(None) => return Poll::Pending,
                Read::Wait(Some(arrival)) => {
                    if self.arrival.deadline() != arrival {
                        self.arrival.as_mut().reset(arrival);
                    }
                    ready!(self.arrival.as_mut().poll(cx));
                }
            }
        }
    }
}

struct Sending(Arc<Socket>);

impl AsyncWrite for Sending {
    fn poll_write(self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(cx, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.0.with(|connection, wires| connection.write(self.0.side, slices, cx.waker(), wires))?
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(self.0.finish_sending())
    }
}

impl Drop for Sending {
    fn drop(&mut self) {
        _ = self.0.finish_sending();
    }
}
