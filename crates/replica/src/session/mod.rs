//! The replication protocol. A follower opens one session to each node that leads some of its partitions.
//!
//! It asks once for each partition and leader epoch, and from then on the leader sends batches as they are appended,
//! held back only by TCP. The follower reports what its disk has. So the network and both disks work at the same time,
//! and a partition that does not change costs nothing.

mod follower;
mod leader;
mod messages;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use sortie_host::{Instant, Task};
use sortie_protocol::BrokerId;

pub(crate) use self::leader::{Link, accept};
pub use self::messages::list_messages;
pub(crate) use self::messages::{Cleaning, MAX_FRAME, Piece, Position, ToFollower, ToLeader, put, take};
use crate::Node;
use crate::partition::Partition;

/// The leader pings this often, and each side gives up on the other after this many silent intervals.
const KEEPALIVE: Duration = Duration::from_millis(500);
const SILENT_INTERVALS: u32 = 10;

#[derive(Default)]
pub(crate) struct Sessions {
    /// By leader.
    fetchers: Mutex<Fetchers>,
    /// By follower.
    senders: Mutex<BTreeMap<BrokerId, Task>>,
    last_follower_contact: Mutex<Option<Instant>>,
}

type Fetchers = BTreeMap<BrokerId, (Arc<follower::Changes>, Task)>;

impl Sessions {
    /// Has the session with `leader` look at whether, and in which epoch, the partition follows it.
    pub fn reconsider(&self, node: &Arc<Node>, leader: BrokerId, partition: &Arc<Partition>) {
        let mut fetchers = self.fetchers.lock();
        let (changes, _) = fetchers.entry(leader).or_insert_with(|| {
            let changes = Arc::<follower::Changes>::default();
            (changes.clone(), node.host.spawn(follower::run(node.clone(), leader, changes)))
        });
        changes.push(partition.clone());
    }

    pub fn last_follower_contact(&self) -> Option<Instant> {
        *self.last_follower_contact.lock()
    }

    pub fn clear(&self) {
        let ended = (std::mem::take(&mut *self.fetchers.lock()), std::mem::take(&mut *self.senders.lock()));
        drop(ended);
    }
}
