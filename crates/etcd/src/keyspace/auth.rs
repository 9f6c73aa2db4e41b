//! Users, roles and tokens, and what they permit.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use hedgerow::LogTime;
use serde::{Deserialize, Serialize};

use super::after;
use crate::proto::Session;
use crate::proto::permission::Kind;
use crate::span::Span;
use crate::{Caller, Error};

pub(super) const ROOT: &str = "root";

/// Clients log in again by themselves when a token has gone.
const TOKEN_LIFE: Duration = Duration::from_secs(3600);
const TOKENS_MAX: usize = 16_384;

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct User {
    /// Empty for one that has only a certificate.
    pub(super) password_hash: String,
    pub(super) roles: BTreeSet<String>,
}

/// The kind of permission for each key and end.
pub(super) type Role = BTreeMap<(Vec<u8>, Vec<u8>), i32>;

#[derive(Default, Serialize, Deserialize)]
pub(super) struct Auth {
    pub(super) is_enabled: bool,
    /// Counts changes.
    pub(super) revision: u64,
    pub(super) users: BTreeMap<String, User>,
    pub(super) roles: BTreeMap<String, Role>,
    /// Each with its end and its user.
    pub(super) tokens: BTreeMap<[u8; 16], (LogTime, String)>,
}

#[derive(Clone, Copy)]
pub(super) enum Access {
    Read,
    Write,
}

/// Those of one caller.
pub(super) enum Rights<'a> {
    All,
    Of(&'a Auth, &'a str, &'a User),
}

impl Auth {
    pub(super) fn rights(&self, caller: &Caller, now: LogTime) -> Result<Rights<'_>, Error> {
        if !self.is_enabled {
            return if caller.is_stranger { Err(Error::NOT_LOCAL) } else { Ok(Rights::All) };
        }
        let name = match &caller.token_hash {
            Some(hash) => &self.tokens.get(hash).filter(|it| now < it.0).ok_or(Error::BAD_TOKEN)?.1,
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

    pub(super) fn log_in(&mut self, session: Session, now: LogTime) -> Result<(), Error> {
        let is_current = self.password_hash(&session.name)? == session.password_hash;
        let hash = session
            .token_hash
            .first_chunk()
            .filter(|_| is_current && !session.password_hash.is_empty());
        let hash = *hash.ok_or(Error::LOGIN_FAILED)?;
        self.tokens.retain(|_, (end, _)| now < *end);
        if self.tokens.len() >= TOKENS_MAX {
            let oldest = self.tokens.iter().min_by_key(|(_, (end, _))| *end).map(|(&hash, _)| hash);
            self.tokens.retain(|&hash, _| Some(hash) != oldest);
        }
        self.tokens.insert(hash, (after(now, TOKEN_LIFE), session.name));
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

    /// Several permissions may cover a span together.
    pub(super) fn check(&self, access: Access, span: Span<'_>) -> Result<(), Error> {
        let Self::Of(auth, _, user) = self else { return Ok(()) };
        let lacking = match access {
            Access::Read => Kind::Write,
            Access::Write => Kind::Read,
        };
        let grants = user.roles.iter().filter_map(|role| auth.roles.get(role)).flatten();
        let grants = grants.filter(|&(_, &kind)| kind != i32::from(lacking));
        let mut grants = Vec::from_iter(grants.map(|((key, end), _)| Span(key, end)));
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
