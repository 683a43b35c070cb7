//! Reaching other nodes by their disk ids, wherever they listen now.

use std::collections::BTreeMap;
use std::io::{self, ErrorKind};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use serde::de::DeserializeOwned;
use sortie_config::{Secret, Settings};
use sortie_controller::Liveness;
use sortie_host::{Host, Stream};
use sortie_metadata::{DiskId, Image};
use sortie_peer::{Channel, Credentials, HandshakeError, Introduction, Service};
use tokio::sync::watch;

use crate::messages::Request;

const IDLE_CHANNELS_PER_NODE: usize = 4;

pub(crate) struct Peers {
    host: Host,
    secret: Option<Secret>,
    me: Mutex<Introduction>,
    images: watch::Receiver<Arc<Image>>,
    /// What nodes have said of themselves. A quorum must be able to form at addresses that are not yet in its log.
    addresses: Mutex<BTreeMap<DiskId, String>>,
    idle: Mutex<BTreeMap<DiskId, Vec<Channel>>>,
    liveness: Mutex<Liveness>,
}

impl Peers {
    pub(crate) fn new(host: &Host, settings: &Settings, me: Introduction, images: watch::Receiver<Arc<Image>>) -> Self {
        Self {
            host: host.clone(),
            secret: settings.cluster_secret.clone(),
            me: Mutex::new(me),
            images,
            addresses: Mutex::default(),
            idle: Mutex::default(),
            liveness: Mutex::new(Liveness::new(settings.broker_session_timeout)),
        }
    }

    pub(crate) fn me(&self) -> MutexGuard<'_, Introduction> {
        self.me.lock()
    }

    pub(crate) fn liveness(&self) -> MutexGuard<'_, Liveness> {
        self.liveness.lock()
    }

    pub(crate) fn credentials(&self) -> Credentials<'_> {
        Credentials { secret: self.secret.as_ref().map_or(&[], Secret::bytes), me: self.me().clone() }
    }

    /// Takes note of a node at the other end of a handshake.
    pub(crate) fn met(&self, peer: &Introduction) {
        self.liveness().met(peer.disk, peer.process);
        if let Some(address) = &peer.address {
            self.learn(peer.disk, address);
        }
    }

    pub(crate) fn learn(&self, disk: DiskId, address: &str) {
        self.addresses.lock().insert(disk, address.to_owned());
    }

    /// What it told us, then what it registered. Either may be the newer.
    pub(crate) fn addresses_of(&self, disk: DiskId) -> Vec<String> {
        let told = self.addresses.lock().get(&disk).cloned();
        let registered = self.images.borrow().broker_with_disk(disk).map(|broker| broker.peer.clone());
        let mut addresses: Vec<_> = told.into_iter().chain(registered).collect();
        addresses.dedup();
        addresses
    }

    /// `ConnectionRefused` means that the node is surely at none of its known addresses.
    pub(crate) async fn dial(&self, disk: DiskId, service: Service) -> io::Result<Stream> {
        let mut errors = Vec::new();
        for address in self.addresses_of(disk) {
            errors.push(match self.credentials().dial(&self.host, &address, service).await {
                Ok((stream, peer)) if peer.disk == disk => {
                    self.learn(disk, &address);
                    return Ok(stream);
                }
                Ok(_) => io::Error::new(ErrorKind::ConnectionRefused, format!("another node is at {address} now")),
                Err(HandshakeError::Io(error)) => error,
                Err(stranger) => io::Error::new(ErrorKind::ConnectionRefused, stranger),
            });
        }
        let least_certain = errors.into_iter().min_by_key(|error| error.kind() == ErrorKind::ConnectionRefused);
        Err(least_certain.unwrap_or_else(|| io::Error::new(ErrorKind::NotFound, "the node's address is not known")))
    }

    /// Call it on the controller's thread only, since the connection is kept and stays with the thread that made it.
    pub(crate) async fn call<R: DeserializeOwned>(
        &self,
        to: DiskId,
        request: &Request,
        limit: Duration,
    ) -> io::Result<R> {
        let exchange = async {
            let channel = match self.take_idle(to) {
                Some(channel) => channel,
                None => Channel::new(self.dial(to, Service::Control).await?),
            };
            channel.call(request).await
        };
        let result = self.host.timeout(limit, exchange).await.unwrap_or_else(|elapsed| Err(elapsed.into()));
        let mut idle = self.idle.lock();
        // Whatever broke this connection has probably broken the others.
        let (channel, reply) = result.inspect_err(|_| _ = idle.remove(&to))?;
        let idle = idle.entry(to).or_default();
        if idle.len() < IDLE_CHANNELS_PER_NODE {
            idle.push(channel);
        }
        Ok(reply)
    }

    pub(crate) fn close_idle(&self) {
        self.idle.lock().clear();
    }

    fn take_idle(&self, to: DiskId) -> Option<Channel> {
        let mut idle = self.idle.lock();
        let channels = idle.get_mut(&to)?;
        channels.retain_mut(|channel| !channel.is_closed());
        channels.pop()
    }
}
