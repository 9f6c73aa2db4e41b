//! Ordering: agreeing with the peers on a log of batches, and delivering it to execution.
//!
//! It does not know the state machine, nor how long a command takes. A write goes through these
//! modules in turn:
//!
//! | Module | Does |
//! |---|---|
//! | `batcher` | Packs this member's commands into batches |
//! | `lanes` | Holds every member's batches |
//! | `log::voting` | Runs the engine, and holds its messages until their records are synced |
//! | `services::journal` | Groups records into frames, each with one sync |
//! | `log::history` | Keeps the decisions in order |
//! | `log::delivery` | Turns decided cuts into work for execution, and runs control commands |
//!
//! Each of the other workflows owns its state, in one module:
//!
//! | Module | Does |
//! |---|---|
//! | `reads` | Finds the read index of each query |
//! | `catch_up` | Fetches and serves decisions and batches |
//! | `checkpoints` | Decides when to take one, and trims the log |
//! | `transfer` | Sends and receives snapshots |
//! | `repair` | Finds damage, and replaces it by what peers have |
//! | `shrinking` | Gives the store's unused space back to the disk |
//! | `disk_space` | Keeps the reserve, and tells the cluster how much room there is |
//! | `consistency` | Compares the members' states |
//! | `reconfiguration`, `contacts` | Proposes changes of membership and version, and follows them |
//! | `identity`, `founding` | Decides whether this member may take part |
//! | `skips` | Gets past a command on which the state machine panics |
//! | `timekeeper` | Keeps the steady clock and the date |
//!
//! `orderer` passes inputs to them. What they all use is in `services`, and all that depends on
//! whether members may lie is behind the traits in `seams`.

mod batcher;
mod catch_up;
mod checkpoints;
mod clock;
mod consistency;
mod contacts;
mod disk_space;
mod founding;
mod identity;
mod in_flight;
pub(crate) mod lanes;
mod log;
mod orderer;
pub(crate) mod peers;
mod reads;
mod reconfiguration;
mod rejoining;
mod repair;
pub(crate) mod retry;
pub(crate) mod seams;
pub(crate) mod services;
mod shrinking;
mod skips;
mod timekeeper;
mod transfer;

pub(crate) use self::identity::may_rejoin;
pub use self::log::EngineMaker;
#[cfg(test)]
pub(crate) use self::log::control;
pub(crate) use self::orderer::{Orderer, Recovery};
pub use self::orderer::{PeerStatus, Status};
pub use self::timekeeper::ClockState;
