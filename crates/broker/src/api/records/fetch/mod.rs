//! Fetch: committed records from each wanted partition, waiting for them if need be.
//!
//! Every caller is a consumer, since replicas have their own protocol.

mod reply;
mod session;

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use sortie_host::{Account, Charge, Output};
use sortie_protocol::fetch_response::{FetchEncoder, PartitionHead};
use sortie_protocol::messages::FetchRequest;
use sortie_protocol::messages::fetch_response::NodeEndpoint;
use sortie_protocol::wire::{self, Head};
use sortie_protocol::{BrokerId, Offset};
use sortie_replica::Isolation;

use self::reply::Reply;
use self::session::{Entry, Session};
use super::{Context, is};
use crate::Broker;
use crate::connection::Closed;

pub(super) const VERSIONS: RangeInclusive<i16> = 4..=18;

pub(crate) fn serves(head: Head) -> bool {
    is::<FetchRequest>(head, VERSIONS)
}

/// A connection's session, and the charge for its memory.
pub(crate) struct Fetches(Session, Charge);

impl Fetches {
    pub fn new(account: &Arc<Account>) -> Self {
        Self(Session::default(), account.charge())
    }

    /// `hurry` cuts the wait for records short.
    pub async fn handle(
        &mut self,
        cx: &Context,
        head: Head,
        frame: Bytes,
        hurry: impl Future<Output = Result<(), Closed>>,
        output: &mut Output,
    ) -> Result<(), Closed> {
        let (Self(session, charge), Broker { host, settings, .. }) = (self, &*cx.broker);
        // The request goes early, or its names would keep the connection's read buffer from being used again.
        let FetchRequest { max_wait_ms, min_bytes, max_bytes, .. } = {
            let request = wire::decode_request::<FetchRequest>(frame, head.version)?.request;
            session::check(&request).map_err(Closed::Fetch)?;
            let updated = session.update(host, head.version, &request);
            charge.try_set(session.weight())?;
            if let Err(error) = updated {
                let encoder = FetchEncoder { version: head.version };
                output.framed(|output| {
                    encoder.begin(output.bytes(), head.correlation_id, Some(error), 0, 0);
                    encoder.end(output.bytes(), &[]);
                });
                return Ok(());
            }
            request
        };
        let max_bytes = (max_bytes.max(0) as usize).min(settings.fetch_max_bytes);
        let mut reply = Reply::new(cx, session, min_bytes.max(0) as usize, max_bytes);
        reply.gather().await;
        if !reply.is_ready() && max_wait_ms > 0 && !cx.account.is_greedy() {
            // A connection is not seen to be idle while it waits here.
            let max_wait = Duration::from_millis(max_wait_ms as u64).min(settings.connections_max_idle);
            // A read that is interrupted is made again by the next fetch.
            tokio::select! {
                biased;
                _ = host.timeout(max_wait, reply.wait()) => {}
                hurried = hurry => hurried?,
            }
            reply.collect().await;
        }
        output.framed(|output| write(cx, session, head, output));
        if cx.account.is_greedy() {
            // Its client will be told so, and list its partitions again.
            *session = Session::default();
            charge.set(0);
        }
        Ok(())
    }
}

fn blank(index: i32) -> PartitionHead {
    let unknown = Offset(-1);
    PartitionHead {
        index,
        error: None,
        high_watermark: unknown,
        last_stable: unknown,
        log_start: unknown,
        diverging: None,
        leader: None,
    }
}

fn write(cx: &Context, session: &mut Session, head: Head, output: &mut Output) {
    let encoder = FetchEncoder { version: head.version };
    let (session_id, listed) = (session.id(), session.choose_reported());
    let Session { entries, topics, isolation, .. } = &*session;
    let runs = || listed.chunk_by(|&a, &b| entries[a].topic == entries[b].topic);
    encoder.begin(output.bytes(), head.correlation_id, None, session_id, runs().count());
    for run in runs() {
        let topic = &topics[entries[run[0]].topic];
        encoder.begin_topic(output.bytes(), &topic.name, topic.id.unwrap_or_default(), run.len());
        for Entry { head, records, .. } in run.iter().map(|&at| &entries[at]) {
            let aborted = records.aborted.iter().map(|aborted| (aborted.producer, aborted.first));
            let aborted = (*isolation == Isolation::ReadCommitted).then_some(aborted);
            encoder.begin_partition(output.bytes(), head, aborted, records.size);
            records.write_to(output);
            encoder.end_partition(output.bytes(), head);
        }
        encoder.end_topic(output.bytes());
    }
    let leaders = listed.iter().filter_map(|&at| entries[at].head.leader).map(|(leader, _)| leader);
    let endpoint = |(id, host, port): (BrokerId, _, _)| {
        NodeEndpoint::default().with_node_id(id.0.into()).with_host(host).with_port(port)
    };
    encoder.end(output.bytes(), &Vec::from_iter(cx.endpoints(leaders).map(endpoint)));
    session.reported(listed);
}
