//! openraft's state machine: the image, and `raft/snapshot`.

use std::io::{self, ErrorKind};
use std::sync::Arc;

use futures_util::{Stream, TryStreamExt};
use openraft::storage::{EntryResponder, RaftStateMachine};
use openraft::type_config::alias::{LogIdOf, SnapshotMetaOf, SnapshotOf, StoredMembershipOf};
use openraft::{EntryPayload, RaftSnapshotBuilder, SnapshotMeta, StoredMembership};
use sortie_host::{Disk, Format, Host, Queue};
use sortie_metadata::Image;
use tokio::sync::{Mutex, watch};

use super::Types;
use super::stored::Snapshot;

const PATH: &str = "raft/snapshot";
const FORMAT: Format = Format { magic: b"sortsnap", version: 1 };

pub(super) struct Machine {
    state: Snapshot,
    images: watch::Sender<Arc<Image>>,
    saved: Saved,
}

/// The snapshot that is on disk.
#[derive(Clone)]
struct Saved {
    host: Host,
    snapshot: Arc<Mutex<Snapshot>>,
}

pub(super) struct Builder {
    state: Snapshot,
    saved: Saved,
}

pub(super) fn load(disk: &dyn Disk) -> io::Result<Snapshot> {
    load_from(disk, PATH)
}

pub(super) fn save(disk: &dyn Disk, snapshot: &Snapshot) -> io::Result<()> {
    let bytes = postcard::to_stdvec(snapshot).map_err(io::Error::other)?;
    FORMAT.save(disk, PATH, &bytes)?;
    // No other node has this metadata, and without it no topic has a name.
    if snapshot.image.brokers().count() == 1 { FORMAT.save(disk, &format!("{PATH}.copy"), &bytes) } else { Ok(()) }
}

/// The newer of the snapshot in `dir` and its copy, as far as they are intact.
pub(super) fn load_intact(disk: &dyn Disk, dir: &str) -> io::Result<Snapshot> {
    let intact = |name| match load_from(disk, &format!("{dir}/{name}")) {
        Err(error) if error.kind() == ErrorKind::InvalidData => Ok(Snapshot::default()),
        Ok(snapshot) if !snapshot.image.is_possible() => Ok(Snapshot::default()),
        snapshot => snapshot,
    };
    Ok(std::cmp::max_by_key(intact("snapshot.copy")?, intact("snapshot")?, |snapshot| snapshot.image.version()))
}

fn load_from(disk: &dyn Disk, path: &str) -> io::Result<Snapshot> {
    let Some(bytes) = FORMAT.load(disk, path)? else { return Ok(Snapshot::default()) };
    postcard::from_bytes(&bytes)
        .map_err(|_| io::Error::new(ErrorKind::InvalidData, format!("{path} cannot be decoded")))
}

impl Machine {
    pub(super) fn new(host: &Host, snapshot: Snapshot) -> Self {
        let saved = Saved { host: host.clone(), snapshot: Arc::new(Mutex::new(snapshot.clone())) };
        Self { images: watch::Sender::new(snapshot.image.clone()), state: snapshot, saved }
    }

    pub(super) fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.images.subscribe()
    }

    fn publish(&self) {
        if self.images.borrow().version() < self.state.image.version() {
            self.images.send_replace(self.state.image.clone());
        }
    }
}

impl RaftStateMachine<Types> for Machine {
    type SnapshotData = Snapshot;
    type SnapshotBuilder = Builder;

    async fn applied_state(&mut self) -> io::Result<(Option<LogIdOf<Types>>, StoredMembershipOf<Types>)> {
        let meta = self.state.meta();
        Ok((meta.last_log_id, meta.last_membership))
    }

    async fn apply<S>(&mut self, mut entries: S) -> io::Result<()>
    where
        S: Stream<Item = io::Result<EntryResponder<Types>>> + Unpin + Send,
    {
        let mut answers = Vec::new();
        while let Some((entry, responder)) = entries.try_next().await? {
            self.state.applied = Some(entry.log_id.into());
            let took_effect = match &entry.payload {
                EntryPayload::Blank => true,
                EntryPayload::Normal(proposal) => Arc::make_mut(&mut self.state.image).commit(&proposal.0),
                EntryPayload::Membership(membership) => {
                    (self.state.members_since, self.state.members) = (self.state.applied, membership.into());
                    true
                }
            };
            answers.extend(responder.map(|responder| (responder, took_effect)));
        }
        self.publish();
        answers.into_iter().for_each(|(responder, took_effect)| responder.send(took_effect));
        Ok(())
    }

    async fn get_snapshot_builder(&mut self) -> Builder {
        Builder { state: self.state.clone(), saved: self.saved.clone() }
    }

    async fn install_snapshot(&mut self, _: &SnapshotMetaOf<Types>, snapshot: Snapshot) -> io::Result<()> {
        tracing::debug!("this node installs a snapshot of the metadata");
        self.saved.replace(&snapshot).await?;
        self.state = snapshot;
        self.publish();
        Ok(())
    }

    async fn get_current_snapshot(&mut self) -> io::Result<Option<SnapshotOf<Types, Snapshot>>> {
        let saved = self.saved.snapshot.lock().await.clone();
        Ok(saved.applied.map(|_| saved.with_meta()))
    }
}

impl RaftSnapshotBuilder<Types> for Builder {
    type SnapshotData = Snapshot;

    async fn build_snapshot(&mut self) -> io::Result<SnapshotOf<Types, Snapshot>> {
        self.saved.replace(&self.state).await?;
        Ok(self.state.clone().with_meta())
    }
}

impl Saved {
    /// A snapshot from the leader can overtake one that is being built here, so the newer of the two stays.
    async fn replace(&self, new: &Snapshot) -> io::Result<()> {
        let mut saved = self.snapshot.lock().await;
        if saved.applied.map(|position| position.index) < new.applied.map(|position| position.index) {
            let snapshot = new.clone();
            self.host.blocking(Queue::Metadata, move |disk| save(disk, &snapshot)).await?;
            *saved = new.clone();
        }
        Ok(())
    }
}

impl Snapshot {
    fn meta(&self) -> SnapshotMetaOf<Types> {
        let last_membership = StoredMembership::new(self.members_since.map(Into::into), (&self.members).into());
        SnapshotMeta { last_log_id: self.applied.map(Into::into), last_membership }
    }

    pub(super) fn with_meta(self) -> SnapshotOf<Types, Self> {
        openraft::Snapshot { meta: self.meta(), snapshot: self }
    }
}
