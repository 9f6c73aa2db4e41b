//! Reading what a node has accepted.

use bitcoin::{OutPoint, TxOut, Txid};
use bytes::Bytes;
use hedgerow_store::Snapshot;

use crate::records::{Fate, Record, Summary};
use crate::{Fault, Payment, Vertex};

/// The ledger as it stood on one node's disk at one moment. It shows only what is accepted.
#[derive(Clone)]
pub struct Accounts(pub(crate) Snapshot);

impl Accounts {
    pub(crate) fn get<R: Record>(&self, name: &R::Name) -> Result<Option<R>, Fault> {
        self.0.get(&R::key(name))?.map(R::decode).transpose()
    }

    pub(crate) fn summary(&self) -> Result<Summary, Fault> {
        Ok(self.get(&())?.unwrap_or_default())
    }

    /// A coin that has not been spent.
    pub fn coin(&self, coin: OutPoint) -> Result<Option<TxOut>, Fault> {
        self.get(&coin)
    }

    /// All of those, in no order. This reads the whole store.
    pub fn coins(&self) -> impl Iterator<Item = Result<(OutPoint, TxOut), Fault>> {
        let coin = |name, value| {
            let name = postcard::from_bytes(name).map_err(|_| Fault::Unreadable(TxOut::TAG.into()));
            Ok((name?, TxOut::decode(value)?))
        };
        self.0.scan().filter_map(move |pair| match pair {
            Ok((key, value)) => Some(coin(key.strip_prefix(&[TxOut::TAG])?, value)),
            Err(error) => Some(Err(error.into())),
        })
    }

    /// The sum of all fees, and of all outputs that nobody can spend.
    pub fn burnt_satoshis(&self) -> Result<u64, Fault> {
        Ok(self.summary()?.burnt_satoshis)
    }

    /// Whether a payment was accepted, once it is decided.
    pub fn is_accepted(&self, id: Txid) -> Result<Option<bool>, Fault> {
        Ok(self.get::<Fate>(&id)?.map(|fate| fate != Fate::Rejected))
    }

    /// One that was accepted.
    pub fn payment(&self, id: Txid) -> Result<Option<std::sync::Arc<Payment>>, Fault> {
        let Some(Fate::Accepted(Some(home))) = self.get(&id)? else { return Ok(None) };
        let payments =
            self.get::<Bytes>(&home)?.and_then(Vertex::decode).and_then(|it| it.payments());
        let found = payments.into_iter().flatten().find(|payment| payment.id() == id);
        found.map(Some).ok_or(Fault::Unreadable(Bytes::TAG.into()))
    }
}
