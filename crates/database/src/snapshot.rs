//! The database's state outside its tables.
//!
//! ```text
//! snapshot:  length of etcd's u64, least significant byte first | etcd's | format u8 | users and quota | Redis's
//! ```
//!
//! The users and the quota are encoded with postcard. In format 1 they lie within Redis's snapshot, and the
//! format's byte is the first of that.

use std::io::{self, Read};

use hedgerow_machine::StatePart;

use crate::administration::{Administration, AdministrationV1};

const FORMAT: u8 = 2;
const FORMAT_1: u8 = 1;

/// The etcd keyspace beside an empty Redis keyspace, with no users or quota. It is all that etcd's clients may
/// copy.
pub const ETCD_PART: StatePart = StatePart {
    has_table: |name| name.starts_with("etcd."),
    snapshot: |whole| {
        let redis = hedgerow_redis::Keyspace::default().snapshot();
        Ok(encode(&decode(whole)?.etcd, &Administration::default(), &redis))
    },
};

/// A snapshot, taken apart.
pub(crate) struct Parts {
    pub(crate) etcd: Vec<u8>,
    pub(crate) administration: Administration,
    pub(crate) redis: Vec<u8>,
}

pub(crate) fn encode(etcd: &[u8], administration: &Administration, redis: &[u8]) -> Vec<u8> {
    let head = [&(etcd.len() as u64).to_le_bytes()[..], etcd, &[FORMAT]].concat();
    let mut snapshot = postcard::to_extend(administration, head).expect("it is plain data");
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
            let (administration, redis) =
                postcard::take_from_bytes(rest).map_err(io::Error::other)?;
            Ok(Parts { etcd, administration, redis: redis.to_vec() })
        }
        Some((&FORMAT_1, _)) => {
            let ((administration, _used_bytes), redis) =
                hedgerow_redis::split_snapshot_1::<(AdministrationV1, u64)>(&rest)
                    .map_err(io::Error::other)?;
            Ok(Parts { etcd, administration: administration.into(), redis })
        }
        _ => Err(io::Error::other("the database's format is unknown")),
    }
}
