//! libFuzzer, on the target that `TARGET` names. It first writes the target's seeds to `CORPUS`.
#![no_main]

use std::path::PathBuf;
use std::sync::LazyLock;

use hedgerow_fuzz::{TARGETS, Target};

static TARGET: LazyLock<&Target> = LazyLock::new(|| {
    let name = std::env::var("TARGET").expect("TARGET is set");
    TARGETS.iter().find(|target| target.name == name).expect("TARGET names a target")
});

libfuzzer_sys::fuzz_target!(
    init: {
        let corpus = std::env::var_os("CORPUS").map(PathBuf::from);
        for (corpus, (number, seed)) in corpus.iter().cycle().zip((TARGET.seeds)().iter().enumerate()) {
            std::fs::write(corpus.join(format!("seed-{number}")), seed).expect("CORPUS is a directory");
        }
    },
    |input: &[u8]| (TARGET.run)(input)
);
