/// How the message of [`Refusal::FeeTooLow`] begins. Its code is that of many other refusals.
pub(crate) const FEE_TOO_LOW: &str = "min relay fee not met";

/// Why a payment is not taken. The words before any parenthesis are those of Bitcoin Core.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The bytes are no transaction.
    #[error("TX decode failed. Make sure the tx has at least one input.")]
    Undecodable,
    /// It breaks this rule, whatever the ledger holds.
    #[error("{0}")]
    Malformed(&'static str),
    /// An input was never there, or has been spent.
    #[error("bad-txns-inputs-missingorspent")]
    MissingOrSpent,
    /// It pays out more than it spends.
    #[error("bad-txns-in-belowout, value in ({0}) < value out ({1})")]
    Overdrawn(u64, u64),
    /// Its fee, and the least for its size.
    #[error("{FEE_TOO_LOW}, {0} < {1}")]
    FeeTooLow(u64, u64),
    /// Its fee is more than its sender allowed.
    #[error("Fee exceeds maximum configured by user (e.g. -maxtxfee, maxfeerate)")]
    FeeTooHigh,
    /// It pays more to outputs that nobody can spend than its sender allowed.
    #[error("Unspendable output exceeds maximum configured by user (maxburnamount)")]
    BurnsTooMuch,
    /// This input is not signed by the coin's owner.
    #[error(
        "mandatory-script-verify-flag-failed (the witness of input {0} does not unlock its coin)"
    )]
    BadScript(usize),
    /// This node knows of a rival to it, or to an undecided payment that it rests on.
    #[error("txn-mempool-conflict")]
    Conflict,
    /// It rests on too many undecided payments.
    #[error("too-long-mempool-chain")]
    TooDeep,
    /// This node holds too many undecided payments.
    #[error("mempool full")]
    Full,
    /// It has been accepted.
    #[error("Transaction outputs already in utxo set")]
    AlreadyAccepted,
    /// This node has not caught up with a majority of the stake yet.
    #[error("Bootstrapping: waiting for a majority of the stake")]
    Bootstrapping,
}

impl Refusal {
    /// Bitcoin Core's error code.
    pub fn code(&self) -> i32 {
        match self {
            Self::Undecodable => -22,
            Self::MissingOrSpent | Self::FeeTooHigh | Self::BurnsTooMuch => -25,
            Self::AlreadyAccepted => -27,
            Self::Bootstrapping => -28,
            _ => -26,
        }
    }
}
