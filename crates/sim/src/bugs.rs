//! Bugs to plant, so that the checkers can be seen to work. They wrap an engine, a clock or the machine from
//! outside, and the product has no switch for them.

use std::fmt;
use std::str::FromStr;

use hedgerow_consensus::{
    Alarm, Cut, Decision, Effect, Effects, EffectsOf, Engine, Incarnation, LogPosition,
    MemberIndex, ReadIndex, Report, Urgency, View,
};
use hedgerow_machine::Table;

/// A deliberate fault in every member.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bug {
    /// Votes leave before the write that they vouch for is synced.
    ReplyBeforeSync,
    /// A leader of QuePaxa that restarts still thinks that the top priority is its own.
    ReusedTopPriority,
    /// Reads wait for nothing to be applied.
    ReadWithoutBarrier,
    /// The steady clock advances by the wall clock.
    WallClockAsUptime,
    /// A member compares uptimes across a reboot of its machine.
    UnnoticedReboot,
    /// A member says that it supports a cluster version that its release does not.
    OverstatedVersion,
    /// Only the last piece of a reservation's changes takes effect.
    HalfCommit,
    /// A repair leaves half of the keys as they were at the member's own position.
    MixedRepair,
}

const NAMES: [(Bug, &str); 8] = [
    (Bug::ReplyBeforeSync, "reply-before-sync"),
    (Bug::ReusedTopPriority, "reused-top-priority"),
    (Bug::ReadWithoutBarrier, "read-without-barrier"),
    (Bug::WallClockAsUptime, "wall-clock-as-uptime"),
    (Bug::UnnoticedReboot, "unnoticed-reboot"),
    (Bug::OverstatedVersion, "overstated-version"),
    (Bug::HalfCommit, "half-commit"),
    (Bug::MixedRepair, "mixed-repair"),
];

impl FromStr for Bug {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let found = NAMES.iter().find(|(_, name)| *name == text).map(|&(bug, _)| bug);
        found.ok_or_else(|| format!("expected one of {}", NAMES.map(|(_, name)| name).join(", ")))
    }
}

impl fmt::Display for Bug {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(NAMES[*self as usize].1)
    }
}

/// The command without its changes, if it carries a piece of a reservation that is not the last.
pub(crate) fn emptied_piece(command: &[u8]) -> Option<Vec<u8>> {
    const PIECE_STEP: [u8; 3] = [2, 1, 1];
    let ((_id, _number, is_last), piece): ((u64, u32, bool), _) =
        postcard::take_from_bytes(command.strip_prefix(&PIECE_STEP)?).ok()?;
    (!is_last).then(|| [&command[..command.len() - piece.len()], &[0]].concat())
}

/// The keys and values in the lower half of each table's hashes, as far as they can be read.
pub(crate) struct HalfOfTables(Vec<Vec<(Vec<u8>, Vec<u8>)>>);

impl HalfOfTables {
    pub(crate) fn take(tables: Vec<(&str, &mut Table)>) -> Self {
        let half = |table: &Table| {
            let pairs = table.scan(0..=u64::MAX / 2).map_while(Result::ok);
            pairs.map(|(key, value)| (key.to_vec(), value.to_vec())).collect()
        };
        Self(tables.into_iter().map(|(_, table)| half(table)).collect())
    }

    pub(crate) fn put_back(self, tables: Vec<(&str, &mut Table)>) {
        for ((_, table), pairs) in tables.into_iter().zip(self.0) {
            pairs.iter().for_each(|(key, value)| table.put(key, value));
        }
    }
}

/// An engine, with a bug if one is to be planted in it.
pub(crate) struct Planted<E> {
    pub(crate) engine: E,
    pub(crate) bug: Option<Bug>,
}

impl<E: Engine> Planted<E> {
    fn relay(&mut self, out: &mut EffectsOf<Self>, call: impl FnOnce(&mut E, &mut EffectsOf<E>)) {
        let mut inner = Effects::new(out.write());
        call(&mut self.engine, &mut inner);
        for effect in inner.into_effects() {
            match effect {
                Effect::Send { to, message, .. } if self.bug == Some(Bug::ReplyBeforeSync) => {
                    out.send(to, message);
                }
                Effect::Send { to, after, message } => out.send_after(after, to, message),
                Effect::Persist(record) => _ = out.persist(record),
                Effect::Decide(position, decision) => out.decide(position, decision),
                Effect::Share(positions, to) => out.share(positions, to),
                Effect::Reject(member, evidence) => out.reject(member, evidence.map(|it| *it)),
            }
        }
    }
}

impl<E: Engine> Engine for Planted<E> {
    type Message = E::Message;
    type Record = E::Record;

    fn start(&mut self, incarnation: Incarnation) {
        self.engine.start(if self.bug == Some(Bug::ReusedTopPriority) { 1 } else { incarnation });
    }

    fn resolve(&mut self, index: ReadIndex) -> Option<LogPosition> {
        if self.bug == Some(Bug::ReadWithoutBarrier) { Some(0) } else { self.engine.resolve(index) }
    }

    fn handle(&mut self, from: MemberIndex, message: E::Message, out: &mut EffectsOf<Self>) {
        self.relay(out, |engine, out| engine.handle(from, message, out));
    }

    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        self.relay(out, |engine, out| engine.poll(view, alarm, out));
    }

    fn cuts(message: &E::Message) -> impl Iterator<Item = &Cut> {
        E::cuts(message)
    }

    fn urgency(message: &E::Message) -> Urgency {
        E::urgency(message)
    }

    fn recover(&mut self, record: E::Record) {
        self.engine.recover(record);
    }

    fn live_records(&self) -> Vec<E::Record> {
        self.engine.live_records()
    }

    fn vet(&self, first: LogPosition, decisions: &mut [Decision]) -> bool {
        self.engine.vet(first, decisions)
    }

    fn learn(&mut self, position: LogPosition, decision: &Decision) {
        self.engine.learn(position, decision);
    }

    fn skip_to(&mut self, position: LogPosition, payload: &[u8]) {
        self.engine.skip_to(position, payload);
    }

    fn read_index(&self) -> ReadIndex {
        self.engine.read_index()
    }

    fn report(&self) -> Report {
        self.engine.report()
    }

    fn leader(&self) -> Option<MemberIndex> {
        self.engine.leader()
    }
}
