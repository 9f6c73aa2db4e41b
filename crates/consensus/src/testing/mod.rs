//! What the engines' tests share, and the checks that every engine must pass.

mod cluster;
mod model;
mod pinned;

pub(crate) use self::cluster::{Cluster, Letter, among};
use crate::{Cut, CutEntry, Height, LaneId, MemberId};

pub(crate) const A: MemberId = MemberId(0);
pub(crate) const B: MemberId = MemberId(1);
pub(crate) const C: MemberId = MemberId(2);
pub(crate) const D: MemberId = MemberId(3);
pub(crate) const E: MemberId = MemberId(4);

pub(crate) fn cut(member: MemberId, height: Height) -> Cut {
    let lane = LaneId { member, incarnation: 1 };
    Cut::from_iter([CutEntry { lane, height, certified: true }])
}
