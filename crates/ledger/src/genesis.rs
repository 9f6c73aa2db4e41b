//! What a network starts from, and the file that says so.

use std::collections::BTreeSet;
use std::fmt;
use std::str::FromStr;

use bitcoin::address::NetworkUnchecked;
use bitcoin::hashes::Hash;
use bitcoin::script::Builder;
use bitcoin::transaction::Version;
use bitcoin::{
    Address, Amount, FeeRate, Network, ScriptBuf, Transaction, TxIn, TxOut, Txid, absolute,
};
use hedgerow_consensus::snow::{Parameters, Stakes};
use hedgerow_settings::SettingsFile;
use hedgerow_settings::names::NamedAddress;
use serde::{Deserialize, Serialize};

use crate::payment::{is_spendable, total};

const FORMAT: u32 = 1;

const VALIDATORS_MAX: usize = 10_000;

/// Bitcoin Core's default for relaying.
const FEE_MIN_PER_KVB_DEFAULT: u32 = 100;

/// A node that votes. Parses from `NAME=HOST:PORT`, with `,STAKE` behind it unless that is 1.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stakeholder {
    /// Also that of its directory.
    pub name: String,
    /// Where its peers dial it. It may be changed later.
    pub address: String,
    /// How often it is asked, relative to the others.
    pub stake: u64,
}

impl FromStr for Stakeholder {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (member, stake) = text.split_once(',').unwrap_or((text, "1"));
        let member = NamedAddress::from_str(member)?;
        let stake = stake.trim().parse().map_err(|_| format!("{stake:?} is not a stake"))?;
        Ok(Self {
            name: member.name.as_str().into(),
            address: member.address.as_str().into(),
            stake,
        })
    }
}

/// A coin that is there from the start. Parses from `ADDRESS=SATOSHIS`.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grant {
    /// Whose it is.
    pub address: String,
    /// What it is worth.
    pub satoshis: u64,
}

impl FromStr for Grant {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (address, satoshis) = text.split_once('=').ok_or("expected ADDRESS=SATOSHIS")?;
        let not_whole = |_| format!("{satoshis:?} is not a whole number of satoshis");
        Ok(Self {
            address: address.trim().into(),
            satoshis: satoshis.trim().parse().map_err(not_whole)?,
        })
    }
}

/// A genesis as it is written. Start from [`GenesisConfig::new`], and change fields.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GenesisConfig {
    format: u32,
    /// Sets the network apart, so that no other's payments can be replayed on it.
    pub id: String,
    /// Whose address prefixes to use.
    pub addresses: Network,
    /// The least fee, in satoshis for 1,000 virtual bytes. Fees are burnt.
    pub fee_min_per_kvb: u32,
    /// How the validators poll.
    pub snow: Parameters,
    /// They never change.
    pub validators: Vec<Stakeholder>,
    /// No more are ever made.
    pub coins: Vec<Grant>,
}

impl GenesisConfig {
    /// With a random id, regtest's addresses and the default parameters.
    pub fn new(validators: Vec<Stakeholder>, coins: Vec<Grant>) -> Self {
        Self {
            format: FORMAT,
            id: hex::encode(rand::random::<[u8; 16]>()),
            addresses: Network::Regtest,
            fee_min_per_kvb: FEE_MIN_PER_KVB_DEFAULT,
            snow: Parameters::default(),
            validators,
            coins,
        }
    }

    fn check_validators(&mut self) -> Result<Stakes, String> {
        if !(1..=VALIDATORS_MAX).contains(&self.validators.len()) {
            return Err(format!("a network has 1 to {VALIDATORS_MAX} validators"));
        }
        let mut seen = BTreeSet::new();
        for Stakeholder { name, address, .. } in &mut self.validators {
            let member = NamedAddress::new(name, address)?;
            (*name, *address) = (member.name.as_str().into(), member.address.as_str().into());
            if let Some(shared) = [name, address].iter().find(|it| !seen.insert(it.to_lowercase()))
            {
                return Err(format!("two validators have {shared} in common"));
            }
        }
        Stakes::new(self.validators.iter().map(|validator| validator.stake))
            .filter(|stakes| i64::try_from(stakes.total()).is_ok())
            .ok_or("every stake must be at least 1, and their sum below 2^63".into())
    }

