//! The leader's side of a session.

use std::collections::{BTreeMap, VecDeque};
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use sortie_host::{BoxFuture, Frames, Output, Stream, Writer};
use sortie_protocol::{BrokerEpoch, BrokerId, PartitionId};
use sortie_storage::{Read, Records};
use tokio::sync::watch;

use super::messages::{MAX_FRAME, Position, ToFollower, ToLeader, close_frame, put, take};
use super::{KEEPALIVE, SILENT_INTERVALS};
use crate::Node;
use crate::inbox::Inbox;
use crate::partition::{Feed, Partition, Subscription};

/// A frame is closed at this size, so that the follower can work on it while it is still in the processor's cache.
const FRAME_BYTES: usize = 256 << 10;
/// How much is queued for the socket at a time. More would only keep fresh batches waiting behind a catch-up.
const QUEUED_BYTES: usize = 1 << 20;
const DISK_READS: usize = 4;
/// The token that asks for a ping. No slot has this number.
const PING: u64 = u64::MAX;

/// One follower's session, as the partitions know it.
pub(crate) struct Link {
    pub follower: BrokerId,
    pub epoch: BrokerEpoch,
    pub inbox: Arc<Inbox>,
    pings: AtomicU64,
    pongs: watch::Sender<u64>,
}

impl Link {
    /// Returns once all that the follower had to say at the time of the call has been acted on. Never returns if the
    /// session ends first.
    pub async fn round_trip(&self) {
        let ping = self.pings.fetch_add(1, SeqCst) + 1;
        self.inbox.push(PING);
        _ = self.pongs.subscribe().wait_for(|&pong| pong >= ping).await;
    }
}

pub(crate) async fn accept(node: Arc<Node>) {
    loop {
        let Stream { reader, writer, .. } = node.cluster.accept_replication().await;
        let node = node.clone();
        node.host.clone().spawn(greet(node, Frames::new(reader, MAX_FRAME), writer)).detach();
    }
}

async fn greet(node: Arc<Node>, mut frames: Frames, writer: Writer) {
    let Ok(Ok(Some(frame))) = node.host.timeout(KEEPALIVE * SILENT_INTERVALS, frames.next()).await else { return };
    let (follower, epoch) = match take(&mut &frame[..]) {
        Ok(ToLeader::Hello { follower, epoch }) => (follower, epoch),
        Ok(ToLeader::Borrow { partition, from, max_bytes }) => {
            return crate::repair::lend(&node, writer, partition, from, max_bytes).await;
        }
        _ => return,
    };
    let link = Arc::new(Link { follower, epoch, inbox: Arc::default(), pings: 0.into(), pongs: watch::Sender::new(0) });
    let (subscriptions, early, ready, behind, unreadable, disk_reads, open) = Default::default();
    let mut session = Session {
        node: node.clone(),
        link,
        subscriptions,
        early,
        ready,
        behind,
        unreadable,
        disk_reads,
        open,
        pinged: 0,
    };
    let task = node.host.spawn(async move {
        if let Err(error) = session.run(frames, writer).await {
            tracing::debug!("replication to node {follower} ended: {error}");
        }
    });
    // This ends any earlier session of that follower.
    let earlier = node.sessions.senders.lock().insert(follower, task);
    drop(earlier);
}

struct Session {
    node: Arc<Node>,
    link: Arc<Link>,
    subscriptions: BTreeMap<u64, (Arc<Partition>, Subscription)>,
    /// Requests in an epoch that our metadata has yet to reach.
    early: BTreeMap<u64, (PartitionId, Position)>,
    /// Slots that may have something to send. Each slot is here, or watching, or being read from disk.
    ready: VecDeque<u64>,
    /// Slots that wait for a turn at the disk.
    behind: VecDeque<(u64, Read)>,
    /// Slots that wait for a segment to be repaired, and are tried again at each keepalive.
    unreadable: Vec<u64>,
    disk_reads: FuturesUnordered<BoxFuture<'static, (u64, io::Result<Records>)>>,
    /// The messages of the next frame.
    open: Output,
    pinged: u64,
}

impl Session {
    async fn run(&mut self, mut frames: Frames, mut writer: Writer) -> io::Result<()> {
        let (node, link) = (self.node.clone(), self.link.clone());
        let mut images = node.image.subscribe();
        let mut new_image = Box::pin(images.changed());
        let mut keepalive = std::pin::pin!(node.host.sleep(KEEPALIVE));
        let (mut output, mut tokens, mut silent) = (Output::default(), Vec::new(), 0);
        loop {
            if output.is_empty() {
                link.inbox.take(&mut tokens);
                self.ready.extend(tokens.drain(..).filter(|&token| token != PING));
                self.fill(&mut output);
            }
            tokio::select! {
                biased;
                () = &mut keepalive => {
                    silent += 1;
                    if silent > SILENT_INTERVALS {
                        return Err(ErrorKind::TimedOut.into());
                    } else if silent == 1 {
                        *node.sessions.last_follower_contact.lock() = Some(node.host.now());
                    }
                    self.ready.extend(self.unreadable.drain(..));
                    link.pings.fetch_add(1, SeqCst);
                    keepalive.as_mut().reset(node.host.now() + KEEPALIVE);
                }
                _ = &mut new_image => {
                    drop(new_image);
                    new_image = Box::pin(images.changed());
                    std::mem::take(&mut self.early).into_iter().for_each(|(slot, (id, position))| self.follow(slot, id, position));
                }
                frame = frames.next() => {
                    silent = 0;
                    self.receive(&frame?.ok_or(ErrorKind::UnexpectedEof)?)?;
                }
                sent = writer.send(&mut output), if !output.is_empty() => sent?,
                Some((slot, records)) = self.disk_reads.next(), if output.is_empty() => self.read_from_disk(slot, records),
                () = link.inbox.wait(), if output.is_empty() => {}
            }
        }
    }

