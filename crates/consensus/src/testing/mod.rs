//! What the engines' tests share, and the checks that every engine must pass.

mod cluster;
mod model;
mod pinned;

use std::sync::{Arc, LazyLock};

pub(crate) use self::cluster::{Cluster, Letter, among};
use crate::*;

pub(crate) const A: MemberIndex = MemberIndex(0);
pub(crate) const B: MemberIndex = MemberIndex(1);
pub(crate) const C: MemberIndex = MemberIndex(2);
pub(crate) const D: MemberIndex = MemberIndex(3);
pub(crate) const E: MemberIndex = MemberIndex(4);

pub(crate) fn cut(member: MemberIndex, height: Height) -> Cut {
    let lane = LaneId { member, incarnation: 1 };
    Cut::from_iter([CutEntry { lane, height, certified: true }])
}

/// What every member's wall clock shows.
pub(crate) const CLOCK: u64 = 1_000_000_000;

const DOMAIN: SigningDomain = SigningDomain { cluster: 7, scheme: Scheme::Simulated };

pub(crate) static SIGNERS: LazyLock<[Signer; 4]> =
    LazyLock::new(|| [0, 1, 2, 3].map(|secret| Signer::new([secret; 32], DOMAIN)));

static NOTARIES: LazyLock<[Arc<SigningContext>; 4]> = LazyLock::new(|| {
    [0, 1, 2, 3].map(|me| {
        let keyring = Keyring::new(&SIGNERS.each_ref().map(Signer::public_key), DOMAIN);
        let (quorums, signer) = (QuorumConfig::byzantine(me, 4, 0), SIGNERS[me].clone());
        Arc::new(SigningContext { epoch: 1, quorums, signer, keyring })
    })
});

/// That of one of four members.
pub(crate) fn signing_context(member: MemberIndex) -> Arc<SigningContext> {
    NOTARIES[member.index()].clone()
}

pub(crate) fn signed_by(members: &[MemberIndex], statement: &Statement) -> Certificate {
    let signatures = Vec::from_iter(members.iter().map(|it| SIGNERS[it.index()].sign(statement)));
    NOTARIES[0].keyring.join(statement, members.iter().copied().zip(&signatures)).unwrap()
}

pub(crate) fn certify(entry: &CutEntry) -> LaneCertificate {
    let tip = Tip { member: entry.lane.member, height: entry.height, digest: [0; 32] };
    LaneCertificate { tip, certificate: signed_by(&[A, B, C], &tip.statement(1, Topic::Custody)) }
}

/// Under HotStuff there must be four members, and `key` chooses the rule.
fn engine(kind: EngineKind, quorums: QuorumConfig, key: u8, timing: Timing) -> AnyEngine {
    let rule = [CommitRule::TwoChain, CommitRule::ThreeChain][usize::from(key % 2)];
    let signing = (kind == EngineKind::HotStuff).then(|| (signing_context(quorums.me()), rule));
    let terms = EngineConfig { kind, quorums, coin: Coin::new([key; 16], 1), signing };
    AnyEngine::new(terms, timing, [key ^ quorums.me().0; 32])
}
