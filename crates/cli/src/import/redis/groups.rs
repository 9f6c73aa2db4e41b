//! Copying what a stream has beside its entries: its last id, and its groups.

use super::key::{PAGE, successor};
use super::link::{Frame, Lenient, Link, Words, words};

/// Redis 6 does not have all the fields.
fn option(name: &str, value: &Frame) -> Words {
    if *value == Frame::Null { Vec::new() } else { words![name, value.bytes()] }
}

/// The commands that write it all, once the entries are there.
pub(super) fn read(source: &mut Link, key: &[u8]) -> anyhow::Result<Vec<Words>> {
    let stream = source.call(words!["XINFO", "STREAM", key])?;
    let mut commands = vec![
        // Only a group can make a stream that has no entries.
        words!["XGROUP", "CREATE", key, "", "0", "MKSTREAM"],
        words!["XGROUP", "DESTROY", key, ""],
        [
            words!["XSETID", key, stream.field("last-generated-id").bytes()],
            option("ENTRIESADDED", stream.field("entries-added")),
            option("MAXDELETEDID", stream.field("max-deleted-entry-id")),
        ]
        .concat(),
    ];
    for group in source.call(words!["XINFO", "GROUPS", key])?.items() {
        let name = group.field("name").bytes();
        let create =
            words!["XGROUP", "CREATE", key, name, group.field("last-delivered-id").bytes()];
        commands.push([create, option("ENTRIESREAD", group.field("entries-read"))].concat());
        for consumer in source.call(words!["XINFO", "CONSUMERS", key, name])?.items() {
            commands.push(words![
                "XGROUP",
                "CREATECONSUMER",
                key,
                name,
                consumer.field("name").bytes()
            ]);
        }
        let mut cursor = Some("-".to_owned());
        while let Some(first) = cursor {
            let page = source.call(words!["XPENDING", key, name, first, "+", PAGE.to_string()])?;
            for pending in page.items() {
                let [id, consumer, idle, count] = [0, 1, 2, 3].map(|at| pending.at(at).bytes());
                commands.push(words![
                    "XCLAIM",
                    key,
                    name,
                    consumer,
                    "0",
                    id,
                    "IDLE",
                    idle,
                    "RETRYCOUNT",
                    count,
                    "FORCE",
                    "JUSTID"
                ]);
            }
            cursor = successor(page.at(PAGE - 1).at(0));
        }
    }
    Ok(commands)
}
