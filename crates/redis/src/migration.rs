//! What commands did under earlier cluster versions, whose logs must replay to the same state.

use hedgerow::Version;

/// Under version 1 a read-only user had the same limits as any other, and the same script cache.
pub(crate) fn limits_readers(version: Version) -> bool {
    version >= Version::V2
}
