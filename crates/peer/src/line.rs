//! Many requests at once on one authenticated stream, answered in any order. Those that wait together share a write.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};

use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use serde::Serialize;
use serde::de::DeserializeOwned;
use sortie_host::{Frames, Host, Output, Stream, Task};
use tokio::sync::{mpsc, oneshot};

use crate::channel::{MAX_FRAME_BYTES, decode, encode};

/// The calling side. Dropping it hangs up.
pub struct Line<Q, R> {
    calls: mpsc::UnboundedSender<(Q, oneshot::Sender<R>)>,
    _task: Task,
}

impl<Q: Serialize + Send + 'static, R: DeserializeOwned + Send + 'static> Line<Q, R> {
    /// Calls wait until `dialling` has finished, and fail if it does.
    pub fn open(host: &Host, dialling: impl Future<Output = io::Result<Stream>> + Send + 'static) -> Self {
        let (calls, queue) = mpsc::unbounded_channel();
        Self { calls, _task: host.spawn(carry(dialling, queue).map(drop)) }
    }

    /// `None` if the connection ends first. The request may have been served all the same.
    pub fn call(&self, request: Q) -> impl Future<Output = Option<R>> + use<Q, R> {
        let (answer, reply) = oneshot::channel();
        _ = self.calls.send((request, answer));
        reply.map(Result::ok)
    }

    pub fn is_closed(&self) -> bool {
        self.calls.is_closed()
    }
}

async fn carry<Q: Serialize, R: DeserializeOwned>(
    dialling: impl Future<Output = io::Result<Stream>>,
    mut queue: mpsc::UnboundedReceiver<(Q, oneshot::Sender<R>)>,
) -> io::Result<()> {
    let Stream { reader, mut writer, .. } = dialling.await?;
    let (mut frames, mut output) = (Frames::new(reader, MAX_FRAME_BYTES), Output::default());
    let (mut waiting, mut count) = (BTreeMap::new(), 0_u64);
    loop {
        tokio::select! {
            biased;
            Some((request, answer)) = queue.recv() => {
                count += 1;
                encode(&mut output, &(count, request))?;
                waiting.insert(count, answer);
            }
            sent = writer.send(&mut output), if !output.is_empty() => sent?,
            frame = frames.next() => {
                let (number, reply): (u64, R) = decode(&frame?.ok_or(ErrorKind::UnexpectedEof)?)?;
                _ = waiting.remove(&number).ok_or(ErrorKind::InvalidData)?.send(reply);
            }
        }
    }
}

/// The other side of a [`Line`]. It answers until the caller leaves, which also cancels the work on its requests.
pub async fn serve_line<Q, R, F>(stream: Stream, mut answer: impl FnMut(Q) -> F) -> io::Result<()>
where
    Q: DeserializeOwned,
    R: Serialize,
    F: Future<Output = R>,
{
    let Stream { reader, mut writer, .. } = stream;
    let (mut frames, mut output) = (Frames::new(reader, MAX_FRAME_BYTES), Output::default());
    let mut working = FuturesUnordered::new();
    loop {
        tokio::select! {
            biased;
            Some(reply) = working.next() => encode(&mut output, &reply)?,
            sent = writer.send(&mut output), if !output.is_empty() => sent?,
            frame = frames.next() => {
                let Some(frame) = frame? else { return Ok(()) };
                let (number, request): (u64, Q) = decode(&frame)?;
                working.push(answer(request).map(move |reply| (number, reply)));
            }
        }
    }
}
