use std::panic::{AssertUnwindSafe, catch_unwind};

/// What a checker found.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Violation {
    /// Members applied different commands, or the same at different times.
    #[error("agreement: {0}")]
    Agreement(String),
    /// A write took effect another number of times than its client was told.
    #[error("durability: {0}")]
    Durability(String),
    /// A connection's commands or replies were out of order.
    #[error("order: {0}")]
    Order(String),
    /// No single order explains a key's history.
    #[error("linearizability: {0}")]
    Linearizability(String),
    /// A watcher's events had a gap, or were out of order.
    #[error("watch: {0}")]
    Watch(String),
    /// A lease ended too soon or too late.
    #[error("lease: {0}")]
    Lease(String),
    /// Log time did not keep pace with the true time.
    #[error("time: {0}")]
    Time(String),
    /// The cluster version rose although it was held, or a member did not support it.
    #[error("version: {0}")]
    Version(String),
    /// The cluster did not move on, or did not come to rest.
    #[error("progress: {0}")]
    Progress(String),
    /// A member panicked, stopped, or could not recover.
    #[error("invariant: {0}")]
    Invariant(String),
}

impl Violation {
    pub(crate) fn unless_panic<T>(play: impl FnOnce() -> Result<T, Self>) -> Result<T, Self> {
        catch_unwind(AssertUnwindSafe(play)).unwrap_or_else(|panic| {
            let text = panic.downcast_ref::<String>().map(String::as_str);
            let text = text.or(panic.downcast_ref::<&str>().copied()).unwrap_or("a panic");
            Err(Self::Invariant(text.to_owned()))
        })
    }
}
