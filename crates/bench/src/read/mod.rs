//! A reader of the whole topic: a task for each leader, started anew whenever the leaders change.

mod check;
mod group;
mod session;
#[cfg(test)]
mod tests;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Context, Result, bail};
use parking_lot::Mutex;
use sortie_client::{Connection, Edge, Error};
use sortie_protocol::messages::FetchResponse;
use sortie_protocol::messages::fetch_response::PartitionData;
use sortie_protocol::{ErrorCode, Offset, ProducerId, batch};
use tokio::task::JoinSet;

use self::check::{Check, Haul, Scope};
pub use self::group::Group;
use self::session::Session;
use crate::digest::{Digest, fingerprint};
use crate::leaders::Route;
use crate::shared::Shared;

pub struct Reader {
    shared: Arc<Shared>,
    number: usize,
    producers: Arc<BTreeSet<ProducerId>>,
    /// By partition.
    checks: Vec<Mutex<Check>>,
    records: AtomicU64,
    /// Of this run's batches.
    pub digest: Digest,
    /// As in a real consumer, one commit is under way at a time.
    group: Option<tokio::sync::Mutex<Group>>,
}

impl Reader {
    pub fn new(shared: Arc<Shared>, number: usize, producers: Arc<BTreeSet<ProducerId>>, group: Option<Group>) -> Self {
        let checks = shared.topic.starts.iter().map(|&start| Check::new(start).into()).collect();
        let (records, digest) = (0.into(), Digest::default());
        Self { shared, number, producers, checks, records, digest, group: group.map(Into::into) }
    }

    /// How many records it has read that count.
    pub fn records(&self) -> u64 {
        self.records.load(Relaxed)
    }

    /// Whether it has passed all that has been acknowledged.
    pub fn has_caught_up(&self) -> bool {
        self.checks.iter().zip(&self.shared.ends).all(|(check, end)| check.lock().position().0 >= end.load(Relaxed))
    }

    /// Returns only if it fails.
    pub async fn run(self: Arc<Self>) -> Result<()> {
        let mut watch = self.shared.leaders.watch();
        loop {
            let routes = watch.borrow_and_update().clone();
            let mut tasks = JoinSet::from_iter(routes.into_iter().map(|route| self.clone().follow(route)));
            tokio::select! {
                biased;
                Some(failure) = tasks.join_next() => return failure?,
                _ = watch.changed() => tasks.abort_all(),
            }
            while let Some(ended) = tasks.join_next().await {
                ended.unwrap_or(Ok(()))?;
            }
        }
    }

    async fn follow(self: Arc<Self>, route: Arc<Route>) -> Result<()> {
        loop {
            if let Err(error) = self.poll(&route).await {
                self.shared.back_off(error).await?;
            }
        }
    }

    /// Polls on one connection until something goes wrong. Safe to cancel.
    async fn poll(&self, route: &Route) -> Result<()> {
        let shared = &*self.shared;
        let mut connection = route.connect(&shared.client).await?;
        let mut session = Session::new(&shared.topic, &route.partitions);
        let (mut moved, mut haul, mut counted) = (Vec::new(), Haul::default(), None);
        loop {
            let response = connection.call(session.request(&moved, |index| self.position(index))).await?;
            Error::check(response.error_code, None).context("cannot read")?;
            session.answered(&response);
            self.stay_behind(&response).await;
            moved.clear();
            self.take(&response, &mut moved, &mut haul)?;
            if let Some(refused) = answers(&response).find(|answer| answer.error_code != 0) {
                self.explain(&mut connection, refused).await?;
            }
            // This frees the connection's buffer for the next answer.
            drop(response);
            counted.get_or_insert_with(|| shared.count_connection());
            self.commit(&moved).await?;
        }
    }

    fn position(&self, partition: i32) -> Offset {
        self.checks[partition as usize].lock().position()
    }

    /// Holds an answer back until its newest batch is old enough.
    async fn stay_behind(&self, response: &FetchResponse) {
        let Some(behind) = self.shared.plan.behind else { return };
        let newest = |answer: &PartitionData| {
            let (header, bytes) = batch::split(answer.records.as_ref()?).flatten().last()?;
            self.shared.template.due(&header, bytes)
        };
        if let Some(due) = answers(response).filter_map(newest).max() {
            let gate = &self.shared.gate;
            tokio::time::sleep_until(gate.instant(due.min(gate.now())) + behind).await;
        }
    }

    fn take(&self, response: &FetchResponse, moved: &mut Vec<(i32, Offset)>, haul: &mut Haul) -> Result<()> {
        let (shared, now) = (&*self.shared, self.shared.gate.now());
        for answer in answers(response) {
            let index = answer.partition_index;
            let unasked = || Error::Protocol(format!("answered for partition {index}, which does not exist"));
            let mut check = self.checks.get(index as usize).ok_or_else(unasked)?.lock();
            let Some(batches) = answer.records.as_ref().filter(|it| !it.is_empty()) else { continue };
            let scope = match shared.plan.producers {
                0 => Scope::Before(shared.topic.ends[index as usize]),
                _ => Scope::Own(&shared.template, &self.producers),
            };
            let (from, before, seen) = (check.position(), haul.records, haul.dues.len());
            check.take(batches, &scope, haul).with_context(|| format!("the check of partition {index} failed"))?;
            // Under the lock, so that whoever sees the position sees the count.
            self.records.fetch_add(haul.records - before, Relaxed);
            self.digest.add(haul.dues[seen..].iter().map(|&due| fingerprint(index, due)).fold(0, u64::wrapping_add));
            match scope {
                // What was written since the run began would otherwise be sent again and again.
                Scope::Before(end) if check.position() >= end => check.skip_to(Offset(answer.high_watermark)),
                _ => {}
            }
            moved.extend((check.position() > from).then_some((index, check.position())));
        }
        let mut tally = shared.tally(self.number);
        tally.read += std::mem::take(&mut haul.records);
        tally.read_bytes += std::mem::take(&mut haul.bytes);
        haul.dues.drain(..).for_each(|due| tally.end_to_end.record(due, now));
        Ok(())
    }

    /// Turns a partition's error code into a failure.
    async fn explain(&self, connection: &mut Connection, refused: &PartitionData) -> Result<()> {
        let (index, position) = (refused.partition_index, self.position(refused.partition_index));
        if refused.error_code != ErrorCode::OffsetOutOfRange.code() {
            return Error::check(refused.error_code, None).with_context(|| format!("cannot read partition {index}"));
        }
        match connection.offsets(&self.shared.topic.name, &[index], Edge::Start).await?[..] {
            [(_, start)] if start > position => bail!(
                "retention deleted records before they were read: a reader is at offset {position} of partition \
                 {index}, which now starts at {start}; raise the topic's retention.bytes or retention.ms"
            ),
            _ => {
                bail!("records are missing: partition {index} was read up to offset {position}, and now ends before it")
            }
        }
    }

    async fn commit(&self, offsets: &[(i32, Offset)]) -> Result<()> {
        let Some(group) = self.group.as_ref().filter(|_| !offsets.is_empty()) else { return Ok(()) };
        let (mut group, shared) = (group.lock().await, &*self.shared);
        let began = shared.gate.now();
        while let Err(error) = group.commit(shared, offsets).await.context("cannot commit") {
            shared.back_off(error).await?;
        }
        shared.tally(self.number).commit.record(began, shared.gate.now());
        Ok(())
    }
}

fn answers(response: &FetchResponse) -> impl Iterator<Item = &PartitionData> {
    response.responses.iter().flat_map(|topic| &topic.partitions)
}
