use std::io;
use std::sync::Arc;

use hedgerow_disk::{Checksum, Format};

use super::{Bytes, FORMAT, Item};
use crate::overlay::Overlay;
use crate::trie::{Image, TableChanges, TrieFile, Update};
use crate::{Error, VALUE_BYTES_MAX};

const ITEM_BYTES_MAX: usize = 2 * VALUE_BYTES_MAX + 64;
const TABLES_MAX: usize = 1024;
const NAME_BYTES_MAX: usize = 1024;

/// The receiving end, which writes each chunk to disk before it takes the next.
pub(crate) struct Import {
    file: TrieFile,
    unparsed: Vec<u8>,
    has_stamp: bool,
    table: Option<String>,
    checksum: Checksum,
    is_whole: bool,
}

impl Import {
    pub(crate) fn new(file: TrieFile) -> Self {
        let (unparsed, has_stamp, table, checksum, is_whole) = Default::default();
        Self { file, unparsed, has_stamp, table, checksum, is_whole }
    }

    /// After an error the import can only be discarded.
    pub(crate) fn feed(&mut self, chunk: &[u8]) -> Result<(), Error> {
        let mut bytes = std::mem::take(&mut self.unparsed);
        bytes.extend_from_slice(chunk);
        let (mut rest, mut tables, mut metadata) = (&bytes[..], Vec::new(), Vec::new());
        if !self.has_stamp
            && let Some(stamp) = rest.split_off(..Format::BYTES)
        {
            FORMAT.check(stamp, "").map_err(|_| Error::BadTransfer("its format is unknown"))?;
            self.has_stamp = true;
        }
        while self.has_stamp
            && let Some(item) = take_item(&mut rest)?
        {
            self.accept(item, &mut tables, &mut metadata)?;
        }
        bytes.drain(..bytes.len() - rest.len());
        self.unparsed = bytes;
        if !(tables.is_empty() && metadata.is_empty()) {
            let metadata = &mut &metadata[..];
            self.file.checkpoint(Update {
                tables: &tables,
                metadata,
                keeps_metadata: true,
                replay_from: 1,
            })?;
        }
        Ok(())
    }

    fn accept(
        &mut self,
        body: &[u8],
        tables: &mut Vec<TableChanges>,
        metadata: &mut Vec<u8>,
    ) -> Result<(), Error> {
        let item = postcard::from_bytes(body).ok().filter(|_| !self.is_whole);
        match item.ok_or(Error::BadTransfer("an item cannot be decoded"))? {
            Item::Table { name, clears } => {
                let known = self.file.image().table_names().count();
                if name.len() > NAME_BYTES_MAX || known.max(tables.len()) > TABLES_MAX {
                    return Err(Error::BadTransfer("it has too many tables, or too long a name"));
                }
                self.table = Some(name.to_owned());
                let changes = changes_to(name, tables);
                if clears {
                    (changes.clears, changes.overlay) = (true, Arc::new(Overlay::new(0)));
                }
            }
            Item::Change(Bytes(key), value) => {
                let value = value.map(|Bytes(value)| value);
                let fits = key.len().max(value.map_or(0, <[u8]>::len)) <= VALUE_BYTES_MAX;
                let name = self.table.as_deref().filter(|_| fits);
                let name =
                    name.ok_or(Error::BadTransfer("a change is too long or has no table"))?;
                let overlay = Arc::get_mut(&mut changes_to(name, tables).overlay);
                let hash = self.file.shape().hash(key);
                overlay.expect("nothing else has it yet").overwrite(hash, (key, value), 0);
            }
            Item::Metadata(Bytes(block)) => metadata.extend_from_slice(block),
            Item::End(checksum) if checksum == self.checksum.value() => self.is_whole = true,
            Item::End(_) => return Err(Error::BadTransfer("it fails its checksum")),
        }
        self.checksum.update(body);
        Ok(())
    }

    pub(crate) fn whole_image(&self) -> Option<&Image> {
        self.is_whole.then(|| self.file.image())
    }

    pub(crate) fn whole_checkpoint(&self) -> Option<Arc<Image>> {
        self.is_whole.then(|| self.file.current())
    }

    /// Deletes what has arrived.
    pub(crate) fn discard(self) -> Result<(), Error> {
        Ok(self.file.discard()?)
    }

    pub(crate) fn finish(mut self, replay_from: u64) -> Result<TrieFile, Error> {
        if !self.is_whole {
            return Err(Error::BadTransfer("it was cut short"));
        }
        let metadata = &mut io::empty();
        match self.file.checkpoint(Update {
            tables: &[],
            metadata,
            keeps_metadata: true,
            replay_from,
        }) {
            Ok(()) => Ok(self.file),
            Err(error) => self.discard().and(Err(error)),
        }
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

fn changes_to<'a>(name: &str, tables: &'a mut Vec<TableChanges>) -> &'a mut TableChanges {
    let index = tables.iter().position(|table| table.name == name).unwrap_or_else(|| {
        let overlay = Arc::new(Overlay::new(0));
        tables.push(TableChanges { name: name.to_owned(), clears: false, overlay });
        tables.len() - 1
    });
    &mut tables[index]
}
