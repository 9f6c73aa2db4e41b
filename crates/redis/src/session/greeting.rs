//! The arguments of AUTH and HELLO, and the check of a client's name.

use std::sync::Arc;

use crate::commands::{SessionCommand, keyword};
use crate::error::{CommandError, Outcome};
use crate::number::parse_integer;
use crate::resp::Protocol;
use crate::users::User;

/// What a client logs in with.
#[derive(Clone)]
pub struct Login {
    /// The user's name.
    pub user: String,
    /// The password.
    pub password: Vec<u8>,
}

/// What became of a [`Login`].
#[derive(Clone, Debug)]
pub enum Verdict {
    /// It is right.
    Granted(Arc<User>),
    /// It is wrong.
    Denied,
    /// There is nobody to log in as.
    NoUsers,
    /// No quorum answered.
    Unavailable,
}

/// What follows HELLO.
#[derive(Default)]
pub(super) struct Hello {
    pub(super) protocol: Option<Protocol>,
    pub(super) login: Option<Login>,
    pub(super) name: Option<String>,
}

impl Login {
    fn new(user: &[u8], password: &[u8]) -> Self {
        Self { user: String::from_utf8_lossy(user).into_owned(), password: password.to_vec() }
    }

    /// The one that a command holds, if it is well formed.
    pub(super) fn within(command: SessionCommand, args: &[&[u8]]) -> Option<Self> {
        match (command, args) {
            (SessionCommand::Auth, [password]) => Some(Self::new(b"default", password)),
            (SessionCommand::Auth, [user, password]) => Some(Self::new(user, password)),
            (SessionCommand::Hello, _) => Hello::parse(args).ok()?.login,
            _ => None,
        }
    }
}

impl Hello {
    pub(super) fn parse(args: &[&[u8]]) -> Result<Self, CommandError> {
        let protocol = match args.first().map(|version| parse_integer(version)) {
            None => None,
            Some(Some(2)) => Some(Protocol::Resp2),
            Some(Some(3)) => Some(Protocol::Resp3),
            Some(Some(_)) => return Err(CommandError::new("NOPROTO unsupported protocol version")),
            Some(None) => {
                let refusal = "ERR Protocol version is not an integer or out of range";
                return Err(CommandError::new(refusal));
            }
        };
        let (mut hello, mut options) =
            (Self { protocol, ..Self::default() }, args.get(1..).unwrap_or_default());
        while let [option, rest @ ..] = options {
            options = match (&keyword(option)[..], rest) {
                (b"AUTH", [user, password, rest @ ..]) => {
                    hello.login = Some(Login::new(user, password));
                    rest
                }
                (b"SETNAME", [word, rest @ ..]) => {
                    hello.name = Some(client_name(word)?);
                    rest
                }
                _ => {
                    return Err(CommandError::quoting(
                        "ERR Syntax error in HELLO option '",
                        option,
                        "'",
                    ));
                }
            };
        }
        Ok(hello)
    }
}

/// Of what a client calls itself or its library. Every connection keeps those, and `CLIENT LIST` copies them all.
const NAME_BYTES_MAX: usize = 4 << 10;

pub(super) fn check_name_length(word: &[u8]) -> Outcome {
    let refusal = CommandError::new("ERR a client's name, and its library's, may take 4 KiB");
    (word.len() <= NAME_BYTES_MAX).then_some(()).ok_or(refusal)
}

/// The text of a word that can stand in CLIENT INFO's space-separated list.
pub(super) fn printable(word: &[u8]) -> Option<String> {
    word.iter().all(u8::is_ascii_graphic).then(|| String::from_utf8_lossy(word).into_owned())
}

pub(super) fn client_name(word: &[u8]) -> Result<String, CommandError> {
    check_name_length(word)?;
    let refusal = "ERR Client names cannot contain spaces, newlines or special characters.";
    printable(word).ok_or(CommandError::new(refusal))
}
