//! A connection to a Redis server or a member.

use std::collections::BTreeSet;
use std::io::{self, Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::time::Duration;

use anyhow::{Context, bail, ensure};
pub(super) use hedgerow_redis::client::Frame;
use hedgerow_redis::client::{Replies, push_command};
use rustls::{ClientConnection, StreamOwned};

use super::PAGE;
use super::server::Info;
use crate::address::tls_hint;
use crate::{Address, QUICK_TIMEOUT, TIMEOUT, Tls};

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

pub(super) fn slices(words: &Words) -> Vec<&[u8]> {
    words.iter().map(Vec::as_slice).collect()
}

/// A socket, with or without TLS.
pub(super) trait Stream: Read + Write + Send {}
impl<T: Read + Write + Send> Stream for T {}

/// A connection that has logged in and selected a database.
pub(super) struct Link {
    /// Its host and port.
    pub(super) name: String,
    /// The user that it has logged in as.
    pub(super) user: Option<String>,
    stream: Box<dyn Stream>,
    /// The one under the stream, if it leads to a server.
    socket: Option<TcpStream>,
    replies: Replies,
    /// The one that is selected, if that is known.
    database: Option<usize>,
    has_answered: bool,
    pub(super) is_broken: bool,
}

fn connect(address: &Address) -> io::Result<TcpStream> {
    let mut outcome = Err(io::ErrorKind::NotFound.into());
    for place in (&*address.host, address.port).to_socket_addrs()? {
        outcome = outcome.or_else(|_| TcpStream::connect_timeout(&place, QUICK_TIMEOUT));
    }
    outcome
}

impl Link {
    pub(super) fn over(name: String, stream: Box<dyn Stream>) -> Self {
        Self {
            name,
            user: None,
            stream,
            socket: None,
            replies: Replies::default(),
            database: Some(0),
            has_answered: false,
            is_broken: false,
        }
    }

    /// To the first of `addresses` that answers.
    pub(super) fn open_any(addresses: &[Address], tls: &Tls) -> anyhow::Result<Self> {
        let (first, others) = addresses.split_first().context("no server is known")?;
        others.iter().fold(Self::open(first, tls), |outcome, other| {
            outcome.or_else(|_| Self::open(other, tls))
        })
    }

    pub(super) fn open(address: &Address, tls: &Tls) -> anyhow::Result<Self> {
        let (name, login) = (address.to_string(), &address.login);
        let socket = connect(address).with_context(|| format!("cannot reach {name}"))?;
        socket.set_nodelay(true)?;
        socket.set_write_timeout(Some(TIMEOUT))?;
        let stream: Box<dyn Stream> = match address.tls(tls, &[])? {
            Some((config, server)) => {
                let mut stream =
                    StreamOwned::new(ClientConnection::new(config, server)?, socket.try_clone()?);
                socket.set_read_timeout(Some(QUICK_TIMEOUT))?;
                stream
                    .conn
                    .complete_io(&mut stream.sock)
                    .with_context(|| format!("no TLS handshake with {name}"))?;
                Box::new(stream)
            }
            None => Box::new(socket.try_clone()?),
        };
        let mut link = Self { socket: Some(socket), ..Self::over(name, stream) };
        link.set_timeout(TIMEOUT)?;
        if !login.is_empty() {
            link.log_in(login)?;
        }
        Ok(link)
    }

    fn log_in(&mut self, login: &[Vec<u8>]) -> anyhow::Result<()> {
        let Frame::Error(why) =
            self.pipeline(&[[words!["AUTH"], login.into()].concat()])?.remove(0)
        else {
            self.user = Some(if let [user, _] = login {
                String::from_utf8_lossy(user).into()
            } else {
                "default".into()
            });
            return Ok(());
        };
        // Sentinels often have no password where their primaries do.
        let is_open_sentinel = Info::read(self).is_ok_and(|info| info.is_of_sentinel());
        ensure!(is_open_sentinel, "{} refused AUTH: {why}", self.name);
        Ok(())
    }

    /// How long it waits for an answer.
    pub(super) fn set_timeout(&self, timeout: Duration) -> io::Result<()> {
        self.socket.iter().try_for_each(|socket| socket.set_read_timeout(Some(timeout)))
    }

    /// For a connection that goes on in another protocol. Every reply must have been read.
    pub(super) fn into_stream(self) -> Box<dyn Stream> {
        self.stream
    }

    /// For one who has sent a SELECT of its own.
    pub(super) fn forget_database(&mut self) {
        self.database = None;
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
        if Some(database) != self.database
            && let Frame::Error(why) =
                self.ask(&[words!["SELECT", database.to_string()]])?.remove(0)
        {
            return Ok(Some(why));
        }
        self.database = Some(database);
        Ok(None)
    }

    /// Returns every error among the replies.
    pub(super) fn pipeline(&mut self, commands: &[Words]) -> anyhow::Result<Vec<Frame>> {
        self.send(commands)?;
        self.receive(commands.len())
    }

    /// The replies must be [received](Self::receive) later, in order.
    pub(super) fn send(&mut self, commands: &[Words]) -> anyhow::Result<()> {
        let mut request = Vec::new();
        commands.iter().for_each(|words| push_command(&mut request, words));
        self.unless_broken(|it| it.stream.write_all(&request).and_then(|()| it.stream.flush()))
    }

    pub(super) fn receive(&mut self, count: usize) -> anyhow::Result<Vec<Frame>> {
        let replies =
            self.unless_broken(|it| (0..count).map(|_| it.replies.next(&mut it.stream)).collect());
        replies.inspect(|_| self.has_answered = true)
    }

    fn unless_broken<T>(
        &mut self,
        work: impl FnOnce(&mut Self) -> io::Result<T>,
    ) -> anyhow::Result<T> {
        let lost = format!("lost the connection to {}{}", self.name, tls_hint(self.has_answered));
        // A late reply would be taken for that of the next command.
        ensure!(!self.is_broken, lost);
        work(self).inspect_err(|_| self.is_broken = true).context(lost)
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
