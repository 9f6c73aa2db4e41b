//! The rules of ACL SETUSER and of an ACL file: reading them, and writing a user as them.

use std::borrow::Cow;

use serde::{Deserialize, Serialize};

use super::command_rules::{CommandRules, Subject};
use super::passwords::digest;
use super::patterns::Patterns;
use super::{Passwords, Selector, User};
use crate::commands::KeyAccess;
use crate::number::parse_integer;

/// Each rule is compared with the earlier ones, so these bound the time that one change takes.
const RULES_MAX: usize = 4096;
const RULES_BYTES_MAX: usize = 128 << 10;

const SELECTORS_MAX: usize = 64;

/// An error quotes this much of a rule.
const QUOTED_BYTES_MAX: usize = 256;

const SYNTAX: &str = "Syntax error";

/// The rules to apply to one user.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UserRules {
    pub(crate) name: Vec<u8>,
    pub(crate) rules: Vec<Vec<u8>>,
}

impl UserRules {
    /// The passwords among the rules are replaced by their hashes. Rules that are wrong for any user are refused
    /// here. So no password is logged.
    pub fn new(name: &[u8], rules: &[&[u8]]) -> Result<Self, String> {
        let rules = Vec::from_iter(rules.iter().map(|it| without_passwords(it).into_owned()));
        if rules.iter().map(Vec::len).sum::<usize>() > RULES_BYTES_MAX
            || rules.iter().flat_map(|rule| words_in(rule)).nth(RULES_MAX).is_some()
        {
            return Err(format!("one change of a user may have {RULES_MAX} rules, and 128 KiB"));
        }
        let blank = User::without_rights(name)?;
        for rule in with_selectors_joined(&rules)? {
            // Each is tried alone, since that is quick and any client can ask for it.
            let outcome = match &rule[..] {
                [b'!', digest @ ..] => checked_digest(digest).map(drop),
                [b'(', rules @ .., b')'] => {
                    words_in(rules).try_for_each(|it| Selector::default().apply_rule(it))
                }
                _ => blank.clone().apply_rule(&rule),
            };
            outcome.map_err(|why| refusal(&rule, why))?;
        }
        Ok(Self { name: name.into(), rules })
    }

    /// The name of the user.
    pub fn name(&self) -> &[u8] {
        &self.name
    }
}

/// The rule that does the same, and names a password by its hash.
fn without_passwords(rule: &[u8]) -> Cow<'_, [u8]> {
    match rule {
        [b'>', password @ ..] => format!("#{}", digest(password)).into_bytes().into(),
        [b'<', password @ ..] => format!("!{}", digest(password)).into_bytes().into(),
        _ => rule.into(),
    }
}

fn quoted(rule: &[u8]) -> Cow<'_, str> {
    String::from_utf8_lossy(&rule[..rule.len().min(QUOTED_BYTES_MAX)])
}

fn refusal(rule: &[u8], why: &str) -> String {
    format!("Error in ACL SETUSER modifier '{}': {why}", quoted(rule))
}

fn checked_digest(text: &[u8]) -> Result<String, &'static str> {
    let is_digest =
        text.len() == 64 && text.iter().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f'));
    let refusal = "The password hash must be exactly 64 characters and contain only lowercase hexadecimal characters";
    is_digest.then(|| String::from_utf8_lossy(text).into()).ok_or(refusal)
}

fn checked_pattern(text: &[u8]) -> Result<&[u8], &'static str> {
    let has_space = text.iter().any(|&byte| byte == 0 || byte.is_ascii_whitespace());
    (!has_space).then_some(text).ok_or(SYNTAX)
}

/// Reads what follows `%`: the letters of an access, and a pattern after `~`.
fn access_and_pattern(text: &[u8]) -> Result<(KeyAccess, &[u8]), &'static str> {
    let mut parts = text.splitn(2, |&byte| byte == b'~');
    let access = match &parts.next().unwrap_or_default().to_ascii_uppercase()[..] {
        b"R" => KeyAccess::READ,
        b"W" => KeyAccess::WRITE,
        b"RW" | b"WR" => KeyAccess::ALL,
        _ => return Err(SYNTAX),
    };
    Ok((access, parts.next().unwrap_or_default()))
}

