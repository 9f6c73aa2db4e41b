//! What commands did under earlier cluster versions, whose logs must replay to the same state.

use hedgerow_machine::Version;
use serde::de::DeserializeOwned;

/// Under version 1 a read-only user had the same limits as any other, and the same script cache.
pub(crate) fn limits_readers(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a range by name held only members of the lowest score, but that an upper bound
/// of `+` took in all others.
pub(crate) fn compares_names_across_scores(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 the keyspace's snapshot also held the users and the quota, after its clock and its
/// sixteen slots. Returns those, and the rest as a snapshot of format 2.
pub fn split_snapshot_1<Embedded: DeserializeOwned>(
    snapshot: &[u8],
) -> postcard::Result<(Embedded, Vec<u8>)> {
    let (_, after_head) = postcard::take_from_bytes::<(u8, i64, [u8; 16])>(snapshot)?;
    let (embedded, tail) = postcard::take_from_bytes(after_head)?;
    Ok((embedded, [&[2], &snapshot[1..snapshot.len() - after_head.len()], tail].concat()))
}
