//! The engine that an epoch names, behind one type.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::{
    Alarm, Coin, CommitRule, Cut, Decision, EffectsOf, Engine, EngineKind, HotStuff, Incarnation,
    LogPosition, MemberIndex, QuePaxa, QuorumConfig, Rabia, Racs, ReadIndex, Report,
    SigningContext, Timing, Urgency, View,
};

/// What the members have agreed on for an epoch's engine, and this one's place in it.
#[derive(Clone, Debug)]
pub struct EngineConfig {
    /// Which engine.
    pub kind: EngineKind,
    /// This member's.
    pub quorums: QuorumConfig,
    /// This epoch's.
    pub coin: Coin,
    /// What HotStuff needs, and no other.
    pub signing: Option<(Arc<SigningContext>, CommitRule)>,
}

/// Something of one engine's. The order of the variants is part of the stored and the wire format.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[expect(missing_docs, reason = "each is named for its engine")]
pub enum OneOf<Q, C, B, H> {
    QuePaxa(Q),
    Racs(C),
    Rabia(B),
    HotStuff(H),
}

impl<Q, C, B, H> OneOf<Q, C, B, H> {
    /// Whose it is.
    pub fn kind(&self) -> EngineKind {
        match self {
            Self::QuePaxa(_) => EngineKind::QuePaxa,
            Self::Racs(_) => EngineKind::Racs,
            Self::Rabia(_) => EngineKind::Rabia,
            Self::HotStuff(_) => EngineKind::HotStuff,
        }
    }
}

/// Runs `$body` on whichever variant it is.
macro_rules! whichever {
    ($one:expr, $name:ident => $body:expr) => {
        match $one {
            OneOf::QuePaxa($name) => $body,
            OneOf::Racs($name) => $body,
            OneOf::Rabia($name) => $body,
            OneOf::HotStuff($name) => $body,
        }
    };
}

type MessageOf<E> = <E as Engine>::Message;
type RecordOf<E> = <E as Engine>::Record;

/// A message of any of the engines.
pub type AnyMessage = MessageOf<AnyEngine>;

/// A record of any of the engines.
pub type AnyRecord = RecordOf<AnyEngine>;

/// Any of the engines.
#[derive(Clone, Debug)]
pub struct AnyEngine(OneOf<Box<QuePaxa>, Box<Racs>, Box<Rabia>, Box<HotStuff>>);

impl AnyEngine {
    /// A blank engine. `seed` must be secret and new.
    pub fn new(
        EngineConfig { kind, quorums, coin, signing }: EngineConfig,
        timing: Timing,
        seed: [u8; 32],
    ) -> Self {
        Self(match kind {
            EngineKind::QuePaxa => OneOf::QuePaxa(QuePaxa::new(quorums, timing, seed).into()),
            EngineKind::Racs => OneOf::Racs(Racs::new(quorums, coin, timing).into()),
            EngineKind::Rabia => OneOf::Rabia(Rabia::new(quorums, coin).into()),
            EngineKind::HotStuff => {
                let (signing_context, rule) = signing.expect("a member of HotStuff has keys");
                OneOf::HotStuff(HotStuff::new(signing_context, rule).into())
            }
        })
    }
}

impl Engine for AnyEngine {
    type Message =
        OneOf<MessageOf<QuePaxa>, MessageOf<Racs>, MessageOf<Rabia>, MessageOf<HotStuff>>;
    type Record = OneOf<RecordOf<QuePaxa>, RecordOf<Racs>, RecordOf<Rabia>, RecordOf<HotStuff>>;

    fn cuts(message: &Self::Message) -> impl Iterator<Item = &Cut> {
        let mut cuts = match message {
            OneOf::QuePaxa(message) => OneOf::QuePaxa(QuePaxa::cuts(message)),
            OneOf::Racs(message) => OneOf::Racs(Racs::cuts(message)),
            OneOf::Rabia(message) => OneOf::Rabia(Rabia::cuts(message)),
            OneOf::HotStuff(message) => OneOf::HotStuff(HotStuff::cuts(message)),
        };
        std::iter::from_fn(move || whichever!(&mut cuts, cuts => cuts.next()))
    }

