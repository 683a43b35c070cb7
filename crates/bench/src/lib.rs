//! Loads a Kafka-compatible cluster, measures it, and checks that all that was written is read.
//!
//! It knows a broker only by the wire. It may share its cores with the brokers, so it works for each batch and never
//! for each record.

mod conductor;
mod digest;
mod gate;
mod leaders;
mod plan;
mod read;
mod report;
mod retention;
mod shared;
mod tally;
mod template;
mod throttle;
mod timer;
mod topic;
mod usage;
mod write;

use anyhow::{Result, anyhow};
pub use plan::Plan;
pub use report::{Percentiles, Report};
pub use sortie_client::Acks;
use sortie_host::Host;

use crate::topic::Admin;

/// Takes a line of progress.
type Say = fn(&str);

/// Runs a plan that has passed [`Plan::check`]. Once `interrupted` returns it only tidies up, and at a second time it
/// gives up on that too.
pub async fn run(plan: Plan, say: Say, mut interrupted: impl AsyncFnMut()) -> Result<Report> {
    let host = Host::real(".");
    let mut admin = Admin::new(&host, &plan, say);
    let outcome = tokio::select! {
        outcome = conductor::conduct(host, plan, &mut admin, say) => outcome,
        () = interrupted() => Err(anyhow!("interrupted")),
    };
    let tidied = tokio::select! {
        tidied = admin.delete_own_topic() => tidied,
        () = interrupted() => Err(anyhow!("interrupted")),
    };
    if let Err(error) = tidied {
        say(&format!("warning: the topic {} may be left behind: {error:#}", admin.topic()));
    }
    outcome
}
