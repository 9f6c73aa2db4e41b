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
mod admission;
mod call;
mod check;
mod chores;
mod client;
mod clock;
mod cluster;
mod driver;
mod error;
mod node;
mod proxy;
mod status;
mod workers;

pub use admin::{Administrator, Backup, BackupStream, renew, restore, survey};
pub use call::Request;
pub use check::{Findings, Repair, TableFindings, check};
pub use client::{Client, Pending};
pub use cluster::{Member, Protocol, PublicKey, init, keygen, members};
pub use error::Error;
pub use hedgerow_consensus::{
    CommitRule, EngineKind as Engine, Scheme as Certificates, UnknownName,
};
pub use hedgerow_replica::{
    COMMAND_BYTES_MAX, Context, Environment, LogTime, RequestError, StateMachine, StatePart,
    Version,
};
pub use hedgerow_store::{Error as TableError, OrderedMap, Table};
pub use node::{Node, Options};
pub use status::{Conflict, MemberStatus, Status, Timings};
