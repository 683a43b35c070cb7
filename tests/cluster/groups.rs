//! What every client must be able to do, checked in one place, and librdkafka doing it.

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use rdkafka::ClientContext;
use rdkafka::consumer::{BaseConsumer, Consumer, ConsumerContext, Rebalance};
use rdkafka::error::RDKafkaErrorCode;
use sortie_protocol::batch::Codec;

use crate::harness::librdkafka::{Settings, TOPIC, config, create_topic, ends, observer, record};
use crate::harness::{Cluster, Record, Writer, assert_same_by_key, raw, records, wait_for, wait_until};

const PARTITIONS: i32 = 6;
const PROBE: &str = "probe";

/// A Kafka client with its default settings, except that a new group starts from the earliest offset.
pub trait Client {
    /// Returns once all are acknowledged.
    fn write(&self, bootstrap: &str, codec: &str, records: &[Record]);

    /// A `topic` that starts with `^` is a regular expression.
    fn subscribe(&self, bootstrap: &str, topic: &str, group: &str, settings: Settings) -> Box<dyn Member>;

    fn join(&self, bootstrap: &str, group: &str) -> Box<dyn Member> {
        self.subscribe(bootstrap, TOPIC, group, &[])
    }
}

pub trait Member {
    /// All that it has read since it joined.
    fn read(&mut self) -> Vec<Record>;
    /// Returns all that it read.
    fn leave(self: Box<Self>) -> Vec<Record>;
}

/// On three nodes, `client` writes keyed records with every codec and reads them in a group of three. A second group
/// reads the same records, and the first resumes at its commit.
pub fn check_client(client: &dyn Client) {
    let cluster = Cluster::start(3);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, PARTITIONS, &[]);
    let mut members = [(); 3].map(|()| client.join(bootstrap, "first"));
    wait_until_each_has_a_share(bootstrap, &mut members);

    let written = records(0..5000);
    let codecs = ["none", "gzip", "snappy", "lz4", "zstd"];
    codecs.iter().zip(written.chunks(1000)).for_each(|(codec, records)| client.write(bootstrap, codec, records));
    assert_reads(&mut members, &written);
    // A client that doubts the broker's support for a codec silently does without.
    wait_until("a stored batch of every codec", || {
        let stored = raw::stored_codecs(&cluster.nodes[0].address);
        Codec::ALL.iter().all(|codec| stored.contains(codec))
    });

    wait_until_all_is_committed(bootstrap, "first", &mut members);
    members.into_iter().for_each(|member| _ = member.leave());

    let later = records(5000..5500);
    client.write(bootstrap, "none", &later);
    let [resumed, second] = ["first", "second"].map(|group| client.join(bootstrap, group));
    assert_reads(&mut [resumed], &later);
    assert_reads(&mut [second], &[written, later].concat());
}

/// A rebalance may repeat records, so the real ones wait until a round of probes has reached every member.
fn wait_until_each_has_a_share(bootstrap: &str, members: &mut [Box<dyn Member>]) {
    let writer = Writer::idempotent(bootstrap);
    wait_until("a share for each member", || {
        let round = writer.sent();
        let probes = Vec::from_iter((0..PARTITIONS).map(|index| (PROBE.to_owned(), format!("{round}.{index}"))));
        (0..).zip(&probes).for_each(|(index, probe)| writer.send_one(probe, Some(index), None));
        let readers: BTreeSet<_> = wait_for("a round of probes", || {
            let read = Vec::from_iter(members.iter_mut().map(|member| member.read()));
            probes.iter().map(|probe| read.iter().position(|records| records.contains(probe))).collect()
        });
        readers.len() == members.len()
    });
}

pub fn wait_until_all_is_committed(bootstrap: &str, group: &str, members: &mut [Box<dyn Member>]) {
    let observer = observer(bootstrap, group);
    let ends = ends(&observer);
    wait_until("the group's commit", || {
        members.iter_mut().for_each(|member| _ = member.read());
        let committed = observer.committed_offsets(ends.clone(), Duration::from_secs(5));
        committed.is_ok_and(|committed| committed.to_topic_map() == ends.to_topic_map())
    });
}

