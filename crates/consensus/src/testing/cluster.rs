//! Whole engines, with disks, clocks and a network that move only when told to.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use crate::*;

const ROUND_TIME: Duration = Duration::from_millis(20);

/// How often all timers may run out before a cluster counts as stalled.
const WAITS_MAX: usize = 40;

#[derive(Clone, Debug)]
enum Item<T> {
    Engine(T),
    Decision(LogPosition, Decision),
}

#[derive(Clone, Debug)]
pub(crate) struct Letter<M> {
    pub(crate) from: MemberIndex,
    pub(crate) to: MemberIndex,
    item: Item<M>,
}

impl<M> Letter<M> {
    /// `None` for a decision that is shared.
    pub(crate) fn message(&self) -> Option<&M> {
        if let Item::Engine(message) = &self.item { Some(message) } else { None }
    }
}

pub(crate) fn among<M>(members: &[MemberIndex]) -> impl Fn(&Letter<M>) -> bool + Copy {
    |letter| members.contains(&letter.from) && members.contains(&letter.to)
}

#[derive(Clone)]
pub(crate) struct Member<E: Engine> {
    pub(crate) engine: E,
    pub(crate) decided: BTreeMap<LogPosition, Decision>,
    incarnation: Incarnation,
    log: Vec<Item<E::Record>>,
    synced: usize,
    write: WriteId,
    held: Vec<(MemberSet, E::Message)>,
    /// The batches that it knows of.
    known: Cut,
    ordered: Cut,
    now: Instant,
    alarm: Option<Instant>,
}

impl<E: Engine> Member<E> {
    fn keep(&mut self, position: LogPosition, decision: &Decision) {
        if self.decided.insert(position, decision.clone()).is_none() {
            decision.cut.entries().iter().for_each(|&entry| self.ordered.raise(entry));
            self.log.push(Item::Decision(position, decision.clone()));
        }
    }

    fn pending(&self) -> Cut {
        self.known.entries().iter().copied().filter(|it| !self.ordered.reaches(it)).collect()
    }
}

/// It panics as soon as a position is decided in two ways.
#[derive(Clone)]
pub(crate) struct Cluster<E: Engine> {
    make: Rc<dyn Fn(QuorumConfig) -> E>,
    members: Vec<Member<E>>,
    pub(crate) wire: Vec<Letter<E::Message>>,
    /// All that any member has ever decided.
    pub(crate) agreed: BTreeMap<LogPosition, Decision>,
    /// Who was found to have lied, and the evidence.
    pub(crate) rejected: Vec<(MemberIndex, Option<Box<Evidence>>)>,
    /// Those that all take for dead.
    pub(crate) absent: MemberSet,
}

impl<E: Engine> std::ops::Index<MemberIndex> for Cluster<E> {
    type Output = Member<E>;

    fn index(&self, member: MemberIndex) -> &Member<E> {
        &self.members[member.index()]
    }
}

impl<E: Engine> std::ops::IndexMut<MemberIndex> for Cluster<E> {
    fn index_mut(&mut self, member: MemberIndex) -> &mut Member<E> {
        &mut self.members[member.index()]
    }
}

impl<E: Engine> Cluster<E> {
    pub(crate) fn new(size: usize, make: impl Fn(QuorumConfig) -> E + 'static) -> Self {
        let members =
            (0..size).map(|me| Self::boot(make(QuorumConfig::new(me, size)), &[], 1)).collect();
        let (wire, agreed, rejected, absent) = Default::default();
        Self { make: Rc::new(make), members, wire, agreed, rejected, absent }
    }

    fn boot(engine: E, log: &[Item<E::Record>], incarnation: Incarnation) -> Member<E> {
        let (decided, held, known, ordered, now, alarm) = Default::default();
        let (synced, write) = (log.len(), WriteId(1));
        let mut member = Member {
            engine,
            decided,
            incarnation,
            log: Vec::new(),
            synced,
            write,
            held,
            known,
            ordered,
            now,
            alarm,
        };
        for item in log {
            match item {
                Item::Engine(record) => {
                    member.engine.recover(record.clone());
                    member.log.push(item.clone());
                }
                Item::Decision(position, decision) => {
                    member.engine.learn(*position, decision);
                    member.keep(*position, decision);
                }
            }
        }
        member.engine.start(incarnation);
        member
    }

