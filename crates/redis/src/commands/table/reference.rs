//! What COMMAND tells of each command, beyond its row of the table. `reference.txt` has three lines for each:
//!
//! ```text
//! name arguments
//!   What it does.
//!   since VERSION; group NAME; flags WORD...; categories WORD...; keys SPECIFICATION...; tips WORD...
//! ```
//!
//! The flags, categories, key specifications and tips are Valkey's, since clients route and cache by them. A specification is
//! `flags/start/extent`, each a list with commas. The arguments are words with spaces between them:
//!
//! | Written | Means |
//! |---|---|
//! | `NX` | That very word |
//! | `value`, `count:i`, `score:d`, `pattern:p`, `date:t` | A string, an integer, a double, a pattern, a Unix time |
//! | `key@1` | A key, with the number of its specification |
//! | `COUNT=count:i`, `TYPE= < A \| B >` | A word, and then an argument |
//! | `[ a ]`, `< a \| b >`, `( a b )` | An option, a choice, a block |
//! | `a ...`, `GET=a ....` | It may be repeated, without its word or with it |

use std::collections::BTreeMap;
use std::iter::Peekable;
use std::str::SplitWhitespace;
use std::sync::LazyLock;

use super::Command;

/// One command's entry.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    syntax: &'static str,
    pub(crate) summary: &'static str,
    facts: &'static str,
}

/// One argument of a command, as COMMAND DOCS describes it.
#[derive(Default)]
pub(crate) struct Argument {
    pub(crate) name: String,
    pub(crate) kind: &'static str,
    pub(crate) token: Option<&'static str>,
    pub(crate) key_specification: Option<usize>,
    pub(crate) flags: Vec<&'static str>,
    pub(crate) parts: Vec<Argument>,
}

type Words = Peekable<SplitWhitespace<'static>>;

impl Command {
    pub(crate) fn reference(&self) -> Reference {
        static ALL: LazyLock<BTreeMap<&str, Reference>> = LazyLock::new(|| {
            let lines = Vec::from_iter(include_str!("reference.txt").lines().map(str::trim));
            let entry = |&[first, summary, facts]: &[&'static str; 3]| {
                let (name, syntax) = first.split_once(' ').unwrap_or((first, ""));
                (name, Reference { syntax, summary, facts })
            };
            lines.as_chunks().0.iter().map(entry).collect()
        });
        *ALL.get(self.name).expect("every command has an entry")
    }
}

impl Reference {
    /// The words after `name` among its facts.
    pub(crate) fn fact(self, name: &str) -> Vec<&'static str> {
        let words = self
            .facts
            .split("; ")
            .map(str::split_whitespace)
            .find_map(|mut it| (it.next() == Some(name)).then_some(it));
        words.into_iter().flatten().collect()
    }

    pub(crate) fn arguments(self) -> Vec<Argument> {
        arguments_until(&mut self.syntax.split_whitespace().peekable(), "")
    }
}

fn arguments_until(words: &mut Words, end: &str) -> Vec<Argument> {
    let mut arguments = Vec::new();
    while let Some(word) = words.next().filter(|&word| word != end) {
        if word != "|" {
            arguments.push(argument(word, words));
        }
    }
    arguments
}

fn argument(first: &'static str, words: &mut Words) -> Argument {
    let mut argument = match first.split_once('=').filter(|(token, _)| !token.is_empty()) {
        Some((token, "")) => Argument {
            token: Some(token),
            ..bare_argument(words.next().unwrap_or_default(), words)
        },
        Some((token, value)) => Argument { token: Some(token), ..bare_argument(value, words) },
        None => bare_argument(first, words),
    };
    match words.next_if(|word| word.starts_with("...")) {
        Some("...") => argument.flags.push("multiple"),
        Some(_) => argument.flags.extend(["multiple", "multiple_token"]),
        None => {}
    }
    argument
}

fn bare_argument(word: &'static str, words: &mut Words) -> Argument {
    let mut compound = |kind, end, joint| {
        let parts = arguments_until(words, end);
        let name = Vec::from_iter(parts.iter().map(|it| it.name.as_str())).join(joint);
        Argument { name, kind, parts, ..Argument::default() }
    };
    let plain =
        |name: &str, kind| Argument { name: name.to_lowercase(), kind, ..Argument::default() };
    match (word, word.split_once('@'), word.rsplit_once(':')) {
        ("[", ..) => {
            let mut optional = arguments_until(words, "]").remove(0);
            optional.flags.insert(0, "optional");
            optional
        }
        ("<", ..) => compound("oneof", ">", "-or-"),
        ("(", ..) => compound("block", ")", "-"),
        (_, Some((name, number)), _) => {
            Argument { key_specification: number.parse().ok(), ..plain(name, "key") }
        }
        (_, _, Some((name, "i"))) => plain(name, "integer"),
        (_, _, Some((name, "d"))) => plain(name, "double"),
        (_, _, Some((name, "p"))) => plain(name, "pattern"),
        (_, _, Some((name, "t"))) => plain(name, "unix-time"),
        _ if word.contains(char::is_lowercase) => plain(word, "string"),
        _ => Argument { token: Some(word), ..plain(word, "pure-token") },
    }
}
