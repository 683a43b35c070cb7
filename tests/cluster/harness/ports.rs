//! Ports that stay ours while a node is down.

use std::net::{Ipv4Addr, TcpListener};
use std::sync::atomic::{AtomicU32, Ordering};

use tokio::net::TcpSocket;

/// Nine ports in a row, below the range that the system gives to outgoing connections. Listening on the port before
/// them claims the row against other tests, in this process or another.
pub struct Ports {
    pub first: u16,
    _claim: TcpListener,
}

impl Ports {
    pub fn claim() -> Self {
        const ROWS: u32 = 900;
        static TRIED: AtomicU32 = AtomicU32::new(0);
        let free_row = (0..ROWS).find_map(|_| {
            let row = (std::process::id() * 101 + TRIED.fetch_add(1, Ordering::Relaxed)) % ROWS;
            let first = 10_001 + 10 * row as u16;
            let claim = TcpListener::bind((Ipv4Addr::LOCALHOST, first - 1)).ok()?;
            (first..first + 9).all(is_free).then_some(Self { first, _claim: claim })
        });
        free_row.expect("ten free ports")
    }

    pub fn address(&self, place: usize) -> String {
        format!("127.0.0.1:{}", self.first + place as u16)
    }

    pub fn are_free(&self) -> bool {
        (self.first..self.first + 9).all(is_free)
    }
}

/// Does not listen: a child that another thread is starting holds a copy of the socket for a moment.
fn is_free(port: u16) -> bool {
    let socket = TcpSocket::new_v4().unwrap();
    socket.set_reuseaddr(true).unwrap();
    socket.bind((Ipv4Addr::LOCALHOST, port).into()).is_ok()
}
