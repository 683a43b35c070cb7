//! Produce: checks and appends each partition's batch, and then waits for them to be acknowledged.

mod checks;
mod passes;
mod setbacks;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use bytes::Bytes;
use smallvec::SmallVec;
use sortie_host::{Instant, Output};
use sortie_protocol::batch::{Checked, Header, Rules};
use sortie_protocol::messages::produce_request::TopicProduceData;
use sortie_protocol::messages::produce_response::{
    BatchIndexAndErrorMessage, NodeEndpoint, PartitionProduceResponse, TopicProduceResponse,
};
use sortie_protocol::messages::{ProduceRequest, ProduceResponse, TopicName};
use sortie_protocol::wire::{self, Decoded, Head};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, PartitionId, Timestamp};
use sortie_replica::{Acks, Appended, Commit, LocalTopic, Partition, Pass};

use self::checks::Checks;
use self::passes::Passes;
use self::setbacks::Place;
pub(crate) use self::setbacks::Setbacks;
use super::{Context, is, respond};
use crate::connection::Closed;

pub(super) const VERSIONS: RangeInclusive<i16> = 3..=13;

pub(crate) fn serves(head: Head) -> bool {
    is::<ProduceRequest>(head, VERSIONS)
}

/// A request whose batches are appended. Its response assumes success until one of them fails.
pub(crate) struct Waiting {
    head: Head,
    pub deadline: Instant,
    /// The memory that it takes.
    pub weight: usize,
    response: ProduceResponse,
    /// They are settled from the last.
    commits: SmallVec<[Unsettled; 1]>,
}

/// With where its batch ends, and the places of its topic in the response and of its partition in that.
type Unsettled = (Arc<Partition>, Commit, Option<Place>, [u32; 2]);

/// The ordered stage. A request with `acks=0` gets no reply.
pub(crate) async fn append(cx: &Context, head: Head, frame: Bytes) -> Result<Option<Waiting>, Closed> {
    let size = frame.len();
    let Decoded { request, weight, .. } = wire::decode_request::<ProduceRequest>(frame, head.version)?;
    // The budget for frames keeps a request of real batches in bounds, so only one of many empty parts can be refused.
    let _held = cx.account.try_hold(weight.saturating_sub(4 * size))?;
    let host = &cx.broker.host;
    let deadline = host.now() + Duration::from_millis(request.timeout_ms.max(0) as u64);
    let mut waiting = Waiting {
        head,
        deadline,
        weight: size_of::<Waiting>(),
        response: ProduceResponse::default(),
        commits: SmallVec::new(),
    };
    let passes = match &request.transactional_id {
        Some(id) => Box::pin(Passes::ask(cx, id, &request)).await,
        None => Passes::default(),
    };
    let now = Timestamp(host.wall_ms());
    let mut checks = Checks::new(cx, now, size);
    waiting.response.responses.reserve_exact(request.topic_data.len());

    for (topic_at, wanted) in (0..).zip(&request.topic_data) {
        let target = target(cx, wanted, request.acks);
        let name = target.as_ref().map_or_else(|_| wanted.name.to_string().into(), |(topic, ..)| topic.name.clone());
        let mut results = Vec::with_capacity(wanted.partition_data.len());
        waiting.commits.reserve(wanted.partition_data.len());

        for (partition_at, data) in (0..).zip(&wanted.partition_data) {
            let mut result = PartitionProduceResponse::default().with_index(data.index);
            let appended = async {
                let (topic, acks, rules) = target.as_ref().map_err(ApiError::clone)?;
                let partition = topic.partition(data.index)?;
                let batch = checks.check(data.records.as_ref(), rules).await.map_err(|rejection| {
                    result.record_errors = rejection.records.into_iter().map(record_error).collect();
                    rejection.error
                })?;
                let pass = passes.get(&batch.header, partition.id(), head.version)?;
                cx.broker.replicas.room().await;
                let appended = match partition.append_at(&batch, *acks, None, now, pass) {
                    Err(error) if error.code() == ErrorCode::OutOfOrderSequenceNumber => {
                        Box::pin(append_after_gap(cx, partition, &batch, *acks, now, pass)).await?
                    }
                    appended => appended?,
                };
                (result.base_offset, result.log_start_offset) = (appended.base.0, appended.log_start.0);
                if rules.log_append_time {
                    result.log_append_time_ms = appended.max_timestamp.0;
                }
                Ok::<_, ApiError>((
                    partition.clone(),
                    Commit::new(*acks, appended.leader_epoch, appended.end),
                    Place::after(&batch.header, data.index),
                    [topic_at, partition_at],
                ))
            };
            match appended.await {
                Ok(commit) => waiting.commits.push(commit),
                Err(error) if request.acks == 0 => return Err(Closed::Unacknowledged(error.to_string())),
                Err(error) => {
                    let partition =
                        target.as_ref().ok().map(|(topic, ..)| PartitionId { topic: topic.id, index: data.index });
                    let header = data.records.as_ref().and_then(|records| Header::parse(records).ok());
                    let end = header.and_then(|header| Place::after(&header, data.index));
                    fail(cx, head.version, &mut result, partition, end, error);
                }
            }
            waiting.weight += weight_of(&result);
            results.push(result);
        }
        waiting.weight += size_of::<TopicProduceResponse>() + name.len();
        let response = TopicProduceResponse::default().with_name(TopicName(name)).with_topic_id(wanted.topic_id);
        waiting.response.responses.push(response.with_partition_responses(results));
    }
    Ok((request.acks != 0).then_some(waiting))
}

