//! A connection to a Redis server or a member, from a `redis://` or `rediss://` address.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, anyhow, bail, ensure};
use percent_encoding::percent_decode_str;
use redis_protocol::resp2::decode::decode;
pub(super) use redis_protocol::resp2::types::OwnedFrame as Frame;
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, ServerName};

const TIMEOUT: Duration = Duration::from_secs(60);
const PORT_DEFAULT: u16 = 6379;

pub(super) type Words = Vec<Vec<u8>>;

/// Makes a command of anything that is bytes.
macro_rules! words {
    ($($word:expr),*) => { vec![$(AsRef::<[u8]>::as_ref(&$word).to_vec()),*] };
}
pub(super) use words;

#[derive(Debug, PartialEq)]
pub(super) struct Address {
    has_tls: bool,
    /// What follows AUTH.
    login: Words,
    host: String,
    port: u16,
    pub(super) db: Option<usize>,
}

impl Address {
    /// Errors never quote the address, which may hold a password.
    pub(super) fn parse(url: &str) -> anyhow::Result<Self> {
        let expected =
            "expected redis://[USER:PASSWORD@]HOST[:PORT][/DATABASE], or rediss:// for TLS";
        let (scheme, rest) = url.trim().split_once("://").context(expected)?;
        ensure!(["redis", "rediss"].contains(&scheme), expected);
        let (login, rest) = rest.rsplit_once('@').unwrap_or(("", rest));
        let (place, db) = rest.split_once('/').unwrap_or((rest, ""));
        let (host, port) = match place.rsplit_once(':').filter(|_| !place.ends_with(']')) {
            Some((host, port)) => (host, port.parse().context(expected)?),
            None => (place, PORT_DEFAULT),
        };
        let login = login
            .splitn(2, ':')
            .filter(|it| !it.is_empty())
            .map(|it| percent_decode_str(it).collect());
        let db = (!db.is_empty()).then(|| db.parse()).transpose().context(expected)?;
        Ok(Self {
            has_tls: scheme == "rediss",
            login: login.collect(),
            host: host.trim_matches(['[', ']']).into(),
            port,
            db,
        })
    }
}

trait Stream: Read + Write {}
impl<T: Read + Write> Stream for T {}

pub(super) struct Link {
    /// Its host and port.
    pub(super) name: String,
    stream: Box<dyn Stream>,
    unparsed: Vec<u8>,
}

fn encrypt(socket: TcpStream, host: &str, authorities: &Path) -> anyhow::Result<Box<dyn Stream>> {
    let mut roots = rustls::RootCertStore::empty();
    let certificates = CertificateDer::pem_file_iter(authorities);
    roots.add_parsable_certificates(
        certificates.with_context(|| format!("cannot read {}", authorities.display()))?.flatten(),
    );
    let config = rustls::ClientConfig::builder_with_provider(hedgerow_net::provider())
        .with_safe_default_protocol_versions()?
        .with_root_certificates(roots)
        .with_no_client_auth();
    let connection =
        rustls::ClientConnection::new(Arc::new(config), ServerName::try_from(host.to_owned())?)?;
    Ok(Box::new(rustls::StreamOwned::new(connection, socket)))
}

impl Link {
    pub(super) fn open(
        Address { has_tls, login, host, port, .. }: &Address,
        authorities: &Path,
    ) -> anyhow::Result<Self> {
        let name = format!("{host}:{port}");
        let socket =
            TcpStream::connect((&**host, *port)).with_context(|| format!("cannot reach {name}"))?;
        socket.set_nodelay(true)?;
        socket.set_read_timeout(Some(TIMEOUT))?;
        let stream = if *has_tls { encrypt(socket, host, authorities)? } else { Box::new(socket) };
        let mut link = Self { name, stream, unparsed: Vec::new() };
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

    fn exchange(&mut self, commands: &[Words]) -> anyhow::Result<Vec<Frame>> {
        let mut request = Vec::new();
        for words in commands {
            write!(request, "*{}\r\n", words.len())?;
            for word in words {
                write!(request, "${}\r\n", word.len())?;
                [word, &b"\r\n"[..]].iter().for_each(|part| request.extend_from_slice(part));
            }
        }
        self.stream.write_all(&request)?;
        self.stream.flush()?;
        let (mut replies, mut start, mut buffer) = (Vec::new(), 0, vec![0; 256 << 10]);
        while replies.len() < commands.len() {
            match decode(&self.unparsed[start..])
                .map_err(|_| anyhow!("it does not speak Redis's protocol"))?
            {
                Some((reply, length)) => {
                    replies.push(reply);
                    start += length;
                }
                None => match self.stream.read(&mut buffer)? {
                    0 => bail!("it closed the connection"),
                    count => self.unparsed.extend_from_slice(&buffer[..count]),
                },
            }
        }
        self.unparsed.drain(..start);
        Ok(replies)
    }
}

/// Reads replies leniently: whatever is not there is empty.
pub(super) trait Shape {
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

impl Shape for Frame {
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn addresses_read_as_clients_write_them() {
        let parse =
            |url| Address::parse(url).map(|it| (it.has_tls, it.login, it.host, it.port, it.db));
        assert_eq!(parse("redis://db").unwrap(), (false, vec![], "db".into(), 6379, None));
        assert_eq!(
            parse(" rediss://:p%40:w@[::1]:7/3\n").unwrap(),
            (true, words!["p@:w"], "::1".into(), 7, Some(3))
        );
        assert_eq!(
            parse("redis://app:a/b@[::1]/").unwrap(),
            (false, words!["app", "a/b"], "::1".into(), 6379, None)
        );
        for url in ["db:6379", "http://:secret@db", "redis://:secret@db:port", "redis://db/x"] {
            assert!(!format!("{:#}", parse(url).unwrap_err()).contains("secret"));
        }
    }
}
