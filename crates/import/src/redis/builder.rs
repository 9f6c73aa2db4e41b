//! The commands that build a key from the parts of its value, without I/O.

use std::rc::Rc;

use hedgerow_redis::LOGGED_STRING_BYTES_MAX;
use hedgerow_redis::rdb::Part;

use super::link::{Words, slices, words};

/// A command that adds elements takes no more of them once it is this long.
pub(super) const COMMAND_BYTES: usize = 1 << 20;

/// Or once it has this many words. So it fits the allowance, and needs no worker.
const COMMAND_WORDS: usize = 1024;

/// A longer string is written in parts, since a member with little memory takes no long request.
const STRING_PART_BYTES: usize = 2 << 20;

pub(super) fn write_string(key: &[u8], value: &[u8]) -> Vec<Words> {
    let (first, rest) = value.split_at(value.len().min(STRING_PART_BYTES));
    let appends = rest.chunks(STRING_PART_BYTES).map(|part| words!["APPEND", key, part]);
    [words!["SET", key, first]].into_iter().chain(appends).collect()
}

pub(super) fn size_of_command(words: &Words) -> usize {
    words.iter().map(Vec::len).sum()
}

/// As TYPE names that of a value with this part.
pub(super) fn kind_of(part: Part<'_>) -> &'static str {
    match part {
        Part::String(_) => "string",
        Part::Element(_) => "list",
        Part::Member(_) => "set",
        Part::Scored { .. } => "zset",
        Part::Field { .. } => "hash",
        Part::Foreign(_) => "module",
        _ => "stream",
    }
}

/// A command that takes more elements.
struct Open {
    words: Words,
    /// How many of those come before the elements.
    header_words: usize,
    bytes: usize,
}

/// Builds one key, which must not exist yet.
pub(super) struct Builder {
    pub(super) key: Rc<[u8]>,
    /// When it expires, until a command has said so.
    date: Option<i64>,
    open: Option<Open>,
    /// The start of the command for the latest consumer's pending entries.
    consumer: Words,
    /// The commands that are ready, for the caller to take.
    pub(super) commands: Vec<Words>,
}

impl Builder {
    pub(super) fn new(key: &[u8], date: Option<i64>) -> Self {
        // No command takes an earlier date, and that one has passed as well.
        let date = date.map(|date| date.max(1));
        Self { key: key.into(), date, open: None, consumer: Words::new(), commands: Vec::new() }
    }

    fn close(&mut self) {
        self.commands.extend(self.open.take().map(|open| open.words));
    }

    fn push(&mut self, command: Words) {
        self.close();
        self.commands.push(command);
    }

    /// Adds an element to the command that starts with `header`.
    fn extend(&mut self, header: &[&[u8]], element: &[&[u8]]) {
        let takes_more = |open: &Open| {
            open.bytes < COMMAND_BYTES
                && open.words.len() < COMMAND_WORDS
                && open.words[..open.header_words] == *header
        };
        if !self.open.as_ref().is_some_and(takes_more) {
            self.close();
        }
        let open = self.open.get_or_insert_with(|| Open {
            words: header.iter().map(|word| word.to_vec()).collect(),
            header_words: header.len(),
            bytes: 0,
        });
        open.bytes += element.iter().map(|word| word.len()).sum::<usize>();
        open.words.extend(element.iter().map(|word| word.to_vec()));
    }

    /// It passes over a part that is foreign.
    pub(super) fn add(&mut self, part: Part<'_>) {
        let key = &*self.key.clone();
        match part {
            Part::Foreign(_) => {}
            Part::String(value) => self.add_string(key, value),
            Part::Element(element) => self.extend(&[b"RPUSH", key], &[element]),
            Part::Member(name) => self.extend(&[b"SADD", key], &[name]),
            Part::Scored { name, score } => {
                self.extend(&[b"ZADD", key], &[format!("{score:e}").as_bytes(), name])
            }
            Part::Field { name, value, date: None } => self.extend(&[b"HSET", key], &[name, value]),
            Part::Field { name, value, date: Some(date) } => {
                // It leaves the command for the other fields open, since a hash has no order.
                self.commands.push(words![
                    "HSETEX",
                    key,
                    "PXAT",
                    date.max(1).to_string(),
                    "FIELDS",
                    "1",
                    name,
                    value
                ]);
            }
            _ => self.add_to_stream(key, part),
        }
    }

    fn add_string(&mut self, key: &[u8], value: &[u8]) {
        self.commands.extend(write_string(key, value));
        if value.len() <= STRING_PART_BYTES
            && let Some((set, date)) = self.commands.last_mut().zip(self.date.take())
        {
            set.extend(words!["PXAT", date.to_string()]);
        }
    }

    fn add_to_stream(&mut self, key: &[u8], part: Part<'_>) {
        match part {
            Part::Entry { id, words } => {
                let fields = words.iter().map(|word| word.to_vec());
                self.push(words!["XADD", key, id.to_string()].into_iter().chain(fields).collect());
            }
            Part::History { last_id, entries_added, max_deleted_id } => {
                create_stream(key).into_iter().for_each(|command| self.push(command));
                let (added, deleted) = (entries_added.to_string(), max_deleted_id.to_string());
                self.push(words![
                    "XSETID",
                    key,
                    last_id.to_string(),
                    "ENTRIESADDED",
                    added,
                    "MAXDELETEDID",
                    deleted
                ]);
            }
            Part::Group { name, last_id, entries_read } => {
                let read = entries_read.unwrap_or(-1).to_string();
                self.push(words![
                    "XGROUP",
                    "CREATE",
                    key,
                    name,
                    last_id.to_string(),
                    "ENTRIESREAD",
                    read
                ]);
            }
            Part::Consumer { group, name, seen_at, active_at } => {
                let [seen, active] =
                    [seen_at, active_at.unwrap_or(-1)].map(|date| date.to_string());
                self.consumer = words!["IMPORT", "CONSUMER", key, group, name, seen, active];
                self.push(self.consumer.clone());
            }
            Part::Pending { id, delivered_at, count, .. } => {
                let consumer = std::mem::take(&mut self.consumer);
                let element = [id.to_string(), delivered_at.to_string(), count.to_string()];
                self.extend(&slices(&consumer), &element.each_ref().map(String::as_bytes));
                self.consumer = consumer;
            }
            _ => unreachable!("the other parts are no stream's"),
        }
    }

    /// The last commands are ready after this.
    pub(super) fn finish(&mut self) {
        self.close();
        self.commands
            .extend(self.date.take().map(|date| words!["PEXPIREAT", self.key, date.to_string()]));
    }
}

/// Only a group can make a stream that has no entries.
pub(super) fn create_stream(key: &[u8]) -> [Words; 2] {
    [words!["XGROUP", "CREATE", key, "", "0", "MKSTREAM"], words!["XGROUP", "DESTROY", key, ""]]
}

/// Why no request can hold a command, if none can.
pub(super) fn oversize(words: &Words) -> Option<&'static str> {
    (size_of_command(words) > LOGGED_STRING_BYTES_MAX).then_some("it has a value of over 64 MiB")
}
