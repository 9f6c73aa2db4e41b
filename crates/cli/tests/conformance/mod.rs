//! What every engine must pass, with real processes.

#![expect(clippy::duplicate_mod, reason = "each engine gets the same tests")]

mod etcd_load;
mod load;
mod soak;

macro_rules! for_each_engine {
    ($($module:ident: $engine:ident),*) => {$(
        #[path = "."]
        mod $module {
            const ENGINE: hedgerow::Engine = hedgerow::Engine::$engine;

            mod faults;
        }
    )*};
}

for_each_engine!(quepaxa: QuePaxa, racs: Racs, rabia: Rabia, hotstuff: HotStuff);
