//! Consensus engines, without I/O.
//!
//! An [`Engine`] orders [`Cut`]s and nothing else. Time, messages and disk completions come in as
//! values, and sends and writes go out as [`Effect`]s, so the server, the simulator and the model
//! checker all drive the same code.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

#![warn(clippy::disallowed_methods)]

mod any;
mod backoff;
mod coin;
mod cut;
mod engine;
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

pub use any::{AnyEngine, AnyMessage, AnyRecord, EngineConfig, OneOf};
pub use coin::Coin;
pub use cut::{Cut, CutEntry, Height, Incarnation, LaneId};
pub use engine::{
    Decision, Effect, Effects, EffectsOf, Engine, LogPosition, ReadIndex, Report, Urgency, WriteId,
};
pub use hotstuff::{BLOCK_AHEAD_MAX, Block, CommitRule, HotStuff};
pub use kind::EngineKind;
pub use members::{MEMBERS_MAX, MemberIndex, MemberSet, PEERS_MAX, QuorumConfig};
pub use names::UnknownName;
pub use pace::Pace;
pub use quepaxa::QuePaxa;
pub use rabia::Rabia;
pub use racs::Racs;
pub use signing::{
    Certificate, Digest, Evidence, Keyring, LaneCertificate, PublicKey, Scheme, Signature,
    SignatureCollector, Signer, SigningContext, SigningDomain, Statement, Tip, Topic, Verifier,
    digest_of,
};
pub use time::{Alarm, Instant};
pub use timing::Timing;
pub use view::{Candidate, View};
