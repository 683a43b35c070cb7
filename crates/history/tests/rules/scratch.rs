//! The copy of the workspace in which rules can be broken.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use crate::table::RULES;
use crate::{Rule, SWITCH};

const WORKSPACE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../..");
const COPIED: [&str; 4] = ["Cargo.lock", "Cargo.toml", "crates", "src"];

/// Builds the scenarios of the copy, in the profile that this program has, and returns their path.
pub fn build() -> PathBuf {
    let program = env::current_exe().unwrap();
    let profile_dir = program.ancestors().nth(2).unwrap();
    let profile = profile_dir.file_name().unwrap().to_str().unwrap().replace("debug", "dev");
    let scratch = profile_dir.join("broken-rules");
    COPIED.iter().for_each(|path| copy(path, &scratch));

    let mut cargo = Command::new(env!("CARGO"));
    cargo.args(["test", "--offline", "-p", "sortie-sim", "--test", "scenarios", "--no-run"]);
    cargo.args(["--profile", &profile]).env("CARGO_TARGET_DIR", profile_dir.parent().unwrap()).current_dir(WORKSPACE);
    cargo.arg("--manifest-path").arg(scratch.join("Cargo.toml"));
    let output = cargo.arg("--message-format=json-render-diagnostics").stderr(Stdio::inherit()).output().unwrap();
    assert!(output.status.success(), "the copy does not build");
    let messages = String::from_utf8(output.stdout).unwrap();
    messages.rsplit_once(r#""executable":""#).unwrap().1.split('"').next().unwrap().into()
}

/// Leaves unchanged files alone, so that the next build is incremental, and removes those that have gone.
fn copy(path: &str, scratch: &Path) {
    let (from, to) = (Path::new(WORKSPACE).join(path), scratch.join(path));
    if from.is_dir() {
        for stale in fs::read_dir(to).into_iter().flatten().flatten().filter(|it| !from.join(it.file_name()).exists()) {
            fs::remove_dir_all(stale.path()).or_else(|_| fs::remove_file(stale.path())).unwrap();
        }
        let names = fs::read_dir(from).unwrap().map(|entry| entry.unwrap().file_name());
        return names.for_each(|name| copy(&format!("{path}/{}", name.display()), scratch));
    }
    let bytes = match path.strip_prefix("crates/").filter(|file| RULES.iter().any(|rule| rule.file == *file)) {
        Some(file) => with_breaches(file).into_bytes(),
        // With another version the copy shares the built libraries, but none of its crates can pass for the real one.
        None if path == "Cargo.toml" => {
            let manifest = fs::read_to_string(from).unwrap();
            let version = format!("\nversion = \"{}", env!("CARGO_PKG_VERSION"));
            assert!(manifest.contains(&version));
            manifest.replace(&version, &format!("{version}+broken")).into_bytes()
        }
        None => fs::read(from).unwrap(),
    };
    if fs::read(&to).ok().as_ref() != Some(&bytes) {
        fs::create_dir_all(to.parent().unwrap()).and_then(|()| fs::write(to, bytes)).unwrap();
    }
}

/// The file's source, with a switch at each of its sites.
pub fn with_breaches(file: &str) -> String {
    let mut source = fs::read_to_string(format!("{WORKSPACE}/crates/{file}")).unwrap_or_default();
    let mut sites = Vec::from_iter(RULES.iter().filter(|it| it.file == file).map(|it| (find(&source, it), it)));
    sites.sort_by_key(|(range, _)| range.start);
    for (range, Rule { name, breach, .. }) in sites.into_iter().rev() {
        let is_broken = format!("std::env::var({SWITCH:?}).is_ok_and(|rule| rule == {name:?})");
        let kept = &source[range.clone()];
        source
            .replace_range(range, &format!("std::convert::identity(if {is_broken} {{ {breach} }} else {{ {kept} }})"));
    }
    source
}

/// Where the marked expression is.
fn find(source: &str, Rule { name, file, site, .. }: &Rule) -> Range<usize> {
    let (places, dense): (Vec<_>, Vec<_>) =
        source.bytes().enumerate().filter(|(_, it)| !it.is_ascii_whitespace()).unzip();
    let parts = Vec::from_iter(site.split(['«', '»']).map(|part| part.split_whitespace().collect::<String>()));
    let wanted = parts.concat();
    let found = Vec::from_iter((0..dense.len()).filter(|&at| dense[at..].starts_with(wanted.as_bytes())));
    let ([at], [before, marked, _]) = (&found[..], &parts[..]) else {
        panic!(
            "crates/{file} has the site of {name:?} {} times; update crates/history/tests/rules/table.rs",
            found.len()
        )
    };
    places[at + before.len()]..places[at + before.len() + marked.len() - 1] + 1
}
