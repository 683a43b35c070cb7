//! A client's connection: one task that reads requests, runs them in order, and sends the replies in order.
//!
//! A Produce has an ordered stage, up to the append, and a waiting stage. Only waiting stages overlap, so a client can
//! rely on each request taking effect before the next, as it can with Kafka.

mod replies;

use std::io;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use sortie_host::{Frames, Host, Listener, Stream, Task};
use sortie_protocol::wire::{self, Head, WireError};

use self::replies::Replies;
pub(crate) use self::replies::ReplyMemory;
use crate::Broker;
use crate::api::{self, Context, fetch, produce};

/// Why a connection is closed.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Closed {
    #[error("{0}")]
    Io(#[from] io::Error),
    #[error("{0}")]
    Wire(#[from] WireError),
    #[error("a request is too short for its header")]
    Short,
    #[error("request {key} at version {version} is not supported")]
    Unsupported { key: i16, version: i16 },
    /// Closing is the only way to tell such a producer, and makes it refresh its metadata.
    #[error("a produce with acks=0 failed: {0}")]
    Unacknowledged(String),
    #[error("it was idle for too long")]
    Idle,
}

/// Serves connections until it is dropped, which closes them all.
pub(crate) async fn accept(broker: Arc<Broker>, mut listener: Listener) {
    let mut connections: Vec<Task> = Vec::new();
    // Each open connection holds a clone.
    let open = Arc::new(());
    let mut quiet_until = broker.host.now();
    loop {
        let stream = next(&broker.host, &mut listener).await;
        let limit = broker.cluster.settings().connection_limit();
        if Arc::strong_count(&open) > limit {
            if broker.host.now() >= quiet_until {
                quiet_until = broker.host.now() + Duration::from_secs(10);
                tracing::warn!("refusing clients beyond {limit}; raise max.connections or the limit on open files");
            }
            continue;
        }
        if connections.len() == connections.capacity() {
            connections.retain(|task| !task.is_finished());
            connections.reserve(connections.len());
        }
        let counted = open.clone();
        connections.push(broker.host.spawn(run(broker.clone(), stream).map(move |()| drop(counted))));
    }
}

pub(crate) async fn next(host: &Host, listener: &mut Listener) -> Stream {
    loop {
        match listener.accept().await {
            Ok(stream) => return stream,
            // Most likely the process is out of file descriptors, which passes.
            Err(error) => tracing::warn!("cannot accept a connection: {error}"),
        }
        host.sleep(Duration::from_millis(100)).await;
    }
}

async fn run(broker: Arc<Broker>, Stream { reader, writer, local, remote }: Stream) {
    let mut connection = Connection {
        frames: Frames::new(reader, broker.settings.socket_request_max_bytes)
            .with_budget(broker.request_memory.clone()),
        read_ahead: None,
        replies: Replies::new(&broker, writer),
        fetches: fetch::Session::default(),
        cx: Context { broker, version: 0, client_id: None, local, remote },
    };
    match connection.serve().await {
        Ok(()) => {}
        Err(Closed::Io(error)) if !matches!(error.kind(), io::ErrorKind::InvalidData | io::ErrorKind::TimedOut) => {}
        Err(Closed::Idle) => tracing::debug!("closed the idle connection from {remote}"),
        Err(why) => tracing::info!("closed the connection from {remote}: {why}"),
    }
}

struct Connection {
    cx: Context,
    frames: Frames,
    /// A request that arrived while a fetch was waiting.
    read_ahead: Option<Bytes>,
    replies: Replies,
    fetches: fetch::Session,
}

impl Connection {
    async fn serve(&mut self) -> Result<(), Closed> {
        loop {
            self.replies.make_room(&self.cx).await?;
            let frame = match self.read_ahead.take() {
                Some(frame) => Some(frame),
                None => match self.frames.buffered()? {
                    Some(frame) => Some(frame),
                    None => self.replies.send_until(&self.cx, self.frames.next()).await??,
                },
            };
            let Some(frame) = frame else { return self.replies.drain(&self.cx).await };
            let head = wire::peek(&frame).ok_or(Closed::Short)?;
            if let Err(why) = self.handle(head, frame).await {
                // The earlier requests were good, and their client may be waiting to hear so.
                if !matches!(why, Closed::Io(_) | Closed::Idle) {
                    self.replies.drain(&self.cx).await?;
                }
                return Err(why);
            }
        }
    }

    async fn handle(&mut self, head: Head, frame: Bytes) -> Result<(), Closed> {
        self.cx.version = head.version;
        let Self { cx, replies, frames, read_ahead, fetches } = self;
        if produce::serves(head) {
            let mut appending = std::pin::pin!(produce::append(cx, head, frame));
            // It nearly always finishes at once, and then the replies can wait to share a write.
            let waiting = match poll_immediate(&mut appending).await {
                Some(waiting) => waiting,
                None => replies.send_until(cx, appending).await?,
            };
            replies.push(waiting?);
            return Ok(());
        }
        replies.drain(cx).await?;
        if !fetch::serves(head) {
            return api::dispatch(cx, head, frame, replies.output()).await;
        }
        // A fetch may wait for as long as its client likes, so notice if that client goes away.
        let gone = async {
            *read_ahead = Some(frames.next().await?.ok_or(io::Error::from(io::ErrorKind::UnexpectedEof))?);
            std::future::pending().await
        };
        tokio::select! {
            biased;
            done = fetch::handle(cx, fetches, head, frame, replies.output()) => done?,
            gone = gone => return gone,
        }
        replies.charge();
        Ok(())
    }
}
