//! The files in `cases/`. They run in the order of their names, on one cluster.
//!
//! ```text
//! # A comment.
//! wrong CreateTopics a remote.storage.enable=yes     the kind of case, then a call
//!     | a: InvalidConfig (explained)                 Kafka's answer, which only the recorder writes
//!     ~ tiering                                      the differences in docs/compatibility.md that show here
//!     - a: ...                                       a line that Sortie does not give
//!     + a: ...                                       a line that only Sortie gives
//! ```

use std::fmt::Write;
use std::fs;
use std::path::PathBuf;

use super::answer::{Answer, Line};
use super::call::Call;

const CASES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/scenarios/differential/cases");
const KINDS: [(&str, Kind); 5] = [
    ("setup", Kind::Setup),
    ("plain", Kind::Plain),
    ("wrong", Kind::Wrong),
    ("again", Kind::Again),
    ("edge", Kind::Edge),
];

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    /// Compared like any other, but not counted as a case.
    Setup,
    Plain,
    /// Has a mistake in it.
    Wrong,
    /// Repeats an earlier call, or an item within itself.
    Again,
    /// Has a value at a boundary.
    Edge,
}

pub struct Script {
    path: PathBuf,
    pub steps: Vec<Step>,
}

pub struct Step {
    comments: String,
    pub line: usize,
    pub kind: Kind,
    heading: String,
    pub call: Call,
    pub kafka: Answer,
    pub differences: Vec<String>,
    only_kafka: Answer,
    only_sortie: Answer,
}

impl Script {
    pub fn all() -> Vec<Self> {
        let mut paths = Vec::from_iter(fs::read_dir(CASES).unwrap().map(|entry| entry.unwrap().path()));
        paths.sort();
        paths.into_iter().map(|path| Self { steps: parse(&fs::read_to_string(&path).unwrap()), path }).collect()
    }

    pub fn name(&self) -> impl std::fmt::Display {
        self.path.file_name().unwrap().display()
    }

    #[expect(clippy::disallowed_methods, reason = "tests are not on the server's path")]
    pub fn save(&self) {
        let mut text = String::new();
        for step in &self.steps {
            writeln!(text, "{}{}", step.comments, step.heading).unwrap();
            text += &marked('|', &step.kafka);
            step.differences.iter().for_each(|name| writeln!(text, "    ~ {name}").unwrap());
            text += &(marked('-', &step.only_kafka) + &marked('+', &step.only_sortie));
        }
        fs::write(&self.path, text).unwrap();
    }
}

fn marked(mark: char, answer: &Answer) -> String {
    answer.lines().map(|line| format!("    {mark} {line}\n")).collect()
}

fn parse(text: &str) -> Vec<Step> {
    let (mut steps, mut comments) = (Vec::<Step>::new(), String::new());
    for (number, line) in (1..).zip(text.lines()) {
        if line.is_empty() || line.starts_with('#') {
            writeln!(comments, "{line}").unwrap();
            continue;
        }
        match (line.trim_start().split_once(' '), steps.last_mut()) {
            (Some(("|", rest)), Some(step)) => step.kafka.push(Line::parse(rest)),
            (Some(("~", rest)), Some(step)) => step.differences.push(rest.into()),
            (Some(("-", rest)), Some(step)) => step.only_kafka.push(Line::parse(rest)),
            (Some(("+", rest)), Some(step)) => step.only_sortie.push(Line::parse(rest)),
            (words, _) => {
                let known = words.and_then(|(kind, call)| Some((KINDS.iter().find(|it| it.0 == kind)?.1, call)));
                let (kind, call) = known.unwrap_or_else(|| panic!("line {number} is of no known kind: {line}"));
                steps.push(Step {
                    comments: std::mem::take(&mut comments),
                    line: number,
                    kind,
                    heading: line.into(),
                    call: Call::parse(call),
                    kafka: Answer::default(),
                    differences: Vec::new(),
                    only_kafka: Answer::default(),
                    only_sortie: Answer::default(),
                });
            }
        }
    }
    steps
}

impl Step {
    pub fn heading(&self) -> &str {
        &self.heading
    }

    /// What is wrong, unless Sortie's answer differs from Kafka's in exactly the lines that are listed.
    pub fn complaint(&self, sortie: &Answer) -> Option<String> {
        let (missing, extra) = self.kafka.compare(sortie);
        let agrees = missing.is_empty() && extra.is_empty();
        let is_as_listed = self.only_kafka.is_met_by(&missing) && self.only_sortie.is_met_by(&extra);
        if is_as_listed && agrees == self.differences.is_empty() {
            return None;
        }
        let mut text = format!("{}\n{}", self.heading, marked('-', &missing));
        extra.lines().for_each(|line| writeln!(text, "    + {line:#}").unwrap());
        if agrees {
            text += "    a difference is listed, but the answers agree\n";
        }
        Some(text)
    }
}

#[test]
fn a_difference_must_be_named_and_be_exactly_as_listed() {
    let passes = |listed: &str, sortie: &str| {
        let mut answer = Answer::default();
        answer.say(sortie);
        parse(&format!("plain ListGroups\n| a\n{listed}"))[0].complaint(&answer).is_none()
    };
    let listed = "~ name\n- a\n+ b";
    assert!(passes("", "a") && passes(listed, "b"));
    assert!(!passes("", "b") && !passes("- a\n+ b", "b") && !passes(listed, "c"));
    assert!(!passes(listed, "a") && !passes("~ name", "a"));
}
