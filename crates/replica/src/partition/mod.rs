//! One replica of one partition, in whichever role the metadata gives it.
//!
//! Its lock comes before its log's. Nothing waits or makes a system call while holding either.

mod clean;
mod follow;
mod lead;
mod read;
mod transactions;
mod write;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
use sortie_protocol::{ApiError, BrokerId, ErrorCode, LeaderEpoch, Offset, PartitionId};
use sortie_replication::{Assignment, Leader};
use sortie_storage::{Log, LogGuard, Observer, ProducerSummary, Stump};

pub(crate) use self::clean::cleaned;
pub(crate) use self::lead::{Feed, Subscription};
pub use self::read::{Bounds, Fetch, Fetched, Isolation};
pub use self::transactions::{Closing, Pass, Stamp, Warrant};
use self::write::Writers;
pub use self::write::{Acks, Appended, Commit};
use crate::Node;
use crate::inbox::{Inbox, Watchers};
use crate::policy::Policy;
use crate::session::Link;

pub struct Partition {
    id: PartitionId,
    node: Arc<Node>,
    log: Arc<Log>,
    state: Mutex<State>,
}

struct State {
    policy: Arc<Policy>,
    /// Of the latest metadata, whoever leads.
    epoch: LeaderEpoch,
    role: Role,
    /// The epoch that this node has given up leading in.
    resigned: Option<LeaderEpoch>,
    sample: clean::Sample,
}

enum Role {
    /// There is no leader, or the replica is closed.
    Idle,
    Leader(Box<Leading>),
    Follower {
        leader: BrokerId,
        /// The session that fetches for it, which reports what is stored.
        session: Option<(Arc<Inbox>, u64)>,
    },
}

struct Leading {
    decisions: Leader,
    /// The followers whose logs were found to be prefixes of ours, each with its session.
    links: SmallVec<[Arc<Link>; 2]>,
    writers: Writers,
    /// Clients, who wait for the high watermark.
    readers: Watchers,
    /// Followers' sessions, which wait for the end of the log.
    senders: Watchers,
    /// Those who wait for the replicas to store a new start.
    deleters: Watchers,
    /// The high watermark and start that the followers were last prompted to hear of.
    announced: (Offset, Offset),
    /// Where the log's committed segments ended when retention last looked.
    retained_at: Offset,
    positions: transactions::Positions,
}

pub(crate) fn not_leader() -> ApiError {
    ApiError::new(ErrorCode::NotLeaderOrFollower, "this node does not lead the partition")
}

impl Partition {
    pub(crate) fn new(node: &Arc<Node>, id: PartitionId, policy: &Arc<Policy>) -> Arc<Self> {
        Arc::new_cyclic(|partition: &Weak<Self>| {
            let log = node.logs.open(id);
            log.observe(partition.clone());
            let sample = (node.host.now(), log.lock().end());
            let state =
                State { policy: policy.clone(), epoch: LeaderEpoch(-1), role: Role::Idle, resigned: None, sample };
            Self { id, node: node.clone(), log, state: Mutex::new(state) }
        })
    }

    pub fn id(&self) -> PartitionId {
        self.id
    }

    /// Of its segments, in bytes.
    pub fn size(&self) -> u64 {
        self.log.lock().size()
    }

    pub fn producers(&self) -> Vec<ProducerSummary> {
        self.log.lock().producers().summaries().collect()
    }

    pub(crate) fn assign(
        self: &Arc<Self>,
        policy: &Arc<Policy>,
        metadata: &sortie_metadata::Partition,
        min_insync: usize,
    ) {
        let state = &mut *self.state.lock();
        let mut log = self.log.lock();
        log.configure(policy.log);
        state.policy = policy.clone();
        let assignment =
            Assignment { epoch: metadata.epoch, replicas: &metadata.replicas, isr: &metadata.isr, min_insync };
        let leader = metadata.leader.filter(|_| state.resigned != Some(metadata.leader_epoch));
        if (state.epoch, state.role.leader(self.node.me.id)) != (metadata.leader_epoch, leader) {
            state.epoch = metadata.leader_epoch;
            let role = match leader {
                Some(leader) if leader == self.node.me.id => {
                    if state.epoch > LeaderEpoch(0) {
                        tracing::debug!("node {leader} takes over partition {} in epoch {}", self.id, state.epoch);
                    }
                    let decisions = Leader::new(leader, state.epoch, log.high_watermark(), log.end(), assignment);
                    Role::Leader(Box::new(Leading::new(decisions)))
                }
                Some(leader) => Role::Follower { leader, session: None },
                None => Role::Idle,
            };
            self.change_role(state, role);
        }
        if let Role::Leader(leading) = &mut state.role {
            leading.decisions.assign(assignment);
            leading.links.retain(|link| leading.decisions.has_follower(link.follower));
            self.note_stored(leading, &state.policy, &mut log);
            leading.publish_cleaning(&mut log);
            leading.writers.wake_all();
            self.consider_addition(leading);
        }
    }