#[track_caller]
pub fn assert_reads(members: &mut [Box<dyn Member>], expected: &[Record]) {
    let read = wait_for(&format!("{} records", expected.len()), || {
        let read = members.iter_mut().flat_map(|member| member.read()).filter(|(key, _)| key != PROBE);
        Some(Vec::from_iter(read)).filter(|read| read.len() >= expected.len())
    });
    assert_same_by_key(&read, expected);
}

pub struct Librdkafka;

impl Client for Librdkafka {
    fn write(&self, bootstrap: &str, codec: &str, records: &[Record]) {
        let writer = Writer::new(bootstrap, &[("compression.codec", codec)]);
        writer.send(records);
        writer.flush();
    }

    fn subscribe(&self, bootstrap: &str, topic: &str, group: &str, settings: Settings) -> Box<dyn Member> {
        Box::new((subscriber(bootstrap, topic, group, settings), Vec::new()))
    }
}

pub fn subscriber(bootstrap: &str, topic: &str, group: &str, settings: Settings) -> BaseConsumer {
    let consumer: BaseConsumer =
        config(bootstrap, settings).set("group.id", group).set("auto.offset.reset", "earliest").create().unwrap();
    consumer.subscribe(&[topic]).unwrap();
    consumer
}

impl Member for (BaseConsumer, Vec<Record>) {
    fn read(&mut self) -> Vec<Record> {
        let (consumer, read) = self;
        read.extend(std::iter::from_fn(|| consumer.poll(Duration::ZERO)).flatten().map(|message| record(&message)));
        read.clone()
    }

    fn leave(self: Box<Self>) -> Vec<Record> {
        self.1
    }
}

#[test]
fn librdkafka_writes_every_codec_and_reads_in_groups() {
    check_client(&Librdkafka);
}

#[derive(Default)]
struct Rebalances(AtomicUsize);

impl ClientContext for Rebalances {}

impl ConsumerContext for Rebalances {
    fn pre_rebalance(&self, _: &BaseConsumer<Self>, _: &Rebalance<'_>) {
        self.0.fetch_add(1, Ordering::Relaxed);
    }
}

#[test]
fn a_static_member_returns_without_a_rebalance_and_fences_its_former_self() {
    let cluster = Cluster::start(1);
    let bootstrap = &cluster.bootstrap();
    create_topic(bootstrap, PARTITIONS, &[]);
    let join = |instance| {
        let settings = [("group.id", "static"), ("group.instance.id", instance), ("heartbeat.interval.ms", "100")];
        let consumer: BaseConsumer<_> =
            config(bootstrap, &settings).create_with_context(Rebalances::default()).unwrap();
        consumer.subscribe(&[TOPIC]).unwrap();
        consumer
    };
    let share = |consumer: &BaseConsumer<_>| {
        _ = consumer.poll(Duration::ZERO);
        BTreeSet::from_iter(consumer.assignment().unwrap().elements().iter().map(|element| element.partition()))
    };

    let (steady, restarted) = (join("steady"), join("restarted"));
    wait_until("an even split", || [share(&steady).len(), share(&restarted).len()] == [3, 3]);
    let (before, rebalances) = (share(&restarted), steady.context().0.load(Ordering::Relaxed));
    drop(restarted);

    let restarted = join("restarted");
    wait_until("the same share", || share(&steady).len() == 3 && share(&restarted) == before);
    let double = join("restarted");
    wait_until("the same share again", || share(&steady).len() == 3 && share(&double) == before);
    let fenced = wait_for("the older of the two to fail", || {
        _ = restarted.poll(Duration::ZERO);
        restarted.client().fatal_error()
    });
    assert_eq!(fenced.0, RDKafkaErrorCode::FencedInstanceId);
    assert_eq!(steady.context().0.load(Ordering::Relaxed), rebalances);
}
