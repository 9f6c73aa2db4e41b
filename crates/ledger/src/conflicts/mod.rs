//! The undecided payments, which of them this node prefers, and when it accepts one.
//!
//! Conflict is not transitive: of A(x), B(x, y) and C(y), both A and C can win. So each payment has
//! a conviction of its own, and is preferred while it holds the [`Claim`] on every coin it spends.

#[cfg(test)]
mod tests;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use bitcoin::{Amount, OutPoint, TxOut, Txid};
use foldhash::HashMap;
use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::{Conviction, Parameters, Verdict};
use smallvec::SmallVec;

use crate::Payment;
use crate::books::{Books, WriteNumber};
use crate::records::{Claim, Fate};
use crate::stall::Stall;
use crate::vertex::VertexId;

/// How many spenders of one coin are held at once.
pub(crate) const SPENDERS_MAX: usize = 8;

/// How many undecided payments one may rest on. Bitcoin Core's figure.
const ANCESTORS_MAX: usize = 25;

/// After this streak, most of the stake is known to hold and prefer a payment.
pub(crate) const STREAK_ESTABLISHED: u32 = 2;

type Ids = SmallVec<[Txid; 1]>;

/// A payment that is valid and undecided.
pub(crate) struct Candidate {
    pub(crate) payment: Arc<Payment>,
    fee: Amount,
    /// The vertex through which this node polls for it, once it has one.
    pub(crate) home: Option<VertexId>,
    /// Those that it rests on, and that were undecided when it came.
    ancestors: Vec<Txid>,
    pub(crate) conviction: Conviction,
    /// Never cleared.
    pub(crate) is_contested: bool,
    /// The write that records it as preferred, if it is.
    preferred_in: Option<WriteNumber>,
    pub(crate) stall: Stall,
}

impl Candidate {
    pub(crate) fn is_established(&self) -> bool {
        self.conviction.streak >= STREAK_ESTABLISHED
    }
}

/// Whether the coins that a payment spends are there.
pub(crate) enum Funding {
    Ready {
        spent: Vec<TxOut>,
        ancestors: Vec<Txid>,
    },
    /// Nothing is known of this payment.
    Unknown(Txid),
    /// Not until this one is decided.
    TooDeep(Txid),
    /// Likewise. Whatever rests on a loser would fill the network and never pay a fee.
    Contested(Txid),
    Never,
}

/// How a candidate has left.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Exit {
    Accepted,
    Rejected,
    /// Undecided. Its claims stay, and it may come back.
    Shelved,
}

pub(crate) struct Conflicts {
    parameters: Parameters,
    /// Never walked, since its order is random.
    candidates: HashMap<Txid, Candidate>,
    /// Oldest first.
    spenders: BTreeMap<OutPoint, Ids>,
    /// Accepted by a majority of the stake, and so needing no polls.
    pub(crate) confirmed: BTreeSet<Txid>,
    /// For the validator to take.
    pub(crate) exits: Vec<(Exit, Candidate)>,
    /// Likewise: whether a contest has begun or changed.
    pub(crate) has_stirred: bool,
}

impl Conflicts {
    pub(crate) fn new(parameters: Parameters) -> Self {
        let (candidates, spenders, confirmed, exits) = Default::default();
        Self { parameters, candidates, spenders, confirmed, exits, has_stirred: false }
    }

    pub(crate) fn len(&self) -> usize {
        self.candidates.len()
    }

    pub(crate) fn get(&self, id: Txid) -> Option<&Candidate> {
        self.candidates.get(&id)
    }

    pub(crate) fn get_mut(&mut self, id: Txid) -> Option<&mut Candidate> {
        self.candidates.get_mut(&id)
    }

    fn known(&mut self, id: Txid) -> &mut Candidate {
        self.get_mut(id).expect("every spender is a candidate")
    }

    pub(crate) fn spenders(&self, coin: &OutPoint) -> &[Txid] {
        self.spenders.get(coin).map_or(&[], |ids| ids)
    }

