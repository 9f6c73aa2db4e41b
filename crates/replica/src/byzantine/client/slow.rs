//! A client's side of the replies that the members' workers build.

use std::collections::BTreeMap;
use std::time::Duration;

use bytes::Bytes;
use hedgerow_consensus::{Digest, Instant, Signature, Statement};
use hedgerow_machine::{Cancellation, RequestError};

use crate::byzantine::light_client::LightClient;
use crate::interface::RequestId;
use crate::protocol::{MemberId, SlowId, SlowReceipt, Voucher, slow_statement};

/// The request that a slow reply answers.
pub(super) struct Caller {
    pub(super) id: RequestId,
    /// What it is told if the reply never comes.
    pub(super) error: RequestError,
    /// The driver cancels it once the caller has gone, or has waited too long.
    pub(super) cancellation: Cancellation,
}

/// What one member has signed.
struct Testimony {
    statement: Statement,
    /// `None` once it has turned out to be forged.
    signature: Option<Signature>,
}

/// A reply that more members have signed than may lie.
pub(super) struct Believed {
    pub(super) reply: Bytes,
    pub(super) voucher: Option<Voucher>,
}

/// One slow reply that is waited for. A member's receipt for it may come before its bundle's receipts are believed.
pub(super) struct SlowFlight {
    /// What the client has signed.
    request: Statement,
    pub(super) caller: Option<Caller>,
    /// Each member's first word.
    testimonies: BTreeMap<MemberId, Testimony>,
    pub(super) believed: Option<Believed>,
    /// When it last seemed that enough members would agree.
    hopeful_at: Instant,
}

impl SlowFlight {
    pub(super) fn new(request: Statement, now: Instant) -> Self {
        Self {
            request,
            caller: None,
            testimonies: BTreeMap::new(),
            believed: None,
            hopeful_at: now,
        }
    }

    pub(super) fn awaits(&self, member: MemberId) -> bool {
        self.believed.is_none() && !self.testimonies.contains_key(&member)
    }

    /// Signatures are checked only once enough members agree, since one can send a receipt for every request.
    pub(super) fn on_receipt(
        &mut self,
        from: MemberId,
        receipt: SlowReceipt,
        members: &LightClient,
    ) {
        if !self.awaits(from) {
            return;
        }
        let outcome = receipt.outcome(&self.request);
        let SlowReceipt { reply, vouched_command, signature, .. } = receipt;
        let statement = slow_statement(outcome, vouched_command.as_deref());
        self.testimonies.insert(from, Testimony { statement, signature: Some(signature) });
        let max_byzantine = members.latest().max_byzantine();
        if self.signatures_on(statement.digest).count() <= max_byzantine {
            return;
        }
        for (&member, Testimony { statement, signature }) in &mut self.testimonies {
            let index = members.latest().index_of(member);
            signature.take_if(|it| {
                !index.is_some_and(|at| members.keyring().verify_one(at, statement, it))
            });
        }
        let signatures =
            Vec::from_iter(self.signatures_on(statement.digest).map(|(id, it)| (id, it.clone())));
        if signatures.len() > max_byzantine {
            let voucher = vouched_command.map(|command| Voucher { command, outcome, signatures });
            self.believed = Some(Believed { reply, voucher });
        }
    }

    fn signatures_on(&self, digest: Digest) -> impl Iterator<Item = (MemberId, &Signature)> {
        let alike = self.testimonies.iter().filter(move |(_, it)| it.statement.digest == digest);
        alike.filter_map(|(&member, it)| Some((member, it.signature.as_ref()?)))
    }

    /// Whether it has been out of reach for `patience`, since too few members still hold it. They may have restarted,
    /// or disagree on whether they had the memory. `holders` are those that say so now.
    pub(super) fn is_lost(
        &mut self,
        holders: impl Iterator<Item = MemberId>,
        max_byzantine: usize,
        patience: Duration,
        now: Instant,
    ) -> bool {
        let agreeing =
            self.testimonies.values().map(|it| self.signatures_on(it.statement.digest).count());
        let to_come = holders.filter(|&member| self.awaits(member)).count();
        if self.caller.is_none() || agreeing.max().unwrap_or(0) + to_come > max_byzantine {
            self.hopeful_at = now;
        }
        now >= self.hopeful_at + patience
    }
}

/// The slow replies that a session waits for.
pub(super) type SlowFlights = BTreeMap<SlowId, SlowFlight>;
