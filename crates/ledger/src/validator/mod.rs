//! One node of the payment network, without I/O.
//!
//! ```text
//! client ─▶ issuing ─┐                 ┌─▶ polling ─┐
//!                    ├─▶ admission ────┤            ├─▶ accepted ─▶ store
//! peer ───▶ gossip ──┘  (verification) └─ catching up ┘
//! ```

mod admission;
mod catching_up;
mod gossip;
mod interface;
mod issuing;
mod polling;

use std::collections::VecDeque;
use std::sync::Arc;

use bitcoin::Txid;
use hedgerow_consensus::snow::{Parameters, Voter};
use hedgerow_consensus::{Alarm, Instant};
use hedgerow_store::Store;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha20Rng;

use self::admission::{Lost, Verifying};
use self::catching_up::CatchUp;
pub use self::interface::{Check, Input, Output, RequestId, Standing};
use self::issuing::Submissions;
use crate::books::Books;
use crate::conflicts::{Candidate, Conflicts, Exit};
use crate::dag::Dag;
use crate::entry::State;
use crate::fetcher::Fetcher;
use crate::poll::Poll;
use crate::rations::Rations;
use crate::tempo::Tempo;
use crate::{Accounts, Fault, Genesis, Message};

/// How many signature checks go to a thread together.
const CHECKS_PER_JOB: usize = 16;

/// Feed it inputs with [`handle`](Self::handle), then [`poll`](Self::poll) it.
pub struct Validator {
    genesis: Arc<Genesis>,
    parameters: Parameters,
    me: Voter,
    now: Instant,
    rng: ChaCha20Rng,
    books: Books,
    dag: Dag,
    conflicts: Conflicts,
    lost: Lost,
    desk: Submissions,
    verifying: Verifying,
    checks: Vec<Check>,
    /// Payments of which there is news for whatever waits for them.
    news: Vec<Txid>,
    /// Oldest first.
    polls: VecDeque<Poll>,
    tempo: Tempo,
    fetcher: Fetcher,
    rations: Rations,
    catch_up: CatchUp,
    /// Of the next question. It starts anywhere, so that no answer from before a restart fits.
    number: u64,
    written_at: Instant,
    /// What is held back until the open batch is synced, and until the one being written is.
    held: [Vec<Output>; 2],
    outputs: Vec<Output>,
    counts: Standing,
}

impl Validator {
    /// Starts from what `store` holds. Nobody else may be able to guess `seed`.
    pub fn open(
        genesis: Arc<Genesis>,
        me: Voter,
        store: Arc<Store>,
        seed: [u8; 32],
        now: Instant,
    ) -> Result<Self, Fault> {
        let (parameters, mut rng) = (genesis.genesis_config.snow, ChaCha20Rng::from_seed(seed));
        let books = Books::open(store, &genesis, me)?;
        let (dag, live) = Dag::recover(&books);
        let mut validator = Self {
            catch_up: CatchUp::new(books.summary.accepted),
            conflicts: Conflicts::new(parameters),
            number: rng.random::<u32>().into(),
            genesis,
            parameters,
            me,
            now,
            rng,
            books,
            dag,
            lost: Lost::default(),
            desk: Submissions::default(),
            verifying: Verifying::default(),
            checks: Vec::new(),
            news: Vec::new(),
            polls: VecDeque::new(),
            tempo: Tempo::default(),
            fetcher: Fetcher::default(),
            rations: Rations::default(),
            written_at: Instant::default(),
            held: Default::default(),
            outputs: Vec::new(),
            counts: Standing::default(),
        };
        validator.take_up(live)?;
        Ok(validator)
    }

    /// For a simulated network that is known to be new, where all need not ask all.
    pub fn skip_bootstrap(&mut self) {
        self.books.summary.is_bootstrapped = true;
    }

    /// What its disk holds now.
    pub fn accounts(&self) -> Accounts {
        self.books.accounts.clone()
    }

