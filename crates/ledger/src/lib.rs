//! A payment network of thousands of nodes: Bitcoin's transactions, decided by Avalanche.
//!
//! A [`Validator`] is one node without I/O, which the simulator drives too. A [`Node`] runs one with
//! real time, a store and the TLS mesh, and answers Bitcoin Core's JSON-RPC. A [`Wallet`] pays
//! through that.

mod accounts;
mod books;
mod conflicts;
mod dag;
mod entry;
mod error;
mod fault;
mod fetcher;
mod genesis;
mod node;
mod payment;
mod poll;
mod rations;
mod records;
mod refusal;
pub mod rpc;
mod signing;
mod stall;
mod tempo;
mod validator;
mod validator_directory;
mod vertex;
mod wallet;
mod wire;

pub use accounts::Accounts;
pub use bitcoin;
pub use error::Error;
pub use fault::Fault;
pub use genesis::{Genesis, GenesisConfig, Grant, Stakeholder};
pub use node::{Fate, Node, Status};
pub use payment::Payment;
pub use refusal::Refusal;
pub use signing::{Key, Kind, sign};
pub use validator::{Check, Input, Output, RequestId, Standing, Validator};
pub use validator_directory::{ValidatorDirectory, init};
pub use vertex::{Slots, Vertex, VertexId};
pub use wallet::{
    Attempt, Coin, CoinState, Holdings, Order, Outcome, SignedPayment, Spender, Wallet,
};
pub use wire::{Answer, Message, Want};
