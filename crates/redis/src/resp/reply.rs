//! Writes replies.

use hedgerow_machine::memory::Gathered;

use crate::error::Outcome;
use crate::number::{parse_integer, print_double};
use crate::outlet::Streaming;

/// The replies to one query, or to one batch of commands, stop growing at this size.
const REPLY_BYTES_MAX: usize = 512 << 20;

/// A reply that is cut short keeps no more room than this, since it may wait long for a worker or its client.
const SPARE_BYTES_MAX: usize = 4 << 10;

/// The version of RESP that a client speaks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// The bytes of some replies, as they are written.
#[derive(Debug)]
pub(crate) struct Reply {
    bytes: Vec<u8>,
    pub(crate) protocol: Protocol,
    wanted: bool,
    overflowed: bool,
    /// The size of the batch's earlier replies.
    pub(crate) bytes_before: usize,
    /// With those, its strings stop at this size.
    bytes_max: usize,
    gathered: Gathered,
    streaming: Option<Box<Streaming>>,
    /// How many bytes have been streamed. Offsets count them too.
    sent: usize,
    /// Whether the command that is running may have to take back what it has written.
    is_held_back: bool,
}

/// Each of the whole replies that follow each other in `bytes`.
pub(crate) fn split_replies(mut bytes: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let (mut end, mut missing) = (0, 1_usize);
        while missing > 0 {
            let line = bytes.get(end..)?;
            let line = &line[..memchr::memchr(b'\r', line)?];
            let (&kind, digits) = line.split_first()?;
            let count = || usize::try_from(parse_integer(digits)?).ok();
            (end, missing) = (end + line.len() + 2, missing - 1);
            match kind {
                b'$' | b'=' => end = end.checked_add(count().map_or(0, |len| len + 2))?,
                b'*' | b'~' | b'>' => missing = missing.checked_add(count().unwrap_or(0))?,
                b'%' => missing = missing.checked_add(2 * count().unwrap_or(0))?,
                _ => {}
            }
        }
        bytes.split_off(..end)
    })
}

impl Reply {
    /// The text of the error that it starts with, if it does.
    pub(crate) fn error_text(&self) -> Option<&[u8]> {
        self.bytes.strip_prefix(b"-")
    }

    /// A reply that is not `wanted` stays empty, at next to no cost.
    pub(crate) fn new(protocol: Protocol, wanted: bool) -> Self {
        Self {
            bytes: Vec::new(),
            protocol,
            wanted,
            overflowed: false,
            bytes_before: 0,
            bytes_max: REPLY_BYTES_MAX,
            gathered: Gathered::default(),
            streaming: None,
            sent: 0,
            is_held_back: false,
        }
    }

    /// Reserves room for about that many bytes, so that short replies need no reallocation.
    pub(crate) fn expect_bytes(&mut self, bytes: usize) {
        if self.wanted {
            self.bytes.reserve(bytes.min(SPARE_BYTES_MAX));
        }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted
    }

    /// Whether more of this command's reply would be kept.
    pub(crate) fn has_room(&self) -> bool {
        self.wanted && !self.overflowed
    }

    /// Sends what grows long to the session from now on, instead of keeping it.
    pub(crate) fn stream(&mut self, streaming: Streaming) {
        self.streaming = Some(streaming.into());
    }

    /// Keeps all that follows, since it may yet be changed.
    pub(crate) fn hold_back(&mut self) {
        self.is_held_back = true;
    }

    /// All that has not been streamed.
    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    pub(crate) fn len(&self) -> usize {
        self.sent + self.bytes.len()
    }

    pub(crate) fn truncate(&mut self, len: usize) {
        if len < self.sent {
            self.streaming.take().inspect(|streaming| streaming.break_off());
        }
        self.bytes.truncate(len.saturating_sub(self.sent));
        self.bytes.shrink_to(2 * self.bytes.len() + SPARE_BYTES_MAX);
    }

    /// Lets `write` give one command's reply, and puts an error in its place if it fails or is too
    /// large.
    pub(crate) fn bounded(&mut self, write: impl FnOnce(&mut Self) -> Outcome) {
        let (start, outcome) = (self.len(), write(self));
        let error = match (&outcome, std::mem::take(&mut self.overflowed)) {
            (Ok(()), false) => return,
            (Ok(()), true) => b"ERR the command ran, but the replies waiting here exceed 512 MiB",
            (Err(error), _) => error.text(),
        };
        self.truncate(start);
        self.error(error);
    }

    /// Lets `write` add to the reply. Returns `None` if it is then unfinished, since it would have passed
    /// `bytes_max`.
    pub(crate) fn within(
        &mut self,
        bytes_max: usize,
        write: impl FnOnce(&mut Self) -> Outcome,
    ) -> Option<Outcome> {
        self.bytes_max = REPLY_BYTES_MAX.min(self.bytes_before + bytes_max);
        let outcome = write(self);
        self.bytes_max = REPLY_BYTES_MAX;
        (!std::mem::take(&mut self.overflowed)).then_some(outcome)
    }

    /// Puts what `write` writes before all that has been written since `start`, which must have been
    /// [held back](Self::hold_back).
    pub(crate) fn insert(&mut self, start: usize, write: impl FnOnce(&mut Self)) {
        let end = self.len();
        write(self);
        self.bytes[start - self.sent..].rotate_left(end - start);
    }

    pub(crate) fn raw(&mut self, bytes: &[u8]) {
        if self.wanted {
            self.bytes.extend_from_slice(bytes);
        }
    }

    fn header(&mut self, kind: u8, number: impl itoa::Integer) {
        if self.wanted {
            self.bytes.push(kind);
            self.bytes.extend_from_slice(itoa::Buffer::new().format(number).as_bytes());
            self.bytes.extend_from_slice(b"\r\n");
        }
    }

