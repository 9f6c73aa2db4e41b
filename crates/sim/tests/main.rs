//! Clusters on the simulator.
//!
//! All are one program, which is linked once.

mod byzantine;
mod common;
mod conformance;
mod ledger;
mod seeds;
mod weather;
