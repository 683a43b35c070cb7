//! Changing settings while the cluster runs, with Kafka's checks and error codes.

use serde::{Deserialize, Serialize};
use sortie_config::{Layers, Overrides, Table, TopicConfig, items, quoted};
use sortie_metadata::{Record, Scope, Topic, TopicSettings};
use sortie_protocol::{ApiError, ErrorCode};

use crate::elections::set_isr;
use crate::{Decision, NewTopic, check_topic_name};

const MAX_BYTES: usize = 4096;
pub(crate) const MAX_GROUPS: usize = 10_000;
/// Committed offsets and transactions must outlast a power cut, and any retention.
const FIXED_FOR_INTERNAL: [&str; 2] = ["cleanup.policy", "flush.messages"];

/// All that is to change in the settings of one thing, together or not at all. Making it twice does no more than once.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Alteration {
    pub target: Target,
    /// The settings that the edits do not name are deleted.
    pub replaces: bool,
    pub edits: Vec<(String, Edit)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Target {
    Topic(String),
    Other(Scope),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Edit {
    Set(String),
    Delete,
    /// Adds items to a list.
    Append(String),
    Subtract(String),
}

pub(crate) fn check_bytes(bytes: usize) -> Result<(), ApiError> {
    if bytes > MAX_BYTES {
        let message = format!("the settings of one topic, node or group may take at most {MAX_BYTES} bytes");
        return Err(ApiError::new(ErrorCode::InvalidConfig, message));
    }
    Ok(())
}

impl Alteration {
    /// What can be refused without asking the controller.
    pub fn check(&self) -> Result<(), ApiError> {
        match &self.target {
            Target::Topic(name) | Target::Other(Scope::Group(name)) if name.is_empty() => {
                return Err(ApiError::new(ErrorCode::InvalidRequest, "a topic or a group must be named"));
            }
            Target::Topic(name) => check_topic_name(name)?,
            Target::Other(Scope::Group(name)) => check_bytes(name.len())?,
            Target::Other(Scope::Cluster | Scope::Node(_)) => {}
        }
        let bytes = self.edits.iter().map(|(name, edit)| match edit {
            Edit::Set(value) | Edit::Append(value) | Edit::Subtract(value) => name.len() + value.len(),
            Edit::Delete => name.len(),
        });
        check_bytes(bytes.sum())
    }

    fn applied_to(&self, old: Option<&Overrides>, table: Table) -> Result<Overrides, ApiError> {
        let mut new = old.filter(|_| !self.replaces).cloned().unwrap_or_default();
        for (name, edit) in &self.edits {
            // As in Kafka, a list that is not set starts from the built-in default, whatever it inherits.
            let list = || match table.list_default(name) {
                Some(default) => Ok(Vec::from_iter(items(new.get(name).map_or(default, String::as_str)))),
                None => Err(ApiError::new(ErrorCode::InvalidConfig, format!("{} is not a list", quoted(name)))),
            };
            let value = match edit {
                Edit::Delete => {
                    new.remove(name);
                    continue;
                }
                Edit::Set(value) => value.clone(),
                Edit::Append(value) => {
                    let mut list = list()?;
                    for item in value.split(',').map(str::trim) {
                        list.extend((!list.contains(&item)).then_some(item));
                    }
                    list.join(",")
                }
                Edit::Subtract(value) => {
                    let mut list = list()?;
                    list.retain(|kept| items(value).all(|item| item != *kept));
                    list.join(",")
                }
            };
            new.insert(name.clone(), value);
        }
        check_bytes(new.iter().map(|(name, value)| name.len() + value.len()).sum())?;
        Ok(new)
    }
}

impl Decision<'_> {
    pub fn alter_configs(&mut self, alteration: &Alteration, validate_only: bool) -> Result<(), ApiError> {
        alteration.check()?;
        match &alteration.target {
            Target::Topic(name) => self.alter_topic(name, alteration, validate_only),
            Target::Other(scope) => self.alter_scope(scope, alteration, validate_only),
        }
    }

    fn alter_topic(&mut self, name: &str, alteration: &Alteration, validate_only: bool) -> Result<(), ApiError> {
        let (image, defaults) = (self.image.clone(), self.topic_defaults());
        let topic = image.topic_named(name);
        let overrides = alteration.applied_to(topic.map(|topic| &topic.overrides), Table::Topic)?;
        defaults.with(&overrides)?;
        let unknown = || ApiError::new(ErrorCode::UnknownTopicOrPartition, format!("there is no topic '{name}'"));
        let topic = topic.ok_or_else(unknown)?;
        if topic.is_internal() {
            let fixed = NewTopic::internal(name).overrides;
            if let Some(key) = FIXED_FOR_INTERNAL.into_iter().find(|&key| overrides.get(key) != fixed.get(key)) {
                return Err(ApiError::new(ErrorCode::InvalidConfig, format!("{name} must keep {key}={}", fixed[key])));
            }
        }
        if !validate_only {
            self.settle(topic, &overrides, &defaults);
        }
        Ok(())
    }

    fn alter_scope(&mut self, scope: &Scope, alteration: &Alteration, validate_only: bool) -> Result<(), ApiError> {
        let configs = self.image.configs();
        let (old, layers) = (configs.of(scope), configs.layers(self.settings, None));
        let table = if matches!(scope, Scope::Group(_)) { Table::Group } else { Table::Node };
        let new = alteration.applied_to(Some(old), table)?;
        match scope {
            Scope::Cluster => Layers { cluster: &new, ..layers }.check()?,
            Scope::Node(_) => Layers { node: &new, ..layers }.check()?,
            Scope::Group(_) if old.is_empty() && !new.is_empty() && configs.groups().len() >= MAX_GROUPS => {
                let message = format!("at most {MAX_GROUPS} groups may have settings; delete those of another first");
                return Err(ApiError::new(ErrorCode::PolicyViolation, message));
            }
            Scope::Group(_) => self.settings.check_group(&new)?,
        }
        if !validate_only && new != *old {
            self.record(Record::SetConfigs(scope.clone(), new));
            if *scope == Scope::Cluster {
                self.settle_topics();
            }
        }
        Ok(())
    }

    /// Brings every topic in line with the defaults. A new controller may have been started with other ones.
    pub fn settle_topics(&mut self) {
        let (image, defaults) = (self.image.clone(), self.topic_defaults());
        image.topics().for_each(|topic| self.settle(topic, &topic.overrides, &defaults));
    }

    fn settle(&mut self, topic: &Topic, overrides: &Overrides, defaults: &TopicConfig) {
        let config = defaults.with_accepted(overrides);
        let (min_insync, syncs) = (config.min_insync_for(topic.partitions[0].replicas.len()), config.syncs());
        if (overrides, min_insync, syncs) == (&topic.overrides, topic.min_insync, topic.syncs) {
            return;
        }
        self.record(Record::SetTopicSettings(
            topic.id,
            TopicSettings { overrides: overrides.clone(), min_insync, syncs },
        ));
        // Under a lower minimum the high watermark may move again, past what the ELR holds (R11). A higher one needs
        // nothing: a leader hears of it no later than of any ISR that it makes too small.
        for (id, _) in topic.partitions_with_ids().filter(|(_, partition)| !partition.elr.is_empty()) {
            self.revise(id, |_, topic, partition| set_isr(topic, partition, partition.isr.clone()));
        }
    }
}
