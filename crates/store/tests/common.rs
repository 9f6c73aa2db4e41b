use std::collections::BTreeMap;

use hedgerow_store::{Batch, Durability, Error, Options, Snapshot};
use rand::RngExt;

pub(crate) type Model = BTreeMap<Vec<u8>, Vec<u8>>;

const KEYS: usize = 150;

/// So little memory that a few batches make a checkpoint.
pub(crate) fn options(durability: Durability) -> Options {
    let mut options = Options::default();
    (options.durability, options.memory_bytes, options.threads) = (durability, 16 << 10, false);
    (options.sluggishness, options.hash_key) = (4, Some([7; 16]));
    options
}

/// The first is empty.
pub(crate) fn keys() -> impl Iterator<Item = Vec<u8>> {
    (0..KEYS).map(|number| vec![number as u8; number.min(1 + number % 30)])
}

/// A batch that `model` has been given too.
pub(crate) fn random_batch(model: &mut Model, deletes: f64, rng: &mut impl RngExt) -> Batch {
    let mut batch = Batch::new();
    for _ in 0..rng.random_range(0..20) {
        let key = keys().nth(rng.random_range(0..KEYS)).unwrap();
        if rng.random_bool(deletes) {
            batch.delete(&key);
            model.remove(&key);
        } else {
            let longest = if rng.random_bool(0.02) { 9000 } else { 60 };
            let value = vec![rng.random(); rng.random_range(0..longest)];
            batch.put(&key, &value);
            model.insert(key, value);
        }
    }
    batch
}

pub(crate) fn contents(snapshot: &Snapshot) -> Result<Model, Error> {
    let mut model = Model::new();
    for pair in snapshot.scan() {
        let (key, value) = pair?;
        assert_eq!(model.insert(key.to_vec(), value.to_vec()), None, "a key came twice");
    }
    Ok(model)
}
