//! Requests to a transaction coordinator, and its markers.
//!
//! `--as` names the producer. Its transactional id is that name up to any `#`, so `ann#2` is a second instance of
//! `ann`. It sends the producer id and epoch that it was last given, unless `--id`, `--producer` or `--epoch` says
//! otherwise. As with real clients, the versions of its requests choose the protocol.

use sortie_client::Error;
use sortie_protocol::messages::add_partitions_to_txn_request::{
    AddPartitionsToTxnTopic, AddPartitionsToTxnTransaction,
};
use sortie_protocol::messages::write_txn_markers_request::{WritableTxnMarker, WritableTxnMarkerTopic};
use sortie_protocol::messages::*;
use sortie_protocol::wire::Request;
use sortie_protocol::{ErrorCode, StrBytes};

use super::answer::{Answer, known, list, partitions, verdict, word};
use super::call::{Call, text, text_or_null};
use super::session::{KeyType, Session, patiently, require};
use super::writers::Identity;

/// The longest that is allowed by default, so that no transaction times out unless its case asks for that.
const TIMEOUT_MS: i32 = 900_000;
const BUSY: [ErrorCode; 3] =
    [ErrorCode::CoordinatorLoadInProgress, ErrorCode::CoordinatorNotAvailable, ErrorCode::ConcurrentTransactions];

async fn send<R: Request>(session: &Session, call: &Call, request: &R) -> Result<R::Response, Error> {
    session.send_to(session.coordinator_of(KeyType::Transaction).await, call, request).await
}

fn sender(call: &Call) -> String {
    call.flag("as").expect("--as is given")
}

pub fn identity(session: &Session, call: &Call) -> Identity {
    session.writers.identity(&sender(call), call)
}

/// Returns once the markers of every transaction that has been decided are written.
pub async fn until_marked(session: &Session) {
    let states = ["PrepareCommit", "PrepareAbort", "PrepareEpochFence"].map(text);
    let request = ListTransactionsRequest::default().with_state_filters(states.into());
    let coordinator = session.coordinator_of(KeyType::Transaction).await;
    patiently(async || {
        let response = session.connect(coordinator).await?.call(&request).await?;
        Error::check(response.error_code, None)?;
        require(response.transaction_states.is_empty(), || format!("lists {:?}", response.transaction_states))
    })
    .await;
}

/// With `--timeout`, and `--resume` to send what the producer has now. Like a client, it asks again while the
/// coordinator is getting ready, or is aborting an earlier instance's transaction.
pub async fn init(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let me = identity(session, call);
    let mut request = InitProducerIdRequest::default()
        .with_transactional_id(text_or_null(&me.id).map(TransactionalId))
        .with_transaction_timeout_ms(call.flag("timeout").unwrap_or(TIMEOUT_MS));
    if call.has("resume") {
        request = request.with_producer_id(me.producer).with_producer_epoch(me.epoch);
    }
    let response = patiently(async || {
        let response = send(session, call, &request).await?;
        let is_busy = BUSY.iter().any(|it| it.code() == response.error_code);
        require(!is_busy, || format!("answers {}", verdict(response.error_code))).map(|()| response)
    })
    .await;
    adopt(session, call, (response.error_code, response.producer_id, response.producer_epoch), out);
    Ok(())
}

/// `commit` or `abort`
pub async fn end(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let me = identity(session, call);
    let request = EndTxnRequest::default()
        .with_transactional_id(me.id)
        .with_producer_id(me.producer)
        .with_producer_epoch(me.epoch)
        .with_committed(call.items[0][0] == "commit");
    let response = send(session, call, &request).await?;
    adopt(session, call, (response.error_code, response.producer_id, response.producer_epoch), out);
    until_marked(session).await;
    Ok(())
}

fn adopt(session: &mut Session, call: &Call, (code, producer, epoch): (i16, ProducerId, i16), out: &mut Answer) {
    if code != 0 || producer.0 < 0 {
        return out.say(verdict(code));
    }
    session.writers.adopt(sender(call), producer, epoch);
    out.say(format!("ok producer={} epoch={epoch}", session.writers.name_of(producer.0)));
}

/// `TOPIC PARTITION...`. From version 4, which brokers use, `--as` may name several producers, and there is `--verify`.
pub async fn add_partitions(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let topic = |(name, indexes)| AddPartitionsToTxnTopic::default().with_name(name).with_partitions(indexes);
    let topics = Vec::from_iter(call.partitions().map(topic));
    let request = if call.version::<AddPartitionsToTxnRequest>() < 4 {
        let me = identity(session, call);
        AddPartitionsToTxnRequest::default()
            .with_v3_and_below_transactional_id(me.id)
            .with_v3_and_below_producer_id(me.producer)
            .with_v3_and_below_producer_epoch(me.epoch)
            .with_v3_and_below_topics(topics)
    } else {
        let transactions = call.flags::<String>("as").into_iter().map(|name| {
            let me = session.writers.identity(&name, call);
            AddPartitionsToTxnTransaction::default()
                .with_transactional_id(me.id)
                .with_producer_id(me.producer)
                .with_producer_epoch(me.epoch)
                .with_verify_only(call.has("verify"))
                .with_topics(topics.clone())
        });
        AddPartitionsToTxnRequest::default().with_transactions(transactions.collect())
    };
    let response = send(session, call, &request).await?;
    if response.error_code != 0 {
        out.outcome("request", response.error_code, &None);
    }
    let batched = response.results_by_transaction.iter();
    let batched = batched.map(|it| (format!("{} ", word(&it.transactional_id)), &it.topic_results));
    for (id, topics) in batched.chain([(String::new(), &response.results_by_topic_v3_and_below)]) {
        for topic in topics {
            for it in &topic.results_by_partition {
                out.outcome(
                    format!("{id}{}:{}", word(&topic.name), it.partition_index),
                    it.partition_error_code,
                    &None,
                );
            }
        }
    }
    Ok(())
}

