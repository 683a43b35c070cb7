//! One call: `Request [vVERSION] [@NODE] [--flag[=value]]... item [; item]...`
//!
//! The version is the newest unless given. The node is a number, or `other` for one that the request is not meant
//! for; without it a request goes to its leader or coordinator, or else to each node in turn. An item is some words.
//! In them quotes keep spaces, `a*250` is that many of a letter, and `null` is null.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::str::FromStr;

use sortie_protocol::StrBytes;
use sortie_protocol::messages::TopicName;
use sortie_protocol::wire::Request;

use crate::harness::topic_name;

#[derive(Default)]
pub struct Call {
    pub request: String,
    version: Option<i16>,
    pub node: Option<String>,
    flags: BTreeMap<String, String>,
    pub items: Vec<Vec<String>>,
}

impl Call {
    pub fn parse(line: &str) -> Self {
        let mut is_quoted = false;
        let mut words = line.split(|letter| {
            is_quoted ^= letter == '"';
            letter == ' ' && !is_quoted
        });
        let mut call = Self { request: words.next().unwrap().into(), ..Self::default() };
        let mut item = Vec::new();
        for word in words {
            if let Some(version) = word.strip_prefix('v').and_then(|digits| digits.parse().ok()) {
                call.version = Some(version);
            } else if let Some(node) = word.strip_prefix('@') {
                call.node = Some(node.into());
            } else if let Some(flag) = word.strip_prefix("--") {
                let (name, value) = flag.split_once('=').unwrap_or((flag, ""));
                call.flags.insert(name.into(), expand(value));
            } else if word == ";" {
                call.items.push(std::mem::take(&mut item));
            } else {
                item.push(expand(word));
            }
        }
        call.items.extend(Some(item).filter(|item| !item.is_empty()));
        call
    }

    pub fn version<R: Request>(&self) -> i16 {
        self.version.unwrap_or(R::VERSIONS.max)
    }

    pub fn has(&self, flag: &str) -> bool {
        self.flags.contains_key(flag)
    }

    pub fn flag<T: FromStr<Err: Debug>>(&self, name: &str) -> Option<T> {
        self.flags.get(name).map(|value| number(value))
    }

    /// A flag's values, which commas separate.
    pub fn flags<T: FromStr<Err: Debug>>(&self, name: &str) -> Vec<T> {
        self.flags.get(name).map_or(Vec::new(), |values| numbers(values))
    }

    /// For requests in which a null list stands for everything.
    pub fn unless_all<T>(&self, list: impl Iterator<Item = T>) -> Option<Vec<T>> {
        (!self.has("all")).then(|| list.collect())
    }

    /// Whether an answer that lists everything should show this name. `--only` keeps other files' cases out of it.
    pub fn shows(&self, name: &str) -> bool {
        self.flags.get("only").is_none_or(|prefix| name.starts_with(prefix))
    }

    /// The first word of each item.
    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.items.iter().map(|item| item[0].as_str())
    }

    /// Items of the form `TOPIC PARTITION...`.
    pub fn partitions(&self) -> impl Iterator<Item = (TopicName, Vec<i32>)> {
        self.items.iter().map(|item| (topic_name(&item[0]), item[1..].iter().map(|word| number(word)).collect()))
    }

    /// Items of the form `TOPIC PARTITION=NUMBER...`.
    pub fn positions(&self) -> impl Iterator<Item = (TopicName, Vec<(i32, i64)>)> {
        let position = |(partition, value)| (number(partition), number(value));
        self.items.iter().map(move |item| (topic_name(&item[0]), pairs(&item[1..]).map(position).collect()))
    }
}

fn expand(word: &str) -> String {
    let repeated = word.split_once('*').and_then(|(start, count)| {
        let (start, letter) = start.split_at_checked(start.len().checked_sub(1)?)?;
        Some(format!("{start}{}", letter.repeat(count.parse().ok()?)))
    });
    repeated.unwrap_or_else(|| word.replace('"', ""))
}

pub fn number<T: FromStr<Err: Debug>>(word: &str) -> T {
    word.parse().unwrap_or_else(|error| panic!("{word:?}: {error:?}"))
}

pub fn numbers<T: FromStr<Err: Debug>>(word: &str) -> Vec<T> {
    word.split(',').filter(|item| !item.is_empty()).map(number).collect()
}

/// Words of the form `NAME=VALUE`.
pub fn pairs(words: &[String]) -> impl Iterator<Item = (&str, &str)> {
    words.iter().map(|word| word.split_once('=').unwrap_or_else(|| panic!("{word:?} has no value")))
}

pub fn text(word: &str) -> StrBytes {
    word.to_owned().into()
}

pub fn text_or_null(word: &str) -> Option<StrBytes> {
    (word != "null").then(|| text(word))
}
