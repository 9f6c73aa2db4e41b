//! Fuzz targets. Each takes any bytes, and panics if Hedgerow does or if it breaks a promise.
//!
//! `scripts/fuzz.py` runs them under libFuzzer. Add what it finds to the target's seeds, which are tests.

mod files;
mod imports;
mod keyspaces;
mod ledger;
mod payloads;
mod peers;

/// One parser, with what lies behind it.
pub struct Target {
    /// For the command line.
    pub name: &'static str,
    /// Inputs that get far.
    pub seeds: fn() -> Vec<Vec<u8>>,
    /// Tries one input.
    pub run: fn(&[u8]),
}

/// All of them.
pub const TARGETS: [Target; 13] = [
    keyspaces::RESP,
    payloads::RESTORE,
    keyspaces::ETCD,
    peers::PEERS,
    files::LOG,
    files::STORE,
    files::COPY,
    files::BACKUP,
    imports::RDB,
    imports::AOF,
    imports::SNAPSHOT,
    imports::WAL,
    ledger::LEDGER,
];

/// Parts an input into messages. Unlike a length, it stays right when bytes are inserted.
const BREAK: &[u8] = b"\xff\xfe\xfd\xfc";

fn messages(mut input: &[u8]) -> impl Iterator<Item = &[u8]> {
    std::iter::from_fn(move || {
        let end = input.windows(BREAK.len()).position(|it| it == BREAK).unwrap_or(input.len());
        let message = (!input.is_empty()).then(|| &input[..end]);
        input = input.get(end + BREAK.len()..).unwrap_or_default();
        message
    })
}

/// The last word of each line of a pinned fixture, if it is hexadecimal.
fn pinned(fixture: &str) -> impl Iterator<Item = Vec<u8>> {
    fixture.lines().filter_map(|line| hex::decode(line.split(' ').next_back()?).ok())
}

#[cfg(test)]
mod tests {
    use rand::{RngExt, SeedableRng};
    use rand_chacha::ChaCha8Rng;

    use super::*;

    #[test]
    fn the_seeds_and_some_mutants_of_them_pass() {
        let rng = &mut ChaCha8Rng::seed_from_u64(0);
        for Target { seeds, run, .. } in TARGETS {
            let seeds = seeds();
            for (round, seed) in seeds.iter().cycle().take(seeds.len() + 20).enumerate() {
                let mut input = seed.clone();
                if round >= seeds.len() {
                    input[rng.random_range(0..seed.len())] = rng.random();
                }
                run(&input);
            }
        }
    }
}
