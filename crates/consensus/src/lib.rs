//! Consensus engines, without I/O.
//!
//! An [`Engine`] orders [`Cut`]s and nothing else. Time, messages and disk completions come in as
//! values, and sends and writes go out as [`Effect`]s, so the server, the simulator and the model
//! checker all drive the same code.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

#![warn(clippy::disallowed_methods)]

mod any;
mod coin;
mod cut;
mod engine;
mod grudge;
mod hotstuff;
mod kind;
mod members;
mod names;
mod pace;
mod prefix;
mod quepaxa;
mod rabia;
mod racs;
mod signing;
pub mod snow;
#[cfg(test)]
mod testing;
mod time;
mod timing;
mod tuning;
mod view;

pub use any::{AnyEngine, OneOf, Terms};
pub use coin::Coin;
pub use cut::{Cut, CutEntry, Height, Incarnation, LaneId};
pub use engine::{Decision, Effect, Engine, Mark, Outbox, Position, Report, Urgency, WriteId};
pub use hotstuff::{BLOCK_AHEAD_MAX, Block, CommitRule, HotStuff};
pub use kind::EngineKind;
pub use members::{MEMBERS_MAX, MemberId, MemberSet, PEERS_MAX, Seat};
pub use names::UnknownName;
pub use pace::Pace;
pub use quepaxa::QuePaxa;
pub use rabia::Rabia;
pub use racs::Racs;
pub use signing::{
    Certificate, Digest, Evidence, Keyring, LaneCertificate, Notary, PublicKey, Realm, Scheme,
    Signature, Signer, Statement, Tally, Tip, Topic, Verifier, digest_of,
};
pub use time::{Alarm, Instant};
pub use timing::Timing;
pub use view::{Candidate, View};
