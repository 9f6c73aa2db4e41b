//! The seam over a directory that is only read.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};

use crate::{Caching, Directory, DiskError, DiskSpace, File, Mapping, MemoryDirectory};

/// Reads a directory and drops every change, so that recovery can be tried without a trace.
#[derive(Clone)]
pub struct DryRun {
    real: Arc<dyn Directory>,
    overwritten: Arc<Mutex<BTreeSet<(String, u64)>>>,
}

impl DryRun {
    /// A dry run on `real`.
    pub fn new(real: Arc<dyn Directory>) -> Self {
        Self { real, overwritten: Arc::default() }
    }

    /// The path and the offset of each write that would have changed stored bytes.
    pub fn overwritten(&self) -> Vec<(String, u64)> {
        self.overwritten.lock().expect("no holder of the set panics").iter().cloned().collect()
    }
}

impl Directory for DryRun {
    fn list(&self) -> Result<Vec<String>, DiskError> {
        self.real.list()
    }

    fn create(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        MemoryDirectory::default().create(name, caching)
    }

    fn open(&self, name: &str, caching: Caching) -> Result<Box<dyn File>, DiskError> {
        let real = self.real.open(name, caching)?;
        Ok(Box::new(DryFile { real, path: self.path(name), run: self.clone() }))
    }

    fn rename(&self, _: &str, _: &str) -> Result<(), DiskError> {
        Ok(())
    }

    fn remove(&self, _: &str) -> Result<(), DiskError> {
        Ok(())
    }

    fn sync(&self) -> Result<(), DiskError> {
        Ok(())
    }

    fn path(&self, name: &str) -> String {
        self.real.path(name)
    }

    fn space(&self) -> Option<DiskSpace> {
        self.real.space()
    }
}

/// A file whose writes are noted, and not made.
struct DryFile {
    real: Box<dyn File>,
    path: String,
    run: DryRun,
}

impl File for DryFile {
    fn size(&self) -> Result<u64, DiskError> {
        self.real.size()
    }

    fn read_at(&mut self, offset: u64, buffer: &mut [u8]) -> Result<(), DiskError> {
        self.real.read_at(offset, buffer)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> Result<(), DiskError> {
        let mut stored = vec![0; bytes.len()];
        if self.real.read_at(offset, &mut stored).is_ok() && stored != bytes {
            let mut overwritten = self.run.overwritten.lock().expect("no holder of the set panics");
            overwritten.insert((self.path.clone(), offset));
        }
        Ok(())
    }

    fn truncate(&mut self, _: u64) -> Result<(), DiskError> {
        Ok(())
    }

    fn allocate(&mut self, _: u64) -> Result<(), DiskError> {
        Ok(())
    }

    fn sync(&mut self) -> Result<(), DiskError> {
        Ok(())
    }

    fn map(&mut self) -> Result<Box<dyn Mapping>, DiskError> {
        self.real.map()
    }
}
