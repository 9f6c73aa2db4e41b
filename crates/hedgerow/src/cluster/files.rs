//! Writing a cluster's keys.

use std::path::Path;

use hedgerow_consensus::PublicKey;
use hedgerow_net::{Authority, KeyFiles, KeyPair, Principal, SigningKey};
pub(crate) use hedgerow_settings::files::{
    Draft, create_directories, ensure_directory, sync_parent, write,
};

use crate::Error;

pub(crate) fn draft_keys(
    directory: &Path,
    stem: &str,
    keys: &KeyPair,
) -> Result<Vec<Draft>, Error> {
    let KeyFiles { certificate, key, .. } = KeyFiles::within(directory, stem);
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
    let KeyFiles { certificate, key, .. } = KeyFiles::within(directory, stem);
    let certificate =
        Draft::with_text(&certificate, &authority.certify(principal, public.ed25519())?);
    let key = secret.map(|secret| Draft::with_text(&key, &secret.pem));
    Ok(key.into_iter().chain([certificate]).collect::<Result<_, _>>()?)
}

/// The certificate that a member or a client trusts.
pub(crate) fn draft_authority(directory: &Path, authority: &Authority) -> Result<Draft, Error> {
    let path = KeyFiles::within(directory, KeyFiles::AUTHORITY).certificate;
    Ok(Draft::with_text(&path, &authority.key_pair().certificate)?)
}

/// Makes `directory` for `work`, and removes it again if that fails and it is new.
pub(crate) async fn in_directory<T>(
    directory: &Path,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, Error> {
    let is_new = ensure_directory(directory)?;
    work.await.inspect_err(|_| _ = is_new.then(|| std::fs::remove_dir(directory)))
}

pub(crate) fn publish(drafts: Vec<Draft>) -> Result<(), Error> {
    Ok(drafts.into_iter().try_for_each(Draft::publish)?)
}
