//! Writes replies.

/// The replies to one query, or to one batch of commands, stop growing at this size.
const REPLY_BYTES_MAX: usize = 512 << 20;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Protocol {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

#[derive(Debug)]
pub(crate) struct Reply {
    bytes: Vec<u8>,
    pub(crate) protocol: Protocol,
    wanted: bool,
    overflowed: bool,
    /// The size of the batch's earlier replies.
    pub(crate) bytes_before: usize,
}

impl Reply {
    /// A reply that is not `wanted` stays empty, at next to no cost.
    pub(crate) fn new(protocol: Protocol, wanted: bool) -> Self {
        Self { bytes: Vec::new(), protocol, wanted, overflowed: false, bytes_before: 0 }
    }

    pub(crate) fn is_wanted(&self) -> bool {
        self.wanted
    }

    pub(crate) fn into_bytes(self) -> Vec<u8> {
        self.bytes
    }

    /// Lets `write` give one command's reply, and puts an error in its place if it is too large.
    pub(crate) fn bounded(&mut self, write: impl FnOnce(&mut Self)) {
        let start = self.bytes.len();
        write(self);
        if std::mem::take(&mut self.overflowed) {
            self.bytes.truncate(start);
            self.error(b"ERR the command ran, but the replies waiting here exceed 512 MiB");
        }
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

    pub(crate) fn status(&mut self, text: &str) {
        [b"+", text.as_bytes(), b"\r\n"].into_iter().for_each(|part| self.raw(part));
    }

    /// `text` starts with its code. It may quote a client, whose line ends must not end the reply.
    pub(crate) fn error(&mut self, text: &[u8]) {
        let one_line = text.iter().map(|&byte| if b"\r\n".contains(&byte) { b' ' } else { byte });
        self.raw(&b"-".iter().copied().chain(one_line).chain(*b"\r\n").collect::<Vec<u8>>());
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
        self.overflowed |= self.bytes_before + self.bytes.len() + len > REPLY_BYTES_MAX;
        if self.wanted && !self.overflowed {
            self.header(b'$', len);
            self.bytes.reserve(len + 2);
            fill(&mut self.bytes);
            self.raw(b"\r\n");
        }
    }

    pub(crate) fn bulk_or_null(&mut self, value: Option<&[u8]>) {
        match value {
            Some(value) => self.bulk(value),
            None => self.null(),
        }
    }

    /// Text for people, which RESP3 clients print without quoting.
    pub(crate) fn text(&mut self, text: &str) {
        if self.protocol == Protocol::Resp2 {
            return self.bulk(text);
        }
        self.header(b'=', text.len() + 4);
        [b"txt:", text.as_bytes(), b"\r\n"].into_iter().for_each(|part| self.raw(part));
    }

    fn either<T>(&self, resp2: T, resp3: T) -> T {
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
}
