//! Gathers a checkpoint's small, scattered blocks into few large writes.

use std::ops::Range;

use hedgerow_disk::{BLOCK_BYTES, DiskError, File};

use super::format::{Pointer, checksum};
use super::space::Space;

const STAGED_BYTES_MAX: usize = 4 << 20;
const SPAN_BYTES_MAX: u64 = 256 << 10;

pub(super) struct Staging<'a> {
    file: &'a mut dyn File,
    space: &'a mut Space,
    bytes: Vec<u8>,
    /// Where each range of `bytes` belongs.
    blocks: Vec<(u64, Range<usize>)>,
    /// Every block so far, to be freed again if the checkpoint fails.
    pub(super) written: Vec<Pointer>,
}

impl<'a> Staging<'a> {
    pub(super) fn new(file: &'a mut dyn File, space: &'a mut Space) -> Self {
        space.begin_checkpoint();
        Self { file, space, bytes: Vec::new(), blocks: Vec::new(), written: Vec::new() }
    }

    /// Finds a place for the block that `parts` make up.
    pub(super) fn add(&mut self, parts: &[&[u8]], is_node: bool) -> Result<Pointer, DiskError> {
        let start = self.bytes.len();
        parts.iter().for_each(|part| self.bytes.extend_from_slice(part));
        let block = &self.bytes[start..];
        let offset = self.space.allocate(block.len());
        let pointer =
            Pointer { offset, len: block.len() as u32, is_node, checksum: checksum(block) };
        self.written.push(pointer);
        self.blocks.push((offset, start..self.bytes.len()));
        if self.bytes.len() >= STAGED_BYTES_MAX {
            self.flush()?;
        }
        Ok(pointer)
    }

    /// Blocks less than a page apart go in one write, with what lies between them written back as
    /// it was. The page cache would write those bytes again in any case.
    pub(super) fn flush(&mut self) -> Result<(), DiskError> {
        self.blocks.sort_by_key(|&(offset, _)| offset);
        let end_of = |(offset, range): &(u64, Range<usize>)| offset + range.len() as u64;
        let are_near = |a: &(u64, Range<usize>), b: &(u64, Range<usize>)| {
            b.0 - end_of(a) < BLOCK_BYTES as u64
                && a.0 / SPAN_BYTES_MAX == end_of(b) / SPAN_BYTES_MAX
        };
        let (mut span, size) = (Vec::new(), self.file.size()?);
        for blocks in self.blocks.chunk_by(are_near) {
            let (start, end) = (blocks[0].0, end_of(&blocks[blocks.len() - 1]));
            if let [(_, alone)] = blocks {
                self.file.write_at(start, &self.bytes[alone.clone()])?;
                continue;
            }
            span.clear();
            span.resize((end - start) as usize, 0);
            self.file.read_at(
                start.min(size),
                &mut span[..end.min(size).saturating_sub(start) as usize],
            )?;
            for (offset, range) in blocks {
                span[(offset - start) as usize..][..range.len()]
                    .copy_from_slice(&self.bytes[range.clone()]);
            }
            self.file.write_at(start, &span)?;
        }
        self.blocks.clear();
        self.bytes.clear();
        Ok(())
    }
}
