//! One connection to one broker.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::marker::PhantomData;
use std::pin::{Pin, pin};
use std::task::{Context, Poll, ready};
use std::time::Duration;

use sortie_host::{Frames, Host, Output, Writer};
use sortie_protocol::messages::ApiVersionsRequest;
use sortie_protocol::messages::api_versions_response::ApiVersion;
use sortie_protocol::wire::{self, Request};
use tokio::time::Sleep;

use crate::Error;

const CLIENT_ID: &str = "sortie";
const LARGEST_RESPONSE: usize = 256 << 20;

/// Drop it after an error other than a refusal, or a cancelled call: its requests and answers may be out of step.
pub struct Connection {
    host: Host,
    address: String,
    timeout: Duration,
    /// One timer serves every wait, since putting it off costs far less than starting another.
    deadline: Pin<Box<Sleep>>,
    waiting: bool,
    frames: Frames,
    writer: Writer,
    output: Output,
    last_correlation_id: i32,
    served: Vec<ApiVersion>,
}

/// A request that was sent. Answers must be received in the order of sending.
pub struct Pending<R> {
    correlation_id: i32,
    version: i16,
    request: PhantomData<fn() -> R>,
}

impl Connection {
    /// Connects and learns the broker's versions. `timeout` bounds that, and each later send or receive.
    pub async fn open(host: &Host, address: &str, timeout: Duration) -> Result<Self, Error> {
        let stream = host.timeout(timeout, host.connect(address)).await.unwrap_or(Err(ErrorKind::TimedOut.into()));
        let stream = stream.map_err(|cause| Error::Network { address: address.to_owned(), cause })?;
        let mut connection = Self {
            host: host.clone(),
            address: address.to_owned(),
            timeout,
            deadline: Box::pin(host.sleep(timeout)),
            waiting: false,
            frames: Frames::new(stream.reader, LARGEST_RESPONSE),
            writer: stream.writer,
            output: Output::default(),
            last_correlation_id: 0,
            served: Vec::new(),
        };
        let response = connection.call_at(0, &ApiVersionsRequest::default()).await?;
        Error::check(response.error_code, None)?;
        connection.served = response.api_keys;
        Ok(connection)
    }

    /// Sends a request at the newest version that both sides know, and waits for the answer.
    pub async fn call<R: Request>(&mut self, request: &R) -> Result<R::Response, Error> {
        self.call_at(self.version::<R>()?, request).await
    }

    pub async fn call_at<R: Request>(&mut self, version: i16, request: &R) -> Result<R::Response, Error> {
        let pending = self.send_at(version, request).await?;
        self.receive(pending).await
    }

    pub async fn send<R: Request>(&mut self, request: &R) -> Result<Pending<R>, Error> {
        self.send_at(self.version::<R>()?, request).await
    }

    pub async fn send_at<R: Request>(&mut self, version: i16, request: &R) -> Result<Pending<R>, Error> {
        self.output.clear();
        let (pending, _) = self.queue(version, request)?;
        self.waiting = false;
        poll_fn(|cx| self.poll_flush(cx)).await?;
        Ok(pending)
    }

    pub async fn receive<R: Request>(&mut self, pending: Pending<R>) -> Result<R::Response, Error> {
        self.waiting = false;
        poll_fn(|cx| self.poll_receive(cx, &pending)).await
    }

    /// Encodes a request for [`Connection::poll_flush`] to send. Its bytes may be patched until then.
    pub fn queue<R: Request>(&mut self, version: i16, request: &R) -> Result<(Pending<R>, &mut [u8]), Error> {
        let correlation_id = self.last_correlation_id.wrapping_add(1);
        self.last_correlation_id = correlation_id;
        let start = self.output.bytes().len();
        self.output.framed(|out| wire::encode_request(out.bytes(), correlation_id, version, CLIENT_ID, request))?;
        Ok((Pending { correlation_id, version, request: PhantomData }, &mut self.output.bytes()[start..]))
    }

    pub fn poll_flush(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), Error>> {
        if self.output.is_empty() {
            return Poll::Ready(Ok(()));
        }
        let sent = self.writer.poll_send(cx, &mut self.output);
        self.in_time(cx, sent)
    }

    pub fn poll_receive<R: Request>(
        &mut self,
        cx: &mut Context<'_>,
        pending: &Pending<R>,
    ) -> Poll<Result<R::Response, Error>> {
        let frame = pin!(self.frames.next()).poll(cx);
        let frame = frame.map(|frame| frame?.ok_or_else(|| ErrorKind::UnexpectedEof.into()));
        let frame = ready!(self.in_time(cx, frame))?;
        Poll::Ready(match wire::decode_response::<R>(frame, pending.version)? {
            (id, response) if id == pending.correlation_id => Ok(response),
            (id, _) => Err(Error::Protocol(format!("answered request {id} in place of {}", pending.correlation_id))),
        })
    }

    /// The newest version of a request that both sides know.
    pub fn version<R: Request>(&self) -> Result<i16, Error> {
        let shared = |api: &ApiVersion| {
            Some(api.max_version.min(R::VERSIONS.max)).filter(|&newest| newest >= api.min_version.max(R::VERSIONS.min))
        };
        let version = self.served.iter().find(|api| api.api_key == R::KEY).and_then(shared);
        version.ok_or_else(|| Error::Protocol(format!("serves no version of request {} that we know", R::KEY)))
    }

    /// Fails a wait that has lasted for the whole timeout.
    fn in_time<T>(&mut self, cx: &mut Context<'_>, progress: Poll<io::Result<T>>) -> Poll<Result<T, Error>> {
        let result = match progress {
            Poll::Ready(result) => result,
            Poll::Pending => {
                if !std::mem::replace(&mut self.waiting, true) {
                    self.deadline.as_mut().reset(self.host.now() + self.timeout);
                }
                ready!(self.deadline.as_mut().poll(cx));
                Err(ErrorKind::TimedOut.into())
            }
        };
        self.waiting = false;
        Poll::Ready(result.map_err(|cause| Error::Network { address: self.address.clone(), cause }))
    }
}