    fn urgency(message: &Self::Message) -> Urgency {
        match message {
            OneOf::QuePaxa(message) => QuePaxa::urgency(message),
            OneOf::Racs(message) => Racs::urgency(message),
            OneOf::Rabia(message) => Rabia::urgency(message),
            OneOf::HotStuff(message) => HotStuff::urgency(message),
        }
    }

    fn recover(&mut self, record: Self::Record) {
        match (&mut self.0, record) {
            (OneOf::QuePaxa(engine), OneOf::QuePaxa(record)) => engine.recover(record),
            (OneOf::Racs(engine), OneOf::Racs(record)) => engine.recover(record),
            (OneOf::Rabia(engine), OneOf::Rabia(record)) => engine.recover(record),
            (OneOf::HotStuff(engine), OneOf::HotStuff(record)) => engine.recover(record),
            _ => panic!("the log holds records of two engines in one epoch"),
        }
    }

    fn live_records(&self) -> Vec<Self::Record> {
        match &self.0 {
            OneOf::QuePaxa(it) => it.live_records().into_iter().map(OneOf::QuePaxa).collect(),
            OneOf::Racs(it) => it.live_records().into_iter().map(OneOf::Racs).collect(),
            OneOf::Rabia(it) => it.live_records().into_iter().map(OneOf::Rabia).collect(),
            OneOf::HotStuff(it) => it.live_records().into_iter().map(OneOf::HotStuff).collect(),
        }
    }

    fn handle(&mut self, from: MemberIndex, message: Self::Message, out: &mut EffectsOf<Self>) {
        match (&mut self.0, message) {
            (OneOf::QuePaxa(engine), OneOf::QuePaxa(message)) => {
                out.nest(OneOf::QuePaxa, OneOf::QuePaxa, |out| engine.handle(from, message, out));
            }
            (OneOf::Racs(engine), OneOf::Racs(message)) => {
                out.nest(OneOf::Racs, OneOf::Racs, |out| engine.handle(from, message, out));
            }
            (OneOf::Rabia(engine), OneOf::Rabia(message)) => {
                out.nest(OneOf::Rabia, OneOf::Rabia, |out| engine.handle(from, message, out));
            }
            (OneOf::HotStuff(it), OneOf::HotStuff(message)) => {
                out.nest(OneOf::HotStuff, OneOf::HotStuff, |out| it.handle(from, message, out));
            }
            // The members of one epoch have one engine.
            _ => out.reject(from, None),
        }
    }

    fn poll(&mut self, view: View<'_>, alarm: &mut Alarm, out: &mut EffectsOf<Self>) {
        match &mut self.0 {
            OneOf::QuePaxa(engine) => {
                out.nest(OneOf::QuePaxa, OneOf::QuePaxa, |out| engine.poll(view, alarm, out));
            }
            OneOf::Racs(engine) => {
                out.nest(OneOf::Racs, OneOf::Racs, |out| engine.poll(view, alarm, out));
            }
            OneOf::Rabia(engine) => {
                out.nest(OneOf::Rabia, OneOf::Rabia, |out| engine.poll(view, alarm, out));
            }
            OneOf::HotStuff(engine) => {
                out.nest(OneOf::HotStuff, OneOf::HotStuff, |out| engine.poll(view, alarm, out));
            }
        }
    }

    fn start(&mut self, incarnation: Incarnation) {
        whichever!(&mut self.0, engine => engine.start(incarnation));
    }

    fn vet(&self, first: LogPosition, decisions: &mut [Decision]) -> bool {
        whichever!(&self.0, engine => engine.vet(first, decisions))
    }

    fn learn(&mut self, position: LogPosition, decision: &Decision) {
        whichever!(&mut self.0, engine => engine.learn(position, decision));
    }

    fn skip_to(&mut self, position: LogPosition, payload: &[u8]) {
        whichever!(&mut self.0, engine => engine.skip_to(position, payload));
    }

    fn read_index(&self) -> ReadIndex {
        whichever!(&self.0, engine => engine.read_index())
    }

    fn resolve(&mut self, read_index: ReadIndex) -> Option<LogPosition> {
        whichever!(&mut self.0, engine => engine.resolve(read_index))
    }

    fn leader(&self) -> Option<MemberIndex> {
        whichever!(&self.0, engine => engine.leader())
    }

    fn report(&self) -> Report {
        whichever!(&self.0, engine => engine.report())
    }
}
