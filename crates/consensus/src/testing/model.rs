//! A bounded model check of each whole engine.
//!
//! Three members, or four of HotStuff, take their steps together: sync, receive, poll. Before any of the first steps a
//! mishap may happen, and every way to place a few of them is tried. No position may fork, every
//! barrier must cover all that is decided, and once healed the members must order all and go idle.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::{A, Cluster, cut, engine};
use crate::*;

/// Enough for a timeout, a whole fallback and the next leader's first commit.
const STEPS: usize = 14;

/// An unoptimised build has time for one.
const MISHAPS: usize = if cfg!(debug_assertions) { 1 } else { 2 };

#[derive(Clone, Copy, Debug)]
enum Mishap {
    /// Its messages wait, or stop waiting.
    Mute,
    /// The same for those to it.
    Deafen,
    /// What it has sent and what is on its way to it are lost.
    Lose,
    Restart,
    /// The same, from a log that holds the live records twice.
    RestartAmidCheckpoint,
    RestartFromCheckpoint,
    /// Its timer runs out early.
    Hurry,
    /// It has another batch.
    Write,
}

use Mishap::*;

const EXHAUSTED: [Mishap; 6] = [Mute, Deafen, Lose, Restart, Hurry, Write];
const SAMPLED: [Mishap; 10] = [
    Mute,
    Mute,
    Deafen,
    Deafen,
    Lose,
    Restart,
    RestartAmidCheckpoint,
    RestartFromCheckpoint,
    Hurry,
    Write,
];

#[derive(Clone)]
struct State {
    cluster: Cluster<AnyEngine>,
    is_mute: [bool; 5],
    is_deaf: [bool; 5],
    batches: Height,
    story: Vec<(usize, Mishap, MemberIndex)>,
    step: usize,
}

impl Drop for State {
    fn drop(&mut self) {
        if std::thread::panicking() {
            println!("at step {} after {:?}", self.step, self.story);
        }
    }
}

impl State {
    /// Every member has a batch.
    fn new(kind: EngineKind, size: usize, key: u8) -> Self {
        let size = if kind == EngineKind::HotStuff { 4 } else { size };
        let make =
            move |quorums| engine(kind, quorums, key, Timing { window: 2, forced_delay: None });
        let (is_mute, is_deaf, batches, story, step) = Default::default();
        let cluster = Cluster::new(size, make);
        let mut state = Self { cluster, is_mute, is_deaf, batches, story, step };
        state.cluster.all().into_iter().for_each(|member| state.suffer(Write, member));
        state
    }

    fn suffer(&mut self, mishap: Mishap, member: MemberIndex) {
        self.story.push((self.step, mishap, member));
        let cluster = &mut self.cluster;
        match mishap {
            Mute => self.is_mute[member.index()] ^= true,
            Deafen => self.is_deaf[member.index()] ^= true,
            Lose => cluster.wire.retain(|it| (it.from == member) == (it.to == member)),
            Restart => cluster.restart(member),
            RestartAmidCheckpoint | RestartFromCheckpoint => {
                cluster.checkpoint(member, matches!(mishap, RestartFromCheckpoint));
                cluster.restart(member);
            }
            Hurry => _ = cluster.wait(member),
            Write => {
                self.batches += 1;
                cluster.give(&cluster.all(), &cut(member, self.batches));
            }
        }
    }

    fn advance(&mut self) {
        let (all, cluster) = (self.cluster.all(), &mut self.cluster);
        all.iter().for_each(|&member| cluster.sync(member));
        let is_open = |from: MemberIndex, to: MemberIndex| {
            from == to || !(self.is_mute[from.index()] || self.is_deaf[to.index()])
        };
        if cluster.deliver(|letter| is_open(letter.from, letter.to)).is_empty() {
            all.iter().for_each(|&member| _ = cluster.wait(member));
        }
        all.iter().for_each(|&member| cluster.poll(member));
        self.step += 1;
        self.check_barrier();
    }

    /// The quorum with the lowest answers is the one that could miss something.
    fn check_barrier(&self) {
        let all = self.cluster.all();
        let read_indexes =
            all.iter().map(|&it| std::cmp::Reverse(self.cluster[it].engine.read_index()));
        let read_index =
            QuorumConfig::new(0, all.len()).quorum_high(read_indexes).expect("all have answered").0;
        let decided = self.cluster.agreed.last_key_value().map_or(0, |(&position, _)| position);
        let reader = all[self.step % all.len()];
        let position = self.cluster[reader].engine.clone().resolve(read_index);
        assert!(position.is_none_or(|it| it >= decided), "{reader:?} would read too early");
    }

    fn heal(mut self) {
        self.cluster.settle_with(&self.cluster.all(), Cluster::share_all);
        assert!(self.cluster.rejected.is_empty(), "an honest member is taken for a liar");
    }

    /// Returns the number of schedules.
    fn explore(mut self, mishaps: usize) -> usize {
        let mut schedules = 1;
        while self.step < STEPS {
            for member in self.cluster.all().into_iter().filter(|_| mishaps > 0) {
                for mishap in EXHAUSTED {
                    let mut branch = self.clone();
                    branch.suffer(mishap, member);
                    schedules += branch.explore(mishaps - 1);
                }
            }
            self.advance();
        }
        self.heal();
        schedules
    }
}

/// From a calm start, and from one at which the first leader is mute under each of three coins.
fn exhaust(kind: EngineKind) {
    let mut schedules = State::new(kind, 3, 0).explore(MISHAPS);
    for winner in 0..3 {
        let elects = |&key: &u8| Coin::new([key; 16], 1).toss(0, 0) % 3 == winner;
        let mut state = State::new(kind, 3, (0..).find(elects).expect("some key does"));
        (0..2).for_each(|_| state.advance());
        state.suffer(Mute, A);
        state.suffer(Write, A);
        schedules += state.explore(MISHAPS);
    }
    println!("{kind}: {schedules} schedules");
}

/// Far more mishaps than can be exhausted, among three to five members.
fn sample(kind: EngineKind) {
    for seed in 0..if cfg!(debug_assertions) { 300 } else { 6000 } {
        let rng = &mut ChaCha8Rng::seed_from_u64(seed);
        let mut state = State::new(kind, 3 + seed as usize % 3, rng.random());
        for _ in 0..80 {
            while rng.random_bool(0.45) {
                let member = *state.cluster.all().choose(rng).expect("there are members");
                state.suffer(*SAMPLED.choose(rng).expect("there are mishaps"), member);
            }
            if rng.random_bool(0.2) {
                (state.is_mute, state.is_deaf) = Default::default();
            }
            state.advance();
        }
        state.heal();
    }
}

macro_rules! for_each_engine {
    ($($module:ident: $kind:ident),*) => {$(
        mod $module {
            #[test]
            fn survives_every_schedule_with_few_mishaps() {
                super::exhaust(crate::EngineKind::$kind);
            }

            #[test]
            fn survives_random_schedules_with_many() {
                super::sample(crate::EngineKind::$kind);
            }
        }
    )*};
}

for_each_engine!(quepaxa: QuePaxa, racs: Racs, rabia: Rabia, hotstuff: HotStuff);
