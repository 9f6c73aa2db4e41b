//! A file of keys, and paying with them through a node.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bitcoin::{Address, Amount, FeeRate, Network, OutPoint, PrivateKey, TxOut};
use hedgerow::Error;
use hedgerow_settings::{SettingsFile, files};
use serde::{Deserialize, Serialize};

use crate::genesis::script_for;
use crate::rpc::Client;
use crate::{Key, Kind, Payment, sign};

const FORMAT: u32 = 1;

/// Above the virtual bytes of a transaction with two outputs, and of each input.
const BASE_BYTES: u64 = 11 + 2 * 43;
const INPUT_BYTES: u64 = 69;

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Written {
    format: u32,
    addresses: Network,
    keys: Vec<WrittenKey>,
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct WrittenKey {
    kind: Kind,
    wif: String,
}

/// Keys that are kept unencrypted, in a file that only its owner can read.
pub struct Wallet {
    path: PathBuf,
    network: Network,
    keys: Vec<Key>,
}

impl Wallet {
    /// Reads one.
    pub fn open(path: &Path) -> Result<Self, Error> {
        let written: Written = SettingsFile::read(path)
            .and_then(|it| it.parse_format(FORMAT))
            .map_err(Error::Settings)?;
        let refuse = |cause: String| Error::Settings(format!("{}: {cause}", path.display()));
        let key = |(number, WrittenKey { kind, wif })| match PrivateKey::from_wif(wif.trim()) {
            Ok(key) => Ok(Key::from_secret(kind, key.inner)),
            Err(_) => Err(refuse(format!("key {number} is not in the wallet import format"))),
        };
        let keys = (1..).zip(written.keys).map(key).collect::<Result<_, _>>()?;
        Ok(Self { path: path.into(), network: written.addresses, keys })
    }

    /// Adds a key, and makes the file if there is none. A new file's addresses are for `network`.
    pub fn add_key(path: &Path, key: &Key, network: Option<Network>) -> Result<Address, Error> {
        let path = &path.canonicalize().unwrap_or(path.into());
        // Of two callers at once, one's key would otherwise be lost, and the coins paid to it.
        let directory =
            path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(".".as_ref());
        let lock = File::open(directory).and_then(|it| it.lock().map(|()| it));
        let _lock = lock.map_err(|cause| {
            Error::Storage(format!("cannot lock {}: {cause}", directory.display()))
        })?;
        let mut wallet = match path.symlink_metadata() {
            Err(cause) if cause.kind() == std::io::ErrorKind::NotFound => Self {
                path: path.into(),
                network: network.unwrap_or(Network::Regtest),
                keys: Vec::new(),
            },
            _ => Self::open(path)?,
        };
        if network.is_some_and(|network| network != wallet.network) {
            return Err(Error::Settings(format!(
                "{} has {} addresses",
                path.display(),
                wallet.network
            )));
        }
        wallet.keys.push(key.clone());
        wallet.save().map(|()| key.address(wallet.network))
    }

    fn save(&self) -> Result<(), Error> {
        let key = |it: &Key| WrittenKey {
            kind: it.kind,
            wif: PrivateKey::new(it.secret(), self.network).to_wif(),
        };
        let written = Written {
            format: FORMAT,
            addresses: self.network,
            keys: self.keys.iter().map(key).collect(),
        };
        Ok(files::write(&self.path, &toml::to_string(&written).expect("a wallet is plain data"))?)
    }

    /// Oldest first.
    pub fn keys(&self) -> &[Key] {
        &self.keys
    }

    /// One for each key, oldest first.
    pub fn addresses(&self) -> Vec<Address> {
        self.keys.iter().map(|key| key.address(self.network)).collect()
    }

    /// Its coins that `node` has accepted.
    pub async fn coins(&self, node: &mut Client) -> Result<Vec<(OutPoint, TxOut)>, Error> {
        node.coins_of(&self.addresses()).await
    }

    /// Signs a payment from the largest of `coins`, and returns it with its fee. The change goes
    /// back to where the largest came from.
    pub fn pay(
        &self,
        mut coins: Vec<(OutPoint, TxOut)>,
        (to, amount): (&str, Amount),
        fee_rate: FeeRate,
    ) -> Result<(Arc<Payment>, Amount), Error> {
        let script_pubkey = script_for(to, self.network).map_err(Error::Settings)?;
        let keys = Vec::from_iter(self.keys.iter().map(|key| (key.script(), key)));
        coins.sort_by_key(|(_, coin)| coin.value);
        let (mut inputs, mut taken) = (Vec::<(_, TxOut, _)>::new(), Amount::ZERO);
        let (fee, change) = loop {
            let fee = fee_rate
                .fee_vb(BASE_BYTES + INPUT_BYTES * inputs.len().max(1) as u64)
                .unwrap_or(Amount::MAX);
            if let Some(change) = taken
                .checked_sub(amount)
                .and_then(|it| it.checked_sub(fee))
                .filter(|_| !inputs.is_empty())
            {
                break (fee, change);
            }
            let Some((name, coin)) = coins.pop() else {
                let [has, amount, fee] = [taken, amount, fee].map(Amount::to_sat);
                let cause = format!(
                    "the wallet has {has} satoshis, too few to pay {amount} and a fee of {fee}"
                );
                return Err(Error::Refused(cause));
            };
            if let Some(&(_, key)) = keys.iter().find(|(script, _)| *script == coin.script_pubkey) {
                taken = taken.checked_add(coin.value).unwrap_or(Amount::MAX);
                inputs.push((name, coin, key));
            }
        };
        let change = TxOut { value: change, script_pubkey: inputs[0].1.script_pubkey.clone() };
        let mut outputs = vec![TxOut { value: amount, script_pubkey }];
        outputs.extend((change.value > Amount::ZERO).then_some(change));
        let payment = Payment::new(&sign(&inputs, outputs));
        Ok((payment.map_err(|refusal| Error::Refused(refusal.to_string()))?, fee))
    }
}
