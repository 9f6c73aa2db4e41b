//! A connection to a Redis server or a member.

use std::collections::BTreeSet;
use std::io::{Read, Write};
use std::net::TcpStream;

use anyhow::{Context, bail, ensure};
pub(super) use hedgerow_redis::client::Frame;
use hedgerow_redis::client::{Replies, push_command};
use rustls::{ClientConnection, StreamOwned};

use super::PAGE;
use crate::Import;
use crate::{Address, TIMEOUT};

pub(super) type Words = Vec<Vec<u8>>;

/// Makes a command of anything that is bytes.
macro_rules! words {
    ($($word:expr),*) => { vec![$(AsRef::<[u8]>::as_ref(&$word).to_vec()),*] };
}
pub(super) use words;

/// The errors that are about one command. Any other says that the server cannot serve now.
const REFUSALS: [&str; 4] = ["ERR", "NOPERM", "WRONGTYPE", "NOGROUP"];

/// To a command that not every server has, or lets everybody run.
pub(super) enum Answer {
    Reply(Frame),
    UnknownCommand,
    Refusal(String),
}

pub(super) fn is_unknown_command(reply: &Frame) -> bool {
    matches!(reply, Frame::Error(why) if why.starts_with("ERR unknown command"))
}

/// A socket, with or without TLS.
trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

/// A connection that has logged in and selected a database.
pub(super) struct Link {
    /// Its host and port.
    pub(super) name: String,
    /// The user that it has logged in as.
    pub(super) user: Option<String>,
    stream: Box<dyn Stream>,
    replies: Replies,
    database: usize,
    is_broken: bool,
}

impl Link {
    pub(super) fn open(address: &Address, import: &Import) -> anyhow::Result<Self> {
        let (name, login) = (address.to_string(), &address.login);
        let socket = TcpStream::connect((&*address.host, address.port));
        let socket = socket.with_context(|| format!("cannot reach {name}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = match address.tls(import, &[])? {
            Some((config, server)) => {
                Box::new(StreamOwned::new(ClientConnection::new(config, server)?, socket))
            }
            None => Box::new(socket),
        };
        let user = match &login[..] {
            [] => None,
            [_] => Some("default".into()),
            [user, ..] => Some(String::from_utf8_lossy(user).into()),
        };
        let replies = Replies::default();
        let mut link = Self { name, user, stream, replies, database: 0, is_broken: false };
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

    pub(super) fn inquire(&mut self, command: Words) -> anyhow::Result<Answer> {
        Ok(match self.ask(&[command])?.remove(0) {
            reply if is_unknown_command(&reply) => Answer::UnknownCommand,
            Frame::Error(why) => Answer::Refusal(why),
            reply => Answer::Reply(reply),
        })
    }

    /// Returns refusals among the replies, and fails on any other error.
    pub(super) fn ask(&mut self, commands: &[Words]) -> anyhow::Result<Vec<Frame>> {
        let replies = self.pipeline(commands)?;
        for reply in &replies {
            if let Frame::Error(why) = reply
                && !REFUSALS.contains(&why.split(' ').next().unwrap_or_default())
            {
                bail!("{} answered {why}", self.name);
            }
        }
        Ok(replies)
    }

    pub(super) fn select(&mut self, database: usize) -> anyhow::Result<()> {
        match self.try_select(database)? {
            Some(why) => bail!("{} refused to select database {database}: {why}", self.name),
            None => Ok(()),
        }
    }

    /// Returns the server's refusal. Staying in a database sends nothing, so it needs no right.
    pub(super) fn try_select(&mut self, database: usize) -> anyhow::Result<Option<String>> {
        if database != self.database
            && let Frame::Error(why) =
                self.ask(&[words!["SELECT", database.to_string()]])?.remove(0)
        {
            return Ok(Some(why));
        }
        self.database = database;
        Ok(None)
    }

    /// Returns every error among the replies.
    pub(super) fn pipeline(&mut self, commands: &[Words]) -> anyhow::Result<Vec<Frame>> {
        let lost = format!("lost the connection to {}", self.name);
        // A late reply would be taken for that of the next command.
        ensure!(!self.is_broken, lost);
        self.exchange(commands).inspect_err(|_| self.is_broken = true).context(lost)
    }

    fn exchange(&mut self, commands: &[Words]) -> std::io::Result<Vec<Frame>> {
        let mut request = Vec::new();
        commands.iter().for_each(|words| push_command(&mut request, words));
        self.stream.write_all(&request)?;
        self.stream.flush()?;
        commands.iter().map(|_| self.replies.next(&mut self.stream)).collect()
    }
}

/// A walk over the names of a database's keys.
pub(super) struct Scan {
    /// `None` after the last page.
    cursor: Option<String>,
}

impl Default for Scan {
    fn default() -> Self {
        Self { cursor: Some("0".into()) }
    }
}

impl Scan {
    /// The next page, in which no name comes twice.
    pub(super) fn next(&mut self, link: &mut Link) -> anyhow::Result<Option<Words>> {
        let Some(cursor) = self.cursor.take() else { return Ok(None) };
        let page = link.call(words!["SCAN", cursor, "COUNT", PAGE.to_string()])?;
        self.cursor = Some(page.at(0).text()).filter(|cursor| cursor != "0");
        let names = BTreeSet::from_iter(page.at(1).items().iter().map(Lenient::bytes));
        Ok(Some(names.into_iter().collect()))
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
