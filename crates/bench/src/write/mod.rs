//! A producer: a lane to each leader, dealt anew whenever the leaders change.

mod lane;
mod rota;

use std::sync::Arc;

use anyhow::Result;
use sortie_protocol::batch::Producer;
use tokio::sync::oneshot;
use tokio::task::JoinSet;

use self::lane::Lane;
use self::rota::Rota;
use crate::gate::Micros;
use crate::shared::Shared;

/// All that it takes to make a batch again.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
struct Batch {
    due: Micros,
    /// How many its producer had made for its partition before.
    number: u64,
    partition: i32,
}

/// Returns when the gate has shut for good and every batch has been acknowledged.
pub async fn produce(shared: Arc<Shared>, number: usize, identity: Option<Producer>) -> Result<()> {
    let mut watch = shared.leaders.watch();
    let mut made = vec![0; shared.topic.ends.len()];
    let mut unacknowledged = Vec::<Batch>::new();
    loop {
        let routes = watch.borrow_and_update().clone();
        let (mut lanes, mut recalls, mut stopped) = (JoinSet::new(), Vec::new(), Vec::new());
        for (index, route) in routes.into_iter().enumerate() {
            let rota = Rota::new(&shared.plan, number, &route.partitions, &made);
            let owed = unacknowledged.extract_if(.., |batch| route.partitions.binary_search(&batch.partition).is_ok());
            let owed = owed.collect();
            let (recall, recalled) = oneshot::channel();
            recalls.push(recall);
            lanes.spawn(Lane::new(shared.clone(), route, (number, index), identity, rota, owed).run(recalled));
        }
        loop {
            tokio::select! {
                _ = watch.changed() => recalls.clear(),
                ended = lanes.join_next() => {
                    let Some(ended) = ended else { break };
                    let (rota, owed) = ended??;
                    rota.made().for_each(|(partition, count)| made[partition as usize] = count);
                    unacknowledged.extend(owed);
                    stopped.push((rota, shared.gate.now()));
                }
            }
        }
        if shared.gate.is_finished() && unacknowledged.is_empty() {
            stopped.iter().for_each(|(rota, time)| record_unsent(&shared, number, rota, *time));
            return Ok(());
        }
    }
}

/// Requests that were due but never sent count with the least latency that they could have had. Sending them could
/// take far longer than the run, if the rate is out of reach.
fn record_unsent(shared: &Shared, producer: usize, rota: &Rota, stopped: Micros) {
    let Some((start, end)) = shared.gate.span() else { return };
    let behind = shared.plan.behind.unwrap_or_default().as_micros() as Micros;
    let (mut tally, readings) = (shared.tally(producer), (rota.width() * shared.plan.readers) as u64);
    for (after, requests) in rota.unsent(end - start) {
        let due = start + after;
        tally.ack.record_many(due, stopped, requests);
        tally.end_to_end.record_many(due, stopped.max(due + behind), requests.saturating_mul(readings));
    }
}
