//! A start that cannot work stops with one line that says what to do.

use std::net::TcpListener;
use std::process::Command;

use crate::harness::{Cluster, Process};

/// Returns the log, whose last line is the refusal.
#[track_caller]
fn assert_refused(command: &mut Command, expected: &[&str]) -> String {
    let mut process = Process::spawn(command);
    assert_eq!(process.wait().code(), Some(1));
    let log = process.stderr();
    let last = log.lines().last().unwrap();
    assert!(last.starts_with("error: ") && expected.iter().all(|words| last.contains(words)), "expected {expected:?}");
    log
}

#[test]
fn a_bad_setting() {
    let cluster = Cluster::plan(1);
    let node = &cluster.nodes[0];
    let file = node.data_dir.with_extension("toml");
    std::fs::write(&file, "num.partitions = 1\nlisten = nowhere\n").unwrap();
    for (arguments, expected) in [
        (["--set", "num.partitons=3"], "did you mean num.partitions?"),
        (["--set", "num.partitions"], "=VALUE"),
        (["--num-partitions", "\x1b[2J\n"], "must be a whole number"),
        (["--config", file.to_str().unwrap()], "line 2"),
        (["--config", "missing.toml"], "missing.toml"),
        (["--cluster-secret-file", "missing.txt"], "missing.txt"),
        (["--cluster-secret-file", "/dev/null"], "secret is empty"),
    ] {
        let log = assert_refused(node.command().args(arguments), &[expected]);
        assert!(!log.trim_end().contains(char::is_control), "{log:?}");
    }
    assert_refused(node.command().env("SORTIE_NUM_PARTITIONS", "0"), &["SORTIE_NUM_PARTITIONS"]);
    assert!(!node.data_dir.exists());
}

#[test]
fn exposure_beyond_loopback_that_was_not_asked_for() {
    let cluster = Cluster::plan(1);
    let command = || cluster.nodes[0].command();
    for flag in ["--listen", "--http-listen"] {
        assert_refused(command().args([flag, "0.0.0.0:0"]), &[flag, "--allow-anonymous"]);
    }
    let arguments = ["--peer-listen", "0.0.0.0:0", "--allow-anonymous"];
    assert_refused(command().env_remove("SORTIE_CLUSTER_SECRET").args(arguments), &["SORTIE_CLUSTER_SECRET"]);
}

#[test]
fn a_taken_port() {
    let cluster = Cluster::plan(1);
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = &taken.local_addr().unwrap().to_string();
    for flag in ["--listen", "--peer-listen", "--http-listen"] {
        assert_refused(cluster.nodes[0].command().args([flag, address]), &[address, flag]);
    }
}

#[test]
fn a_directory_in_use() {
    let mut cluster = Cluster::start(1);
    let node = &mut cluster.nodes[0];
    assert_refused(&mut node.command(), &[node.data_dir.to_str().unwrap(), "--data-dir"]);
    node.wait_until_ready();
}

#[test]
fn another_clusters_directory() {
    let (mut ours, mut theirs) = (Cluster::start(3), Cluster::start(3));
    theirs.kill_all();
    ours.nodes[0].kill();
    assert_refused(ours.nodes[0].command().arg("--data-dir").arg(&theirs.nodes[0].data_dir), &["another cluster"]);
    ours.nodes[0].restart();
}

#[test]
fn a_wrong_secret() {
    let mut cluster = Cluster::start(3);
    let node = &mut cluster.nodes[0];
    node.kill();
    let log = assert_refused(node.command().env("SORTIE_CLUSTER_SECRET", "a wild guess"), &["secret"]);
    assert!(!log.contains("a wild guess"));

    // The right one, from a file as an editor saves it, wins over the variable.
    let file = node.data_dir.with_extension("secret");
    std::fs::write(&file, format!("{}\n", node.secret)).unwrap();
    node.start_as(node.command().env("SORTIE_CLUSTER_SECRET", "a wild guess").arg("--cluster-secret-file").arg(file));
    node.wait_until_ready();
}
