//! How the settings of a node and of a group combine for the consumer protocol.

use std::time::Duration;

use sortie_protocol::{ApiError, ErrorCode};

use crate::kind::Kind;
use crate::table::words;
use crate::{GroupConfig, Overrides, Settings};

const SESSION: &str = "consumer.session.timeout.ms";
const HEARTBEAT: &str = "consumer.heartbeat.interval.ms";
const ASSIGNMENT: &str = "consumer.assignment.interval.ms";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConsumerTiming {
    pub session_timeout: Duration,
    /// `None` leaves it to the coordinator.
    pub heartbeat_interval: Option<Duration>,
    pub assignment_interval: Duration,
}

words! {
    /// Which way a group with members may change its protocol.
    pub enum Migration {
        Bidirectional = "bidirectional",
        Upgrade = "upgrade",
        Downgrade = "downgrade",
        Disabled = "disabled",
    }
}

pub(crate) const MIGRATION: Kind = Migration::KIND;

impl Migration {
    pub fn allows_upgrade(self) -> bool {
        matches!(self, Self::Bidirectional | Self::Upgrade)
    }

    pub fn allows_downgrade(self) -> bool {
        matches!(self, Self::Bidirectional | Self::Downgrade)
    }

    pub fn is_enabled(self) -> bool {
        self != Self::Disabled
    }
}

impl Settings {
    /// What holds for a group that has these settings of its own.
    pub fn consumer_timing(&self, own: &Overrides) -> ConsumerTiming {
        let own = |name| Some(Duration::from_millis(own.get(name)?.trim().parse().ok()?));
        ConsumerTiming {
            session_timeout: own(SESSION).unwrap_or(self.consumer_session_timeout),
            heartbeat_interval: own(HEARTBEAT).or(self.consumer_heartbeat_interval),
            assignment_interval: own(ASSIGNMENT).unwrap_or(self.consumer_assignment_interval),
        }
    }

    /// Whether a group may be given these settings.
    pub fn check_group(&self, own: &Overrides) -> Result<(), ApiError> {
        let group = GroupConfig::with(own)?;
        let invalid = |message| ApiError::new(ErrorCode::InvalidConfig, message);
        let values =
            [group.consumer_session_timeout, group.consumer_heartbeat_interval, group.consumer_assignment_interval];
        for ((name, min, max), value) in self.consumer_bounds().into_iter().zip(values) {
            if own.contains_key(name) && !(min..=max).contains(&value) {
                let (min, max, value, (low, high)) =
                    (min.as_millis(), max.as_millis(), value.as_millis(), bounds_of(name));
                return Err(invalid(format!("{name} must be from {min} to {max} ({low} and {high}), not {value}")));
            }
        }
        self.consumer_timing(own).check("").map_err(invalid)
    }

    pub(crate) fn check_consumer(&self) -> Result<(), String> {
        if let Some((name, ..)) = self.consumer_bounds().into_iter().find(|(_, min, max)| min > max) {
            let (low, high) = bounds_of(name);
            return Err(format!("{low} must not exceed {high}"));
        }
        if self.consumer_assignors.is_empty() {
            return Err("group.consumer.assignors must name at least one".into());
        }
        self.consumer_timing(&Overrides::new()).check("group.")
    }

    fn consumer_bounds(&self) -> [(&'static str, Duration, Duration); 3] {
        [
            (SESSION, self.consumer_min_session_timeout, self.consumer_max_session_timeout),
            (HEARTBEAT, self.consumer_min_heartbeat_interval, self.consumer_max_heartbeat_interval),
            (ASSIGNMENT, self.consumer_min_assignment_interval, self.consumer_max_assignment_interval),
        ]
    }
}

impl ConsumerTiming {
    fn check(self, prefix: &str) -> Result<(), String> {
        let is_sound = self.heartbeat_interval.is_none_or(|interval| interval < self.session_timeout);
        if is_sound { Ok(()) } else { Err(format!("{prefix}{HEARTBEAT} must be less than {prefix}{SESSION}")) }
    }
}

/// The names of the node settings that bound a group's.
fn bounds_of(name: &str) -> (String, String) {
    (name.replace("consumer.", "group.consumer.min."), name.replace("consumer.", "group.consumer.max."))
}
