//! A consumer group whose members come, go and oversleep, and an outsider who watches its offsets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use sortie_client::{Connection, Error};
use sortie_history::GroupHistory;
use sortie_protocol::ErrorCode::{IllegalGeneration, MemberIdRequired, RebalanceInProgress, UnknownMemberId};
use sortie_protocol::StrBytes;
use sortie_protocol::messages::join_group_request::JoinGroupRequestProtocol;
use sortie_protocol::messages::offset_commit_request::{OffsetCommitRequestPartition, OffsetCommitRequestTopic};
use sortie_protocol::messages::offset_fetch_request::OffsetFetchRequestTopic;
use sortie_protocol::messages::sync_group_request::SyncGroupRequestAssignment;
use sortie_protocol::messages::{
    FindCoordinatorRequest, GroupId, HeartbeatRequest, JoinGroupRequest, LeaveGroupRequest, OffsetCommitRequest,
    OffsetFetchRequest, SyncGroupRequest,
};

use super::settings;
use crate::faults::Stage;
use crate::harness::{Log, Worker, assert_no_anomaly, assert_retriable, eventually};

const PARTITIONS: i32 = 3;
const SESSION_MS: i32 = 2500;

struct Group {
    id: GroupId,
    /// A partition of the topic that it commits for.
    log: Log,
    history: Mutex<GroupHistory>,
    /// Each commit has an offset of its own, so that a fetch shows which one took effect.
    commits_sent: AtomicU64,
    commits_stored: AtomicU64,
}

pub async fn start(stage: &mut Stage<'_>) {
    let log = stage.topic("consumed", PARTITIONS, &[]).await.remove(0);
    let (history, commits_sent, commits_stored) = Default::default();
    let group =
        Arc::new(Group { id: GroupId("readers".into()), log: log.clone(), history, commits_sent, commits_stored });
    for _ in 0..stage.rng.usize(1..4) {
        stage.spawn(&log, |worker| consume(worker, group.clone()));
    }
    stage.spawn(&log, |worker| watch(worker, group.clone()));

    // Coordinators then load what compaction has left.
    stage.spawn(&log, async |mut worker| {
        let client = worker.log.client.clone();
        while worker.rest(1000).await && !settings::set(&client, "__consumer_offsets", "segment.ms", "2000").await {}
    });

    let healed = group.clone();
    stage.once_healed(async move {
        let before = healed.commits_stored.load(Relaxed);
        let goes_on = async || {
            healed.history.lock().settled(PARTITIONS).map_err(|anomaly| format!("the checker found {anomaly:?}"))?;
            (healed.commits_stored.load(Relaxed) > before).then_some(()).ok_or("the group commits nothing".into())
        };
        eventually(goes_on).await;
    });
    stage.once_stopped(async move {
        log.client.retry(|| async { group.fetch(&mut group.connect().await?).await }).await.unwrap();
        assert_no_anomaly("the group", &group.history.lock().take_anomalies());
    });
}

/// Stays with a coordinator for as long as it answers, even if it has been deposed.
async fn watch(mut worker: Worker, group: Arc<Group>) {
    while worker.rest(300).await {
        let Ok(mut coordinator) = group.connect().await else { continue };
        while worker.rest(400).await && group.fetch(&mut coordinator).await.inspect_err(assert_retriable).is_ok() {}
    }
}

async fn consume(mut worker: Worker, group: Arc<Group>) {
    let mut member = Member { group, id: StrBytes::new(), generation: -1, partitions: None };
    while worker.rest(200).await {
        let Err(error) = member.work(&mut worker).await else { continue };
        match error.code() {
            Some(UnknownMemberId) => (member.id, member.partitions) = (StrBytes::new(), None),
            Some(IllegalGeneration | RebalanceInProgress | MemberIdRequired) => member.partitions = None,
            _ => assert_retriable(&error),
        }
    }
}

impl Group {
    async fn connect(&self) -> Result<Connection, Error> {
        let request = FindCoordinatorRequest::default().with_coordinator_keys(vec![self.id.0.clone()]);
        let found = self.log.client.call(&request).await?.coordinators.remove(0);
        Error::check(found.error_code, None)?;
        self.log.client.connect(&format!("{}:{}", found.host, found.port)).await
    }

    async fn fetch(&self, coordinator: &mut Connection) -> Result<(), Error> {
        let floors = Vec::from_iter((0..PARTITIONS).map(|partition| self.history.lock().floor(partition)));
        let topic = OffsetFetchRequestTopic::default().with_name(self.log.partition.topic_name());
        let request = OffsetFetchRequest::default()
            .with_group_id(self.id.clone())
            .with_topics(Some(vec![topic.with_partition_indexes((0..PARTITIONS).collect())]))
            .with_require_stable(true);
        let response = coordinator.call_at(7, &request).await?;
        Error::check(response.error_code, None)?;
        for answer in &response.topics[0].partitions {
            Error::check(answer.error_code, None)?;
            let offset = Some(answer.committed_offset).filter(|&offset| offset >= 0);
            self.history.lock().fetched(floors[answer.partition_index as usize], offset);
        }
        Ok(())
    }
}

