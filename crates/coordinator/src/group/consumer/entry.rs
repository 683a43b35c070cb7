//! A consumer group's records in `__consumer_offsets`, in Kafka's format.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use bytes::{Buf, BufMut, Bytes};
use sortie_protocol::{PartitionId, Timestamp, TopicId, Uuid};

use super::holding::{Holding, Partitions, Stage};
use super::members::{Guest, Interest, Profile};
use crate::group::Protocol;
use crate::group::fields::{Reader, Writer};
use crate::runtime::{Malformed, Step};

const EPOCH_KEY: i16 = 3;
const PROFILE_KEY: i16 = 5;
const ASSIGNMENT_KEY: i16 = 6;
const TARGET_KEY: i16 = 7;
const HOLDING_KEY: i16 = 8;
const MATCHES_KEY: i16 = 16;
const VALUE_VERSION: [u8; 2] = [0, 0];
const NO_TAGS: [u8; 1] = [0];

/// Each replaces the part of a group that its key names. `None` deletes it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::group) enum Entry<'a> {
    /// The group's epoch, and the fingerprint that its topics had then.
    Epoch(Option<(i32, i64)>),
    /// The epoch that the targets are for, and when they were made.
    Assignment(Option<(i32, Timestamp)>),
    Profile(&'a str, Option<Profile>),
    Target(&'a str, Option<Vec<PartitionId>>),
    Holding(&'a str, Option<Holding>),
    Matches(&'a str, Option<Matches>),
}

/// The topics that a pattern stands for.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(in crate::group) struct Matches {
    pub topics: BTreeSet<String>,
    /// Of the metadata.
    pub version: u64,
    pub at: Timestamp,
}

impl<'a> Entry<'a> {
    pub(super) fn write(&self, group: &str, step: &mut Step) {
        let mut value = Writer::new();
        value.0.put_slice(&VALUE_VERSION);
        let (kind, name, written) = match self {
            Self::Epoch(it) => (EPOCH_KEY, None, it.map(|(epoch, hash)| value.epoch(epoch, hash))),
            Self::Assignment(it) => (ASSIGNMENT_KEY, None, it.map(|(epoch, at)| value.epoch(epoch, at.0))),
            Self::Profile(id, it) => (PROFILE_KEY, Some(id), it.as_ref().map(|it| value.profile(it))),
            Self::Target(id, it) => (TARGET_KEY, Some(id), it.as_ref().map(|it| value.target(it))),
            Self::Holding(id, it) => (HOLDING_KEY, Some(id), it.as_ref().map(|it| value.holding(it))),
            Self::Matches(pattern, it) => (MATCHES_KEY, Some(pattern), it.as_ref().map(|it| value.matches(it))),
        };
        let mut key = Writer::new();
        key.0.put_i16(kind);
        [group].iter().chain(name).for_each(|text| key.string(Some(text)));
        step.write(&key.0, written.map(|()| &value.0[..]));
    }

    /// Reads what [`Self::write`] writes, and returns it with its group. `None` for a record of another kind.
    pub(in crate::group) fn parse(
        key: &'a [u8],
        value: Option<&'a [u8]>,
    ) -> Result<Option<(&'a str, Self)>, Malformed> {
        fn read<'a, T>(
            value: Option<&'a [u8]>,
            fields: impl FnOnce(&mut Reader<'a>) -> Result<T, Malformed>,
        ) -> Result<Option<T>, Malformed> {
            value.map(Reader).map(|mut it| it.exactly(&VALUE_VERSION).and_then(|()| fields(&mut it))).transpose()
        }
        let mut key = Reader(key);
        let (kind, group) = (key.0.try_get_i16()?, key.string()?);
        let entry = match kind {
            EPOCH_KEY => Self::Epoch(read(value, Reader::epoch)?),
            ASSIGNMENT_KEY => Self::Assignment(read(value, Reader::epoch)?.map(|(epoch, at)| (epoch, Timestamp(at)))),
            PROFILE_KEY => Self::Profile(key.string()?, read(value, Reader::profile)?),
            TARGET_KEY => Self::Target(key.string()?, read(value, Reader::target)?),
            HOLDING_KEY => Self::Holding(key.string()?, read(value, Reader::holding)?),
            MATCHES_KEY => Self::Matches(key.string()?, read(value, Reader::matches)?),
            _ => return Ok(None),
        };
        Ok(Some((group, entry)))
    }

    pub(in crate::group) fn time(&self) -> Option<Timestamp> {
        if let Self::Assignment(Some((_, at))) = self { Some(*at) } else { None }
    }
}

impl Writer {
    fn epoch(&mut self, epoch: i32, tagged: i64) {
        self.0.put_i32(epoch);
        self.tagged(|field| field.0.put_i64(tagged));
    }

    fn profile(&mut self, profile: &Profile) {
        self.compact_nullable(profile.instance_id.as_deref());
        self.compact_nullable(profile.rack.as_deref());
        self.compact(profile.client_id.as_bytes());
        self.compact(profile.client_host.as_bytes());
        self.list(profile.interest.topics.iter(), |out, name| out.compact(name.as_bytes()));
        self.compact(profile.interest.pattern.as_bytes());
        self.millis(profile.rebalance_timeout);
        self.compact_nullable(profile.assignor.as_deref());
        self.tagged(|field| {
            field.0.put_u8(profile.guest.is_some().into());
            let Some(guest) = &profile.guest else { return };
            field.millis(guest.session_timeout);
            field.list(guest.protocols.iter(), |out, protocol| {
                out.compact(protocol.name.as_bytes());
                out.compact(&protocol.metadata);
                out.0.put_slice(&NO_TAGS);
            });
            field.0.put_slice(&NO_TAGS);
        });
    }

    fn target(&mut self, target: &[PartitionId]) {
        self.by_topic(target, |out, _| out.0.put_slice(&NO_TAGS));
        self.0.put_slice(&NO_TAGS);
    }

    fn holding(&mut self, holding: &Holding) {
        self.0.put_i32(holding.epoch);
        self.0.put_i32(holding.previous_epoch);
        self.0.put_u8(holding.stage as u8);
        for partitions in [&holding.assigned, &holding.revoking] {
            self.by_topic(&Vec::from_iter(partitions.keys().copied()), |out, run| {
                out.tagged(|field| field.list(run.iter(), |out, partition| out.0.put_i32(partitions[partition])));
            });
        }
        self.0.put_slice(&NO_TAGS);
    }

    fn matches(&mut self, matches: &Matches) {
        self.list(matches.topics.iter(), |out, name| out.compact(name.as_bytes()));
        self.0.put_u64(matches.version);
        self.0.put_i64(matches.at.0);
        self.0.put_slice(&NO_TAGS);
    }

    fn by_topic(&mut self, partitions: &[PartitionId], tags: impl Fn(&mut Self, &[PartitionId])) {
        let runs = Vec::from_iter(partitions.chunk_by(|a, b| a.topic == b.topic));
        self.list(runs.into_iter(), |out, run| {
            out.0.put_u128(run[0].topic.0.as_u128());
            out.list(run.iter(), |out, partition| out.0.put_i32(partition.index));
            tags(out, run);
        });
    }

    fn millis(&mut self, duration: Duration) {
        self.0.put_i32(duration.as_millis() as i32);
    }
}

impl Reader<'_> {
    fn epoch(&mut self) -> Result<(i32, i64), Malformed> {
        Ok((self.0.try_get_i32()?, self.tagged()?.0.try_get_i64()?))
    }

    fn profile(&mut self) -> Result<Profile, Malformed> {
        Ok(Profile {
            instance_id: self.compact_nullable()?.map(str::to_owned),
            rack: self.compact_nullable()?.map(str::to_owned),
            client_id: self.compact_string()?.to_owned(),
            client_host: self.compact_string()?.to_owned(),
            interest: Arc::new(Interest { topics: self.names()?, pattern: self.compact_string()?.to_owned() }),
            rebalance_timeout: self.millis()?,
            assignor: self.compact_nullable()?.map(str::to_owned),
            guest: self.tagged()?.guest()?,
        })
    }

    fn guest(&mut self) -> Result<Option<Guest>, Malformed> {
        if self.0.try_get_u8()? == 0 {
            return Ok(None);
        }
        let session_timeout = self.millis()?;
        let protocols: Vec<_> = self.list(|it| {
            let (name, metadata) = (it.compact_string()?.to_owned(), Bytes::copy_from_slice(it.compact()?));
            it.exactly(&NO_TAGS).map(|()| Protocol { name, metadata })
        })?;
        if protocols.is_empty() { Err(Malformed) } else { Ok(Some(Guest { session_timeout, protocols })) }
    }

    fn target(&mut self) -> Result<Vec<PartitionId>, Malformed> {
        let runs: Vec<_> = self.list(|it| it.run().and_then(|run| it.exactly(&NO_TAGS).map(|()| run)))?;
        self.exactly(&NO_TAGS).map(|()| runs.concat())
    }

    fn holding(&mut self) -> Result<Holding, Malformed> {
        let (epoch, previous_epoch) = (self.0.try_get_i32()?, self.0.try_get_i32()?);
        let stages = [Stage::Settled, Stage::Revoking, Stage::Waiting];
        let stage = *stages.get(usize::from(self.0.try_get_u8()?)).ok_or(Malformed)?;
        let (assigned, revoking) = (self.partitions()?, self.partitions()?);
        self.exactly(&NO_TAGS).map(|()| Holding { epoch, previous_epoch, stage, assigned, revoking })
    }

    fn partitions(&mut self) -> Result<Partitions, Malformed> {
        let runs: Vec<_> = self.list(|it| {
            let run = it.run()?;
            let epochs: Vec<_> = it.tagged()?.list(|it| Ok(it.0.try_get_i32()?))?;
            if epochs.len() == run.len() { Ok(run.into_iter().zip(epochs)) } else { Err(Malformed) }
        })?;
        Ok(runs.into_iter().flatten().collect())
    }

    fn matches(&mut self) -> Result<Matches, Malformed> {
        let (topics, version, at) = (self.names()?, self.0.try_get_u64()?, Timestamp(self.0.try_get_i64()?));
        self.exactly(&NO_TAGS).map(|()| Matches { topics, version, at })
    }

    fn run(&mut self) -> Result<Vec<PartitionId>, Malformed> {
        let topic = TopicId(Uuid::from_u128(self.0.try_get_u128()?));
        self.list(|it| Ok(PartitionId { topic, index: it.0.try_get_i32()? }))
    }

    fn names(&mut self) -> Result<BTreeSet<String>, Malformed> {
        self.list(|it| it.compact_string().map(str::to_owned))
    }

    fn millis(&mut self) -> Result<Duration, Malformed> {
        Ok(Duration::from_millis(self.0.try_get_u32()?.into()))
    }
}
