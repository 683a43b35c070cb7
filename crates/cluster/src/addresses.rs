//! The addresses that a node gives out.

use std::net::{IpAddr, SocketAddr};

use sortie_config::Settings;
use sortie_metadata::Endpoint;

use crate::survey::Survey;

/// `None` if the node listens on a wildcard and has met nobody who could tell it more.
pub(crate) fn for_peers(settings: &Settings, bound: SocketAddr, survey: &Survey) -> Option<String> {
    let routed = || survey.peers().next().map(|peer| SocketAddr::new(peer.reached_from, bound.port()).to_string());
    (settings.peer_advertise.clone())
        .or_else(|| survey.own_entry().map(str::to_owned))
        .or_else(|| listening(&settings.peer_listen, bound).map(|endpoint| endpoint.to_string()))
        .or_else(routed)
}

/// `peer` is the node's peer address, unless it is alone. `None` gives each client the address that it reached.
pub(crate) fn for_clients(settings: &Settings, bound: SocketAddr, peer: Option<&str>) -> Option<Endpoint> {
    (settings.advertise.as_deref().and_then(Endpoint::parse))
        .or_else(|| listening(&settings.listen, bound))
        .or_else(|| Some(Endpoint { port: bound.port(), ..Endpoint::parse(peer?)? }))
}

/// Keeps a host name as it was written, and takes the port as bound, since the setting may say 0.
fn listening(setting: &str, bound: SocketAddr) -> Option<Endpoint> {
    let host = Endpoint::parse(setting)?.host;
    let wildcard = bound.ip().is_unspecified() || host.parse().is_ok_and(|ip: IpAddr| ip.is_unspecified());
    (!wildcard).then_some(Endpoint { host, port: bound.port() })
}
