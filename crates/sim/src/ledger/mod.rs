//! The payment network in the simulator: real validators, stores and signatures, on a simulated
//! clock, network and disk.
//!
//! | Checker | Fails when |
//! |---|---|
//! | Agreement | Honest nodes accept rivals, or one accepts what another rejects |
//! | Durability | A restart loses an acceptance, or a node's coins and fees do not add up to the genesis |
//! | Invariant | A payment is accepted without its owner's signature, or a node stops |
//! | Progress | An honest payment is not accepted everywhere once the faults end, or the network never falls silent |

mod auditor;
mod liars;
mod payer;
mod run;
mod survey;
mod world;

pub use liars::Conduct;
pub use payer::{Coin, Payer};
pub use run::{Report, Scenario, run};
pub use survey::{Survey, mean_round_trip, survey};
pub use world::{Setup, World};
