//! Where a command has its keys.

use crate::commands::keyword;
use crate::item::Words;
use crate::number::parse_integer;

/// Which of a command's words are keys or channels.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Keys {
    None,
    /// It has none, and concerns them all.
    Whole,
    /// The first and last key among the words, and the step. A negative last counts from the end.
    Range([i8; 3]),
    /// After the word at `at`, which says how many. With `stores`, the first argument is one too.
    Counted {
        at: usize,
        stores: bool,
    },
    /// Every other word after the first argument, which says how many.
    CountedPairs,
    /// The first argument, and the word after STORE or STOREDIST among those from `options` on.
    Radius {
        options: usize,
    },
    /// The first half of what follows STREAMS.
    Streams,
    /// The first argument, and the word after STORE.
    Sort,
    /// Not keys, but channels, for which a user needs rights too: the first argument, or all.
    Channels {
        all: bool,
    },
}

/// Each option of SORT or XREAD, with the words after it.
fn options<'a, 'b>(mut words: &'b [&'a [u8]]) -> impl Iterator<Item = (Vec<u8>, &'b [&'a [u8]])> {
    std::iter::from_fn(move || {
        let name = keyword(words.split_off_first()?).to_vec();
        let after = words;
        let values = match &name[..] {
            b"LIMIT" | b"GROUP" => 2,
            b"BY" | b"GET" | b"STORE" | b"BLOCK" | b"COUNT" => 1,
            _ => 0,
        };
        words = words.get(values..).unwrap_or_default();
        Some((name, after))
    })
}

impl Keys {
    /// The words must be as many as the command needs.
    pub(crate) fn among<'a>(self, words: &[&'a [u8]]) -> Words<'a> {
        match self {
            Self::None | Self::Whole => Words::new(),
            Self::Range(positions) => {
                let [first, last, step] = positions.map(isize::from);
                let end = if last < 0 { words.len() as isize + last } else { last } + 1;
                words[first as usize..end as usize].iter().copied().step_by(step as usize).collect()
            }
            Self::Counted { at, stores } => {
                let counted = words[at + 1..]
                    .iter()
                    .take(parse_integer(words[at]).unwrap_or(0).max(0) as usize);
                words[1..][..stores.into()].iter().chain(counted).copied().collect()
            }
            Self::CountedPairs => words[2..]
                .iter()
                .copied()
                .step_by(2)
                .take(parse_integer(words[1]).unwrap_or(0).max(0) as usize)
                .collect(),
            Self::Radius { options } => {
                let (mut rest, mut destination) = (words[options..].iter(), None);
                while let Some(option) = rest.next() {
                    if matches!(&keyword(option)[..], b"STORE" | b"STOREDIST") {
                        destination = rest.next().or(destination);
                    }
                }
                words[1..2].iter().chain(destination).copied().collect()
            }
            Self::Streams => {
                let rest = options(&words[1..]).find(|it| it.0 == b"STREAMS").unwrap_or_default().1;
                rest[..rest.len() / 2].into()
            }
            Self::Sort => {
                let stores = options(&words[2..]).filter(|it| it.0 == b"STORE");
                words[1..2]
                    .iter()
                    .chain(stores.filter_map(|it| it.1.first()).last())
                    .copied()
                    .collect()
            }
            Self::Channels { all } => words[1..if all { words.len() } else { 2 }].into(),
        }
    }

    /// The first of SORT's options by which it reads other keys, in capitals.
    pub(crate) fn lookup_option(self, words: &[&[u8]]) -> Option<&'static [u8]> {
        let mut options = options(words.get(2..).filter(|_| self == Self::Sort)?);
        options.find_map(|(name, after)| {
            let has_star = after.first().is_some_and(|it| it.contains(&b'*'));
            [&b"BY"[..], b"GET"].into_iter().find(|it| *it == name && has_star)
        })
    }

    /// Whether the command may touch keys that it does not name.
    pub(crate) fn reach_further(self, words: &[&[u8]]) -> bool {
        self == Self::Whole || self.lookup_option(words).is_some()
    }
}

/// Of XREAD or XREADGROUP.
pub(super) fn has_block_option(words: &[&[u8]]) -> bool {
    options(&words[1..]).take_while(|it| it.0 != b"STREAMS").any(|it| it.0 == b"BLOCK")
}
