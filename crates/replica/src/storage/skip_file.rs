//! The file of a member's skips. They cannot be in its log, since they must be known before the commands that they
//! concern are replayed. Most members have no such file.
//!
//! ```text
//! format stamp (16) | checksum u32 | a SkipRecord, encoded with postcard
//! ```

use std::sync::Arc;

use hedgerow_disk::{Caching, Checksum, Directory, DiskError, Format};

use crate::protocol::{SkipRecord, encode};

const FORMAT: Format = Format { magic: *b"HEDGESKP", version: 1 };
const NAME: &str = "skips";
const DRAFT_NAME: &str = "skips.new";

/// The way to that file, for recovery and the log's worker.
#[derive(Clone)]
pub(crate) struct SkipFile(pub(crate) Arc<dyn Directory>);

impl SkipFile {
    pub(crate) fn read(&self) -> Result<SkipRecord, DiskError> {
        if !self.0.list()?.iter().any(|name| name == NAME) {
            return Ok(SkipRecord::default());
        }
        let mut file = self.0.open(NAME, Caching::Cached)?;
        let mut bytes = vec![0; file.size()? as usize];
        file.read_at(0, &mut bytes)?;
        let path = self.0.path(NAME);
        FORMAT.check(&bytes, &path)?;
        bytes[Format::BYTES..]
            .split_first_chunk()
            .filter(|(checksum, record)| u32::from_le_bytes(**checksum) == Checksum::of(record))
            .and_then(|(_, record)| postcard::from_bytes(record).ok())
            .ok_or_else(|| DiskError::damaged(path, "its checksum is wrong"))
    }

    pub(crate) fn write(&self, record: &SkipRecord) -> Result<(), DiskError> {
        let record = encode(record);
        let bytes = [&FORMAT.stamp()[..], &Checksum::of(&record).to_le_bytes(), &record].concat();
        let mut draft = self.0.create(DRAFT_NAME, Caching::Cached)?;
        draft.write_at(0, &bytes)?;
        draft.sync()?;
        self.0.rename(DRAFT_NAME, NAME)?;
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
        let skip_file = SkipFile(Arc::new(MemoryDirectory::default()));
        skip_file
            .write(&SkipRecord {
                skips: vec![skip],
                never_applied: None,
                retried: Some(batch),
                is_salvaged: false,
            })
            .unwrap();
        assert_eq!(skip_file.read().unwrap().skips, [skip]);

        let mut file = skip_file.0.open(NAME, Caching::Cached).unwrap();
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
