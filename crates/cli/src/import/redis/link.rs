//! A connection to a Redis server or a member.

use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, bail};
pub(super) use hedgerow_redis::client::Frame;
use hedgerow_redis::client::{Replies, push_command};
use rustls::{ClientConnection, StreamOwned};

use crate::arguments::Import;
use crate::import::{Address, TIMEOUT};

pub(super) type Words = Vec<Vec<u8>>;

/// Makes a command of anything that is bytes.
macro_rules! words {
    ($($word:expr),*) => { vec![$(AsRef::<[u8]>::as_ref(&$word).to_vec()),*] };
}
pub(super) use words;

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub(super) struct Link {
    /// Its host and port.
    pub(super) name: String,
    stream: Box<dyn Stream>,
    replies: Replies,
}

impl Link {
    pub(super) fn open(address: &Address, import: &Import) -> anyhow::Result<Self> {
        let (name, login) = (address.to_string(), &address.login);
        let socket = TcpStream::connect((&*address.host, address.port));
        let socket = socket.with_context(|| format!("cannot reach {name}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = match address.tls(import, &[])? {
            Some((config, server)) => {
                Box::new(StreamOwned::new(ClientConnection::new(config, server)?, socket))
            }
            None => Box::new(socket),
        };
        let mut link = Self { name, stream, replies: Replies::default() };
        if !login.is_empty() {
            link.call([words!["AUTH"], login.clone()].concat())?;
        }
        Ok(link)
    }

    /// Fails on an error reply too.
    pub(super) fn call(&mut self, command: Words) -> anyhow::Result<Frame> {
        let name = String::from_utf8_lossy(&command[0]).into_owned();
        match self.pipeline(&[command])?.remove(0) {
            Frame::Error(error) => bail!("{} refused {name}: {error}", self.name),
            reply => Ok(reply),
        }
    }

    pub(super) fn pipeline(&mut self, commands: &[Words]) -> anyhow::Result<Vec<Frame>> {
        self.exchange(commands).with_context(|| format!("lost the connection to {}", self.name))
    }

    fn exchange(&mut self, commands: &[Words]) -> std::io::Result<Vec<Frame>> {
        let mut request = Vec::new();
        commands.iter().for_each(|words| push_command(&mut request, words));
        self.stream.write_all(&request)?;
        self.stream.flush()?;
        commands.iter().map(|_| self.replies.next(&mut self.stream)).collect()
    }
}

/// Reads replies leniently: whatever is not there is empty.
pub(super) trait Lenient {
    fn items(&self) -> &[Frame];
    fn bytes(&self) -> Vec<u8>;

    fn at(&self, index: usize) -> &Frame {
        self.items().get(index).unwrap_or(&Frame::Null)
    }

    /// Of a map.
    fn field(&self, name: &str) -> &Frame {
        let found = self.items().chunks_exact(2).find(|pair| pair[0].bytes() == name.as_bytes());
        found.map_or(&Frame::Null, |pair| &pair[1])
    }

    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes()).into_owned()
    }

    fn number(&self) -> Option<i64> {
        self.text().parse().ok()
    }
}

impl Lenient for Frame {
    fn items(&self) -> &[Frame] {
        if let Self::Array(items) = self { items } else { &[] }
    }

    fn bytes(&self) -> Vec<u8> {
        match self {
            Self::SimpleString(bytes) | Self::BulkString(bytes) => bytes.clone(),
            Self::Integer(number) => number.to_string().into(),
            _ => Vec::new(),
        }
    }
}
