//! Keys, values and the mixes of YCSB.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use rand_distr::Zipf;

use crate::Subject;

pub const KEY_BYTES: usize = 23;
pub const VALUE_BYTES: usize = 128;
const MIXED_VALUE_BYTES: [usize; 5] = [16, 128, 256, 1024, 4096];
const ZIPF_EXPONENT: f64 = 0.99;

#[derive(Clone, Copy)]
pub struct Mix {
    pub name: &'static str,
    updates: f64,
    is_zipfian: bool,
}

pub const C_UNIFORM: Mix = Mix { name: "C, uniform", updates: 0.0, is_zipfian: false };
pub const C_ZIPFIAN: Mix = Mix { name: "C, Zipfian", updates: 0.0, is_zipfian: true };
pub const B_UNIFORM: Mix = Mix { name: "B, uniform", updates: 0.05, is_zipfian: false };
pub const B_ZIPFIAN: Mix = Mix { name: "B, Zipfian", updates: 0.05, is_zipfian: true };
pub const A_UNIFORM: Mix = Mix { name: "A, uniform", updates: 0.5, is_zipfian: false };
pub const A_ZIPFIAN: Mix = Mix { name: "A, Zipfian", updates: 0.5, is_zipfian: true };

/// What a store is loaded with.
#[derive(Clone, Copy)]
pub struct Data {
    pub keys: u64,
    /// Whether each write picks one of [`MIXED_VALUE_BYTES`].
    pub is_mixed: bool,
}

/// Scattered as YCSB scatters them.
pub fn key(number: u64) -> [u8; KEY_BYTES] {
    let (mut key, mut rest) =
        (*b"user0000000000000000000", number.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    for digit in key[4..].iter_mut().rev() {
        (*digit, rest) = (b'0' + (rest % 10) as u8, rest / 10);
    }
    key
}

struct Client {
    data: Data,
    rng: SmallRng,
    value: [u8; 4096],
}

impl Client {
    fn put(&mut self, subject: &impl Subject, number: u64) {
        let len = match self.data.is_mixed {
            true => MIXED_VALUE_BYTES[self.rng.random_range(0..MIXED_VALUE_BYTES.len())],
            false => VALUE_BYTES,
        };
        self.rng.fill_bytes(&mut self.value[..len]);
        subject.put(&key(number), &self.value[..len]);
    }
}

impl Data {
    fn on_threads(self, threads: u64, work: impl Fn(u64, &mut Client) + Sync) {
        let client =
            || Client { data: self, rng: SmallRng::from_rng(&mut rand::rng()), value: [0; 4096] };
        std::thread::scope(|scope| {
            let work = &work;
            (0..threads).for_each(|thread| drop(scope.spawn(move || work(thread, &mut client()))));
        });
    }

    /// Writes every key once, and settles. Returns thousands of operations a second.
    pub fn write_all(self, subject: &impl Subject, threads: u64) -> f64 {
        let start = Instant::now();
        self.on_threads(threads, |thread, client| {
            (thread..self.keys).step_by(threads as usize).for_each(|it| client.put(subject, it));
        });
        subject.settle();
        self.keys as f64 / start.elapsed().as_secs_f64() / 1e3
    }

    /// Returns thousands of operations a second.
    pub fn run(self, subject: &impl Subject, mix: Mix, threads: u64, span: Duration) -> f64 {
        let zipf = Zipf::new(self.keys as f64, ZIPF_EXPONENT).unwrap();
        let (start, operations) = (Instant::now(), AtomicU64::new(0));
        self.on_threads(threads, |_, client| {
            while start.elapsed() < span {
                for _ in 0..100 {
                    let number = match mix.is_zipfian {
                        true => client.rng.sample(zipf) as u64 - 1,
                        false => client.rng.random_range(0..self.keys),
                    };
                    if client.rng.random_bool(mix.updates) {
                        client.put(subject, number);
                    } else {
                        assert!(subject.get(&key(number)).is_some(), "a key is missing");
                    }
                }
                operations.fetch_add(100, Ordering::Relaxed);
            }
        });
        operations.into_inner() as f64 / start.elapsed().as_secs_f64() / 1e3
    }
}
