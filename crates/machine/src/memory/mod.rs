//! A member's memory budget, and what each of its clients holds of it. None of it is replicated.
//!
//! A third of the budget is for clients. Whatever holds bytes for one keeps a [`Charge`] to its [`Account`]. When the
//! charges exceed that third, the largest account gives way: it is refused more, or is cut off. So a modest client
//! never pays for a greedy one. The rest bounds the replica's own queues and unsaved changes.

mod accounts;
mod charge;
mod work;

pub use self::accounts::{Account, ClientMemory, Identity, MemoryBudget};
pub use self::charge::{Charge, Charged};
pub use self::work::{Gathered, WorkMemory, is_work_refused};

#[cfg(test)]
mod tests;
