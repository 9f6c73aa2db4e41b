use hedgerow_net::NetError;
use hedgerow_settings::files::FileError;

use crate::Fault;

/// Why a network could not be set up, a validator could not run, or a wallet could not pay.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// An argument or a settings file is wrong.
    #[error("{0}")]
    Settings(String),
    /// A key could not be made or used.
    #[error(transparent)]
    Keys(#[from] NetError),
    /// A node could not be reached.
    #[error("{0}")]
    Network(String),
    /// Another process is using the wallet.
    #[error("{0}")]
    Locked(String),
    /// A file could not be read or written.
    #[error(transparent)]
    File(#[from] FileError),
    /// A validator's data cannot be used.
    #[error(transparent)]
    Fault(#[from] Fault),
    /// The network or the wallet did not do what was asked.
    #[error("{0}")]
    Refused(String),
    /// The validator panicked.
    #[error("the node stopped after a panic")]
    Panicked,
}
