//! Settings that are changed while the cluster runs, and how they stack on those that a node started with.

use std::collections::BTreeMap;

use sortie_protocol::{ApiError, ErrorCode};

use crate::kind::{ConfigType, INT, Kind, LONG, count, quoted};
use crate::table::Row;
use crate::{SettingError, Settings, group, node, topic};

/// Values by name, as an admin client gave them.
pub type Overrides = BTreeMap<String, String>;

/// Apart from the defaults for topics, the node settings that are read anew at each use.
pub(crate) const LIVE: &[&str] = &[
    "log.cleaner.backoff.ms",
    "log.cleaner.dedupe.buffer.size",
    "log.cleaner.io.max.bytes.per.second",
    "max.connections",
    "producer.id.expiration.ms",
];

/// The controller decides by these, so one node cannot have its own.
pub(crate) const CLUSTER_WIDE: &[&str] =
    &["log.flush.interval.messages", "min.insync.replicas", "unclean.leader.election.enable"];

/// Kafka changes these at run time, and its tools expect that to succeed. They cannot change a result.
pub(crate) const HINTS: &[(&str, Kind)] = &[
    ("background.threads", count(1, INT)),
    ("follower.replication.throttled.rate", count(0, LONG)),
    ("leader.replication.throttled.rate", count(0, LONG)),
    ("log.cleaner.io.buffer.load.factor", Kind::Ratio),
    ("log.cleaner.io.buffer.size", count(0, INT)),
    ("log.cleaner.threads", count(1, INT)),
    ("num.io.threads", count(1, INT)),
    ("num.recovery.threads.per.data.dir", count(1, INT)),
    ("num.replica.fetchers", count(1, INT)),
    ("replica.alter.log.dirs.io.max.bytes.per.second", count(0, LONG)),
];

/// Later fields win over earlier ones.
#[derive(Clone, Copy)]
pub struct Layers<'a> {
    pub started: &'a Settings,
    pub cluster: &'a Overrides,
    pub node: &'a Overrides,
}

impl Layers<'_> {
    /// The settings in force.
    pub fn settings(&self) -> Settings {
        let mut settings = self.started.clone();
        for (name, value) in self.cluster.iter().chain(self.node) {
            set_live(&mut settings, name, value).expect("the controller accepted these settings");
        }
        settings
    }

    /// Whether [`Layers::settings`] can take these as a layer.
    pub fn could_accept(overrides: &Overrides) -> bool {
        let mut settings = Settings::default();
        overrides.iter().all(|(name, value)| set_live(&mut settings, name, value).is_ok())
    }

    /// Whether the two upper layers may be accepted.
    pub fn check(&self) -> Result<(), ApiError> {
        let invalid = |message| ApiError::new(ErrorCode::InvalidRequest, message);
        let mut settings = self.started.clone();
        for (name, value) in self.cluster.iter().chain(self.node) {
            set_live(&mut settings, name, value).map_err(invalid)?;
        }
        settings.topic_defaults.check().map_err(invalid)?;
        match CLUSTER_WIDE.iter().find(|&&name| self.node.contains_key(name)) {
            Some(name) => {
                let message = format!("{name} cannot differ between nodes; set it for the cluster, or for a topic");
                Err(ApiError::new(ErrorCode::InvalidConfig, message))
            }
            None => Ok(()),
        }
    }
}

fn set_live(settings: &mut Settings, name: &str, value: &str) -> Result<(), String> {
    let outcome = if let Some(row) = topic::ROWS.iter().find(|row| row.node_name == Some(name)) {
        row.set(&mut settings.topic_defaults, value)
    } else if let Some(row) = node::ROWS.iter().find(|row| row.name == name && LIVE.contains(&name)) {
        row.set(settings, value)
    } else if let Some((_, kind)) = HINTS.iter().find(|(hint, _)| *hint == name) {
        kind.check(value).map(drop)
    } else {
        return Err(match Settings::default().set(name, value) {
            Err(unknown @ SettingError::Unknown { .. }) => unknown.to_string(),
            _ => format!("{} cannot be changed while a node runs", quoted(name)),
        });
    };
    outcome.map_err(|problem| format!("{name} {problem}"))
}

#[derive(Clone, Copy)]
pub enum Table {
    Node,
    Topic,
    Group,
}

impl Table {
    /// The default of a setting that is a list. `None` for any other name.
    pub fn list_default(self, name: &str) -> Option<&'static str> {
        fn find<T>(rows: &[Row<T>], is_it: impl Fn(&Row<T>) -> bool) -> Option<&'static str> {
            rows.iter().find(|row| is_it(row) && row.kind.config_type() == ConfigType::List).map(|row| row.default)
        }
        match self {
            Self::Node => find(topic::ROWS, |row| row.node_name == Some(name)),
            Self::Topic => find(topic::ROWS, |row| row.name == name),
            Self::Group => find(group::ROWS, |row| row.name == name),
        }
    }
}
