//! Changes to a cluster's configuration, and why one may be refused.

use hedgerow_consensus::{EngineKind, MEMBERS_MAX, Signature, Statement, Topic, digest_of};
use hedgerow_machine::Version;
use serde::{Deserialize, Serialize};

use super::ids::{ClientKey, Contact, DiskId, MemberId};
use super::validators::{CLIENTS_MAX, HOTSTUFF_MEMBERS_MIN};

/// What an administrator may do to the cluster. Doing it again changes nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Change {
    /// Takes in a learner, which gets its vote once it has caught up.
    Add(Contact),
    /// Takes out a voter or a learner.
    Remove(MemberId),
    /// Takes one member out and another in, at once.
    Replace(MemberId, Contact),
    /// Goes on with another engine.
    Engine(EngineKind),
    /// Under HotStuff, lets a key sign commands.
    Admit(ClientKey),
    /// Takes that back from the key of this name.
    Revoke(String),
    /// Keeps the cluster version from rising, so that members can go back to an earlier release.
    HoldVersion,
    /// Lets the cluster version rise again.
    ReleaseVersion,
    /// Takes in a learner that is *held*: it gets no vote until it is released.
    AddHeld(Contact),
    /// Lets a held learner get its vote, once it has caught up.
    Release(MemberId),
    /// Gives a member another name.
    Rename(MemberId, String),
    /// Gives a member another address.
    Move(MemberId, String),
}

impl Change {
    /// What the administrator signs. It counts in that epoch alone.
    pub fn statement(&self, epoch: u32) -> Statement {
        Statement { epoch, topic: Topic::Change, slot: (0, 0), digest: digest_of(self) }
    }
}

/// The administrator's signature on the [statement](Change::statement) of a change.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Warrant {
    /// The epoch that it counts in.
    pub epoch: u32,
    /// The signature.
    pub signature: Signature,
}

/// A change that ends an epoch, whether the administrator or the members themselves want it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) enum ConfigChange {
    /// The administrator has asked for it, and under HotStuff has signed it.
    Requested { change: Change, signature: Option<Signature> },
    /// Gives a learner that has caught up its vote, on that disk.
    Promote { learner: MemberId, disk: DiskId },
    /// Raises the cluster version.
    Upgrade(Version),
    /// Makes a member that has lost its data a learner, which is to start anew on that disk.
    Readmit { member: MemberId, disk: DiskId },
}

/// Why a change was not made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// It may be tried again at once.
    #[error("another change to the cluster came first")]
    Overtaken,
    /// The id is nobody's.
    #[error("there is no such member")]
    Unknown,
    /// The name, the address or the key is another's.
    #[error("{0} already has that name, address or key")]
    Taken(String),
    /// The cluster is as large as it can be.
    #[error("a cluster has at most {MEMBERS_MAX} members and {CLIENTS_MAX} client keys")]
    Full,
    /// The cluster runs HotStuff, and the administrator has not signed it. Nothing else is in its way.
    #[error("the administrator has not signed that")]
    Unsigned,
    /// HotStuff's members and clients have keys, and those of other engines have none.
    #[error("no running cluster changes to or from hotstuff; take a backup, and restore it")]
    OtherFaultModel,
    /// A command can be skipped only where the state machine has panicked on it.
    #[error("this member has not halted at a command in that position")]
    NotHalted,
    /// Nobody would be left.
    #[error("it is the only voter")]
    LastVoter,
    /// Too few of those that would be left are well.
    #[error(
        "that would lose the quorum: {needed} of the {voters} voters must be up and caught up, \
         and these are not: {}", unwell.join(", ")
    )]
    NoQuorum {
        /// How many voters there would be.
        voters: usize,
        /// Their quorum.
        needed: usize,
        /// The names of those that are unreachable, behind or out of space.
        unwell: Vec<String>,
    },
    /// The rest of a HotStuff cluster would have to believe a single member.
    #[error(
        "hotstuff needs {HOTSTUFF_MEMBERS_MIN} members to bear one that lies; add one first, or use \
         `hedgerow member replace`"
    )]
    TooFewVoters,
    /// A voter that works would be replaced while this learner has yet to get its vote.
    #[error(
        "{0} has no vote yet, so that would leave one voter fewer again; serve, replace or remove it first"
    )]
    LearnerWaits(String),
}
