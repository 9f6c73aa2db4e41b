//! Small files that hold one record each, for what must be known before the log is read. Most members have none.
//!
//! ```text
//! format stamp (16) | checksum u32 | the record, encoded with postcard
//! ```

use std::marker::PhantomData;
use std::sync::Arc;

use hedgerow_disk::{Caching, Checksum, Directory, DiskError, Format};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::protocol::{Admission, FenceReason, Loss, SkipRecord, encode};

/// A record that has a file to itself.
pub(crate) trait FileRecord: Serialize + DeserializeOwned {
    const NAME: &str;
    const FORMAT: Format;
}

/// Skips must be known before the commands that they concern are replayed.
impl FileRecord for SkipRecord {
    const NAME: &str = "skips";
    const FORMAT: Format = Format { magic: *b"HEDGESKP", version: 1 };
}

/// A retroactive loss takes effect before the place in the log that tells of it.
impl FileRecord for Vec<Loss> {
    const NAME: &str = "losses";
    const FORMAT: Format = Format { magic: *b"HEDGELOS", version: 1 };
}

/// It makes the log void, and that may be unreadable.
impl FileRecord for Admission {
    const NAME: &str = "admission";
    const FORMAT: Format = Format { magic: *b"HEDGEADM", version: 1 };
}

/// A member that must keep its data must not rejoin, even if its log can no longer be read.
impl FileRecord for FenceReason {
    const NAME: &str = "fence";
    const FORMAT: Format = Format { magic: *b"HEDGEFEN", version: 1 };
}

pub(crate) type FenceFile = RecordFile<FenceReason>;
pub(crate) type LossFile = RecordFile<Vec<Loss>>;
pub(crate) type SkipFile = RecordFile<SkipRecord>;
pub(crate) type AdmissionFile = RecordFile<Admission>;

/// The way to such a file, for recovery and the log's worker.
#[derive(Clone)]
pub(crate) struct RecordFile<R>(Arc<dyn Directory>, PhantomData<R>);

impl<R: FileRecord> RecordFile<R> {
    pub(crate) fn within(directory: Arc<dyn Directory>) -> Self {
        Self(directory, PhantomData)
    }

    fn exists(&self) -> Result<bool, DiskError> {
        Ok(self.0.list()?.iter().any(|name| name == R::NAME))
    }

    pub(crate) fn remove(&self) -> Result<(), DiskError> {
        if self.exists()? {
            self.0.remove(R::NAME)?;
        }
        self.0.sync()
    }

    pub(crate) fn read(&self) -> Result<Option<R>, DiskError> {
        if !self.exists()? {
            return Ok(None);
        }
        let mut file = self.0.open(R::NAME, Caching::Cached)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read_at(0, &mut bytes)?;
        let path = self.0.path(R::NAME);
        R::FORMAT.check(&bytes, &path)?;
        bytes[Format::BYTES..]
            .split_first_chunk()
            .filter(|(checksum, record)| u32::from_le_bytes(**checksum) == Checksum::of(record))
            .and_then(|(_, record)| postcard::from_bytes(record).ok())
            .map(Some)
            .ok_or_else(|| DiskError::damaged(path, "its checksum is wrong"))
    }

    pub(crate) fn write(&self, record: &R) -> Result<(), DiskError> {
        let record = encode(record);
        let bytes =
            [&R::FORMAT.stamp()[..], &Checksum::of(&record).to_le_bytes(), &record].concat();
        let draft_name = format!("{}.new", R::NAME);
        let mut draft = self.0.create(&draft_name, Caching::Cached)?;
        draft.write_at(0, &bytes)?;
        draft.sync()?;
        self.0.rename(&draft_name, R::NAME)?;
        self.0.sync()
    }
}

#[cfg(test)]
mod tests {
    use hedgerow_consensus::{LaneId, MemberIndex};
    use hedgerow_disk::MemoryDirectory;

    use super::*;
    use crate::protocol::{BatchId, EntryId, Skip};

    #[test]
    fn its_form_is_pinned_and_any_flipped_bit_is_found() {
        let lane = LaneId { member: MemberIndex(2), incarnation: 3 };
        let batch = BatchId { position: 1, lane, height: 4 };
        let skip = Skip { entry: EntryId { batch, index: 5 }, is_void: true };
        let skip_file = SkipFile::within(Arc::new(MemoryDirectory::default()));
        skip_file
            .write(&SkipRecord {
                skips: vec![skip],
                never_applied: None,
                retried: Some(batch),
                is_salvaged: false,
            })
            .unwrap();
        assert_eq!(skip_file.read().unwrap().unwrap().skips, [skip]);

        let mut file = skip_file.0.open("skips", Caching::Cached).unwrap();
        let mut bytes = vec![0; file.size().unwrap() as usize];
        file.read_at(0, &mut bytes).unwrap();
        assert_eq!(bytes[Format::BYTES + 4..], [1, 1, 2, 3, 4, 5, 1, 0, 1, 1, 2, 3, 4, 0]);
        for (offset, byte) in (0..).zip(bytes) {
            file.write_at(offset, &[byte ^ 1]).unwrap();
            assert!(skip_file.read().is_err(), "{offset}");
            file.write_at(offset, &[byte]).unwrap();
        }
    }
}
