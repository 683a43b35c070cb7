//! Single requests to a chosen node, for what no real client would send or tell.

use std::io::{Read, Write};
use std::net::TcpStream;

use sortie_protocol::batch::{self, Codec, Header};
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::{FetchRequest, MetadataRequest, MetadataResponse, TopicName};
use sortie_protocol::wire::{self, Request};

use super::PATIENCE;
use super::librdkafka::TOPIC;

pub fn connect(address: &str) -> TcpStream {
    let stream = TcpStream::connect(address).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream
}

pub fn framed(body: &[u8]) -> Vec<u8> {
    [&(body.len() as u32).to_be_bytes(), body].concat()
}

pub fn call<R: Request>(address: &str, version: i16, request: &R) -> R::Response {
    let (mut stream, mut body, mut length) = (connect(address), Vec::new(), [0; 4]);
    wire::encode_request(&mut body, 1, version, "test", request).unwrap();
    stream.write_all(&framed(&body)).unwrap();
    stream.read_exact(&mut length).unwrap();
    let mut frame = vec![0; u32::from_be_bytes(length) as usize];
    stream.read_exact(&mut frame).unwrap();
    wire::decode_response::<R>(frame.into(), version).unwrap().1
}

pub fn topic_name() -> TopicName {
    TopicName(TOPIC.into())
}

/// The topic's partitions as one node sees them, with nodes named by their addresses.
pub fn partitions(address: &str) -> Vec<Partition> {
    let metadata = metadata(address);
    let topic = metadata.topics.iter().filter(|topic| topic.name == Some(topic_name()));
    let address_of = |id| {
        let broker = metadata.brokers.iter().find(|broker| broker.node_id == id);
        broker.map(|broker| format!("{}:{}", broker.host.as_str(), broker.port))
    };
    Vec::from_iter(topic.flat_map(|topic| &topic.partitions).map(|partition| Partition {
        index: partition.partition_index,
        leader: address_of(partition.leader_id),
        in_sync: partition.isr_nodes.iter().filter_map(|id| address_of(*id)).collect(),
    }))
}

#[derive(Debug)]
pub struct Partition {
    pub index: i32,
    pub leader: Option<String>,
    pub in_sync: Vec<String>,
}

pub fn metadata(address: &str) -> MetadataResponse {
    call(address, 12, &MetadataRequest::default().with_topics(None))
}

/// The codec of each batch in the first megabyte of each partition.
pub fn stored_codecs(address: &str) -> Vec<Codec> {
    stored_batches(address).iter().map(Header::codec).collect()
}

pub fn stored_batches(address: &str) -> Vec<Header> {
    let mut headers = Vec::new();
    for Partition { index, leader, .. } in partitions(address) {
        let Some(leader) = leader else { continue };
        let partition = FetchPartition::default().with_partition(index).with_partition_max_bytes(1 << 20);
        let topic = FetchTopic::default().with_topic(topic_name()).with_partitions(vec![partition]);
        let response = call(&leader, 12, &FetchRequest::default().with_topics(vec![topic]));
        let records = response.responses[0].partitions[0].records.clone().unwrap_or_default();
        headers.extend(batch::split(&records).map(|batch| batch.unwrap().0));
    }
    headers
}
