//! openraft's messages, on their way out and in.

use std::io;
use std::sync::Arc;
use std::time::Duration;

use openraft::errors::{RPCError, ReplicationClosed, StreamingError, Unreachable};
use openraft::network::RPCOption;
use openraft::raft::{
    AppendEntriesRequest, AppendError, AppendResult, ConflictHint, SnapshotResponse, TransferLeaderRequest,
    TransferLeaderResponse, VoteRequest, VoteResponse,
};
use openraft::type_config::alias::{LogIdOf, SnapshotOf};
use openraft::{EmptyNode, RaftNetworkFactory, RaftNetworkV2};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use sortie_metadata::DiskId;

use super::log::{RECORDS_PER_MESSAGE, record_count};
use super::stored::Snapshot;
use super::{Raft, Types, Vote};
use crate::messages;
use crate::peers::Peers;

#[derive(Serialize, Deserialize)]
pub(crate) enum Request {
    Append(AppendEntriesRequest<Types>),
    Vote(VoteRequest<Types>),
    PreVote(VoteRequest<Types>),
    Snapshot(Vote, Box<Snapshot>),
    Transfer(TransferLeaderRequest<Types>),
}

/// Untagged, because the caller knows which to expect.
#[derive(Serialize)]
#[serde(untagged)]
pub(crate) enum Reply {
    Append(Appended),
    Vote(VoteResponse<Types>),
    Snapshot(SnapshotResponse<Types>),
    Transfer(TransferLeaderResponse<Types>),
}

/// An [`AppendResult`], which has no encoding of its own.
#[derive(Serialize, Deserialize)]
pub(crate) enum Appended {
    Through(Option<LogIdOf<Types>>),
    Conflict(LogIdOf<Types>, Option<Vec<LogIdOf<Types>>>),
    HigherVote(Vote),
}

pub(crate) fn list_messages(catalogue: &mut impl sortie_peer::Catalogue) {
    catalogue.add::<Request>();
    catalogue.add::<Appended>();
    catalogue.add::<VoteResponse<Types>>();
    catalogue.add::<SnapshotResponse<Types>>();
    catalogue.add::<TransferLeaderResponse<Types>>();
}

impl Raft {
    /// `None` once Raft has stopped.
    pub(crate) async fn answer(&self, request: Request) -> Option<Reply> {
        Some(match request {
            Request::Append(request) => Reply::Append(match self.0.append_entries(request).await.ok()? {
                Ok(through) => Appended::Through(through),
                Err(AppendError::Conflict { log_id, hint }) => {
                    Appended::Conflict(log_id, hint.map(|hint| hint.log_ids))
                }
                Err(AppendError::HigherVote(vote)) => Appended::HigherVote(vote),
            }),
            Request::Vote(request) => Reply::Vote(self.0.vote(request).await.ok()?),
            Request::PreVote(request) => Reply::Vote(self.0.pre_vote(request).await.ok()?),
            Request::Snapshot(vote, snapshot) => {
                Reply::Snapshot(self.0.install_full_snapshot(vote, snapshot.with_meta()).await.ok()?)
            }
            Request::Transfer(request) => Reply::Transfer(self.0.handle_transfer_leader(request).await.ok()?),
        })
    }
}

#[derive(Clone)]
pub(super) struct Network {
    pub(super) peers: Arc<Peers>,
    /// Used in place of openraft's, which is one heartbeat: too short for a sync on a busy disk.
    pub(super) timeout: Duration,
}

pub(super) struct Link {
    network: Network,
    to: DiskId,
}

impl RaftNetworkFactory<Types> for Network {
    type Network = Link;

    async fn new_client(&mut self, to: DiskId, _: &EmptyNode) -> Link {
        Link { network: self.clone(), to }
    }
}

impl Link {
    async fn call<R: DeserializeOwned>(&self, request: Request, limit: Duration) -> Result<R, Unreachable<Types>> {
        let reply = self.network.peers.call(self.to, &messages::Request::Raft(request), limit).await;
        reply.map_err(|error: io::Error| Unreachable::new(&error))
    }
}

impl RaftNetworkV2<Types> for Link {
    type SnapshotData = Snapshot;

    async fn append_entries(
        &mut self,
        request: AppendEntriesRequest<Types>,
        _: RPCOption,
    ) -> Result<AppendResult<Types>, RPCError<Types>> {
        let records: usize = request.entries.iter().map(record_count).sum();
        let limit = self.network.timeout * (1 + records / RECORDS_PER_MESSAGE) as u32;
        Ok(match self.call(Request::Append(request), limit).await? {
            Appended::Through(through) => Ok(through),
            Appended::Conflict(log_id, hint) => {
                Err(AppendError::Conflict { log_id, hint: hint.map(ConflictHint::new) })
            }
            Appended::HigherVote(vote) => Err(AppendError::HigherVote(vote)),
        })
    }

    async fn vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::Vote(request), self.network.timeout).await?)
    }

    async fn pre_vote(
        &mut self,
        request: VoteRequest<Types>,
        _: RPCOption,
    ) -> Result<VoteResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::PreVote(request), self.network.timeout).await?)
    }

    async fn full_snapshot(
        &mut self,
        vote: Vote,
        snapshot: SnapshotOf<Types, Snapshot>,
        cancel: impl Future<Output = ReplicationClosed> + Send + 'static,
        _: RPCOption,
    ) -> Result<SnapshotResponse<Types>, StreamingError<Types>> {
        let limit = self.network.timeout * (2 + snapshot.snapshot.image.partition_count() / RECORDS_PER_MESSAGE) as u32;
        tokio::select! {
            biased;
            closed = cancel => Err(closed.into()),
            reply = self.call(Request::Snapshot(vote, Box::new(snapshot.snapshot)), limit) => Ok(reply?),
        }
    }

    async fn transfer_leader(
        &mut self,
        request: TransferLeaderRequest<Types>,
        _: RPCOption,
    ) -> Result<TransferLeaderResponse<Types>, RPCError<Types>> {
        Ok(self.call(Request::Transfer(request), self.network.timeout).await?)
    }
}
