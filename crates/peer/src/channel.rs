//! Requests and replies on an authenticated stream, one at a time.
//!
//! Whoever wants two at once opens two channels, so a large or slow message never holds up a heartbeat.

use std::io::{self, ErrorKind};

use futures_util::FutureExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use sortie_host::{Frames, Output, Stream, Writer};

/// Room for a snapshot of the largest cluster's metadata.
pub(crate) const MAX_FRAME_BYTES: usize = 256 << 20;

/// Is told each type that a node decodes from its peers, so that tests can fuzz types which are otherwise private.
pub trait Catalogue {
    fn add<T: Serialize + DeserializeOwned>(&mut self);
}

pub struct Channel {
    frames: Frames,
    writer: Writer,
}

impl Channel {
    pub fn new(stream: Stream) -> Self {
        Self { frames: Frames::new(stream.reader, MAX_FRAME_BYTES), writer: stream.writer }
    }

    /// Returns the channel with the reply. A call that fails or is cancelled closes it, so replies cannot get mixed up.
    pub async fn call<R: DeserializeOwned>(mut self, request: &impl Serialize) -> io::Result<(Self, R)> {
        self.send(request).await?;
        let reply = self.receive().await?.ok_or(ErrorKind::UnexpectedEof)?;
        Ok((self, reply))
    }

    /// Answers requests until the caller leaves, which also cancels the work on its request. `None` hangs up.
    pub async fn serve<Q, R, F>(mut self, mut answer: impl FnMut(Q) -> F) -> io::Result<()>
    where
        Q: DeserializeOwned,
        R: Serialize,
        F: Future<Output = Option<R>>,
    {
        while let Some(request) = self.receive().await? {
            let reply = tokio::select! {
                biased;
                reply = answer(request) => reply,
                () = self.closed() => None,
            };
            let Some(reply) = reply else { break };
            self.send(&reply).await?;
        }
        Ok(())
    }

    /// Resolves when the other side hangs up or speaks out of turn.
    pub async fn closed(&mut self) {
        _ = self.frames.next().await;
    }

    pub fn is_closed(&mut self) -> bool {
        self.closed().now_or_never().is_some()
    }

    async fn send(&mut self, message: &impl Serialize) -> io::Result<()> {
        let mut output = Output::default();
        encode(&mut output, message)?;
        self.writer.send(&mut output).await
    }

    async fn receive<T: DeserializeOwned>(&mut self) -> io::Result<Option<T>> {
        self.frames.next().await?.map(|frame| decode(&frame)).transpose()
    }
}

pub(crate) fn encode(output: &mut Output, message: &impl Serialize) -> io::Result<()> {
    output.framed(|output| postcard::to_io(message, output.bytes()).map(drop)).map_err(io::Error::other)
}

pub(crate) fn decode<T: DeserializeOwned>(frame: &[u8]) -> io::Result<T> {
    postcard::from_bytes(frame).map_err(|error| io::Error::new(ErrorKind::InvalidData, error))
}
