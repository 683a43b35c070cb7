//! A connection's replies: those that wait for a commit, in order, and the bytes on their way out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::task::{self, Poll};
use std::time::Duration;

use sortie_host::{Instant, Output, Writer};
use tokio::time::Sleep;

use super::Closed;
use crate::Broker;
use crate::api::{Context, produce};

/// Past either of these, a connection's further requests stay in its socket.
const MOST_WAITING: usize = 256;
const MOST_UNSENT: usize = 256 << 10;
/// For the fetch replies of all connections together.
const REPLY_BUDGET: usize = 128 << 20;
/// What a fetch gets when that is spent, so that slow readers cannot stop the others.
const LEAST_REPLY: usize = 64 << 10;

/// Counts the bytes of fetch replies that are not yet sent, since they keep tails in memory and files open.
#[derive(Default)]
pub(crate) struct ReplyMemory(AtomicUsize);

impl ReplyMemory {
    pub fn available(&self) -> usize {
        REPLY_BUDGET.saturating_sub(self.0.load(Relaxed)).max(LEAST_REPLY)
    }
}

pub(super) struct Replies {
    writer: Writer,
    output: Output,
    waiting: VecDeque<produce::Waiting>,
    memory: Arc<ReplyMemory>,
    charged: usize,
    /// Fires by the deadline of the first waiting reply, and by the next check for idleness.
    timer: Pin<Box<Sleep>>,
    max_idle: Duration,
    /// When the connection was last found to have been active, and whether it has been since.
    active: (Instant, bool),
}

impl Replies {
    pub fn new(broker: &Broker, writer: Writer) -> Self {
        let max_idle = broker.settings.connections_max_idle;
        Self {
            writer,
            output: Output::default(),
            waiting: VecDeque::new(),
            memory: broker.reply_memory.clone(),
            charged: 0,
            timer: Box::pin(broker.host.sleep(max_idle / 8)),
            max_idle,
            active: (broker.host.now(), false),
        }
    }

    /// A request with no reply gives `None`.
    pub fn push(&mut self, reply: Option<produce::Waiting>) {
        self.active.1 = true;
        self.waiting.extend(reply);
    }

    /// For a reply that is written at once, after [`Replies::drain`].
    pub fn output(&mut self) -> &mut Output {
        self.active.1 = true;
        &mut self.output
    }

    /// Counts the output against the budget until it is sent.
    pub fn charge(&mut self) {
        if self.output.len() > LEAST_REPLY {
            self.charged += self.output.len();
            self.memory.0.fetch_add(self.output.len(), Relaxed);
        }
    }

    fn refund(&mut self) {
        if self.charged > 0 {
            self.memory.0.fetch_sub(std::mem::take(&mut self.charged), Relaxed);
        }
    }

    pub async fn make_room(&mut self, cx: &Context) -> Result<(), Closed> {
        self.send_while(cx, |replies| replies.waiting.len() >= MOST_WAITING || replies.output.len() >= MOST_UNSENT)
            .await
    }

    /// Sends every reply so far.
    pub async fn drain(&mut self, cx: &Context) -> Result<(), Closed> {
        self.send_while(cx, |replies| !replies.waiting.is_empty() || !replies.output.is_empty()).await
    }

    async fn send_while(&mut self, cx: &Context, unfinished: impl Fn(&Self) -> bool) -> Result<(), Closed> {
        poll_fn(|task| {
            if unfinished(self) {
                self.advance(cx, task)?;
            }
            if unfinished(self) { Poll::Pending } else { Poll::Ready(Ok(())) }
        })
        .await
    }

    /// Sends replies as they become ready, until `future` is done.
    pub async fn send_until<T>(&mut self, cx: &Context, future: impl Future<Output = T>) -> Result<T, Closed> {
        let mut future = pin!(future);
        poll_fn(|task| {
            self.advance(cx, task)?;
            future.as_mut().poll(task).map(Ok)
        })
        .await
    }

    /// Does all that can be done without waiting, and leaves the waker with whatever must be waited for.
    fn advance(&mut self, cx: &Context, task: &mut task::Context<'_>) -> Result<(), Closed> {
        let mut now = None;
        loop {
            while let Some(first) = self.waiting.front_mut() {
                let expired = now.is_some_and(|now| now >= first.deadline);
                if first.poll(cx, task, expired).is_pending() {
                    break;
                }
                first.write(&mut self.output)?;
                self.waiting.pop_front();
            }
            let unsent = self.output.len();
            if unsent > 0 {
                if self.writer.poll_send(task, &mut self.output)?.is_ready() {
                    self.refund();
                    self.output.shrink();
                }
                self.active.1 |= self.output.len() < unsent;
            }
            // Moving the timer for every request would cost more than letting it fire early now and then.
            if let Some(first) = self.waiting.front().filter(|first| first.deadline < self.timer.deadline()) {
                self.timer.as_mut().reset(first.deadline);
            }
            if self.timer.as_mut().poll(task).is_pending() {
                return Ok(());
            }
            let now = *now.insert(cx.broker.host.now());
            if self.active.1 || !self.waiting.is_empty() {
                self.active = (now, false);
            } else if now - self.active.0 >= self.max_idle {
                return Err(Closed::Idle);
            }
            self.timer.as_mut().reset(now + (self.max_idle / 8).max(Duration::from_millis(1)));
        }
    }
}

impl Drop for Replies {
    fn drop(&mut self) {
        self.refund();
    }
}