/// Producers give up on a gap, or start afresh and may then write a batch twice, so only a true one is reported.
async fn append_after_gap(
    cx: &Context,
    partition: &Partition,
    batch: &Checked,
    acks: Acks,
    now: Timestamp,
    pass: Option<&Pass>,
) -> Result<Appended, ApiError> {
    let epoch = partition.bounds(None)?.leader_epoch;
    if cx.setbacks.explain(&batch.header, partition.id().index, epoch) {
        let why = "the batch before this one is missing; send this one again after it";
        return Err(ApiError::new(ErrorCode::RequestTimedOut, why));
    }
    // A leader that does not yet know that it was deposed sees a gap where the producer wrote to its successor (R14).
    partition.confirm_leadership(epoch).await?;
    partition.append_at(batch, acks, Some(epoch), now, pass)
}

fn target(cx: &Context, wanted: &TopicProduceData, acks: i16) -> Result<(Arc<LocalTopic>, Acks, Rules), ApiError> {
    let topic = cx.topic(&wanted.name, (cx.version >= 13).then_some(wanted.topic_id))?;
    let acks = match acks {
        -1 => Acks::All,
        0 | 1 => Acks::Leader,
        _ => return Err(ApiError::new(ErrorCode::InvalidRequiredAcks, "acks must be 0, 1 or -1")),
    };
    if topic.is_internal {
        return Err(ApiError::new(
            ErrorCode::InvalidTopicException,
            "only the cluster itself writes to an internal topic",
        ));
    }
    let rules = topic.config.batch_rules(cx.version);
    Ok((topic, acks, rules))
}

fn weight_of(result: &PartitionProduceResponse) -> usize {
    const MESSAGE: usize = 200;
    let messages = usize::from(result.error_code != 0) + result.record_errors.len();
    size_of::<PartitionProduceResponse>() + size_of::<Unsettled>() + messages * MESSAGE
}

fn record_error((index, message): (i32, String)) -> BatchIndexAndErrorMessage {
    BatchIndexAndErrorMessage::default().with_batch_index(index).with_batch_index_error_message(Some(message.into()))
}

#[cold]
fn fail(
    cx: &Context,
    version: i16,
    result: &mut PartitionProduceResponse,
    partition: Option<PartitionId>,
    end: Option<Place>,
    error: ApiError,
) {
    if let Some(end) = end.filter(|_| sortie_protocol::is_retried(error.code())) {
        cx.setbacks.note(end);
    }
    // A client may take any other offset for success (P6).
    (result.error_code, result.base_offset, result.log_append_time_ms) = (error.code().code(), -1, -1);
    if let Some(id) = partition {
        let bounds = cx.broker.replicas.partition(id).and_then(|partition| partition.bounds(None).ok());
        result.log_start_offset = bounds.map_or(-1, |bounds| bounds.start.0);
        if let Some((leader, epoch)) = cx.redirect(error.code(), id).filter(|_| version >= 10) {
            (result.current_leader.leader_id, result.current_leader.leader_epoch) = (leader.0.into(), epoch.0);
        }
    }
    result.error_message = Some(error.message.into_owned().into());
}

impl Waiting {
    /// The waiting stage. Once the request has `expired`, whatever is not yet acknowledged fails.
    pub fn poll(&mut self, cx: &Context, task: &mut task::Context<'_>, expired: bool) -> Poll<()> {
        // The last batch is the last to be stored, so the task is seldom woken twice.
        while let Some((partition, commit, end, [topic_at, partition_at])) = self.commits.last_mut() {
            let outcome = match partition.poll_commit(commit, task) {
                Poll::Ready(outcome) => outcome,
                Poll::Pending if expired => {
                    Err(ApiError::new(ErrorCode::RequestTimedOut, "the batch was not acknowledged in time"))
                }
                Poll::Pending => return Poll::Pending,
            };
            if let Err(error) = outcome {
                let result =
                    &mut self.response.responses[*topic_at as usize].partition_responses[*partition_at as usize];
                fail(cx, self.head.version, result, Some(partition.id()), *end, error);
            }
            self.commits.pop();
        }
        if self.head.version >= 10 {
            let results = self.response.responses.iter().flat_map(|topic| &topic.partition_responses);
            let leaders = results.filter_map(|result| BrokerId::from_wire(result.current_leader.leader_id.0));
            let endpoint = |(id, host, port): (BrokerId, _, _)| {
                NodeEndpoint::default().with_node_id(id.0.into()).with_host(host).with_port(port)
            };
            self.response.node_endpoints = cx.endpoints(leaders).map(endpoint).collect();
        }
        Poll::Ready(())
    }

    pub fn write(&self, output: &mut Output) -> Result<(), Closed> {
        respond::<ProduceRequest>(output, self.head, &self.response)
    }
}
