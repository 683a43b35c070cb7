//! A consumer group whose members, of either protocol, come, go and oversleep, and an outsider who watches its offsets.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use sortie_client::GroupProtocol::{self, Classic, Consumer};
use sortie_client::{Client, Connection, Error, Member, Membership, Partition, Role};
use sortie_copier::{TIMEOUT_MS, note_ownership};
use sortie_history::GroupHistory;
use sortie_protocol::ErrorCode::{IllegalGeneration, RebalanceInProgress, StaleMemberEpoch, UnknownMemberId};
use sortie_protocol::Offset;
use sortie_sim::Rng;

use super::settings;
use crate::faults::Stage;
use crate::harness::{Worker, assert_no_anomaly, assert_retriable, eventually};

const PARTITIONS: i32 = 3;
const GROUP: &str = "readers";

struct Group {
    client: Client,
    partitions: Vec<Partition>,
    history: Mutex<GroupHistory>,
    /// Each commit has an offset of its own, so that a fetch shows which one took effect.
    commits_sent: AtomicU64,
}

pub async fn start(stage: &mut Stage<'_>) {
    let logs = stage.topic("consumed", PARTITIONS, &[]).await;
    let (log, protocols) = (&logs[0], draw_protocols(&mut stage.rng));
    let history = if protocols == [Classic] { GroupHistory::default() } else { GroupHistory::of_any_protocol() };
    let group = Arc::new(Group {
        client: log.client.clone(),
        partitions: logs.iter().map(|log| log.partition.clone()).collect(),
        history: history.into(),
        commits_sent: 0.into(),
    });
    for _ in 0..stage.rng.usize(1..4) {
        stage.spawn(log, |worker| consume(worker, group.clone(), protocols));
    }
    stage.spawn(log, |worker| watch(worker, group.clone()));
    settings::roll_often(stage, log, "__consumer_offsets");

    let healed = group.clone();
    stage.once_healed(async move {
        let since = healed.history.lock().next_commit();
        let goes_on =
            async || healed.history.lock().settled(PARTITIONS, since).map_err(|it| format!("the checker found {it:?}"));
        eventually(goes_on).await;
    });
    stage.once_stopped(async move {
        group.client.retry(|| async { group.fetch(&mut group.connect().await?).await }).await.unwrap();
        assert_no_anomaly("the group", &group.history.lock().take_anomalies());
    });
}

/// Where members use both, the group changes its protocol whenever the first or last of the newer kind comes or goes.
pub fn draw_protocols(rng: &mut Rng) -> &'static [GroupProtocol] {
    rng.choice([&[Classic][..], &[Consumer], &[Classic, Consumer], &[Classic, Classic, Consumer]]).unwrap()
}

/// Stays with a coordinator for as long as it answers, even if it has been deposed.
async fn watch(mut worker: Worker, group: Arc<Group>) {
    while worker.rest(300).await {
        let Ok(mut coordinator) = group.connect().await else { continue };
        while worker.rest(400).await && group.fetch(&mut coordinator).await.inspect_err(assert_retriable).is_ok() {}
    }
}

/// One member after another.
async fn consume(mut worker: Worker, group: Arc<Group>, protocols: &[GroupProtocol]) {
    while worker.rest(200).await {
        let (protocol, id) = (*worker.rng.choice(protocols).unwrap(), worker.rng.u64(..).to_string());
        let mut member = Member::new(GROUP, protocol, id, &group.partitions, TIMEOUT_MS);
        loop {
            match group.work(&mut member, &mut worker).await.inspect_err(assert_retriable) {
                Ok(mut coordinator) => break member.leave(&mut coordinator).await.unwrap_or_default(),
                Err(_) if worker.rest(200).await => {}
                Err(_) => return,
            }
        }
    }
}

impl Group {
    async fn connect(&self) -> Result<Connection, Error> {
        self.client.connect_to_coordinator(Role::Group, GROUP).await
    }

    async fn fetch(&self, coordinator: &mut Connection) -> Result<(), Error> {
        let indexes = Vec::from_iter(0..PARTITIONS);
        let floors = Vec::from_iter(indexes.iter().map(|&index| self.history.lock().floor(index)));
        for (index, offset) in coordinator.stable_offsets(GROUP, &self.partitions[0].topic, &indexes).await? {
            self.history.lock().fetched(floors[index as usize], offset.map(|offset| offset.0));
        }
        Ok(())
    }

    /// Returns when the member should leave.
    async fn work(&self, member: &mut Member, worker: &mut Worker) -> Result<Connection, Error> {
        let mut coordinator = self.connect().await?;
        loop {
            note_ownership(&mut self.history.lock(), member);
            let had = member.owned.len();
            member.heartbeat(&mut coordinator).await?;
            note_ownership(&mut self.history.lock(), member);
            if member.owned.len() > had {
                self.fetch(&mut coordinator).await?;
            }
            // Now and then it sleeps through its session, and then commits as if nothing had happened.
            let longest_ms = if worker.rng.u32(..40) == 0 { 3 * TIMEOUT_MS as u64 } else { 400 };
            if !worker.rest(longest_ms).await || worker.rng.u32(..40) == 0 {
                return Ok(coordinator);
            }
            // It is slow to revoke, and meanwhile commits what it should give up: nobody else may have that yet.
            let revoking = member.owned.iter().find(|index| !member.assigned.contains(index));
            if let Some(&index) = revoking.or_else(|| worker.rng.choice(&member.owned)) {
                self.commit(&mut coordinator, &member.membership, index).await?;
            }
            if revoking.is_some() && worker.rng.u32(..3) == 0 {
                tracing::debug!(target: "sortie_sim", "a member revokes a partition");
                member.revoke();
            }
        }
    }

    async fn commit(&self, coordinator: &mut Connection, by: &Membership, index: i32) -> Result<(), Error> {
        let offset = self.commits_sent.fetch_add(1, Relaxed) as i64;
        let commit = self.history.lock().commit(Some((&by.member, by.generation)), index, offset);
        let outcome = coordinator.commit_offset(by, &self.partitions[index as usize], Offset(offset)).await;
        match outcome.as_ref().map_err(Error::code) {
            Ok(()) => self.history.lock().acknowledged(commit),
            Err(Some(UnknownMemberId | IllegalGeneration | RebalanceInProgress | StaleMemberEpoch)) => {
                tracing::debug!(target: "sortie_sim", "a member's commit is fenced");
                self.history.lock().refused(commit);
            }
            Err(_) => return outcome,
        }
        Ok(())
    }
}
