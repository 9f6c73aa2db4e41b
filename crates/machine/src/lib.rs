//! What a replicated state machine is written against: the [`StateMachine`] trait, the [`Context`]
//! of a command, and [`Table`]s. It knows nothing of consensus, sockets or an async runtime.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

#![warn(clippy::disallowed_methods)]

mod cancellation;
mod context;
mod log_time;
mod machine;
pub mod memory;
mod request;
mod response;
mod slow_log;
mod version;

pub use cancellation::Cancellation;
pub use context::{Context, Environment};
pub use hedgerow_store::{DamageWatch, Error as TableError, OrderedMap, Table};
#[doc(hidden)]
pub use hedgerow_store::{HashedKey, PageAddress};
pub use log_time::LogTime;
pub use machine::{DataSize, LostHashes, StateMachine, unless_damaged};
pub use request::{COMMAND_BYTES_MAX, Request, RequestError};
pub use response::{Response, SlowHandle, SlowReply, Source, VouchedReply};
pub use slow_log::{RequestSummary, SlowLog, SlowRequest};
pub use version::Version;
