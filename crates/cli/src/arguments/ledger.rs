//! The command line of `hedgerow ledger`.

use std::path::PathBuf;

use clap::{Args, Subcommand};
use hedgerow_consensus::snow::Parameters;
use hedgerow_ledger::bitcoin::Network;
use hedgerow_ledger::{Grant, Stakeholder};

#[cfg(feature = "sim")]
use super::sim::Seeds;
use crate::listen::ListenAddress;
use crate::settings::{LogFormat, LogLevel};

#[derive(Subcommand)]
pub(crate) enum Ledger {
    /// Run a local payment network of real processes until Ctrl-C
    Dev(Dev),
    /// Write the genesis and the keys of a new network
    Init(Init),
    /// Run one validator
    Serve(Serve),
    /// Make keys, show a balance, and pay
    Wallet(Wallet),
    /// Show the chance of a safety failure, and the expected polls
    Params(Params),
    /// Simulate networks with liars, double spends and faults; exit 1 on a violation
    #[cfg(feature = "sim")]
    Sim(Sim),
}

#[derive(Args)]
pub(crate) struct Dev {
    /// How many validators a new network has [default: 12]
    #[arg(long, value_parser = clap::value_parser!(u8).range(1..=100))]
    pub(crate) nodes: Option<u8>,
    /// Where the network's keys and data are kept
    #[arg(long, default_value = "hedgerow-ledger")]
    pub(crate) dir: PathBuf,
    /// The first validator's JSON-RPC port; the others follow
    #[arg(long, default_value_t = 18443, value_parser = clap::value_parser!(u16).range(1..))]
    pub(crate) port: u16,
    /// The coins of a new network [default: 50 bitcoins, for DIR/wallet.toml]
    #[arg(long, value_name = "ADDRESS=SATOSHIS", num_args = 1..)]
    pub(crate) fund: Vec<Grant>,
}

#[derive(Args)]
pub(crate) struct Init {
    /// Where to write; it must be empty or missing
    pub(crate) dir: PathBuf,
    /// A validator, the address at which its peers dial it, and its stake if that is not 1
    #[arg(long = "validator", alias = "member", value_name = "NAME=HOST:PORT[,STAKE]")]
    #[arg(required_unless_present = "genesis")]
    pub(crate) validators: Vec<Stakeholder>,
    /// A coin; no others are ever made
    #[arg(long, value_name = "ADDRESS=SATOSHIS", required_unless_present = "genesis")]
    pub(crate) fund: Vec<Grant>,
    /// Whose address prefixes to use: regtest, signet, testnet or bitcoin [default: regtest]
    #[arg(long, value_name = "NETWORK")]
    pub(crate) addresses: Option<Network>,
    /// Take everything from a genesis file instead
    #[arg(long, value_name = "FILE", conflicts_with_all = ["validators", "fund", "addresses", "Snow"])]
    pub(crate) genesis: Option<PathBuf>,
    #[command(flatten)]
    pub(crate) snow: Snow,
}

#[derive(Args)]
pub(crate) struct Serve {
    /// The validator's directory, as written by `ledger init`
    #[arg(value_name = "DIR/NAME")]
    pub(crate) dir: PathBuf,
    /// Serve JSON-RPC at HOST:PORT, or on loopback at PORT
    #[arg(long, value_name = "ADDR")]
    pub(crate) rpc: Option<ListenAddress>,
    #[command(flatten)]
    pub(crate) password: Password,
    /// Serve the dashboard, metrics, status and health checks at HOST:PORT, or on loopback at PORT
    #[arg(long, env = "HEDGEROW_HTTP", value_name = "ADDR")]
    pub(crate) http: Option<ListenAddress>,
    /// Listen for peers here instead of at the address that they dial
    #[arg(long, env = "HEDGEROW_PEER_LISTEN", value_name = "ADDR")]
    pub(crate) peer_listen: Option<ListenAddress>,
    /// How to log to standard error [default: text]
    #[arg(long, env = "HEDGEROW_LOG_FORMAT", value_name = "FORMAT")]
    pub(crate) log_format: Option<LogFormat>,
    /// How much to log [default: info]
    #[arg(long, env = "HEDGEROW_LOG_LEVEL", value_name = "LEVEL")]
    pub(crate) log_level: Option<LogLevel>,
    /// Stop when standard input closes, so that a validator never outlives its supervisor
    #[arg(long, hide = true)]
    pub(crate) supervised: bool,
}

#[derive(Args)]
pub(crate) struct Password {
    /// The password of JSON-RPC, which is needed beyond loopback, is this file's one line
    #[arg(long, global = true, env = "HEDGEROW_RPC_PASSWORD_FILE", value_name = "FILE")]
    pub(crate) rpc_password_file: Option<PathBuf>,
}

#[derive(Args)]
pub(crate) struct Wallet {
    #[command(subcommand)]
    pub(crate) command: WalletCommand,
    /// The wallet's keys and payments
    #[arg(long, global = true, default_value = "wallet.toml")]
    pub(crate) file: PathBuf,
    /// The node to ask, and to believe: HOST:PORT, or PORT on loopback
    #[arg(long, global = true, default_value = "18443", value_name = "ADDR")]
    pub(crate) rpc: ListenAddress,
    #[command(flatten)]
    pub(crate) password: Password,
}

