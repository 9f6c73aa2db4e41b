//! The file of bbolt, the B+tree in which etcd keeps its data. It is read and written here a page at a time, which the
//! crates for it do not do: they map the file, and trust it.
//!
//! ```text
//! page:    id u64 | kind u16 | count u16 | further pages u32 | element... | keys and values
//! branch:  where its key is u32 | key's length u32 | child's id u64
//! leaf:    flags u32 | where its key is u32 | key's length u32 | value's length u32
//! meta:    magic u32 | version u32 | page's size u32 | 0 u32 | root u64 | 0 u64 | free list u64 | pages u64 |
//!          transaction u64 | FNV-1a of all that u64                                   least significant byte first
//! ```
//!
//! The first two pages are metas, of which the later counts. The root's values are *buckets*, each a tree of its own.

use std::io::{self, Read, Seek, SeekFrom, Write};

use super::FileError;

const MAGIC: u32 = 0xed0c_daed;
const VERSION: u32 = 2;
const PAGE_BYTES: usize = 4096;

/// Of a page's header, of an element, and of a bucket's header.
const HEADER_BYTES: usize = 16;
const SUMMED_META_BYTES: usize = 56;

const BRANCH: u16 = 0x01;
const LEAF: u16 = 0x02;
const META: u16 = 0x04;
const FREE_LIST: u16 = 0x10;

/// The flag of a leaf's element whose value is a bucket.
const IS_BUCKET: u32 = 1;

/// The two metas and the free list come before it.
const FIRST_TREE_PAGE: u64 = 3;

/// So many of etcd's revisions fit on a branch's page.
const CHILDREN: usize = 120;
const DEPTH_MAX: usize = 64;

type PageId = u64;

fn fnv(bytes: &[u8]) -> u64 {
    bytes.iter().fold(0xcbf2_9ce4_8422_2325, |hash, &byte| {
        (hash ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3)
    })
}

/// The number of `width` bytes that starts `at` that place, if `bytes` reach so far.
fn number(bytes: &[u8], at: usize, width: usize) -> Option<u64> {
    Some(bytes.get(at..)?.get(..width)?.iter().rfold(0, |high, &low| high << 8 | u64::from(low)))
}

/// Whether a file that starts so is one of bbolt's.
pub fn is_file(start: &[u8]) -> bool {
    number(start, HEADER_BYTES, 4) == Some(MAGIC.into())
}

/// What a meta page says.
#[derive(Clone, Copy)]
pub(super) struct Meta {
    page_bytes: u64,
    root: PageId,
    pages: u64,
    transaction: u64,
}

impl Meta {
    fn decode(page: &[u8]) -> Option<Self> {
        let meta = page.get(HEADER_BYTES..).filter(|_| is_file(page))?;
        let is_sound = number(meta, SUMMED_META_BYTES, 8)? == fnv(&meta[..SUMMED_META_BYTES]);
        is_sound.then_some(Self {
            page_bytes: number(meta, 8, 4).filter(|it| (512..=1 << 20).contains(it))?,
            root: number(meta, 16, 8)?,
            pages: number(meta, 40, 8)?,
            transaction: number(meta, 48, 8)?,
        })
    }

    fn encode(self) -> Vec<u8> {
        let mut meta = [MAGIC, VERSION, self.page_bytes as u32, 0].map(u32::to_le_bytes).concat();
        meta.extend(
            [self.root, 0, FIRST_TREE_PAGE - 1, self.pages, self.transaction]
                .map(u64::to_le_bytes)
                .concat(),
        );
        meta.extend(fnv(&meta).to_le_bytes());
        meta
    }
}

/// A key of a bucket with its value.
#[derive(Clone, Copy)]
pub(super) struct Pair<'a> {
    pub(super) key: &'a [u8],
    pub(super) value: &'a [u8],
    /// Where the value is in the file.
    pub(super) offset: u64,
}

