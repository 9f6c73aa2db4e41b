//! What commands did under earlier cluster versions, whose logs must replay to the same state.

use hedgerow::Version;

/// Under version 1 a read-only user had the same limits as any other, and the same script cache.
pub(crate) fn limits_readers(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a range by name held only members of the lowest score, but that an upper bound
/// of `+` took in all others.
pub(crate) fn compares_names_across_scores(version: Version) -> bool {
    version >= Version::V2
}
