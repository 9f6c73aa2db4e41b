//! Replicate a state machine: durable, linearizable, and with no timeout to tune.
//!
//! Implement [`StateMachine`], write the cluster's files with [`init`], and start a [`Node`] for
//! each member. Any node takes any command or query. A command is answered once a quorum has it
//! on disk, and a query sees every command that was answered before it began. The library owns
//! all storage: logging, checkpoints and recovery need nothing from the machine but its bytes.
//! A machine with a large state keeps it in [`Table`]s. An [`Administrator`] changes the members
//! and takes backups. Where members do not trust each other, choose [`Engine::HotStuff`] and send
//! requests through [`Client::connect`].
//!
//! ```no_run
#![doc = include_str!("../examples/counter.rs")]
//! ```

mod admin;
mod check;
mod client;
mod cluster;
#[doc(hidden)]
pub mod drop_in;
mod error;
mod host;
mod node;
mod status;

pub use admin::{
    Administrator, Backup, BackupFile, BackupStream, BackupWriter, VerifiedBackup, renew, restore,
    restore_from, survey, verify_backup,
};
/// A state machine outside any member, for the conversion of files. It serves the `hedgerow` binary, and may change.
#[doc(hidden)]
pub mod offline {
    pub use hedgerow_replica::Offline;

    pub use crate::admin::{open_backup, restore_by};
}

pub use check::{Findings, Repair, TableFindings, check};
pub use client::{Client, Pending};
pub use cluster::{Member, Protocol, PublicKey, init, keygen, members};
pub use error::{Cause, Error};
pub use hedgerow_consensus::{
    CommitRule, EngineKind as Engine, Scheme as Certificates, UnknownName,
};
pub use hedgerow_machine::{
    COMMAND_BYTES_MAX, Cancellation, Context, Environment, LogTime, LostHashes, OrderedMap,
    Request, RequestError, RequestSummary, Response, SlowReply, StateMachine, Table, TableError,
    Version,
};
#[doc(hidden)]
pub use hedgerow_machine::{SlowLog, memory};
pub use hedgerow_net::Timings;
#[doc(hidden)]
pub use host::Requester;
pub use node::{MEMORY_BYTES_MIN, Node, Options};
pub use status::{
    Conflict, Halt, LargeClient, LargeCommand, MemberStatus, MemoryStatus, Status, Traffic,
};
