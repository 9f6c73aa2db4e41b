//! Small blocking clients.

use std::io::{self, Read, Write};
use std::net::TcpStream;
use std::time::Duration;

pub use hedgerow_redis::client::Frame;
use hedgerow_redis::client::{Replies, push_command};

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
    replies: Replies,
}

impl RedisClient {
    /// Connects.
    pub fn connect(port: u16) -> io::Result<Self> {
        Ok(Self { stream: connect(port)?, replies: Replies::default() })
    }

    /// Sends a command, and waits for its reply.
    pub fn call(&mut self, words: &[impl AsRef<[u8]>]) -> io::Result<Frame> {
        let mut request = Vec::new();
        push_command(&mut request, words);
        self.stream.write_all(&request)?;
        self.reply()
    }

    /// Waits for the next reply.
    pub fn reply(&mut self) -> io::Result<Frame> {
        self.replies.next(&mut self.stream)
    }

    /// Sends `lines` of inline commands at once, and fails if any is refused.
    pub(crate) fn run(&mut self, lines: &str) -> anyhow::Result<()> {
        let (mut replies, mut buffer) = (Vec::new(), vec![0; 1 << 20]);
        self.stream.write_all([lines, "PING\n"].concat().as_bytes())?;
        while !replies.ends_with(b"+PONG\r\n") {
            let count = self.stream.read(&mut buffer)?;
            anyhow::ensure!(count > 0, "the member closed the connection");
            replies.extend_from_slice(&buffer[..count]);
        }
        match replies.split(|&it| it == b'\n').find(|line| line.starts_with(b"-")) {
            Some(refusal) => anyhow::bail!("{}", refusal.escape_ascii()),
            None => Ok(()),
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
    http_exchange(port, &format!("GET {path} HTTP/1.0\r\n\r\n"))
}

/// The status and the body of the answer to a POST of `body`. Each of the `headers` ends with CRLF.
pub fn http_post(port: u16, path: &str, headers: &str, body: &str) -> io::Result<(u16, String)> {
    let head = format!("POST {path} HTTP/1.0\r\n{headers}Content-Length: {}", body.len());
    http_exchange(port, &format!("{head}\r\n\r\n{body}"))
}

fn http_exchange(port: u16, request: &str) -> io::Result<(u16, String)> {
    let (mut stream, mut response) = (connect(port)?, String::new());
    stream.write_all(request.as_bytes())?;
    stream.read_to_string(&mut response)?;
    let code = response.split(' ').nth(1).and_then(|code| code.parse().ok());
    let body = response.split_once("\r\n\r\n").map(|(_, body)| body.to_owned());
    code.zip(body).ok_or_else(|| io::Error::other("the response is not HTTP"))
}
