//! How a reader of many partitions learns which of them changed, so that its work is in proportion to those.

use std::future::poll_fn;
use std::sync::{Arc, Weak};
use std::task::{Poll, Waker};

use parking_lot::Mutex;

/// Collects tokens for one task, which chose a token for each thing that it watches.
#[derive(Default)]
pub struct Inbox(Mutex<(Vec<u64>, Option<Waker>)>);

impl Inbox {
    pub(crate) fn push(&self, token: u64) {
        let waker = {
            let (tokens, waker) = &mut *self.0.lock();
            tokens.push(token);
            waker.take()
        };
        if let Some(waker) = waker {
            waker.wake();
        }
    }

    /// Moves the tokens that have arrived to the end of `into`.
    pub fn take(&self, into: &mut Vec<u64>) {
        into.append(&mut self.0.lock().0);
    }

    /// Waits until there is a token to take.
    pub async fn wait(&self) {
        poll_fn(|cx| {
            let (tokens, waker) = &mut *self.0.lock();
            if !tokens.is_empty() {
                return Poll::Ready(());
            }
            waker.get_or_insert_with(|| cx.waker().clone()).clone_from(cx.waker());
            Poll::Pending
        })
        .await;
    }
}

/// Inboxes to tell once, at the next change.
#[derive(Default)]
pub(crate) struct Watchers(Vec<(Weak<Inbox>, u64)>);

impl Watchers {
    pub fn add(&mut self, inbox: &Arc<Inbox>, token: u64) {
        if self.0.len() == self.0.capacity() {
            // Readers come and go on a partition that never changes.
            self.0.retain(|(inbox, _)| inbox.strong_count() > 0);
            self.0.reserve(self.0.len());
        }
        self.0.push((Arc::downgrade(inbox), token));
    }

    pub fn fire(&mut self) {
        for (inbox, token) in self.0.drain(..) {
            inbox.upgrade().inspect(|inbox| inbox.push(token));
        }
    }
}