    pub(crate) fn all(&self) -> Vec<MemberIndex> {
        QuorumConfig::new(0, self.members.len()).all().iter().collect()
    }

    /// Loses what is unsynced. What it has sent stays on the wire.
    pub(crate) fn restart(&mut self, me: MemberIndex) {
        let Member { log, synced, incarnation, known, .. } = &self[me];
        let engine = (self.make)(QuorumConfig::new(me.index(), self.members.len()));
        let member = Self::boot(engine, &log[..*synced], incarnation + 1);
        self[me] = Member { known: known.clone(), ..member };
    }

    /// Logs the live records again, as a checkpoint does, and may trim those before them.
    pub(crate) fn checkpoint(&mut self, me: MemberIndex, trims: bool) {
        self.sync(me);
        let member = &mut self[me];
        member.log.retain(|item| !trims || matches!(item, Item::Decision(..)));
        member.log.extend(member.engine.live_records().into_iter().map(Item::Engine));
        member.synced = member.log.len();
    }

    /// Tells `members` of batches, without polling them.
    pub(crate) fn give(&mut self, members: &[MemberIndex], cut: &Cut) {
        for &member in members {
            cut.entries().iter().for_each(|&entry| self[member].known.raise(entry));
        }
    }

    /// Gives one member batches, and its turn.
    pub(crate) fn write(&mut self, me: MemberIndex, cut: &Cut) {
        self.give(&[me], cut);
        self.turn(me);
    }

    fn call(&mut self, me: MemberIndex, call: impl FnOnce(&mut E, &mut EffectsOf<E>)) {
        let mut out = Effects::new(self[me].write);
        call(&mut self[me].engine, &mut out);
        for effect in out.into_effects() {
            match effect {
                Effect::Persist(record) => self[me].log.push(Item::Engine(record)),
                Effect::Send { to, after, message } if after == self[me].write => {
                    self[me].held.push((to, message));
                }
                Effect::Send { to, message, .. } => self.post(me, to, &Item::Engine(message)),
                Effect::Decide(position, decision) => {
                    let agreed = self.agreed.entry(position).or_insert(decision.clone());
                    assert_eq!(*agreed, decision, "position {position} forks");
                    self[me].keep(position, &decision);
                }
                Effect::Reject(member, evidence) => self.rejected.push((member, evidence)),
                Effect::Share(positions, to) => {
                    for position in positions {
                        let decision = self[me].decided[&position].clone();
                        self.post(me, to, &Item::Decision(position, decision));
                    }
                }
            }
        }
    }

    /// Hands a member a message that no engine has sent.
    pub(crate) fn forge(&mut self, from: MemberIndex, to: MemberIndex, message: E::Message) {
        self.call(to, |engine, out| engine.handle(from, message, out));
        self.turn(to);
    }

    fn post(&mut self, from: MemberIndex, to: MemberSet, item: &Item<E::Message>) {
        self.wire.extend(to.iter().map(|to| Letter { from, to, item: item.clone() }));
    }

    pub(crate) fn poll(&mut self, me: MemberIndex) {
        let (pending, ordered) = (&self[me].pending(), &self[me].ordered.clone());
        let certified = &Vec::from_iter(pending.entries().iter().map(super::certify));
        let (round_time, absent, clock) = (ROUND_TIME, self.absent, super::CLOCK);
        let view = View {
            pending,
            ordered,
            round_time,
            absent,
            unfit: MemberSet::default(),
            candidates: &[],
            certified,
            clock,
            is_clock_guessed: false,
        };
        let mut alarm = Alarm::new(self[me].now);
        self.call(me, |engine, out| engine.poll(view, &mut alarm, out));
        self[me].alarm = alarm.earliest();
    }

