//! Clusters on the simulator.
//!
//! All are one program, which is linked once.

mod common;
mod conformance;
mod ledger;
mod liars;
mod seeds;
mod weather;
