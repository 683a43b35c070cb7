//! Which topics a group's subscriptions stand for, as topics come, grow and go.
//!
//! A group looks when a member is next heard from, which is as early as any member could be told.

use std::collections::BTreeSet;
use std::hash::Hasher;
use std::sync::Arc;
use std::time::Duration;

use siphasher::sip::SipHasher13;
use sortie_host::Instant;
use sortie_metadata::{Image, Topic};

use super::entry::{Entry, Matches};
use super::members::Interest;
use super::{Consumer, Turn};
use crate::Pattern;

/// For each name that a group has looked at, it rests this long before it looks again. So a flood of new topics cannot
/// keep a coordinator busy with matching.
const REST_PER_NAME: Duration = Duration::from_micros(5);

/// Follows the metadata for all of a machine's groups, and tells the changes that matter to them from the rest.
pub(in crate::group) struct Catalog {
    source: Box<dyn Fn() -> Arc<Image> + Send>,
    image: Arc<Image>,
    version: u64,
}

impl Catalog {
    pub(in crate::group) fn new(source: impl Fn() -> Arc<Image> + Send + 'static) -> Self {
        Self { source: Box::new(source), image: Arc::default(), version: 0 }
    }

    /// The latest image, and a number that changes with its topics.
    pub(in crate::group) fn current(&mut self) -> (Arc<Image>, u64) {
        let image = (self.source)();
        if !Arc::ptr_eq(&image, &self.image) {
            self.version += u64::from(!image.has_topics_of(&self.image));
            self.image = image.clone();
        }
        (image, self.version)
    }
}

/// A group's last look at the topics.
#[derive(Default)]
pub(super) struct Survey {
    version: Option<u64>,
    rest_until: Option<Instant>,
    /// How many the group subscribes to.
    pub partitions: usize,
}

impl Consumer {
    /// Brings the patterns' matches up to date, and returns the fingerprint of the group's topics.
    pub(super) fn look_at_topics(&mut self, turn: &mut Turn) -> i64 {
        let is_outdated = self.survey.version != Some(turn.topics_version);
        let is_rested = self.survey.rest_until.is_none_or(|until| until <= turn.step.now);
        if !(std::mem::take(&mut self.members.wants_changed) || is_outdated && is_rested) {
            return self.fingerprint;
        }
        let mut names = self.members.topics().keys().len();
        for pattern in Vec::from_iter(self.matches.keys().cloned()) {
            if self.members.patterns().of(&pattern) == 0 {
                self.record(Entry::Matches(&pattern, None), turn);
            } else if is_outdated && let Ok(compiled) = Pattern::new(&pattern) {
                names += compiled.cost() + turn.image.topics().count();
                let found = find(&compiled, turn);
                if found.topics != self.matches[&pattern].topics {
                    self.record(Entry::Matches(&pattern, Some(found)), turn);
                }
            }
        }
        let (fingerprint, partitions) = self.measure_topics(turn.image);
        let rest_until = Some(turn.step.now + REST_PER_NAME.saturating_mul(names.try_into().unwrap_or(u32::MAX)));
        self.survey = Survey { version: Some(turn.topics_version), rest_until, partitions };
        fingerprint
    }

    /// The fingerprint, which is zero for no topics, and the number of partitions. An id tells a topic from an earlier
    /// one of its name (C4).
    pub(super) fn measure_topics(&self, image: &Image) -> (i64, usize) {
        let (mut hasher, mut partitions) = (SipHasher13::new(), 0);
        for topic in self.topic_names().into_iter().filter_map(|name| image.topic_named(name)) {
            hasher.write(topic.id.0.as_bytes());
            hasher.write(&(topic.partitions.len() as u32).to_be_bytes());
            partitions += topic.partitions.len();
        }
        (if partitions == 0 { 0 } else { hasher.finish() as i64 }, partitions)
    }

    pub(super) fn topic_names(&self) -> BTreeSet<&str> {
        let matched = self.matches.values().flat_map(|matches| &matches.topics);
        self.members.topics().keys().chain(matched).map(String::as_str).collect()
    }

    /// A topic may come twice.
    pub(super) fn topics_of<'a>(&'a self, interest: &'a Interest, image: &'a Image) -> impl Iterator<Item = &'a Topic> {
        let matched = self.matches.get(&interest.pattern).into_iter().flat_map(|matches| &matches.topics);
        interest.topics.iter().chain(matched).filter_map(|name| image.topic_named(name))
    }

    pub(super) fn covers(&self, interest: &Interest, topic: &str) -> bool {
        interest.topics.contains(topic)
            || self.matches.get(&interest.pattern).is_some_and(|it| it.topics.contains(topic))
    }
}

pub(super) fn find(pattern: &Pattern, turn: &Turn) -> Matches {
    let topics = turn.image.topics().filter(|topic| pattern.matches(&topic.name)).map(|topic| topic.name.clone());
    Matches { topics: topics.collect(), version: turn.image.version(), at: turn.stamp }
}
