//! What commands did under earlier cluster versions, whose logs must replay to the same state.

use hedgerow_machine::Version;
use serde::de::DeserializeOwned;

use crate::error::CommandError;

/// Under version 1 a read-only user had the same limits as any other, and the same script cache.
pub(crate) fn limits_readers(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a range by name held only members of the lowest score, but that an upper bound
/// of `+` took in all others.
pub(crate) fn compares_names_across_scores(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 commands had the options and the errors of Redis 7.2. A script can tell those from Valkey 9's.
pub(crate) fn follows_valkey(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 no string was longer than one that fits the log.
pub(crate) fn string_bytes_max(version: Version) -> usize {
    if version < Version::V2 { crate::LOGGED_STRING_BYTES_MAX } else { crate::STRING_BYTES_MAX }
}

/// Under version 1 any command could see or take an element that a waiter had been offered.
pub(crate) fn holds_offered_elements(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 every command ran to its end on every member.
pub(crate) fn has_allowance(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 each change of a deadline went into the index by itself, which lays its pages out otherwise. And
/// no set or hash kept how crowded its members are.
pub(crate) fn has_layout_1(version: Version) -> bool {
    version < Version::V2
}

/// The reply to a script that was stopped under version 1.
pub(crate) const SCRIPT_STOPPED: CommandError = CommandError::new(
    "ERR the script was stopped after 100,000,000 steps; what it wrote until then stays",
);

/// Under version 1 each of Lua's instructions was one step, however long it took, and a script that was
/// stopped kept what it had written.
pub(crate) fn undoes_stopped_scripts(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 the keyspace's snapshot also held the users and the quota, after its clock and its
/// sixteen slots. Returns those, and the rest as a snapshot of format 2.
pub fn split_snapshot_1<Embedded: DeserializeOwned>(
    snapshot: &[u8],
) -> postcard::Result<(Embedded, Vec<u8>)> {
    let (_, after_head) = postcard::take_from_bytes::<(u8, i64, [u8; 16])>(snapshot)?;
    let (embedded, tail) = postcard::take_from_bytes(after_head)?;
    let head = &snapshot[1..snapshot.len() - after_head.len()];
    Ok((embedded, [&[2], head, tail].concat()))
}
