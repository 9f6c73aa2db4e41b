//! Copying one key, a page at a time.

use hedgerow_redis::STRING_BYTES_MAX;

use super::link::{Frame, Lenient, Words, words};

pub(super) const PAGE: usize = 256;

const COMMAND_BYTES: usize = 1 << 20;

pub(super) struct Key {
    pub(super) name: Vec<u8>,
    pub(super) kind: String,
    /// In milliseconds since the Unix epoch.
    pub(super) deadline: Option<i64>,
    /// Where the next page starts, until there is none.
    pub(super) cursor: Option<String>,
    pub(super) failure: Option<String>,
}

/// The id right after a stream's `id`.
pub(super) fn successor(id: &Frame) -> Option<String> {
    let id = id.text();
    let (millis, sequence) = id.split_once('-')?;
    let next = (u128::from(millis.parse::<u64>().ok()?) << 64
        | u128::from(sequence.parse::<u64>().ok()?))
    .checked_add(1)?;
    Some(format!("{}-{}", next >> 64, next as u64))
}

impl Key {
    pub(super) fn new(name: Vec<u8>, kind: String, deadline: Option<i64>) -> Self {
        let mut key = Self { name, kind, deadline, cursor: Some("0".into()), failure: None };
        if !["string", "list", "set", "hash", "zset", "stream"].contains(&&*key.kind) {
            key.fail(format!("Hedgerow has no type {}", key.kind));
        }
        key
    }

    pub(super) fn fail(&mut self, why: String) {
        self.cursor = None;
        self.failure.get_or_insert(why);
    }

    fn offset(&self) -> usize {
        self.cursor.as_ref().and_then(|it| it.parse().ok()).unwrap_or(0)
    }

    pub(super) fn read_page(&self) -> Words {
        let (name, cursor, count) =
            (&self.name, self.cursor.clone().unwrap_or_default(), PAGE.to_string());
        match &*self.kind {
            "string" => words!["GET", name],
            "list" => words!["LRANGE", name, cursor, (self.offset() + PAGE - 1).to_string()],
            "stream" => words!["XRANGE", name, cursor, "+", "COUNT", count],
            kind => words![format!("{}SCAN", &kind[..1]), name, cursor, "COUNT", count],
        }
    }

    /// Moves on, and returns the commands that write the page.
    pub(super) fn take_page(&mut self, page: &Frame) -> Vec<Words> {
        let is_full = page.items().len() == PAGE;
        let scanned = || Some(page.at(0).text()).filter(|cursor| cursor != "0");
        let (cursor, commands) = match (&*self.kind, page) {
            (_, Frame::Error(error)) => return self.refuse(error),
            (_, Frame::Null) => (None, Vec::new()),
            ("string", _) => (None, vec![words!["SET", self.name, page.bytes()]]),
            ("list", _) => {
                (is_full.then(|| (self.offset() + PAGE).to_string()), self.add("RPUSH", page, &[0]))
            }
            ("set", _) => (scanned(), self.add("SADD", page.at(1), &[0])),
            ("hash", _) => (scanned(), self.add("HSET", page.at(1), &[0, 1])),
            ("zset", _) => (scanned(), self.add("ZADD", page.at(1), &[1, 0])),
            _ => {
                let add = |entry: &Frame| {
                    [
                        words!["XADD", self.name, entry.at(0).bytes()],
                        entry.at(1).items().iter().map(Lenient::bytes).collect(),
                    ]
                    .concat()
                };
                (successor(page.at(PAGE - 1).at(0)), page.items().iter().map(add).collect())
            }
        };
        self.cursor = cursor;
        let size = |words: &Words| words[2..].iter().map(Vec::len).sum::<usize>();
        match commands.iter().any(|it| size(it) > STRING_BYTES_MAX) {
            true => self.refuse("it has a value of over 64 MiB"),
            false => commands,
        }
    }

    fn refuse(&mut self, why: &str) -> Vec<Words> {
        self.fail(why.into());
        Vec::new()
    }

    /// `order` is that in which the command takes the words of one element.
    fn add(&self, command: &str, elements: &Frame, order: &[usize]) -> Vec<Words> {
        let (mut commands, mut bytes) = (Vec::<Words>::new(), usize::MAX);
        for element in elements.items().chunks_exact(order.len()) {
            if bytes > COMMAND_BYTES {
                commands.push(words![command, self.name]);
                bytes = 0;
            }
            for word in order.iter().map(|&at| element[at].bytes()) {
                bytes += word.len();
                commands.last_mut().expect("one has been started").push(word);
            }
        }
        commands
    }
}