    /// Whether it holds this payment, or a decision on it that is not on disk yet.
    pub(crate) fn is_pending(&self, id: Txid) -> bool {
        let fate = |get: fn(&Books, &Txid) -> Option<crate::records::Fate>| get(&self.books, &id);
        self.conflicts.get(id).is_some() || fate(Books::get) != fate(Books::get_synced)
    }

    /// Whether it has lately seen this payment spend a coin that was gone.
    pub(crate) fn is_lost(&self, id: Txid) -> bool {
        self.lost.contains(id)
    }

    /// How it is doing.
    pub fn standing(&self) -> Standing {
        let synced = self.books.synced_summary;
        Standing {
            ready: synced.is_bootstrapped,
            accepted: synced.accepted,
            burnt_satoshis: synced.burnt_satoshis,
            pending: self.conflicts.len() as u64,
            vertices: self.dag.load().0 as u64,
            vertex_bytes: self.dag.load().1 as u64,
            poll_us: self.tempo.round_time.unwrap_or_default().as_micros() as u64,
            ..self.counts.clone()
        }
    }

    fn is_ready(&self) -> bool {
        self.books.summary.is_bootstrapped
    }

    /// Takes one input.
    pub fn handle(&mut self, now: Instant, input: Input) {
        self.now = now;
        self.fetcher.expire(now);
        match input {
            Input::Submit(request, payment, fee_rate_max) => {
                self.on_submit(request, payment, fee_rate_max)
            }
            Input::Message(from, bytes) => match Message::decode(&bytes) {
                Some(message)
                    if self.is_peer(from) && self.rations.charge(from, message.lookups(), now) =>
                {
                    self.on_message(from, message)
                }
                _ => self.counts.dropped_messages += 1,
            },
            Input::LinkUp(peer) => self.tell_standing(peer),
            Input::Unreachable(peer) => {
                self.polls.iter_mut().for_each(|poll| _ = poll.hear(peer, None, &self.parameters));
                self.excuse_juror(peer);
            }
            Input::Verified(checks) => checks.into_iter().for_each(|check| self.on_verified(check)),
            Input::Written => {
                self.books.end_write();
                self.dag.touch();
                self.outputs.append(&mut self.held[1]);
            }
        }
        self.spread_news();
    }

    fn is_peer(&self, voter: Voter) -> bool {
        voter != self.me && (voter.0 as usize) < self.genesis.stakes.voters().len()
    }

    fn on_message(&mut self, from: Voter, message: Message) {
        match message {
            Message::Vertex(bytes) => self.on_vertex(from, bytes),
            Message::Fetch(wants) => self.on_fetch(from, &wants),
            Message::Offer(names) => names.into_iter().for_each(|name| self.look_into(from, name)),
            Message::Query(number, names) => self.on_query(from, number, &names),
            Message::Votes(number, answers, rivals) => {
                self.on_votes(from, number, &answers, &rivals)
            }
            Message::Standing { accepted, asks } => self.on_standing(from, accepted, asks),
            Message::List(number, position) => self.on_list(from, number, position),
            Message::Listed(number, ids, total) => self.on_listed(from, number, ids, total),
            Message::Confirm(number, ids) => self.on_confirm(from, number, &ids),
            Message::Confirmed(number, are_accepted) => {
                self.on_confirmed(from, number, &are_accepted)
            }
        }
    }

