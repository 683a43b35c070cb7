//! The controller's work, which runs on whichever node leads the metadata log.
//!
//! It goes in rounds: take the committed image, decide all that is waiting, commit that as one entry, and answer.

pub(crate) mod elections;
mod quorum;

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use sortie_controller::{Decision, Notice};
use sortie_host::Instant;
use sortie_metadata::DiskId;
use tokio::sync::{Notify, mpsc, oneshot};
use tracing::{info, warn};

use crate::Node;
use crate::messages::{Command, Decided};

const QUEUED_JOBS: usize = 1024;
/// A round takes no further job once it has this many records.
const RECORDS_PER_ROUND: usize = 4096;

/// Decides, and returns what to do once the decision is committed, given the image's version then.
type Job = Box<dyn FnOnce(&mut Decision<'_>) -> Answer + Send>;
type Answer = Box<dyn FnOnce(u64) + Send>;

/// The way to this node's controller, whether or not it is in office.
pub(crate) struct Controller {
    jobs: mpsc::Sender<Job>,
    liveness_changed: Notify,
    /// Disks that want to learn the log, and when they last said so.
    applicants: Mutex<BTreeMap<DiskId, Instant>>,
    applied: Notify,
}

pub(crate) struct Inbox(mpsc::Receiver<Job>);

impl Controller {
    pub(crate) fn new() -> (Self, Inbox) {
        let (jobs, inbox) = mpsc::channel(QUEUED_JOBS);
        let controller =
            Self { jobs, liveness_changed: Notify::new(), applicants: Mutex::default(), applied: Notify::new() };
        (controller, Inbox(inbox))
    }

    pub(crate) fn review(&self) {
        self.liveness_changed.notify_one();
    }

    pub(crate) fn admit(&self, disk: DiskId, now: Instant) {
        self.applicants.lock().insert(disk, now);
        self.applied.notify_one();
    }

    /// `None` if this node is not the controller, or stops being it before it knows the outcome.
    async fn submit<T: Send + 'static>(
        &self,
        decide: impl FnOnce(&mut Decision<'_>) -> T + Send + 'static,
    ) -> Option<(T, u64)> {
        let (done, outcome) = oneshot::channel();
        let job: Job = Box::new(move |decision| {
            let outcome = (!done.is_closed()).then(|| decide(decision));
            Box::new(move |version| _ = outcome.map(|outcome| done.send((outcome, version))))
        });
        self.jobs.send(job).await.ok()?;
        outcome.await.ok()
    }
}

impl Node {
    /// `None` if this node is not the controller, or stops being it before it knows the outcome.
    pub(crate) async fn execute(&self, command: Command) -> Option<Decided> {
        let wants_report = matches!(command, Command::DescribeQuorum);
        let (outcome, version) = self.controller.submit(|decision| decide(decision, command)).await?;
        Some(Decided { version, outcome: if wants_report { encode(self.raft.report()?) } else { outcome } })
    }
}

fn decide(decision: &mut Decision<'_>, command: Command) -> Vec<u8> {
    match command {
        Command::Barrier | Command::DescribeQuorum => Vec::new(),
        Command::Register(registration) => encode(decision.register(&registration)),
        Command::ShutDown(id, epoch) => {
            decision.shut_down(id, epoch);
            Vec::new()
        }
        Command::CreateTopics { topics, validate_only } => {
            encode(Vec::from_iter(topics.iter().map(|(new, token)| decision.create_topic(new, *token, validate_only))))
        }
        Command::DeleteTopics(ids) => encode(Vec::from_iter(ids.iter().map(|&id| decision.delete_topic(id)))),
        Command::ChangeIsr(changes) => encode(Vec::from_iter(changes.iter().map(|change| decision.change_isr(change)))),
        Command::IssueProducerIds => encode(decision.issue_producer_ids()),
        Command::CreatePartitions { topics, validate_only } => {
            encode(Vec::from_iter(topics.iter().map(|new| decision.create_partitions(new, validate_only))))
        }
        Command::AlterConfigs { alterations, validate_only } => {
            encode(Vec::from_iter(alterations.iter().map(|each| decision.alter_configs(each, validate_only))))
        }
        Command::ElectPreferred(partitions) => {
            decision.elect_preferred(&partitions);
            Vec::new()
        }
        Command::Resign(partition, epoch) => {
            decision.end_leader_epoch(partition, epoch);
            Vec::new()
        }
        Command::ElectByLogs(comparisons) => {
            tracing::debug!("electing whichever replica has the best log, for {} partitions", comparisons.len());
            comparisons.iter().for_each(|(comparison, ends)| decision.elect_by_logs(comparison, ends));
            Vec::new()
        }
    }
}

fn encode(outcome: impl Serialize) -> Vec<u8> {
    postcard::to_stdvec(&outcome).expect("plain data always encodes")
}

pub(crate) async fn run(node: Arc<Node>, Inbox(mut jobs): Inbox) {
    loop {
        let term = node.raft.term();
        let work = async {
            if term.is_some_and(|term| term.leader() == node.disk) {
                serve_term(&node, &mut jobs).await;
            }
            // A job that is dropped sends its caller to look elsewhere.
            while jobs.recv().await.is_some() {}
        };
        tokio::select! {
            biased;
            () = node.raft.term_differs_from(term) => {}
            () = work => return,
        }
    }
}

async fn serve_term(node: &Node, jobs: &mut mpsc::Receiver<Job>) {
    // What earlier controllers left in the log has to be applied first.
    while !node.raft.confirm_leadership().await {
        node.host.sleep(crate::RETRY).await;
    }
    if let Some(broker) = node.image().broker_with_disk(node.disk).filter(|_| node.raft.quorum().members.len() > 1) {
        info!("node {} is now the controller", broker.id);
    }
    let rounds = async {
        let mut first = None;
        loop {
            round(node, first, jobs).await;
            first = tokio::select! {
                biased;
                job = jobs.recv() => job,
                () = node.controller.liveness_changed.notified() => None,
            };
        }
    };
    let settle_topics = async {
        while node.controller.submit(|decision| decision.settle_topics()).await.is_none() {
            node.host.sleep(crate::RETRY).await;
        }
    };
    tokio::join!(biased; rounds, settle_topics, elections::run(node), quorum::run(node));
}

async fn round(node: &Node, first: Option<Job>, jobs: &mut mpsc::Receiver<Job>) {
    let mut decision = Decision::new(&node.image(), &node.settings);
    if let Some(founding) = node.founding.get() {
        decision.found(founding);
    }
    decision.review_brokers(|broker| node.verdict(broker));
    let mut answers = Vec::from_iter(first.map(|job| job(&mut decision)));
    while decision.record_count() < RECORDS_PER_ROUND
        && let Ok(job) = jobs.try_recv()
    {
        answers.push(job(&mut decision));
    }
    let version = decision.image().version();
    let (change, notices) = decision.finish();
    let stands = if !change.records.is_empty() {
        node.raft.commit(change).await
    } else {
        // An answer that changes nothing must not come from a deposed controller's image either.
        !answers.is_empty() && node.raft.confirm_leadership().await && node.image().version() == version
    };
    if stands {
        for notice in notices {
            match notice {
                Notice::Info(line) => info!("{line}"),
                Notice::Warning(line) => warn!("{line}"),
            }
        }
        answers.into_iter().for_each(|answer| answer(version));
    }
}
