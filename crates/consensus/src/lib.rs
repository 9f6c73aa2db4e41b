//! Consensus engines, without I/O.
//!
//! An [`Engine`] orders [`Cut`]s and nothing else. Time, messages and disk completions come in as
//! values, and sends and writes go out as [`Effect`]s, so the server, the simulator and the model
//! checker all drive the same code.

mod cut;
mod engine;
mod members;
mod pace;
mod quepaxa;
mod time;

pub use cut::{Cut, CutEntry, Height, Incarnation, LaneId};
pub use engine::{
    Candidate, Decision, Effect, Engine, Mark, Outbox, Position, Report, View, WriteId,
};
pub use members::{MEMBERS_MAX, MemberId, MemberSet, PEERS_MAX, Seat};
pub use pace::Pace;
pub use quepaxa::QuePaxa;
pub use time::{Alarm, Instant};
