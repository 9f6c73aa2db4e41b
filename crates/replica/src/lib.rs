//! One member of a cluster, without I/O.
//!
//! A [`Replica`] takes [`Input`]s and gives [`Output`]s. Whoever drives it, the server or the
//! simulator, supplies the time, carries the messages and runs the storage jobs on workers
//! of their own.
//!
//! A write goes through these modules in turn:
//!
//! | Module | Does |
//! |---|---|
//! | `origin` | Packs this member's commands into batches |
//! | `lanes` | Holds every member's batches, and knows which are certified |
//! | `gate` | Parks engine messages until their batches are held |
//! | `journal` | Groups log records, and holds messages until their write is synced |
//! | `history` | Keeps decisions in order |
//! | `apply` | Runs decided batches on the state machine |
//!
//! Beside them are `reads` (the barrier), `peers` (heartbeats), `clock` (the steady clock), `ranking`
//! (who should lead), `roster` and `epoch` (membership), `charter`, `rollback` and `fork` (identity),
//! `audit` (comparing states), `chase` (catch-up timing), `courier` (grouping messages), `snapshot`
//! (checkpoints) and `migration` (what earlier releases stored).
//! Under HotStuff, `trust` adds what it takes to believe no single member.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

#![warn(clippy::disallowed_methods)]

mod agenda;
mod apply;
mod audit;
mod batch;
mod charter;
mod chase;
mod clock;
mod config;
mod control;
mod courier;
mod epoch;
mod error;
mod fork;
mod full_disk;
mod gate;
mod history;
mod interface;
mod journal;
mod lanes;
mod machine;
mod median;
mod migration;
mod origin;
mod packing;
mod peers;
mod post;
mod ranking;
mod readiness;
mod reads;
mod replica;
mod rollback;
mod roster;
mod snapshot;
mod storage;
mod trust;
mod underway;
mod version;
mod wire;

pub use config::{
    COMMAND_BYTES_MAX, Config, Limits, MESSAGE_BYTES_MAX, NO_QUORUM_TIMEOUT, REQUEST_TIMEOUT,
};
pub use control::{KeyGenerations, KeyHolder};
pub use epoch::EngineMaker;
pub use error::{Fault, RequestError};
pub use interface::{Contacts, Input, Output, Priority, RequestId, Time, Uptime};
pub use machine::{Context, Environment, LogTime, StateMachine};
pub use replica::{Checked, ClockState, Opened, PeerStatus, Replica, Status, check};
pub use rollback::SyncMark;
pub use roster::{Change, Contact, HOTSTUFF_MEMBERS_MIN, PeerId, Refusal};
pub use snapshot::{Seed, SnapshotJob, SnapshotWorker, StatePart};
pub use storage::{Completion, LogJob, LogWorker, ReadJob};
pub use trust::{
    Attestation, CLIENTS_MAX, Client, ClientId, ClientInput, ClientKey, ClientOutput, Exhibit,
    Forged, Handover, Liar, Lie, LineId, Lineage, Lineup, RECEIPT_BYTES_MAX, Trust,
};
pub use version::Version;
pub use wire::PROTOCOL_VERSION;
