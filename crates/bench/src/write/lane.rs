//! One producer's requests to one leader.

use std::collections::{BTreeSet, VecDeque};
use std::future::poll_fn;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};
use std::time::Duration;

use anyhow::{Context as _, Result};
use sortie_client::{Connection, Error, Pending};
use sortie_protocol::ErrorCode;
use sortie_protocol::batch::Producer;
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::{ProduceRequest, ProduceResponse};
use sortie_protocol::wire::Encodable;
use tokio::sync::oneshot;

use super::{Batch, Rota};
use crate::digest::fingerprint;
use crate::gate::Waiter;
use crate::leaders::Route;
use crate::shared::Shared;

/// How long a lane whose route is outdated waits for the answers that it is owed.
const GRACE: Duration = Duration::from_secs(1);
/// From this version on a partition, a topic and a request each end with a count of tagged fields.
const FIRST_FLEXIBLE: i16 = 9;

pub struct Lane {
    shared: Arc<Shared>,
    route: Arc<Route>,
    id: Waiter,
    identity: Option<Producer>,
    rota: Rota,
    /// Kept from one request to the next. Every batch in it is the template.
    request: ProduceRequest,
    /// Each unanswered request, with how many of `sent` it holds.
    in_flight: VecDeque<(Pending<ProduceRequest>, usize)>,
    sent: VecDeque<Batch>,
    /// To be sent again before anything new.
    owed: VecDeque<Batch>,
    /// Once a batch is refused, nothing is sent until all that is in flight has been answered.
    refusal: Option<Error>,
}

impl Lane {
    pub fn new(
        shared: Arc<Shared>,
        route: Arc<Route>,
        id: Waiter,
        identity: Option<Producer>,
        rota: Rota,
        owed: VecDeque<Batch>,
    ) -> Self {
        let topic = TopicProduceData::default().with_name(shared.topic.name.clone()).with_topic_id(shared.topic.id);
        let request = ProduceRequest::default()
            .with_acks(shared.plan.acks as i16)
            .with_timeout_ms(shared.client.broker_timeout_ms())
            .with_topic_data(vec![topic]);
        Self { shared, route, id, identity, rota, request, in_flight: [].into(), sent: [].into(), owed, refusal: None }
    }

    /// Works until the run ends or the route is outdated, and gives back what is not acknowledged.
    pub async fn run(mut self, recalled: oneshot::Receiver<()>) -> Result<(Rota, VecDeque<Batch>)> {
        let out_of_time = async {
            _ = recalled.await;
            tokio::time::sleep(GRACE).await;
        };
        tokio::select! {
            biased;
            outcome = self.work() => outcome.context("cannot write")?,
            () = out_of_time => self.take_back(),
        }
        Ok((self.rota, self.owed))
    }

    async fn work(&mut self) -> Result<()> {
        loop {
            self.take_back();
            if self.is_done() {
                return Ok(());
            }
            if let Err(error) = self.exchange().await {
                self.shared.back_off(error.into()).await?;
            }
        }
    }

    fn is_done(&self) -> bool {
        self.route.is_outdated() || (self.shared.gate.is_finished() && self.owed.is_empty())
    }

    /// What was in flight on a connection that is gone is owed again, in the order of its making.
    fn take_back(&mut self) {
        self.in_flight.clear();
        self.refusal = None;
        self.owed.append(&mut self.sent);
        self.owed.make_contiguous().sort();
    }

    async fn exchange(&mut self) -> Result<(), Error> {
        let shared = self.shared.clone();
        let mut connection = self.route.connect(&shared.client).await?;
        let version = connection.version::<ProduceRequest>()?;
        let _counted = shared.count_connection();
        poll_fn(|cx| self.poll_exchange(cx, &mut connection, version)).await
    }

