//! Moving blocks from the end of the file into its holes, with no change to what they hold.

use hedgerow_disk::DiskError;

use super::format::{Kind, Pointer, hash_in, record_in, slot};
use super::{Edit, Span};

/// How far a pass over all tables has come.
#[derive(Clone, Default)]
pub(super) struct Cursor {
    table: String,
    hash: u64,
}

/// One step of that pass.
struct Relocation<'a, 'b> {
    edit: &'a mut Edit<'b>,
    ceiling: u64,
    /// How much more it may read or write.
    bytes_left: u64,
    /// The hash that it starts from.
    from: u64,
    /// The first hash that it has left for the next step.
    rest: Option<u64>,
}

impl Edit<'_> {
    /// Moves blocks that end beyond `ceiling`, for about `step_bytes` of work. Returns where to go on, if anywhere.
    pub(super) fn relocate(
        &mut self,
        from: Cursor,
        ceiling: u64,
        step_bytes: u64,
    ) -> Result<Option<Cursor>, DiskError> {
        let image = self.image;
        let mut step =
            Relocation { edit: self, ceiling, bytes_left: step_bytes, from: 0, rest: None };
        for (name, root) in image.catalogue.tables.range(from.table.clone()..) {
            step.from = if *name == from.table { from.hash } else { 0 };
            let block = step.move_below(root.block, Span::ALL)?;
            step.edit.catalogue.tables.entry(name.clone()).or_default().block = block;
            if let Some(hash) = step.rest {
                return Ok(Some(Cursor { table: name.clone(), hash }));
            }
        }
        let metadata = image.catalogue.metadata.iter().map(|&block| step.move_data(block));
        step.edit.catalogue.metadata = metadata.collect::<Result<_, _>>()?;
        Ok(None)
    }
}

/// Damaged blocks stay where they are, until they are repaired.
impl Relocation<'_, '_> {
    fn is_beyond(&self, block: Pointer) -> bool {
        block.bytes().end > self.ceiling
    }

    fn rewrite(&mut self, old: Pointer, bytes: &[u8], kind: Kind) -> Result<Pointer, DiskError> {
        self.bytes_left = self.bytes_left.saturating_sub(bytes.len() as u64);
        self.edit.replaced.blocks.push(old);
        self.edit.staging.add(&[bytes], kind)
    }

    fn move_data(&mut self, block: Pointer) -> Result<Pointer, DiskError> {
        let image = self.edit.image;
        match self.is_beyond(block).then(|| image.block(block)) {
            Some(Ok(bytes)) => self.rewrite(block, bytes, Kind::Data),
            _ => Ok(block),
        }
    }

    /// Returns what takes the place of `top`.
    fn move_below(
        &mut self,
        top: Option<Pointer>,
        span: Span,
    ) -> Result<Option<Pointer>, DiskError> {
        let image = self.edit.image;
        let Some(block) = top.filter(|_| span.last() >= self.from) else { return Ok(top) };
        if self.bytes_left == 0 {
            self.rest.get_or_insert(span.first);
            return Ok(top);
        }
        let Ok(old) = image.block(block) else { return Ok(top) };
        let mut new = Vec::with_capacity(old.len());
        if block.is_node {
            for (digit, child) in old.as_chunks().0.iter().map(Pointer::decode).enumerate() {
                let part = span.part(image.shape().digit_bits, digit);
                new.extend(Pointer::encode(self.move_below(child, part)?));
            }
        } else {
            self.bytes_left = self.bytes_left.saturating_sub(old.len() as u64);
            for stored in old.as_chunks().0 {
                new.extend(slot(hash_in(stored), self.move_data(record_in(stored))?));
            }
        }
        if new == old && !self.is_beyond(block) {
            return Ok(top);
        }
        self.rewrite(block, &new, if block.is_node { Kind::Node } else { Kind::Bucket }).map(Some)
    }
}
