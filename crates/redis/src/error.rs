use std::borrow::Cow;

/// A command that fails has changed nothing, unless it is a script. The error replaces its reply.
pub(crate) type Outcome = Result<(), CommandError>;

/// Errors quote this much of a client's word.
pub(crate) const QUOTED_BYTES_MAX: usize = 128;
const JOINED_BYTES_MAX: usize = 64 << 10;

/// The text of an error reply, with its code.
#[derive(Debug, PartialEq)]
pub(crate) struct CommandError(Cow<'static, [u8]>);

pub(crate) const OUT_OF_MEMORY: &str =
    "OOM the command needs more memory than this member has for it, and has changed nothing";

impl CommandError {
    pub(crate) const SYNTAX: Self = Self::new("ERR syntax error");
    pub(crate) const NOT_INTEGER: Self = Self::new("ERR value is not an integer or out of range");
    pub(crate) const WRONG_TYPE: Self =
        Self::new("WRONGTYPE Operation against a key holding the wrong kind of value");
    pub(crate) const TOO_MANY_KEYS: Self =
        Self::new("ERR Number of keys can't be greater than number of args");
    pub(crate) const NEGATIVE_TIMEOUT: Self = Self::new("ERR timeout is negative");
    pub(crate) const BAD_TIMEOUT: Self = Self::new("ERR timeout is not an integer or out of range");
    pub(crate) const NO_FUNCTION: Self = Self::new("ERR Function not found");

    /// No client sees it. The interpreter knows why it has broken a command off.
    pub(crate) const OUT_OF_MEMORY: Self = Self::new(OUT_OF_MEMORY);
    pub(crate) const HALTED: Self = Self::new("ERR the command was broken off");
    /// No client sees this either, since its session sends the command through the log instead.
    pub(crate) const MUST_BE_LOGGED: Self = Self::new("ERR a query cannot change the state");

    pub(crate) const fn new(text: &'static str) -> Self {
        Self(Cow::Borrowed(text.as_bytes()))
    }

    pub(crate) fn quoting(before: &str, word: &[u8], after: &str) -> Self {
        Self([before.as_bytes(), clip(word, QUOTED_BYTES_MAX), after.as_bytes()].concat().into())
    }

    pub(crate) fn joining(parts: &[&[u8]]) -> Self {
        Self(parts.iter().flat_map(|part| clip(part, JOINED_BYTES_MAX)).copied().collect())
    }

    pub(crate) fn unknown_subcommand(command: &str, word: &[u8]) -> Self {
        Self::quoting(
            "ERR unknown subcommand '",
            word,
            &format!("'. Try {} HELP.", command.to_uppercase()),
        )
    }

    /// `name` has a bar in it.
    pub(crate) fn subcommand_syntax(name: &str) -> Self {
        let name = name.to_uppercase();
        let (command, word) = name.split_once('|').unwrap_or_default();
        format!(
            "ERR unknown subcommand or wrong number of arguments for '{word}'. Try {command} HELP."
        )
        .into()
    }

    pub(crate) fn arity(name: &str) -> Self {
        Self::quoting("ERR wrong number of arguments for '", name.as_bytes(), "' command")
    }

    pub(crate) fn unknown_command(words: &[&[u8]]) -> Self {
        let mut quoted = Vec::new();
        for word in &words[1..] {
            let Some(room @ 1..) = QUOTED_BYTES_MAX.checked_sub(quoted.len()) else { break };
            quoted.extend([b"'", clip(word, room), b"' "].concat());
        }
        let mut error =
            Self::quoting("ERR unknown command '", words[0], "', with args beginning with: ");
        error.0.to_mut().extend(quoted);
        error
    }

    pub(crate) fn text(&self) -> &[u8] {
        &self.0
    }

    pub(crate) fn without_code(&self) -> &[u8] {
        self.0.splitn(2, |&byte| byte == b' ').nth(1).unwrap_or_default()
    }
}

impl From<String> for CommandError {
    fn from(text: String) -> Self {
        Self(text.into_bytes().into())
    }
}

/// Redis prints words as C strings, which end at a zero byte.
fn clip(word: &[u8], bytes_max: usize) -> &[u8] {
    let word = &word[..word.len().min(bytes_max)];
    &word[..word.iter().position(|&byte| byte == 0).unwrap_or(word.len())]
}
