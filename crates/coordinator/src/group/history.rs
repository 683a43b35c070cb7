//! A group's recent rebalances, under either protocol. They are not stored, so each coordinator starts afresh.

use std::collections::VecDeque;
use std::fmt;
use std::time::Duration;

use sortie_host::Instant;
use sortie_protocol::Timestamp;

use super::Kind;
use crate::runtime::Step;

const REMEMBERED: usize = 16;
/// How much of a client's text is kept.
const MAX_TEXT: usize = 300;

/// The time from a change in a settled group until it is settled again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Rebalance {
    pub started: Timestamp,
    pub trigger: Trigger,
    /// How many more changes came before it was over.
    pub further_triggers: usize,
    /// `None` while it lasts.
    pub ending: Option<Ending>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trigger {
    pub cause: Cause,
    pub member: Option<String>,
    /// In the client's own words, if it gave any (KIP-800).
    pub reason: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ending {
    pub took: Duration,
    pub kind: Kind,
    /// Or epoch.
    pub generation: i32,
    pub members: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Cause {
    Joined,
    Left,
    SessionExpired,
    /// It did not play its part within its rebalance timeout.
    TooSlow,
    /// It has changed its topics, its assignor, or the data for that.
    Resubscribed,
    /// A classic group's leader has joined again unchanged, as it does when it sees the topics change.
    Requested,
    /// A static member of a classic group has restarted, at a time or in a way that takes a rebalance.
    Restarted,
    /// The group is past a limit on its members or its memory.
    TooLarge,
    TopicsChanged,
    ProtocolChanged,
    /// A classic group was loaded in the middle of a rebalance.
    CoordinatorChanged,
}

/// A phrase that follows the member, or else the group.
impl fmt::Display for Cause {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Joined => "joined",
            Self::Left => "left",
            Self::SessionExpired => "was silent for its session timeout",
            Self::TooSlow => "missed its rebalance timeout",
            Self::Resubscribed => "changed its subscription",
            Self::Requested => "asked for a new assignment",
            Self::Restarted => "restarted",
            Self::TooLarge => "went past a limit on size",
            Self::TopicsChanged => "saw a topic created, enlarged or deleted",
            Self::ProtocolChanged => "changed its protocol",
            Self::CoordinatorChanged => "moved to this coordinator",
        })
    }
}

impl Trigger {
    pub(super) fn new(cause: Cause, member: Option<&str>) -> Self {
        Self { cause, member: member.map(shortened), reason: None }
    }

    pub(super) fn because(self, reason: Option<&str>) -> Self {
        Self { reason: reason.filter(|reason| !reason.is_empty()).map(shortened), ..self }
    }
}

/// On one line, whatever clients have put in it.
impl fmt::Display for Rebalance {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Trigger { cause, member, reason } = &self.trigger;
        match member {
            Some(member) => write!(f, "member {member:?} {cause}")?,
            None => write!(f, "the group {cause}")?,
        }
        if let Some(reason) = reason {
            write!(f, " ({reason:?})")?;
        }
        if self.further_triggers > 0 {
            write!(f, ", the first of {} changes", self.further_triggers + 1)?;
        }
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct History {
    /// Oldest first.
    recent: VecDeque<Rebalance>,
    /// When the last of them started, while it lasts.
    since: Option<Instant>,
    bytes: usize,
}

impl History {
    pub(super) fn recent(&self) -> Vec<Rebalance> {
        self.recent.iter().cloned().collect()
    }

    pub(super) fn bytes(&self) -> usize {
        self.bytes
    }

    pub(super) fn note(&mut self, trigger: Trigger, step: &Step) {
        if let Some(current) = self.recent.back_mut().filter(|_| self.since.is_some()) {
            current.further_triggers += 1;
            return;
        }
        if self.recent.len() == REMEMBERED {
            self.recent.pop_front();
        }
        self.recent.push_back(Rebalance { started: step.wall, trigger, further_triggers: 0, ending: None });
        self.since = Some(step.now);
        let texts = self.recent.iter().flat_map(|it| it.trigger.member.iter().chain(&it.trigger.reason));
        self.bytes = self.recent.capacity() * size_of::<Rebalance>() + texts.map(String::len).sum::<usize>();
    }

    /// The group is stable or empty.
    pub(super) fn settle(&mut self, group: &str, kind: Kind, generation: i32, members: usize, now: Instant) {
        let Some((since, rebalance)) = self.since.take().zip(self.recent.back_mut()) else { return };
        let took = now - since;
        rebalance.ending = Some(Ending { took, kind, generation, members });
        let (group, protocol, ms) = (shortened(group), kind.name(), took.as_millis() as u64);
        tracing::info!(?group, protocol, generation, members, ms, "rebalanced because {rebalance}");
    }
}

fn shortened(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_TEXT)].to_owned()
}
