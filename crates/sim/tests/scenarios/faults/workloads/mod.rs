//! What clients do while the faults strike. A feature adds a file with a `start` function, and a line below.

mod groups;
mod producers;
mod records;
mod settings;
mod topics;
mod transactions;

use futures_util::future::LocalBoxFuture;

use super::Stage;

type Workload = for<'a> fn(&'a mut Stage) -> LocalBoxFuture<'a, ()>;

/// Each with the percentage of seeds that run it.
const WORKLOADS: &[(u32, Workload)] = &[
    (100, |stage| Box::pin(records::plain(stage))),
    (40, |stage| Box::pin(records::expiring(stage))),
    (30, |stage| Box::pin(records::deleted_on_request(stage))),
    (50, |stage| Box::pin(records::compacted(stage))),
    (30, |stage| Box::pin(producers::fenced(stage))),
    (50, |stage| Box::pin(producers::pipelined(stage))),
    (50, |stage| Box::pin(groups::start(stage))),
    (50, |stage| Box::pin(transactions::start(stage))),
    (40, |stage| Box::pin(topics::start(stage))),
    (40, |stage| Box::pin(settings::start(stage))),
];

pub async fn start(stage: &mut Stage<'_>) {
    for (percentage, start) in WORKLOADS {
        if stage.rng.u32(..100) < *percentage {
            start(stage).await;
        }
    }
}