    /// If this node leads and nothing after the stump was ever committed, drops that, since followers could never get
    /// past it. Returns the leader epoch, which the caller must have ended: its offsets must not be used again.
    pub(crate) fn give_up(self: &Arc<Self>, stump: Stump) -> Option<LeaderEpoch> {
        let state = &mut *self.state.lock();
        let Role::Leader(leading) = &state.role else { return None };
        // An earlier leader may have committed more than we know of, but not more than any eligible replica has.
        let image = self.node.image();
        let metadata = image.partition(self.id)?;
        let is_witness = |link: &Arc<Link>| {
            let id = link.follower;
            let is_eligible =
                metadata.isr.contains(&id) || (metadata.elr.contains(&id) && !metadata.torn.contains(&id));
            let is_current = image.broker(id).is_some_and(|broker| broker.epoch == link.epoch);
            is_eligible && is_current && leading.decisions.stored_by(id).is_some_and(|stored| stored <= stump.end())
        };
        let is_known = leading.decisions.is_settled() || leading.links.iter().any(is_witness);
        if !is_known || stump.end() < leading.decisions.high_watermark() {
            return None;
        }
        self.change_role(state, Role::Idle);
        self.log.lock().end_with(stump);
        Some(*state.resigned.insert(state.epoch))
    }

    /// Ends the role for good.
    pub(crate) fn close(self: &Arc<Self>) {
        self.change_role(&mut self.state.lock(), Role::Idle);
    }

    fn change_role(self: &Arc<Self>, state: &mut State, role: Role) {
        let mut old = std::mem::replace(&mut state.role, role);
        if let Role::Leader(leading) = &mut old {
            leading.wake_all();
        }
        // Under the lock, so that the old leader's session knows of this before we can act in the new role (R14).
        for role in [&old, &state.role] {
            if let Role::Follower { leader, .. } = role {
                self.node.sessions.reconsider(&self.node, *leader, self);
            }
        }
    }

    fn note_stored(&self, leading: &mut Leading, policy: &Policy, log: &mut LogGuard) {
        leading.decisions.leader_stored(log.stored().end);
        if leading.decisions.note_cleaned(self.node.me.id, cleaned(log.stored())) {
            leading.publish_cleaning(log);
        }
        self.publish(leading, policy, log);
    }

    /// Makes a move of the high watermark known, to the log and to all who wait for it.
    fn publish(&self, leading: &mut Leading, policy: &Policy, log: &mut LogGuard) {
        let high_watermark = leading.decisions.high_watermark();
        if high_watermark > log.high_watermark() {
            log.raise_high_watermark(high_watermark);
            if log.committed_segments_end() > leading.retained_at {
                leading.retain(policy, log);
            }
            leading.readers.fire();
        }
        leading.writers.wake_up_to(high_watermark, log.stored().end);
    }

    /// `epoch` is the leader epoch that the caller knows, if it wants that checked (R4).
    fn leading<'a>(&self, state: &'a mut State, epoch: Option<LeaderEpoch>) -> Result<&'a mut Leading, ApiError> {
        match (epoch, &mut state.role) {
            (Some(epoch), _) if epoch < state.epoch => {
                Err(ApiError::new(ErrorCode::FencedLeaderEpoch, "the partition has a newer leader epoch"))
            }
            (Some(epoch), _) if epoch > state.epoch => {
                Err(ApiError::new(ErrorCode::UnknownLeaderEpoch, "this node has not yet heard of that leader epoch"))
            }
            // A node that is cut off has most likely been replaced, and should send its clients elsewhere.
            (_, Role::Leader(leading)) if !(self.node.is_cut_off() && leading.decisions.has_followers()) => Ok(leading),
            _ => Err(not_leader()),
        }
    }
}

impl Observer for Partition {
    fn stored(&self) {
        let State { policy, role, .. } = &mut *self.state.lock();
        match role {
            Role::Leader(leading) => self.note_stored(leading, policy, &mut self.log.lock()),
            Role::Follower { session: Some((inbox, slot)), .. } => inbox.push(*slot),
            Role::Follower { session: None, .. } | Role::Idle => {}
        }
    }
}

impl Role {
    fn leader(&self, me: BrokerId) -> Option<BrokerId> {
        match self {
            Self::Idle => None,
            Self::Leader(_) => Some(me),
            Self::Follower { leader, .. } => Some(*leader),
        }
    }
}

impl Leading {
    fn new(decisions: Leader) -> Self {
        let (links, writers, readers, senders, deleters, announced, retained_at, positions) = Default::default();
        Self { decisions, links, writers, readers, senders, deleters, announced, retained_at, positions }
    }

    fn wake_all(&mut self) {
        self.writers.wake_all();
        self.readers.fire();
        self.senders.fire();
        self.deleters.fire();
    }
}
