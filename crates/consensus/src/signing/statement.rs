use serde::{Deserialize, Serialize};

use crate::{Signature, Verifier};

/// No TLS transcript starts so, which lets one key serve both.
const DOMAIN: &[u8] = b"hedgerow statement 1";

/// A BLAKE3 hash.
pub type Digest = [u8; 32];

/// The hash of `value` as postcard encodes it.
pub fn digest_of(value: &impl Serialize) -> Digest {
    blake3::hash(&postcard::to_stdvec(value).expect("it is plain data")).into()
}

/// What a signature is about. The order is part of what is signed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Topic {
    /// A leader's block for a view.
    Proposal,
    /// A vote for one.
    Vote,
    /// The end of a member's votes in a term.
    Timeout,
    /// What an origin says that its lane holds.
    Claim,
    /// That a member has synced a lane so far.
    Custody,
    /// The state at a position.
    Checkpoint,
    /// The members of the next epoch.
    EpochChangeProof,
    /// What the administrator wants changed.
    Change,
    /// A client's requests.
    SignedRequest,
    /// The replies to them.
    Receipt,
    /// One of those replies that a worker has built.
    SlowReceipt,
}

/// All that is ever signed, together with the cluster's id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Statement {
    /// 0 for what outlasts epochs.
    pub epoch: u32,
    /// What kind of thing is said.
    pub topic: Topic,
    /// Of what: a view, or a lane and a height.
    pub slot: (u64, u64),
    /// What is said.
    pub digest: Digest,
}

impl Statement {
    pub(super) fn bytes(&self, cluster: u128) -> Vec<u8> {
        let (first, second) = (self.slot.0.to_le_bytes(), self.slot.1.to_le_bytes());
        let (cluster, epoch) = (cluster.to_le_bytes(), self.epoch.to_le_bytes());
        [DOMAIN, &cluster, &epoch, &[self.topic as u8], &first, &second, &self.digest].concat()
    }
}

/// Two statements that no honest member would both sign.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Evidence(pub [(Statement, Signature); 2]);

impl Evidence {
    /// Whether they conflict, and the holder of `key` has signed both.
    pub fn convicts(&self, key: &Verifier) -> bool {
        let [(one, _), (other, _)] = &self.0;
        matches!(one.topic, Topic::Proposal | Topic::Vote | Topic::Claim)
            && one != other
            && *one == Statement { digest: one.digest, ..*other }
            && self.0.iter().all(|(statement, signature)| key.verify(statement, signature))
    }
}
