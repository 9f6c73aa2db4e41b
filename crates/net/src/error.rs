use std::io;

use crate::versions::VersionRange;

/// Why a connection could not be made, or ended.
#[derive(Debug, thiserror::Error)]
pub enum NetError {
    /// The socket or the TLS session failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// A key or certificate could not be made or used.
    #[error("{0}")]
    Credentials(String),
    /// The other side runs a release that has no version in common with this one.
    #[error("it speaks protocol {theirs}, and this release speaks {ours}")]
    Version {
        /// This side's versions.
        ours: VersionRange,
        /// The other side's.
        theirs: VersionRange,
    },
    /// The other side's settings name another cluster.
    #[error("it belongs to another cluster, or `cluster`, `hash_key` or `engine` was edited")]
    OtherCluster,
    /// The certificate is the cluster's, but does not name whom the caller says it is.
    #[error("its certificate names someone else")]
    UnknownName,
    /// The certificate is from the right authority, but has none of the names that it must have.
    #[error("its certificate has none of the allowed names")]
    NameNotAllowed,
    /// The certificate is from the peers' authority, but no peer's.
    #[error("its certificate is only for clients, and a peer's must be for servers too")]
    OnlyForClients,
    /// A member of another cluster has called, with a key that this one trusts.
    #[error("it is a member of another cluster, which has one at this address")]
    MemberOfOtherCluster,
    /// The address leads to a member of this cluster, but not to the one that was dialled.
    #[error("another member answers at this address")]
    OtherMember,
    /// The caller is no member any more.
    #[error("the caller was removed from the cluster")]
    Removed,
    /// This side's key has been renewed, and it has shown the old one.
    #[error("it refuses this key, which `hedgerow renew` has replaced; use the new one")]
    Revoked,
    /// The other side's has.
    #[error("it has a key that `hedgerow renew` has replaced; give it the new one")]
    PeerRevoked,
    /// The other side declared a message over the limit.
    #[error("it sent a message of {0} bytes, which is over the limit")]
    TooLarge(usize),
    /// The other side did not answer in time.
    #[error("it did not answer in time")]
    Timeout,
}

impl From<tokio::time::error::Elapsed> for NetError {
    fn from(_: tokio::time::error::Elapsed) -> Self {
        Self::Timeout
    }
}

pub(crate) fn bad_credentials<E: std::fmt::Display>(what: &str) -> impl Fn(E) -> NetError {
    move |cause| NetError::Credentials(format!("{what}: {cause}"))
}
