//! What every engine must pass, on the simulator.

#![expect(clippy::duplicate_mod, reason = "each engine gets the same tests")]

mod common;

macro_rules! for_each_engine {
    ($($module:ident: $engine:ident),*) => {$(
        #[path = "."]
        mod $module {
            use hedgerow::Engine;
            use hedgerow_sim::Setup;

            mod operations;
            mod stories;

            fn local(members: usize) -> Setup {
                Setup { engine: Engine::$engine, ..Setup::local(members) }
            }
        }
    )*};
}

for_each_engine!(quepaxa: QuePaxa, racs: Racs, rabia: Rabia);
