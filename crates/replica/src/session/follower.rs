//! The follower's side of a session.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use smallvec::SmallVec;
use sortie_host::{Frames, Output, Stream};
use sortie_protocol::{BrokerId, LeaderEpoch, Offset, PartitionId, batch};
use sortie_replication::Cleaned;

use super::messages::{MAX_FRAME, ToFollower, ToLeader, close_frame, put, take};
use super::{KEEPALIVE, SILENT_INTERVALS};
use crate::Node;
use crate::inbox::Inbox;
use crate::partition::{Partition, cleaned};

const FIRST_RETRY: Duration = Duration::from_millis(20);
/// After how many keepalive intervals a partition whose records were bad is asked for again.
const SUSPENDED_INTERVALS: u64 = 6;
/// The token that says that there are changes. No slot has this number.
const CHANGED: u64 = u64::MAX;

/// The partitions that have begun or ceased to follow one leader.
#[derive(Default)]
pub(super) struct Changes {
    partitions: Mutex<Vec<Arc<Partition>>>,
    /// Also gets the slot of each partition that has stored more.
    inbox: Arc<Inbox>,
}

impl Changes {
    pub fn push(&self, partition: Arc<Partition>) {
        self.partitions.lock().push(partition);
        self.inbox.push(CHANGED);
    }
}

pub(super) async fn run(node: Arc<Node>, leader: BrokerId, changes: Arc<Changes>) {
    let (slots, by_partition, suspended, open) = Default::default();
    let mut fetcher =
        Fetcher { node: node.clone(), leader, changes, slots, by_partition, suspended, last_slot: 0, open };
    let mut retry = FIRST_RETRY;
    loop {
        fetcher.changes.inbox.take(&mut Vec::new());
        fetcher.take_changes();
        if fetcher.slots.is_empty() && fetcher.suspended.is_empty() {
            fetcher.changes.inbox.wait().await;
            retry = FIRST_RETRY;
            continue;
        }
        let dial = node.host.timeout(KEEPALIVE * SILENT_INTERVALS, node.cluster.dial_replication(leader));
        let error = match dial.await.map_err(io::Error::from).flatten() {
            Ok(stream) => {
                retry = FIRST_RETRY;
                let Err(error) = fetcher.session(stream).await;
                error
            }
            Err(error) => error,
        };
        tracing::debug!("replication from node {leader} ended: {error}");
        node.host.sleep(retry).await;
        retry = KEEPALIVE.min(2 * retry);
    }
}

struct Fetcher {
    node: Arc<Node>,
    leader: BrokerId,
    changes: Arc<Changes>,
    slots: BTreeMap<u64, Slot>,
    by_partition: BTreeMap<PartitionId, u64>,
    suspended: Vec<Arc<Partition>>,
    last_slot: u64,
    /// The messages of the next frame.
    open: Output,
}

struct Slot {
    partition: Arc<Partition>,
    epoch: LeaderEpoch,
    reported: (Offset, Cleaned),
}

impl Fetcher {
    async fn session(&mut self, Stream { reader, mut writer, .. }: Stream) -> io::Result<std::convert::Infallible> {
        let (node, inbox) = (self.node.clone(), self.changes.inbox.clone());
        let (mut frames, mut output, mut tokens) = (Frames::new(reader, MAX_FRAME), Output::default(), Vec::new());
        output.framed(|output| put(output, &ToLeader::Hello { follower: node.me.id, epoch: node.me.epoch }));
        (self.open, self.by_partition) = Default::default();
        std::mem::take(&mut self.slots).into_values().for_each(|slot| self.follow(slot.partition));

        let mut keepalive = std::pin::pin!(node.host.sleep(KEEPALIVE));
        let (mut intervals, mut silent) = (0, 0);
        loop {
            inbox.take(&mut tokens);
            tokens.drain(..).for_each(|token| if token == CHANGED { self.take_changes() } else { self.report(token) });
            close_frame(&mut self.open, &mut output);
            let next_frame = async {
                node.logs.storage.room().await;
                frames.next().await
            };
            tokio::select! {
                biased;
                sent = writer.send(&mut output), if !output.is_empty() => sent?,
                () = &mut keepalive => {
                    (intervals, silent) = (intervals + 1, silent + 1);
                    if silent > SILENT_INTERVALS {
                        return Err(ErrorKind::TimedOut.into());
                    } else if intervals % SUSPENDED_INTERVALS == 0 {
                        std::mem::take(&mut self.suspended).into_iter().for_each(|partition| self.follow(partition));
                    }
                    keepalive.as_mut().reset(node.host.now() + KEEPALIVE);
                }
                () = inbox.wait() => {}
                frame = next_frame => {
                    silent = 0;
                    self.receive(&frame?.ok_or(ErrorKind::UnexpectedEof)?).await?;
                }
            }
        }
    }