type Take<'t> = &'t mut dyn FnMut(Pair<'_>) -> Result<(), FileError>;

/// Reads a file that nobody vouches for.
pub(super) struct Reader<R> {
    input: R,
    meta: Meta,
    /// How many more pages the present walk may read. Pages that lead back to each other would keep it for ever.
    pages_left: u64,
}

pub(super) fn read_at(
    input: &mut (impl Read + Seek),
    offset: u64,
    length: usize,
) -> Result<Vec<u8>, FileError> {
    let mut bytes = vec![0; length];
    let read = input.seek(SeekFrom::Start(offset)).and_then(|_| input.read_exact(&mut bytes));
    read.map(|()| bytes).map_err(|cause| match cause.kind() {
        io::ErrorKind::UnexpectedEof => FileError::at(offset, "it is cut short"),
        _ => FileError::at(offset, cause),
    })
}

impl<R: Read + Seek> Reader<R> {
    pub(super) fn open(mut input: R, size: u64) -> Result<Self, FileError> {
        let mut read_meta =
            |offset| read_at(&mut input, offset, HEADER_BYTES + SUMMED_META_BYTES + 8);
        let start = read_meta(0)?;
        if let Some(version) =
            number(&start, HEADER_BYTES + 4, 4).filter(|&it| it != VERSION.into())
        {
            return Err(FileError::at(
                0,
                format!("it has version {version} of bbolt's format, and not {VERSION}"),
            ));
        }
        let first = Meta::decode(&start);
        let second = Meta::decode(&read_meta(first.map_or(PAGE_BYTES as u64, |it| it.page_bytes))?);
        // If the damaged one was the later, the other would pass old data off as the latest.
        let (first, second) = first
            .zip(second)
            .ok_or_else(|| FileError::at(0, "one of its first two pages is damaged"))?;
        let meta = if first.transaction > second.transaction { first } else { second };
        match meta.pages.saturating_mul(meta.page_bytes) {
            needed if needed > size => {
                Err(FileError::at(size, format!("it is cut short of {needed} bytes")))
            }
            _ => Ok(Self { input, meta, pages_left: 0 }),
        }
    }

    pub(super) fn read(&mut self, offset: u64, length: usize) -> Result<Vec<u8>, FileError> {
        read_at(&mut self.input, offset, length)
    }

    /// Hands `take` the pairs of one bucket, in order.
    pub(super) fn bucket(&mut self, name: &str, take: Take<'_>) -> Result<(), FileError> {
        let mut found = None;
        self.pages_left = self.meta.pages;
        self.walk(self.meta.root, 0, &mut |pair| {
            found = (pair.key == name.as_bytes())
                .then(|| (pair.value.to_vec(), pair.offset))
                .or(found.take());
            Ok(())
        })?;
        let lacks_it = || {
            FileError::at(0, format!("it is damaged or not etcd's, since it has no bucket {name}"))
        };
        let (bucket, offset) = found.ok_or_else(lacks_it)?;
        match (number(&bucket, 0, 8), bucket.get(HEADER_BYTES..)) {
            // A small bucket has its only page within itself.
            (Some(0), Some(page)) => self.visit(page, offset + HEADER_BYTES as u64, 0, take),
            (Some(root), Some(_)) => self.walk(root, 0, take),
            _ => Err(FileError::damaged(offset)),
        }
    }

    fn walk(&mut self, id: PageId, depth: usize, take: Take<'_>) -> Result<(), FileError> {
        let (page_bytes, offset) = (self.meta.page_bytes, id.saturating_mul(self.meta.page_bytes));
        let mut page = self.read(offset, page_bytes as usize)?;
        let further = number(&page, 12, 4).unwrap_or(0);
        if number(&page, 0, 8) != Some(id) || further >= self.pages_left || depth > DEPTH_MAX {
            return Err(FileError::damaged(offset));
        }
        self.pages_left -= 1 + further;
        page.extend(self.read(offset + page_bytes, (further * page_bytes) as usize)?);
        self.visit(&page, offset, depth, take)
    }

    fn visit(
        &mut self,
        page: &[u8],
        offset: u64,
        depth: usize,
        take: Take<'_>,
    ) -> Result<(), FileError> {
        let field = |at, width| number(page, at, width).ok_or_else(|| FileError::damaged(offset));
        let kind = field(8, 2)? as u16;
        if ![BRANCH, LEAF].contains(&kind) {
            return Err(FileError::damaged(offset));
        }
        let mut previous_end = 0;
        for element in (1..=field(10, 2)? as usize).map(|index| index * HEADER_BYTES) {
            if kind == BRANCH {
                self.walk(field(element + 8, 8)?, depth + 1, take)?;
                continue;
            }
            let key_start = element + field(element + 4, 4)? as usize;
            let value_start = key_start + field(element + 8, 4)? as usize;
            let value = page.get(value_start..value_start + field(element + 12, 4)? as usize);
            // Elements that shared their bytes could stand for far more than the file has.
            let value = value
                .filter(|_| key_start >= previous_end)
                .ok_or_else(|| FileError::damaged(offset))?;
            previous_end = value_start + value.len();
            take(Pair {
                key: &page[key_start..value_start],
                value,
                offset: offset + value_start as u64,
            })?;
        }
        Ok(())
    }
}

/// Writes pages in the order of their ids.
pub(super) struct Writer<'a> {
    output: &'a mut dyn Write,
    next_id: PageId,
    buckets: Tree,
}

/// A branch's child.
struct Child {
    first_key: Vec<u8>,
    id: PageId,
}

/// The pages of a tree that have yet to be written. Its keys must come in order.
#[derive(Default)]
struct Tree {
    leaf: Vec<[Vec<u8>; 2]>,
    leaf_bytes: usize,
    leaf_flags: u32,
    /// From the lowest level up.
    branches: Vec<Vec<Child>>,
}

/// Takes the next key of a bucket, and its value.
pub(super) type Put<'p> = &'p mut dyn FnMut(&[u8], Vec<u8>) -> io::Result<()>;

