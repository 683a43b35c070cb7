//! Requests that write, read, find and delete records.

use std::ops::ControlFlow;

use sortie_client::Error;
use sortie_protocol::batch::{self, Builder, Codec, Marker};
use sortie_protocol::messages::delete_records_request::{DeleteRecordsPartition, DeleteRecordsTopic};
use sortie_protocol::messages::describe_producers_request::TopicRequest;
use sortie_protocol::messages::fetch_request::{FetchPartition, FetchTopic};
use sortie_protocol::messages::list_offsets_request::{ListOffsetsPartition, ListOffsetsTopic};
use sortie_protocol::messages::produce_request::{PartitionProduceData, TopicProduceData};
use sortie_protocol::messages::*;
use sortie_protocol::{ErrorCode, ProducerEpoch, Timestamp};

use super::answer::{Answer, known, list, nullable, verdict, word};
use super::call::{Call, number, pairs, text_or_null};
use super::session::{Session, patiently, require};
use super::topics::TIMEOUT_MS;
use super::transactions::identity;
use crate::harness::topic_name;

async fn producer_id(session: &mut Session, name: String) -> sortie_protocol::ProducerId {
    if !session.writers.knows(&name) {
        let issue = async || {
            let request = InitProducerIdRequest::default().with_transactional_id(None);
            let response = session.connect(1).await?.call(&request).await?;
            Error::check(response.error_code, None).map(|()| response.producer_id)
        };
        let id = patiently(issue).await;
        session.writers.adopt(name.clone(), id, 0);
    }
    sortie_protocol::ProducerId(session.writers.producer(&name).0)
}

/// `TOPIC KEY=VALUE...`: one batch to partition 0, whose records are a millisecond apart from `--at` on. It is
/// idempotent with `--producer`, and transactional with `--as`, where `--sequence` is the next one unless given.
pub async fn produce(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let codec = Codec::ALL.into_iter().find(|codec| Some(codec.to_string()) == call.flag("codec"));
    let mut batch = Builder::new(codec.unwrap_or(Codec::None));
    let (name, first_time) = (&call.items[0][0], session.writers.origin + call.flag("at").unwrap_or(0));
    let mut request = ProduceRequest::default().with_acks(call.flag("acks").unwrap_or(-1)).with_timeout_ms(TIMEOUT_MS);
    if call.has("as") {
        let me = identity(session, call);
        let next = session.writers.sequences.get(&(me.producer.0, me.epoch, name.clone()));
        let first_sequence = call.flag("sequence").or(next.copied()).unwrap_or(0);
        let (id, epoch) = (sortie_protocol::ProducerId(me.producer.0), ProducerEpoch(me.epoch));
        batch = batch.transactional(batch::Producer { id, epoch, first_sequence });
        request.transactional_id = text_or_null(&me.id).map(TransactionalId);
    } else if let Some(name) = call.flag("producer") {
        let (epoch, first_sequence) =
            (ProducerEpoch(call.flag("epoch").unwrap_or(0)), call.flag("sequence").unwrap_or(0));
        batch = batch.producer(batch::Producer { id: producer_id(session, name).await, epoch, first_sequence });
    }
    for (time, (key, value)) in (first_time..).zip(pairs(&call.items[0][1..])) {
        let [key, value] = [key, value].map(text_or_null);
        batch.push(Timestamp(time), key.as_deref().map(str::as_bytes), value.as_deref().map(str::as_bytes), &[]);
    }
    let batch = batch.finish();
    let topic = TopicProduceData::default()
        .with_name(topic_name(name))
        .with_topic_id(session.ids.find(name))
        .with_partition_data(vec![PartitionProduceData::default().with_records(Some(batch.bytes))]);
    let response = session.send_to(session.leader(call).await?, call, &request.with_topic_data(vec![topic])).await?;
    let it = &response.responses[0].partition_responses[0];
    if it.error_code == 0 {
        if let Some((from, next)) = batch.header.producer.zip(batch.header.next_sequence()) {
            let known = session.writers.sequences.entry((from.id.0, from.epoch.0, name.clone())).or_default();
            *known = next.max(*known);
        }
        let time = session.writers.show_time(it.log_append_time_ms);
        out.say(format!("ok offset={} start={} append-time={time}", it.base_offset, it.log_start_offset));
    } else {
        out.outcome("batch", it.error_code, &it.error_message);
    }
    Ok(())
}

