//! The tokens of those who have logged in. A token lasts for as long as it is used.

use std::collections::BTreeMap;
use std::time::Duration;

use hedgerow_machine::{LogTime, Version};
use serde::{Deserialize, Serialize};

use crate::command::TokenHash;
use crate::migration;

/// How long a token lasts after the last command that carried it.
const LIFE: Duration = Duration::from_secs(3600);

/// Only a command can extend a token, so a client that only reads logs one this often.
pub const EXTENSION_INTERVAL: Duration = Duration::from_secs(300);

const TOKENS_MAX: usize = 16_384;

/// Whose a token is, and when it ends unless it is used.
#[derive(Serialize, Deserialize)]
struct Token {
    end: LogTime,
    user: String,
}

/// The valid tokens, by their hashes.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Tokens(BTreeMap<TokenHash, Token>);

impl Tokens {
    fn valid(&self, hash: &TokenHash, now: LogTime) -> Option<&Token> {
        self.0.get(hash).filter(|token| now < token.end)
    }

    pub(super) fn user(&self, hash: &TokenHash, now: LogTime) -> Option<&String> {
        self.valid(hash, now).map(|token| &token.user)
    }

    /// In order.
    pub(super) fn hashes(&self) -> impl Iterator<Item = TokenHash> {
        self.0.keys().copied()
    }

    /// Whether the token is valid, and has not been extended for a whole interval.
    pub(super) fn is_due(&self, hash: &TokenHash, now: LogTime) -> bool {
        self.valid(hash, now).is_some_and(|token| token.end.since(now) < LIFE - EXTENSION_INTERVAL)
    }

    pub(super) fn extend(&mut self, hash: &TokenHash, now: LogTime) {
        if let Some(token) = self.0.get_mut(hash).filter(|token| now < token.end) {
            token.end = now.after(LIFE);
        }
    }

    pub(super) fn add(&mut self, hash: TokenHash, user: String, now: LogTime, version: Version) {
        self.0.retain(|_, token| now < token.end);
        if self.0.len() >= TOKENS_MAX {
            self.evict(version);
        }
        self.0.insert(hash, Token { end: now.after(LIFE), user });
    }

    /// Removes the idlest token of the user who has most, so that one user cannot log others out.
    fn evict(&mut self, version: Version) {
        let mut counts = BTreeMap::<&str, usize>::new();
        self.0.values().for_each(|token| *counts.entry(&token.user).or_default() += 1);
        let most = counts.values().copied().max().filter(|_| migration::limits_readers(version));
        let may_go = |token: &Token| most.is_none_or(|most| counts[&*token.user] == most);
        let idlest = self.0.iter().filter(|(_, it)| may_go(it)).min_by_key(|(_, it)| it.end);
        if let Some((&hash, _)) = idlest {
            self.0.remove(&hash);
        }
    }

    pub(super) fn remove_all_of(&mut self, user: &str) {
        self.0.retain(|_, token| token.user != user);
    }
}