fn database_number(text: &[u8]) -> Result<u32, &'static str> {
    let number = parse_integer(text.strip_prefix(b"+").unwrap_or(text)).ok_or(SYNTAX)?;
    let fits = (0..=i32::MAX.into()).contains(&number);
    fits.then_some(number as u32).ok_or("The provided database ID is out of range")
}

fn words_in(selector: &[u8]) -> impl Iterator<Item = &[u8]> {
    selector.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty())
}

/// A selector may be one word, or be spread over several.
fn with_selectors_joined(mut words: &[Vec<u8>]) -> Result<Vec<Vec<u8>>, String> {
    let mut rules = Vec::new();
    while let [first, ..] = words {
        let length = match first.starts_with(b"(") {
            true => words.iter().position(|word| word.ends_with(b")")).map(|last| last + 1),
            false => Some(1),
        };
        let unmatched =
            || format!("Unmatched parenthesis in acl selector starting at '{}'.", quoted(first));
        rules.push(
            length.and_then(|length| words.split_off(..length)).ok_or_else(unmatched)?.join(&b' '),
        );
    }
    Ok(rules)
}

impl Selector {
    fn apply_rule(&mut self, rule: &[u8]) -> Result<(), &'static str> {
        match (&rule.to_ascii_lowercase()[..], rule) {
            (b"allkeys" | b"~*", _) => self.keys = Patterns::all(),
            (b"resetkeys", _) => self.keys = Patterns::default(),
            (b"allchannels" | b"&*", _) => self.channels = Patterns::all(),
            (b"resetchannels", _) => self.channels = Patterns::default(),
            (b"allcommands" | b"+@all", _) => self.commands = CommandRules::uniform(true),
            (b"nocommands" | b"-@all", _) => self.commands = CommandRules::uniform(false),
            (b"alldbs", _) => self.databases = None,
            (b"resetdbs", _) => self.databases = Some([].into()),
            ([b'd', b'b', b'=', numbers @ ..], _) => {
                let numbers = numbers.split(|&byte| byte == b',').map(database_number);
                self.databases = Some(numbers.collect::<Result<_, _>>()?);
            }
            (_, [b'~' | b'%', ..]) if self.keys.is_all => {
                return Err(
                    "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not have any \
                     effect. Try 'resetkeys' to start with an empty list of patterns",
                );
            }
            (_, [b'~', pattern @ ..]) => self.keys.add(checked_pattern(pattern)?, KeyAccess::ALL),
            (_, [b'%', rest @ ..]) => {
                let (access, pattern) = access_and_pattern(rest)?;
                self.keys.add(checked_pattern(pattern)?, access);
            }
            (_, [b'&', ..]) if self.channels.is_all => {
                return Err(
                    "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does not have \
                     any effect. Try 'resetchannels' to start with an empty list of channels",
                );
            }
            (_, [b'&', pattern @ ..]) => {
                self.channels.add(checked_pattern(pattern)?, KeyAccess::ALL)
            }
            (_, [sign @ (b'+' | b'-'), subject @ ..]) => {
                self.commands.add(Subject::parse(subject, *sign == b'+')?, *sign == b'+')
            }
            _ => return Err(SYNTAX),
        }
        Ok(())
    }

    pub(crate) fn describe_keys(&self) -> Vec<u8> {
        let rules = self.keys.list.iter().map(|pattern| {
            let sigil: &[u8] = match pattern.access {
                KeyAccess::READ => b"%R~",
                KeyAccess::WRITE => b"%W~",
                _ => b"~",
            };
            [sigil, &pattern.text].concat()
        });
        Vec::from_iter(rules).join(&b' ')
    }

    pub(crate) fn describe_channels(&self) -> Vec<u8> {
        Vec::from_iter(self.channels.list.iter().map(|it| [b"&", &it.text[..]].concat()))
            .join(&b' ')
    }

    /// `None` if it has none.
    pub(crate) fn describe_databases(&self) -> Option<String> {
        let Some(numbers) = &self.databases else { return Some("alldbs".into()) };
        (!numbers.is_empty())
            .then(|| format!("db={}", Vec::from_iter(numbers.iter().map(u32::to_string)).join(",")))
    }

    fn describe(&self) -> Vec<u8> {
        let parts = [
            self.describe_keys(),
            if self.channels.is_all { Vec::new() } else { "resetchannels".into() },
            self.describe_channels(),
            self.describe_databases().unwrap_or("resetdbs".into()).into(),
            self.commands.describe().into(),
        ];
        Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join(&b' ')
    }
}

