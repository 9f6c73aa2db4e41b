//! What every engine must pass, on the simulator.

#![expect(clippy::duplicate_mod, reason = "each engine gets the same tests")]

macro_rules! for_each_engine {
    ($($module:ident: $engine:ident $(and $more:ident)*),*) => {$(
        #[path = "."]
        mod $module {
            use hedgerow_consensus::EngineKind as Engine;
            use hedgerow_sim::Setup;

            mod applications;
            mod clocks;
            mod damage;
            mod full_disks;
            mod identity;
            mod losses;
            mod operations;
            mod panics;
            mod reservations;
            mod stories;
            mod upgrades;
            $(mod $more;)*

            /// As many members as bear the faults that a majority of `members` does.
            fn local(members: usize) -> Setup {
                let more = if Engine::$engine == Engine::HotStuff { (members - 1) / 2 } else { 0 };
                let members = members + more;
                Setup { engine: Engine::$engine, ..Setup::local(members) }
            }
        }
    )*};
}

for_each_engine!(
    quepaxa: QuePaxa and trusting and rejoining and caches,
    racs: Racs and trusting and rejoining and caches,
    rabia: Rabia and trusting and rejoining and caches,
    hotstuff: HotStuff
);
