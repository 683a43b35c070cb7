//! Single HTTP requests.

use std::io::{Read, Write};
use std::net::TcpStream;

use super::PATIENCE;

/// Returns the whole response, from its status line on.
pub fn request(address: &str, method: &str, path: &str, json: &str) -> std::io::Result<String> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(PATIENCE))?;
    let content = format!("Content-Type: application/json\r\nContent-Length: {}\r\n\r\n{json}", json.len());
    write!(stream, "{method} {path} HTTP/1.1\r\nHost: {address}\r\nConnection: close\r\n{content}")?;
    let mut response = String::new();
    stream.read_to_string(&mut response).map(|_| response)
}