    /// Does all that can be done now, and hands the outputs to `carry_out`. Returns when to poll
    /// again if no input comes first. After a fault it must be dropped.
    pub fn poll(
        &mut self,
        now: Instant,
        carry_out: impl FnMut(Output),
    ) -> Result<Option<Instant>, Fault> {
        self.now = now;
        self.fetcher.expire(now);
        let alarm = &mut Alarm::new(now);
        self.conclude_polls(alarm);
        self.catch_up(alarm);
        self.take_submissions();
        self.issue(alarm);
        self.begin_poll(alarm);
        self.spread_news();
        // While there are candidates, each poll does this.
        if self.conflicts.len() == 0 || !self.is_ready() {
            self.refresh();
            self.dag.next_expiry().into_iter().for_each(|expiry| alarm.ring_by(expiry));
        }
        self.write(alarm);

        self.fetcher.send(|peer, message| self.outputs.push(Output::send(peer, &message)));
        while !self.checks.is_empty() {
            let job = self.checks.drain(..CHECKS_PER_JOB.min(self.checks.len()));
            self.outputs.push(Output::Verify(job.collect()));
        }
        self.books.check()?;
        self.outputs.drain(..).for_each(carry_out);
        Ok(alarm.earliest())
    }

    fn refresh(&mut self) {
        self.spread_news();
        self.dag.refresh(&self.conflicts, &mut self.books, self.now);
    }

    fn write(&mut self, alarm: &mut Alarm) {
        let pause = Tempo::interval_for(self.conflicts.len()) / 2;
        let is_wanted = self.books.has_changes() || !self.held[0].is_empty();
        if is_wanted && !self.books.is_writing() && alarm.is_due(self.written_at + pause) {
            self.outputs.push(Output::Write(self.books.begin_write()));
            self.held.swap(0, 1);
            self.written_at = self.now;
        }
    }

    fn once_synced(&mut self, output: Output) {
        self.held[0].push(output);
    }

    /// Has whatever waits for a payment consider it again, which may be news in turn.
    fn spread_news(&mut self) {
        loop {
            if std::mem::take(&mut self.conflicts.has_stirred) {
                self.dag.doubt_all();
            }
            for (exit, candidate) in std::mem::take(&mut self.conflicts.exits) {
                self.on_exit(exit, candidate);
            }
            let Some(id) = self.news.pop() else { return };
            Vec::from_iter(self.dag.waiting_for(id))
                .into_iter()
                .for_each(|slot| self.consider(slot));
        }
    }

    fn on_exit(&mut self, exit: Exit, Candidate { payment, home, stall, .. }: Candidate) {
        let id = payment.id();
        if let Some(home) =
            home.and_then(|it| self.dag.get_mut(it)).filter(|_| exit == Exit::Accepted)
        {
            home.on_accepted(id);
        }
        self.dag.touch();
        if exit == Exit::Shelved {
            self.counts.shelved += 1;
            // Whatever waits for it would fetch it back, for ever.
            let waiting = Vec::from_iter(self.dag.waiting_for(id));
            waiting.into_iter().for_each(|slot| self.dag.set_state(slot, State::LeftOut));
        } else {
            self.news.push(id);
            self.counts.decisions.add(self.now - stall.arrived, exit == Exit::Rejected);
            self.once_synced(Output::Decided(id, exit == Exit::Accepted));
        }
    }

    fn send(&mut self, peer: Voter, message: &Message) {
        self.outputs.push(Output::send(peer, message));
    }

    /// Asks all but this node itself.
    fn send_to_all(&mut self, voters: impl IntoIterator<Item = Voter>, message: &Message) {
        let (bytes, is_urgent) = (message.encode(), message.is_urgent());
        let peers = voters.into_iter().filter(|&voter| voter != self.me);
        self.outputs.extend(peers.map(|to| Output::Send { to, bytes: bytes.clone(), is_urgent }));
    }

    /// Up to `count` different peers, whatever their stake.
    fn any_peers(&mut self, count: usize) -> Vec<Voter> {
        let peers = self.genesis.stakes.voters().len() - 1;
        let drawn = rand::seq::index::sample(&mut self.rng, peers, count.min(peers));
        drawn.iter().map(|it| Voter(it as u32 + u32::from(it as u32 >= self.me.0))).collect()
    }

    fn next_number(&mut self) -> u64 {
        self.number += 1;
        self.number
    }
}
