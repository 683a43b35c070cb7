//! The partitions that a connection fetches, and which of them have changed since it last heard.
//!
//! Clients with fetch sessions (KIP-227) send only the differences. For the others the differences are worked out here,
//! so that their quiet partitions cost no more than their bytes. A session lasts as long as its connection: clients
//! start a new one whenever they reconnect, and so there is no cache to size or to evict from.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use sortie_host::Host;
use sortie_protocol::fetch_response::PartitionHead;
use sortie_protocol::messages::FetchRequest;
use sortie_protocol::messages::fetch_request::FetchPartition;
use sortie_protocol::{ErrorCode, LeaderEpoch, Offset, Uuid};
use sortie_replica::{Bounds, Inbox, Isolation, Partition};
use sortie_storage::Records;

/// As many as one request can list.
const MOST_PARTITIONS: usize = 250_000;
/// No topic has a longer name.
const LONGEST_NAME: usize = 249;

/// Refuses what no client asks for, and would make a session or its replies huge.
pub(super) fn check(request: &FetchRequest) -> Result<(), &'static str> {
    if request.topics.iter().any(|topic| topic.topic.len() > LONGEST_NAME) {
        return Err("names a topic with more than 249 characters");
    }
    if request.topics.iter().map(|topic| topic.partitions.len()).sum::<usize>() > MOST_PARTITIONS {
        return Err("lists more than 250,000 partitions");
    }
    Ok(())
}

#[derive(Default)]
pub(super) struct Session {
    /// The id, and the epoch that comes next, if the client has asked for a session.
    open: Option<(i32, i32)>,
    by_id: bool,
    pub(super) isolation: Isolation,
    pub(super) topics: Vec<Topic>,
    topic_named: BTreeMap<Box<[u8]>, usize>,
    name_bytes: usize,
    /// A partition's place here is also its token in the inbox. Places are not reused until all are renumbered.
    pub(super) entries: Vec<Entry>,
    live: usize,
    pub(super) inbox: Arc<Inbox>,
    tokens: Vec<u64>,
    /// To look at, those that have waited longest first.
    changed: VecDeque<usize>,
    /// Looked at for this reply.
    seen: Vec<usize>,
    /// The partitions of a full request, in its order.
    listed: Option<Vec<usize>>,
}

pub(super) struct Topic {
    pub name: String,
    pub id: Option<Uuid>,
    entries: BTreeMap<i32, usize>,
}

pub(super) struct Entry {
    pub topic: usize,
    pub wanted: Wanted,
    pub partition: Option<Arc<Partition>>,
    pub head: PartitionHead,
    pub records: Records,
    /// The size of the records, even if they were not kept.
    pub found: usize,
    /// The partition will put our token in the inbox when it changes.
    pub watching: bool,
    /// The next fetch will have something to say of it even if nothing changes.
    pub more: bool,
    head_changed: bool,
    live: bool,
    in_changed: bool,
    in_seen: bool,
    in_listed: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) struct Wanted {
    pub from: Offset,
    pub max_bytes: usize,
    pub epoch: Option<LeaderEpoch>,
    pub last_epoch: Option<LeaderEpoch>,
}

impl Entry {
    pub fn set_bounds(&mut self, Bounds { start, last_stable, high_watermark, .. }: Bounds) {
        let blank = super::blank(self.head.index);
        self.set_head(PartitionHead { high_watermark, last_stable, log_start: start, ..blank });
    }

    pub fn set_head(&mut self, head: PartitionHead) {
        self.head_changed |= std::mem::replace(&mut self.head, head) != head;
    }
}

impl Session {
    pub(super) fn id(&self) -> i32 {
        self.open.map_or(0, |(id, _)| id)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.live == 0
    }

    /// Roughly the memory that it takes, with that of its maps and lists.
    pub(super) fn weight(&self) -> usize {
        self.entries.capacity() * (size_of::<Entry>() + 64) + self.topics.capacity() * 320 + 2 * self.name_bytes
    }

