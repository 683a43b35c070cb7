//! Offsets and classic groups in `__consumer_offsets`. They are in Kafka's format, because lag monitors read the topic.

use std::time::Duration;

use bytes::{Buf, BufMut};
use sortie_protocol::{LeaderEpoch, Offset, Timestamp, TopicId, Uuid};

use super::Commit;
use super::fields::{Reader, Writer};
use crate::runtime::{Malformed, Step};

/// A key's strings have 16-bit lengths.
pub(super) const MAX_STRING: usize = i16::MAX as usize;
/// No less than what a record, or a member within one, takes beyond its strings and bytes.
pub(super) const OVERHEAD: usize = 80;

const OFFSET_KEY: i16 = 1;
const GROUP_KEY: i16 = 2;
/// The first version with tagged fields, of which the topic id is one.
const OFFSET_VALUE: i16 = 4;
const GROUP_VALUE: i16 = 3;
/// A tag and its field's length.
const TOPIC_ID_TAG: [u8; 2] = [0, 16];
/// Ours, since Kafka's format has room for either a topic id or a retention. Readers skip tags that they do not know.
const RETENTION_TAG: [u8; 2] = [127, 8];

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Record<'a> {
    Offset { group: &'a str, commit: Commit<'a>, at: Timestamp },
    OffsetRemoved { group: &'a str, topic: &'a str, partition: i32 },
    Membership { group: &'a str, snapshot: Snapshot<'a> },
    GroupRemoved { group: &'a str },
}

/// A classic group's members in one generation.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Snapshot<'a> {
    pub protocol_type: &'a str,
    pub generation: i32,
    pub protocol: Option<&'a str>,
    /// `None` until the generation has its assignment.
    pub leader: Option<&'a str>,
    pub at: Timestamp,
    pub members: Vec<MemberSnapshot<'a>>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct MemberSnapshot<'a> {
    pub id: &'a str,
    pub instance_id: Option<&'a str>,
    pub client_id: &'a str,
    pub client_host: &'a str,
    pub rebalance_timeout: Duration,
    pub session_timeout: Duration,
    pub subscription: &'a [u8],
    pub assignment: &'a [u8],
}

impl<'a> Record<'a> {
    pub(super) fn write(&self, step: &mut Step) {
        let (mut key, mut value) = (Writer::new(), Writer::new());
        match self {
            Self::Offset { group, commit, at } => {
                key.offset_key(group, commit.topic, commit.partition);
                value.offset_value(commit, *at);
            }
            Self::OffsetRemoved { group, topic, partition } => {
                key.offset_key(group, topic, *partition);
                return step.write(&key.0, None);
            }
            Self::Membership { group, snapshot } => {
                key.group_key(group);
                value.snapshot(snapshot);
            }
            Self::GroupRemoved { group } => {
                key.group_key(group);
                return step.write(&key.0, None);
            }
        }
        step.write(&key.0, Some(&value.0));
    }

    /// Reads what [`Self::write`] writes.
    pub(super) fn parse(key: &'a [u8], value: Option<&'a [u8]>) -> Result<Self, Malformed> {
        let mut key = Reader(key);
        let (kind, group) = (key.0.try_get_i16()?, key.string()?);
        match (kind, value.map(Reader)) {
            (OFFSET_KEY, Some(mut value)) => {
                let (commit, at) = value.offset_value(key.string()?, key.0.try_get_i32()?)?;
                Ok(Self::Offset { group, commit, at })
            }
            (OFFSET_KEY, None) => {
                Ok(Self::OffsetRemoved { group, topic: key.string()?, partition: key.0.try_get_i32()? })
            }
            (GROUP_KEY, Some(mut value)) => Ok(Self::Membership { group, snapshot: value.snapshot()? }),
            (GROUP_KEY, None) => Ok(Self::GroupRemoved { group }),
            _ => Err(Malformed),
        }
    }

    pub(super) fn time(&self) -> Option<Timestamp> {
        match self {
            Self::Offset { at, .. } | Self::Membership { snapshot: Snapshot { at, .. }, .. } => Some(*at),
            Self::OffsetRemoved { .. } | Self::GroupRemoved { .. } => None,
        }
    }
}

