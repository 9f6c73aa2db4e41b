//! What commands did under earlier cluster versions, whose logs must replay to the same state.

use hedgerow_machine::{LogTime, Version};

use crate::Revision;

/// Under version 1 any user could compact, and a lease's id was enough to refresh it.
pub(crate) fn guards_compaction_and_refresh(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a user who may write no key could grant any number of leases, and any user's
/// logins could push out another's tokens.
pub(crate) fn limits_readers(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a token ended an hour after its login, whether it was used or not.
pub(crate) fn extends_tokens(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a restore took the revision to the time in microseconds.
pub(crate) fn restored_revision(version: Version, now: LogTime) -> Option<Revision> {
    (version < Version::V2).then(|| now.as_micros() as Revision)
}

/// Under version 1 every command ran to its end at once.
pub(crate) fn has_allowance(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 an import set no leases, and silently dropped each key whose lease was missing.
pub(crate) fn imports_leases(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 a role could be given a range that holds no key.
pub(crate) fn refuses_empty_permissions(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 granting a user a role that it had raised the revision of the users.
pub(crate) fn counts_repeated_grants(version: Version) -> bool {
    version < Version::V2
}

/// Under version 1 a transaction had no field for its limit of operations, so a client's was ignored.
pub(crate) fn reads_limit_of_operations(version: Version) -> bool {
    version >= Version::V2
}

/// Under version 1 each batch swept alike, however soon it came after the last, which had `added` so many events.
pub(crate) fn sweep_steps(version: Version, added: u32) -> Option<u32> {
    (version < Version::V2).then(|| added.saturating_add(2048))
}
