//! What a signed request holds, and what its receipt says of each request in it.
//!
//! ```text
//! bundle:   requests, packed, with the flag on each query
//!       or  0xffffffff | a Voucher, encoded with postcard
//! replies:  packed. One with the flag is left out if it is empty, and otherwise is the summary of a slow reply
//! ```

use hedgerow_machine::RequestSummary;

use super::codec::{encode, encode_into};
use super::packing;
use super::slow_receipt::Voucher;

/// No packed list starts like this, since no request is that long.
const VOUCHER_MARK: [u8; packing::HEADER_BYTES] = [0xff; _];

/// The replies to one signed request stop at this size.
pub(crate) const BUNDLE_REPLY_BYTES_MAX: usize = 512 << 20;

/// A client puts no more requests into a bundle. Members run any number, but keep only this many slow replies.
pub(crate) const BUNDLE_REQUESTS_MAX: usize = 512;

impl Voucher {
    /// The bundle that holds only this.
    pub(crate) fn to_bundle(&self) -> Vec<u8> {
        let mut bundle = VOUCHER_MARK.to_vec();
        encode_into(&mut bundle, self);
        bundle
    }

    pub(crate) fn from_bundle(bundle: &[u8]) -> Option<Self> {
        postcard::from_bytes(bundle.strip_prefix(&VOUCHER_MARK)?).ok()
    }
}

/// What a receipt says of one request.
pub(crate) enum BundleReply<'a> {
    Ready(&'a [u8]),
    /// The request has run, but the receipt had no room for its reply.
    LeftOut,
    /// A [`SlowReceipt`](super::SlowReceipt) will bring the reply.
    Slow(RequestSummary),
}

impl<'a> BundleReply<'a> {
    pub(crate) fn push_to(self, replies: &mut Vec<u8>) {
        match self {
            Self::Ready(reply) if replies.len() + reply.len() <= BUNDLE_REPLY_BYTES_MAX => {
                packing::push(replies, false, reply)
            }
            Self::Ready(_) | Self::LeftOut => packing::push(replies, true, &[]),
            Self::Slow(summary) => packing::push(replies, true, &encode(&summary)),
        }
    }

    pub(crate) fn all_in(replies: &'a [u8]) -> impl Iterator<Item = Self> {
        packing::items(replies).map(|(is_flagged, bytes)| match is_flagged {
            false => Self::Ready(bytes),
            true => postcard::from_bytes(bytes).map_or(Self::LeftOut, Self::Slow),
        })
    }
}