#[derive(Subcommand)]
pub(crate) enum WalletCommand {
    /// Make a key, and the wallet if there is none, and print its address
    New {
        /// For Taproot instead of segwit
        #[arg(long)]
        taproot: bool,
        /// Whose address prefixes a new wallet uses [default: regtest]
        #[arg(long, value_name = "NETWORK")]
        addresses: Option<Network>,
    },
    /// Print each key's address
    Addresses,
    /// Print how many satoshis the wallet has
    Balance,
    /// List the coins and unfinished payments, and say what to do about any that are held up
    Coins,
    /// Pay, and wait until the payment is accepted; exit 1 if it is not
    Pay {
        /// Whom to pay
        address: String,
        /// How much
        #[arg(value_parser = clap::value_parser!(u64).range(1..))]
        satoshis: u64,
        /// Satoshis for each virtual byte
        #[arg(long, default_value_t = 1, value_name = "RATE")]
        fee_rate: u32,
        /// Pay even if an earlier payment of this amount to this address is unfinished
        #[arg(long)]
        again: bool,
        #[command(flatten)]
        patience: Patience,
    },
    /// Send the unfinished payments again, and wait for them; exit 1 unless all are accepted
    Resend {
        #[command(flatten)]
        patience: Patience,
    },
}

#[derive(Args)]
pub(crate) struct Patience {
    /// How long to wait
    #[arg(long, default_value_t = 60, value_name = "SECONDS", value_parser = clap::value_parser!(u64).range(..=3600))]
    pub(crate) timeout: u64,
}

#[derive(Args)]
pub(crate) struct Params {
    /// How many validators, of equal stake
    #[arg(long, default_value_t = 2000, value_parser = clap::value_parser!(u32).range(1..=1_000_000))]
    pub(crate) nodes: u32,
    /// The share of the stake that is faulty, such as 0.1 or 10%
    #[arg(long, default_value = "0.1", value_parser = share)]
    pub(crate) faulty: f64,
    #[command(flatten)]
    pub(crate) snow: Snow,
}

#[cfg(feature = "sim")]
#[derive(Args)]
pub(crate) struct Sim {
    #[command(flatten)]
    pub(crate) seeds: Seeds,
    /// The most stake that lies or loses its disk, such as 0.1 or 10%
    #[arg(long, default_value = "0.1", value_parser = share)]
    pub(crate) faulty: f64,
    #[command(flatten)]
    pub(crate) snow: Snow,
}

#[derive(Args)]
#[command(next_help_heading = "Snow's parameters")]
pub(crate) struct Snow {
    /// Start from the thesis's parameters instead of the defaults
    #[arg(long)]
    thesis: bool,
    /// How many units of stake a poll draws [default: 80]
    #[arg(long)]
    k: Option<u8>,
    /// The votes that move a preference [default: 50]
    #[arg(long, value_name = "VOTES")]
    alpha_preference: Option<u8>,
    /// The votes that extend a streak [default: 61]
    #[arg(long, value_name = "VOTES")]
    alpha_confidence: Option<u8>,
    /// The streak that accepts a payment which never had a rival [default: 20]
    #[arg(long, value_name = "POLLS")]
    beta_virtuous: Option<u32>,
    /// The streak that accepts any other [default: 40]
    #[arg(long, value_name = "POLLS")]
    beta_rogue: Option<u32>,
}

impl Snow {
    pub(crate) fn parameters(&self) -> anyhow::Result<Parameters> {
        let base = if self.thesis { Parameters::THESIS } else { Parameters::default() };
        let chosen = Parameters {
            k: self.k.unwrap_or(base.k),
            alpha_preference: self.alpha_preference.unwrap_or(base.alpha_preference),
            alpha_confidence: self.alpha_confidence.unwrap_or(base.alpha_confidence),
            beta_virtuous: self.beta_virtuous.unwrap_or(base.beta_virtuous),
            beta_rogue: self.beta_rogue.unwrap_or(base.beta_rogue),
            ..base
        };
        chosen.check().map_err(anyhow::Error::msg)
    }

    pub(crate) fn flags_for(it: &Parameters) -> String {
        let Parameters { k, alpha_preference, alpha_confidence, beta_virtuous, beta_rogue, .. } =
            it;
        format!(
            "--k {k} --alpha-preference {alpha_preference} --alpha-confidence {alpha_confidence} \
             --beta-virtuous {beta_virtuous} --beta-rogue {beta_rogue}"
        )
    }
}

fn share(text: &str) -> Result<f64, &'static str> {
    let (number, whole) = text.trim().strip_suffix('%').map_or((text, 1.0), |it| (it, 100.0));
    let share = number.trim().parse::<f64>().ok().map(|number| number / whole);
    share
        .filter(|it| (0.0..0.5).contains(it))
        .ok_or("expected a share below one half, such as 0.1 or 10%")
}