impl User {
    /// After an error, some of the rules may have been applied.
    pub(super) fn apply_rules(&mut self, rules: &[Vec<u8>]) -> Result<(), String> {
        let apply = |rule: &Vec<u8>| self.apply_rule(rule).map_err(|why| refusal(rule, why));
        with_selectors_joined(rules)?.iter().try_for_each(apply)
    }

    fn apply_rule(&mut self, rule: &[u8]) -> Result<(), &'static str> {
        match (&rule.to_ascii_lowercase()[..], &*without_passwords(rule)) {
            (b"", _) => {}
            (b"on", _) => self.is_enabled = true,
            (b"off", _) => self.is_enabled = false,
            (b"sanitize-payload", _) => self.skips_sanitizing = false,
            (b"skip-sanitize-payload", _) => self.skips_sanitizing = true,
            (b"nopass", _) => {
                self.passwords = Passwords { takes_any: true, ..Passwords::default() }
            }
            (b"resetpass", _) => self.passwords = Passwords::default(),
            (b"clearselectors", _) => self.others.clear(),
            (b"reset", _) => {
                let Self { id, is_administrator, .. } = *self;
                *self = Self { id, is_administrator, ..Self::blank(self.name.clone()) };
            }
            (_, [b'#', digest @ ..]) => self.passwords.add(checked_digest(digest)?),
            (_, [b'!', digest @ ..]) => {
                if !self.passwords.remove(&checked_digest(digest)?) {
                    return Err(match self.passwords.salted {
                        Some(_) => {
                            "No rule has set that password. That of `hedgerow user add` goes only with `resetpass`"
                        }
                        None => {
                            "The password you are trying to remove from the user does not exist"
                        }
                    });
                }
            }
            (_, [b'(', rules @ .., b')']) => {
                if self.others.len() == SELECTORS_MAX {
                    return Err("A user may have 64 selectors");
                }
                let mut selector = Selector::default();
                words_in(rules).try_for_each(|rule| selector.apply_rule(rule))?;
                self.others.push(selector);
            }
            _ => self.root.apply_rule(rule)?,
        }
        Ok(())
    }

    pub(crate) fn flags(&self) -> Vec<&'static str> {
        let flags = [
            Some(if self.is_enabled { "on" } else { "off" }),
            self.passwords.takes_any.then_some("nopass"),
            Some(if self.skips_sanitizing { "skip-sanitize-payload" } else { "sanitize-payload" }),
        ];
        flags.into_iter().flatten().collect()
    }

    /// Its line in an ACL file.
    pub fn describe(&self, shows_passwords: bool) -> Vec<u8> {
        let mut words = vec![format!("user {} {}", self.name, self.flags().join(" ")).into_bytes()];
        let digests = self.passwords.digests.iter().filter(|_| shows_passwords);
        words.extend(digests.map(|digest| format!("#{digest}").into_bytes()));
        words.push(self.root.describe());
        words.extend(self.others.iter().map(|it| [b"(", &it.describe()[..], b")"].concat()));
        words.join(&b' ')
    }
}