    /// Takes in what the request adds, moves and forgets.
    pub(super) fn update(&mut self, host: &Host, version: i16, request: &FetchRequest) -> Result<(), ErrorCode> {
        let (by_id, full) = (version >= 13, matches!(request.session_epoch, -1 | 0));
        match self.open {
            _ if full && by_id != self.by_id => *self = Self { by_id, ..Self::default() },
            _ if full => {}
            Some((id, _)) if id != request.session_id => return Err(ErrorCode::FetchSessionIdNotFound),
            Some((_, epoch)) if epoch != request.session_epoch => return Err(ErrorCode::InvalidFetchSessionEpoch),
            Some(_) if by_id != self.by_id => return Err(ErrorCode::FetchSessionTopicIdError),
            Some(_) => {}
            None => return Err(ErrorCode::FetchSessionIdNotFound),
        }
        self.open = match request.session_epoch {
            -1 => None,
            0 => Some(((host.random() as i32 & i32::MAX).max(1), 1)),
            epoch => Some((request.session_id, epoch.checked_add(1).unwrap_or(1))),
        };
        let isolation = Isolation::from_wire(request.isolation_level);
        if self.entries.len() + self.topics.len() > 4 * self.live + 64 || isolation != self.isolation {
            self.renumber();
        }
        self.isolation = isolation;

        self.listed = full.then(Vec::new);
        for topic in request.topics.iter().filter(|topic| !topic.partitions.is_empty()) {
            let at = self.topic(&topic.topic, topic.topic_id);
            topic.partitions.iter().for_each(|partition| self.want(at, partition.partition, Wanted::from(partition)));
        }
        match self.listed.as_ref().map(Vec::len) {
            Some(listed) if listed < self.live => {
                let dropped: Vec<_> = (0..self.entries.len()).filter(|&at| !self.entries[at].in_listed).collect();
                dropped
                    .into_iter()
                    .for_each(|at| self.forget(self.entries[at].topic, self.entries[at].head.index, Some(at)));
            }
            Some(_) => {}
            None => {
                for topic in &request.forgotten_topics_data {
                    if let Some(&at) = self.topic_named.get(self.key(&topic.topic, &topic.topic_id)) {
                        topic.partitions.iter().for_each(|&index| self.forget(at, index, None));
                    }
                }
            }
        }
        if self.live > MOST_PARTITIONS {
            *self = Self::default();
            return Err(ErrorCode::FetchSessionIdNotFound);
        }
        Ok(())
    }

    fn key<'a>(&self, name: &'a str, id: &'a Uuid) -> &'a [u8] {
        if self.by_id { id.as_bytes() } else { name.as_bytes() }
    }

    fn topic(&mut self, name: &str, id: Uuid) -> usize {
        let key = self.key(name, &id);
        if let Some(&at) = self.topic_named.get(key) {
            return at;
        }
        self.name_bytes += name.len();
        self.topic_named.insert(key.into(), self.topics.len());
        self.topics.push(Topic { name: name.to_owned(), id: self.by_id.then_some(id), entries: BTreeMap::new() });
        self.topics.len() - 1
    }

    fn want(&mut self, topic: usize, index: i32, wanted: Wanted) {
        let next = self.entries.len();
        let at = *self.topics[topic].entries.entry(index).or_insert(next);
        if at == next {
            self.live += 1;
            self.entries.push(Entry {
                topic,
                wanted,
                partition: None,
                head: super::blank(index),
                records: Records::default(),
                found: 0,
                watching: false,
                more: false,
                head_changed: false,
                live: true,
                in_changed: false,
                in_seen: false,
                in_listed: false,
            });
        }
        if std::mem::replace(&mut self.entries[at].wanted, wanted) != wanted || at == next {
            self.mark_changed(at);
        }
        if let Some(listed) = self.listed.as_mut().filter(|_| !self.entries[at].in_listed) {
            self.entries[at].in_listed = true;
            listed.push(at);
        }
    }

