//! A cluster as a whole: requests that any broker answers, and the way to a partition's leader.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sortie_host::Host;
use sortie_protocol::messages::create_topics_request::CreatableTopic;
use sortie_protocol::messages::metadata_request::MetadataRequestTopic;
use sortie_protocol::messages::{CreateTopicsRequest, MetadataRequest, TopicName};
use sortie_protocol::wire::Request;
use sortie_protocol::{ApiError, ErrorCode, TopicId};

use crate::{Connection, Error, Partition};

const BACKOFF: Duration = Duration::from_millis(50);

/// Cheap to clone.
#[derive(Clone)]
pub struct Client {
    host: Host,
    bootstrap: Arc<[String]>,
    timeout: Duration,
    turn: Arc<AtomicUsize>,
}

impl Client {
    /// `timeout` bounds each wait for a broker. Brokers are told to give up in half that time.
    pub fn new(host: Host, bootstrap: Vec<String>, timeout: Duration) -> Self {
        assert!(!bootstrap.is_empty(), "a client needs the address of a broker");
        Self { host, bootstrap: bootstrap.into(), timeout, turn: Arc::default() }
    }

    pub async fn connect(&self, address: &str) -> Result<Connection, Error> {
        Connection::open(&self.host, address, self.timeout).await
    }

    /// Asks the first bootstrap broker that answers.
    pub async fn call<R: Request>(&self, request: &R) -> Result<R::Response, Error> {
        self.connect_to_any().await?.call(request).await
    }

    /// The bootstrap brokers take turns, so a retry escapes one that is out of date.
    pub async fn connect_to_any(&self) -> Result<Connection, Error> {
        let mut untried = self.bootstrap.len();
        loop {
            untried -= 1;
            match self.connect(&self.bootstrap[self.turn.fetch_add(1, Relaxed) % self.bootstrap.len()]).await {
                Err(_) if untried > 0 => {}
                outcome => return outcome,
            }
        }
    }

    /// Returns the new topic's partitions.
    pub async fn create_topic(&self, topic: CreatableTopic) -> Result<Vec<Partition>, Error> {
        let request = CreateTopicsRequest::default().with_topics(vec![topic]).with_timeout_ms(self.broker_timeout_ms());
        let created = self.call(&request).await?.topics.pop().ok_or_else(|| Error::missing("the topic"))?;
        Error::check(created.error_code, created.error_message.as_ref())?;
        let (topic, topic_id) = (created.name.to_string(), TopicId(created.topic_id));
        Ok((0..created.num_partitions).map(|index| Partition { topic: topic.clone(), topic_id, index }).collect())
    }

    /// Connects to the broker that is said to lead the partition.
    pub async fn connect_to_leader(&self, partition: &Partition) -> Result<Connection, Error> {
        let response = self.call(&Self::metadata_request(&partition.topic)).await?;
        let topic = response.topics.first().ok_or_else(|| Error::missing("the topic"))?;
        Error::check(topic.error_code, None)?;
        let state = topic.partitions.iter().find(|state| state.partition_index == partition.index);
        let leader = state.and_then(|state| response.brokers.iter().find(|broker| broker.node_id == state.leader_id));
        let leader =
            leader.ok_or_else(|| ApiError::new(ErrorCode::LeaderNotAvailable, format!("{partition} has no leader")))?;
        self.connect(&address(&leader.host, leader.port)).await
    }

    /// Asks about one topic without creating it.
    pub fn metadata_request(topic: &str) -> MetadataRequest {
        let topic = MetadataRequestTopic::default().with_name(Some(TopicName(topic.to_owned().into())));
        MetadataRequest::default().with_topics(Some(vec![topic])).with_allow_auto_topic_creation(false)
    }

    /// Repeats `attempt` until it succeeds or fails for good. The caller bounds the wait, if it wants a bound.
    pub async fn retry<T, F>(&self, mut attempt: impl FnMut() -> F) -> Result<T, Error>
    where
        F: Future<Output = Result<T, Error>>,
    {
        loop {
            match attempt().await {
                Err(error) => self.back_off(error).await?,
                done => return done,
            }
        }
    }

    /// Waits before a retry, or gives the error back if a retry cannot help.
    pub(crate) async fn back_off(&self, error: Error) -> Result<(), Error> {
        if !error.is_retriable() {
            return Err(error);
        }
        tracing::debug!("retrying after: {error}");
        self.host.sleep(BACKOFF).await;
        Ok(())
    }

    /// How long a broker may take over a request.
    pub fn broker_timeout_ms(&self) -> i32 {
        i32::try_from(self.timeout.as_millis() / 2).unwrap_or(i32::MAX)
    }
}

/// A broker's `HOST:PORT`.
pub fn address(host: &str, port: i32) -> String {
    if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") }
}
