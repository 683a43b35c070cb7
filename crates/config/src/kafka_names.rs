//! Kafka's broker settings that have no row of their own: other spellings of ours, tuning that means nothing here, and
//! advice for the rest.

use crate::kind::{items, quoted};

pub(crate) enum Meaning {
    /// Ours in a coarser unit of this many milliseconds. As in Kafka, the finest unit given wins.
    Coarser(&'static str, i64),
    /// Ours, if it lists only one.
    Directories,
    /// A list of named listeners, which sets our client address and our peer address.
    Listeners { client: &'static str, peer: &'static str },
    /// It could change only Kafka's speed.
    Tuning,
    /// Stops the start, with this advice.
    Refused(&'static str),
}

const MINUTE: i64 = 60_000;
const HOUR: i64 = 60 * MINUTE;

/// A name that ends in a dot stands for all that begin with it. The first match counts.
pub(crate) static NAMES: &[(&[&str], Meaning)] = &[
    (&["log.dirs", "log.dir"], Meaning::Directories),
    (&["listeners"], Meaning::Listeners { client: "listen", peer: "peer.listen" }),
    (&["advertised.listeners"], Meaning::Listeners { client: "advertise", peer: "peer.advertise" }),
    (&["log.retention.minutes"], Meaning::Coarser("log.retention.ms", MINUTE)),
    (&["log.retention.hours"], Meaning::Coarser("log.retention.ms", HOUR)),
    (&["log.roll.hours"], Meaning::Coarser("log.roll.ms", HOUR)),
    (&["log.roll.jitter.hours"], Meaning::Coarser("log.roll.jitter.ms", HOUR)),
    (TUNING, Meaning::Tuning),
    (&["node.id", "broker.id"], Meaning::Refused("the cluster gives each node its id, so leave it out")),
    (
        &["process.roles", "controller.listener.names", "inter.broker.listener.name"],
        Meaning::Refused("every node has every role, and nodes talk on peer.listen, so leave it out"),
    ),
    (
        &["controller.quorum.voters", "controller.quorum.bootstrap.servers", "zookeeper."],
        Meaning::Refused("list the nodes' peer addresses in peers"),
    ),
    (&["queued.max.request.bytes"], Meaning::Refused("requests get an eighth of inflight.memory.bytes, so set that")),
    (&["metadata.log.dir"], Meaning::Refused("metadata is kept in data.dir")),
    (
        &["offsets.topic.replication.factor", "transaction.state.log.replication.factor"],
        Meaning::Refused("an internal topic gets at least three replicas, or as many as fit, so leave it out"),
    ),
    (
        &["transaction.state.log.min.isr"],
        Meaning::Refused("an internal topic follows min.insync.replicas, so set that"),
    ),
    (
        &["transaction.partition.verification.enable"],
        Meaning::Refused("every transaction is verified, so leave it out"),
    ),
    (
        &["ssl.", "sasl.", "security.", "listener.", "authorizer.", "super.users"],
        Meaning::Refused("Sortie has no TLS, logins or ACLs, and one plaintext listener for clients"),
    ),
    (&["transaction.two.phase.commit.enable"], Meaning::Refused("Sortie has no two-phase commit, so leave it out")),
    (&["remote.log."], Meaning::Refused("Sortie has no tiered storage, so leave it out")),
];

const TUNING: &[&str] = &[
    "add.partitions.to.txn.retry.backoff.max.ms",
    "add.partitions.to.txn.retry.backoff.ms",
    "background.threads",
    "fetch.purgatory.purge.interval.requests",
    "group.consumer.assignor.offload.enable",
    "group.consumer.regex.refresh.interval.ms",
    "group.coordinator.append.linger.ms",
    "group.coordinator.threads",
    "log.cleaner.io.buffer.load.factor",
    "log.cleaner.io.buffer.size",
    "log.cleaner.threads",
    "log.flush.offset.checkpoint.interval.ms",
    "log.flush.scheduler.interval.ms",
    "log.flush.start.offset.checkpoint.interval.ms",
    "max.incremental.fetch.session.cache.slots",
    "num.io.threads",
    "num.recovery.threads.per.data.dir",
    "num.replica.alter.log.dirs.threads",
    "num.replica.fetchers",
    "offsets.load.buffer.size",
    "offsets.topic.segment.bytes",
    "producer.purgatory.purge.interval.requests",
    "queued.max.requests",
    "replica.fetch.backoff.ms",
    "replica.fetch.max.bytes",
    "replica.fetch.min.bytes",
    "replica.fetch.response.max.bytes",
    "replica.fetch.wait.max.ms",
    "replica.high.watermark.checkpoint.interval.ms",
    "replica.socket.receive.buffer.bytes",
    "replica.socket.timeout.ms",
    "socket.listen.backlog.size",
    "socket.receive.buffer.bytes",
    "socket.send.buffer.bytes",
    "transaction.abort.timed.out.transaction.cleanup.interval.ms",
    "transaction.state.log.load.buffer.size",
    "transaction.state.log.segment.bytes",
];

pub(crate) fn meaning(name: &str) -> Option<&'static Meaning> {
    let matches = |known: &&str| name == *known || (known.ends_with('.') && name.starts_with(known));
    NAMES.iter().find(|(names, _)| names.iter().any(matches)).map(|(_, meaning)| meaning)
}

/// The client's and the peers' address in a list such as `PLAINTEXT://:9092,CONTROLLER://:9093`.
pub(crate) fn split_listeners(list: &str) -> Result<[Option<String>; 2], String> {
    let [mut client, mut peer] = [None, None];
    for listener in items(list) {
        let (name, address) = listener.split_once("://").unwrap_or(("PLAINTEXT", listener));
        let name = name.to_ascii_uppercase();
        if name.contains("SSL") || name.contains("SASL") {
            return Err(format!("cannot include {}: Sortie has no TLS or logins", quoted(listener)));
        }
        let address = if address.starts_with(':') { format!("0.0.0.0{address}") } else { address.to_owned() };
        if (if name == "CONTROLLER" { &mut peer } else { &mut client }).replace(address).is_some() {
            return Err("may have one listener for clients, and one named CONTROLLER for the other nodes".into());
        }
    }
    Ok([client, peer])
}
