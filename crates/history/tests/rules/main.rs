//! Proves the tests: breaks each rule in the table, one at a time, and shows that they notice.
//!
//! A scratch copy of the workspace gets every breach, each behind a test of an environment variable. So one build
//! serves for all of them, and the product's own source holds none.

#![expect(clippy::disallowed_methods, reason = "this edits real files")]

mod scratch;
mod table;

use std::path::Path;
use std::process::Command;

use self::table::RULES;

/// Holds the name of the rule to break.
const SWITCH: &str = "SORTIE_BREAK";
const RANDOM_FAULTS: &str = "random_faults_lose_and_repeat_nothing";
/// How many seeds of random faults get a chance, if no scenario's history shows an anomaly.
const SEEDS: u64 = 40;

pub struct Rule {
    name: &'static str,
    /// Under `crates/`.
    file: &'static str,
    /// Source that occurs once in that file, whatever its spacing. The expression in «» keeps the rule.
    site: &'static str,
    /// What breaks the rule in place of that expression.
    breach: &'static str,
    /// Parts of the names of the scenarios that should notice.
    scenarios: &'static [&'static str],
}

#[test]
fn every_breach_still_has_its_site() {
    RULES.iter().for_each(|rule| _ = scratch::with_breaches(rule.file));
}

#[test]
#[ignore = "builds a copy of the workspace; run it with `cargo break-rules`"]
fn the_tests_notice_every_breach() {
    let only = std::env::var(SWITCH).unwrap_or_default();
    let rules = Vec::from_iter(RULES.iter().filter(|rule| rule.name.starts_with(&only)));
    assert!(!rules.is_empty(), "no rule's name starts with {only:?}");
    let binary = scratch::build();
    let scenarios = Vec::from_iter(rules.iter().flat_map(|rule| rule.scenarios).copied().chain([RANDOM_FAULTS]));
    if let Some(failure) = failure(&binary, "", &scenarios, None) {
        panic!("the tests fail with no rule broken:\n{failure}");
    }

    println!("| Rule | Its scenarios | Random faults |\n|---|---|---|");
    let (mut by_checker, mut unnoticed) = (0, Vec::new());
    for rule in &rules {
        let staged = failure(&binary, rule.name, rule.scenarios, None).map(|output| anomaly_in(&output));
        let mut random = None;
        for seed in (0..SEEDS).filter(|_| !matches!(staged, Some(Some(_)))) {
            let Some(output) = failure(&binary, rule.name, &[RANDOM_FAULTS], Some(seed)) else { continue };
            if random.insert(anomaly_in(&output)).is_some() {
                break;
            }
        }
        let [staged_cell, random_cell] = [&staged, &random].map(|caught| match caught {
            Some(Some(anomaly)) => format!("the checker: `{anomaly}`"),
            Some(None) => "an assertion".into(),
            None => String::new(),
        });
        println!("| {} | {staged_cell} | {random_cell} |", rule.name);
        by_checker += usize::from([&staged, &random].iter().any(|caught| matches!(caught, Some(Some(_)))));
        unnoticed.extend(staged.or(random).is_none().then_some(rule.name));
    }
    println!("{} of {} breaches were noticed, {by_checker} by the checker", rules.len() - unnoticed.len(), rules.len());
    assert!(unnoticed.is_empty(), "nothing notices {unnoticed:?}");
}

/// The output of the tests, if one of them fails with that rule broken.
fn failure(binary: &Path, rule: &str, tests: &[&str], seed: Option<u64>) -> Option<String> {
    if tests.is_empty() {
        return None;
    }
    let mut command = Command::new(binary);
    command
        .args(tests)
        .env(SWITCH, rule)
        .env("RUST_BACKTRACE", "0")
        .env_remove("SORTIE_SOAK")
        .env_remove("SORTIE_SEED");
    let output = command.envs(seed.map(|seed| ("SORTIE_SEED", seed.to_string()))).output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout).into_owned();
    assert!(!text.contains("running 0 tests"), "no scenario is named like {tests:?}");
    (!output.status.success()).then_some(text)
}

fn anomaly_in(output: &str) -> Option<String> {
    let found = output.split_once("the checker found ")?.1.trim_start_matches('[');
    Some(found.chars().take_while(char::is_ascii_alphabetic).collect())
}
