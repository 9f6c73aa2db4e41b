//! What the engines' tests share, and the checks that every engine must pass.

mod cluster;
mod model;
mod pinned;

use std::sync::{Arc, LazyLock};

pub(crate) use self::cluster::{Cluster, Letter, among};
use crate::*;

pub(crate) const A: MemberId = MemberId(0);
pub(crate) const B: MemberId = MemberId(1);
pub(crate) const C: MemberId = MemberId(2);
pub(crate) const D: MemberId = MemberId(3);
pub(crate) const E: MemberId = MemberId(4);

pub(crate) fn cut(member: MemberId, height: Height) -> Cut {
    let lane = LaneId { member, incarnation: 1 };
    Cut::from_iter([CutEntry { lane, height, certified: true }])
}

/// What every member's wall clock shows.
pub(crate) const CLOCK: u64 = 1_000_000_000;

const REALM: Realm = Realm { cluster: 7, scheme: Scheme::Simulated };

pub(crate) static SIGNERS: LazyLock<[Signer; 4]> =
    LazyLock::new(|| [0, 1, 2, 3].map(|secret| Signer::new([secret; 32], REALM)));

static NOTARIES: LazyLock<[Arc<Notary>; 4]> = LazyLock::new(|| {
    [0, 1, 2, 3].map(|me| {
        let keyring = Keyring::new(&SIGNERS.each_ref().map(Signer::public_key), REALM);
        let (seat, signer) = (Seat::among_liars(me, 4, 0), SIGNERS[me].clone());
        Arc::new(Notary { epoch: 1, seat, signer, keyring })
    })
});

/// That of one of four members.
pub(crate) fn notary(member: MemberId) -> Arc<Notary> {
    NOTARIES[member.index()].clone()
}

pub(crate) fn signed_by(members: &[MemberId], statement: &Statement) -> Certificate {
    let signatures = Vec::from_iter(members.iter().map(|it| SIGNERS[it.index()].sign(statement)));
    NOTARIES[0].keyring.join(statement, members.iter().copied().zip(&signatures)).unwrap()
}

pub(crate) fn certify(entry: &CutEntry) -> LaneCertificate {
    let tip = Tip { member: entry.lane.member, height: entry.height, digest: [0; 32] };
    LaneCertificate { tip, certificate: signed_by(&[A, B, C], &tip.statement(1, Topic::Custody)) }
}

/// Under HotStuff there must be four members, and `key` chooses the rule.
fn engine(kind: EngineKind, seat: Seat, key: u8, timing: Timing) -> AnyEngine {
    let rule = [CommitRule::TwoChain, CommitRule::ThreeChain][usize::from(key % 2)];
    let signing = (kind == EngineKind::HotStuff).then(|| (notary(seat.me()), rule));
    let terms = Terms { kind, seat, coin: Coin::new([key; 16], 1), signing };
    AnyEngine::new(terms, timing, [key ^ seat.me().0; 32])
}
