use std::fmt;

use siphasher::sip::SipHasher24;

/// A coin that falls the same way on every member, and that the network cannot foresee.
///
/// It is a keyed hash. A generator would get out of step on a member that restarts or skips a toss.
#[derive(Clone, Copy)]
pub struct Coin {
    key: [u8; 16],
    epoch: u32,
}

impl Coin {
    /// `key` is a secret that the members share.
    pub fn new(key: [u8; 16], epoch: u32) -> Self {
        Self { key, epoch }
    }

    pub(crate) fn toss(self, occasion: u64, attempt: u32) -> u64 {
        let (epoch, attempt) = (self.epoch.to_le_bytes(), attempt.to_le_bytes());
        let input = [&b"coin"[..], &epoch, &occasion.to_le_bytes(), &attempt].concat();
        SipHasher24::new_with_key(&self.key).hash(&input)
    }
}

impl fmt::Debug for Coin {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.debug_struct("Coin").field("epoch", &self.epoch).finish_non_exhaustive()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Members of two releases would fork if their coins differed.
    #[test]
    fn the_coin_is_pinned_and_depends_on_all_that_it_is_given() {
        let tosses = [(7, 1, 2, 3), (8, 1, 2, 3), (7, 2, 2, 3), (7, 1, 3, 3), (7, 1, 2, 4)].map(
            |(key, epoch, occasion, attempt)| Coin::new([key; 16], epoch).toss(occasion, attempt),
        );
        assert_eq!(tosses.map(|toss| toss % 1000), [942, 985, 452, 0, 973]);
    }
}
