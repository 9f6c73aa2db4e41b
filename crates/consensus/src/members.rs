use serde::{Deserialize, Serialize};

/// The size of the largest cluster.
pub const MEMBERS_MAX: usize = 13;

/// The most that one member talks to. Beyond the voters, they are those that are joining or
/// leaving, and those of a later epoch.
pub const PEERS_MAX: usize = 32;

/// Engines alone can be simulated at this size.
pub(crate) const INDEXES_MAX: usize = u128::BITS as usize;

/// A member's index among an epoch's voters. One without a vote has an index beyond them. It
/// changes from epoch to epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct MemberIndex(pub u8);

impl MemberIndex {
    /// For indexing a per-member list.
    pub fn index(self) -> usize {
        usize::from(self.0)
    }
}

/// A set of members. Counting through it counts distinct senders, however often each spoke.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct MemberSet(u128);

impl MemberSet {
    /// Adds `member`, and returns whether it was new.
    pub fn insert(&mut self, member: MemberIndex) -> bool {
        let new = !self.contains(member);
        self.0 |= 1 << member.0;
        new
    }

    /// Whether `member` is in the set.
    pub fn contains(self, member: MemberIndex) -> bool {
        self.0 >> member.0 & 1 == 1
    }

    /// The members that are not in `other`.
    pub fn without(self, other: impl Into<Self>) -> Self {
        Self(self.0 & !other.into().0)
    }

    /// The number of members.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// The first member after `last`, wrapping around. Asking in this order reaches each member that
    /// stays in the set, however the others come and go.
    pub fn next_after(self, last: Option<MemberIndex>) -> Option<MemberIndex> {
        self.iter().find(|&member| Some(member) > last).or(self.iter().next())
    }

    /// The members, in order.
    pub fn iter(self) -> impl Iterator<Item = MemberIndex> {
        let mut rest = self.0;
        std::iter::from_fn(move || {
            let first = (rest != 0).then(|| MemberIndex(rest.trailing_zeros() as u8))?;
            rest &= rest - 1;
            Some(first)
        })
    }
}

impl From<MemberIndex> for MemberSet {
    fn from(member: MemberIndex) -> Self {
        Self(1 << member.0)
    }
}

impl FromIterator<MemberIndex> for MemberSet {
    fn from_iter<I: IntoIterator<Item = MemberIndex>>(members: I) -> Self {
        Self(members.into_iter().fold(0, |bits, member| bits | 1 << member.0))
    }
}

/// The size of an epoch's quorums, and which of its members this one is.
#[derive(Clone, Copy, Debug)]
pub struct QuorumConfig {
    me: MemberIndex,
    size: u8,
    quorum: u8,
    max_byzantine: u8,
}

impl QuorumConfig {
    /// Majority quorums among `size` voters, for the member with the index `me`.
    pub fn new(me: usize, size: usize) -> Self {
        assert!(me < INDEXES_MAX && size <= INDEXES_MAX, "no member {me} among {size}");
        Self {
            me: MemberIndex(me as u8),
            size: size as u8,
            quorum: size as u8 / 2 + 1,
            max_byzantine: 0,
        }
    }

    /// Quorums among voters of which less than a third may lie. `vacancies` count as voters that
    /// are silent, so that replacing a member does not lower the bar for the others.
    pub fn byzantine(me: usize, size: usize, vacancies: usize) -> Self {
        let full_size = (size + vacancies).max(1);
        let max_byzantine = (full_size - 1) / 3;
        Self {
            quorum: (full_size - max_byzantine) as u8,
            max_byzantine: max_byzantine as u8,
            ..Self::new(me, size)
        }
    }

    /// This member.
    pub fn me(self) -> MemberIndex {
        self.me
    }

    /// Whether it votes. An engine is polled only if it does.
    pub fn is_voter(self) -> bool {
        self.knows(self.me)
    }

    /// The number of voters.
    pub fn size(self) -> usize {
        usize::from(self.size)
    }

    /// So many that any two quorums share a member that does not lie.
    pub fn quorum(self) -> usize {
        usize::from(self.quorum)
    }

    /// How many voters may lie. What one more than that say is true.
    pub fn max_byzantine(self) -> usize {
        usize::from(self.max_byzantine)
    }

    /// Whether `member` is a voter.
    pub fn knows(self, member: MemberIndex) -> bool {
        member.0 < self.size
    }

    /// Whether what `member` says of its own progress may be counted. Only the voters' lies are
    /// bounded in number, so where any member may lie, the others do not count.
    pub fn counts_word_of(self, member: MemberIndex) -> bool {
        self.max_byzantine == 0 || self.knows(member)
    }

    /// Every voter.
    pub fn all(self) -> MemberSet {
        MemberSet(u128::MAX.unbounded_shr(u128::BITS - u32::from(self.size)))
    }

    /// Every voter but this one.
    pub fn others(self) -> MemberSet {
        self.all().without(self.me)
    }

    /// Every voter, from `first` on and wrapping around.
    pub fn ring_from(self, first: MemberIndex) -> impl Iterator<Item = MemberIndex> {
        (0..self.size).map(move |offset| MemberIndex((first.0 + offset) % self.size))
    }

    /// The greatest value that a quorum of `values`, one per member, reach or exceed.
    pub fn quorum_high<T: Ord>(self, values: impl IntoIterator<Item = T>) -> Option<T> {
        nth_highest(values, self.quorum() - 1)
    }

    /// The greatest value that some member that does not lie reaches or exceeds.
    pub fn credible_high<T: Ord>(self, values: impl IntoIterator<Item = T>) -> Option<T> {
        nth_highest(values, self.max_byzantine())
    }
}

fn nth_highest<T: Ord>(values: impl IntoIterator<Item = T>, skipped: usize) -> Option<T> {
    let mut values: smallvec::SmallVec<[T; MEMBERS_MAX]> = values.into_iter().collect();
    values.sort_unstable();
    values.into_iter().rev().nth(skipped)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_two_quorums_meet_and_none_is_larger_than_that_needs() {
        for size in 1..=MEMBERS_MAX {
            let quorum = QuorumConfig::new(0, size).quorum();
            assert!(2 * quorum > size && 2 * (quorum - 1) <= size, "size {size}");
        }
    }

    #[test]
    fn any_two_quorums_share_an_honest_member_and_the_honest_make_one() {
        for size in 1..=INDEXES_MAX {
            let quorums = QuorumConfig::byzantine(0, size, 0);
            assert!(2 * quorums.quorum() - size > quorums.max_byzantine(), "size {size}");
            assert_eq!(
                (quorums.quorum() + quorums.max_byzantine(), quorums.all().len()),
                (size, size)
            );
        }
        let short = QuorumConfig::byzantine(0, 3, 1);
        assert_eq!((short.quorum(), short.max_byzantine()), (3, 1));
    }

    #[test]
    fn the_quorum_high_value_ignores_a_minority() {
        assert_eq!(QuorumConfig::new(0, 5).quorum_high([1, 99, 5, 98, 2]), Some(5));
        assert_eq!(QuorumConfig::new(0, 4).quorum_high([1, 99, 5, 98]), Some(5));
        assert_eq!(QuorumConfig::new(0, 5).quorum_high([1, 99]), None);
    }
}
