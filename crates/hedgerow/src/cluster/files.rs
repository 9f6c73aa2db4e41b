//! Writing settings and keys so that a crash leaves each file old or new.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use hedgerow_consensus::PublicKey;
use hedgerow_net::{Authority, KeyFiles, KeyPair, Principal, SigningKey};

use super::AUTHORITY;
use crate::Error;

/// A file that takes its name only once it is whole, and that only its owner can read.
pub(crate) struct Draft {
    pub(crate) file: File,
    draft_path: PathBuf,
    path: PathBuf,
}

impl Draft {
    pub(crate) fn new(path: &Path) -> Result<Self, Error> {
        let draft_path = path.with_added_extension(format!("{:08x}.part", rand::random::<u32>()));
        let file = File::options().write(true).create_new(true).mode(0o600).open(&draft_path);
        Ok(Self { file: file.map_err(Error::file("write", path))?, draft_path, path: path.into() })
    }

    pub(crate) fn with_text(path: &Path, text: &str) -> Result<Self, Error> {
        let mut draft = Self::new(path)?;
        draft.file.write_all(text.as_bytes()).map_err(Error::file("write", path))?;
        Ok(draft)
    }

    pub(crate) fn publish(self) -> Result<(), Error> {
        let published =
            self.file.sync_all().and_then(|()| fs::rename(&self.draft_path, &self.path));
        published.map_err(Error::file("write", &self.path))?;
        sync_parent(&self.path)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.draft_path);
    }
}

pub(crate) fn write(path: &Path, text: &str) -> Result<(), Error> {
    Draft::with_text(path, text)?.publish()
}

pub(crate) fn sync_parent(path: &Path) -> Result<(), Error> {
    let parent = path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
    File::open(parent).and_then(|open| open.sync_all()).map_err(Error::file("sync", parent))
}

/// Returns whether it is new.
pub(crate) fn ensure_directory(path: &Path) -> Result<bool, Error> {
    match fs::DirBuilder::new().mode(0o700).create(path) {
        Err(cause) if cause.kind() == io::ErrorKind::AlreadyExists => Ok(false),
        created => {
            created.map_err(Error::file("create", path)).and(sync_parent(path)).map(|()| true)
        }
    }
}

pub(crate) fn key_files(directory: &Path, stem: &str) -> KeyFiles {
    let path = |stem, extension| directory.join(stem).with_extension(extension);
    KeyFiles {
        certificate: path(stem, "crt"),
        key: path(stem, "key"),
        authority: Some(path(AUTHORITY, "crt")),
    }
}

pub(crate) fn draft_keys(
    directory: &Path,
    stem: &str,
    keys: &KeyPair,
) -> Result<Vec<Draft>, Error> {
    let KeyFiles { certificate, key, .. } = key_files(directory, stem);
    Ok(vec![Draft::with_text(&key, &keys.key)?, Draft::with_text(&certificate, &keys.certificate)?])
}

/// The certificate of a key that signs, and the key itself unless only its holder has it.
pub(crate) fn draft_signing_keys(
    directory: &Path,
    stem: &str,
    (public, secret): (&PublicKey, Option<&SigningKey>),
    principal: Principal,
    authority: &Authority,
) -> Result<Vec<Draft>, Error> {
    let KeyFiles { certificate, key, .. } = key_files(directory, stem);
    let certificate =
        Draft::with_text(&certificate, &authority.certify(principal, public.ed25519())?);
    secret
        .map(|secret| Draft::with_text(&key, &secret.pem))
        .into_iter()
        .chain([certificate])
        .collect()
}

pub(crate) fn publish(drafts: Vec<Draft>) -> Result<(), Error> {
    drafts.into_iter().try_for_each(Draft::publish)
}
