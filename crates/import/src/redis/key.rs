//! Copying one key, a page at a time, without I/O.

use hedgerow_redis::LOGGED_STRING_BYTES_MAX;

use super::PAGE;
use super::builder::{COMMAND_BYTES, write_string};
use super::lifetime::Lifetime;
use super::link::{Frame, Lenient, Words, words};
use super::stream::Stream;

/// A proxy closes the connection for a longer request.
const REQUEST_BYTES_MAX: usize = LOGGED_STRING_BYTES_MAX + (256 << 10);

const KINDS: [&str; 6] = ["string", "list", "set", "hash", "zset", "stream"];

/// How far the copy of a key has come.
pub(super) enum State {
    /// The next page starts at this cursor.
    Reading(String),
    Copied,
    /// It expired or was deleted at the source meanwhile.
    Gone,
    /// The copy does not have it, for this reason.
    Failed(String),
}

/// One key that is being copied.
pub(super) struct Key {
    pub(super) name: Vec<u8>,
    /// As `TYPE` names it.
    pub(super) kind: String,
    pub(super) state: State,
    pub(super) lifetime: Option<Lifetime>,
    pub(super) stream: Option<Stream>,
    /// Whether the target's key of this name is given up. It stays if the source refuses to be read.
    pub(super) is_overwritten: bool,
}

impl Key {
    /// From the replies to `TYPE`, `PTTL` and `PEXPIRETIME`.
    pub(super) fn new(name: Vec<u8>, [kind, left, date]: &[Frame; 3]) -> Self {
        let mut key = Self {
            name,
            kind: kind.text(),
            state: State::Reading("0".into()),
            lifetime: Lifetime::new(left, date),
            stream: None,
            is_overwritten: false,
        };
        match (kind, left) {
            (Frame::Error(why), _) | (_, Frame::Error(why)) => key.fail(why),
            _ if key.name.len() > LOGGED_STRING_BYTES_MAX => key.fail("its name is over 64 MiB"),
            _ if key.kind == "none" || left.number() == Some(-2) => key.state = State::Gone,
            _ if !KINDS.contains(&&*key.kind) => {
                key.is_overwritten = true;
                key.fail(&format!("Hedgerow has no type {}", key.kind));
            }
            _ => {}
        }
        key
    }

    /// The first cause is kept.
    pub(super) fn fail(&mut self, why: &str) {
        if !matches!(self.state, State::Failed(_)) {
            self.state = State::Failed(why.into());
        }
    }

    pub(super) fn is_reading(&self) -> bool {
        matches!(self.state, State::Reading(_))
    }

    /// What the copy lacks of this key, and why.
    pub(super) fn shortfall(&self) -> Option<String> {
        match &self.state {
            State::Failed(why) => Some(why.clone()),
            _ => None,
        }
    }

    fn cursor(&self) -> &str {
        if let State::Reading(cursor) = &self.state { cursor } else { "" }
    }

    /// Of a list.
    fn offset(&self) -> usize {
        self.cursor().parse().unwrap_or(0)
    }

    pub(super) fn read_page(&self) -> Words {
        let (name, cursor) = (&self.name, self.cursor());
        match (&*self.kind, &self.stream) {
            (_, Some(stream)) => stream.read_page(name, cursor),
            ("string", _) => words!["GET", name],
            ("list", _) => words!["LRANGE", name, cursor, (self.offset() + PAGE - 1).to_string()],
            (kind, _) => {
                words![format!("{}SCAN", &kind[..1]), name, cursor, "COUNT", PAGE.to_string()]
            }
        }
    }

    /// The question whether the fields in a page of a hash expire.
    pub(super) fn read_field_lifetimes(&self, page: &Frame) -> Option<Words> {
        let pairs = if self.kind == "hash" { page.at(1).items() } else { &[] };
        let fields = Words::from_iter(pairs.iter().step_by(2).map(Lenient::bytes));
        let start = words!["HPTTL", self.name, "FIELDS", fields.len().to_string()];
        (!fields.is_empty()).then(|| [start, fields].concat())
    }

