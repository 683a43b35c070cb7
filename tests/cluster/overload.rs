//! Thousands of bad clients at once, against a node with the memory of a small container.

use std::io::{ErrorKind, Read, Write};
use std::net::{SocketAddr, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::{AddressFamily, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sortie_protocol::batch::Codec;
use sortie_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::metadata_request::MetadataRequestTopic;
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::*;
use sortie_protocol::wire::{self, Request};

use crate::bad_input::{batch, bomb, peak_memory};
use crate::harness::librdkafka::create_topic;
use crate::harness::raw::{self, framed};
use crate::harness::{Cluster, Load, wait_until};

const CONTAINER: usize = 512 << 20;
const CONNECTIONS: usize = 5000;
const PARTITIONS: i32 = 8;
const BATCH: usize = 900_000;

#[test]
#[ignore = "it opens 5,000 connections, and needs a limit of 11,000 open files"]
fn a_small_node_serves_a_good_client_among_five_thousand_bad_ones() {
    let Rlimit { maximum, .. } = getrlimit(Resource::Nofile);
    assert!(maximum.is_none_or(|limit| limit >= 11_000), "the hard limit on open files is only {maximum:?}");
    setrlimit(Resource::Nofile, Rlimit { current: Some(11_000), maximum }).unwrap();
    let mut cluster = Cluster::plan(1);
    let (address, node) = (&cluster.bootstrap(), &mut cluster.nodes[0]);
    // What the default comes to in such a container.
    node.start_as(node.command().args(["--set", &format!("inflight.memory.bytes={}", CONTAINER / 2)]));
    node.wait_until_ready();
    create_topic(address, 1, &[]);
    create_bulk(address);
    let load = Load::start(address);

    let kinds = kinds();
    let mut order = Vec::from_iter(kinds.iter().flat_map(|kind| (0..kind.count).map(move |nth| (kind, nth))));
    assert_eq!(order.len(), CONNECTIONS);
    order.sort_by_key(|(kind, nth)| nth * CONNECTIONS / kind.count);
    let mut clients = Vec::new();
    // Five waves arrive, and then they all stay for as long again.
    for wave in order.chunks(CONNECTIONS / 5).chain([&[][..]; 5]) {
        clients.extend(wave.iter().map(|(kind, _)| Client::connect(address.parse().unwrap(), kind)));
        std::thread::scope(|scope| {
            let good = scope.spawn(|| {
                let began = Instant::now();
                load.assert_progress();
                let small = began.elapsed();
                let offset = write(address, 0);
                let written = began.elapsed();
                read(address, offset);
                let (write, read) = (written - small, began.elapsed() - written);
                println!("100 small records: {small:.1?}; a large batch written: {write:.1?}, and read: {read:.1?}");
            });
            for _ in (0..).take_while(|&round| round < 20 || !good.is_finished()) {
                clients.iter_mut().for_each(Client::step);
                std::thread::sleep(Duration::from_millis(100));
            }
        });
    }
    load.assert_all_stored(address);

    if let Some(peak) = peak_memory(node.process().id()) {
        println!("peak resident memory: {} MiB", peak >> 20);
        assert!(peak < CONTAINER);
    }
}

struct Kind {
    count: usize,
    /// All that it sends.
    script: Vec<u8>,
    /// How much it reads at each step.
    reads: usize,
}

fn kinds() -> Vec<Kind> {
    let part_of = |size: usize, sent: usize| [&(size as u32).to_be_bytes()[..], &vec![0; sent]].concat();
    let old = frame(12, &fetch(0..PARTITIONS, 0));
    let recent = frame(12, &fetch(PARTITIONS - 1..PARTITIONS, 1));
    let endless = frame(12, &fetch(0..PARTITIONS, 7).with_min_bytes(i32::MAX).with_max_wait_ms(i32::MAX));
    let unknown = |nth| MetadataRequestTopic::default().with_name(Some(TopicName(format!("{nth:0200}").into())));
    let metadata = MetadataRequest::default().with_topics(Some((0..300).map(unknown).collect()));
    let kinds = [
        // Silent, and idle after one request.
        (1000, Vec::new(), 0),
        (600, frame(0, &ApiVersionsRequest::default()), 4096),
        // Half-sent requests.
        (500, part_of(60 << 20, 8), 0),
        (1000, part_of(1 << 20, 64 << 10), 0),
        (20, part_of(60 << 20, 50 << 20), 0),
        // They never read.
        (300, old.repeat(20), 0),
        (400, recent.repeat(20), 0),
        (100, frame(9, &metadata.with_allow_auto_topic_creation(false)).repeat(10), 0),
        (100, frame(9, &produce(0..1000, None)).repeat(50), 0),
        // They read slowly.
        (200, old.repeat(20), 2048),
        (250, recent.repeat(20), 2048),
        // They wait for ever, alone or with a large request behind.
        (400, endless.clone(), 0),
        (100, [endless, part_of(30 << 20, 30 << 20)].concat(), 0),
        // They ask for much work.
        (10, frame(12, &fetch(0..100_000, 0).with_session_epoch(0)), 1 << 20),
        (10, frame(9, &produce(0..100_000, None)), 0),
        (10, frame(9, &produce(0..PARTITIONS, Some(bomb()))), 4096),
    ];
    kinds.map(|(count, script, reads)| Kind { count, script, reads }).into()
}

struct Client<'a> {
    /// Until the node closes it.
    stream: Option<TcpStream>,
    unsent: &'a [u8],
    reads: usize,
}

impl<'a> Client<'a> {
    fn connect(address: SocketAddr, kind: &'a Kind) -> Self {
        // Small buffers spare the machine, and leave the node holding what the kernel would take off its hands.
        let socket = rustix::net::socket(AddressFamily::INET, SocketType::STREAM, None).unwrap();
        sockopt::set_socket_recv_buffer_size(&socket, 4096.max(kind.reads)).unwrap();
        sockopt::set_socket_send_buffer_size(&socket, (kind.script.len() / 16).clamp(4096, 1 << 20)).unwrap();
        rustix::net::connect(&socket, &address).unwrap();
        let stream = TcpStream::from(socket);
        stream.set_nonblocking(true).unwrap();
        Self { stream: Some(stream), unsent: &kind.script, reads: kind.reads }
    }

    fn step(&mut self) {
        let Some(stream) = &mut self.stream else { return };
        let mut outcome = Ok(());
        while outcome.is_ok() && !self.unsent.is_empty() {
            outcome = stream.write(self.unsent).map(|sent| self.unsent = &self.unsent[sent..]);
        }
        if self.reads > 0 {
            outcome = stream.read(&mut vec![0; self.reads]).map(drop);
        }
        if outcome.is_err_and(|error| error.kind() != ErrorKind::WouldBlock) {
            self.stream = None;
        }
    }
}

/// Twice as much as the tails hold, so that the first partitions are on disk and the last is in memory.
fn create_bulk(address: &str) {
    let keep = CreatableTopicConfig::default().with_name("retention.ms".into()).with_value(Some("-1".into()));
    let topic = CreatableTopic::default().with_name(bulk()).with_num_partitions(PARTITIONS).with_replication_factor(1);
    let topics = vec![topic.with_configs(vec![keep])];
    let request = CreateTopicsRequest::default().with_timeout_ms(60_000).with_topics(topics);
    assert_eq!(raw::call(address, 7, &request).topics[0].error_code, 0);
    for index in (0..PARTITIONS).flat_map(|index| [index; 8]) {
        write(address, index);
    }
}

/// On a new connection, which has nothing to show that it is good.
fn write(address: &str, index: i32) -> i64 {
    let response = raw::call(address, 9, &produce(index..index + 1, Some(batch(Codec::None, &vec![7; BATCH]))));
    let result = &response.responses[0].partition_responses[0];
    assert_eq!(result.error_code, 0, "{:?}", result.error_message);
    result.base_offset
}

fn read(address: &str, offset: i64) {
    let request = fetch(0..1, offset).with_min_bytes(1).with_max_wait_ms(500);
    wait_until("the batch to be read", || {
        let response = raw::call(address, 12, &request);
        response.responses[0].partitions[0].records.as_ref().is_some_and(|records| records.len() > BATCH)
    });
}

fn bulk() -> TopicName {
    TopicName("bulk".into())
}

fn produce(indexes: std::ops::Range<i32>, batch: Option<Vec<u8>>) -> ProduceRequest {
    let data = PartitionProduceData::default().with_records(batch.map(Into::into));
    let data = indexes.map(|index| data.clone().with_index(index)).collect();
    let topic = TopicProduceData::default().with_name(bulk()).with_partition_data(data);
    ProduceRequest::default().with_acks(-1).with_timeout_ms(60_000).with_topic_data(vec![topic])
}

fn fetch(indexes: std::ops::Range<i32>, offset: i64) -> FetchRequest {
    let from = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(8 << 20);
    let partitions = indexes.map(|index| from.clone().with_partition(index)).collect();
    FetchRequest::default().with_topics(vec![FetchTopic::default().with_topic(bulk()).with_partitions(partitions)])
}

fn frame<R: Request>(version: i16, request: &R) -> Vec<u8> {
    let mut body = Vec::new();
    wire::encode_request(&mut body, 1, version, "test", request).unwrap();
    framed(&body)
}
