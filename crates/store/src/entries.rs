//! A list that one thread appends to while others read it. Nothing in it ever moves.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use crate::prefetch::prefetch;

/// Items are allocated this many at a time, so that a short list takes little memory.
const CHUNK_ITEMS: usize = 256;

type Places<T> = Box<[OnceLock<T>]>;

fn places<T>(count: usize) -> Places<T> {
    (0..count).map(|_| OnceLock::new()).collect()
}

/// An append-only list, in chunks that are never moved.
pub(crate) struct Entries<T> {
    /// Each has twice the chunks of the one before.
    shelves: [OnceLock<Places<Places<T>>>; 25],
    len: AtomicU32,
}

/// An item's shelf, its chunk on that, and its place in that.
fn locate(number: u32) -> (usize, usize, usize) {
    let chunk = number as usize / CHUNK_ITEMS + 1;
    (chunk.ilog2() as usize, chunk - (1 << chunk.ilog2()), number as usize % CHUNK_ITEMS)
}

impl<T> Default for Entries<T> {
    fn default() -> Self {
        Self { shelves: Default::default(), len: AtomicU32::new(0) }
    }
}

impl<T> Entries<T> {
    /// Only for the writer.
    pub(crate) fn len(&self) -> usize {
        self.len.load(Relaxed) as usize
    }

    /// Returns the item's number.
    pub(crate) fn push(&self, item: T) -> u32 {
        let number = self.len.load(Relaxed);
        let (shelf, chunk, at) = locate(number);
        let chunk = &self.shelves[shelf].get_or_init(|| places(1 << shelf))[chunk];
        let was_free = chunk.get_or_init(|| places(CHUNK_ITEMS))[at].set(item).is_ok();
        assert!(was_free, "there is one writer");
        self.len.store(number + 1, Relaxed);
        number
    }

    /// As [`push`](Self::push). With no readers it needs no atomic operation, which would wait for all earlier stores.
    #[inline]
    pub(crate) fn push_alone(&mut self, item: T) -> u32 {
        let number = *self.len.get_mut();
        match self.place_mut(number) {
            Some(place) => *place = item.into(),
            None => return self.push(item),
        }
        *self.len.get_mut() += 1;
        number
    }

    #[inline]
    fn place_mut(&mut self, number: u32) -> Option<&mut OnceLock<T>> {
        let (shelf, chunk, at) = locate(number);
        Some(&mut self.shelves[shelf].get_mut()?[chunk].get_mut()?[at])
    }

    #[inline]
    pub(crate) fn place(&self, number: u32) -> Option<&OnceLock<T>> {
        let (shelf, chunk, at) = locate(number);
        Some(&self.shelves[shelf].get()?[chunk].get()?[at])
    }

    pub(crate) fn prefetch(&self, number: u32) {
        self.place(number).into_iter().for_each(prefetch);
    }

    #[inline]
    pub(crate) fn get(&self, number: u32) -> &T {
        self.place(number).and_then(OnceLock::get).expect("an item is in place before its number")
    }

    #[inline]
    pub(crate) fn get_mut(&mut self, number: u32) -> &mut T {
        let item = self.place_mut(number).and_then(OnceLock::get_mut);
        item.expect("an item is in place before its number")
    }
}
