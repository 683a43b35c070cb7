//! Which broker leads each partition, kept up to date for all producers and readers at once.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sortie_client::{Client, Connection, Error, address};
use sortie_protocol::messages::MetadataResponse;
use sortie_protocol::{ApiError, ErrorCode};
use tokio::sync::{Notify, Semaphore, watch};

/// Kafka's queue of connections that it has yet to accept holds 50.
const CONNECTING_AT_ONCE: usize = 16;
const BETWEEN_REFRESHES: Duration = Duration::from_millis(100);

pub type Routes = Vec<Arc<Route>>;

/// One broker, and the partitions that it leads.
pub struct Route {
    address: String,
    pub partitions: Vec<i32>,
    connecting: Semaphore,
    outdated: AtomicBool,
}

impl Route {
    /// Fails unless every partition has a leader.
    pub fn all(metadata: &MetadataResponse) -> Result<Routes, Error> {
        let topic = metadata.topics.first().ok_or_else(|| Error::missing("the topic"))?;
        Error::check(topic.error_code, None)?;
        let mut states = Vec::from_iter(&topic.partitions);
        states.sort_by_key(|state| state.partition_index);
        let mut led = BTreeMap::<_, Vec<_>>::new();
        for (index, state) in (0..).zip(states) {
            if state.partition_index != index {
                return Err(Error::missing("a partition"));
            }
            led.entry(state.leader_id).or_default().push(index);
        }
        let route = |(leader, partitions): (_, Vec<i32>)| {
            let Some(broker) = metadata.brokers.iter().find(|broker| broker.node_id == leader) else {
                let message = format!("partition {} has no leader", partitions[0]);
                return Err(ApiError::new(ErrorCode::LeaderNotAvailable, message).into());
            };
            let (address, connecting) = (address(&broker.host, broker.port), Semaphore::new(CONNECTING_AT_ONCE));
            Ok(Arc::new(Self { address, partitions, connecting, outdated: false.into() }))
        };
        led.into_iter().map(route).collect()
    }

    pub async fn connect(&self, client: &Client) -> Result<Connection, Error> {
        let _turn = self.connecting.acquire().await;
        client.connect(&self.address).await
    }

    /// Whether newer routes have taken the place of this one and its fellows.
    pub fn is_outdated(&self) -> bool {
        self.outdated.load(Relaxed)
    }
}

pub struct Leaders {
    routes: watch::Sender<Routes>,
    doubted: Notify,
}

impl Leaders {
    pub fn new(routes: Routes) -> Self {
        Self { routes: watch::Sender::new(routes), doubted: Notify::new() }
    }

    pub fn watch(&self) -> watch::Receiver<Routes> {
        self.routes.subscribe()
    }

    pub fn count(&self) -> usize {
        self.routes.borrow().len()
    }

    /// Asks for a refresh.
    pub fn doubt(&self) {
        self.doubted.notify_one();
    }

    /// Refreshes the routes when asked. One that fails is not repeated: whoever is still in trouble asks again.
    pub async fn follow(&self, client: &Client, topic: &str, partitions: usize) -> ! {
        loop {
            self.doubted.notified().await;
            if let Ok(mut metadata) = client.call(&Client::metadata_request(topic)).await {
                // Partitions that are added during the run are no part of it.
                for topic in &mut metadata.topics {
                    topic.partitions.retain(|state| (state.partition_index as usize) < partitions);
                }
                if let Ok(routes) = Route::all(&metadata)
                    && metadata.topics[0].partitions.len() == partitions
                {
                    self.publish(routes);
                }
            }
            tokio::time::sleep(BETWEEN_REFRESHES).await;
        }
    }

    fn publish(&self, new: Routes) {
        fn key(route: &Arc<Route>) -> (&str, &[i32]) {
            (&route.address, &route.partitions)
        }
        self.routes.send_if_modified(|routes| {
            let changed = !routes.iter().map(key).eq(new.iter().map(key));
            if changed {
                std::mem::replace(routes, new).iter().for_each(|old| old.outdated.store(true, Relaxed));
            }
            changed
        });
    }
}
