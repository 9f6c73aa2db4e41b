use hedgerow_disk::DiskError;

/// Why the store refused. A write that fails has not been applied.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// A file is damaged, locked or of a newer format, or the operating system refused.
    #[error(transparent)]
    Disk(#[from] DiskError),
    /// An option, or the size of a batch, is out of range.
    #[error("{0}")]
    Invalid(String),
    /// A key of an ordered map holds something else than one of its pages.
    #[error("a page of an ordered map was overwritten or deleted")]
    BrokenPage,
    /// What an import was given is not what an export made.
    #[error("a copy of a store is malformed: {0}")]
    #[doc(hidden)]
    BadTransfer(&'static str),
    /// A write or sync failed in a way that leaves the files in doubt. Reads go on; to write
    /// again, reopen the store.
    #[error("the store takes no more writes, after: {0}")]
    Stopped(String),
}

impl Error {
    /// Whether the disk is full. Nothing is lost, and writes succeed again once there is room.
    pub fn is_disk_full(&self) -> bool {
        matches!(self, Self::Disk(error) if error.is_disk_full())
    }

    /// Whether a block has failed its checksum.
    #[doc(hidden)]
    pub fn is_damage(&self) -> bool {
        matches!(self, Self::Disk(error) if error.is_damage())
    }
}

/// Keeps a file from being written after a failure that must not be retried.
#[derive(Debug, Default)]
pub(crate) struct Fuse(std::sync::OnceLock<String>);

impl Fuse {
    pub(crate) fn check(&self) -> Result<(), Error> {
        self.0.get().map_or(Ok(()), |cause| Err(Error::Stopped(cause.clone())))
    }

    pub(crate) fn guard<T>(&self, work: impl FnOnce() -> Result<T, Error>) -> Result<T, Error> {
        self.guard_unless(Error::is_disk_full, work)
    }

    /// As [`guard`](Self::guard), where other errors leave the file in no doubt either.
    pub(crate) fn guard_unless<T>(
        &self,
        is_harmless: fn(&Error) -> bool,
        work: impl FnOnce() -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.check()?;
        work().inspect_err(|error| {
            if !is_harmless(error) {
                let _ = self.0.set(error.to_string());
            }
        })
    }
}
