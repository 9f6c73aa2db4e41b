//! Carries out what a validator asks for.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::num::NonZero;
use std::sync::Arc;
use std::time::Duration;

use bitcoin::{FeeRate, Txid};
use hedgerow_consensus::snow::Voter;
use hedgerow_net::{Event, Mesh};
use hedgerow_store::Store;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::{Fate, Status};
use crate::{
    Check, Error, Fault, Genesis, Input, Output, Payment, Refusal, RequestId, Validator,
    ValidatorDirectory,
};

/// Beyond this many, a wait is answered at once with how things stand.
const WAITS_MAX: usize = 1 << 17;

/// How many inputs of one kind are taken before the validator is polled.
const INPUTS_PER_TURN: usize = 256;

/// What a node's handle asks of its task.
pub(super) enum Request {
    Submit(Arc<Payment>, Option<FeeRate>, oneshot::Sender<Result<Txid, Refusal>>),
    Wait(Txid, Instant, oneshot::Sender<Fate>),
    Status(oneshot::Sender<Status>),
}

/// The task that gives a validator real time, a store and a network.
pub(super) struct Driver {
    genesis: Arc<Genesis>,
    me: Voter,
    validator: Validator,
    store: Arc<Store>,
    mesh: Mesh,
    started: Instant,
    next_request: RequestId,
    submissions: BTreeMap<RequestId, oneshot::Sender<Result<Txid, Refusal>>>,
    waits: BTreeMap<(Txid, RequestId), (Instant, oneshot::Sender<Fate>)>,
    deadlines: BTreeSet<(Instant, Txid, RequestId)>,
    unverified: VecDeque<Vec<Check>>,
    verifiers: JoinSet<Vec<Check>>,
    cores: usize,
    writer: JoinSet<Result<(), hedgerow_store::Error>>,
}

impl Driver {
    pub(super) fn new(
        home: &ValidatorDirectory,
        validator: Validator,
        store: Arc<Store>,
        mesh: Mesh,
    ) -> Self {
        Self {
            genesis: home.genesis.clone(),
            me: home.me,
            validator,
            store,
            mesh,
            started: Instant::now(),
            next_request: 0,
            submissions: BTreeMap::new(),
            waits: BTreeMap::new(),
            deadlines: BTreeSet::new(),
            unverified: VecDeque::new(),
            verifiers: JoinSet::new(),
            cores: std::thread::available_parallelism().map_or(1, NonZero::get),
            writer: JoinSet::new(),
        }
    }

    pub(super) async fn run(
        mut self,
        mut events: mpsc::Receiver<Event>,
        mut requests: mpsc::Receiver<Request>,
    ) -> Result<(), Error> {
        let (mut new_events, mut new_requests) = (Vec::new(), Vec::new());
        loop {
            let alarm = self.poll()?;
            tokio::select! {
                _ = events.recv_many(&mut new_events, INPUTS_PER_TURN) => {}
                count = requests.recv_many(&mut new_requests, INPUTS_PER_TURN) => if count == 0 {
                    return Ok(());
                },
                Some(checks) = self.verifiers.join_next() => {
                    self.handle(Input::Verified(checks.map_err(|_| Error::Panicked)?));
                }
                Some(written) = self.writer.join_next() => {
                    written.map_err(|_| Error::Panicked)?.map_err(Fault::from)?;
                    self.handle(Input::Written);
                }
                () = tokio::time::sleep_until(alarm.unwrap_or(self.started)), if alarm.is_some() => {}
            }
            new_events.drain(..).for_each(|event| self.on_event(event));
            new_requests.drain(..).try_for_each(|request| self.on_request(request))?;
        }
    }

    fn now(&self) -> hedgerow_consensus::Instant {
        hedgerow_consensus::Instant::default() + self.started.elapsed()
    }

    fn handle(&mut self, input: Input) {
        self.validator.handle(self.now(), input);
    }

    fn on_event(&mut self, event: Event) {
        let voter = |id| Voter(u32::try_from(id).unwrap_or(u32::MAX));
        match event {
            Event::Message(from, bytes) => self.handle(Input::Message(voter(from), bytes)),
            Event::LinkUp(peer) => self.handle(Input::LinkUp(voter(peer))),
            Event::LinkDown(peer) => self.handle(Input::Unreachable(voter(peer))),
            Event::Dismissed(_)
            | Event::Client { .. }
            | Event::OtherCluster(_)
            | Event::Admin(_) => {}
        }
    }

