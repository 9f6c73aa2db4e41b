//! The database's state outside its tables.
//!
//! ```text
//! snapshot:  length of etcd's u64, least significant byte first | etcd's | format u8 | quota | Redis's
//! ```
//!
//! The quota is encoded with postcard. In format 1 it lies within Redis's snapshot, beside the users, and the
//! format's byte is the first of that.

use std::io::{self, Read};

use hedgerow_machine::Version;
use hedgerow_redis::{SimpleUser, UserId, Users};
use serde::Deserialize;

use crate::quota::{Quota, QuotaSetting};

const FORMAT: u8 = 2;
const FORMAT_1: u8 = 1;

/// A snapshot, taken apart.
pub(crate) struct Parts {
    pub(crate) etcd: Vec<u8>,
    pub(crate) quota: Quota,
    pub(crate) redis: Vec<u8>,
    /// Only in format 1, where the rest of Redis's snapshot lacks them.
    pub(crate) users: Option<Users>,
}

/// What format 1 has within Redis's snapshot.
#[derive(Deserialize)]
struct EmbeddedV1 {
    users: Vec<(UserId, SimpleUser)>,
    last_id: UserId,
    quota: Option<u64>,
    _used_bytes: u64,
}

pub(crate) fn encode(etcd: &[u8], quota: &Quota, redis: &[u8]) -> Vec<u8> {
    let head = [&(etcd.len() as u64).to_le_bytes()[..], etcd, &[FORMAT]].concat();
    let mut snapshot = postcard::to_extend(quota, head).expect("it is plain data");
    snapshot.extend_from_slice(redis);
    snapshot
}

pub(crate) fn decode(snapshot: &mut dyn Read) -> io::Result<Parts> {
    let (mut length, mut etcd, mut rest) = ([0; 8], Vec::new(), Vec::new());
    snapshot.read_exact(&mut length)?;
    (&mut *snapshot).take(u64::from_le_bytes(length)).read_to_end(&mut etcd)?;
    snapshot.read_to_end(&mut rest)?;
    match rest.split_first() {
        Some((&FORMAT, rest)) => {
            let (quota, redis) = postcard::take_from_bytes(rest).map_err(io::Error::other)?;
            Ok(Parts { etcd, quota, redis: redis.to_vec(), users: None })
        }
        Some((&FORMAT_1, _)) => {
            let (EmbeddedV1 { users, last_id, quota: bytes, .. }, redis) =
                hedgerow_redis::split_snapshot_1(&rest).map_err(io::Error::other)?;
            let mut quota = Quota::default();
            quota.setting = QuotaSetting::of(bytes, Version::V1);
            Ok(Parts { etcd, quota, redis, users: Some(Users::of_version_1(users, last_id)) })
        }
        _ => Err(io::Error::other("the database's format is unknown")),
    }
}
