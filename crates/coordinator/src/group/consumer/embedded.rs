//! The subscriptions and assignments that consumers exchange as bytes under the classic protocol.

use std::collections::{BTreeMap, BTreeSet};

use bytes::{Buf, BufMut, Bytes};
use sortie_metadata::Image;
use sortie_protocol::PartitionId;

use crate::group::fields::{Reader, Writer};
use crate::runtime::Malformed;

/// Later ones only add fields.
const NEWEST_VERSION: i16 = 3;

pub(super) struct Subscription<'a> {
    pub topics: Vec<&'a str>,
    /// What a cooperative member goes on reading while it joins.
    pub owned: BTreeSet<PartitionId>,
    pub rack: Option<&'a str>,
}

impl<'a> Subscription<'a> {
    pub(super) fn parse(bytes: &'a [u8], image: &Image) -> Result<Self, Malformed> {
        let mut fields = Reader(bytes);
        let (version, topics) = (fields.embedded_version()?, fields.array(Reader::string)?);
        fields.nullable_bytes()?;
        let owned = if version >= 1 { partitions(&mut fields, image)? } else { BTreeSet::new() };
        if version >= 2 {
            // Its generation.
            fields.0.try_get_i32()?;
        }
        let rack = if version >= 3 { fields.nullable_string()? } else { None };
        Ok(Self { topics, owned, rack: rack.filter(|rack| !rack.is_empty()) })
    }
}

/// The partitions, and whether the assignor has added data of its own. A member that was given nothing has no bytes.
pub(super) fn parse_assignment(bytes: &[u8], image: &Image) -> Result<(BTreeSet<PartitionId>, bool), Malformed> {
    if bytes.is_empty() {
        return Ok((BTreeSet::new(), false));
    }
    let mut fields = Reader(bytes);
    fields.embedded_version()?;
    Ok((partitions(&mut fields, image)?, fields.nullable_bytes()?.is_some_and(|data| !data.is_empty())))
}

/// In the version of the member's `subscription`.
pub(super) fn assignment(partitions: impl Iterator<Item = PartitionId>, subscription: &[u8], image: &Image) -> Bytes {
    let mut topics = BTreeMap::<_, Vec<_>>::new();
    for partition in partitions {
        if let Some(topic) = image.topic(partition.topic) {
            topics.entry(topic.name.as_str()).or_default().push(partition.index);
        }
    }
    let mut out = Writer::new();
    out.0.put_i16(Reader(subscription).embedded_version().unwrap_or(0).min(NEWEST_VERSION));
    out.0.put_i32(topics.len() as i32);
    for (name, indexes) in topics {
        out.string(Some(name));
        out.0.put_i32(indexes.len() as i32);
        indexes.into_iter().for_each(|index| out.0.put_i32(index));
    }
    // No data of an assignor's.
    out.0.put_i32(-1);
    out.0.into()
}

/// Leaves out those that do not exist.
fn partitions(fields: &mut Reader, image: &Image) -> Result<BTreeSet<PartitionId>, Malformed> {
    let named = fields.array(|it| Ok((it.string()?, it.array(|it| Ok(it.0.try_get_i32()?))?)))?;
    let known = named.into_iter().filter_map(|(name, indexes)| Some((image.topic_named(name)?.id, indexes)));
    let all = known.flat_map(|(topic, indexes)| indexes.into_iter().map(move |index| PartitionId { topic, index }));
    Ok(all.filter(|&partition| image.partition(partition).is_some()).collect())
}