    fn on_request(&mut self, request: Request) -> Result<(), Fault> {
        self.next_request += 1;
        let number = self.next_request;
        match request {
            Request::Submit(payment, fee_rate_max, reply) => {
                self.submissions.insert(number, reply);
                self.handle(Input::Submit(number, payment, fee_rate_max));
            }
            Request::Wait(id, deadline, reply) => match self.fate(id)? {
                Fate::Pending | Fate::Unknown if self.waits.len() < WAITS_MAX => {
                    self.waits.insert((id, number), (deadline, reply));
                    self.deadlines.insert((deadline, id, number));
                }
                fate => _ = reply.send(fate),
            },
            Request::Status(reply) => _ = reply.send(self.status()),
        }
        Ok(())
    }

    fn fate(&self, id: Txid) -> Result<Fate, Fault> {
        Ok(match self.validator.accounts().is_accepted(id)? {
            Some(true) => Fate::Accepted,
            Some(false) => Fate::Rejected,
            None if self.validator.is_pending(id) => Fate::Pending,
            None if self.validator.is_lost(id) => Fate::Rejected,
            None => Fate::Unknown,
        })
    }

    fn status(&self) -> Status {
        let Genesis { genesis_config, stakes, txid, .. } = &*self.genesis;
        let is_reached = |it: &Voter| *it == self.me || self.mesh.is_connected(it.0.into());
        let reached: u64 = stakes.voters().filter(is_reached).map(|voter| stakes.of(voter)).sum();
        Status {
            name: genesis_config.validators[self.me.0 as usize].name.clone(),
            genesis: *txid,
            validators: genesis_config.validators.len(),
            stake_reached: reached as f64 / stakes.total() as f64,
            snow: genesis_config.snow,
            standing: self.validator.standing(),
        }
    }

    /// Returns when to poll again.
    fn poll(&mut self) -> Result<Option<Instant>, Fault> {
        let alarm = loop {
            let (mut outputs, mut unreachable) = (Vec::new(), BTreeSet::new());
            let alarm = self.validator.poll(self.now(), |output| outputs.push(output))?;
            unreachable.extend(outputs.into_iter().filter_map(|output| self.carry_out(output)));
            if unreachable.is_empty() {
                break alarm;
            }
            unreachable.into_iter().for_each(|peer| self.handle(Input::Unreachable(peer)));
        };
        while self.verifiers.len() < self.cores
            && let Some(mut checks) = self.unverified.pop_front()
        {
            self.verifiers.spawn_blocking(move || {
                checks.iter_mut().for_each(|check| check.run(Payment::verify));
                checks
            });
        }
        while let Some(&(deadline, id, number)) = self.deadlines.first()
            && deadline <= Instant::now()
        {
            self.end_wait((id, number), self.fate(id)?);
        }
        let alarm = alarm.map(|alarm| self.started + Duration::from_micros(alarm.0));
        Ok(alarm.into_iter().chain(self.deadlines.first().map(|first| first.0)).min())
    }

    /// Returns the peer that a message could not be sent to.
    fn carry_out(&mut self, output: Output) -> Option<Voter> {
        match output {
            Output::Send { to, bytes, is_urgent } => {
                return (!self.mesh.send(to.0.into(), bytes, is_urgent)).then_some(to);
            }
            Output::Verify(checks) => self.unverified.push_back(checks),
            Output::Write(batch) => {
                let store = self.store.clone();
                self.writer.spawn_blocking(move || store.write(&batch));
            }
            Output::Reply(request, outcome) => _ = self.submissions.remove(&request)?.send(outcome),
            Output::Decided(id, is_accepted) => {
                let fate = if is_accepted { Fate::Accepted } else { Fate::Rejected };
                while let Some((&wait, _)) = self.waits.range((id, 0)..=(id, u64::MAX)).next() {
                    self.end_wait(wait, fate);
                }
            }
        }
        None
    }

    fn end_wait(&mut self, wait @ (id, number): (Txid, RequestId), fate: Fate) {
        let (deadline, reply) = self.waits.remove(&wait).expect("each deadline has its wait");
        self.deadlines.remove(&(deadline, id, number));
        let _ = reply.send(fate);
    }
}
