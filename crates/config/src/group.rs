//! The table of group settings: every name that Kafka 4.4 has.
//!
//! Those for share and streams groups, which are not served, are only checked and kept. They have the bounds of a Kafka
//! broker on its defaults.

use std::time::Duration;

use sortie_protocol::{ApiError, ErrorCode};

use crate::Overrides;
use crate::kind::{INT, Kind, LONG, count, millis};
use crate::table::{set_all, table};

table! {
    /// The settings in force for a group.
    #[derive(Clone, Debug, PartialEq)]
    pub struct GroupConfig in ROWS {
        /// How long a member of a consumer-protocol group may be silent.
        consumer_session_timeout: Duration, "consumer.session.timeout.ms" or "group.consumer.session.timeout.ms"
            = "45000", millis(1, INT);
        /// How often such a member reports. Unless this or the node's setting is given, that is only the longest interval.
        consumer_heartbeat_interval: Duration, "consumer.heartbeat.interval.ms"
            or "group.consumer.heartbeat.interval.ms" = "5000", millis(1, INT);
        /// The shortest time between two assignments of such a group.
        consumer_assignment_interval: Duration, "consumer.assignment.interval.ms"
            or "group.consumer.assignment.interval.ms" = "1000", millis(0, INT);
        /// Hint. Kafka can work those out on another thread.
        consumer_assignor_offload: bool, "consumer.assignor.offload.enable" or "group.consumer.assignor.offload.enable"
            = "true", Kind::Bool;

        /// How long a member of a share group may be silent.
        share_session_timeout: Duration, "share.session.timeout.ms" or "group.share.session.timeout.ms"
            = "45000", millis(45_000, 60_000);
        /// How often such a member reports.
        share_heartbeat_interval: Duration, "share.heartbeat.interval.ms" or "group.share.heartbeat.interval.ms"
            = "5000", millis(5000, 15_000);
        /// The shortest time between two assignments of a share group.
        share_assignment_interval: Duration, "share.assignment.interval.ms" or "group.share.assignment.interval.ms"
            = "1000", millis(0, 15_000);
        /// Whether those are worked out on another thread.
        share_assignor_offload: bool, "share.assignor.offload.enable" or "group.share.assignor.offload.enable"
            = "true", Kind::Bool;
        /// How long a member holds a record.
        share_lock_duration: Duration, "share.record.lock.duration.ms" or "group.share.record.lock.duration.ms"
            = "30000", millis(15_000, 60_000);
        /// Whether a member may extend that time.
        share_renewal: bool, "share.renew.acknowledge.enable" = "true", Kind::Bool;
        /// How many times a record is delivered.
        share_delivery_limit: i16, "share.delivery.count.limit" or "group.share.delivery.count.limit"
            = "5", count(2, 10);
        /// How many records of a partition may be held at once.
        share_max_locks: usize, "share.partition.max.record.locks" or "group.share.partition.max.record.locks"
            = "2000", count(100, 4000);
        /// Where a share group starts to read.
        share_offset_reset: String, "share.auto.offset.reset" = "latest",
            Kind::Text(is_offset_reset, "earliest, latest, or by_duration: and an ISO 8601 duration");
        /// Whether a share group is given records of transactions that have not committed.
        share_isolation: String, "share.isolation.level" = "read_uncommitted",
            Kind::OneOf(&["read_committed", "read_uncommitted"]);
        /// The topic for records that a share group gives up on.
        dead_letter_topic: String, "errors.deadletterqueue.topic.name" = "",
            Kind::Text(|name| !name.starts_with("__"), "a topic that does not start with two underscores");
        /// Whether their keys and values go there too.
        dead_letter_copies: bool, "errors.deadletterqueue.copy.record.enable" = "false", Kind::Bool;

        /// How long a member of a streams group may be silent.
        streams_session_timeout: Duration, "streams.session.timeout.ms" or "group.streams.session.timeout.ms"
            = "45000", millis(45_000, 60_000);
        /// How often such a member reports.
        streams_heartbeat_interval: Duration, "streams.heartbeat.interval.ms" or "group.streams.heartbeat.interval.ms"
            = "5000", millis(5000, 15_000);
        /// The shortest time between two assignments of a streams group.
        streams_assignment_interval: Duration, "streams.assignment.interval.ms"
            or "group.streams.assignment.interval.ms" = "1000", millis(0, 15_000);
        /// Whether those are worked out on another thread.
        streams_assignor_offload: bool, "streams.assignor.offload.enable" or "group.streams.assignor.offload.enable"
            = "true", Kind::Bool;
        /// Which assignor works them out.
        streams_assignor: String, "streams.assignor.name" = "sticky", Kind::OneOf(&["sticky"]);
        /// How long an empty streams group waits for more members.
        streams_initial_delay: Duration, "streams.initial.rebalance.delay.ms"
            or "group.streams.initial.rebalance.delay.ms" = "3000", millis(0, INT);
        /// The standby copies of each task.
        streams_standbys: usize, "streams.num.standby.replicas" or "group.streams.num.standby.replicas"
            = "0", count(0, 2);
        /// How many tasks may warm up at once.
        streams_warmups: usize, "streams.num.warmup.replicas" or "group.streams.num.warmup.replicas"
            = "2", count(0, 20);
        /// How far behind a member may be on a task, and still be given it.
        streams_recovery_lag: i64, "streams.acceptable.recovery.lag" or "group.streams.acceptable.recovery.lag"
            = "10000", count(0, LONG);
        /// How often members report how far their tasks are.
        streams_offset_interval: Duration, "streams.task.offset.interval.ms" or "group.streams.task.offset.interval.ms"
            = "60000", millis(15_000, INT);
        /// The tags of members by which standby copies are spread.
        streams_rack_tags: Vec<String>, "streams.rack.aware.assignment.tags"
            or "group.streams.rack.aware.assignment.tags" = "", Kind::List;
    }
}

