//! The seams for members that may lie, and the client that believes no single one.
//!
//! | Module | Keeps a Byzantine member from |
//! |---|---|
//! | `certificates` | Giving its peers different batches, or false ones |
//! | `admission`, `routes` | Forging, repeating or reordering a client's requests |
//! | `attestation` | Passing off a snapshot of another state |
//! | `authority`, `light_client` | Changing the members, saying who they are, or stopping one |
//! | `client`, `slow_replies` | Forging replies, or keeping requests out |
//!
//! The engine does as much for decisions. `adversary` tries all of it, in the simulator.

mod admission;
#[cfg(feature = "adversary")]
pub(crate) mod adversary;
mod attestation;
mod authority;
mod certificates;
mod client;
mod light_client;
mod model;
mod routes;
mod slow_replies;
#[cfg(test)]
mod tests;

pub use self::client::Client;
pub use self::light_client::LightClient;
pub(crate) use self::model::ByzantineFaults;