    fn poll_exchange(&mut self, cx: &mut Context<'_>, link: &mut Connection, version: i16) -> Poll<Result<(), Error>> {
        loop {
            while let Some(&(ref pending, count)) = self.in_flight.front()
                && let Poll::Ready(response) = link.poll_receive(cx, pending)?
            {
                self.in_flight.pop_front();
                self.settle(&response, count)?;
            }
            let listening = !self.in_flight.is_empty();
            // Each request has a write of its own, as in a real client.
            while link.poll_flush(cx)?.is_ready()
                && self.in_flight.len() < self.shared.plan.in_flight
                && self.refusal.is_none()
                && !self.route.is_outdated()
                && let Poll::Ready(count) = self.poll_batches(cx)
            {
                self.queue(link, version, count)?;
            }
            if self.in_flight.is_empty() {
                return match self.refusal.take() {
                    Some(refusal) => Poll::Ready(Err(refusal)),
                    None if self.is_done() => Poll::Ready(Ok(())),
                    None => Poll::Pending,
                };
            } else if listening {
                return Poll::Pending;
            }
        }
    }

    /// Adds the batches of the next request to `sent`, and says how many they are.
    fn poll_batches(&mut self, cx: &mut Context<'_>) -> Poll<usize> {
        if !self.owed.is_empty() {
            let mut partitions = BTreeSet::new();
            let count =
                self.owed.iter().take(self.rota.width()).take_while(|it| partitions.insert(it.partition)).count();
            self.sent.extend(self.owed.drain(..count));
            return Poll::Ready(count);
        }
        self.shared.gate.poll_pass(cx, self.id, self.rota.due()).map(|due| {
            self.rota.take(due, &mut self.sent);
            self.rota.width()
        })
    }

    /// Encodes the last `count` of `sent` as copies of the template, and then stamps each where it lies.
    fn queue(&mut self, link: &mut Connection, version: i16, count: usize) -> Result<(), Error> {
        let (template, batches) = (&self.shared.template, self.sent.range(self.sent.len() - count..));
        let entries = &mut self.request.topic_data[0].partition_data;
        entries.resize_with(count, || PartitionProduceData::default().with_records(Some(template.bytes.clone())));
        entries.iter_mut().zip(batches.clone()).for_each(|(entry, batch)| entry.index = batch.partition);
        let stride = entries[0].compute_size(version).expect("the version is one that the codec knows");
        let (pending, bytes) = link.queue(version, &self.request)?;
        let last_end = bytes.len() - if version >= FIRST_FLEXIBLE { 3 } else { 0 };
        for (from_last, batch) in batches.rev().enumerate() {
            let end = last_end - from_last * stride;
            let copy = &mut bytes[end - template.bytes.len()..end];
            debug_assert!(*copy == *template.bytes);
            template.stamp(copy, self.identity, batch.number, batch.due);
        }
        self.in_flight.push_back((pending, count));
        Ok(())
    }

    /// Takes in the answer for the first `count` of `sent`.
    fn settle(&mut self, response: &ProduceResponse, count: usize) -> Result<(), Error> {
        let shared = &*self.shared;
        let answers = response.responses.first().map_or(&[][..], |topic| &topic.partition_responses);
        let (records, due, mut written, mut fingerprints) = (shared.template.records, self.sent[0].due, 0, 0_u64);
        for (position, batch) in self.sent.drain(..count).enumerate() {
            // Kafka answers in an order of its own.
            let mut candidates = answers.get(position).into_iter().chain(answers);
            let answer = candidates.find(|answer| answer.index == batch.partition);
            let answer = answer.ok_or_else(|| Error::missing("a partition"))?;
            match Error::check(answer.error_code, answer.error_message.as_ref()) {
                Err(error) if error.code() != Some(ErrorCode::DuplicateSequenceNumber) => {
                    let overtook = error.code() == Some(ErrorCode::OutOfOrderSequenceNumber) && self.refusal.is_some();
                    if !error.is_retriable() && !overtook {
                        return Err(error);
                    }
                    self.refusal.get_or_insert(error);
                    self.owed.push_back(batch);
                }
                outcome => {
                    written += records as u64;
                    fingerprints = fingerprints.wrapping_add(fingerprint(batch.partition, batch.due));
                    if outcome.is_ok() {
                        let end = answer.base_offset.saturating_add(records.into());
                        shared.ends[batch.partition as usize].fetch_max(end, Relaxed);
                    }
                }
            }
        }
        if written > 0 {
            shared.written.fetch_add(written, Relaxed);
            shared.digest.add(fingerprints);
            let (now, mut tally) = (shared.gate.now(), shared.tally(self.id.0));
            tally.written += written;
            tally.ack.record(due, now);
        }
        Ok(())
    }
}