    pub(crate) fn rivals(&self, payment: &Payment) -> Ids {
        let all = payment.inputs().iter().flat_map(|coin| self.spenders(coin));
        let mut rivals = Ids::from_iter(all.copied().filter(|&id| id != payment.id()));
        rivals.sort_unstable();
        rivals.dedup();
        rivals
    }

    fn dependants(&self, id: Txid) -> impl Iterator<Item = Txid> {
        let coins = self.spenders.range(OutPoint::new(id, 0)..=OutPoint::new(id, u32::MAX));
        coins.flat_map(|(_, ids)| ids.iter().copied())
    }

    /// A preference counts once a restart could not forget it, and only with all that funds it.
    pub(crate) fn votes_for(&self, candidate: &Candidate, books: &Books) -> bool {
        let is_preferred = |it: &Candidate| it.preferred_in.is_some_and(|it| books.is_synced(it));
        is_preferred(candidate)
            && candidate.ancestors.iter().all(|&id| self.get(id).is_none_or(is_preferred))
    }

    /// There is no need to ask about it while a rival keeps winning.
    pub(crate) fn is_losing(&self, candidate: &Candidate) -> bool {
        let is_winning = |id| self.get(id).is_some_and(Candidate::is_established);
        candidate.is_contested && self.rivals(&candidate.payment).into_iter().any(is_winning)
    }

    /// The vertex of a rival that this node prefers.
    pub(crate) fn preferred_instead(&self, payment: &Payment) -> Option<VertexId> {
        let rivals = self.rivals(payment).into_iter().filter_map(|id| self.get(id));
        rivals.filter(|rival| rival.preferred_in.is_some()).find_map(|rival| rival.home)
    }

    pub(crate) fn funding(&self, payment: &Payment, books: &Books) -> Funding {
        let (mut spent, mut ancestors, mut unknown) = (Vec::new(), BTreeSet::new(), None);
        for input in payment.inputs() {
            let coin = match self.get(input.txid) {
                Some(funder) => {
                    let undecided = funder.ancestors.iter().filter(|&&id| self.get(id).is_some());
                    ancestors.extend(undecided.chain([&input.txid]));
                    funder.payment.coin(input.vout).cloned()
                }
                None => books.get(input),
            };
            match coin {
                Some(coin) => spent.push(coin),
                None if self.get(input.txid).is_some() => return Funding::Never,
                None if books.get::<Fate>(&input.txid).is_some() => return Funding::Never,
                None => unknown = Some(input.txid),
            }
        }
        let contested = ancestors.iter().find(|&id| self.candidates[id].is_contested);
        match (unknown, ancestors.first()) {
            (Some(id), _) => Funding::Unknown(id),
            _ if let Some(&id) = contested => Funding::Contested(id),
            (_, Some(&id)) if ancestors.len() > ANCESTORS_MAX => Funding::TooDeep(id),
            _ => Funding::Ready { spent, ancestors: ancestors.into_iter().collect() },
        }
    }

    /// Whether this node prefers another spender of one of its coins, even one that is shelved.
    pub(crate) fn is_opposed(&self, payment: &Payment, books: &Books) -> bool {
        let holders = payment.inputs().iter().filter_map(|coin| books.get::<Claim>(coin)?.holder);
        holders.chain(self.rivals(payment)).any(|spender| spender != payment.id())
    }

    pub(crate) fn has_room_for(&self, payment: &Payment) -> bool {
        payment.inputs().iter().all(|coin| self.spenders(coin).len() < SPENDERS_MAX)
    }

    /// Shelves its weakest rivals, and never one that is preferred.
    pub(crate) fn make_room_for(&mut self, payment: &Payment, books: &mut Books) {
        for coin in payment.inputs() {
            let strength = |id: &&Txid| {
                self.get(**id).map(|it| (it.preferred_in.is_some(), it.conviction.confidence))
            };
            let spenders = Some(self.spenders(coin)).filter(|it| it.len() >= SPENDERS_MAX);
            if let Some(&weakest) = spenders.and_then(|it| it.iter().min_by_key(strength)) {
                self.remove(weakest, Exit::Shelved, books);
            }
        }
    }