    /// Moves on, and returns the commands that write the page. The last page's also finish the key.
    pub(super) fn take_page(&mut self, page: &Frame, field_lifetimes: &Frame) -> Vec<Words> {
        if let (Frame::Error(why), _) | (_, Frame::Error(why)) = (page, field_lifetimes) {
            self.fail(why);
            return Vec::new();
        }
        let mut commands = Vec::new();
        if !std::mem::replace(&mut self.is_overwritten, true) {
            commands.push(words!["DEL", self.name]);
        }
        if *page == Frame::Null {
            self.state = State::Gone;
            return commands;
        }
        commands.extend(self.write_page(page, field_lifetimes));
        self.state = self.cursor_after(page).map_or(State::Copied, State::Reading);
        if !self.is_reading() {
            commands.extend(self.stream.take().into_iter().flat_map(|it| it.finish(&self.name)));
            commands.extend(self.lifetime.map(|it| it.command(&self.name)));
        }
        let is_oversized = |words: &Words| {
            let sizes = || words.iter().map(Vec::len);
            sizes().any(|size| size > LOGGED_STRING_BYTES_MAX)
                || sizes().sum::<usize>() > REQUEST_BYTES_MAX
        };
        if commands.iter().any(is_oversized) {
            self.fail("it has a value of over 64 MiB");
            commands.clear();
        }
        commands
    }

    fn cursor_after(&self, page: &Frame) -> Option<String> {
        match &*self.kind {
            "string" => None,
            "list" => (page.items().len() == PAGE).then(|| (self.offset() + PAGE).to_string()),
            "stream" => Stream::cursor_after(page),
            _ => Some(page.at(0).text()).filter(|cursor| cursor != "0"),
        }
    }

    fn write_page(&mut self, page: &Frame, field_lifetimes: &Frame) -> Vec<Words> {
        let pairs = page.at(1).items().as_chunks().0.iter();
        match (&*self.kind, &mut self.stream) {
            (_, Some(stream)) => stream.write_page(&self.name, page),
            ("string", _) => write_string(&self.name, &page.bytes()),
            ("list", _) => self.add("RPUSH", page.items().iter().map(|element| [element])),
            ("set", _) => self.add("SADD", page.at(1).items().iter().map(|member| [member])),
            ("zset", _) => self.add("ZADD", pairs.map(|[member, score]| [score, member])),
            _ => {
                // A field is written together with the time that it has left, so that it cannot last for ever.
                let (mut lasting, mut expiring) = (Vec::new(), Vec::new());
                for (at, pair @ [field, value]) in pairs.enumerate() {
                    match field_lifetimes.at(at).number().unwrap_or(-1) {
                        -1 => lasting.push(pair.each_ref()),
                        left @ 1.. => {
                            let start = words!["HSETEX", self.name, "PX", left.to_string()];
                            let fields = words!["FIELDS", "1", field.bytes(), value.bytes()];
                            expiring.push([start, fields].concat());
                        }
                        _ => {}
                    }
                }
                [self.add("HSET", lasting.into_iter()), expiring].concat()
            }
        }
    }

    /// Each element has its words in the order that `command` takes.
    fn add<'a, const WORDS: usize>(
        &self,
        command: &str,
        elements: impl Iterator<Item = [&'a Frame; WORDS]>,
    ) -> Vec<Words> {
        let (mut commands, mut bytes) = (Vec::<Words>::new(), usize::MAX);
        for element in elements {
            if bytes > COMMAND_BYTES {
                commands.push(words![command, self.name]);
                bytes = 0;
            }
            for word in element.map(Lenient::bytes) {
                bytes += word.len();
                commands.last_mut().expect("one has been started").push(word);
            }
        }
        commands
    }
}
