//! A client's connection: one task that reads requests, runs them in order, and sends the replies in order.
//!
//! A Produce has an ordered stage, up to the append, and a waiting stage. Only waiting stages overlap, so a client can
//! rely on each request taking effect before the next, as it can with Kafka.

mod replies;

use std::io;
use std::io::ErrorKind::{InvalidData, OutOfMemory, TimedOut};
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::FutureExt;
use futures_util::future::poll_immediate;
use sortie_host::{Frames, Host, Listener, Stream, Task};
use sortie_protocol::wire::{self, Head, WireError};

use self::replies::Replies;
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
    #[error("a fetch {0}")]
    Fetch(&'static str),
    #[error("its request may belong to an earlier transaction; the producer will ask again on a new connection")]
    Superseded,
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
    let (memory, account) = (&broker.memory, broker.memory.pool.account());
    let mut connection = Connection {
        frames: Frames::new(reader, memory.largest_request).with_budget(memory.requests.clone(), account.charge()),
        replies: Replies::new(&broker, &account, writer),
        fetches: fetch::Fetches::new(&account),
        cx: Context {
            connected_at: broker.host.now(),
            is_superseded: false,
            broker,
            account: account.clone(),
            version: 0,
            client_id: None,
            local,
            remote,
            setbacks: Default::default(),
        },
    };
    match account.supervise(pin!(connection.serve())).await.unwrap_or_else(|error| Err(error.into())) {
        Ok(()) => {}
        Err(Closed::Io(error)) if !matches!(error.kind(), InvalidData | TimedOut | OutOfMemory) => {}
        Err(Closed::Idle) => tracing::debug!("closed the idle connection from {remote}"),
        Err(why) => tracing::info!("closed the connection from {remote}: {why}"),
    }
}

struct Connection {
    cx: Context,
    frames: Frames,
    replies: Replies,
    fetches: fetch::Fetches,
}

impl Connection {
    async fn serve(&mut self) -> Result<(), Closed> {
        loop {
            if self.replies.is_full(&self.cx) {
                aside(&mut self.frames, pin!(self.replies.make_room(&self.cx))).await?;
            }
            let frame = match self.frames.buffered()? {
                Some(frame) => Some(frame),
                None => self.replies.send_until(&self.cx, self.frames.next()).await??,
            };
            let Some(frame) = frame else { return self.drain().await };
            let head = wire::peek(&frame).ok_or(Closed::Short)?;
            match self.handle(head, frame).await {
                Ok(()) => self.frames.handled()?,
                Err(why @ (Closed::Io(_) | Closed::Idle)) => return Err(why),
                // The earlier requests were good, and their client may be waiting to hear so.
                Err(why) => return self.drain().await.and(Err(why)),
            }
        }
    }

    async fn handle(&mut self, head: Head, frame: Bytes) -> Result<(), Closed> {
        self.cx.version = head.version;
        if produce::serves(head) {
            let mut appending = pin!(produce::append(&self.cx, head, frame));
            // It nearly always finishes at once, and then the replies can wait to share a write. If not, it is this
            // node that is behind, and the frame stays in the budget to hold further requests back.
            let waiting = match poll_immediate(&mut appending).await {
                Some(waiting) => waiting,
                None => self.replies.send_until(&self.cx, appending).await?,
            };
            self.replies.push(waiting?);
            return Ok(());
        }
        self.drain().await?;
        let Self { cx, replies, frames, fetches } = self;
        if fetch::serves(head) {
            fetches.handle(cx, head, frame, async { Ok(frames.watch().await?) }, replies.output()).await
        } else if api::may_be_mistaken(head) && frames.has_ended().await? {
            // The producer has given up on it, and may be in its next transaction by now (T2).
            Ok(())
        } else {
            aside(frames, pin!(api::dispatch(cx, head, frame, replies.output()))).await?;
            if cx.is_superseded { Err(Closed::Superseded) } else { Ok(()) }
        }
    }

    async fn drain(&mut self) -> Result<(), Closed> {
        aside(&mut self.frames, pin!(self.replies.drain(&self.cx))).await
    }
}

/// Waits for something that the client can drag out, without keeping other clients' requests from being read.
async fn aside(frames: &mut Frames, wait: impl Future<Output = Result<(), Closed>>) -> Result<(), Closed> {
    tokio::select! {
        biased;
        done = wait => done,
        error = frames.set_aside() => Err(error.into()),
    }
}
