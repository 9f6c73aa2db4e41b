use std::collections::BTreeSet;
use std::ops::ControlFlow;

use hedgerow_disk::{Checksum, DiskError, Format};

use super::comparison::{Comparison, NO_MORE_KEYS};
use super::{Bytes, FORMAT, Item};
use crate::overlay::Overlay;
use crate::trie::{Edit, TableChanges, Trie, TrieFile};
use crate::{DamageWatch, Error, Span, VALUE_BYTES_MAX};

const ITEM_BYTES_MAX: usize = 2 * VALUE_BYTES_MAX + 64;
const TABLES_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 1024;

/// The receiving end, which writes each chunk to the file's draft before it takes the next.
#[derive(Default)]
pub(crate) struct Import {
    unparsed: Vec<u8>,
    has_stamp: bool,
    /// The tables that the stream has named so far.
    named: BTreeSet<String>,
    /// The one that changes are to.
    table: Option<String>,
    comparison: Option<Comparison>,
    unwritten: Unwritten,
    /// Whether the metadata that the draft began with is gone.
    has_written: bool,
    counts: Option<Vec<u64>>,
    checksum: Checksum,
    is_whole: bool,
}

/// What has arrived and is not in the draft yet.
#[derive(Default)]
struct Unwritten {
    tables: Vec<TableChanges>,
    metadata: Vec<u8>,
}

impl Unwritten {
    fn table(&mut self, name: &str) -> &mut TableChanges {
        let index = self.tables.iter().position(|table| table.name == name).unwrap_or_else(|| {
            self.tables.push(TableChanges::new(name, Overlay::new(0).into()));
            self.tables.len() - 1
        });
        &mut self.tables[index]
    }
}

impl Import {
    pub(crate) fn is_whole(&self) -> bool {
        self.is_whole
    }

    /// Returns the answer to the chunk. After an error the import cannot go on.
    pub(crate) fn feed(&mut self, chunk: &[u8], file: &mut TrieFile) -> Result<Vec<u8>, Error> {
        let mut bytes = std::mem::take(&mut self.unparsed);
        bytes.extend_from_slice(chunk);
        let (mut rest, mut answer) = (&bytes[..], Vec::new());
        if !self.has_stamp
            && let Some(stamp) = rest.split_off(..Format::BYTES)
        {
            FORMAT.check(stamp, "").map_err(|_| Error::BadTransfer("its format is unknown"))?;
            self.has_stamp = true;
        }
        while self.has_stamp
            && let Some(item) = take_item(&mut rest)?
        {
            if !answer.is_empty() {
                return Err(Error::BadTransfer("it goes on without waiting for an answer"));
            }
            answer = self.accept(item, file)?;
        }
        bytes.drain(..bytes.len() - rest.len());
        self.unparsed = bytes;
        self.write(file)?;
        Ok(answer)
    }

    /// Returns the answer to the item, if it needs one.
    fn accept(&mut self, body: &[u8], file: &mut TrieFile) -> Result<Vec<u8>, Error> {
        let item = postcard::from_bytes(body).ok().filter(|_| !self.is_whole);
        let out_of_place = || Error::BadTransfer("an item is out of place");
        let mut answer = Vec::new();
        match item.ok_or(Error::BadTransfer("an item cannot be decoded"))? {
            Item::Table { name, clears } => {
                let is_new = self.turn_to(name)?;
                if clears || is_new {
                    let cleared = TableChanges {
                        clears: true,
                        ..TableChanges::new(name, Overlay::new(0).into())
                    };
                    *self.unwritten.table(name) = cleared;
                }
            }
            Item::Change(Bytes(key), value) => {
                let value = value.map(|Bytes(value)| value);
                let fits = key.len().max(value.map_or(0, <[u8]>::len)) <= VALUE_BYTES_MAX;
                let name = self.table.as_deref().filter(|_| fits);
                let name =
                    name.ok_or(Error::BadTransfer("a change is too long or has no table"))?;
                self.unwritten.table(name).set(file.shape().hash(key), key, value);
            }
            Item::Compare { name, window, salt, fingerprint } if window.is_well_formed() => {
                answer = self.compare(name, window, salt, fingerprint, file)?;
            }
            Item::Compare { .. } => return Err(out_of_place()),
            Item::Refine(Bytes(fingerprints)) => {
                answer = self.comparison.as_mut().ok_or_else(out_of_place)?.refine(fingerprints)?;
            }
            Item::Replace { equal_sum } => {
                let comparison = self.comparison.take().filter(Comparison::is_settled);
                let (comparison, name) =
                    comparison.zip(self.table.as_deref()).ok_or_else(out_of_place)?;
                if comparison.equal_sum != equal_sum {
                    return Err(Error::BadTransfer("two different spans had the same fingerprint"));
                }
                if !comparison.differing.is_empty() {
                    self.unwritten.table(name).remove(comparison.differing);
                }
            }
            Item::Counts(counts) => self.counts = Some(counts),
            Item::Metadata(Bytes(block)) => self.unwritten.metadata.extend_from_slice(block),
            Item::End(checksum) if checksum == self.checksum.value() => self.finish(file)?,
            Item::End(_) => return Err(Error::BadTransfer("it fails its checksum")),
        }
        self.checksum.update(body);
        Ok(answer)
    }

