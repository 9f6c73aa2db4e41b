use std::fmt::Debug;
use std::ops::RangeInclusive;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Alarm, Cut, Evidence, Incarnation, MemberIndex, MemberSet, View};

/// Numbers decisions, from 1, in the order in which they are applied.
pub type LogPosition = u64;

/// A member's answer to a read barrier: how far its engine has been involved in any decision. The
/// scale is the engine's own, such as a slot or a block's rank.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ReadIndex(pub u128);

/// Names a write to the member's log. The default names one that is always synced.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct WriteId(pub u64);

/// What was agreed at one position.
#[derive(Clone, Debug, Default, Eq, Serialize, Deserialize)]
pub struct Decision {
    /// The batches to run.
    pub cut: Cut,
    /// What the engine agreed on besides, such as a claim to lead. The replica stores and passes
    /// it on unread, and a snapshot keeps the latest one that is not empty.
    pub payload: Vec<u8>,
    /// Where members may lie: what shows that this decision and all before it were made. Some have
    /// none, and it differs between members.
    pub proof: Vec<u8>,
}

impl PartialEq for Decision {
    fn eq(&self, other: &Self) -> bool {
        (&self.cut, &self.payload) == (&other.cut, &other.payload)
    }
}

/// What an engine shows to operators.
#[derive(Clone, Debug, Default)]
pub struct Report {
    /// The members in the order in which they would propose, if the engine has one.
    pub schedule: Vec<MemberIndex>,
    /// How many decisions this boot has made or learned. Rabia leaves out those that it only
    /// caught up on.
    pub decisions: u64,
    /// How many of those it saw made in the quickest way that the engine has.
    pub fast_decisions: u64,
    /// RACS: how often it has left a leader for the fallback.
    pub fallbacks: u64,
    /// Rabia: how many of the decisions forfeited their slot.
    pub forfeited: u64,
    /// Rabia: how many binary rounds they took in all.
    pub rounds: u64,
}

impl Report {
    pub(crate) fn count(&mut self, is_fast: bool) {
        self.decisions += 1;
        self.fast_decisions += u64::from(is_fast);
    }
}

/// What an engine asks of its replica.
#[derive(Debug)]
pub enum Effect<Message, Record> {
    /// Log the record and sync it soon.
    Persist(Record),
    /// Send the message once `after` is synced. The sender may be among the receivers.
    Send {
        /// The receivers.
        to: MemberSet,
        /// The write that the message vouches for.
        after: WriteId,
        /// The message.
        message: Message,
    },
    /// A position is decided. Positions may be decided in any order.
    Decide(LogPosition, Decision),
    /// Tell members of decided positions: with the decisions, as many as a message takes, or with a
    /// snapshot that covers them.
    Share(RangeInclusive<LogPosition>, MemberSet),
    /// A member has sent what no honest one would. Anyone can see so from the evidence, if any.
    Reject(MemberIndex, Option<Box<Evidence>>),
}

/// Collects the effects of one call into an engine.
pub struct Effects<Message, Record> {
    write: WriteId,
    effects: Vec<Effect<Message, Record>>,
}

/// The [`Effects`] of the engine `E`.
pub type EffectsOf<E> = Effects<<E as Engine>::Message, <E as Engine>::Record>;

impl<Message, Record> Effects<Message, Record> {
    /// An empty list, whose records will be part of `write`.
    pub fn new(write: WriteId) -> Self {
        Self { write, effects: Vec::new() }
    }

    /// The write that these records will be part of.
    pub fn write(&self) -> WriteId {
        self.write
    }

    /// Logs `record`, and names the write for [`Effects::send_after`].
    pub fn persist(&mut self, record: Record) -> WriteId {
        self.effects.push(Effect::Persist(record));
        self.write
    }

    /// Sends a message that promises nothing.
    pub fn send(&mut self, to: impl Into<MemberSet>, message: Message) {
        self.send_after(WriteId::default(), to, message);
    }

    /// Sends a message once the write that it vouches for is synced.
    pub fn send_after(&mut self, after: WriteId, to: impl Into<MemberSet>, message: Message) {
        self.effects.push(Effect::Send { to: to.into(), after, message });
    }

    /// See [`Effect::Decide`].
    pub fn decide(&mut self, position: LogPosition, decision: Decision) {
        self.effects.push(Effect::Decide(position, decision));
    }

