//! Users and roles, and what they permit.

use std::collections::{BTreeMap, BTreeSet};

use hedgerow_machine::{Context, LogTime};
use serde::{Deserialize, Serialize};

use super::tokens::Tokens;
use crate::command::TokenHash;
use crate::proto::Session;
use crate::proto::permission::Kind;
use crate::span::Span;
use crate::{Caller, Error};

pub(super) const ROOT: &str = "root";

/// One who may log in, and the roles that it has.
#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct User {
    /// Empty for one that has only a certificate.
    pub(super) password_hash: String,
    pub(super) roles: BTreeSet<String>,
}

/// The kind of permission for each key and end.
pub(super) type Role = BTreeMap<(Vec<u8>, Vec<u8>), i32>;

/// The users, the roles and the tokens.
#[derive(Default, Serialize, Deserialize)]
pub(super) struct Auth {
    pub(super) is_enabled: bool,
    /// Counts changes.
    pub(super) revision: u64,
    pub(super) users: BTreeMap<String, User>,
    pub(super) roles: BTreeMap<String, Role>,
    pub(super) tokens: Tokens,
}

/// What a server can know of users and roles without a quorum.
#[derive(Clone, Debug, Default)]
pub struct LocalAuth {
    /// Counts the changes of users and roles that this member has applied.
    pub revision: u64,
    /// Whether authentication is on.
    pub is_enabled: bool,
    /// In order.
    tokens: Vec<TokenHash>,
}

impl LocalAuth {
    /// Whether the caller has logged in, or need not.
    pub fn check_login(&self, caller: &Caller) -> Result<(), Error> {
        match (self.is_enabled, &caller.token_hash) {
            (false, _) if caller.is_stranger => Err(Error::NOT_LOCAL),
            (true, Some(hash)) if self.tokens.binary_search(hash).is_err() => Err(Error::BAD_TOKEN),
            (true, None) if caller.certified.is_none() => Err(Error::EMPTY_USER),
            _ => Ok(()),
        }
    }
}

/// What a caller wants to do with some keys.
#[derive(Clone, Copy)]
pub(super) enum Access {
    Read,
    Write,
}

/// What one caller may do.
pub(super) enum Rights<'a> {
    All,
    Of(&'a Auth, &'a str, &'a User),
}

/// The keys to which one caller has some access, apart from the keyspace. `None` stands for all.
pub(super) struct Grants(Option<Vec<[Vec<u8>; 2]>>);

impl Grants {
    pub(super) fn are_all(&self) -> bool {
        self.0.is_none()
    }

    /// A span that has `key`, and to all of which there is access.
    pub(super) fn covering(&self, key: &[u8]) -> Option<Span<'_>> {
        let Some(spans) = &self.0 else { return Some(Span::ALL) };
        spans.iter().map(|[first, end]| Span(first, end)).find(|span| span.contains(key))
    }
}

impl Auth {
    pub(super) fn local(&self) -> LocalAuth {
        let tokens = self.tokens.hashes().collect();
        LocalAuth { revision: self.revision, is_enabled: self.is_enabled, tokens }
    }

    pub(super) fn rights(&self, caller: &Caller, now: LogTime) -> Result<Rights<'_>, Error> {
        if !self.is_enabled {
            return if caller.is_stranger { Err(Error::NOT_LOCAL) } else { Ok(Rights::All) };
        }
        let name = match &caller.token_hash {
            Some(hash) => self.tokens.user(hash, now).ok_or(Error::BAD_TOKEN)?,
            None => caller.certified.as_ref().ok_or(Error::EMPTY_USER)?,
        };
        let (name, user) = self.users.get_key_value(name).ok_or(Error::DENIED)?;
        Ok(if user.roles.contains(ROOT) { Rights::All } else { Rights::Of(self, name, user) })
    }

    pub(super) fn password_hash(&self, name: &str) -> Result<&str, Error> {
        match self.is_enabled {
            true => Ok(self.users.get(name).map_or("", |user| &user.password_hash)),
            false => Err(Error::AUTH_DISABLED),
        }
    }

    pub(super) fn log_in(&mut self, session: Session, context: &Context) -> Result<(), Error> {
        let is_current = self.password_hash(&session.name)? == session.password_hash;
        let hash = session
            .token_hash
            .first_chunk()
            .filter(|_| is_current && !session.password_hash.is_empty());
        let hash = *hash.ok_or(Error::LOGIN_FAILED)?;
        self.tokens.add(hash, session.name, context.now(), context.version());
        Ok(())
    }
}

impl Rights<'_> {
    pub(super) fn are_all(&self) -> bool {
        matches!(self, Self::All)
    }

    pub(super) fn check_all(&self) -> Result<(), Error> {
        if self.are_all() { Ok(()) } else { Err(Error::DENIED) }
    }

    /// Whether the caller may write no key at all.
    pub(super) fn is_reader(&self) -> bool {
        self.grants(Access::Write).is_some_and(|mut grants| grants.next().is_none())
    }

    /// The spans to which the caller has that access, or `None` if it has all rights.
    fn grants(&self, access: Access) -> Option<impl Iterator<Item = Span<'_>>> {
        let Self::Of(auth, _, user) = self else { return None };
        let lacking = match access {
            Access::Read => Kind::Write,
            Access::Write => Kind::Read,
        };
        let grants = user.roles.iter().filter_map(|role| auth.roles.get(role)).flatten();
        let grants = grants.filter(move |&(_, &kind)| kind != i32::from(lacking));
        Some(grants.map(|((key, end), _)| Span(key, end)))
    }

    pub(super) fn to_grants(&self, access: Access) -> Grants {
        let own = |Span(first, end): Span<'_>| [first.to_vec(), end.to_vec()];
        Grants(self.grants(access).map(|spans| spans.map(own).collect()))
    }

    /// Several permissions may cover a span together.
    pub(super) fn check(&self, access: Access, span: Span<'_>) -> Result<(), Error> {
        let Some(mut grants) = self.grants(access).map(Vec::from_iter) else { return Ok(()) };
        grants.sort_unstable_by_key(|grant| grant.0);
        let mut uncovered = span.0.to_vec();
        for grant in grants {
            if grant.contains(&uncovered) {
                match grant.beyond().filter(|beyond| span.contains(beyond)) {
                    Some(beyond) => uncovered = beyond,
                    None => return Ok(()),
                }
            }
        }
        Err(Error::DENIED)
    }
}
