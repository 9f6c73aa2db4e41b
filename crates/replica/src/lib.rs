//! One member of a cluster, without I/O.
//!
//! ```text
//!                ┌───────────────── Replica ─────────────────┐
//! Host ⇄ Driver ⇄│ ordering ── Work ──▶ execution ─▶ machine │
//!                │          ◀─ Report ─                      │
//!                └───────────────────────────────────────────┘
//! ```
//!
//! A [`Host`], which is the server or the simulator, supplies the time, carries the messages and runs
//! the storage [`Job`]s. Its [`Driver`] passes those to and from any number of [`Replica`]s.
//!
//! Each module imports only from those below it in this table, and neither half of a replica imports
//! the other.
//!
//! | Module | Is about |
//! |---|---|
//! | `driver` | The groups of one host, their requests, and stopping them |
//! | `replica` | Opening a replica, and passing messages between its halves |
//! | `crash`, `byzantine` | The two fault models, behind ordering's seams |
//! | `ordering` | Agreeing on the log with the peers, and delivering it |
//! | `execution` | Running the log on the state machine, and saving its state |
//! | `work`, `interface` | The messages between the halves, and those to the driver |
//! | `storage` | Blocking work on the log and the store |
//! | `config`, `error` | What a replica is told at boot, and why it stops |
//! | `protocol` | Every message and stored form, as plain data |
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

#![warn(clippy::disallowed_methods)]

mod byzantine;
mod config;
mod crash;
mod driver;
mod error;
mod execution;
mod interface;
mod ordering;
mod protocol;
mod replica;
mod storage;
mod work;

#[cfg(feature = "adversary")]
pub use byzantine::adversary::{Adversary, Lie};
pub use byzantine::{Client, LightClient};
pub use config::{
    ByzantineConfig, Config, Limits, MESSAGE_BYTES_MAX, NO_QUORUM_TIMEOUT, REQUEST_TIMEOUT,
};
pub use driver::{Answer, Driver, Event, Host};
pub use error::{Fault, Forged};
pub use interface::{
    ClientConnection, ClientMessage, Contacts, FoundersMet, Operation, Priority, Reply,
    SavedCheckpoint, Time, Uptime,
};
pub use ordering::{ClockState, EngineMaker, PeerStatus, Status};
pub use protocol::{
    Attestation, CLIENTS_MAX, Change, ClientId, ClientKey, Contact, EpochChangeProof, Equivocation,
    GroupId, HOTSTUFF_MEMBERS_MIN, KeyGenerations, KeyHolder, MemberId, RECEIPT_BYTES_MAX, Refusal,
    StoreHealth, SyncMark, ValidatorSet, Warrant,
};
pub use replica::{Checked, Opened, Replica, check};
pub use storage::{Completion, Job, Offline, Seed, Worker, WorkerKind};
pub use work::Halt;
