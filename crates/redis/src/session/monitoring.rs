//! The lines that MONITOR shows.

use std::io::Write;
use std::time::Duration;

use super::client::Client;
use super::observer::redacted;
use crate::commands::Command;
use crate::events::shared_piece;
use crate::registry::Address;

/// A line shows this much of a command's words.
const SHOWN_BYTES_MAX: usize = 1 << 20;

fn push_quoted(line: &mut Vec<u8>, word: &[u8]) {
    line.extend(b" \"");
    for &byte in word {
        match byte {
            0x07 => line.extend(b"\\a"),
            0x08 => line.extend(b"\\b"),
            b'\'' => line.push(byte),
            _ => line.extend(byte.escape_ascii()),
        }
    }
    line.push(b'"');
}

impl Client {
    /// Shows a command to the monitors of its user, unless it is an administrator's.
    #[cold]
    pub(super) fn tell_monitors(&self, command: &Command, words: &[&[u8]], now: Duration) {
        if command.reference().fact("flags").contains(&"admin") {
            return;
        }
        let (date, (db, peer)) = (self.server.date(now), {
            let profile = self.mailbox.profile();
            (profile.choices.db, profile.peer.clone())
        });
        let peer = match peer {
            Address::Unix(path) => format!("unix:{path}"),
            other => other.to_string(),
        };
        let mut line =
            format!("+{}.{:06} [{db} {peer}]", date.as_secs(), date.subsec_micros()).into_bytes();
        let (mut room, mut hidden_bytes) = (SHOWN_BYTES_MAX, 0);
        for word in redacted(command, words) {
            let (shown, hidden) = word.split_at(word.len().min(room));
            if room > 0 {
                push_quoted(&mut line, shown);
            }
            room = room.saturating_sub(shown.len() + 1);
            hidden_bytes += hidden.len();
        }
        if hidden_bytes > 0 {
            _ = write!(line, " \"... ({hidden_bytes} more bytes)\"");
        }
        line.extend(b"\r\n");
        self.server.registry.tell_monitors(self.user(), shared_piece(line, &self.server.memory));
    }
}
