//! Transactions: their coordinator, and the dealings of partitions' leaders with it.

mod calls;
mod coordinator;
mod machine;
mod markers;
mod orphans;
mod passes;
mod state;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use futures_util::FutureExt;
use sortie_cluster::Cluster;
use sortie_config::Settings;
use sortie_host::{Host, Task};
use sortie_protocol::{BrokerId, ErrorCode, Offset, ProducerId};
use sortie_replica::Replicas;

use crate::Groups;
use crate::runtime::{Runtime, Shard};
use calls::Post;
pub use calls::list_messages;
use machine::{Memories, TransactionMachine};
pub use state::{Incarnation, Phase, Transaction};

/// A node's part in transactions. Its work stops when it is dropped.
pub struct Transactions {
    node: Arc<Node>,
    _tasks: [Task; 2],
}

struct Node {
    post: Arc<Post>,
    runtime: Runtime<TransactionMachine>,
}

impl Transactions {
    pub fn start(
        host: Host,
        settings: Arc<Settings>,
        cluster: Cluster,
        replicas: Replicas,
        groups: Groups,
        me: BrokerId,
    ) -> Self {
        let lines = Default::default();
        let post = Arc::new(Post { host: host.clone(), me, cluster, replicas: replicas.clone(), groups, lines });
        let (memory, sender) = (Memories::default(), post.clone());
        let blank = move || TransactionMachine::new(settings.clone(), &memory);
        let errands = move |shard: &Arc<Shard<_>>, machine: &mut TransactionMachine, end: Offset| {
            let decided = machine.take_decided().into_iter();
            decided.map(|decided| markers::finish(sender.clone(), shard.clone(), decided, end).boxed()).collect()
        };
        let node = Arc::new(Node { post, runtime: Runtime::with_errands(host.clone(), replicas, me, blank, errands) });
        Self { _tasks: [host.spawn(calls::accept(node.clone())), host.spawn(orphans::run(node.clone()))], node }
    }

    /// For a producer without a transactional id.
    pub async fn new_producer_id(&self) -> Result<ProducerId, ErrorCode> {
        self.node.post.new_producer_id().await
    }
}