/// As in Kafka, these are described only where they are set.
pub(crate) const UNLISTED: &[&str] = &[
    "consumer.assignor.offload.enable",
    "share.assignor.offload.enable",
    "streams.acceptable.recovery.lag",
    "streams.assignor.offload.enable",
    "streams.num.warmup.replicas",
    "streams.task.offset.interval.ms",
];

impl GroupConfig {
    /// The defaults with a group's own settings on top, if those are valid.
    pub fn with(overrides: &Overrides) -> Result<Self, ApiError> {
        let mut config = Self::default();
        let checked = set_all(ROWS, &mut config, overrides, "group");
        checked.map(|()| config).map_err(|message| ApiError::new(ErrorCode::InvalidConfig, message))
    }
}

fn is_offset_reset(text: &str) -> bool {
    text.strip_prefix("by_duration:").map_or(["earliest", "latest"].contains(&text), is_iso_duration)
}

/// Days, hours, minutes and seconds, as in `P2DT3H4M5.6S`.
fn is_iso_duration(text: &str) -> bool {
    let fits = |part: &str, units: &str| {
        let mut units = units.chars();
        part.split_inclusive(char::is_alphabetic).all(|amount| {
            let number = amount.trim_end_matches(char::is_alphabetic);
            let whole = number.split_once('.').filter(|_| amount.ends_with('S')).map_or(number, |(whole, _)| whole);
            whole.parse::<u32>().is_ok() && number.parse::<f64>().is_ok() && units.any(|unit| amount.ends_with(unit))
        })
    };
    let text = text.to_ascii_uppercase();
    let Some(text) = text.strip_prefix('P').filter(|text| !text.is_empty() && !text.ends_with('T')) else {
        return false;
    };
    let (days, time) = text.split_once('T').unwrap_or((text, ""));
    fits(days, "D") && fits(time, "HMS")
}
