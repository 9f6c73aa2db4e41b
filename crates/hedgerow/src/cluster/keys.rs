//! Keys that sign, under HotStuff.

use std::io::Read;
use std::path::{Path, PathBuf};

use hedgerow_consensus::{Scheme, Signer, SigningDomain};
use hedgerow_net::SigningKey;

use super::files;
use crate::Error;

const FILE_BYTES_MAX: u64 = 4096;

/// A public half's file is this label with the version, and then the key's digits.
const LABEL: &str = "hedgerow-key-";
const VERSION: &str = "1";

/// The half of a key that its holder hands over.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct PublicKey(pub(crate) hedgerow_consensus::PublicKey);

/// Writes a new key to `file`, which must not exist, and its public half beside it. Returns the
/// path of that, which ends in `.pub`.
pub fn keygen(file: impl AsRef<Path>) -> Result<PathBuf, Error> {
    let (file, public) = (file.as_ref(), file.as_ref().with_extension("pub"));
    let taken = [file, &public].into_iter().find(|path| path.symlink_metadata().is_ok());
    if let Some(path) = taken {
        return Err(Error::settings(format!("{} exists", path.display())));
    } else if file == public {
        return Err(Error::settings(format!("{} is no name for a private key", file.display())));
    }
    let key = SigningKey::generate()?;
    files::write(file, &key.pem)?;
    // A key that has its BLS part suits either kind of certificates.
    let scheme = if Scheme::Bls.is_built() { Scheme::Bls } else { Scheme::Ed25519 };
    files::write(&public, &PublicKey(public_half(&key, scheme)).encode())?;
    Ok(public)
}

impl PublicKey {
    /// Reads a public half.
    pub fn read(file: impl AsRef<Path>) -> Result<Self, Error> {
        let (file, mut bytes) = (file.as_ref(), Vec::new());
        let read = std::fs::File::open(file)
            .and_then(|it| it.take(FILE_BYTES_MAX).read_to_end(&mut bytes));
        read.map_err(Error::file("read", file))?;
        let refuse = |why| {
            Error::settings(format!("{}: {why}; `hedgerow keygen` writes one", file.display()))
        };
        Self::decode(&String::from_utf8_lossy(&bytes)).map_err(refuse)
    }

    fn encode(&self) -> String {
        format!("{LABEL}{VERSION} {}\n", self.0)
    }

    fn decode(text: &str) -> Result<Self, &'static str> {
        let labelled = text.trim_start_matches('\u{feff}').trim_start().strip_prefix(LABEL);
        match labelled.and_then(|rest| rest.split_once(char::is_whitespace)) {
            Some((VERSION, digits)) => digits.parse().map(Self),
            Some(_) => Err("the public key is in a format that this version does not know"),
            None => Err("expected a public key"),
        }
    }
}

/// A public key is the same in every cluster.
pub(crate) fn public_half(key: &SigningKey, scheme: Scheme) -> hedgerow_consensus::PublicKey {
    Signer::new(key.secret, SigningDomain { cluster: 0, scheme }).public_key()
}

/// The key that was `given`, or else a new one with its secret.
pub(crate) fn given_or_new(
    given: Option<&PublicKey>,
    scheme: Scheme,
) -> Result<(hedgerow_consensus::PublicKey, Option<SigningKey>), Error> {
    match given {
        Some(PublicKey(key)) if key.suits(scheme) => Ok((key.clone().for_scheme(scheme), None)),
        Some(_) => Err(Error::settings(format!("a public key lacks its part for {scheme}"))),
        None => SigningKey::generate()
            .map(|it| (public_half(&it, scheme), Some(it)))
            .map_err(Into::into),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const PINNED: &str = include_str!("key-1.pub");

    #[test]
    fn format_1_reads_however_it_was_saved_and_another_is_refused() {
        let wrapped = format!("\u{feff} {}\r\n{}\r\n", &PINNED[..72], &PINNED[72..]);
        for text in [PINNED, &wrapped, &PINNED.replace(' ', "\r\n")] {
            assert_eq!(PublicKey::decode(text).unwrap().encode(), PINNED);
        }
        let refusal = |text: &str| PublicKey::decode(text).unwrap_err();
        assert!(refusal(&PINNED.replace("key-1", "key-2")).contains("format"));
        assert!(refusal(&PINNED[..99]).contains("damaged"));
    }
}