    fn take_changes(&mut self) {
        let mut changed = std::mem::take(&mut *self.changes.partitions.lock());
        changed.dedup_by(|a, b| Arc::ptr_eq(a, b));
        changed.into_iter().for_each(|partition| self.follow(partition));
    }

    /// Asks for the partition afresh, if it should follow this leader at all.
    fn follow(&mut self, partition: Arc<Partition>) {
        self.unfollow(partition.id());
        self.last_slot += 1;
        let slot = self.last_slot;
        if let Some(position) = partition.follow(self.leader, &self.changes.inbox, slot) {
            put(&mut self.open, &ToLeader::Follow { slot, partition: partition.id(), position });
            self.by_partition.insert(partition.id(), slot);
            self.slots
                .insert(slot, Slot { partition, epoch: position.epoch, reported: (position.stored, position.cleaned) });
        }
    }

    fn unfollow(&mut self, id: PartitionId) {
        if let Some(slot) = self.by_partition.remove(&id) {
            self.slots.remove(&slot);
            put(&mut self.open, &ToLeader::Unfollow { slot });
        }
    }

    fn suspend(&mut self, partition: Arc<Partition>, why: impl std::fmt::Display) {
        tracing::error!("cannot copy partition {} from node {}: {why}", partition.id(), self.leader);
        self.unfollow(partition.id());
        self.suspended.push(partition);
    }

    fn report(&mut self, slot: u64) {
        let Some(Slot { partition, epoch, reported }) = self.slots.get_mut(&slot) else { return };
        let Some((offset, cleaned)) = partition.stored_in(*epoch).map(|stored| (stored.end, cleaned(stored))) else {
            return;
        };
        let before = std::mem::replace(reported, (offset, cleaned));
        if offset != before.0 {
            put(&mut self.open, &ToLeader::Stored { slot, offset });
        }
        if cleaned != before.1 {
            put(&mut self.open, &ToLeader::Cleaned { slot, cleaned });
        }
    }

    async fn receive(&mut self, mut frame: &[u8]) -> io::Result<()> {
        while !frame.is_empty() {
            match take(&mut frame)? {
                ToFollower::Records { slot, piece, size } => {
                    let bytes = frame.split_off(..size).ok_or(ErrorKind::InvalidData)?;
                    let Some(Slot { partition, epoch, .. }) = self.slots.get(&slot) else { continue };
                    let intact =
                        batch::split(bytes).map(|batch| batch.ok().filter(|(_, bytes)| batch::crc_matches(bytes)));
                    let batches: Option<SmallVec<[_; 16]>> = intact.collect();
                    if !batches.is_some_and(|batches| partition.replicate(*epoch, &piece, &batches)) {
                        self.suspend(
                            partition.clone(),
                            format_args!("its batches from offset {} on are damaged", piece.from),
                        );
                    }
                }
                ToFollower::Diverged { slot, epoch: diverged, end } => {
                    let Some((partition, epoch)) = self.slot(slot) else { continue };
                    partition.truncate(epoch, diverged, end).await;
                    self.follow(partition);
                }
                ToFollower::Restart { slot, beginning } => {
                    let Some((partition, epoch)) = self.slot(slot) else { continue };
                    partition.restart(epoch, *beginning);
                    self.follow(partition);
                }
                ToFollower::Ping(ping) => {
                    self.take_changes();
                    put(&mut self.open, &ToLeader::Pong(ping));
                }
            }
        }
        Ok(())
    }

    fn slot(&self, slot: u64) -> Option<(Arc<Partition>, LeaderEpoch)> {
        self.slots.get(&slot).map(|slot| (slot.partition.clone(), slot.epoch))
    }
}
