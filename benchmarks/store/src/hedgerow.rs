use std::path::Path;

use hedgerow_store::{Batch, Durability, Options, Store};

impl crate::Subject for Store {
    fn open(directory: &Path, memory_bytes: Option<usize>) -> Self {
        let mut options = Options::default();
        options.durability = Durability::Background;
        options.memory_bytes = memory_bytes.map_or(options.memory_bytes, |all| all / 4);
        Store::open(directory, options).unwrap()
    }

    fn put(&self, key: &[u8], value: &[u8]) {
        self.write(Batch::new().put(key, value)).unwrap();
    }

    fn get(&self, key: &[u8]) -> Option<u8> {
        self.snapshot().get(key).unwrap()?.last().copied()
    }

    fn settle(&self) {
        self.checkpoint().unwrap();
    }
}
