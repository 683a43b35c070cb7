//! What a cluster answered, as lines that leave out all that may differ between two correct clusters.

use std::fmt::{self, Display};

use sortie_protocol::messages::BrokerId;
use sortie_protocol::{ErrorCode, StrBytes};

/// Ends a line whose error came with a message. The wording is not compared.
const EXPLAINED: &str = " (explained)";

/// Lines in no order, since clients match items by name. Where order matters, the lines are numbered.
#[derive(Clone, Debug, Default)]
pub struct Answer(Vec<Line>);

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Line {
    text: String,
    message: Option<String>,
}

impl Answer {
    pub fn push(&mut self, line: Line) {
        self.0.insert(self.0.partition_point(|earlier| *earlier <= line), line);
    }

    pub fn say(&mut self, text: impl Display) {
        self.push(Line { text: text.to_string().trim_end().into(), message: None });
    }

    /// How one item of a request fared.
    pub fn outcome(&mut self, item: impl Display, code: i16, message: &Option<StrBytes>) {
        let message = message.as_ref().filter(|message| code != 0 && !message.is_empty()).map(StrBytes::to_string);
        self.push(Line { text: format!("{item}: {}", verdict(code)), message });
    }

    pub fn lines(&self) -> impl Iterator<Item = &Line> {
        self.0.iter()
    }

    pub fn has_success(&self) -> bool {
        self.0.iter().any(|line| line.text.ends_with(": ok"))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// The lines that only this answer has, and those that only `other` has. It may explain more than this one does.
    pub fn compare(&self, other: &Self) -> (Self, Self) {
        let (mut missing, mut extra) = (Self::default(), other.clone());
        for line in &self.0 {
            let matches = |it: &Line| it.text == line.text && (it.message.is_some() || line.message.is_none());
            match extra.0.iter().position(matches) {
                Some(index) => _ = extra.0.remove(index),
                None => missing.push(line.clone()),
            }
        }
        (missing, extra)
    }

    pub fn is_met_by(&self, other: &Self) -> bool {
        let (missing, extra) = self.compare(other);
        missing.is_empty() && extra.is_empty()
    }
}

impl Line {
    pub fn parse(line: &str) -> Self {
        let text = line.strip_suffix(EXPLAINED);
        Self { text: text.unwrap_or(line).into(), message: text.map(|_| String::new()) }
    }
}

/// The alternate form has the message too.
impl Display for Line {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match &self.message {
            Some(message) if f.alternate() && !message.is_empty() => write!(f, "{}{EXPLAINED} {message:?}", self.text),
            Some(_) => write!(f, "{}{EXPLAINED}", self.text),
            None => f.write_str(&self.text),
        }
    }
}

pub fn verdict(code: i16) -> String {
    ErrorCode::try_from_code(code).map_or("ok".into(), |code| format!("{code:?}"))
}

/// A name or a value as a call would spell it.
pub fn word(text: &str) -> String {
    match text.chars().next() {
        Some(first) if text.len() > 40 && text.chars().all(|it| it == first) => format!("{first}*{}", text.len()),
        Some(_) if !text.contains(' ') => text.into(),
        _ => format!("\"{text}\""),
    }
}

pub fn nullable(text: Option<&str>) -> String {
    text.map_or("null".into(), word)
}

pub fn list(items: impl IntoIterator<Item = impl Display>) -> String {
    format!("[{}]", Vec::from_iter(items.into_iter().map(|item| item.to_string())).join(" "))
}

/// Topics with their partitions, in order.
pub fn partitions<'a>(topics: impl IntoIterator<Item = (impl AsRef<str>, &'a Vec<i32>)>) -> String {
    let mut topics = Vec::from_iter(topics.into_iter().map(|(topic, indexes)| {
        let mut indexes = indexes.clone();
        indexes.sort();
        format!("{}:{}", word(topic.as_ref()), Vec::from_iter(indexes.iter().map(i32::to_string)).join(","))
    }));
    topics.sort();
    list(topics)
}

pub fn node_set(ids: impl IntoIterator<Item = BrokerId>) -> String {
    let mut ids = Vec::from_iter(ids.into_iter().map(|id| id.0));
    ids.sort();
    list(ids)
}

/// For a number that has no right value, but may be unknown.
pub fn known(number: i64) -> &'static str {
    if number >= 0 { "known" } else { "unknown" }
}

#[test]
fn an_error_needs_a_message_only_where_kafka_gave_one() {
    let answer = |lines: &[&str]| Answer(lines.iter().map(|line| Line::parse(line)).collect());
    let (bare, explained) = (answer(&["a: InvalidConfig"]), answer(&["a: InvalidConfig (explained)"]));
    assert!(bare.is_met_by(&explained) && !explained.is_met_by(&bare));
    let twice = answer(&["a: InvalidConfig", "a: InvalidConfig"]);
    assert!(!bare.is_met_by(&twice) && !twice.is_met_by(&bare));
}
