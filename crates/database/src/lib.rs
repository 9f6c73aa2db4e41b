//! The state machine that every member runs: the Redis keyspace and the etcd keyspace, which share a log, a
//! store and a quota, and the users of the Redis port.
//!
//! Applying a command has no side effects. What it has for this member's clients leaves as [`Event`]s, once the
//! node lets the replies out.

#![warn(clippy::disallowed_methods)]

mod administration;
mod events;
mod machine;
mod quota;
mod snapshot;

pub use administration::{AdminCommand, Overview};
pub use events::{Event, Listener, RedisSessions, Usage};
pub use hedgerow_redis::{EvictionPolicy, SimpleUser, Slices, User, UserId, UserRules};
pub use machine::Database;
pub use quota::QuotaSetting;
