//! Clients' payments: checking them, and putting them into vertices.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Duration;

use bitcoin::{Amount, FeeRate, TxOut, Txid};
use hedgerow_consensus::{Alarm, Instant};
use rand::RngExt;

use super::gossip::BACKLOG_MAX;
use super::interface::Sponsor;
use super::{Output, RequestId, Validator};
use crate::conflicts::Funding;
use crate::dag::Load;
use crate::entry::{Entry, Source};
use crate::payment::WEIGHT_MAX;
use crate::records::Fate;
use crate::vertex::PAYMENTS_MAX;
use crate::{Payment, Refusal, Vertex};

/// Of clients' payments that are in no vertex yet.
const WAITING: Load = Load(16_384, 16 << 20);

/// Each vertex costs every node some messages, so the more there are, the longer payments wait to
/// share one.
const PAUSE_PER_VERTEX: Duration = Duration::from_millis(1);
const PAUSE_MAX: Duration = Duration::from_millis(100);

/// The clients' payments that are in no vertex yet.
#[derive(Default)]
pub(super) struct Submissions {
    /// In order, so that a payment may spend the one before.
    submitted: VecDeque<(RequestId, Arc<Payment>, Option<FeeRate>)>,
    /// Only these keep the next waiting. A peer could keep any id being verified for ever.
    verifying: BTreeSet<Txid>,
    /// Candidates that need a vertex, each with the client that waits for that.
    unissued: VecDeque<(Txid, Option<RequestId>)>,
    /// The size of each payment whose client has not been answered.
    sizes: BTreeMap<RequestId, usize>,
    bytes: usize,
    issued_at: Instant,
}

impl Submissions {
    pub(super) fn reissue(&mut self, id: Txid) {
        self.unissued.push_back((id, None));
    }
}

/// A payment's fee, the coins that it spends, and its undecided ancestors.
type Backing = (Amount, Vec<TxOut>, Vec<Txid>);

impl Validator {
    pub(super) fn on_submit(
        &mut self,
        request: RequestId,
        payment: Arc<Payment>,
        fee_rate_max: Option<FeeRate>,
    ) {
        let has_room = Load(self.desk.sizes.len(), self.desk.bytes).is_below(WAITING)
            && self.dag.load().is_below(Load::CLIENTS)
            && self.books.backlog() < BACKLOG_MAX;
        if !self.is_ready() {
            self.reply(request, Err(Refusal::Bootstrapping));
        } else if !has_room {
            self.reply(request, Err(Refusal::Full));
        } else {
            self.desk.bytes += payment.bytes().len();
            self.desk.sizes.insert(request, payment.bytes().len());
            self.desk.submitted.push_back((request, payment, fee_rate_max));
        }
    }

    /// Even a refusal may rest on a decision that is not on disk yet.
    fn reply(&mut self, request: RequestId, outcome: Result<Txid, Refusal>) {
        self.desk.bytes -= self.desk.sizes.remove(&request).unwrap_or(0);
        match outcome {
            Ok(_) | Err(Refusal::AlreadyAccepted | Refusal::MissingOrSpent) => {
                self.once_synced(Output::Reply(request, outcome))
            }
            Err(_) => self.outputs.push(Output::Reply(request, outcome)),
        }
    }

    pub(super) fn take_submissions(&mut self) {
        while let Some((_, payment, _)) = self.desk.submitted.front() {
            let mut involved = payment.inputs().iter().map(|coin| coin.txid).chain([payment.id()]);
            if involved.any(|id| self.desk.verifying.contains(&id)) {
                return;
            }
            let (request, payment, fee_rate_max) =
                self.desk.submitted.pop_front().expect("it is there");
            match self.backing(request, &payment) {
                Some((fee, ..)) if fee_rate_max.is_some_and(|rate| fee > payment.fee_at(rate)) => {
                    self.reply(request, Err(Refusal::FeeTooHigh))
                }
                Some((_, spent, _)) => {
                    self.desk.verifying.insert(payment.id());
                    self.verify(payment, spent, Sponsor::Client(request));
                }
                None => {}
            }
        }
    }

    /// `None` once the request has been dealt with.
    fn backing(&mut self, request: RequestId, payment: &Payment) -> Option<Backing> {
        let id = payment.id();
        match self.conflicts.get(id).map(|candidate| candidate.home) {
            Some(Some(_)) => self.reply(request, Ok(id)),
            Some(None) => self.desk.unissued.push_back((id, Some(request))),
            None => return self.appraise(payment).map_err(|it| self.reply(request, Err(it))).ok(),
        }
        None
    }

