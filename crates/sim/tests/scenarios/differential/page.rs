//! Keeps `docs/compatibility.md` true.

use std::collections::BTreeSet;

use sortie_protocol::messages::ApiVersionsRequest;

use super::SETTINGS;
use super::cluster::served;
use super::script::Script;
use crate::harness::{Setup, run};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../../docs/compatibility.md");

fn section(title: &str) -> String {
    let page = std::fs::read_to_string(PAGE).unwrap();
    page.split("\n## ").find(|section| section.starts_with(title)).expect("the page has this section").into()
}

/// One column of the section's table, without its heading.
fn column(title: &str, index: usize) -> Vec<String> {
    let section = section(title);
    let rows = section.lines().filter(|line| line.starts_with('|')).skip(2);
    rows.map(|row| row.split('|').nth(index + 1).unwrap().trim().into()).collect()
}

#[test]
fn the_page_lists_the_differences_that_the_cases_show() {
    let steps = Script::all().into_iter().flat_map(|script| script.steps);
    let shown = BTreeSet::from_iter(steps.flat_map(|step| step.differences));
    assert_eq!(BTreeSet::from_iter(column("Differences", 0)), shown);
}

#[test]
fn the_page_lists_the_requests_that_are_served() {
    let families = column("Requests", 1);
    let listed = BTreeSet::from_iter(families.iter().flat_map(|family| family.split(", ")).map(String::from));
    run(Setup::nodes(1).seeds(1), async |cluster| {
        let response = cluster.nodes[0].connect().await.call_at(0, &ApiVersionsRequest::default()).await.unwrap();
        assert_eq!(listed, served(&response).map(|(name, versions)| format!("{name} {versions}")).collect());
    });
}

#[test]
fn the_page_gives_the_settings_to_record_with() {
    let section = section("Recording");
    assert!(SETTINGS.iter().all(|(name, value)| section.contains(&format!("{name}={value}"))));
}
