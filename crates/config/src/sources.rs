//! From flags, variables and a file to [`Settings`].

use std::cmp::Reverse;

use crate::kafka_names::{self, Meaning};
use crate::kind::{Kind, LONG, items, millis, quoted};
use crate::table::Row;
use crate::{Secret, Settings, node, topic};

pub const SECRET_VARIABLE: &str = "SORTIE_CLUSTER_SECRET";
const VARIABLE_PREFIX: &str = "SORTIE_";

/// What a node was given. Later fields win over earlier ones.
#[derive(Default)]
pub struct Sources {
    /// The name and the text of a TOML file.
    pub file: Option<(String, String)>,
    /// The whole environment.
    pub variables: Vec<(String, String)>,
    /// Names and values from the command line, in order.
    pub arguments: Vec<(String, String)>,
}

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum SettingError {
    #[error("{} is not a setting; {}", quoted(name), suggestion(*nearest))]
    Unknown { name: String, nearest: Option<&'static str> },
    #[error("{0}")]
    Invalid(String),
}

fn suggestion(nearest: Option<&str>) -> String {
    nearest.map_or("`sortie serve --help` lists them".into(), |near| format!("did you mean {near}?"))
}

impl Sources {
    /// The settings, and a line for the log about each thing that was ignored.
    pub fn settings(&self) -> Result<(Settings, Vec<String>), SettingError> {
        let (mut settings, mut notes) = (Settings::default(), Vec::new());
        if let Some((path, text)) = &self.file {
            let in_file = |error| SettingError::Invalid(format!("{path}: {error}"));
            for (name, value) in finest_last(file_entries(text).map_err(in_file)?) {
                notes.extend(settings.set(&name, &value).map_err(|error| in_file(error.to_string()))?);
            }
        }
        let variables = self.variables.iter().filter_map(|(variable, value)| {
            // Templates often leave an empty variable where none was meant.
            Some((variable.strip_prefix(VARIABLE_PREFIX).filter(|_| !value.is_empty())?.to_owned(), value.clone()))
        });
        for (name, value) in finest_last(variables.collect()) {
            notes.extend(settings.set_variable(&name, &value)?);
        }
        for (name, value) in finest_last(self.arguments.clone()) {
            notes.extend(settings.set(&name, &value)?);
        }
        settings.check().map_err(SettingError::Invalid)?;
        Ok((settings, notes))
    }
}

impl Settings {
    /// Sets a node setting or a topic default by our name or Kafka's, with dots, dashes or underscores between the
    /// words. If the name means nothing here, returns a line for the log.
    pub fn set(&mut self, name: &str, value: &str) -> Result<Option<String>, SettingError> {
        let name = dotted(name);
        let outcome = if let Some(row) = node::ROWS.iter().find(|row| row.name == name) {
            row.set(self, &row.kind.without_units(value))
        } else if let Some(row) = topic::ROWS.iter().find(|row| row.node_name == Some(&name)) {
            row.set(&mut self.topic_defaults, &row.kind.without_units(value))
        } else if let Some(meaning) = kafka_names::meaning(&name) {
            return self.set_as_kafka(&name, meaning, value);
        } else if name == "cluster.secret" {
            Err(format!("would be too easy to see here; use {SECRET_VARIABLE} or cluster.secret.file"))
        } else {
            let topic_setting = topic::ROWS.iter().find(|row| row.name == name).and_then(|row| row.node_name);
            return Err(SettingError::Unknown { nearest: topic_setting.or_else(|| nearest(&name, names())), name });
        };
        outcome.map(|()| None).map_err(|problem| SettingError::Invalid(format!("{name} {problem}")))
    }

    fn set_as_kafka(&mut self, name: &str, meaning: &Meaning, value: &str) -> Result<Option<String>, SettingError> {
        let invalid = |problem: String| SettingError::Invalid(format!("{} {problem}", name.escape_debug()));
        let ours = match *meaning {
            Meaning::Tuning => return Ok(Some(format!("ignoring {name}, which tunes a part that only Kafka has"))),
            Meaning::Refused(advice) => return Err(invalid(format!("does not apply: {advice}"))),
            Meaning::Directories if items(value).count() > 1 => {
                return Err(invalid("must be one directory; to use several disks, join them in one volume".into()));
            }
            Meaning::Directories => vec![("data.dir", value.to_owned())],
            Meaning::Coarser(ours, scale) => match value.trim().parse::<i64>() {
                Ok(number) => vec![(ours, number.saturating_mul(scale).max(-1).to_string())],
                Err(_) => vec![(ours, millis(0, LONG).without_units(value))],
            },
            Meaning::Listeners { client, peer } => {
                let addresses = kafka_names::split_listeners(value).map_err(invalid)?;
                [client, peer].into_iter().zip(addresses).filter_map(|(ours, address)| Some((ours, address?))).collect()
            }
        };
        for (ours, value) in ours {
            self.set(ours, &value).map_err(|error| invalid(format!("sets {ours}, and {error}")))?;
        }
        Ok(None)
    }

    /// Other programs have variables with our prefix too, so an unknown one is at most worth a line in the log.
    fn set_variable(&mut self, name: &str, value: &str) -> Result<Option<String>, SettingError> {
        let variable = format!("{VARIABLE_PREFIX}{}", name.escape_debug());
        if variable == SECRET_VARIABLE {
            self.cluster_secret = Some(Secret::new(value));
            return Ok(None);
        }
        match self.set(name, value) {
            Err(SettingError::Unknown { nearest, .. }) => {
                Ok(nearest.map(|near| format!("ignoring {variable}; did you mean {}?", variable_for(near))))
            }
            outcome => outcome.map_err(|error| SettingError::Invalid(format!("{variable}: {error}"))),
        }
    }
}

/// A setting as the command line offers it.
pub struct Flag {
    pub name: &'static str,
    /// Without the leading dashes.
    pub long: String,
    pub variable: String,
    pub default: &'static str,
    pub help: &'static str,
    /// What to call the value in a usage line. A switch needs none.
    pub placeholder: Option<&'static str>,
    /// Whether it is about where and how the node runs, which a short help should show.
    pub basic: bool,
}

/// A flag for each node setting and each topic default.
pub fn flags() -> impl Iterator<Item = Flag> {
    fn flag<T>(name: &'static str, row: &Row<T>, basic: bool) -> Flag {
        let placeholder = match row.kind {
            Kind::Bool | Kind::Off(_) => None,
            Kind::Listen | Kind::Advertise => Some("HOST:PORT"),
            Kind::Peers => Some("HOST:PORT,..."),
            Kind::Path => Some("PATH"),
            _ => Some("VALUE"),
        };
        let (long, variable) = (name.replace('.', "-"), variable_for(name));
        Flag { name, long, variable, default: row.default, help: row.help(), placeholder, basic }
    }
    let basics = node::ROWS.iter().position(|row| row.name == "log.level");
    let node = node::ROWS.iter().enumerate().map(move |(place, row)| flag(row.name, row, Some(place) <= basics));
    node.chain(topic::ROWS.iter().filter_map(|row| Some(flag(row.node_name?, row, false))))
}

fn names() -> impl Iterator<Item = &'static str> {
    let accepted = kafka_names::NAMES.iter().filter(|(_, meaning)| !matches!(meaning, Meaning::Refused(_)));
    flags().map(|flag| flag.name).chain(accepted.flat_map(|(names, _)| names.iter().copied()))
}

