//! Settings as admin clients are told them: each with its value, and every layer that gives it one.

use sortie_protocol::BrokerId;

use crate::kind::{ConfigType, INT, Kind, count};
use crate::layers::{HINTS, LIVE};
use crate::table::Row;
use crate::{GroupConfig, Layers, Overrides, Settings, group, node, topic};

const HINT_HELP: &str = "Hint. It tunes a part that only Kafka has.";
/// Kafka takes these defaults from other settings, such as `log.retention.hours`, and lists no synonym for them.
const NO_DEFAULT_IN_KAFKA: &[&str] =
    &["log.flush.interval.ms", "log.retention.ms", "log.roll.jitter.ms", "log.roll.ms"];

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Described {
    pub name: &'static str,
    pub value: Option<String>,
    pub source: Source,
    /// The layers that give a value, the one that wins first.
    pub synonyms: Vec<Synonym>,
    pub read_only: bool,
    pub config_type: ConfigType,
    pub help: &'static str,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Synonym {
    pub name: &'static str,
    pub value: String,
    pub source: Source,
}

/// Where a value comes from, with its number on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(i8)]
pub enum Source {
    Topic = 1,
    Node = 2,
    Cluster = 3,
    Started = 4,
    Default = 5,
    Logger = 6,
    Group = 8,
}

/// Says which names to describe.
pub type Wanted<'a> = &'a dyn Fn(&str) -> bool;

impl Layers<'_> {
    /// `min_insync` is what the controller decided for the topic. In order of name, as are the others.
    pub fn describe_topic(&self, overrides: &Overrides, min_insync: i16, wanted: Wanted) -> Vec<Described> {
        let described = topic::ROWS.iter().filter(|row| wanted(row.name)).map(|row| {
            let inherited = row.node_name.map(|name| self.synonyms(name, row, &self.started.topic_defaults));
            let synonyms = own(row, overrides, Source::Topic).into_iter().chain(inherited.into_iter().flatten());
            Described::of(row.name, row, synonyms.collect()).with_min_insync(min_insync)
        });
        sorted(described)
    }

    /// `min_insync` is what a topic with every default would get.
    pub fn describe_node(&self, id: BrokerId, min_insync: i16, wanted: Wanted) -> Vec<Described> {
        let facts = [
            ("broker.id", id.to_string(), count(1, INT), "The id that the cluster gave this node."),
            ("node.id", id.to_string(), count(1, INT), "The id that the cluster gave this node."),
            ("log.dirs", self.started.data_dir.display().to_string(), Kind::List, "The same as data.dir."),
            ("delete.topic.enable", true.to_string(), Kind::Bool, "Topics can always be deleted."),
        ];
        let facts = facts.into_iter().map(|(name, value, kind, help)| Described {
            read_only: true,
            ..Described::new(name, &kind, help, vec![Synonym { name, value, source: Source::Started }])
        });
        let all = self.node_settings().chain(facts).filter(|setting| wanted(setting.name));
        sorted(all.map(|setting| setting.with_min_insync(min_insync)))
    }

    /// Only what has been set for the whole cluster.
    pub fn describe_cluster(&self, wanted: Wanted) -> Vec<Described> {
        let layers = Layers { node: &Overrides::new(), ..*self };
        let set = layers.node_settings().filter(|setting| setting.source == Source::Cluster && wanted(setting.name));
        sorted(set.map(|mut setting| {
            setting.synonyms.truncate(1);
            // Here Kafka shows a value as it was spelled.
            setting.value = self.cluster.get(setting.name).cloned();
            setting
        }))
    }

    /// There is one logger, whose level is `log.level`.
    pub fn describe_loggers(&self, wanted: Wanted) -> Vec<Described> {
        let root = Described {
            value: Some(self.started.log_level.to_ascii_uppercase()),
            source: Source::Logger,
            read_only: true,
            ..Described::new("root", &Kind::Path, "The same as log.level.", Vec::new())
        };
        Vec::from_iter(wanted(root.name).then_some(root))
    }

    fn node_settings(&self) -> impl Iterator<Item = Described> {
        let own = node::ROWS.iter().map(|row| Described {
            read_only: !LIVE.contains(&row.name),
            ..Described::of(row.name, row, self.synonyms(row.name, row, self.started))
        });
        let defaults = topic::ROWS.iter().filter_map(|row| {
            let name = row.node_name?;
            Some(Described::of(name, row, self.synonyms(name, row, &self.started.topic_defaults)))
        });
        let hints = HINTS.iter().map(|(name, kind)| Described::new(name, kind, HINT_HELP, self.changed(name)));
        own.chain(defaults).chain(hints.filter(|hint| hint.value.is_some()))
    }

    fn synonyms<T>(&self, name: &'static str, row: &Row<T>, started: &T) -> Vec<Synonym> {
        self.changed(name).into_iter().chain(at_start(name, row, started)).chain(default(name, row)).collect()
    }

    fn changed(&self, name: &'static str) -> Vec<Synonym> {
        let synonym =
            |(layer, source): (&Overrides, _)| Some(Synonym { name, value: layer.get(name)?.clone(), source });
        [(self.node, Source::Node), (self.cluster, Source::Cluster)].into_iter().filter_map(synonym).collect()
    }
}

