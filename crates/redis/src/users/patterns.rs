//! The keys or the channels of one selector.

use serde::{Deserialize, Serialize};

use crate::budget::{Budget, cost};
use crate::commands::KeyAccess;
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::migration::follows_valkey;

const SPECIAL_BYTES: &[u8] = b"*?[\\";

/// What trying one pattern takes, beyond its bytes.
const STEPS_PER_PATTERN: usize = 2;

/// One pattern, and what may be done with the names that match it. A channel's allows everything.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(super) struct Pattern {
    #[serde(with = "serde_bytes")]
    pub(super) text: Vec<u8>,
    pub(super) access: KeyAccess,
    /// Most patterns match just the names that start with some bytes, which is far quicker to check.
    #[serde(with = "serde_bytes")]
    pub(super) prefix: Option<Vec<u8>>,
}

/// Under version 1 rights were checked for free.
pub(super) fn charge(budget: &Budget, steps: usize) -> Outcome {
    if follows_valkey(budget.version()) { budget.spend(steps) } else { Ok(()) }
}

/// The bytes that `pattern` has before its last star, if all of them stand for themselves.
fn prefix_of(mut pattern: &[u8]) -> Option<Vec<u8>> {
    let mut prefix = Vec::new();
    loop {
        pattern = match pattern {
            [b'*'] => return Some(prefix),
            [byte, rest @ ..] if !SPECIAL_BYTES.contains(byte) => {
                prefix.push(*byte);
                rest
            }
            [b'\\', byte, rest @ ..] => {
                prefix.push(*byte);
                rest
            }
            _ => return None,
        }
    }
}

impl Pattern {
    pub(super) fn new(text: &[u8], access: KeyAccess) -> Self {
        Self { text: text.into(), access, prefix: prefix_of(text) }
    }

    pub(super) fn of_prefix(prefix: &[u8]) -> Self {
        let escape = |byte: &u8| SPECIAL_BYTES.contains(byte).then_some(b'\\');
        let escaped = prefix.iter().flat_map(|byte| escape(byte).into_iter().chain([*byte]));
        Self::new(&Vec::from_iter(escaped.chain([b'*'])), KeyAccess::ALL)
    }

    fn matches(&self, name: &[u8], budget: &Budget) -> Result<bool, CommandError> {
        charge(budget, STEPS_PER_PATTERN + self.text.len() / cost::BYTES_PER_STEP)?;
        match &self.prefix {
            Some(prefix) => Ok(name.starts_with(prefix)),
            None => glob::matches((&self.text, name), 0, budget),
        }
    }

    fn matches_all_under(&self, prefix: &[u8]) -> bool {
        self.prefix.as_ref().is_some_and(|own| prefix.starts_with(own))
    }

    /// Whether it plainly matches all that `pattern` does.
    fn includes(&self, pattern: &[u8]) -> bool {
        let is_within = |own: &Vec<u8>| {
            pattern.starts_with(own) && !own.iter().any(|byte| SPECIAL_BYTES.contains(byte))
        };
        self.prefix.as_ref().is_some_and(is_within)
    }
}

/// A name is allowed if one of the patterns grants all the access that it needs.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct Patterns {
    /// Whether the list is the lone `*`, after which rules may add no other.
    pub(super) is_all: bool,
    pub(super) list: Vec<Pattern>,
}

impl Patterns {
    pub(super) fn all() -> Self {
        Self { is_all: true, list: vec![Pattern::new(b"*", KeyAccess::ALL)] }
    }

    pub(super) fn add(&mut self, text: &[u8], access: KeyAccess) {
        match self.list.iter_mut().find(|pattern| pattern.text == text) {
            Some(pattern) => pattern.access = pattern.access.with(access),
            None => self.list.push(Pattern::new(text, access)),
        }
    }

    fn granting(&self, access: KeyAccess) -> impl Iterator<Item = &Pattern> {
        self.list.iter().filter(move |pattern| pattern.access.includes(access))
    }

    pub(super) fn allow(
        &self,
        name: &[u8],
        access: KeyAccess,
        budget: &Budget,
    ) -> Result<bool, CommandError> {
        for pattern in self.granting(access) {
            if pattern.matches(name, budget)? {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Whether every name that `pattern` matches is allowed, as PSUBSCRIBE needs.
    pub(super) fn allow_pattern(
        &self,
        pattern: &[u8],
        budget: &Budget,
    ) -> Result<bool, CommandError> {
        charge(budget, self.list.len() * cost::CUT)?;
        let is_named = |own: &Pattern| own.text == pattern && follows_valkey(budget.version());
        Ok(self.list.iter().any(|own| is_named(own) || own.includes(pattern)))
    }

    pub(super) fn may_read(&self, key: &[u8], budget: &Budget) -> Result<bool, CommandError> {
        self.allow(key, KeyAccess::READ, budget)
    }

    pub(super) fn may_read_all_under(&self, prefix: &[u8]) -> bool {
        self.granting(KeyAccess::READ).any(|pattern| pattern.matches_all_under(prefix))
    }

    pub(super) fn includes_every_name(&self) -> bool {
        self.list.iter().any(|pattern| pattern.matches_all_under(b""))
    }

    /// Whether these plainly allow all that `others` do.
    pub(super) fn include(&self, others: &Self) -> bool {
        let has = |other: &Pattern| self.granting(other.access).any(|it| it.text == other.text);
        self.is_all || self == others || others.list.iter().all(has)
    }
}
