//! More connections than a node has files for.

use std::io::Read;
use std::process::Command;

use crate::harness::librdkafka::create_topic;
use crate::harness::{Cluster, raw};

#[test]
fn idle_connections_leave_files_for_storage_and_health_checks() {
    let mut cluster = Cluster::plan(1);
    let node = &mut cluster.nodes[0];
    let (serve, mut limited) = (node.command(), Command::new("/bin/sh"));
    limited.args(["-c", r#"ulimit -n 200 && exec "$0" "$@""#]).arg(serve.get_program()).args(serve.get_args());
    node.start_as(limited.env_clear());
    node.wait_until_ready();

    let mut flood = Vec::new();
    for address in [&node.http_address, &node.address] {
        flood.extend((0..220).map(|_| raw::connect(address)));
    }
    assert_eq!(flood.pop().unwrap().read(&mut [0]).unwrap(), 0, "the last client is turned away");
    node.wait_until_ready();
    drop(flood);
    create_topic(&node.address, 1, &[]);
    assert!(node.process().stderr().contains("refusing clients beyond 8"));
    node.terminate();
}