impl GroupConfig {
    pub fn describe(overrides: &Overrides, started: &Settings, wanted: Wanted) -> Vec<Described> {
        let is_listed = |name| !group::UNLISTED.contains(&name) || overrides.contains_key(name);
        sorted(group::ROWS.iter().filter(|row| is_listed(row.name) && wanted(row.name)).map(|row| {
            let inherited = node::ROWS.iter().find(|it| Some(it.name) == row.node_name);
            let inherited = inherited.and_then(|it| at_start(it.name, it, started));
            let default = row.node_name.and_then(|name| default(name, row));
            let synonyms = [own(row, overrides, Source::Group), inherited, default];
            Described::of(row.name, row, synonyms.into_iter().flatten().collect())
        }))
    }
}

impl Described {
    fn new(name: &'static str, kind: &Kind, help: &'static str, synonyms: Vec<Synonym>) -> Self {
        let value = synonyms.first().map(|first| kind.shown(&first.value));
        let source = synonyms.first().map_or(Source::Default, |first| first.source);
        Self { name, value, source, synonyms, read_only: false, config_type: kind.config_type(), help }
    }

    fn of<T>(name: &'static str, row: &Row<T>, synonyms: Vec<Synonym>) -> Self {
        let described = Self::new(name, &row.kind, row.help(), synonyms);
        // Where the row itself would refuse an empty text, an empty default means no value.
        Self { value: described.value.or_else(|| row.kind.check(row.default).ok()), ..described }
    }

    fn with_min_insync(mut self, min_insync: i16) -> Self {
        if self.name == "min.insync.replicas" && matches!(self.source, Source::Started | Source::Default) {
            self.value = Some(min_insync.to_string());
        }
        self
    }
}

fn own<T>(row: &Row<T>, overrides: &Overrides, source: Source) -> Option<Synonym> {
    Some(Synonym { name: row.name, value: row.kind.shown(overrides.get(row.name)?), source })
}

fn at_start<T>(name: &'static str, row: &Row<T>, started: &T) -> Option<Synonym> {
    let value = Some((row.load)(started)).filter(|value| value != row.default)?;
    Some(Synonym { name, value, source: Source::Started })
}

fn default<T>(name: &'static str, row: &Row<T>) -> Option<Synonym> {
    let is_listed = !row.default.is_empty() && !NO_DEFAULT_IN_KAFKA.contains(&name);
    is_listed.then(|| Synonym { name, value: row.default.to_owned(), source: Source::Default })
}

fn sorted(settings: impl Iterator<Item = Described>) -> Vec<Described> {
    let mut settings = Vec::from_iter(settings);
    settings.sort_by_key(|setting| setting.name);
    settings
}
