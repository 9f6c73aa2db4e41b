//! The halves of a plain blocking client, for importing, benchmarks and tests.

use std::io::{self, Read};

use bytes::{Buf, BytesMut};
use redis_protocol::resp2::decode::decode;
pub use redis_protocol::resp2::types::OwnedFrame as Frame;

use crate::commands::{Command, Handler, Keys};
use crate::item;
use crate::program::ItemLimit;
use crate::resp::Parser;

/// Reads grow with a long reply, which is parsed from its start after each.
const READ_BYTES_MIN: usize = 16 << 10;
const READ_BYTES_MAX: usize = 256 << 10;

/// Appends a command to `request`.
pub fn push_command(request: &mut Vec<u8>, words: &[impl AsRef<[u8]>]) {
    let mut digits = itoa::Buffer::new();
    let mut push_header = |request: &mut Vec<u8>, kind: u8, count: usize| {
        request.push(kind);
        request.extend_from_slice(digits.format(count).as_bytes());
        request.extend_from_slice(b"\r\n");
    };
    push_header(request, b'*', words.len());
    for word in words.iter().map(AsRef::as_ref) {
        push_header(request, b'$', word.len());
        request.extend_from_slice(word);
        request.extend_from_slice(b"\r\n");
    }
}

/// A signal interrupts a read that has a timeout.
fn read(input: &mut impl Read, buffer: &mut [u8]) -> io::Result<usize> {
    loop {
        match input.read(buffer) {
            Err(error) if error.kind() == io::ErrorKind::Interrupted => {}
            outcome => return outcome,
        }
    }
}

/// The keys that a command names, or `None` if Hedgerow has no such command. Channels are no keys.
pub fn keys_of<'a>(words: &[&'a [u8]]) -> Option<Vec<&'a [u8]>> {
    Some(match Command::resolve(words).ok()?.keys {
        Keys::Channels { .. } => Vec::new(),
        keys => keys.among(words).to_vec(),
    })
}

/// Whether a command is about the connection, the server or its users. No server logs such a one, or sends it to replicas.
pub fn is_about_server(words: &[&[u8]]) -> bool {
    Command::resolve(words).is_ok_and(|command| {
        matches!(command.handler, Handler::Session(_) | Handler::Subcommands(_))
            || command.may_administer()
            || command.is_kill()
            || command.name.starts_with("import|")
    })
}

/// Reads the commands of an append-only file or of a replication stream.
#[derive(Debug)]
pub struct Commands {
    parser: Parser,
    buffer: BytesMut,
    /// How many bytes have been taken, which is up to the end of a command after each.
    pub offset: u64,
}

impl Commands {
    /// For an input that starts at that `offset`.
    pub fn at(offset: u64) -> Self {
        let parser = Parser::new(ItemLimit { value_bytes: crate::STRING_BYTES_MAX });
        Self { parser, buffer: BytesMut::new(), offset }
    }

    /// Whether it has read further than the end of the last command.
    pub fn has_more(&self) -> bool {
        !self.buffer.is_empty()
    }

    /// Returns whether there was more.
    fn fill(&mut self, input: &mut impl Read) -> io::Result<bool> {
        let filled = self.buffer.len();
        self.buffer.resize(filled + READ_BYTES_MIN, 0);
        let count = read(input, &mut self.buffer[filled..]);
        self.buffer.truncate(filled + *count.as_ref().unwrap_or(&0));
        count.map(|count| count > 0)
    }

    /// The next command, or `None` if the input ends before it. A comment is one whose first word starts with `#`.
    pub fn next(&mut self, input: &mut impl Read) -> io::Result<Option<Vec<Vec<u8>>>> {
        let damaged = |why: String| {
            io::Error::new(io::ErrorKind::InvalidData, format!("it is damaged: {why}"))
        };
        if !self.has_more() && !self.fill(input)? {
            return Ok(None);
        } else if !matches!(self.buffer[0], b'*' | b'#') {
            return Err(damaged("no command starts there".into()));
        }
        loop {
            let mut rest = &self.buffer[..];
            let item = self.parser.next(&mut rest).map_err(|why| damaged(why.to_string()))?;
            let words = item
                .and_then(|it| item::split(it).next())
                .map(|it| it.iter().map(|word| word.to_vec()).collect());
            let taken = self.buffer.len() - rest.len();
            self.buffer.advance(taken);
            self.offset += taken as u64;
            if words.is_some() {
                self.parser.release();
                return Ok(words);
            } else if !self.fill(input)? {
                return Err(io::Error::new(
                    io::ErrorKind::UnexpectedEof,
                    "it is cut short amid a command",
                ));
            }
        }
    }
}

/// Reads one connection's replies, in RESP2.
#[derive(Debug, Default)]
pub struct Replies(BytesMut);

impl Replies {
    /// Waits for the next.
    pub fn next(&mut self, stream: &mut impl Read) -> io::Result<Frame> {
        let foreign = |_| io::Error::other("it does not speak Redis's protocol");
        loop {
            if let Some((frame, length)) = decode(&self.0).map_err(foreign)? {
                self.0.advance(length);
                return Ok(frame);
            }
            let mut buffer = vec![0; self.0.len().clamp(READ_BYTES_MIN, READ_BYTES_MAX)];
            match read(stream, &mut buffer)? {
                0 => {
                    let kind = io::ErrorKind::UnexpectedEof;
                    return Err(io::Error::new(kind, "it closed the connection"));
                }
                count => self.0.extend_from_slice(&buffer[..count]),
            }
        }
    }
}
