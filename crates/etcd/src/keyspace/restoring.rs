//! Where revisions go on after a restore.
//!
//! The old cluster made more revisions after its backup, and clients may have seen them. So the new
//! one jumps to a number that grows with the date, faster than a cluster makes revisions.

use std::time::{SystemTime, UNIX_EPOCH};

use crate::Revision;

/// Lua's cjson writes a larger number rounded, and its clients then watch from the wrong revision.
const SHORT_MAX: Revision = 99_999_999_999_999;

/// The start of 2024, in microseconds since the Unix epoch. The count below has 14 digits until 2055.
const ORIGIN_MICROS: Revision = 1_704_067_200_000_000;

/// A cluster stays below the count while it averages under 100,000 revisions a second.
const MICROS_PER_REVISION: Revision = 10;

/// The count at its origin, and under a clock that is set to an earlier date.
const COUNT_MIN: Revision = 1_000_000_000;

/// The first revision of a cluster whose backup was taken at revision `saved`.
pub(super) fn first_revision(saved: Revision, date: SystemTime) -> Revision {
    let micros = date.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as Revision;
    let count = COUNT_MIN + (micros - ORIGIN_MICROS).max(0) / MICROS_PER_REVISION;
    if saved < count {
        count
    } else if saved <= SHORT_MAX {
        // An import can bring any revision.
        saved + count
    } else {
        // Version 1 jumped to the microseconds, and may have restored this backup before.
        micros.max(saved + count)
    }
}