/// `TOPIC OFFSET`, of partition 0. `--committed` reads only what is stable, and `--bytes` is the most to read.
pub async fn fetch(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let (name, offset) = (&call.items[0][0], number(&call.items[0][1]));
    let most = call.flag("bytes").unwrap_or(1 << 20);
    let partition = FetchPartition::default().with_fetch_offset(offset).with_partition_max_bytes(most);
    let topic = FetchTopic::default().with_topic(topic_name(name)).with_topic_id(session.ids.find(name));
    let request = FetchRequest::default()
        .with_isolation_level(call.has("committed").into())
        .with_topics(vec![topic.with_partitions(vec![partition])]);
    let response = session.send_to(session.leader(call).await?, call, &request).await?;
    let it = &response.responses[0].partitions[0];
    match it.error_code {
        0 => out.say(format!("ok start={} end={}", it.log_start_offset, it.high_watermark)),
        code => out.say(verdict(code)),
    }
    if it.error_code == 0 && (call.has("committed") || it.last_stable_offset != it.high_watermark) {
        // Kafka may list more than the batches need, so the cases keep to ranges where that makes no difference.
        let aborted = it.aborted_transactions.iter().flatten();
        let mut aborted =
            Vec::from_iter(aborted.map(|it| (it.first_offset, session.writers.name_of(it.producer_id.0))));
        aborted.sort();
        let aborted = list(aborted.iter().map(|(offset, name)| format!("{name}@{offset}")));
        out.say(format!("stable={} aborted={aborted}", it.last_stable_offset));
    }
    for batch in batch::split(it.records.as_deref().unwrap_or_default()) {
        let ((header, bytes), mut records) = (batch?, Vec::new());
        let from = header.producer.filter(|_| header.is_transactional());
        let from =
            from.map(|it| format!("{} epoch={}", session.writers.name_of(it.id.0), it.epoch.0)).unwrap_or_default();
        if let Some(marker) = Marker::parse(&header, bytes) {
            out.say(format!("batch {} {:?} {from}", header.base_offset, marker.outcome));
            continue;
        }
        batch::for_each_record(bytes, |record| {
            let [key, value] = [record.key, record.value].map(|it| nullable(it.map(|it| str::from_utf8(it).unwrap())));
            records.push(format!("{key}={value}"));
            ControlFlow::Continue(())
        })?;
        let (offset, time) = (header.base_offset, session.writers.show_time(header.max_timestamp.0));
        out.say(format!("batch {offset} {} time={time} {} {from}", header.codec(), list(records)));
    }
    Ok(())
}

/// `TOPIC PARTITION=TIME...`. A negative time is one of the protocol's special ones. `--committed` as above.
pub async fn list_offsets(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let partition = |(index, time): (i32, i64)| {
        let time = if time < 0 { time } else { session.writers.origin + time };
        ListOffsetsPartition::default().with_partition_index(index).with_timestamp(time)
    };
    let topics = call.positions().map(|(name, times)| {
        ListOffsetsTopic::default().with_name(name).with_partitions(times.into_iter().map(partition).collect())
    });
    let request = ListOffsetsRequest::default().with_replica_id(BrokerId(-1)).with_topics(topics.collect());
    let request = request.with_isolation_level(call.has("committed").into());
    let ask = async || {
        let topics = session.send_to(session.leader(call).await?, call, &request).await?.topics;
        let mut partitions = topics.iter().flat_map(|topic| &topic.partitions);
        let is_early = partitions.any(|it| it.error_code == ErrorCode::OffsetNotAvailable.code());
        require(!is_early, || "does not know its high watermark".into()).map(|()| topics)
    };
    for topic in patiently(ask).await {
        for it in &topic.partitions {
            let (name, verdict, time) =
                (word(&topic.name), verdict(it.error_code), session.writers.show_time(it.timestamp));
            out.say(format!("{name}:{} {verdict} offset={} time={time}", it.partition_index, it.offset));
        }
    }
    Ok(())
}

/// `TOPIC PARTITION=OFFSET...`
pub async fn delete(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let partition = |(index, offset)| DeleteRecordsPartition::default().with_partition_index(index).with_offset(offset);
    let topics = call.positions().map(|(name, offsets)| {
        DeleteRecordsTopic::default().with_name(name).with_partitions(offsets.into_iter().map(partition).collect())
    });
    let request = DeleteRecordsRequest::default().with_topics(topics.collect()).with_timeout_ms(TIMEOUT_MS);
    let leader = session.leader(call).await?;
    for topic in session.send_to(leader, call, &request).await?.topics {
        for it in &topic.partitions {
            let (name, verdict) = (word(&topic.name), verdict(it.error_code));
            out.say(format!("{name}:{} {verdict} start={}", it.partition_index, it.low_watermark));
        }
    }
    Ok(())
}

/// `TOPIC PARTITION...`
pub async fn describe_producers(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topics = call
        .partitions()
        .map(|(name, indexes)| TopicRequest::default().with_name(name).with_partition_indexes(indexes));
    let request = DescribeProducersRequest::default().with_topics(topics.collect());
    let leader = session.leader(call).await?;
    for topic in session.send_to(leader, call, &request).await?.topics {
        for partition in &topic.partitions {
            let item = format!("{}:{}", word(&topic.name), partition.partition_index);
            out.outcome(&item, partition.error_code, &partition.error_message);
            for it in &partition.active_producers {
                let name = session.writers.name_of(it.producer_id.0);
                let (epoch, time) = (it.producer_epoch, session.writers.show_time(it.last_timestamp));
                let coordinator = if it.coordinator_epoch == -1 { "-1" } else { known(it.coordinator_epoch.into()) };
                let transaction = format!("coordinator={coordinator} open-since={}", it.current_txn_start_offset);
                out.say(format!("{item} {name} epoch={epoch} sequence={} time={time} {transaction}", it.last_sequence));
            }
        }
    }
    Ok(())
}