/// The known name that `name` is most likely a slip for.
pub(crate) fn nearest(name: &str, known: impl Iterator<Item = &'static str>) -> Option<&'static str> {
    // Nothing much longer than our names is near one, and comparing it would take long.
    let name = Some(name).filter(|name| name.len() < 100)?;
    let distances = known.map(|known| (strsim::damerau_levenshtein(name, known), known));
    distances.min().filter(|(distance, _)| *distance <= name.len() / 3).map(|(_, known)| known)
}

fn dotted(name: &str) -> String {
    name.trim().to_ascii_lowercase().replace(['-', '_'], ".")
}

fn variable_for(name: &str) -> String {
    format!("{VARIABLE_PREFIX}{}", name.replace('.', "_").to_ascii_uppercase())
}

/// Orders one source so that milliseconds win over minutes, and minutes over hours.
fn finest_last(mut entries: Vec<(String, String)>) -> Vec<(String, String)> {
    entries.sort_by_key(|(name, _)| match kafka_names::meaning(&dotted(name)) {
        Some(Meaning::Coarser(_, scale)) => Reverse(*scale),
        _ => Reverse(1),
    });
    entries
}

/// A file's names and values. A table's name is the start of the names in it, which also covers unquoted dotted keys.
fn file_entries(text: &str) -> Result<Vec<(String, String)>, String> {
    fn flatten(name: String, value: toml::Value, entries: &mut Vec<(String, String)>) {
        match value {
            toml::Value::Table(table) => {
                table.into_iter().for_each(|(key, value)| flatten(format!("{name}.{key}"), value, entries));
            }
            value => entries.push((name, plain(value))),
        }
    }
    fn plain(value: toml::Value) -> String {
        match value {
            toml::Value::String(text) => text,
            toml::Value::Array(items) => Vec::from_iter(items.into_iter().map(plain)).join(","),
            other => other.to_string(),
        }
    }

    let table: toml::Table = text.parse().map_err(|error: toml::de::Error| {
        let before = error.span().and_then(|span| text.get(..span.start)).unwrap_or_default();
        format!("line {} is not valid TOML: {}", before.matches('\n').count() + 1, error.message())
    })?;
    let mut entries = Vec::new();
    table.into_iter().for_each(|(key, value)| flatten(key, value, &mut entries));
    let mut seen = std::collections::BTreeSet::new();
    match entries.iter().find(|(name, _)| !seen.insert(dotted(name))) {
        Some((name, _)) => Err(format!("{} is set twice", quoted(&dotted(name)))),
        None => Ok(entries),
    }
}