    /// See [`Effect::Share`].
    pub fn share(&mut self, positions: RangeInclusive<LogPosition>, to: impl Into<MemberSet>) {
        self.effects.push(Effect::Share(positions, to.into()));
    }

    /// See [`Effect::Reject`].
    pub fn reject(&mut self, member: MemberIndex, evidence: Option<Evidence>) {
        self.effects.push(Effect::Reject(member, evidence.map(Box::new)));
    }

    /// Takes the effects of a `call` into an engine that is part of this one.
    pub(crate) fn nest<InnerMessage, InnerRecord>(
        &mut self,
        wrap_message: impl Fn(InnerMessage) -> Message,
        wrap_record: impl Fn(InnerRecord) -> Record,
        call: impl FnOnce(&mut Effects<InnerMessage, InnerRecord>),
    ) {
        let mut inner = Effects::new(self.write);
        call(&mut inner);
        self.effects.extend(inner.effects.into_iter().map(|effect| match effect {
            Effect::Persist(record) => Effect::Persist(wrap_record(record)),
            Effect::Send { to, after, message } => {
                Effect::Send { to, after, message: wrap_message(message) }
            }
            Effect::Decide(position, decision) => Effect::Decide(position, decision),
            Effect::Share(positions, to) => Effect::Share(positions, to),
            Effect::Reject(member, evidence) => Effect::Reject(member, evidence),
        }));
    }

    /// The effects, in the order in which they must be carried out.
    pub fn into_effects(self) -> Vec<Effect<Message, Record>> {
        self.effects
    }
}

/// Whether a message may wait a little, to travel with later ones.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Urgency {
    /// A routine vote, which only tells of a decision. It can be late for any member that has no
    /// client waiting, if the leader sends it.
    #[default]
    Vote,
    /// Part of the usual course of a decision under a leader. It can be late for a member that
    /// no quorum needs.
    Routine,
    /// It never waits.
    Prompt,
}

/// A consensus protocol, and nothing else.
///
/// The replica owns batching, the log, catch-up, snapshots and the read barrier's messages. At
/// boot it calls [`skip_to`](Engine::skip_to), replays its log through
/// [`recover`](Engine::recover) and [`learn`](Engine::learn), then calls [`start`](Engine::start).
pub trait Engine {
    /// What members' engines say to each other. It may be lost, repeated or reordered.
    type Message: Clone + Debug + Serialize + DeserializeOwned;
    /// What the engine must remember across a restart.
    type Record: Clone + Debug + Serialize + DeserializeOwned;

    /// The cuts that `message` names. It is delivered only once their eager batches are held.
    fn cuts(message: &Self::Message) -> impl Iterator<Item = &Cut>
    where
        Self: Sized;

    /// How soon `message` must arrive.
    fn urgency(message: &Self::Message) -> Urgency
    where
        Self: Sized;

    /// Takes back a record from the log, in the order of writing.
    fn recover(&mut self, record: Self::Record);

    /// Records that replace all earlier ones, so that the log can be trimmed.
    fn live_records(&self) -> Vec<Self::Record>;

    /// Ends recovery. No earlier boot of this member had this `incarnation`.
    fn start(&mut self, incarnation: Incarnation);

    /// Handles a message, which may be this member's own.
    fn handle(&mut self, from: MemberIndex, message: Self::Message, out: &mut EffectsOf<Self>);

    /// Proposes and acts on timers. Called after each run of inputs, and when `alarm` rings.
    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>);

    /// Whether to believe a peer's decisions for the positions from `first` on.
    fn vet(&self, first: LogPosition, decisions: &mut [Decision]) -> bool {
        let _ = (first, decisions);
        true
    }

    /// Takes a decision that came from a peer or from the log.
    fn learn(&mut self, position: LogPosition, decision: &Decision);

    /// Takes a snapshot that covers `position`, whose latest [payload](Decision::payload) is `payload`.
    fn skip_to(&mut self, position: LogPosition, payload: &[u8]);

    /// This member's answer to a read barrier. The greatest answer of any quorum covers every
    /// decision made so far, even one that only its proposer knows of.
    fn read_index(&self) -> ReadIndex;

    /// A position that clears a barrier at `read_index`, once one is known. From this call on, the
    /// engine drives whatever stands in the way, since its proposer may have died.
    fn resolve(&mut self, read_index: ReadIndex) -> Option<LogPosition>;

    /// The member that is preferred as proposer, if any is.
    fn leader(&self) -> Option<MemberIndex>;

    /// How it is doing.
    fn report(&self) -> Report;
}
