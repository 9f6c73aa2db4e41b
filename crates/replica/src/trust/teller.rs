//! Runs parcels on the state machine, and keeps their outcomes for clients that ask again.

use std::collections::{BTreeMap, VecDeque};

use bytes::Bytes;
use hedgerow_consensus::{Position, Realm, Signer, Statement, Verifier};

use super::parcel::{Label, REPLY_BYTES_MAX, Receipt, SessionId, receipt_statement};
use super::{ClientId, ClientKey, Forged, Parcel, Sessions, ToClient};
use crate::wire::encode;
use crate::{Context, StateMachine, packing};

/// The latest outcomes are kept up to this weight. They are not replicated.
const KEPT_BYTES_MAX: usize = 32 << 20;
const OVERHEAD_BYTES: usize = 512;

type Key = (ClientId, SessionId, u64);

#[derive(Clone, Debug)]
pub(crate) struct Outcome {
    pub(crate) label: Label,
    parcel: Statement,
    position: Position,
    pub(crate) replies: Bytes,
}

impl Outcome {
    pub(crate) fn receipt(&self, signer: &Signer) -> Bytes {
        let Self { label: Label { session, sequence, .. }, position, .. } = *self;
        let signature = signer.sign(&receipt_statement(&self.parcel, position, &self.replies));
        let receipt =
            Receipt { session, sequence, position, replies: self.replies.clone(), signature };
        encode(&ToClient::Receipt(receipt)).into()
    }
}

pub(crate) struct Teller {
    realm: Realm,
    pub(crate) sessions: Sessions,
    verifiers: BTreeMap<ClientId, Verifier>,
    kept: BTreeMap<Key, Outcome>,
    oldest_first: VecDeque<Key>,
    kept_bytes: usize,
}

impl Teller {
    pub(crate) fn new(realm: Realm) -> Self {
        let (sessions, verifiers, kept, oldest_first) = Default::default();
        Self { realm: realm.plain(), sessions, verifiers, kept, oldest_first, kept_bytes: 0 }
    }

    /// What the parcel's client has signed. `None` if that is none of `clients`.
    pub(crate) fn check(
        &mut self,
        parcel: &Parcel<'_>,
        clients: &[ClientKey],
    ) -> Result<Option<Statement>, Forged> {
        let id = parcel.label.client;
        let Some(client) = clients.iter().find(|client| ClientId::of(&client.key) == id) else {
            return Ok(None);
        };
        let key =
            self.verifiers.entry(id).or_insert_with(|| Verifier::new(&client.key, self.realm));
        let statement = parcel.statement();
        key.verify(&statement, &parcel.signature).then_some(Some(statement)).ok_or(Forged)
    }

    /// Runs a parcel if its turn has come. One that has run before costs no check.
    pub(crate) fn run(
        &mut self,
        (bytes, position): (&[u8], Position),
        clients: &[ClientKey],
        machine: &mut impl StateMachine,
        context: &mut Context,
    ) -> Result<Option<Outcome>, Forged> {
        let parcel = Parcel::open(bytes).ok_or(Forged)?;
        if !self.sessions.is_next(&parcel.label) {
            return Ok(None);
        }
        let Some(statement) = self.check(&parcel, clients)? else { return Ok(None) };
        self.sessions.on_run(&parcel.label, position);
        let mut replies = Vec::new();
        for (is_query, request) in packing::items(parcel.requests) {
            let reply = match is_query {
                true => machine.query(request, context.now()),
                false => machine.apply(request, context),
            };
            let fits = replies.len() + reply.len() <= REPLY_BYTES_MAX;
            packing::push(&mut replies, !fits, if fits { &reply } else { &[] });
        }
        let outcome =
            Outcome { label: parcel.label, parcel: statement, position, replies: replies.into() };
        self.keep(outcome.clone());
        Ok(Some(outcome))
    }

    fn keep(&mut self, outcome: Outcome) {
        let weight = |outcome: &Outcome| outcome.replies.len() + OVERHEAD_BYTES;
        self.kept_bytes += weight(&outcome);
        while let Some(oldest) =
            self.oldest_first.pop_front_if(|_| self.kept_bytes > KEPT_BYTES_MAX)
        {
            self.kept_bytes -= self.kept.remove(&oldest).as_ref().map_or(0, weight);
        }
        let Label { client, session, sequence, .. } = outcome.label;
        self.oldest_first.push_back((client, session, sequence));
        self.kept.insert((client, session, sequence), outcome);
    }

    pub(crate) fn outcome(&self, key: Key) -> Option<&Outcome> {
        self.kept.get(&key)
    }
}