impl<'a> Writer<'a> {
    /// The first pages say where the last is. So a file is written twice: to nowhere and with no `meta`, and then with
    /// the one that this has ended with.
    pub(super) fn begin(output: &'a mut dyn Write, meta: Option<Meta>) -> io::Result<Self> {
        let mut writer =
            Self { output, next_id: 0, buckets: Tree { leaf_flags: IS_BUCKET, ..Tree::default() } };
        for transaction in [0, 1] {
            writer.page(
                META,
                0,
                &meta.map(|meta| Meta { transaction, ..meta }.encode()).unwrap_or_default(),
            )?;
        }
        writer.page(FREE_LIST, 0, &[]).map(|_| writer)
    }

    /// Buckets must come in the order of their names.
    pub(super) fn bucket(
        &mut self,
        name: &str,
        fill: impl FnOnce(Put<'_>) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut tree = Tree::default();
        fill(&mut |key, value| tree.put(key, value, self))?;
        let (root, mut buckets) = (tree.finish(self)?, std::mem::take(&mut self.buckets));
        buckets.put(name.as_bytes(), [root, 0].map(u64::to_le_bytes).concat(), self)?;
        self.buckets = buckets;
        Ok(())
    }

    pub(super) fn finish(mut self) -> io::Result<Meta> {
        let root = std::mem::take(&mut self.buckets).finish(&mut self)?;
        Ok(Meta { page_bytes: PAGE_BYTES as u64, root, pages: self.next_id, transaction: 0 })
    }

    fn page(&mut self, kind: u16, count: usize, body: &[u8]) -> io::Result<PageId> {
        let (id, pages) = (self.next_id, (HEADER_BYTES + body.len()).div_ceil(PAGE_BYTES));
        let (count, further) = ((count as u16).to_le_bytes(), (pages as u32 - 1).to_le_bytes());
        let mut page =
            [&id.to_le_bytes()[..], &kind.to_le_bytes(), &count, &further, body].concat();
        page.resize(pages * PAGE_BYTES, 0);
        self.next_id += pages as u64;
        self.output.write_all(&page).map(|()| id)
    }
}

impl Tree {
    fn put(&mut self, key: &[u8], value: Vec<u8>, writer: &mut Writer<'_>) -> io::Result<()> {
        let bytes = HEADER_BYTES + key.len() + value.len();
        if !self.leaf.is_empty() && HEADER_BYTES + self.leaf_bytes + bytes > PAGE_BYTES {
            self.write_leaf(writer)?;
        }
        self.leaf.push([key.into(), value]);
        self.leaf_bytes += bytes;
        Ok(())
    }

    fn write_leaf(&mut self, writer: &mut Writer<'_>) -> io::Result<()> {
        let (pairs, mut elements, mut data) =
            (std::mem::take(&mut self.leaf), Vec::new(), Vec::new());
        for (index, [key, value]) in pairs.iter().enumerate() {
            let distance = (pairs.len() - index) * HEADER_BYTES + data.len();
            let fields = [self.leaf_flags, distance as u32, key.len() as u32, value.len() as u32];
            elements.extend(fields.map(u32::to_le_bytes).as_flattened());
            data.extend_from_slice(key);
            data.extend_from_slice(value);
        }
        self.leaf_bytes = 0;
        let id = writer.page(LEAF, pairs.len(), &[elements, data].concat())?;
        let first_key = pairs.into_iter().next().map(|[key, _]| key).unwrap_or_default();
        self.add_child(0, Child { first_key, id }, writer)
    }

    fn add_child(&mut self, level: usize, child: Child, writer: &mut Writer<'_>) -> io::Result<()> {
        self.branches.resize_with(self.branches.len().max(level + 1), Vec::new);
        self.branches[level].push(child);
        // bbolt panics on a branch with one child, so two are kept back for the last.
        if self.branches[level].len() == CHILDREN + 2 {
            self.write_branch(level, CHILDREN, writer)
        } else {
            Ok(())
        }
    }

    fn write_branch(
        &mut self,
        level: usize,
        count: usize,
        writer: &mut Writer<'_>,
    ) -> io::Result<()> {
        let mut children = Vec::from_iter(self.branches[level].drain(..count));
        let (mut elements, mut keys) = (Vec::new(), Vec::new());
        for (index, Child { first_key, id }) in children.iter().enumerate() {
            let distance = (count - index) * HEADER_BYTES + keys.len();
            elements.extend(
                [distance as u32, first_key.len() as u32].map(u32::to_le_bytes).as_flattened(),
            );
            elements.extend(id.to_le_bytes());
            keys.extend_from_slice(first_key);
        }
        let id = writer.page(BRANCH, count, &[elements, keys].concat())?;
        self.add_child(level + 1, Child { id, ..children.swap_remove(0) }, writer)
    }

    /// Returns its root.
    fn finish(mut self, writer: &mut Writer<'_>) -> io::Result<PageId> {
        self.write_leaf(writer)?;
        let mut level = 0;
        while let count @ 2.. = self.branches[level].len() {
            self.write_branch(level, count, writer)?;
            level += 1;
        }
        Ok(self.branches[level][0].id)
    }
}
