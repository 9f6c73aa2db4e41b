//! The wallet on disk, and the locks by which processes share it.
//!
//! ```text
//! wallet.toml              the keys and the payments, always replaced whole
//! wallet.toml.TXID.lock    empty; locked by the process that waits for this payment
//! ```

use std::fs::{self, File, TryLockError};
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use bitcoin::{Amount, Network, OutPoint, PrivateKey, Txid};
use hedgerow_settings::SettingsFile;
use hedgerow_settings::files::{self, FileError};
use serde::{Deserialize, Serialize};

use super::{SignedPayment, Wallet};
use crate::{Error, Key, Kind, Payment};

/// A wallet that has never paid has this format.
const FORMAT_KEYS_ONLY: u32 = 1;
/// A release that would overlook the payments refuses this one.
const FORMAT: u32 = 2;

/// The lock is held only to read and write the file, so a longer wait means that its holder hangs.
const LOCK_PATIENCE: Duration = Duration::from_secs(60);
const LOCK_INTERVAL: Duration = Duration::from_millis(2);

/// A wallet as its file has it.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    format: u32,
    addresses: Network,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    spent: Vec<OutPoint>,
    keys: Vec<WrittenKey>,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    payments: Vec<WrittenPayment>,
}

/// A key as the file has it.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenKey {
    kind: Kind,
    wif: String,
}

/// A signed payment whose fate is open, as the file has it.
#[derive(PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenPayment {
    genesis: Txid,
    fee: u64,
    timed_out: bool,
    hex: String,
}

/// Shows that a process is waiting for a payment. The system releases it however that process ends.
pub(super) struct PaymentLock {
    _file: File,
}

impl WrittenKey {
    fn read(&self) -> Option<Key> {
        Some(Key::from_secret(self.kind, PrivateKey::from_wif(self.wif.trim()).ok()?.inner))
    }
}

impl WrittenPayment {
    fn read(&self) -> Option<SignedPayment> {
        let payment = Payment::decode(hex::decode(self.hex.trim()).ok()?.into()).ok()?;
        payment.coin(0)?;
        Some(SignedPayment {
            payment,
            fee: Amount::from_sat(self.fee),
            genesis: self.genesis,
            has_timed_out: self.timed_out,
        })
    }
}

