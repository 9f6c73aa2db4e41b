//! Libraries of functions, and what a script's first line declares.

use std::collections::BTreeMap;

use bytes::Bytes;
use hedgerow_machine::Version;
use serde::{Deserialize, Serialize};

use crate::error::CommandError;
use crate::migration::follows_valkey;

/// Those about replicas and Cluster mode are accepted, and mean nothing here.
const FLAG_NAMES: [&str; 5] =
    ["no-writes", "allow-oom", "allow-stale", "no-cluster", "allow-cross-slot-keys"];

/// A bit for each of the names.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Flags(u8);

impl Flags {
    pub(crate) fn parse<'a>(names: impl IntoIterator<Item = &'a [u8]>) -> Result<Self, &'a [u8]> {
        names.into_iter().try_fold(Self(0), |flags, name| {
            let bit = FLAG_NAMES.iter().position(|it| it.as_bytes() == name).ok_or(name)?;
            Ok(Self(flags.0 | 1 << bit))
        })
    }

    pub(crate) fn names(self) -> Vec<&'static str> {
        (0..FLAG_NAMES.len())
            .filter(|bit| self.0 >> bit & 1 == 1)
            .map(|bit| FLAG_NAMES[bit])
            .collect()
    }

    pub(crate) fn forbid_writes(self) -> bool {
        self.0 & 1 != 0
    }

    pub(crate) fn ignore_quota(self) -> bool {
        self.0 & 2 != 0
    }
}

/// What a library declares of one function.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) description: Option<Vec<u8>>,
    pub(crate) flags: Flags,
}

/// A library's code, and the functions in it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Library {
    pub(crate) code: Bytes,
    /// The code's SHA-1, in hexadecimal.
    pub(crate) digest: String,
    /// By their names in lower case.
    pub(crate) functions: BTreeMap<String, Function>,
}

/// The name of a library or a function.
pub(crate) fn name(word: &[u8]) -> Option<String> {
    let is_valid =
        !word.is_empty() && word.iter().all(|it| it.is_ascii_alphanumeric() || *it == b'_');
    is_valid.then(|| String::from_utf8_lossy(word).into_owned())
}

/// The words after `#!` in the first line.
fn shebang(code: &[u8]) -> Option<(&[u8], impl Iterator<Item = &[u8]>)> {
    let line = code[..code.iter().position(|&byte| byte == b'\n')?].strip_prefix(b"#!")?;
    let mut words = line.split(u8::is_ascii_whitespace);
    Some((words.next()?, words.filter(|word| !word.is_empty())))
}

/// `None` for a script that declares nothing.
pub(crate) fn script_flags(code: &[u8], version: Version) -> Result<Option<Flags>, CommandError> {
    if !code.starts_with(b"#!") {
        return Ok(None);
    }
    let (engine, options) = shebang(code).ok_or(CommandError::new("ERR Invalid script shebang"))?;
    if follows_valkey(version) && !engine.eq_ignore_ascii_case(b"lua") {
        return Err(CommandError::quoting("ERR Could not find scripting engine '", engine, "'"));
    } else if !follows_valkey(version) && engine != b"lua" {
        return Err(CommandError::quoting(
            "ERR Unexpected engine in script shebang: #!",
            engine,
            "",
        ));
    }
    let mut names = Vec::new();
    for option in options {
        let unknown = || CommandError::quoting("ERR Unknown lua shebang option: ", option, "");
        let list = option.strip_prefix(b"flags=").ok_or_else(unknown)?;
        names.extend(list.split(|&byte| byte == b',').filter(|_| !list.is_empty()));
    }
    let unknown = |name| CommandError::quoting("ERR Unexpected flag in script shebang: ", name, "");
    Flags::parse(names).map(Some).map_err(unknown)
}

pub(crate) fn library_name(code: &[u8]) -> Result<String, CommandError> {
    if !code.starts_with(b"#!") {
        return Err(CommandError::new("ERR Missing library metadata"));
    }
    let (engine, options) =
        shebang(code).ok_or(CommandError::new("ERR Invalid library metadata"))?;
    let mut given = None;
    for option in options {
        let value = option.split_at_checked(5).filter(|it| it.0.eq_ignore_ascii_case(b"name="));
        let unknown = || CommandError::quoting("ERR Invalid metadata value given: ", option, "");
        if given.replace(value.ok_or_else(unknown)?.1).is_some() {
            return Err(CommandError::new(
                "ERR Invalid metadata value, name argument was given multiple times",
            ));
        }
    }
    let name = name(given.ok_or(CommandError::new("ERR Library name was not given"))?).ok_or(
        CommandError::new(
            "ERR Library names can only contain letters, numbers, or underscores(_) and must be at \
         least one character long",
        ),
    )?;
    match engine.eq_ignore_ascii_case(b"lua") {
        true => Ok(name),
        false => Err(CommandError::quoting("ERR Engine '", engine, "' not found")),
    }
}

/// A script, or a function of a library, with what it is called on.
pub(crate) struct Invocation<'a> {
    pub(crate) code: Bytes,
    pub(crate) digest: String,
    pub(crate) function: Option<String>,
    /// `None` for a script that declares none.
    pub(crate) flags: Option<Flags>,
    pub(crate) keys: &'a [&'a [u8]],
    pub(crate) args: &'a [&'a [u8]],
}
