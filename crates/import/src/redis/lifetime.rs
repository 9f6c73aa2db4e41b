//! Carrying a key's expiry between servers whose clocks may differ.

use std::time::Instant;

use super::link::{Frame, Lenient, Link, Words, words};

/// Clocks that are this near each other, beyond the round trips that it takes to ask, agree.
const SKEW_MILLIS_MAX: i64 = 100;

/// When a key expires at the source.
#[derive(Clone, Copy)]
pub(super) struct Lifetime {
    left_millis: i64,
    /// When the source's answer arrived, so that delays can only make the key last longer.
    read_at: Instant,
    /// In milliseconds since the Unix epoch, if that means the same to the target.
    date: Option<i64>,
}

impl Lifetime {
    /// From the replies to `PTTL` and to `PEXPIRETIME`, which came with Redis 7.
    pub(super) fn new(left: &Frame, date: &Frame) -> Option<Self> {
        let left_millis = left.number().filter(|&it| it >= 0)?;
        let date = date.number().filter(|&it| it >= 0);
        Some(Self { left_millis, read_at: Instant::now(), date })
    }

    pub(super) fn forget_date(&mut self) {
        self.date = None;
    }

    /// The command that gives it to `key` now. One that has run out deletes the key.
    pub(super) fn command(self, key: &[u8]) -> Words {
        match self.date {
            Some(date) => words!["PEXPIREAT", key, date.to_string()],
            None => {
                let left = self.left_millis - self.read_at.elapsed().as_millis() as i64;
                words!["PEXPIRE", key, left.to_string()]
            }
        }
    }
}

/// In milliseconds since the Unix epoch, unless the server refuses to say.
pub(super) fn time(link: &mut Link) -> anyhow::Result<Option<i64>> {
    let time = link.ask(&[words!["TIME"]])?.remove(0);
    let parts = time.at(0).number().zip(time.at(1).number());
    Ok(parts.map(|(seconds, micros)| seconds.saturating_mul(1000).saturating_add(micros / 1000)))
}

/// How far the source's clock is ahead of the target's, if both tell. It is zero if the source's time falls between two
/// readings of the target's.
pub(super) fn skew(source: &mut Link, target: &mut Link) -> anyhow::Result<Option<i64>> {
    let [Some(before), Some(theirs), Some(after)] = [time(target)?, time(source)?, time(target)?]
    else {
        return Ok(None);
    };
    let agrees = (before - SKEW_MILLIS_MAX..=after + SKEW_MILLIS_MAX).contains(&theirs);
    Ok(Some(if agrees { 0 } else { theirs.saturating_sub(before.midpoint(after)) }))
}
