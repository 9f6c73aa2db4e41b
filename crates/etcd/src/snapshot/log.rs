//! The files of etcd's log, `member/wal/*.wal`. After a crash they can have writes that its other file lacks.
//!
//! ```text
//! frame:  the record's length u56 | 128 and the length of its padding u8 | record | padding
//! ```

use std::io::{self, Read};

use prost::Message;

use crate::proto::{LogEntry, LogRecord, LoggedRequest};

const ENTRY_RECORD: i64 = 2;
const NORMAL_ENTRY: i32 = 0;

fn is_write(request: &LoggedRequest) -> bool {
    let LoggedRequest { put, delete_range, txn, lease_grant, lease_revoke } = request;
    [put, delete_range, lease_grant, lease_revoke].iter().any(|it| it.is_some())
        || txn.as_ref().is_some_and(|txn| txn.writes())
}

/// `None` at the end. A file is made at its full size with zeros, and a crash can tear its last record.
fn next_record(input: &mut impl Read) -> io::Result<Option<LogRecord>> {
    let mut read = |count: u64| {
        let mut bytes = Vec::new();
        input.take(count).read_to_end(&mut bytes).map(|_| bytes)
    };
    let Ok(header) = read(8)?.try_into().map(u64::from_le_bytes) else { return Ok(None) };
    let record = read(header & (u64::MAX >> 8))?;
    read(header >> 56 & 7)?;
    Ok(LogRecord::decode(&record[..]).ok().filter(|_| !record.is_empty()))
}

/// How many of the entries in one file come after the one at `applied_index`, and are requests to write.
pub fn count_later_writes(mut input: impl Read, applied_index: u64) -> io::Result<u64> {
    let mut count = 0;
    while let Some(record) = next_record(&mut input)? {
        let entry = LogEntry::decode(record.data).ok().filter(|_| record.r#type == ENTRY_RECORD);
        let later = entry.filter(|it| it.index > applied_index && it.r#type == NORMAL_ENTRY);
        count += u64::from(
            later.is_some_and(|it| LoggedRequest::decode(it.data).is_ok_and(|it| is_write(&it))),
        );
    }
    Ok(count)
}
