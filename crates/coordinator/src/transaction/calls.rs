//! What coordinators and partitions' leaders ask of each other, and how it gets to the other node.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use sortie_cluster::Cluster;
use sortie_host::{Host, Task};
use sortie_peer::{Catalogue, Line, serve_line};
use sortie_protocol::{ApiError, BrokerId, ErrorCode, LeaderEpoch, PartitionId, ProducerId};
use sortie_replica::{Closing, Replicas, Stamp};

use super::{Incarnation, Node};
use crate::Groups;

/// After this long without an answer, the connection is taken for dead.
const CALL_PATIENCE: Duration = Duration::from_secs(6);

#[derive(Serialize, Deserialize)]
pub(super) enum Call {
    Question(Question),
    /// A marker, for the leader of that partition in that epoch.
    Close(PartitionId, LeaderEpoch, Closing),
    Claims(Vec<(ProducerId, PartitionId)>),
}

#[derive(Serialize, Deserialize)]
pub(super) enum Reply {
    Word(Word),
    Closed,
    Claims(Claims),
    Failed(ApiError),
}

/// Whether these partitions are in the producer's open transaction. With `enrol`, they are added to it first.
#[derive(Serialize, Deserialize)]
pub(super) struct Question {
    pub id: String,
    pub from: Incarnation,
    pub partitions: Vec<PartitionId>,
    pub enrol: bool,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Word {
    pub included: Vec<bool>,
    pub stamp: Stamp,
}

#[derive(Serialize, Deserialize)]
pub(super) struct Claims {
    /// The partitions of the transactions topic that have answered.
    pub shards: Vec<i32>,
    pub claimed: Vec<(ProducerId, PartitionId)>,
}

pub fn list_messages(catalogue: &mut impl Catalogue) {
    catalogue.add::<(u64, Call)>();
    catalogue.add::<(u64, Reply)>();
}

/// Reaches any partition's leader, here or elsewhere.
pub(super) struct Post {
    pub host: Host,
    pub me: BrokerId,
    pub cluster: Cluster,
    pub replicas: Replicas,
    pub groups: Groups,
    pub lines: Mutex<BTreeMap<BrokerId, Arc<Line<Call, Reply>>>>,
}

impl Post {
    /// Gives up as soon as the partition has moved on from that leader.
    pub async fn call_leader(
        &self,
        partition: PartitionId,
        (leader, epoch): (BrokerId, LeaderEpoch),
        call: Call,
    ) -> Result<Reply, ErrorCode> {
        let mut images = self.replicas.images();
        let moved = images.wait_for(|image| image.partition(partition).is_none_or(|now| now.leader_epoch != epoch));
        tokio::select! {
            biased;
            reply = self.call(leader, call) => reply,
            () = async { drop(moved.await) } => Err(ErrorCode::NetworkException),
        }
    }

    pub async fn call(&self, to: BrokerId, call: Call) -> Result<Reply, ErrorCode> {
        let line = self.line(to);
        match self.host.timeout(CALL_PATIENCE, line.call(call)).await {
            Ok(Some(Reply::Failed(error))) => Err(error.code()),
            Ok(Some(reply)) => Ok(reply),
            Ok(None) | Err(_) => {
                self.lines.lock().retain(|_, known| !Arc::ptr_eq(known, &line));
                Err(ErrorCode::NetworkException)
            }
        }
    }

    fn line(&self, to: BrokerId) -> Arc<Line<Call, Reply>> {
        let mut lines = self.lines.lock();
        if let Some(line) = lines.get(&to).filter(|line| !line.is_closed()) {
            return line.clone();
        }
        let cluster = self.cluster.clone();
        let line = Arc::new(Line::open(&self.host, async move { cluster.dial_transactions(to).await }));
        lines.insert(to, line.clone());
        line
    }

    /// The error is Kafka's while it waits for a block of ids, which every client retries.
    pub async fn new_producer_id(&self) -> Result<ProducerId, ErrorCode> {
        self.cluster.new_producer_id().await.map_err(|_| ErrorCode::CoordinatorLoadInProgress)
    }
}

/// Serves the other nodes' calls.
pub(super) async fn accept(node: Arc<Node>) {
    let mut connections: Vec<Task> = Vec::new();
    loop {
        let (stream, serving) = (node.post.cluster.accept_transactions().await, node.clone());
        connections.retain(|connection| !connection.is_finished());
        connections.push(node.post.host.spawn(async move {
            _ = serve_line(stream, |call| answer(&serving, call)).await;
        }));
    }
}

async fn answer(node: &Node, call: Call) -> Reply {
    let reply = match call {
        Call::Question(question) => node.answer_question(question).await.map(Reply::Word),
        Call::Close(partition, epoch, closing) => {
            node.post.close(partition, epoch, closing).await.map(|()| Reply::Closed)
        }
        Call::Claims(open) => Ok(Reply::Claims(node.claims(&open).await)),
    };
    reply.unwrap_or_else(|code| Reply::Failed(ApiError::new(code, "")))
}