    /// Takes a payment that is funded and verified. The first to spend a coin is preferred.
    pub(crate) fn admit(
        &mut self,
        (payment, fee, ancestors): (Arc<Payment>, Amount, Vec<Txid>),
        home: Option<VertexId>,
        books: &mut Books,
        now: Instant,
    ) {
        let (id, rivals) = (payment.id(), self.rivals(&payment));
        let claims =
            Vec::from_iter(payment.inputs().iter().filter_map(|it| books.get::<Claim>(it)));
        let is_free = claims.iter().all(|claim| claim.holder.is_none_or(|holder| holder == id));
        let is_contested =
            !is_free || !rivals.is_empty() || claims.iter().any(|it| it.is_contested);
        rivals.iter().for_each(|&rival| self.known(rival).is_contested = true);
        payment.inputs().iter().for_each(|&coin| self.spenders.entry(coin).or_default().push(id));
        let (conviction, stall) = (Conviction::default(), Stall::new(now));
        let candidate = Candidate {
            payment,
            fee,
            home,
            ancestors,
            conviction,
            is_contested,
            preferred_in: None,
            stall,
        };
        self.candidates.insert(id, candidate);
        self.set_preferred(id, is_free, books);
        if self.confirmed.contains(&id) {
            self.accept_if_due(id, books);
        }
    }

    fn set_preferred(&mut self, id: Txid, is_preferred: bool, books: &mut Books) {
        let candidate = self.known(id);
        candidate.preferred_in = is_preferred.then(|| books.next_write());
        let has_stirred = candidate.is_contested;
        for coin in candidate.payment.inputs() {
            let other = || books.get::<Claim>(coin)?.holder.filter(|&holder| holder != id);
            let holder = if is_preferred { Some(id) } else { other() };
            books.put(coin, &Claim { holder, is_contested: candidate.is_contested });
        }
        self.has_stirred |= has_stirred;
    }

    /// Whoever now finds all its coins unclaimed becomes preferred.
    fn offer_again(&mut self, coins: &[OutPoint], books: &mut Books) {
        for id in Vec::from_iter(coins.iter().flat_map(|coin| self.spenders(coin)).copied()) {
            let candidate = self.known(id);
            let is_free = |coin| books.get::<Claim>(coin).is_none_or(|it| it.holder.is_none());
            if candidate.payment.inputs().iter().all(is_free) {
                self.set_preferred(id, true, books);
            }
        }
    }

    /// Takes one poll's verdict on one payment, which no other payment's votes have a part in.
    /// Returns its conviction, and whether it is contested, unless it had left before.
    pub(crate) fn record(
        &mut self,
        id: Txid,
        (verdict, has_quorum): (Verdict, bool),
        books: &mut Books,
        now: Instant,
    ) -> Option<(Conviction, bool)> {
        let candidate = self.candidates.get_mut(&id)?;
        candidate.conviction.record(verdict);
        candidate.stall.count_poll((verdict, has_quorum), candidate.is_contested, now);
        let Candidate { conviction, is_contested, .. } = *candidate;
        if is_contested && verdict != Verdict::Failed {
            self.beat_rivals(id, books, now);
        }
        if conviction.streak >= self.parameters.beta(is_contested) {
            self.accept_if_due(id, books);
        }
        Some((conviction, is_contested))
    }

    fn beat_rivals(&mut self, id: Txid, books: &mut Books, now: Instant) {
        let winner = &self.candidates[&id];
        let (mut is_new_favourite, confidence) =
            (winner.preferred_in.is_none(), winner.conviction.confidence);
        let mut displaced = Vec::new();
        for rival_id in self.rivals(&winner.payment) {
            // The poll may have begun before the rival came.
            let rival = self.known(rival_id);
            rival.conviction.record(Verdict::Failed);
            rival.stall.end(now);
            if rival.preferred_in.is_some() {
                is_new_favourite &= rival.conviction.confidence < confidence;
                displaced.push(rival.payment.clone());
            }
        }
        if is_new_favourite {
            displaced.iter().for_each(|rival| self.set_preferred(rival.id(), false, books));
            self.set_preferred(id, true, books);
            displaced.iter().for_each(|rival| self.offer_again(rival.inputs(), books));
        }
    }

