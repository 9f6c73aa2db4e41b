//! The mutually authenticated TLS mesh between members, and TLS and passwords for clients.
//!
//! TLS is never optional: QuePaxa's liveness assumes that the network cannot read priorities.
//! Each member dials every other and only sends on that connection, so a link is one direction of
//! a pair, with a queue of its own. Delivery is best effort; the replica repeats what matters.
//!
//! This crate is internal: only the items that `hedgerow` or `hedgerow-store` export are stable.

mod admin;
mod authority;
mod certificates;
mod clients;
mod error;
mod event;
mod frame;
mod handshake;
mod host_keys;
mod inbound;
mod keys;
mod listener;
mod lookup;
mod mesh;
mod outbound;
mod p521;
mod passwords;
mod ports;
mod provenance;
mod queue;
mod revocation;
mod signing_key;
mod socket;
mod timings;
mod versions;

pub use admin::AdminConnection;
pub use authority::{Authority, KeyPair, Principal};
pub use certificates::{TlsPolicy, trusting};
pub use error::NetError;
pub use event::Event;
pub use handshake::{ConnectionConfig, Endpoint, Member};
pub use host_keys::{AllowedNames, HostKeys, common_name};
pub use keys::{KeyFiles, provider};
pub use listener::{ClientTls, accept, retry_accepting};
pub use mesh::Mesh;
pub use passwords::{BCRYPT_COSTS, Passwords, hash_password, is_bcrypt_hash};
pub use ports::{free_ports, is_port_free};
pub use provenance::Provenance;
pub use revocation::Generations;
pub use signing_key::SigningKey;
pub use socket::listen_as;
pub use timings::Timings;
pub use versions::VersionRange;