    /// With `only`, forgets the partition only if that is its place.
    fn forget(&mut self, topic: usize, index: i32, only: Option<usize>) {
        let entries = &mut self.topics[topic].entries;
        if let Some(&at) = entries.get(&index).filter(|&&at| only.is_none_or(|only| only == at)) {
            entries.remove(&index);
            (self.entries[at].live, self.entries[at].partition) = (false, None);
            self.live -= 1;
        }
    }

    /// Drops what was forgotten. A new inbox makes the old tokens void, so every partition is looked at again.
    fn renumber(&mut self) {
        let old = std::mem::replace(self, Self { open: self.open, by_id: self.by_id, ..Self::default() });
        for entry in old.entries.into_iter().filter(|entry| entry.live) {
            let topic = &old.topics[entry.topic];
            let topic = self.topic(&topic.name, topic.id.unwrap_or_default());
            self.want(topic, entry.head.index, entry.wanted);
            self.entries.last_mut().expect("it was just added").head = entry.head;
        }
    }

    fn mark_changed(&mut self, at: usize) {
        if !std::mem::replace(&mut self.entries[at].in_changed, true) {
            self.changed.push_back(at);
        }
    }

    /// Takes the news from the inbox.
    pub(super) fn check_inbox(&mut self) {
        let mut tokens = std::mem::take(&mut self.tokens);
        self.inbox.take(&mut tokens);
        for at in tokens.drain(..) {
            self.entries[at as usize].watching = false;
            self.mark_changed(at as usize);
        }
        self.tokens = tokens;
    }

    pub(super) fn next_changed(&mut self) -> Option<usize> {
        loop {
            let at = self.changed.pop_front()?;
            let entry = &mut self.entries[at];
            (entry.in_changed, entry.more) = (false, true);
            if entry.live {
                if !std::mem::replace(&mut entry.in_seen, true) {
                    self.seen.push(at);
                }
                return Some(at);
            }
        }
    }

    pub(super) fn drop_records(&mut self) {
        self.seen.iter().for_each(|&at| self.entries[at].records = Records::default());
    }

    /// Has each partition that has records to give looked at afresh.
    pub(super) fn look_again(&mut self) {
        for seen in 0..self.seen.len() {
            let at = self.seen[seen];
            self.entries[at].found = 0;
            if self.entries[at].more {
                self.mark_changed(at);
            }
        }
    }

    /// A full reply lists exactly what was asked for, and an incremental one only what has news.
    pub(super) fn choose_reported(&mut self) -> Vec<usize> {
        self.listed.take().unwrap_or_else(|| {
            let has_news = |entry: &Entry| {
                entry.head_changed
                    || entry.records.size > 0
                    || entry.head.error.is_some()
                    || entry.head.diverging.is_some()
            };
            self.seen.iter().copied().filter(|&at| has_news(&self.entries[at])).collect()
        })
    }

    pub(super) fn reported(&mut self, listed: Vec<usize>) {
        listed.into_iter().for_each(|at| self.entries[at].in_listed = false);
        let mut seen = std::mem::take(&mut self.seen);
        // Those that got nothing for lack of room go first next time, so that none starves.
        for served in [false, true] {
            for &at in &seen {
                let Entry { more, records, head, .. } = &self.entries[at];
                if (*more || head.diverging.is_some()) && (records.size > 0) == served {
                    self.mark_changed(at);
                }
            }
        }
        for at in seen.drain(..) {
            let entry = &mut self.entries[at];
            (entry.records, entry.found, entry.in_seen, entry.head_changed) = Default::default();
        }
        self.seen = seen;
    }
}

impl From<&FetchPartition> for Wanted {
    fn from(partition: &FetchPartition) -> Self {
        Self {
            from: Offset(partition.fetch_offset),
            max_bytes: partition.partition_max_bytes.max(0) as usize,
            epoch: LeaderEpoch::from_wire(partition.current_leader_epoch),
            last_epoch: LeaderEpoch::from_wire(partition.last_fetched_epoch),
        }
    }
}
