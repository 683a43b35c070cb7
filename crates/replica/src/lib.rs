//! A node's live partitions. It joins `sortie-storage` to `sortie-replication`: roles follow the metadata, leaders
//! stream to their followers, and writers and readers wait here. It knows nothing of client requests.

mod directory;
mod inbox;
mod isr;
mod logs;
mod partition;
mod policy;
mod refill;
mod repair;
mod session;
mod upkeep;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, RwLock};
use sortie_cluster::{Cluster, Me};
use sortie_config::Settings;
use sortie_host::{Host, Task};
use sortie_metadata::Image;
use sortie_protocol::{PartitionId, TopicId};
use sortie_storage::{CleanerOptions, ScrubOptions};
use tokio::sync::watch;

use crate::directory::Directory;
pub use crate::directory::LocalTopic;
pub use crate::inbox::Inbox;
pub use crate::logs::Logs;
pub use crate::partition::{
    Acks, Appended, Bounds, Closing, Commit, Fetch, Fetched, Isolation, Partition, Pass, Stamp, Warrant,
};
pub use crate::session::list_messages;

/// Cheap to clone. Its work stops when the last clone is dropped.
#[derive(Clone)]
pub struct Replicas(Arc<Owner>);

struct Owner {
    node: Arc<Node>,
    tasks: Mutex<Vec<Task>>,
}

/// What all partitions and sessions of a node have in common.
struct Node {
    host: Host,
    settings: Arc<Settings>,
    me: Me,
    cluster: Cluster,
    logs: Arc<Logs>,
    directory: RwLock<Directory>,
    /// Published after the partitions have taken the roles that it gives them.
    image: watch::Sender<Arc<Image>>,
    sessions: session::Sessions,
    proposals: isr::Proposals,
    /// Neither the controller nor any follower has been heard from for some seconds.
    cut_off: AtomicBool,
    /// Held while roles change, since cancelling a task does not wait for it.
    stopped: Mutex<bool>,
}

impl Replicas {
    /// `cluster` must have been joined as `me`, so that its image is not from before this process.
    pub async fn start(host: &Host, settings: Arc<Settings>, cluster: Cluster, me: Me, logs: Arc<Logs>) -> Self {
        let mut images = cluster.images();
        let image = images.borrow_and_update().clone();
        let node = Arc::new(Node {
            host: host.clone(),
            settings,
            me,
            cluster,
            logs,
            directory: RwLock::default(),
            image: watch::Sender::new(Arc::default()),
            sessions: session::Sessions::default(),
            proposals: isr::Proposals::default(),
            cut_off: AtomicBool::new(false),
            stopped: Mutex::new(false),
        });
        let replicas = Self(Arc::new(Owner { node: node.clone(), tasks: Mutex::default() }));
        node.logs.drop_unassigned(&image, me.id).await;
        directory::apply(&node, image);
        let following = node.clone();
        let follow_metadata = async move {
            while images.changed().await.is_ok() {
                let image = images.borrow_and_update().clone();
                directory::apply(&following, image);
            }
        };
        let cluster = node.cluster.clone();
        let cleaner = move || {
            let settings = cluster.settings();
            CleanerOptions {
                map_bytes: settings.memory_shares().cleaner_map,
                backoff: settings.cleaner_backoff,
                bytes_per_second: settings.cleaner_bytes_per_second,
            }
        };
        let scrub = ScrubOptions {
            interval: node.settings.scrub_interval,
            bytes_per_second: node.settings.scrub_bytes_per_second,
        };
        *replicas.0.tasks.lock() = vec![
            host.spawn(node.logs.storage.scrub(scrub)),
            host.spawn(refill::run(node.clone())),
            host.spawn(repair::run(node.clone())),
            host.spawn(node.logs.storage.clean(Box::new(cleaner))),
            host.spawn(follow_metadata),
            host.spawn(session::accept(node.clone())),
            host.spawn(isr::run(node.clone())),
            host.spawn(upkeep::run(node)),
        ];
        replicas
    }

    pub fn image(&self) -> Arc<Image> {
        self.0.node.image()
    }

    pub fn images(&self) -> watch::Receiver<Arc<Image>> {
        self.0.node.image.subscribe()
    }

    /// Waits until [`Replicas::image`] is at least as new as `image`.
    pub async fn reach(&self, image: &Image) {
        self.0.node.reach(image).await;
    }

    /// Any topic of the cluster, whether or not this node has replicas of it.
    pub fn topic(&self, id: TopicId) -> Option<Arc<LocalTopic>> {
        self.0.node.directory.read().by_id.get(&id).cloned()
    }

    /// In order of name.
    pub fn topics(&self) -> Vec<Arc<LocalTopic>> {
        self.0.node.directory.read().by_name.values().cloned().collect()
    }

    pub fn topic_named(&self, name: &str) -> Option<Arc<LocalTopic>> {
        self.0.node.directory.read().by_name.get(name).cloned()
    }

    pub fn partition(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.0.node.partition(id)
    }

    /// Waits until there is memory for appends.
    pub async fn room(&self) {
        self.0.node.logs.storage.room().await;
    }

    /// How many of this node's replicas are not in their partition's ISR.
    pub fn out_of_sync(&self) -> usize {
        self.0.node.directory.read().out_of_sync.len()
    }

    /// Ends every role and session. Waiting writers and readers are told that this node leads no more.
    pub fn stop(&self) {
        self.0.stop();
    }
}

impl Owner {
    fn stop(&self) {
        self.tasks.lock().clear();
        *self.node.stopped.lock() = true;
        // This also lets go of the partitions, which hold the node.
        let directory = std::mem::take(&mut *self.node.directory.write());
        directory.partitions().for_each(|partition| partition.close());
        self.node.sessions.clear();
        self.node.proposals.clear();
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        self.stop();
    }
}

impl Node {
    fn image(&self) -> Arc<Image> {
        self.image.borrow().clone()
    }

    async fn reach(&self, image: &Image) {
        _ = self.image.subscribe().wait_for(|ours| ours.version() >= image.version()).await;
    }

    fn partition(&self, id: PartitionId) -> Option<Arc<Partition>> {
        self.directory.read().by_id.get(&id.topic)?.partition(id.index).ok().cloned()
    }

    fn is_cut_off(&self) -> bool {
        self.cut_off.load(Relaxed)
    }
}
