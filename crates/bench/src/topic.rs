//! Finds or creates the topic, waits until it serves, and deletes it if it was made for this run alone.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use sortie_client::{Client, Edge, Error, address};
use sortie_host::Host;
use sortie_protocol::messages::create_partitions_request::CreatePartitionsTopic;
use sortie_protocol::messages::create_topics_request::{CreatableTopic, CreatableTopicConfig};
use sortie_protocol::messages::delete_topics_request::DeleteTopicState;
use sortie_protocol::messages::describe_configs_request::DescribeConfigsResource;
use sortie_protocol::messages::{CreatePartitionsRequest, DeleteTopicsRequest, DescribeConfigsRequest, TopicName};
use sortie_protocol::{ApiError, ErrorCode, Offset, Uuid};

use crate::leaders::{Route, Routes};
use crate::{Plan, Say, retention};

const FIRST_CONTACT: Duration = Duration::from_secs(10);
const REQUEST_TIMEOUT: Duration = Duration::from_secs(30);
/// For each step of the preparation.
const PATIENCE: Duration = Duration::from_secs(60);
/// Kafka takes minutes over many thousands.
const PATIENCE_PER_PARTITION: Duration = Duration::from_millis(50);
const BACKOFF: Duration = Duration::from_millis(100);
/// Kafka's controller refuses a change of over 10,000 records, and each partition is one.
const PARTITIONS_AT_ONCE: usize = 5000;
const TOPIC_RESOURCE: i8 = 2;

pub struct Topic {
    pub name: TopicName,
    pub id: Uuid,
    pub replicas: usize,
    /// By partition, where the readers start.
    pub starts: Vec<Offset>,
    /// By partition, where it ended when the run began.
    pub ends: Vec<Offset>,
}

pub struct Admin {
    host: Host,
    pub client: Client,
    /// Names what belongs to this run alone.
    pub run_name: String,
    topic: TopicName,
    /// The topic has the run's name, and may have been created.
    to_delete: bool,
    patience: Duration,
    say: Say,
}

impl Admin {
    pub fn new(host: &Host, plan: &Plan, say: Say) -> Self {
        let run_name = format!("sortie-bench-{:016x}", host.random());
        Self {
            host: host.clone(),
            client: Client::new(host.clone(), plan.brokers.clone(), FIRST_CONTACT),
            topic: TopicName(plan.topic.clone().unwrap_or_else(|| run_name.clone()).into()),
            run_name,
            to_delete: false,
            patience: PATIENCE,
            say,
        }
    }

    pub fn topic(&self) -> &str {
        &self.topic
    }

    /// Returns once every partition's leader has answered for it.
    pub async fn prepare(&mut self, plan: &Plan, batch_bytes: usize) -> Result<(Topic, Routes)> {
        let name = self.topic().to_owned();
        let metadata = self.client.call(&Client::metadata_request(&name)).await;
        let metadata = metadata.with_context(|| format!("cannot reach a broker at {}", plan.brokers.join(",")))?;
        // The brokers that were named may be the ones that fail later.
        let mut brokers = Vec::from_iter(metadata.brokers.iter().map(|broker| address(&broker.host, broker.port)));
        let live = brokers.len();
        brokers.extend(plan.brokers.iter().cloned());
        self.client = Client::new(self.host.clone(), brokers.clone(), REQUEST_TIMEOUT);

        let found = metadata.topics.first().ok_or_else(|| Error::missing("the topic"))?;
        let missing = found.error_code == ErrorCode::UnknownTopicOrPartition.code();
        let partitions = if missing { plan.partitions } else { found.partitions.len().max(1) };
        ensure!(!missing || plan.producers > 0, "there is no topic {name} to read");
        plan.check_fit(partitions, live.min(partitions))?;
        self.patience += PATIENCE_PER_PARTITION * partitions as u32;
        if missing {
            self.to_delete = plan.topic.is_none();
            let patient = Client::new(self.host.clone(), brokers, self.patience);
            let created = self.create(&patient, plan, live, batch_bytes).await;
            created.with_context(|| format!("cannot create the topic {name}"))?;
        } else if plan.producers > 0 {
            (self.say)(&format!("{name} exists, so it keeps its own partitions, replicas and settings"));
        }
        let served = self.persist(async || self.locate(partitions).await).await;
        let (topic, routes) = served.with_context(|| format!("the topic {name} does not serve"))?;
        self.check_settings(plan, batch_bytes).await?;
        if plan.producers == 0 {
            return Ok((topic, routes));
        }
        ensure!(
            topic.starts == topic.ends || plan.append,
            "{name} holds records, and this run would add random bytes to them; \
             give --append if nothing depends on the topic, or --producers 0 to only read it"
        );
        Ok((Topic { starts: topic.ends.clone(), ..topic }, routes))
    }

    /// Repeats `attempt` until it succeeds, fails for good, or has failed for too long.
    pub async fn persist<T>(&self, mut attempt: impl AsyncFnMut() -> Result<T, Error>) -> Result<T, Error> {
        let deadline = self.host.now() + self.patience;
        loop {
            match attempt().await {
                Err(error) if error.is_retriable() && self.host.now() < deadline => self.host.sleep(BACKOFF).await,
                outcome => return outcome,
            }
        }
    }

