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
mod fault;
mod fetcher;
mod genesis;
mod home;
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
mod vertex;
mod wallet;
mod wire;

pub use accounts::Accounts;
pub use bitcoin;
pub use fault::Fault;
pub use genesis::{Charter, Genesis, Grant, Stakeholder};
pub use home::{Home, init};
pub use node::{Fate, Node, Status};
pub use payment::Payment;
pub use refusal::Refusal;
pub use signing::{Key, Kind, sign};
pub use validator::{Check, Input, Output, RequestId, Standing, Validator};
pub use vertex::{Slots, Vertex, VertexId};
pub use wallet::{
    Attempt, Coin, CoinState, Holdings, Order, Outcome, SignedPayment, Spender, Wallet,
};
pub use wire::{Answer, Message, Want};
