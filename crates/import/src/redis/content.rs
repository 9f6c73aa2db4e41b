//! Whether a database of the source has keys.
//!
//! `INFO` cannot settle that: some servers leave its counts out, and others count only now and then.

use anyhow::ensure;

use super::link::{Frame, Link, Scan, words};

/// How `SELECT` says that there is no such database.
const NO_SUCH_DATABASE: [&str; 3] = [
    "ERR DB index is out of range",
    "ERR invalid DB index",
    "ERR SELECT is not allowed in cluster mode",
];

/// No Redis can be set up to have this database.
const IMPOSSIBLE_DATABASE: usize = i32::MAX as usize;

pub(super) fn says_absent(refusal: &str) -> bool {
    NO_SUCH_DATABASE.iter().any(|it| refusal.starts_with(it))
}

/// What one database of the source holds.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Content {
    /// The source has no database of that number.
    Absent,
    Empty,
    Keys,
}

impl Content {
    /// The inner error is the source's refusal to show the database.
    pub(super) fn probe(source: &mut Link, db: usize) -> anyhow::Result<Result<Self, String>> {
        if let Some(refusal) = source.try_select(db)? {
            return Ok(if says_absent(&refusal) { Ok(Self::Absent) } else { Err(refusal) });
        }
        if let Frame::Error(refusal) = source.ask(&[words!["SCAN", "0", "COUNT", "1"]])?.remove(0) {
            return Ok(Err(refusal));
        }
        let mut scan = Scan::default();
        while let Some(names) = scan.next(source)? {
            if !names.is_empty() {
                return Ok(Ok(Self::Keys));
            }
        }
        Ok(Ok(Self::Empty))
    }
}

/// A server that ignores `SELECT` would show the same keys in databases without end.
pub(super) fn ensure_databases_end(source: &mut Link) -> anyhow::Result<()> {
    ensure!(
        source.try_select(IMPOSSIBLE_DATABASE)?.is_some(),
        "{} accepts any number for a database; end its URL with the one to copy, such as /0",
        source.name
    );
    Ok(())
}
