//! Which parts of the file are in use, and for what: a bit for each *grain*, and a count for each
//! *zone*.

use super::format::Kind;

pub(super) const GRAIN_BYTES: u64 = 16;
pub(super) const ZONE_GRAINS: u64 = (256 << 10) / GRAIN_BYTES;

pub(super) type Bitmap = Vec<u64>;

/// How full one stretch of the file is.
#[derive(Clone, Copy, Default)]
struct Zone {
    used_grains: u64,
    /// Whether its first block was of the index, while it has any blocks.
    holds_index: bool,
}

/// The zones that a search may use.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Zones {
    #[default]
    All,
    DataOrEmpty,
    IndexOrEmpty,
    Index,
}

/// The map of the file's used grains.
#[derive(Default)]
pub(super) struct Usage {
    pub(super) bits: Bitmap,
    zones: Vec<Zone>,
}

/// The words that `count` bits from `first` on lie in, each with their mask.
pub(super) fn masks(first: u64, count: u64) -> impl Iterator<Item = (usize, u64)> {
    let end = first + count;
    (first / 64..end.div_ceil(64)).map(move |word| {
        let (low, high) = (first.saturating_sub(word * 64), 64.min(end - word * 64));
        (word as usize, u64::MAX >> (64 - (high - low)) << low)
    })
}

impl Usage {
    /// In grains.
    pub(super) fn end(&self) -> u64 {
        self.bits.len() as u64 * 64
    }

    pub(super) fn used_grains(&self) -> u64 {
        self.zones.iter().map(|zone| zone.used_grains).sum()
    }

    /// The end of the last word of the bitmap that has a used grain.
    pub(super) fn end_of_used(&self) -> u64 {
        self.bits.iter().rposition(|&word| word != 0).map_or(0, |last| last as u64 + 1) * 64
    }

    /// What is cut off must be free.
    pub(super) fn resize(&mut self, grains: u64) {
        self.bits.resize(grains.div_ceil(64) as usize, 0);
        self.zones.resize(grains.div_ceil(ZONE_GRAINS) as usize, Zone::default());
    }

    fn zone_of(&mut self, word: usize) -> &mut Zone {
        &mut self.zones[word / (ZONE_GRAINS / 64) as usize]
    }

    pub(super) fn take(&mut self, first: u64, count: u64, kind: Kind) {
        masks(first, count).for_each(|(word, mask)| self.take_in_word(word, mask, kind));
    }

    #[inline]
    pub(super) fn take_in_word(&mut self, word: usize, mask: u64, kind: Kind) {
        assert_eq!(self.bits[word] & mask, 0, "a block is taken twice");
        self.bits[word] |= mask;
        let zone = self.zone_of(word);
        if zone.used_grains == 0 {
            zone.holds_index = kind.is_index();
        }
        zone.used_grains += u64::from(mask.count_ones());
    }

    pub(super) fn release(&mut self, word: usize, mask: u64) {
        assert_eq!(self.bits[word] & mask, mask, "a block is freed twice");
        self.bits[word] ^= mask;
        self.zone_of(word).used_grains -= u64::from(mask.count_ones());
    }

    /// The first grain from `at` on that is `used`, or else `limit` or the end.
    pub(super) fn next(&self, mut at: u64, used: bool, limit: u64) -> u64 {
        let limit = limit.min(self.end());
        while at < limit {
            let word = self.bits[(at / 64) as usize];
            let ahead = if used { word } else { !word } >> (at % 64);
            if ahead != 0 {
                return limit.min(at + u64::from(ahead.trailing_zeros()));
            }
            at += 64 - at % 64;
        }
        limit
    }

    /// The end of the last zone that the grains touch and that is not `open`.
    pub(super) fn end_of_closed_zone(&self, first: u64, count: u64, open: Zones) -> Option<u64> {
        let is_closed =
            |&at: &u64| self.zones.get(at as usize).is_some_and(|it| !it.is_among(open));
        let last = (first / ZONE_GRAINS..(first + count).div_ceil(ZONE_GRAINS)).rfind(is_closed)?;
        Some((last + 1) * ZONE_GRAINS)
    }

    pub(super) fn free_percent(&self, zones: Zones) -> u64 {
        let (mut used, mut all) = (0, 0);
        for (at, zone) in (0..).zip(&self.zones).filter(|(_, zone)| zone.is_among(zones)) {
            used += zone.used_grains;
            all += ZONE_GRAINS.min(self.end() - at * ZONE_GRAINS);
        }
        (all - used) * 100 / all.max(1)
    }
}

impl Zone {
    fn is_among(&self, zones: Zones) -> bool {
        let is_empty = self.used_grains == 0;
        match zones {
            Zones::All => true,
            Zones::DataOrEmpty => is_empty || !self.holds_index,
            Zones::IndexOrEmpty => is_empty || self.holds_index,
            Zones::Index => !is_empty && self.holds_index,
        }
    }
}
