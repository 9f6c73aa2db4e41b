//! Fetching the keys of a pipeline's next items, or of several clients' requests, from memory together.

use crate::commands::Command;
use crate::item::{self, Words};
use crate::keyspace::{Database, Keyspace};
use crate::program;

/// The keys and members of this many items at a time are fetched from memory together.
const PREFETCHED_ITEMS: usize = 32;
const PREFETCHED_KEY_BYTES_MAX: usize = 256;

/// A wrong guess costs only time.
fn likely_member<'a>(words: &[&'a [u8]]) -> Option<&'a [u8]> {
    let at = match words[0].first_chunk()?.map(|letter| letter.to_ascii_lowercase()) {
        [b'z', b'a', b'd'] | [b'z', b'i', b'n'] => 3,
        // HEXPIRE and its kin end with a field, and GEOADD with a member.
        [b'h', b'e', b'x'] | [b'h', b'p', b'e'] | [b'g', b'e', b'o'] => words.len() - 1,
        [b'h' | b'z', ..] | [b's', b'a', b'd'] | [b's', b'r', b'e'] | [b's', b'i', b's'] => 2,
        _ => return None,
    };
    words.get(at).copied()
}

fn starts_like(name: &[u8], start: &[u8; 4]) -> bool {
    name.first_chunk::<4>().is_some_and(|it| it.eq_ignore_ascii_case(start))
}

/// The items that have not been prefetched yet.
pub(super) struct Prefetcher<'a>(&'a [u8]);

impl<'a> Prefetcher<'a> {
    pub(super) fn of(items: &'a [u8]) -> Self {
        Self(items)
    }

    /// Prefetches more if the item before `rest` has not been, unless it is the last.
    #[inline]
    pub(super) fn look_ahead<'d>(&mut self, db: impl FnOnce() -> &'d Database, rest: &[u8]) {
        if rest.len() < self.0.len() && !rest.is_empty() {
            prefetch(db(), &mut self.0);
        }
    }
}

/// Prefetches for the first of `items`, and takes those off.
fn prefetch(db: &Database, items: &mut &[u8]) {
    let (mut words, mut wanted) = (Words::new(), Wanted::new());
    for _ in 0..PREFETCHED_ITEMS {
        if wanted.keys.len() >= 2 * PREFETCHED_ITEMS || !item::take(items, &mut words) {
            break;
        }
        wanted.add(&words);
    }
    wanted.fetch(db);
}

/// What some commands will probably read.
struct Wanted<'a> {
    keys: Vec<&'a [u8]>,
    /// Each pair is a collection's key and the name of one of its members.
    members: Vec<(&'a [u8], &'a [u8])>,
}

impl<'a> Wanted<'a> {
    fn new() -> Self {
        Self { keys: Vec::with_capacity(PREFETCHED_ITEMS), members: Vec::new() }
    }

    #[inline]
    fn add(&mut self, words: &[&'a [u8]]) {
        let is_short = |word: &&[u8]| word.len() <= PREFETCHED_KEY_BYTES_MAX;
        // A channel is no key.
        if starts_like(words[0], b"publ") {
            return;
        }
        let is_script = [b"eval", b"fcal"].iter().any(|it| starts_like(words[0], it));
        let first_key = if is_script { 3 } else { 1 };
        let Some(key) = words.get(first_key).copied().filter(is_short) else { return };
        self.members.extend(likely_member(words).filter(is_short).map(|name| (key, name)));
        // Short commands are too common to look up twice, and mostly have one key.
        match (6..2 * PREFETCHED_ITEMS).contains(&words.len()).then(|| Command::resolve(words)) {
            Some(Ok(command)) => {
                self.keys.extend(command.keys.among(words).into_iter().filter(is_short))
            }
            _ => self.keys.push(key),
        }
    }

    fn fetch(self, db: &Database) {
        db.prefetch(self.keys);
        db.prefetch_members(&self.members);
    }
}

impl Keyspace {
    /// Prefetches for the first command in each of `requests`. Most clients send one at a time, to one database.
    pub fn prefetch(&self, requests: &[&[u8]]) {
        let (mut words, mut wanted, mut db) = (Words::new(), Wanted::new(), None);
        for mut program in requests.iter().copied().filter_map(program::open) {
            let is_same_db = *db.get_or_insert(program.caller.db) == program.caller.db;
            if is_same_db && item::take(&mut program.items, &mut words) {
                wanted.add(&words);
            }
        }
        if let Some(db) = db {
            wanted.fetch(self.db(db));
        }
    }
}
