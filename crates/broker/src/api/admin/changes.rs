//! What the requests that go through the controller have in common.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use sortie_host::Instant;
use sortie_metadata::Image;
use sortie_protocol::{ApiError, ErrorCode, StrBytes};

use super::Context;

/// For a request that sets no timeout. librdkafka means by that "start the work, and do not wait for it".
const DEFAULT_WAIT: Duration = Duration::from_secs(5);
/// A request holds its memory while it waits, even if its client has gone.
const LONGEST_WAIT: Duration = Duration::from_secs(60);

pub(super) fn deadline(cx: &Context, timeout_ms: i32) -> Instant {
    let wait = if timeout_ms > 0 { Duration::from_millis(timeout_ms as u64) } else { DEFAULT_WAIT };
    cx.broker.host.now() + wait.min(LONGEST_WAIT)
}

/// In an old image a name may be missing, or stand for a topic that has since been replaced.
pub(super) async fn current_image(cx: &Context, deadline: Instant) -> Result<Arc<Image>, ApiError> {
    let late = || ApiError::new(ErrorCode::RequestTimedOut, "no controller answered in time");
    cx.broker.host.timeout_at(deadline, cx.broker.cluster.catch_up()).await.unwrap_or_else(|_| Err(late()))
}

/// Waits until handlers see what the controller has just done, because clients ask about it straight away.
pub(super) async fn take_effect(cx: &Context) {
    let image = cx.broker.cluster.images().borrow().clone();
    cx.broker.replicas.reach(&image).await;
}

/// The first item with each key, and an error for it if there were more.
pub(super) fn once_each<'a, T, K: Ord>(items: &'a [T], key: impl Fn(&'a T) -> K) -> Vec<(&'a T, Result<(), ApiError>)> {
    let mut counts = tally(items.iter().map(&key));
    let twice = || ApiError::new(ErrorCode::InvalidRequest, "the request names this topic more than once");
    items
        .iter()
        .filter_map(|it| Some((it, if counts.remove(&key(it))? == 1 { Ok(()) } else { Err(twice()) })))
        .collect()
}

pub(super) fn tally<K: Ord>(keys: impl Iterator<Item = K>) -> BTreeMap<K, usize> {
    let mut counts = BTreeMap::new();
    keys.for_each(|key| *counts.entry(key).or_default() += 1);
    counts
}

/// The error code and the message of a response.
pub(super) fn on_the_wire(error: Option<ApiError>) -> (i16, Option<StrBytes>) {
    error.map_or((0, None), |error| (error.code().code(), Some(error.message.into_owned().into())))
}
