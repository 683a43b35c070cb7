//! Starting and stopping: `sortie serve` with no arguments, health checks, signals and `sortie dev`.

use rustix::process::Signal;
use tempfile::TempDir;

use crate::harness::librdkafka::read_all;
use crate::harness::{Cluster, Ports, Process, Writer, assert_same_by_key, raw, records, sortie, wait_for, wait_until};

/// The address in the command that the process suggests.
fn suggested_address(process: &mut Process) -> String {
    wait_for("a command to try", || {
        assert!(process.is_running(), "{}", process.stdout());
        Some(process.stdout().split_once("kcat -b ")?.1.split_once(' ')?.0.to_owned())
    })
}

#[test]
fn serve_needs_no_arguments_and_keeps_its_data() {
    let dir = TempDir::new().unwrap();
    let start = || {
        let ports = ["SORTIE_LISTEN", "SORTIE_PEER_LISTEN", "SORTIE_HTTP_LISTEN"].map(|name| (name, "127.0.0.1:0"));
        Process::spawn(sortie().arg("serve").current_dir(&dir).envs(ports).env("SORTIE_PORT", "tcp://sortie:9092"))
    };
    let mut node = start();
    let writer = Writer::idempotent(&suggested_address(&mut node));
    writer.send(&records(0..100));
    writer.flush();
    drop(writer);
    node.stop(Signal::INT);
    assert!(dir.path().join("sortie-data").is_dir());

    let mut node = start();
    assert_same_by_key(&read_all(&suggested_address(&mut node)), &records(0..100));
}

#[test]
fn a_node_that_waits_for_its_peers_is_live_but_not_ready_and_stops_cleanly() {
    let mut cluster = Cluster::plan(3);
    let node = &mut cluster.nodes[0];
    node.start();
    node.wait_for_http("/health/live", 200);
    assert!(node.wait_for_http("/health/ready", 503).starts_with("not ready: "));
    wait_until("its peer port", || std::net::TcpStream::connect(&node.peer_address).is_ok());
    node.terminate();
    cluster.start_all();
}

#[test]
fn a_second_signal_cuts_a_handover_short() {
    let mut cluster = Cluster::start(3);
    // With its peers frozen, a handover takes as long as it is allowed to.
    cluster.nodes[1..].iter_mut().for_each(|node| node.process().signal(Signal::STOP));
    let process = cluster.nodes[0].process();
    [Signal::STOP, Signal::TERM, Signal::INT, Signal::CONT].into_iter().for_each(|signal| process.signal(signal));
    assert_eq!(process.wait().code(), Some(1));
    assert!(process.stderr().contains("error: stopped at once by a second signal"));
}

#[test]
fn dev_runs_three_nodes_that_end_with_it() {
    let (ports, dir) = (Ports::claim(), TempDir::new().unwrap());
    let start = || Process::spawn(sortie().args(["dev", "--port", &ports.first.to_string()]).current_dir(&dir));
    let mut dev = start();
    let address = &suggested_address(&mut dev);
    wait_until("three nodes", || raw::metadata(address).brokers.len() == 3);
    let writer = Writer::idempotent(address);
    writer.send(&records(0..100));
    writer.flush();
    dev.stop(Signal::INT);
    assert!(ports.are_free());

    let mut dev = start();
    writer.assert_all_stored(&suggested_address(&mut dev));
    dev.signal(Signal::KILL);
    wait_until("the nodes to end", || ports.are_free());
}

#[test]
fn dev_ends_all_its_nodes_if_one_cannot_start() {
    let (ports, dir) = (Ports::claim(), TempDir::new().unwrap());
    let taken = std::net::TcpListener::bind(ports.address(3)).unwrap();
    let mut dev = Process::spawn(sortie().args(["dev", "--port", &ports.first.to_string()]).current_dir(&dir));
    assert_eq!(dev.wait().code(), Some(1));
    assert!(dev.stdout().contains(&ports.address(3)) && dev.stderr().contains("--port"), "{}", dev.stdout());
    drop(taken);
    wait_until("the ports to be free", || ports.are_free());
}
