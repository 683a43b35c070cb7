//! One replica of one partition, in whichever role the metadata gives it.
//!
//! Its lock comes before its log's. Nothing waits or makes a system call while holding either.

mod follow;
mod lead;
mod read;
mod write;

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;
use sortie_protocol::{ApiError, BrokerId, ErrorCode, LeaderEpoch, Offset, PartitionId, ProducerId, Timestamp};
use sortie_replication::{Assignment, Leader};
use sortie_storage::{Log, LogConfig, LogGuard, Observer, Retention};

pub(crate) use self::lead::{Feed, Subscription};
pub use self::read::{Bounds, Fetch, Fetched};
use self::write::Writers;
pub use self::write::{Acks, Appended, Commit};
use crate::Node;
use crate::inbox::{Inbox, Watchers};
use crate::session::Link;

pub struct Partition {
    id: PartitionId,
    node: Arc<Node>,
    log: Arc<Log>,
    state: Mutex<State>,
}

/// What a topic's settings mean for one of its partitions.
pub(crate) struct Policy {
    pub log: LogConfig,
    pub retention: Retention,
    pub inherited_producers: ProducerId,
}

struct State {
    policy: Arc<Policy>,
    /// Of the latest metadata, whoever leads.
    epoch: LeaderEpoch,
    role: Role,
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
    /// The high watermark and start that the followers were last prompted to hear of.
    announced: (Offset, Offset),
    /// How many committed segments the log had when retention last looked.
    segments: usize,
}

pub(crate) fn not_leader() -> ApiError {
    ApiError::new(ErrorCode::NotLeaderOrFollower, "this node does not lead the partition")
}

impl Partition {
    pub(crate) fn new(node: &Arc<Node>, id: PartitionId, policy: &Arc<Policy>) -> Arc<Self> {
        Arc::new_cyclic(|partition: &Weak<Self>| {
            let log = node.logs.open(id);
            log.observe(partition.clone());
            let state = State { policy: policy.clone(), epoch: LeaderEpoch(-1), role: Role::Idle };
            Self { id, node: node.clone(), log, state: Mutex::new(state) }
        })
    }

    pub fn id(&self) -> PartitionId {
        self.id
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
        if (state.epoch, state.role.leader(self.node.me.id)) != (metadata.leader_epoch, metadata.leader) {
            state.epoch = metadata.leader_epoch;
            let role = match metadata.leader {
                Some(leader) if leader == self.node.me.id => {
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
            leading.decisions.leader_stored(log.stored());
            leading.links.retain(|link| leading.decisions.has_follower(link.follower));
            self.publish(leading, &state.policy, &mut log);
            leading.writers.wake_all();
            self.consider_addition(leading);
        }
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

    /// Makes a move of the high watermark known, to the log and to all who wait for it.
    fn publish(&self, leading: &mut Leading, policy: &Policy, log: &mut LogGuard) {
        let high_watermark = leading.decisions.high_watermark();
        if high_watermark > log.high_watermark() {
            log.raise_high_watermark(high_watermark);
            if log.committed_segments() > leading.segments {
                self.retain(leading, policy, log);
            }
            leading.readers.fire();
        }
        leading.writers.wake_up_to(high_watermark, log.stored());
    }

    fn retain(&self, leading: &mut Leading, policy: &Policy, log: &mut LogGuard) {
        let start = log.start();
        log.retain(policy.retention, Timestamp(self.node.host.wall_ms()));
        leading.segments = log.committed_segments();
        if log.start() > start {
            leading.readers.fire();
            leading.senders.fire();
        }
    }

    /// Deletes what has been kept long enough. Only a leader moves the start of the log; its followers go along.
    pub(crate) fn expire(&self, producers_idle_since: Timestamp) {
        let State { policy, role, .. } = &mut *self.state.lock();
        let mut log = self.log.lock();
        if let Role::Leader(leading) = role {
            self.retain(leading, policy, &mut log);
        }
        if !matches!(role, Role::Idle) {
            log.expire_producers(producers_idle_since);
        }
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
            Role::Leader(leading) => {
                let mut log = self.log.lock();
                leading.decisions.leader_stored(log.stored());
                self.publish(leading, policy, &mut log);
            }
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
        let (links, writers, readers, senders, announced, segments) = Default::default();
        Self { decisions, links, writers, readers, senders, announced, segments }
    }

    fn wake_all(&mut self) {
        self.writers.wake_all();
        self.readers.fire();
        self.senders.fire();
    }
}