/// `GROUP`
pub async fn add_offsets(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let me = identity(session, call);
    let request = AddOffsetsToTxnRequest::default()
        .with_transactional_id(me.id)
        .with_producer_id(me.producer)
        .with_producer_epoch(me.epoch)
        .with_group_id(GroupId(text(&call.items[0][0])));
    out.say(verdict(send(session, call, &request).await?.error_code));
    Ok(())
}

/// `TOPIC PARTITION...`: an abort marker unless `--commit`, with `--coordinator` for its epoch and `--protocol`.
pub async fn write_markers(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let me = identity(session, call);
    let topic = |(name, indexes)| WritableTxnMarkerTopic::default().with_name(name).with_partition_indexes(indexes);
    let marker = WritableTxnMarker::default()
        .with_producer_id(me.producer)
        .with_producer_epoch(me.epoch)
        .with_transaction_result(call.has("commit"))
        .with_coordinator_epoch(call.flag("coordinator").unwrap_or(0))
        .with_transaction_version(call.flag("protocol").unwrap_or(0))
        .with_topics(call.partitions().map(topic).collect());
    let request = WriteTxnMarkersRequest::default().with_markers(vec![marker]);
    for marker in session.send_to(session.leader(call).await?, call, &request).await?.markers {
        for topic in &marker.topics {
            for it in &topic.partitions {
                let (producer, topic) = (session.writers.name_of(marker.producer_id.0), word(&topic.name));
                out.outcome(format!("{producer} {topic}:{}", it.partition_index), it.error_code, &None);
            }
        }
    }
    Ok(())
}

/// `ID`. With `--until=STATE` it waits for that.
pub async fn describe(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let ids = call.names().map(|id| TransactionalId(text(id)));
    let request = DescribeTransactionsRequest::default().with_transactional_ids(ids.collect());
    let is_there = |state: &StrBytes| call.flag::<String>("until").is_none_or(|wanted| wanted == state.as_str());
    let ask = async || {
        let states = send(session, call, &request).await?.transaction_states;
        require(states.iter().all(|it| is_there(&it.transaction_state)), || format!("shows {states:?}"))?;
        Ok(states)
    };
    for it in patiently(ask).await {
        let id = word(&it.transactional_id);
        if it.error_code != 0 {
            out.outcome(id, it.error_code, &None);
            continue;
        }
        let (state, producer) = (word(&it.transaction_state), session.writers.name_of(it.producer_id.0));
        let (epoch, timeout) = (it.producer_epoch, it.transaction_timeout_ms);
        let start = known(it.transaction_start_time_ms);
        let topics = partitions(it.topics.iter().map(|it| (it.topic.as_str(), &it.partitions)));
        out.say(format!("{id}: {state} producer={producer} epoch={epoch} timeout={timeout} start={start} {topics}"));
    }
    Ok(())
}

/// Asks every node, as an admin client does. `--states`, `--producers`, `--duration` and `--pattern` are the filters.
pub async fn list_all(session: &mut Session, call: &Call, out: &mut Answer) -> Result<(), Error> {
    let producers = call.flags::<String>("producers").into_iter().map(|name| session.writers.producer(&name));
    let request = ListTransactionsRequest::default()
        .with_state_filters(call.flags::<String>("states").into_iter().map(StrBytes::from).collect())
        .with_producer_id_filters(producers.collect())
        .with_duration_filter(call.flag("duration").unwrap_or(-1))
        .with_transactional_id_pattern(call.flag::<String>("pattern").map(StrBytes::from));
    let (coordinator, mut verdicts) = (session.coordinator_of(KeyType::Transaction).await, Vec::new());
    for node in session.nodes() {
        let response = session.send_to(node, call, &request).await?;
        verdicts.push(verdict(response.error_code));
        if node == coordinator && !response.unknown_state_filters.is_empty() {
            out.say(format!("unknown={}", list(response.unknown_state_filters.iter().map(|it| word(it)))));
        }
        for it in response.transaction_states.iter().filter(|it| call.shows(&it.transactional_id)) {
            let (id, producer) = (word(&it.transactional_id), session.writers.name_of(it.producer_id.0));
            out.say(format!("{id}: {} producer={producer}", word(&it.transaction_state)));
        }
    }
    verdicts.sort();
    out.say(verdicts.join(" "));
    Ok(())
}
