//! Connections between nodes: a handshake that proves the cluster's secret and names a service, then requests and
//! replies. This crate does not know what the messages mean.

mod channel;
mod handshake;
mod line;
#[cfg(test)]
mod tests;

pub use channel::{Catalogue, Channel};
pub use handshake::{Credentials, HandshakeError, Introduction, Service};
pub use line::{Line, serve_line};
