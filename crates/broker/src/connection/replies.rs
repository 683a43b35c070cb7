//! A connection's replies: those that wait for a commit, in order, and the bytes on their way out.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use sortie_host::{Account, Charge, Instant, Output, Pool, Writer};
use tokio::time::Sleep;

use super::Closed;
use crate::Broker;
use crate::api::{Context, produce};

/// Past any of these, a connection's further requests stay in its socket.
const MOST_WAITING: usize = 256;
const MOST_WAITING_BYTES: usize = 4 << 20;
const MOST_UNSENT: usize = 256 << 10;
/// The most buffer space that is kept from one reply for the next.
const MOST_SPARE: usize = 128 << 10;

pub(super) struct Replies {
    writer: Writer,
    output: Output,
    waiting: VecDeque<produce::Waiting>,
    waiting_bytes: usize,
    waiting_charge: Charge,
    /// For output that the socket has not taken, with the account's age when it was weighed, unless it has grown since.
    unsent_charge: (Charge, Option<usize>),
    /// In an account of its own, since a cache is no reason to close a connection.
    spare_charge: Charge,
    /// Fires by the deadline of the first waiting reply, and by the next check for idleness.
    timer: Pin<Box<Sleep>>,
    max_idle: Duration,
    /// When the connection was last found to have been active, and whether it has been since.
    active: (Instant, bool),
}

impl Replies {
    pub fn new(broker: &Broker, account: &Arc<Account>, writer: Writer) -> Self {
        let max_idle = broker.settings.connections_max_idle;
        Self {
            writer,
            output: Output::default(),
            waiting: VecDeque::new(),
            waiting_bytes: 0,
            waiting_charge: account.charge(),
            unsent_charge: (account.charge(), None),
            spare_charge: broker.memory.pool.account().charge(),
            timer: Box::pin(broker.host.sleep(max_idle / 8)),
            max_idle,
            active: (broker.host.now(), false),
        }
    }

    /// A request with no reply gives `None`.
    pub fn push(&mut self, reply: Option<produce::Waiting>) {
        self.active.1 = true;
        if let Some(reply) = reply {
            self.waiting_bytes += reply.weight;
            self.waiting_charge.set(self.waiting_bytes);
            self.waiting.push_back(reply);
        }
    }

    /// For a reply that is written at once, after [`Replies::drain`].
    pub fn output(&mut self) -> &mut Output {
        self.active.1 = true;
        &mut self.output
    }

    pub fn is_full(&self, cx: &Context) -> bool {
        self.waiting.len() >= MOST_WAITING
            || self.waiting_bytes >= MOST_WAITING_BYTES
            || self.output.len() >= MOST_UNSENT
            || (self.waiting_charge.bytes() > 0 && cx.account.is_greedy())
    }

    pub async fn make_room(&mut self, cx: &Context) -> Result<(), Closed> {
        self.send_while(cx, |replies| replies.is_full(cx)).await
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
                self.waiting_bytes -= first.weight;
                self.unsent_charge.1 = None;
                self.waiting.pop_front();
            }
            self.waiting_charge.set(self.waiting_bytes);
            if !self.output.is_empty() {
                self.send(cx, task)?;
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

    fn send(&mut self, cx: &Context, task: &mut task::Context<'_>) -> Result<(), Closed> {
        let (pool, before) = (&cx.broker.memory.pool, self.output.len());
        let all = self.writer.poll_send(task, &mut self.output)?.is_ready();
        let sent = before - self.output.len();
        self.active.1 |= sent > 0;
        cx.account.sent(sent, all);
        let (charge, weighed) = &mut self.unsent_charge;
        if !all {
            let age = cx.account.age();
            if weighed.replace(age) != Some(age) {
                charge.try_set(self.output.weight(age > 1).max(Pool::GRAIN))?;
            }
            return Ok(());
        }
        *weighed = None;
        charge.set(0);
        let spare = self.output.capacity() + self.waiting.capacity() * size_of::<produce::Waiting>();
        if spare < self.spare_charge.bytes() + Pool::GRAIN || (spare <= MOST_SPARE && pool.is_ample()) {
            self.spare_charge.set(spare);
        } else {
            self.output = Output::default();
            self.waiting.shrink_to_fit();
            self.spare_charge.set(0);
        }
        Ok(())
    }
}