    fn receive(&mut self, mut frame: &[u8]) -> io::Result<()> {
        while !frame.is_empty() {
            match take(&mut frame)? {
                ToLeader::Stored { slot, offset } => {
                    if let Some((partition, subscription)) = self.subscriptions.get(&slot) {
                        partition.follower_stored(&self.link, subscription.epoch, Some(offset.min(subscription.next)));
                    } else if let Some((_, position)) = self.early.get_mut(&slot) {
                        position.stored = offset;
                    }
                }
                ToLeader::Cleaned { slot, cleaned } => {
                    if let Some((partition, subscription)) = self.subscriptions.get(&slot) {
                        partition.follower_cleaned(&self.link, subscription.epoch, cleaned);
                    } else if let Some((_, position)) = self.early.get_mut(&slot) {
                        position.cleaned = cleaned;
                    }
                }
                ToLeader::Follow { slot, partition, position } => self.follow(slot, partition, position),
                ToLeader::Unfollow { slot } => self.end(slot, None),
                ToLeader::Pong(ping) => _ = self.link.pongs.send_replace(ping),
                ToLeader::Hello { .. } | ToLeader::Borrow { .. } => return Err(ErrorKind::InvalidData.into()),
            }
        }
        Ok(())
    }

    fn follow(&mut self, slot: u64, id: PartitionId, position: Position) {
        let Some(partition) = self.node.partition(id).filter(|partition| partition.knows_epoch(position.epoch)) else {
            self.early.insert(slot, (id, position));
            return;
        };
        match partition.subscribe(&self.link, slot, position) {
            Ok(subscription) => {
                self.subscriptions.insert(slot, (partition, subscription));
                self.ready.push_back(slot);
            }
            Err(message) => self.end(slot, message),
        }
    }

    fn end(&mut self, slot: u64, message: Option<ToFollower>) {
        self.early.remove(&slot);
        if let Some((partition, subscription)) = self.subscriptions.remove(&slot) {
            partition.follower_stored(&self.link, subscription.epoch, None);
        }
        if let Some(message) = message {
            put(&mut self.open, &message);
        }
    }

    /// Gives each ready partition a turn, until there is enough to send.
    fn fill(&mut self, output: &mut Output) {
        let ping = self.link.pings.load(SeqCst);
        if std::mem::replace(&mut self.pinged, ping) < ping {
            put(&mut self.open, &ToFollower::Ping(ping));
        }
        for _ in 0..self.ready.len() {
            if self.open.len() >= FRAME_BYTES {
                close_frame(&mut self.open, output);
            }
            let Some(slot) = self.ready.pop_front_if(|_| output.len() < QUEUED_BYTES) else { break };
            self.feed(slot, None);
        }
        close_frame(&mut self.open, output);
    }

    fn feed(&mut self, slot: u64, from_disk: Option<Records>) {
        let Some((partition, subscription)) = self.subscriptions.get_mut(&slot) else { return };
        match partition.feed(&self.link, subscription, from_disk) {
            Feed::Nothing => {}
            Feed::Records { message, records, watching } => {
                put(&mut self.open, &message);
                records.write_to(&mut self.open);
                if !watching {
                    self.ready.push_back(slot);
                }
            }
            Feed::OnDisk(read) => {
                self.behind.push_back((slot, read));
                self.start_disk_reads();
            }
            Feed::End(message) => self.end(slot, message),
        }
    }

    fn start_disk_reads(&mut self) {
        while let Some((slot, read)) = self.behind.pop_front_if(|_| self.disk_reads.len() < DISK_READS) {
            if let Some(partition) = self.subscriptions.get(&slot).map(|(partition, _)| partition.clone()) {
                self.disk_reads.push(Box::pin(async move { (slot, partition.read_for_follower(read).await) }));
            }
        }
    }

    fn read_from_disk(&mut self, slot: u64, records: io::Result<Records>) {
        self.start_disk_reads();
        match records {
            Ok(records) => self.feed(slot, Some(records)),
            Err(error) => {
                tracing::debug!("cannot read records for node {}: {error}", self.link.follower);
                self.unreadable.push(slot);
            }
        }
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        for (partition, subscription) in self.subscriptions.values() {
            partition.follower_stored(&self.link, subscription.epoch, None);
        }
    }
}