impl Wallet {
    /// Reads one. This takes no lock and writes nothing.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let file = SettingsFile::read(path).map_err(Error::Settings)?;
        let written: Written =
            file.parse_formats(FORMAT_KEYS_ONLY..=FORMAT).map_err(Error::Settings)?;
        let refuse = |cause: String| Error::Settings(format!("{}: {cause}", path.display()));
        let keys = written.keys.iter().zip(1..).map(|(key, number)| {
            key.read()
                .ok_or_else(|| refuse(format!("key {number} is not in the wallet import format")))
        });
        let payments = written.payments.iter().zip(1..).map(|(payment, number)| {
            payment.read().ok_or_else(|| refuse(format!("payment {number} is not a transaction")))
        });
        Ok(Self {
            path: path.into(),
            network: written.addresses,
            keys: keys.collect::<Result<_, _>>()?,
            payments: payments.collect::<Result<_, _>>()?,
            spent: written.spent.into(),
        })
    }

    /// Reads the file, changes it and makes it durable, while no other process can. If `change`
    /// fails, the file stays as it was.
    pub(super) fn update<T>(
        path: &Path,
        change: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        Self::update_or_create(path, None, change)
    }

    /// Updates the wallet. A missing file counts as an empty wallet for `network_if_new`, if that is given.
    pub(super) fn update_or_create<T>(
        path: &Path,
        network_if_new: Option<Network>,
        change: impl FnOnce(&mut Self) -> Result<T, Error>,
    ) -> Result<T, Error> {
        // Every link to the file must lead to the same lock, and must not be replaced itself.
        let path = path.canonicalize().unwrap_or(path.into());
        let _lock = lock_directory(directory_of(&path))?;
        let is_missing = path.symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound);
        let mut wallet = match network_if_new.filter(|_| is_missing) {
            Some(network) => Self {
                path,
                network,
                keys: Vec::new(),
                payments: Vec::new(),
                spent: Default::default(),
            },
            None => Self::open(&path)?,
        };
        let before = wallet.written();
        let result = change(&mut wallet)?;
        wallet.save_if_changed(&before)?;
        wallet.remove_leftovers();
        Ok(result)
    }

    fn save_if_changed(&self, before: &Written) -> Result<(), FileError> {
        let after = self.written();
        if after == *before {
            // Its last writer may have been killed between renaming it and syncing that.
            return files::sync_parent(&self.path);
        }
        files::write(&self.path, &toml::to_string_pretty(&after).expect("a wallet is plain data"))
    }

    fn written(&self) -> Written {
        let key = |key: &Key| WrittenKey {
            kind: key.kind,
            wif: PrivateKey::new(key.secret(), self.network).to_wif(),
        };
        let payment = |signed: &SignedPayment| WrittenPayment {
            genesis: signed.genesis,
            fee: signed.fee.to_sat(),
            timed_out: signed.has_timed_out,
            hex: hex::encode(signed.payment.bytes()),
        };
        let has_paid = !self.payments.is_empty() || !self.spent.is_empty();
        Written {
            format: if has_paid { FORMAT } else { FORMAT_KEYS_ONLY },
            addresses: self.network,
            spent: self.spent.iter().copied().collect(),
            keys: self.keys.iter().map(key).collect(),
            payments: self.payments.iter().map(payment).collect(),
        }
    }

    /// `None` if a process is waiting for that payment. It must be called within an update, so that
    /// nobody removes the lock's file meanwhile.
    pub(super) fn lock_payment(&self, id: Txid) -> Result<Option<PaymentLock>, Error> {
        let path = self.path.with_added_extension(format!("{id}.lock"));
        let file = File::create(&path).map_err(FileError::of("write", &path))?;
        Ok(try_lock(&file, &path)?.then_some(PaymentLock { _file: file }))
    }

    /// Removes the locks of payments that are no longer recorded, and the drafts of writers that
    /// were killed, which hold keys. What cannot be removed does no harm.
    fn remove_leftovers(&self) {
        let is_leftover = |path: &PathBuf| {
            let stem = path.with_extension("");
            let tag = stem.extension().and_then(|tag| tag.to_str()).unwrap_or_default();
            let is_recorded = |id| self.payments.iter().any(|signed| signed.id() == id);
            stem.file_stem() == self.path.file_name()
                && match path.extension().and_then(|it| it.to_str()) {
                    Some("lock") => tag.parse().is_ok_and(|id: Txid| !is_recorded(id)),
                    Some("part") => tag.len() == 8 && u32::from_str_radix(tag, 16).is_ok(),
                    _ => false,
                }
        };
        let entries = fs::read_dir(directory_of(&self.path)).into_iter().flatten().flatten();
        for path in entries.map(|entry| entry.path()).filter(is_leftover) {
            let _ = fs::remove_file(path);
        }
    }
}

fn directory_of(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref())
}

fn try_lock(file: &File, path: &Path) -> Result<bool, FileError> {
    match file.try_lock() {
        Ok(()) => Ok(true),
        Err(TryLockError::WouldBlock) => Ok(false),
        Err(TryLockError::Error(cause)) => Err(FileError::of("lock", path)(cause)),
    }
}

/// The file itself cannot carry the lock, because each write replaces it.
fn lock_directory(path: &Path) -> Result<File, Error> {
    let directory = File::open(path).map_err(FileError::of("lock", path))?;
    let start = Instant::now();
    while !try_lock(&directory, path)? {
        if start.elapsed() > LOCK_PATIENCE {
            return Err(Error::Locked(format!(
                "another process has kept {} locked for {} s; let it go on, or end it",
                path.display(),
                LOCK_PATIENCE.as_secs()
            )));
        }
        std::thread::sleep(LOCK_INTERVAL);
    }
    Ok(directory)
}
