//! The store, through its public interface.
//!
//! All are one program, which is linked once.

mod checkpoints;
mod common;
mod damage;
mod model;
mod ordered;
mod power_loss;
mod repairs;
mod shrinking;