    fn appraise(&mut self, payment: &Payment) -> Result<Backing, Refusal> {
        if let Some(Fate::Accepted(_)) = self.books.get(&payment.id()) {
            return Err(Refusal::AlreadyAccepted);
        }
        match self.conflicts.funding(payment, &self.books) {
            Funding::Unknown(_) => Err(Refusal::MissingOrSpent),
            Funding::Never => {
                // If it was shelved before its rival won, it still has claims on its other coins.
                self.conflicts.release(payment, &mut self.books);
                Err(Refusal::MissingOrSpent)
            }
            Funding::TooDeep(_) => Err(Refusal::TooDeep),
            Funding::Contested(_) => Err(Refusal::Conflict),
            Funding::Ready { .. } if self.conflicts.is_opposed(payment, &self.books) => {
                Err(Refusal::Conflict)
            }
            Funding::Ready { spent, ancestors } => {
                Ok((payment.fee(&spent, self.genesis.fee_rate_min())?, spent, ancestors))
            }
        }
    }

    pub(super) fn on_submission_verified(
        &mut self,
        request: RequestId,
        payment: Arc<Payment>,
        outcome: Result<(), Refusal>,
    ) {
        self.desk.verifying.remove(&payment.id());
        if let Err(refusal) = outcome {
            self.reply(request, Err(refusal));
        } else if let Some((fee, _, ancestors)) = self.backing(request, &payment) {
            self.desk.unissued.push_back((payment.id(), Some(request)));
            self.conflicts.admit((payment, fee, ancestors), None, &mut self.books, self.now);
            self.tempo.progress_at = self.now;
        }
    }

    pub(super) fn issue(&mut self, alarm: &mut Alarm) {
        while !self.desk.unissued.is_empty() {
            let pause = PAUSE_MAX.min(PAUSE_PER_VERTEX * self.dag.load().0 as u32);
            if self.desk.unissued.len() < PAYMENTS_MAX && !alarm.is_due(self.desk.issued_at + pause)
            {
                return;
            }
            self.desk.issued_at = self.now;
            self.issue_vertex();
        }
    }

    fn issue_vertex(&mut self) {
        let (mut payments, mut bytes, mut is_reissue) = (Vec::<Arc<Payment>>::new(), 0, false);
        while let Some(&(id, request)) = self.desk.unissued.front() {
            let candidate = self.conflicts.get(id);
            let needs_vertex = candidate.filter(|it| it.home.is_none() || request.is_none());
            if let Some(candidate) =
                needs_vertex.filter(|_| payments.iter().all(|it| it.id() != id))
            {
                bytes += candidate.payment.bytes().len();
                if payments.len() == PAYMENTS_MAX || bytes > WEIGHT_MAX {
                    break;
                }
                payments.push(candidate.payment.clone());
                is_reissue |= request.is_none();
            }
            let outcome = match (candidate, self.books.get(&id)) {
                (Some(_), _) | (_, Some(Fate::Accepted(_))) => Ok(id),
                (_, Some(Fate::Rejected)) => Err(Refusal::MissingOrSpent),
                (None, None) => Err(Refusal::Conflict),
            };
            request.into_iter().for_each(|request| self.reply(request, outcome.clone()));
            self.desk.unissued.pop_front();
        }
        if payments.is_empty() {
            return;
        }

        self.refresh();
        // What is stranded goes right below the genesis, and so needs nothing else to be known.
        let parents =
            if is_reissue { Vec::new() } else { self.dag.choose_parents(&self.conflicts) };
        let vertex =
            Vertex::new(self.rng.random(), parents, &payments).expect("it is within the limits");
        let (id, ids) = (vertex.id, Vec::from_iter(payments.iter().map(|payment| payment.id())));
        self.dag.insert(id, Entry::new(vertex, payments, Source::Own, self.now));
        self.keep(id);
        for payment in ids {
            if let Some(candidate) = self.conflicts.get_mut(payment) {
                candidate.home = Some(id);
                candidate.stall.end(self.now);
            }
        }
        if is_reissue {
            self.dag.doubt_all();
        }
        self.consider_all(id);
    }
}
