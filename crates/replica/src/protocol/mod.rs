//! What members send each other and store, as plain data. Postcard encodes all of it, so the order
//! of fields and variants is part of each format.

mod batch;
mod bundle;
mod change;
mod codec;
mod control;
mod decode;
mod digest;
mod heartbeat;
mod identity;
mod ids;
mod lane;
mod loss;
mod manifest;
mod membership;
mod message;
mod metadata;
mod migration;
pub(crate) mod packing;
mod record;
mod sessions;
mod signed_request;
mod skip;
mod slow_receipt;
#[cfg(test)]
pub(crate) mod tests;
mod validators;

pub(crate) use self::batch::{Batch, Command};
pub(crate) use self::bundle::{BUNDLE_REQUESTS_MAX, BundleReply};
pub(crate) use self::change::ConfigChange;
pub use self::change::{Change, Refusal, Warrant};
pub(crate) use self::codec::{encode, encode_for, encode_into};
pub(crate) use self::control::{Control, ControlState, UnsignedMembership};
pub use self::control::{KeyGenerations, KeyHolder};
pub(crate) use self::decode::decode;
pub use self::digest::Attestation;
pub(crate) use self::digest::{HistoryDigest, Landmark, StateDigest};
pub use self::heartbeat::StoreHealth;
pub(crate) use self::heartbeat::{
    CheckReport, ClockReport, ClockSource, Credentials, Echo, Heartbeat, HistoryPoint, MarkReport,
    MembershipProofs, Nomination, PeerStats, Progress, Pulse, Stamp,
};
pub use self::identity::SyncMark;
pub(crate) use self::identity::{Admission, BootId, FenceReason, MarksByPeer, NodeIdentity, Stage};
pub(crate) use self::ids::RequestId;
pub use self::ids::{ClientId, ClientKey, Contact, GroupId, MemberId};
pub(crate) use self::ids::{DiskId, EpochNumber, LogPoint, Nonce, SessionId};
pub(crate) use self::lane::{ChainPage, LaneClaim, LaneMessage, LaneProofs, LaneReport};
pub(crate) use self::loss::{ApplyPoint, Headway, Loss, LossMotion, TablePart};
pub(crate) use self::manifest::Manifest;
pub(crate) use self::membership::Membership;
pub(crate) use self::message::{
    ChunkId, Envelope, ExcerptRequest, Excerpts, Fetch, ManifestOffer, Message, Offer, Transfer,
};
pub(crate) use self::metadata::{ManifestError, metadata_header, read_manifest};
pub use self::record::Equivocation;
pub(crate) use self::record::{ClockAnchor, Provenance, Record};
pub(crate) use self::sessions::Sessions;
pub use self::signed_request::RECEIPT_BYTES_MAX;
pub(crate) use self::signed_request::{
    Hello, MemberState, Receipt, RequestLabel, SLOW_REPLY_BYTES_MAX, SignedRequest, ToClient,
    ToMember, UNANSWERED_MAX, receipt_statement,
};
pub(crate) use self::skip::{BatchId, EntryId, Skip, SkipRecord};
pub(crate) use self::slow_receipt::{SlowId, SlowKey, SlowReceipt, Voucher, slow_statement};
pub use self::validators::{CLIENTS_MAX, EpochChangeProof, HOTSTUFF_MEMBERS_MIN, ValidatorSet};
