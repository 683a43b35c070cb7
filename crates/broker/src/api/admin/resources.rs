//! The things that have settings, as requests name them, and what the two requests that alter them share.

use std::collections::BTreeSet;

use sortie_cluster::{Alteration, Edit, Items, Target};
use sortie_config::quoted;
use sortie_metadata::Scope;
use sortie_protocol::{ApiError, ErrorCode, StrBytes};

use super::Context;
use super::changes::{deadline, take_effect, tally};

pub(super) const TOPIC: i8 = 2;
pub(super) const BROKER: i8 = 4;
pub(super) const BROKER_LOGGER: i8 = 8;
pub(super) const CLIENT_METRICS: i8 = 16;
pub(super) const GROUP: i8 = 32;

/// Operations on a setting.
pub(super) const SET: i8 = 0;
const DELETE: i8 = 1;
const APPEND: i8 = 2;
const SUBTRACT: i8 = 3;

/// What a request wants done to one resource.
pub(super) struct Wish<'a> {
    pub kind: i8,
    pub name: &'a str,
    /// Each setting's name, operation and value.
    pub edits: Vec<(&'a str, i8, &'a Option<StrBytes>)>,
}

pub(super) fn invalid(message: impl Into<std::borrow::Cow<'static, str>>) -> ApiError {
    ApiError::new(ErrorCode::InvalidRequest, message)
}

/// Only a node knows what it was started with, so clients send what concerns it straight to it.
pub(super) fn check_is_me(cx: &Context, name: &str) -> Result<(), ApiError> {
    let me = cx.broker.me.id;
    if name.parse() == Ok(me.0) { Ok(()) } else { Err(invalid(format!("this is node {me}, not {}", quoted(name)))) }
}

/// One outcome for each wish, once the changes are in force on this node.
pub(super) async fn alter(cx: &Context, wishes: Vec<Wish<'_>>, replaces: bool, validate_only: bool) -> Items<()> {
    let counts = tally(wishes.iter().map(|wish| (wish.kind, wish.name)));
    let alterations = wishes.iter().map(|wish| {
        if counts[&(wish.kind, wish.name)] > 1 {
            return Err(invalid("the request names this resource more than once"));
        }
        Ok(Alteration { edits: edits(wish)?, target: target(cx, wish, replaces)?, replaces })
    });
    let outcomes = cx.broker.cluster.alter_configs(alterations.collect(), validate_only, deadline(cx, 0)).await;
    take_effect(cx).await;
    outcomes
}

fn target(cx: &Context, &Wish { kind, name, .. }: &Wish, replaces: bool) -> Result<Target, ApiError> {
    match kind {
        TOPIC => Ok(Target::Topic(name.to_owned())),
        BROKER if name.is_empty() => Ok(Target::Other(Scope::Cluster)),
        BROKER => check_is_me(cx, name).map(|()| Target::Other(Scope::Node(cx.broker.me.id))),
        GROUP => Ok(Target::Other(Scope::Group(name.to_owned()))),
        BROKER_LOGGER => {
            let code = if replaces { ErrorCode::InvalidRequest } else { ErrorCode::InvalidConfig };
            check_is_me(cx, name)
                .and(Err(ApiError::new(code, "how much a node logs is set at its start, by log.level")))
        }
        CLIENT_METRICS => Err(invalid("Sortie does not collect the metrics of clients")),
        _ => Err(invalid(format!("there is no resource type {kind}"))),
    }
}

fn edits(wish: &Wish) -> Result<Vec<(String, Edit)>, ApiError> {
    let mut seen = BTreeSet::new();
    let edits = wish.edits.iter().map(|&(name, operation, value)| {
        let edit = match (operation, value.as_deref().map(str::to_owned)) {
            _ if !seen.insert(name) => return Err(invalid(format!("{} is named more than once", quoted(name)))),
            (DELETE, _) => Edit::Delete,
            (_, None) => return Err(invalid(format!("{} has no value", quoted(name)))),
            (SET, Some(value)) => Edit::Set(value),
            (APPEND, Some(value)) => Edit::Append(value),
            (SUBTRACT, Some(value)) => Edit::Subtract(value),
            _ => return Err(invalid(format!("there is no operation {operation}"))),
        };
        Ok((name.to_owned(), edit))
    });
    edits.collect()
}