    /// Accepts it if its own streak is long enough and its funding is accepted, and then whatever
    /// was only waiting for it.
    pub(crate) fn accept_if_due(&mut self, id: Txid, books: &mut Books) {
        let mut next = Ids::from([id]);
        while let Some(id) = next.pop() {
            let Some(candidate @ &Candidate { home: Some(home), .. }) = self.get(id) else {
                continue;
            };
            let is_convincing =
                candidate.conviction.streak >= self.parameters.beta(candidate.is_contested);
            let is_funded = candidate.ancestors.iter().all(|&id| self.get(id).is_none());
            if is_funded && (is_convincing || self.confirmed.contains(&id)) {
                self.accept(id, home, books);
                next.extend(self.dependants(id));
            }
        }
    }

    fn accept(&mut self, id: Txid, home: VertexId, books: &mut Books) {
        let &Candidate { ref payment, fee, .. } = self.take(id, Exit::Accepted);
        let payment = payment.clone();
        for coin in payment.inputs() {
            books.delete::<TxOut>(coin);
            books.delete::<Claim>(coin);
        }
        payment.coins().for_each(|(name, coin)| books.put(&name, coin));
        books.put(&id, &Fate::Accepted(Some(home)));
        books.put(&{ books.summary.accepted }, &id);
        books.summary.accepted += 1;
        books.summary.burnt_satoshis += (fee + payment.unspendable()).to_sat();
        self.confirmed.remove(&id);
        self.rivals(&payment).into_iter().for_each(|it| self.remove(it, Exit::Rejected, books));
    }

    /// Rejects or shelves it, with all that rest on it.
    pub(crate) fn remove(&mut self, id: Txid, exit: Exit, books: &mut Books) {
        let (mut next, mut gone) = (vec![id], Vec::new());
        while let Some(id) = next.pop() {
            if self.get(id).is_some() {
                gone.push(self.take(id, exit).payment.clone());
                next.extend(self.dependants(id));
            }
        }
        if exit == Exit::Rejected {
            gone.iter().for_each(|payment| books.put(&payment.id(), &Fate::Rejected));
            gone.iter().for_each(|payment| self.release(payment, books));
        }
    }

    /// Gives up the claims of a payment that can never be accepted.
    pub(crate) fn release(&mut self, payment: &Payment, books: &mut Books) {
        for coin in payment.inputs() {
            let Some(claim) = books.get::<Claim>(coin) else { continue };
            let is_gone =
                books.get::<Fate>(&coin.txid).is_some() && books.get::<TxOut>(coin).is_none();
            match claim.holder == Some(payment.id()) {
                true if claim.is_contested && !is_gone => {
                    books.put(coin, &Claim { holder: None, ..claim })
                }
                false if !is_gone => {}
                _ => books.delete::<Claim>(coin),
            }
        }
        if !payment.inputs().iter().all(|coin| self.spenders(coin).is_empty()) {
            self.offer_again(payment.inputs(), books);
        }
    }

    fn take(&mut self, id: Txid, exit: Exit) -> &Candidate {
        let candidate = self.candidates.remove(&id).expect("only candidates leave");
        for coin in candidate.payment.inputs() {
            let spenders = self.spenders.get_mut(coin).expect("a candidate's coins have spenders");
            spenders.retain(|spender| *spender != id);
            if spenders.is_empty() {
                self.spenders.remove(coin);
            }
        }
        self.has_stirred |= exit != Exit::Accepted;
        &self.exits.push_mut((exit, candidate)).1
    }
}
