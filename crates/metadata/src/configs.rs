//! The settings that admin clients have given to the cluster, to nodes and to groups. A topic holds its own.

use std::sync::Arc;

use imbl::OrdMap;
use serde::{Deserialize, Serialize};
use sortie_config::{GroupConfig, Layers, Overrides, Settings};
use sortie_protocol::BrokerId;

static NONE: Overrides = Overrides::new();

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// Every node.
    Cluster,
    Node(BrokerId),
    Group(String),
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Configs {
    cluster: Arc<Overrides>,
    #[serde(deserialize_with = "crate::check::map")]
    nodes: OrdMap<BrokerId, Arc<Overrides>>,
    #[serde(deserialize_with = "crate::check::map")]
    groups: OrdMap<String, Arc<Overrides>>,
}

impl Configs {
    pub fn of(&self, scope: &Scope) -> &Overrides {
        match scope {
            Scope::Cluster => &self.cluster,
            Scope::Node(id) => self.nodes.get(id).map_or(&NONE, Arc::as_ref),
            Scope::Group(name) => self.groups.get(name).map_or(&NONE, Arc::as_ref),
        }
    }

    /// What stacks on the settings that a node `started` with. With no node, only what holds for all.
    pub fn layers<'a>(&'a self, started: &'a Settings, node: Option<BrokerId>) -> Layers<'a> {
        Layers { started, cluster: &self.cluster, node: node.map_or(&NONE, |id| self.of(&Scope::Node(id))) }
    }

    /// The settings in force for a group.
    pub fn group(&self, name: &str) -> GroupConfig {
        let overrides = self.groups.get(name).map_or(&NONE, Arc::as_ref);
        GroupConfig::with(overrides).expect("the controller accepted these settings")
    }

    /// The groups that have settings of their own, in order.
    pub fn groups(&self) -> impl ExactSizeIterator<Item = &str> {
        self.groups.keys().map(String::as_str)
    }

    pub(crate) fn scopes(&self) -> impl Iterator<Item = Scope> {
        let (nodes, groups) =
            (self.nodes.keys().copied().map(Scope::Node), self.groups.keys().cloned().map(Scope::Group));
        [Scope::Cluster].into_iter().chain(nodes).chain(groups)
    }

    pub(crate) fn has_topic_defaults_of(&self, other: &Self) -> bool {
        self.cluster == other.cluster && self.nodes == other.nodes
    }

    pub(crate) fn set(&mut self, scope: &Scope, overrides: &Overrides) {
        let shared = Arc::new(overrides.clone());
        match scope {
            Scope::Cluster => self.cluster = shared,
            Scope::Node(id) if overrides.is_empty() => _ = self.nodes.remove(id),
            Scope::Node(id) => _ = self.nodes.insert(*id, shared),
            Scope::Group(name) if overrides.is_empty() => _ = self.groups.remove(name),
            Scope::Group(name) => _ = self.groups.insert(name.clone(), shared),
        }
    }
}
