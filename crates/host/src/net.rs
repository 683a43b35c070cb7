//! Byte streams: TCP, or the simulator's pipes.

use std::future::poll_fn;
use std::io::{self, ErrorKind, IoSlice};
use std::net::SocketAddr;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::tcp::{OwnedReadHalf, OwnedWriteHalf};

use crate::Output;

pub type PipeReader = Box<dyn AsyncRead + Send + Sync + Unpin>;
pub type PipeWriter = Box<dyn AsyncWrite + Send + Sync + Unpin>;
pub type Listener = Box<dyn Listen>;

pub trait Listen: Send + Sync {
    fn local_address(&self) -> SocketAddr;
    /// Safe to cancel.
    fn accept(&mut self) -> BoxFuture<'_, io::Result<Stream>>;
}

/// A connection. Its halves can be moved apart; it closes when both are dropped.
pub struct Stream {
    pub reader: Reader,
    pub writer: Writer,
    pub local: SocketAddr,
    pub remote: SocketAddr,
}

pub enum Reader {
    Tcp(OwnedReadHalf),
    Pipe(PipeReader),
}

pub enum Writer {
    Tcp(OwnedWriteHalf),
    Pipe(PipeWriter),
}

impl Stream {
    /// Hands a socket's events to the thread of the calling task, after it was accepted on another.
    pub fn adopt(self) -> io::Result<Self> {
        match self {
            Self { reader: Reader::Tcp(reader), writer: Writer::Tcp(writer), .. } => {
                crate::real::reregister(reader.reunite(writer).map_err(io::Error::other)?)
            }
            pipe => Ok(pipe),
        }
    }
}

impl AsyncRead for Reader {
    fn poll_read(self: Pin<&mut Self>, cx: &mut Context<'_>, buf: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        match self.get_mut() {
            Self::Tcp(tcp) => Pin::new(tcp).poll_read(cx, buf),
            Self::Pipe(pipe) => Pin::new(pipe).poll_read(cx, buf),
        }
    }
}

impl Writer {
    /// Sends and empties `output`. If cancelled, `output` holds what is still to send.
    pub async fn send(&mut self, output: &mut Output) -> io::Result<()> {
        poll_fn(|cx| self.poll_send(cx, output)).await
    }

    pub fn poll_send(&mut self, cx: &mut Context<'_>, output: &mut Output) -> Poll<io::Result<()>> {
        while !output.is_empty() {
            let mut slices = [IoSlice::new(&[]); 128];
            let used = output.leading(&mut slices);
            let sent = ready!(self.poll_write(cx, &slices[..used]))?;
            if sent == 0 {
                return Poll::Ready(Err(ErrorKind::WriteZero.into()));
            }
            output.advance(sent);
        }
        Poll::Ready(Ok(()))
    }

    fn poll_write(&mut self, cx: &mut Context<'_>, slices: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        match (self, slices) {
            (Self::Tcp(tcp), [only]) => Pin::new(tcp).poll_write(cx, only),
            (Self::Tcp(tcp), _) => Pin::new(tcp).poll_write_vectored(cx, slices),
            (Self::Pipe(pipe), _) => Pin::new(pipe).poll_write_vectored(cx, slices),
        }
    }
}
