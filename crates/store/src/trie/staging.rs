//! Gathers a checkpoint's small, scattered blocks into few large writes.

use std::ops::Range;

use hedgerow_disk::{BLOCK_BYTES, DiskError, File};

use super::format::{Kind, Pointer, checksum};
use super::space::Space;

const STAGED_BYTES_MAX: usize = 4 << 20;
const SPAN_BYTES_MAX: u64 = 256 << 10;

/// A checkpoint syncs after writing this much, so that a log's syncs never queue behind it all.
const SYNC_STEP_BYTES: u64 = 1 << 20;

/// A large file grows by whole, aligned huge pages. Linux then caches and maps it in such pages,
/// which makes both reading and rewriting it cheaper.
const HUGE_PAGE_BYTES: u64 = 2 << 20;
const LARGE_FILE_BYTES: u64 = 8 * HUGE_PAGE_BYTES;

/// The size for a file whose blocks end at `end`.
pub(super) fn file_size_for(end: u64) -> u64 {
    end.next_multiple_of(if end > LARGE_FILE_BYTES { HUGE_PAGE_BYTES } else { BLOCK_BYTES as u64 })
}

/// The blocks that have a place and are not written yet.
pub(super) struct Staging<'a> {
    file: &'a mut dyn File,
    space: &'a mut Space,
    bytes: Vec<u8>,
    /// Where each range of `bytes` belongs. The index is listed apart, since each list is then nearly in order.
    blocks: Vec<(u64, Range<usize>)>,
    index_blocks: Vec<(u64, Range<usize>)>,
    unsynced_bytes: u64,
    /// Every block so far, to be freed again if the checkpoint fails.
    pub(super) written: Vec<Pointer>,
}

impl<'a> Staging<'a> {
    pub(super) fn new(file: &'a mut dyn File, space: &'a mut Space) -> Self {
        space.begin_checkpoint();
        let (bytes, blocks, index_blocks, unsynced_bytes, written) = Default::default();
        Self { file, space, bytes, blocks, index_blocks, unsynced_bytes, written }
    }

    /// Finds a place for the block that `parts` make up.
    pub(super) fn add(&mut self, parts: &[&[u8]], kind: Kind) -> Result<Pointer, DiskError> {
        let start = self.bytes.len();
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        let block = &self.bytes[start..];
        let (offset, is_node) = (self.space.allocate(block.len(), kind), kind == Kind::Node);
        let pointer =
            Pointer { offset, len: block.len() as u32, is_node, checksum: checksum(block) };
        self.written.push(pointer);
        let blocks = if kind.is_index() { &mut self.index_blocks } else { &mut self.blocks };
        blocks.push((offset, start..self.bytes.len()));
        if self.bytes.len() >= STAGED_BYTES_MAX {
            self.flush()?;
        }
        Ok(pointer)
    }

    /// Blocks less than a page apart go in one write, with what lies between them written back as
    /// it was. The page cache would write those bytes again in any case.
    pub(super) fn flush(&mut self) -> Result<(), DiskError> {
        self.blocks.append(&mut self.index_blocks);
        self.blocks.sort_by_key(|&(offset, _)| offset);
        let end_of = |(offset, range): &(u64, Range<usize>)| offset + range.len() as u64;
        let are_near = |a: &(u64, Range<usize>), b: &(u64, Range<usize>)| {
            b.0 - end_of(a) < BLOCK_BYTES as u64
                && a.0 / SPAN_BYTES_MAX == end_of(b) / SPAN_BYTES_MAX
        };
        let needed = self.blocks.last().map_or(0, end_of);
        let (mut span, size) = (Vec::new(), grow(self.file, needed)?);
        for blocks in self.blocks.chunk_by(are_near) {
            let (start, end) = (blocks[0].0, end_of(&blocks[blocks.len() - 1]));
            let write = |file: &mut dyn File, span: &mut Vec<u8>| {
                if let [(_, alone)] = blocks {
                    return file.write_at(start, &self.bytes[alone.clone()]);
                }
                span.resize((end - start) as usize, 0);
                let (old, new) = span.split_at_mut(end.min(size).saturating_sub(start) as usize);
                file.read_at(start.min(size), old)?;
                new.fill(0);
                for (offset, range) in blocks {
                    span[(offset - start) as usize..][..range.len()]
                        .copy_from_slice(&self.bytes[range.clone()]);
                }
                file.write_at(start, span)
            };
            match write(self.file, &mut span) {
                Err(_) if erase_unreadable(self.file, start.min(size)..end.min(size))? => {
                    write(self.file, &mut span)?
                }
                outcome => outcome?,
            }
            self.unsynced_bytes += (end - start).max(BLOCK_BYTES as u64);
            if self.unsynced_bytes >= SYNC_STEP_BYTES {
                self.unsynced_bytes = 0;
                self.file.sync()?;
            }
        }
        self.blocks.clear();
        self.bytes.clear();
        Ok(())
    }
}

/// Writes zeros over the pages around `bytes` that cannot be read, and returns whether there were any. Writing a
/// part of such a page fails, and writing all of it has the disk replace the sector.
fn erase_unreadable(file: &mut dyn File, bytes: Range<u64>) -> Result<bool, DiskError> {
    let (page_bytes, size, mut has_erased) = (BLOCK_BYTES as u64, file.size()?, false);
    for start in (bytes.start / page_bytes * page_bytes..bytes.end).step_by(BLOCK_BYTES) {
        let len = page_bytes.min(size - start) as usize;
        if file.read_at(start, &mut [0; BLOCK_BYTES][..len]).is_err() {
            file.write_at(start, &[0; BLOCK_BYTES][..len])?;
            has_erased = true;
        }
    }
    Ok(has_erased)
}

/// Makes a large file at least `needed` bytes long. Returns the file's size.
fn grow(file: &mut dyn File, needed: u64) -> Result<u64, DiskError> {
    let mut size = file.size()?;
    while (LARGE_FILE_BYTES..needed).contains(&size) {
        let step = HUGE_PAGE_BYTES - size % HUGE_PAGE_BYTES;
        file.write_at(size, &vec![0; step as usize])?;
        size += step;
    }
    Ok(size)
}
