//! The deterministic simulator.
//!
//! A [`World`] runs the real driver, replica, log, recovery, sessions and keyspace on a simulated clock,
//! network and disk. [`run()`] plays one seed on it: random faults, upgrades and changes of members under
//! load, then a healed majority that must make progress, then a healed cluster that must converge
//! and fall silent.
//!
//! | Checker | Fails when |
//! |---|---|
//! | Agreement | Two members, or two boots of one, apply different things at the same point |
//! | Durability | An acknowledged write is lost, or any write runs twice, in part or after being refused |
//! | Order | A connection's commands take effect out of order |
//! | Linearizability | Porcupine finds no order for a key's history |
//! | Time | Log time gains on the true time or falls behind it, whatever the wall clocks do |
//! | Rollback | A member whose disk went back in time becomes ready |
//! | Watch | An etcd watcher misses an event, or is told of progress that it has not made |
//! | Lease | An etcd lease ends too soon or too late |
//! | Version | The cluster version rises beyond a member's release, or does not rise once it can |
//! | Progress | A healed majority does not answer, or a healed cluster does not settle |

#![warn(clippy::disallowed_methods)]

mod audit;
mod bugs;
mod census;
pub mod etcd;
mod faults;
mod history;
pub mod ledger;
mod operator;
mod run;
mod traffic;
mod true_time;
mod upgrade;
mod violation;
mod world;

pub use bugs::Bug;
pub use census::{Cost, census};
pub use history::{Action, History, Workload};
pub use run::{Report, Scenario, run};
pub use traffic::{Arrivals, Sample, Traffic};
pub use violation::Violation;
pub use world::{ConnectionId, Crash, DiskFault, Link, RequestTicket, Setup, Tracer, World};
