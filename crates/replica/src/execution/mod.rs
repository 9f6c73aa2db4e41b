//! Execution: running committed batches and queries on the state machine, and saving its state.
//!
//! It takes [`Work`](crate::work::Work) from ordering and answers with
//! [`Report`](crate::work::Report)s. It knows nothing of engines, lanes or peers.

mod bundle;
mod checkpoints;
mod executor;
mod loss;
mod replies;
mod runner;
#[cfg(test)]
mod tests;

pub(crate) use self::executor::Executor;