    pub(crate) fn sync(&mut self, me: MemberIndex) {
        let member = &mut self[me];
        (member.synced, member.write.0) = (member.log.len(), member.write.0 + 1);
        for (to, message) in std::mem::take(&mut member.held) {
            self.post(me, to, &Item::Engine(message));
        }
    }

    /// Hands over the letters that pass, and leaves the others on the wire. Returns who got any.
    pub(crate) fn deliver(&mut self, passes: impl Fn(&Letter<E::Message>) -> bool) -> MemberSet {
        let letters = Vec::from_iter(self.wire.extract_if(.., |letter| passes(letter)));
        let receivers = letters.iter().map(|letter| letter.to).collect();
        for Letter { from, to, item } in letters {
            match item {
                Item::Engine(message) => self.call(to, |it, out| it.handle(from, message, out)),
                Item::Decision(position, decision) => {
                    self[to].engine.learn(position, &decision);
                    self[to].keep(position, &decision);
                }
            }
        }
        receivers
    }

    /// Lets a member do all that it can by itself.
    pub(crate) fn turn(&mut self, me: MemberIndex) {
        loop {
            self.poll(me);
            self.sync(me);
            if self.deliver(among(&[me])).is_empty() {
                return;
            }
        }
    }

    /// Delivers what passes, and has each receiver take its turn. Returns whether there was any.
    pub(crate) fn hop(&mut self, passes: impl Fn(&Letter<E::Message>) -> bool) -> bool {
        let receivers = self.deliver(passes);
        receivers.iter().for_each(|member| self.turn(member));
        !receivers.is_empty()
    }

    /// Hops until nothing passes. Returns the number of hops.
    pub(crate) fn run(&mut self, passes: impl Fn(&Letter<E::Message>) -> bool) -> usize {
        (0..1000).find(|_| !self.hop(&passes)).expect("the members never fall silent")
    }

    /// Moves a member's clock on to its alarm. Returns how far, if one is set.
    pub(crate) fn wait(&mut self, me: MemberIndex) -> Option<Duration> {
        let member = &mut self[me];
        let alarm = member.alarm.take()?;
        Some(alarm - std::mem::replace(&mut member.now, alarm))
    }

    pub(crate) fn expire(&mut self, me: MemberIndex) {
        self.turn(me);
        self.wait(me).expect("a timer is set");
        self.turn(me);
    }

    /// Runs `members` until none has anything pending or a timer set. Their batches spread while they
    /// wait.
    pub(crate) fn settle(&mut self, members: &[MemberIndex]) {
        self.settle_with(members, |_| {});
    }

    /// The same, with `meanwhile` done whenever they wait.
    pub(crate) fn settle_with(&mut self, members: &[MemberIndex], meanwhile: fn(&mut Self)) {
        for _ in 0..WAITS_MAX {
            members.iter().for_each(|&member| self.turn(member));
            self.run(among(members));
            let is_idle =
                |&it: &MemberIndex| self[it].alarm.is_none() && self[it].pending().is_empty();
            if members.iter().all(is_idle) {
                return;
            }
            meanwhile(self);
            members.iter().for_each(|&member| self.give(members, &self[member].known.clone()));
            members.iter().for_each(|&member| _ = self.wait(member));
        }
        panic!("{members:?} stall");
    }

    /// Does what heartbeats lead a replica to do.
    pub(crate) fn share_all(&mut self) {
        for from in self.all() {
            for (position, decision) in self[from].decided.clone() {
                let lacks = |to: &MemberIndex| !self[*to].decided.contains_key(&position);
                let to = self.all().into_iter().filter(lacks).collect();
                self.post(from, to, &Item::Decision(position, decision));
            }
        }
    }

    /// The cuts that a member has decided and that are not empty, in order.
    pub(crate) fn cuts_of(&self, me: MemberIndex) -> Vec<Cut> {
        self[me].decided.values().map(|it| it.cut.clone()).filter(|it| !it.is_empty()).collect()
    }
}
