//! How much data the cluster takes.

use hedgerow_machine::Version;
use serde::{Deserialize, Serialize};

/// The default quota is this share of the smallest disk. A store takes up to twice its data, and the rest is for the
/// log, the reserve, and the blocks that a checkpoint or a transfer has not freed yet.
const DISK_BYTES_PER_DATA_BYTE: u64 = 3;

/// One command of the log can add this much.
const EVICTION_MARGIN_BYTES_MIN: u64 = hedgerow_redis::LOGGED_STRING_BYTES_MAX as u64;

/// What the administrator has asked for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum QuotaSetting {
    /// A share of the smallest voter's disk.
    #[default]
    Auto,
    /// That many bytes.
    Fixed(u64),
    /// None at all.
    Lifted,
}

impl QuotaSetting {
    /// Version 1 did not store whether a quota had been lifted or never set, so both count as the latter.
    pub(crate) fn of(bytes: Option<u64>, version: Version) -> Self {
        let none = if version < Version::V2 { Self::Auto } else { Self::Lifted };
        bytes.map_or(none, Self::Fixed)
    }
}

/// The setting, and what it comes to.
#[derive(Debug, Default, Serialize, Deserialize)]
pub(crate) struct Quota {
    pub(crate) setting: QuotaSetting,
    /// What [`QuotaSetting::Auto`] stands for at present.
    automatic: Option<u64>,
}

impl Quota {
    pub(crate) fn bytes(&self) -> Option<u64> {
        match self.setting {
            QuotaSetting::Auto => self.automatic,
            QuotaSetting::Fixed(bytes) => Some(bytes),
            QuotaSetting::Lifted => None,
        }
    }

    /// Beyond this, commands that could add data are refused. Eviction follows the writes, so they may run ahead of it.
    pub(crate) fn limit(&self, can_evict: bool) -> Option<u64> {
        let margin =
            |quota: u64| if can_evict { (quota / 4).max(EVICTION_MARGIN_BYTES_MIN) } else { 0 };
        self.bytes().map(|quota| quota.saturating_add(margin(quota)))
    }

    /// Follows the size of the smallest disk. The quota falls only once the data fits below it, so that neither an
    /// upgrade nor a smaller member stops a cluster that has room to write.
    pub(crate) fn follow_disk(
        &mut self,
        disk_bytes: Option<u64>,
        used_bytes: impl FnOnce() -> u64,
    ) {
        let wanted = disk_bytes.map(|bytes| bytes / DISK_BYTES_PER_DATA_BYTE);
        let falls = |&wanted: &u64| self.automatic.is_none_or(|present| wanted < present);
        if wanted.filter(falls).is_none_or(|lower| used_bytes() <= lower) {
            self.automatic = wanted;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_automatic_quota_follows_the_disk_but_never_falls_below_the_data() {
        let mut quota = Quota::default();
        for (disk_bytes, used_bytes, expected) in [
            (None, 0, None),
            (Some(300), 101, None),
            (Some(300), 100, Some(100)),
            (Some(300), 150, Some(100)),
            (Some(360), 150, Some(120)),
            (Some(30), 50, Some(120)),
            (Some(30), 5, Some(10)),
            (None, 5, None),
        ] {
            quota.follow_disk(disk_bytes, || used_bytes);
            assert_eq!(quota.bytes(), expected);
        }
    }
}
