//! A network's files.
//!
//! ```text
//! DIR/genesis.toml
//! DIR/authority.crt, authority.key     signs the validators' certificates
//! DIR/NAME/genesis.toml                the same file
//! DIR/NAME/validator.toml              which validator this is
//! DIR/NAME/authority.crt, validator.crt, validator.key
//! DIR/NAME/data/                       the store, made at the first start
//! ```

use std::path::{Path, PathBuf};
use std::sync::Arc;

use hedgerow_consensus::snow::Voter;
use hedgerow_net::{
    Authority, ConnectionConfig, Endpoint, KeyFiles, KeyPair, Principal, VersionRange,
};
use hedgerow_settings::{SettingsFile, files};
use serde::Deserialize;

use crate::wire::{MESSAGE_BYTES_MAX, PROTOCOL_VERSION};
use crate::{Error, Genesis, Stakeholder};

const GENESIS_FILE: &str = "genesis.toml";
const FORMAT: u32 = 1;
const VALIDATOR_FILE: &str = "validator.toml";
const VALIDATOR: &str = "validator";

/// Writes a new network into `directory`, which must be empty or missing. Each validator gets a
/// self-contained `directory/NAME/` to copy to its machine.
pub fn init(directory: &Path, genesis: &Genesis) -> Result<(), Error> {
    files::check_vacant(directory)?;
    files::create_directories(directory)?;
    let (authority, text) = (Authority::generate()?, genesis.to_string());
    let write_keys = |files: KeyFiles, KeyPair { certificate, key }| {
        files::write(&files.key, &key).and_then(|()| files::write(&files.certificate, &certificate))
    };
    for (id, Stakeholder { name, .. }) in (0..).zip(&genesis.genesis_config.validators) {
        let home = directory.join(name);
        files::ensure_directory(&home)?;
        write_keys(KeyFiles::within(&home, VALIDATOR), authority.issue(Principal::Member(id))?)?;
        let trusted = KeyFiles::within(&home, KeyFiles::AUTHORITY).certificate;
        files::write(&trusted, &authority.key_pair().certificate)?;
        files::write(
            &home.join(VALIDATOR_FILE),
            &format!("format = {FORMAT}\nname = \"{name}\"\n"),
        )?;
        files::write(&home.join(GENESIS_FILE), &text)?;
    }
    write_keys(KeyFiles::within(directory, KeyFiles::AUTHORITY), authority.key_pair())?;
    Ok(files::write(&directory.join(GENESIS_FILE), &text)?)
}

impl Genesis {
    /// Reads the genesis in a network's directory, or in a validator's.
    pub fn within(directory: &Path) -> Result<Self, Error> {
        let file = SettingsFile::read(&directory.join(GENESIS_FILE));
        file.and_then(|file| Self::parse(&file)).map_err(Error::Settings)
    }
}

/// One validator's directory.
pub struct ValidatorDirectory {
    pub(crate) path: PathBuf,
    pub(crate) genesis: Arc<Genesis>,
    pub(crate) me: Voter,
}

impl ValidatorDirectory {
    /// Reads its settings.
    pub fn read(path: &Path) -> Result<Self, Error> {
        #[derive(Deserialize)]
        #[serde(deny_unknown_fields)]
        struct Written {
            #[serde(rename = "format")]
            _format: u32,
            name: String,
        }

        let (genesis, file) = (Genesis::within(path)?, path.join(VALIDATOR_FILE));
        if !file.exists() {
            let (whole, one) =
                (path.display(), path.join(&genesis.genesis_config.validators[0].name));
            let advice = format!("{whole} is no validator's directory; try {}", one.display());
            return Err(Error::Settings(advice));
        }
        let Written { name, .. } = SettingsFile::read(&file)
            .and_then(|it| it.parse_format(FORMAT))
            .map_err(Error::Settings)?;
        let place = genesis.genesis_config.validators.iter().position(|it| it.name == name.trim());
        let unknown = || {
            Error::Settings(format!("{}: the genesis has no validator {name:?}", file.display()))
        };
        Ok(Self {
            path: path.into(),
            me: Voter(place.ok_or_else(unknown)? as u32),
            genesis: genesis.into(),
        })
    }

    /// Its network's genesis.
    pub fn genesis(&self) -> &Genesis {
        &self.genesis
    }

    /// Whose it is.
    pub fn validator(&self) -> &Stakeholder {
        &self.genesis.genesis_config.validators[self.me.0 as usize]
    }

    pub(crate) fn endpoint(&self) -> Result<Endpoint, Error> {
        let cluster =
            u128::from_le_bytes(*self.genesis.digest.first_chunk().expect("it is longer"));
        let config = ConnectionConfig {
            versions: VersionRange { oldest: PROTOCOL_VERSION, newest: PROTOCOL_VERSION },
            cluster,
            private: 0,
            message_bytes_max: MESSAGE_BYTES_MAX,
        };
        Ok(Endpoint::new(
            config,
            Principal::Member(self.me.0.into()),
            KeyFiles::within(&self.path, VALIDATOR),
        )?)
    }
}