struct Member {
    group: Arc<Group>,
    id: StrBytes,
    generation: i32,
    /// `None` until it has joined.
    partitions: Option<Vec<i32>>,
}

impl Member {
    /// Returns when it has left the group, or should stop.
    async fn work(&mut self, worker: &mut Worker) -> Result<(), Error> {
        let mut coordinator = self.group.connect().await?;
        if self.partitions.is_none() {
            self.partitions = Some(self.join(&mut coordinator).await?);
            self.group.fetch(&mut coordinator).await?;
        }
        loop {
            // Now and then it sleeps through its session, and then commits as if nothing had happened.
            let longest_ms = if worker.rng.u32(..40) == 0 { 3 * SESSION_MS as u64 } else { 400 };
            if !worker.rest(longest_ms).await || worker.rng.u32(..100) == 0 {
                return self.leave(&mut coordinator).await;
            }
            if let Some(&partition) = worker.rng.choice(self.partitions.as_deref().unwrap_or_default()) {
                self.commit(&mut coordinator, partition).await?;
            }
            let request = HeartbeatRequest::default()
                .with_group_id(self.group.id.clone())
                .with_member_id(self.id.clone())
                .with_generation_id(self.generation);
            Error::check(coordinator.call(&request).await?.error_code, None)?;
        }
    }

    async fn join(&mut self, coordinator: &mut Connection) -> Result<Vec<i32>, Error> {
        let request = JoinGroupRequest::default()
            .with_group_id(self.group.id.clone())
            .with_member_id(self.id.clone())
            .with_session_timeout_ms(SESSION_MS)
            .with_rebalance_timeout_ms(SESSION_MS)
            .with_protocol_type("numbers".into())
            .with_protocols(vec![JoinGroupRequestProtocol::default().with_name("in turn".into())]);
        let joined = coordinator.call(&request).await?;
        if !joined.member_id.is_empty() {
            self.id = joined.member_id.clone();
        }
        Error::check(joined.error_code, None)?;
        self.generation = joined.generation_id;

        let assignments = joined.members.iter().enumerate().map(|(place, member)| {
            let is_its_turn =
                |partition: &u8| (usize::from(*partition) + self.generation as usize) % joined.members.len() == place;
            let partitions = Vec::from_iter((0..PARTITIONS as u8).filter(is_its_turn));
            SyncGroupRequestAssignment::default()
                .with_member_id(member.member_id.clone())
                .with_assignment(partitions.into())
        });
        let request = SyncGroupRequest::default()
            .with_group_id(self.group.id.clone())
            .with_member_id(self.id.clone())
            .with_generation_id(self.generation)
            .with_protocol_type(joined.protocol_type.clone())
            .with_protocol_name(joined.protocol_name.clone())
            .with_assignments(assignments.collect());
        let synced = coordinator.call(&request).await?;
        Error::check(synced.error_code, None)?;
        let partitions = Vec::from_iter(synced.assignment.iter().copied().map(i32::from));
        self.group.history.lock().assigned(&self.id, self.generation, &partitions);
        Ok(partitions)
    }

    async fn commit(&self, coordinator: &mut Connection, partition: i32) -> Result<(), Error> {
        let Group { id, log, history, commits_sent, commits_stored } = &*self.group;
        let offset = commits_sent.fetch_add(1, Relaxed) as i64;
        let position =
            OffsetCommitRequestPartition::default().with_partition_index(partition).with_committed_offset(offset);
        let topic =
            OffsetCommitRequestTopic::default().with_name(log.partition.topic_name()).with_partitions(vec![position]);
        let request = OffsetCommitRequest::default()
            .with_group_id(id.clone())
            .with_member_id(self.id.clone())
            .with_generation_id_or_member_epoch(self.generation)
            .with_topics(vec![topic]);
        let commit = history.lock().commit(Some(self.generation), partition, offset);
        let outcome = Error::check(coordinator.call_at(9, &request).await?.topics[0].partitions[0].error_code, None);
        match outcome.as_ref().map_err(Error::code) {
            Ok(()) => {
                history.lock().acknowledged(commit);
                commits_stored.fetch_add(1, Relaxed);
            }
            Err(Some(UnknownMemberId | IllegalGeneration | RebalanceInProgress)) => {
                tracing::debug!(target: "sortie_sim", "a member's commit is fenced");
                history.lock().refused(commit);
            }
            Err(_) => {}
        }
        outcome
    }

    async fn leave(&mut self, coordinator: &mut Connection) -> Result<(), Error> {
        self.partitions = None;
        let request = LeaveGroupRequest::default().with_group_id(self.group.id.clone());
        coordinator.call_at(2, &request.with_member_id(std::mem::take(&mut self.id))).await.map(drop)
    }
}
