//! The Redis serialization protocol, versions 2 and 3.

mod inline;
mod reply;
mod request;

pub(crate) use self::reply::{Protocol, Reply, split_replies};
pub(crate) use self::request::Parser;