    fn check_coins(&self) -> Result<Vec<TxOut>, String> {
        let coin = |Grant { address, satoshis }: &Grant| {
            let script_pubkey = script_for(address, self.addresses)?;
            Ok::<_, String>(TxOut { value: Amount::from_sat(*satoshis), script_pubkey })
        };
        let coins: Vec<_> = self.coins.iter().map(coin).collect::<Result<_, _>>()?;
        match total(&coins) {
            None => Err("the coins add up to more than 21 million bitcoins".into()),
            Some(Amount::ZERO) => Err("a network needs at least one coin of some value".into()),
            Some(_) => Ok(coins),
        }
    }
}

/// The script of an address that can be paid to.
pub(crate) fn script_for(address: &str, network: Network) -> Result<ScriptBuf, String> {
    let parsed: Address<NetworkUnchecked> =
        address.trim().parse().map_err(|_| format!("{address:?} is not a Bitcoin address"))?;
    let checked = parsed.require_network(network);
    let script =
        checked.map_err(|_| format!("{address} is not a {network} address"))?.script_pubkey();
    is_spendable(&script)
        .then_some(script)
        .ok_or(format!("{address} is neither segwit nor Taproot, so its coins could not be spent"))
}

/// A charter that has been checked. It prints as its file.
#[derive(Debug)]
pub struct Genesis {
    pub(crate) genesis_config: GenesisConfig,
    pub(crate) stakes: Stakes,
    /// Of all that the validators must agree on.
    pub(crate) digest: [u8; 32],
    /// Makes the first coins. Its id depends on the digest.
    pub(crate) transaction: Transaction,
    pub(crate) txid: Txid,
}

impl Genesis {
    /// Names the first thing that is wrong.
    pub fn new(mut genesis_config: GenesisConfig) -> Result<Self, String> {
        let (stakes, coins) = (genesis_config.check_validators()?, genesis_config.check_coins()?);
        let GenesisConfig { id, addresses, fee_min_per_kvb, snow, validators, .. } =
            &genesis_config;
        let holders = Vec::from_iter(validators.iter().map(|it| (&it.name, it.stake)));
        let agreed = (id.trim(), addresses, fee_min_per_kvb, snow.check()?, holders, &coins);
        let digest: [u8; 32] =
            blake3::hash(&postcard::to_stdvec(&agreed).expect("it is plain data")).into();
        let script_sig = Builder::new().push_slice(digest).into_script();
        let transaction = Transaction {
            version: Version::TWO,
            lock_time: absolute::LockTime::ZERO,
            input: vec![TxIn { script_sig, ..TxIn::default() }],
            output: coins,
        };
        Ok(Self { genesis_config, stakes, digest, txid: transaction.compute_txid(), transaction })
    }

    /// Reads a genesis file.
    pub fn parse(file: &SettingsFile) -> Result<Self, String> {
        Self::new(file.parse_format(FORMAT)?).map_err(|cause| format!("{}: {cause}", file.path()))
    }

    /// What it was made from.
    pub fn genesis_config(&self) -> &GenesisConfig {
        &self.genesis_config
    }

    /// The first coins.
    pub fn coins(&self) -> impl Iterator<Item = (bitcoin::OutPoint, &TxOut)> {
        (0..).map(|number| bitcoin::OutPoint::new(self.txid, number)).zip(&self.transaction.output)
    }

    /// The id of the transaction that makes them.
    pub fn txid(&self) -> Txid {
        self.txid
    }

    pub(crate) fn fee_rate_min(&self) -> FeeRate {
        FeeRate::from_sat_per_kwu(self.genesis_config.fee_min_per_kvb.div_ceil(4).into())
    }

    /// Stands in where Bitcoin Core names a block.
    pub(crate) fn block_hash(&self) -> bitcoin::BlockHash {
        bitcoin::BlockHash::from_byte_array(self.digest)
    }
}

impl fmt::Display for Genesis {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "# Every validator needs the same file. Only their addresses may differ or change."
        )?;
        out.write_str(&toml::to_string(&self.genesis_config).map_err(|_| fmt::Error)?)
    }
}