/// Every version of a consumer's subscription starts with the version and the topics.
pub(super) fn subscribed_topics(subscription: &[u8]) -> Result<Vec<&str>, Malformed> {
    let mut fields = Reader(subscription);
    fields.embedded_version()?;
    fields.array(Reader::string)
}

impl Writer {
    fn offset_key(&mut self, group: &str, topic: &str, partition: i32) {
        self.0.put_i16(OFFSET_KEY);
        self.string(Some(group));
        self.string(Some(topic));
        self.0.put_i32(partition);
    }

    fn group_key(&mut self, group: &str) {
        self.0.put_i16(GROUP_KEY);
        self.string(Some(group));
    }

    fn offset_value(&mut self, commit: &Commit, at: Timestamp) {
        self.0.put_i16(OFFSET_VALUE);
        self.0.put_i64(commit.offset.0);
        self.0.put_i32(LeaderEpoch::to_wire(commit.leader_epoch));
        self.compact(commit.metadata.as_bytes());
        self.0.put_i64(at.0);
        self.0.put_u8(1 + u8::from(commit.retention.is_some()));
        self.0.put_slice(&TOPIC_ID_TAG);
        self.0.put_u128(commit.topic_id.0.as_u128());
        if let Some(retention) = commit.retention {
            self.0.put_slice(&RETENTION_TAG);
            self.0.put_u64(retention.as_millis() as u64);
        }
    }

    fn snapshot(&mut self, snapshot: &Snapshot) {
        self.0.put_i16(GROUP_VALUE);
        self.string(Some(snapshot.protocol_type));
        self.0.put_i32(snapshot.generation);
        self.string(snapshot.protocol);
        self.string(snapshot.leader);
        self.0.put_i64(snapshot.at.0);
        self.0.put_i32(snapshot.members.len() as i32);
        for member in &snapshot.members {
            self.string(Some(member.id));
            self.string(member.instance_id);
            self.string(Some(member.client_id));
            self.string(Some(member.client_host));
            self.0.put_i32(member.rebalance_timeout.as_millis() as i32);
            self.0.put_i32(member.session_timeout.as_millis() as i32);
            self.bytes(member.subscription);
            self.bytes(member.assignment);
        }
    }
}

impl<'a> Reader<'a> {
    fn offset_value(&mut self, topic: &'a str, partition: i32) -> Result<(Commit<'a>, Timestamp), Malformed> {
        self.exactly(&OFFSET_VALUE.to_be_bytes())?;
        let offset = Offset(self.0.try_get_i64()?);
        let leader_epoch = LeaderEpoch::from_wire(self.0.try_get_i32()?);
        let metadata = self.compact_string()?;
        let at = Timestamp(self.0.try_get_i64()?);
        let tags = self.0.try_get_u8()?;
        self.exactly(&TOPIC_ID_TAG)?;
        let topic_id = TopicId(Uuid::from_u128(self.0.try_get_u128()?));
        let mut retention = None;
        if tags > 1 {
            self.exactly(&RETENTION_TAG)?;
            retention = Some(Duration::from_millis(self.0.try_get_u64()?));
        }
        Ok((Commit { topic, topic_id, partition, offset, leader_epoch, metadata, retention }, at))
    }

    fn snapshot(&mut self) -> Result<Snapshot<'a>, Malformed> {
        self.exactly(&GROUP_VALUE.to_be_bytes())?;
        Ok(Snapshot {
            protocol_type: self.string()?,
            generation: self.0.try_get_i32()?,
            protocol: self.nullable_string()?,
            leader: self.nullable_string()?,
            at: Timestamp(self.0.try_get_i64()?),
            members: (0..self.0.try_get_i32()?).map(|_| self.member()).collect::<Result<_, _>>()?,
        })
    }

    fn member(&mut self) -> Result<MemberSnapshot<'a>, Malformed> {
        Ok(MemberSnapshot {
            id: self.string()?,
            instance_id: self.nullable_string()?,
            client_id: self.string()?,
            client_host: self.string()?,
            rebalance_timeout: Duration::from_millis(self.0.try_get_u32()?.into()),
            session_timeout: Duration::from_millis(self.0.try_get_u32()?.into()),
            subscription: self.bytes()?,
            assignment: self.bytes()?,
        })
    }
}
