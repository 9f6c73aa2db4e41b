//! What a node knows of one of the wallet's payments.

use std::time::Duration;

use bitcoin::OutPoint;

use crate::rpc::Client;
use crate::{Error, Fate, Payment};

/// A payment's fate, and that of its coins.
pub(super) struct Progress {
    pub(super) fate: Fate,
    /// Those of its coins that are gone, whether to it or to a rival.
    pub(super) spent: Vec<OutPoint>,
}

impl Progress {
    /// Waits up to `patience` for a decision.
    ///
    /// A node calls a payment unknown if it came after a rival had been accepted. That is as final
    /// as a rejection, so it counts as one here.
    pub(super) async fn of(
        payment: &Payment,
        node: &mut Client,
        patience: Duration,
    ) -> Result<Self, Error> {
        let mut fate = node.wait_for(&[payment.id()], patience).await?[0];
        let mut spent = Vec::new();
        if matches!(fate, Fate::Unknown | Fate::Rejected) {
            spent = spent_among(payment.inputs(), node).await?;
            // The payment itself may have spent them since the first question.
            fate = node.fates(&[payment.id()]).await?[0];
        }
        Ok(match fate {
            Fate::Accepted => Self { fate, spent: payment.inputs().into() },
            Fate::Unknown if !spent.is_empty() => Self { fate: Fate::Rejected, spent },
            Fate::Rejected => Self { fate, spent },
            Fate::Unknown | Fate::Pending => Self { fate, spent: Vec::new() },
        })
    }
}

/// A node that lags also lacks coins that it has yet to hear of. So a coin is known to be spent only
/// if it is missing after the payment that made it was seen to be accepted.
async fn spent_among(coins: &[OutPoint], node: &mut Client) -> Result<Vec<OutPoint>, Error> {
    let origins = node.fates(&Vec::from_iter(coins.iter().map(|coin| coin.txid))).await?;
    let are_unspent = node.are_unspent(coins).await?;
    let is_spent = |&place: &usize| origins[place] == Fate::Accepted && !are_unspent[place];
    Ok((0..coins.len()).filter(is_spent).map(|place| coins[place]).collect())
}