    pub(crate) fn ok(&mut self) {
        self.raw(b"+OK\r\n");
    }

    /// `text` may quote a client, whose line ends must not end the reply.
    pub(crate) fn line(&mut self, kind: u8, text: &[u8]) {
        if self.wanted {
            let one_line =
                text.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte });
            self.bytes.extend([kind].into_iter().chain(one_line).chain(*b"\r\n"));
        }
    }

    pub(crate) fn status(&mut self, text: &str) {
        self.line(b'+', text.as_bytes());
    }

    /// `text` starts with its code.
    pub(crate) fn error(&mut self, text: &[u8]) {
        self.line(b'-', text);
    }

    pub(crate) fn integer_or_null(&mut self, value: Option<i64>) {
        match value {
            Some(value) => self.integer(value),
            None => self.null(),
        }
    }

    pub(crate) fn double(&mut self, value: f64) {
        if self.wanted {
            self.decimal(&print_double(value));
        }
    }

    /// A double that has been printed already.
    pub(crate) fn decimal(&mut self, digits: &str) {
        match self.protocol {
            Protocol::Resp2 => self.bulk(digits),
            Protocol::Resp3 => self.line(b',', digits.as_bytes()),
        }
    }

    pub(crate) fn double_or_null(&mut self, value: Option<f64>) {
        match value {
            Some(value) => self.double(value),
            None => self.null(),
        }
    }

    pub(crate) fn integer(&mut self, value: i64) {
        self.header(b':', value);
    }

    pub(crate) fn count(&mut self, count: usize) {
        self.header(b':', count);
    }

    pub(crate) fn bulk(&mut self, value: impl AsRef<[u8]>) {
        self.bulk_with(value.as_ref().len(), |bytes| bytes.extend_from_slice(value.as_ref()));
    }

    /// `fill` appends `len` bytes, and is called only if they are wanted and fit.
    pub(crate) fn bulk_with(&mut self, len: usize, fill: impl FnOnce(&mut Vec<u8>)) {
        if let Some(streaming) =
            self.streaming.as_ref().filter(|_| !self.is_held_back && !self.overflowed)
        {
            self.sent += streaming.offer(&mut self.bytes);
        }
        let total = self.bytes.len() + len;
        self.overflowed |= self.bytes_before + total > self.bytes_max;
        // While the buffer grows, its bytes are held twice.
        self.overflowed |= self.has_room() && !self.gathered.reach(total + self.bytes.len());
        if self.has_room() {
            self.header(b'$', len);
            self.bytes.reserve(len + 2);
            fill(&mut self.bytes);
            self.raw(b"\r\n");
        }
    }

    /// Writes a bulk string but for its `value`, which the caller keeps. Returns all that goes before that.
    pub(crate) fn split_at_bulk(&mut self, value: &[u8]) -> Vec<u8> {
        self.header(b'$', value.len());
        std::mem::replace(&mut self.bytes, b"\r\n".to_vec())
    }

    pub(crate) fn bulk_or_null(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.bulk(value),
            None => self.null(),
        }
    }

    pub(crate) fn bulks(&mut self, values: &[impl AsRef<[u8]>]) {
        self.array(values.len());
        values.iter().for_each(|value| self.bulk(value));
    }

    /// A map's key, to be followed by its value.
    pub(crate) fn field(&mut self, name: &str) -> &mut Self {
        self.bulk(name);
        self
    }

    /// Text for people, which RESP3 clients print without quoting.
    pub(crate) fn text(&mut self, text: &str) {
        self.verbatim(*b"txt", text.as_bytes());
    }

    pub(crate) fn verbatim(&mut self, format: [u8; 3], text: &[u8]) {
        if self.protocol == Protocol::Resp2 {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        [&format[..], b":", text, b"\r\n"].into_iter().for_each(|part| self.raw(part));
    }

    pub(crate) fn either<T>(&self, resp2: T, resp3: T) -> T {
        if self.protocol == Protocol::Resp2 { resp2 } else { resp3 }
    }

    pub(crate) fn null(&mut self) {
        self.raw(self.either(b"$-1\r\n".as_slice(), b"_\r\n"));
    }

    pub(crate) fn null_array(&mut self) {
        self.raw(self.either(b"*-1\r\n".as_slice(), b"_\r\n"));
    }

    pub(crate) fn array(&mut self, elements: usize) {
        self.header(b'*', elements);
    }

    pub(crate) fn set(&mut self, elements: usize) {
        self.header(self.either(b'*', b'~'), elements);
    }

    pub(crate) fn map(&mut self, pairs: usize) {
        self.header(self.either(b'*', b'%'), self.either(2 * pairs, pairs));
    }

    /// A message that answers no request.
    pub(crate) fn push(&mut self, elements: usize) {
        self.header(self.either(b'*', b'>'), elements);
    }

    /// An array that is flat in RESP2. Each pair starts with [`pair`](Self::pair).
    pub(crate) fn pairs(&mut self, pairs: usize) {
        self.array(self.either(2 * pairs, pairs));
    }

    pub(crate) fn pair(&mut self) {
        self.raw(self.either(b"".as_slice(), b"*2\r\n"));
    }

    /// A map that is an array of pairs in RESP2. Each starts with [`map_pair`](Self::map_pair).
    pub(crate) fn map_or_pairs(&mut self, pairs: usize) {
        self.header(self.either(b'*', b'%'), pairs);
    }

    pub(crate) fn map_pair(&mut self) {
        self.raw(self.either(b"*2\r\n".as_slice(), b""));
    }
}
