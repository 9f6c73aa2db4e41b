//! What a replica and its clients need where members may lie.
//!
//! | Module | Keeps a liar from |
//! |---|---|
//! | `parcel`, `sessions`, `teller` | Forging, repeating or reordering a client's requests |
//! | `client`, `desk` | Forging replies, or keeping requests out |
//! | `lineup` | Saying who the members are |
//! | `attestation` | Passing off a copy of another state |
//! | `conduct` | Making the others work without end, or stop |
//!
//! `lanes::vouching` and `lanes::chain` do as much for batches, `agenda` for control commands and the
//! engine for decisions. `liar` tries all of it, in the simulator.

mod attestation;
mod client;
mod conduct;
mod desk;
mod liar;
mod lineup;
mod parcel;
mod sessions;
mod teller;
#[cfg(test)]
mod tests;

use hedgerow_consensus::{CommitRule, PublicKey, Signer};

pub use self::attestation::Attestation;
pub(crate) use self::attestation::Exhibitor;
pub use self::client::{Client, ClientInput, ClientOutput};
pub use self::conduct::Exhibit;
pub(crate) use self::conduct::{Charge, Conduct};
pub(crate) use self::desk::Desk;
pub use self::desk::LineId;
pub use self::liar::{Liar, Lie};
pub use self::lineup::{CLIENTS_MAX, ClientId, ClientKey, Forged, Handover, Lineage, Lineup};
pub use self::parcel::RECEIPT_BYTES_MAX;
pub(crate) use self::parcel::{Hello, Parcel, Standing, ToClient, ToMember};
pub(crate) use self::sessions::Sessions;
pub(crate) use self::teller::{Outcome, Teller};

/// What a member of a HotStuff cluster is told at boot.
#[derive(Clone, Debug)]
pub struct Trust {
    /// Its own key.
    pub signer: Signer,
    /// The cluster's.
    pub rule: CommitRule,
    /// The key that signs changes.
    pub administrator: PublicKey,
    /// The members of some epoch, from which it can check those of any later one.
    pub lineup: Lineup,
}
