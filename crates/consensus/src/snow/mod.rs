//! Snow: agreement by repeated sampling, where a node's work does not grow with the network.
//!
//! A node draws a small [`Sample`] of the [`Stakes`], asks what they prefer, and leans towards a
//! clear majority. It decides after enough clear majorities in a row. That is safe only with the
//! probability that [`Risk`] bounds, and yields no certificate, so Snow is not an
//! [`Engine`](crate::Engine).
//!
//! [`Snow`] decides one value, as in the paper, and is what the tests hold against [`Risk`]. The
//! ledger runs a [`Conviction`] for each of many payments.

mod decree;
mod parameters;
mod risk;
mod sample;
#[cfg(test)]
mod tests;

pub use decree::{Conviction, Poll, Snow, Variant};
pub use parameters::{Parameters, Verdict};
pub use risk::Risk;
pub use sample::{Sample, Stakes, Voter};
