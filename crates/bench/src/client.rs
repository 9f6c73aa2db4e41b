//! Small blocking clients.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use redis_protocol::resp2::decode::decode;
pub use redis_protocol::resp2::types::OwnedFrame as Frame;

const REPLY_TIMEOUT: Duration = Duration::from_secs(30);

fn connect(port: u16) -> io::Result<TcpStream> {
    let stream = TcpStream::connect(("127.0.0.1", port))?;
    stream.set_nodelay(true)?;
    stream.set_read_timeout(Some(REPLY_TIMEOUT))?;
    Ok(stream)
}

/// A RESP2 connection to a port on loopback.
#[derive(Debug)]
pub struct RedisClient {
    /// The socket, for callers that speak for themselves.
    pub stream: TcpStream,
    unparsed: Vec<u8>,
}

impl RedisClient {
    /// Connects.
    pub fn connect(port: u16) -> io::Result<Self> {
        Ok(Self { stream: connect(port)?, unparsed: Vec::new() })
    }

    /// Sends a command, and waits for its reply.
    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<Frame> {
        let mut request = format!("*{}\r\n", words.len()).into_bytes();
        for word in words.iter().map(AsRef::as_ref) {
            write!(request, "${}\r\n", word.len())?;
            request.extend_from_slice(word);
            request.extend_from_slice(b"\r\n");
        }
        self.stream.write_all(&request)?;
        self.reply()
    }

    /// Waits for the next reply.
    pub fn reply(&mut self) -> io::Result<Frame> {
        loop {
            if let Some((frame, length)) = decode(&self.unparsed).map_err(io::Error::other)? {
                self.unparsed.drain(..length);
                return Ok(frame);
            }
            let mut buffer = [0; 16 << 10];
            match self.stream.read(&mut buffer)? {
                0 => return Err(io::ErrorKind::UnexpectedEof.into()),
                count => self.unparsed.extend_from_slice(&buffer[..count]),
            }
        }
    }

    /// Sets a key, and fails unless that is acknowledged.
    pub fn set(&mut self, key: &str, value: impl AsRef<[u8]>) -> io::Result<()> {
        match self.call(&[b"SET", key.as_bytes(), value.as_ref()])? {
            Frame::SimpleString(_) => Ok(()),
            other => Err(io::Error::other(format!("SET was answered with {other:?}"))),
        }
    }
}

/// The status code and the body of `path` at a port on loopback.
pub fn http_get(port: u16, path: &str) -> io::Result<(u16, String)> {
    let (mut stream, mut response) = (connect(port)?, String::new());
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    stream.read_to_string(&mut response)?;
    let code = response.split(' ').nth(1).and_then(|code| code.parse().ok());
    let body = response.split_once("\r\n\r\n").map(|(_, body)| body.to_owned());
    code.zip(body).ok_or_else(|| io::Error::other("the response is not HTTP"))
}