    /// Returns whether the stream names that table for the first time.
    fn turn_to(&mut self, name: &str) -> Result<bool, Error> {
        if name.len() > NAME_BYTES_MAX || self.named.len() > TABLES_MAX {
            return Err(Error::BadTransfer("it has too many tables, or too long a name"));
        }
        self.table = Some(name.to_owned());
        Ok(self.named.insert(name.to_owned()))
    }

    /// Reads the draft's side of a window, and drops the blocks that turn out to be damaged.
    fn compare(
        &mut self,
        name: &str,
        window: Span,
        salt: u64,
        fingerprint: u32,
        file: &mut TrieFile,
    ) -> Result<Vec<u8>, Error> {
        self.turn_to(name)?;
        self.write(file)?;
        let draft = file.draft().expect("an import has a draft");
        if draft.table_names().all(|known| known != name) {
            self.unwritten.table(name);
        }
        let (path, watch, trie) = (draft.path(), DamageWatch::begin(), Trie::new(draft, name));
        if trie.inspect(&(window.first..=u64::MAX), &mut |_| ControlFlow::Break(())).is_continue()
            && !watch.has_met_damage()
        {
            return Ok(NO_MORE_KEYS.into());
        }
        let (comparison, answer) = Comparison::of_receiver(&trie, window, salt, fingerprint);
        drop(trie);
        let damaged = Vec::from_iter(comparison.damage.iter().map(|damage| damage.span));
        // A block that reaches back into an earlier window was sound then, so its keys were not sent.
        let is_spoilt = damaged.iter().any(|span| span.first < window.first)
            || (damaged.is_empty() && watch.has_met_damage());
        if !damaged.is_empty() {
            self.unwritten.table(name).remove(damaged);
            self.write(file)?;
        }
        if is_spoilt {
            return Err(DiskError::damaged(path, "a block has failed amid an import").into());
        }
        self.comparison = Some(comparison);
        Ok(answer)
    }

    fn write(&mut self, file: &mut TrieFile) -> Result<(), Error> {
        let Unwritten { tables, metadata } = std::mem::take(&mut self.unwritten);
        if tables.is_empty() && metadata.is_empty() {
            return Ok(());
        }
        self.edit(file, |edit| {
            tables.iter().try_for_each(|table| edit.change(table))?;
            edit.append_metadata(&mut &metadata[..])
        })
    }

    fn edit(
        &mut self,
        file: &mut TrieFile,
        change: impl FnOnce(&mut Edit<'_>) -> Result<(), DiskError>,
    ) -> Result<(), Error> {
        let is_first = !std::mem::replace(&mut self.has_written, true);
        file.edit_draft(|edit| {
            if is_first {
                edit.clear_metadata();
            }
            change(edit)
        })
    }

    /// The counts are taken anew, since those of a damaged block that was dropped are unknown.
    fn finish(&mut self, file: &mut TrieFile) -> Result<(), Error> {
        self.write(file)?;
        let named = std::mem::take(&mut self.named);
        self.edit(file, |edit| edit.recount(|name| named.contains(name)))?;
        let draft = file.draft().expect("an import has a draft");
        let is_filled = |keys: &u64| *keys > 0;
        if let Some(counts) = self.counts.take()
            && !counts.into_iter().filter(is_filled).eq(draft.key_counts().filter(is_filled))
        {
            return Err(Error::BadTransfer("its tables do not have the keys that it has counted"));
        }
        self.is_whole = true;
        Ok(())
    }
}

fn take_item<'a>(bytes: &mut &'a [u8]) -> Result<Option<&'a [u8]>, Error> {
    let Some((length, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    let length = u32::from_le_bytes(*length) as usize;
    if length > ITEM_BYTES_MAX {
        return Err(Error::BadTransfer("an item is too long"));
    }
    let Some((item, rest)) = rest.split_at_checked(length) else { return Ok(None) };
    *bytes = rest;
    Ok(Some(item))
}