    async fn create(&self, client: &Client, plan: &Plan, brokers: usize, batch_bytes: usize) -> Result<()> {
        let config = retention::topic_config(plan, batch_bytes, brokers.min(plan.partitions));
        let replicas = plan.replicas.unwrap_or(brokers.clamp(1, 3));
        let setting = |(name, value): &(String, String)| {
            CreatableTopicConfig::default().with_name(name.clone().into()).with_value(Some(value.clone().into()))
        };
        let mut count = plan.partitions.min(PARTITIONS_AT_ONCE);
        let topic = CreatableTopic::default()
            .with_name(self.topic.clone())
            .with_num_partitions(count as i32)
            .with_replication_factor(replicas as i16)
            .with_configs(config.iter().map(setting).collect());
        (self.say)(&format!("creating {}", self.topic()));
        self.persist(async || client.create_topic(topic.clone()).await).await?;
        while count < plan.partitions {
            count = plan.partitions.min(count + PARTITIONS_AT_ONCE);
            let topic = CreatePartitionsTopic::default().with_name(self.topic.clone()).with_count(count as i32);
            let request = CreatePartitionsRequest::default()
                .with_topics(vec![topic.with_assignments(None)])
                .with_timeout_ms(client.broker_timeout_ms());
            let grow = async || {
                let results = client.call(&request).await?.results;
                results.iter().try_for_each(|result| Error::check(result.error_code, result.error_message.as_ref()))
            };
            self.persist(grow).await?;
        }
        Ok(())
    }

    async fn locate(&self, at_least: usize) -> Result<(Topic, Routes), Error> {
        let metadata = self.client.call(&Client::metadata_request(self.topic())).await?;
        let (routes, found) = (Route::all(&metadata)?, &metadata.topics[0]);
        let count = found.partitions.len();
        if count < at_least {
            let message = format!("it has {count} of its {at_least} partitions");
            return Err(ApiError::new(ErrorCode::LeaderNotAvailable, message).into());
        }
        let ends = self.offsets(&routes, count, Edge::End).await?;
        let starts = self.offsets(&routes, count, Edge::Start).await?;
        let replicas = found.partitions[0].replica_nodes.len();
        Ok((Topic { name: self.topic.clone(), id: found.topic_id, replicas, starts, ends }, routes))
    }

    async fn offsets(&self, routes: &Routes, count: usize, edge: Edge) -> Result<Vec<Offset>, Error> {
        let mut offsets = Vec::with_capacity(count);
        for route in routes {
            offsets.extend(route.connect(&self.client).await?.offsets(self.topic(), &route.partitions, edge).await?);
        }
        offsets.sort();
        Ok(offsets.into_iter().map(|(_, offset)| offset).collect())
    }

    /// A cluster that will not tell its settings is left to refuse the first batch.
    async fn check_settings(&self, plan: &Plan, batch_bytes: usize) -> Result<()> {
        let resource = DescribeConfigsResource::default()
            .with_resource_type(TOPIC_RESOURCE)
            .with_resource_name(self.topic.0.clone())
            .with_configuration_keys(None);
        let response = self.client.call(&DescribeConfigsRequest::default().with_resources(vec![resource])).await;
        for setting in response.into_iter().flat_map(|response| response.results).flat_map(|result| result.configs) {
            match (setting.name.as_str(), setting.value.as_deref().unwrap_or_default()) {
                ("cleanup.policy", policy) if policy.contains("compact") => {
                    bail!("{} is compacted, so what is read from it cannot be checked", self.topic())
                }
                ("max.message.bytes", limit) if plan.producers > 0 => ensure!(
                    limit.parse().ok().is_none_or(|limit: usize| batch_bytes <= limit),
                    "a batch takes {batch_bytes} bytes, and the topic's max.message.bytes is {limit}; \
                     lower --batch-records or --record-bytes, or raise that with --topic-config"
                ),
                _ => {}
            }
        }
        Ok(())
    }

    pub async fn delete_own_topic(&mut self) -> Result<()> {
        if !self.to_delete {
            return Ok(());
        }
        let delete = async || {
            let mut connection = self.client.connect_to_any().await?;
            let request = DeleteTopicsRequest::default().with_timeout_ms(self.client.broker_timeout_ms());
            let request = match connection.version::<DeleteTopicsRequest>()? {
                ..6 => request.with_topic_names(vec![self.topic.clone()]),
                _ => request.with_topics(vec![DeleteTopicState::default().with_name(Some(self.topic.clone()))]),
            };
            let results = connection.call(&request).await?.responses;
            let mut failures = results.iter().filter(|it| it.error_code != ErrorCode::UnknownTopicOrPartition.code());
            failures.try_for_each(|result| Error::check(result.error_code, result.error_message.as_ref()))
        };
        Ok(self.host.timeout(REQUEST_TIMEOUT, self.persist(delete)).await.context("the cluster does not answer")??)
    }
}
