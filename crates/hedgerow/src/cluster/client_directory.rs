//! The directory of one client of a HotStuff cluster.

use std::path::{Path, PathBuf};

use hedgerow_consensus::{PublicKey, Signer};
use hedgerow_net::{Authority, ConnectionConfig, Endpoint, KeyFiles, Principal, SigningKey};
use hedgerow_replica::{ClientId, RECEIPT_BYTES_MAX, ValidatorSet};

use super::files::{self, Draft};
use super::{CLUSTER_FILE, Settings};
use crate::Error;

/// The one that a new cluster has.
pub(crate) const DEFAULT_CLIENT: &str = "default";

const CLIENT: &str = "client";

/// One client's settings and key, and where they are.
#[derive(Clone)]
pub(crate) struct ClientDirectory {
    path: PathBuf,
    pub(crate) settings: Settings,
    pub(crate) signer: Signer,
}

impl ClientDirectory {
    /// No member's name has a dot.
    pub(crate) fn path_within(root: &Path, name: &str) -> PathBuf {
        root.join(name).with_added_extension(CLIENT)
    }

    /// A cluster's whole directory stands for its default client's.
    pub(crate) fn read(path: &Path) -> Result<Self, Error> {
        let default = Self::path_within(path, DEFAULT_CLIENT);
        let path = if default.exists() { default } else { path.to_owned() };
        let settings = Settings::read(&path.join(CLUSTER_FILE))?;
        let Some(signing) = &settings.signing else {
            return Err(Error::settings(format!(
                "{} is no hotstuff cluster; clients connect to its members directly",
                path.display()
            )));
        };
        let key = SigningKey::read(&KeyFiles::within(&path, CLIENT).key)?;
        let signer = Signer::new(key.secret, settings.domain(signing).plain());
        Ok(Self { path, settings, signer })
    }

    /// All its files, but for a key that its holder has made.
    pub(crate) fn draft(
        path: &Path,
        cluster: &Settings,
        (public, secret): (&PublicKey, Option<&SigningKey>),
        authority: &Authority,
    ) -> Result<Vec<Draft>, Error> {
        let principal = Principal::Client(ClientId::of(public).0);
        let mut drafts =
            files::draft_signing_keys(path, CLIENT, (public, secret), principal, authority)?;
        drafts.push(files::draft_authority(path, authority)?);
        drafts.push(Draft::with_text(&path.join(CLUSTER_FILE), &cluster.for_client().to_string())?);
        Ok(drafts)
    }

    pub(crate) fn validator_set(&self) -> ValidatorSet {
        self.settings.validator_set().expect("it runs HotStuff")
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint, Error> {
        let principal = Principal::Client(ClientId::of(&self.signer.public_key()).0);
        let connection_config = ConnectionConfig {
            message_bytes_max: RECEIPT_BYTES_MAX,
            ..self.settings.connection_config()
        };
        Ok(Endpoint::new(connection_config, principal, KeyFiles::within(&self.path, CLIENT))?)
    }

    pub(crate) fn record(&mut self, validator_set: &ValidatorSet) -> Result<(), Error> {
        self.settings.follow(validator_set);
        Ok(files::write(&self.path.join(CLUSTER_FILE), &self.settings.to_string())?)
    }
}
