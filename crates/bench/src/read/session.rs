//! An incremental fetch session, in which a request names only the partitions that have moved.

use sortie_protocol::Offset;
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::{FetchRequest, FetchResponse};

use crate::topic::Topic;

// The Java consumer's defaults.
const PARTITION_BYTES: i32 = 1 << 20;
const ANSWER_BYTES: i32 = 50 << 20;
const WAIT_MS: i32 = 500;

pub struct Session {
    request: FetchRequest,
    partitions: Vec<i32>,
    topic: FetchTopic,
}

impl Session {
    /// The first request opens the session and does not wait.
    pub fn new(topic: &Topic, partitions: &[i32]) -> Self {
        Self {
            request: FetchRequest::default().with_min_bytes(1).with_max_bytes(ANSWER_BYTES).with_session_epoch(0),
            partitions: partitions.to_vec(),
            topic: FetchTopic::default().with_topic(topic.name.clone()).with_topic_id(topic.id),
        }
    }

    /// `moved` has the partitions that the last answer moved, with their new positions.
    pub fn request(&mut self, moved: &[(i32, Offset)], position: impl Fn(i32) -> Offset) -> &FetchRequest {
        let entry = |(index, offset): (i32, Offset)| {
            FetchPartition::default()
                .with_partition(index)
                .with_fetch_offset(offset.0)
                .with_partition_max_bytes(PARTITION_BYTES)
        };
        if let Some(topic) = self.request.topics.pop() {
            self.topic = topic;
        }
        let entries = &mut self.topic.partitions;
        entries.clear();
        if self.request.session_id == 0 {
            // Without a session it is up to the client to see that no partition starves.
            let last = moved.last().and_then(|&(last, _)| self.partitions.iter().position(|&index| index == last));
            self.partitions.rotate_left(last.map_or(0, |last| last + 1));
            entries.extend(self.partitions.iter().map(|&index| entry((index, position(index)))));
        } else {
            entries.extend(moved.iter().copied().map(entry));
        }
        if !entries.is_empty() {
            self.request.topics.push(std::mem::take(&mut self.topic));
        }
        &self.request
    }

    pub fn answered(&mut self, response: &FetchResponse) {
        let request = &mut self.request;
        (request.max_wait_ms, request.session_id) = (WAIT_MS, response.session_id);
        request.session_epoch = if response.session_id == 0 { 0 } else { request.session_epoch.wrapping_add(1).max(1) };
    }
}
