//! Copying a stream: its entries, its last id, and its groups.
//!
//! An entry can be pending in a group after it has been deleted, but `XCLAIM` takes only entries
//! that exist. So a placeholder is added under each such id, claimed, and removed again.

use std::collections::BTreeSet;
use std::fmt;

use super::PAGE;
use super::builder::create_stream;
use super::link::{Frame, Lenient, Link, Words, words};

/// The milliseconds in the upper half, and the sequence number in the lower.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Id(u128);

impl Id {
    fn of(frame: &Frame) -> Option<Self> {
        let text = frame.text();
        let (millis, sequence) = text.split_once('-')?;
        let (millis, sequence) = (millis.parse::<u64>().ok()?, sequence.parse::<u64>().ok()?);
        Some(Self(u128::from(millis) << 64 | u128::from(sequence)))
    }

    /// Where the page after this one starts, if there may be one. Each item starts with its id.
    fn after_page(page: &Frame) -> Option<Self> {
        Self::of(page.at(PAGE - 1).at(0))?.0.checked_add(1).map(Self)
    }
}

impl fmt::Display for Id {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{}-{}", self.0 >> 64, self.0 as u64)
    }
}

/// A stream that is being copied.
#[derive(Default)]
pub(super) struct Stream {
    /// Entries that are added later than the groups were read are left out.
    last_id: Id,
    /// Of the first entry that exists, once it has been seen.
    first_id: Option<Id>,
    /// The pending ids that the copy has not reached yet.
    pending: BTreeSet<Id>,
    placeholders: Vec<Id>,
    /// The commands that make the groups, once the entries are there.
    groups: Vec<Words>,
    /// The `XSETID` that restores the stream's counters.
    counters: Words,
}

/// Redis 6 does not have all the fields.
fn option(name: &str, value: &Frame) -> Words {
    if *value == Frame::Null { Vec::new() } else { words![name, value.bytes()] }
}

impl Stream {
    /// Reads all but the entries. The inner error is the source's refusal.
    pub(super) fn read(source: &mut Link, key: &[u8]) -> anyhow::Result<Result<Self, String>> {
        let mut refusal = None;
        // A refusal has no items, so nothing more is asked about it.
        let mut ask = |question: Words| -> anyhow::Result<Frame> {
            let answer = source.ask(&[question])?.remove(0);
            if let Frame::Error(why) = &answer {
                refusal.get_or_insert(why.clone());
            }
            Ok(answer)
        };
        let groups = ask(words!["XINFO", "GROUPS", key])?;
        let mut stream = Self::default();
        for group in groups.items() {
            let (name, position) = (group.field("name").bytes(), group.field("last-delivered-id"));
            let create = words!["XGROUP", "CREATE", key, name, position.bytes()];
            stream
                .groups
                .push([create, option("ENTRIESREAD", group.field("entries-read"))].concat());
            for consumer in ask(words!["XINFO", "CONSUMERS", key, name])?.items() {
                let consumer = consumer.field("name").bytes();
                stream.groups.push(words!["XGROUP", "CREATECONSUMER", key, name, consumer]);
            }
            let mut cursor = Some(Id::default());
            while let Some(first) = cursor {
                let page =
                    ask(words!["XPENDING", key, name, first.to_string(), "+", PAGE.to_string()])?;
                page.items().iter().for_each(|pending| stream.add_pending(key, &name, pending));
                cursor = Id::after_page(&page);
            }
        }
        let info = ask(words!["XINFO", "STREAM", key])?;
        stream.last_id = Id::of(info.field("last-generated-id")).unwrap_or_default();
        stream.counters = [
            words!["XSETID", key, stream.last_id.to_string()],
            option("ENTRIESADDED", info.field("entries-added")),
            option("MAXDELETEDID", info.field("max-deleted-entry-id")),
        ]
        .concat();
        Ok(refusal.map_or(Ok(stream), Err))
    }

    fn add_pending(&mut self, key: &[u8], group: &[u8], pending: &Frame) {
        let [id, consumer, idle, count] = [0, 1, 2, 3].map(|at| pending.at(at).bytes());
        let claim = words!["XCLAIM", key, group, consumer, "0", id];
        self.groups
            .push([claim, words!["IDLE", idle, "RETRYCOUNT", count, "FORCE", "JUSTID"]].concat());
        self.pending.extend(Id::of(pending.at(0)));
    }

    pub(super) fn read_page(&self, key: &[u8], cursor: &str) -> Words {
        words!["XRANGE", key, cursor, self.last_id.to_string(), "COUNT", PAGE.to_string()]
    }

    /// Where the page after this one starts, if there may be one.
    pub(super) fn cursor_after(page: &Frame) -> Option<String> {
        Id::after_page(page).map(|id| id.to_string())
    }

    /// The commands that add the page's entries, and the placeholders among them.
    pub(super) fn write_page(&mut self, key: &[u8], page: &Frame) -> Vec<Words> {
        let mut commands = Vec::new();
        for entry in page.items() {
            let id = Id::of(entry.at(0)).unwrap_or_default();
            self.first_id.get_or_insert(id);
            self.pending.remove(&id);
            while let Some(&deleted) = self.pending.first().filter(|&&it| it < id) {
                commands.push(self.add_placeholder(key, deleted));
            }
            let fields = entry.at(1).items().iter().map(Lenient::bytes).collect();
            commands.push([words!["XADD", key, entry.at(0).bytes()], fields].concat());
        }
        commands
    }

    fn add_placeholder(&mut self, key: &[u8], id: Id) -> Words {
        self.pending.remove(&id);
        self.placeholders.push(id);
        words!["XADD", key, id.to_string(), "", ""]
    }

    /// The commands that follow the last page.
    pub(super) fn finish(mut self, key: &[u8]) -> Vec<Words> {
        let mut commands = Vec::new();
        while let Some(&deleted) = self.pending.first() {
            commands.push(self.add_placeholder(key, deleted));
        }
        commands.extend(create_stream(key));
        commands.append(&mut self.groups);
        // Placeholders before the first entry are trimmed, since `XDEL` would record a deletion
        // that the source may not have had, and `XSETID` cannot undo that.
        match self.first_id {
            Some(first) => {
                commands.push(words!["XTRIM", key, "MINID", first.to_string()]);
                let later = self.placeholders.iter().filter(|&&id| id > first);
                commands.extend(later.map(|id| words!["XDEL", key, id.to_string()]));
            }
            None => commands.push(words!["XTRIM", key, "MAXLEN", "0"]),
        }
        commands.push(self.counters);
        commands
    }
}
