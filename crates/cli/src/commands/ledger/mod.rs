//! `hedgerow ledger`: the payment network.

mod dev;
mod init;
mod params;
mod serve;
#[cfg(feature = "sim")]
mod sim;
mod wallet;

use anyhow::{Context, ensure};

use crate::arguments::ledger::{Ledger, Password};

pub(crate) async fn run(command: Ledger) -> anyhow::Result<()> {
    match command {
        Ledger::Dev(it) => dev::run(it).await,
        Ledger::Init(it) => init::run(it),
        Ledger::Serve(it) => serve::run(it).await,
        Ledger::Wallet(it) => wallet::run(it).await,
        Ledger::Params(it) => params::run(&it),
        #[cfg(feature = "sim")]
        Ledger::Sim(it) => sim::run(&it),
    }
}

impl Password {
    fn read(&self) -> anyhow::Result<Option<String>> {
        let Some(path) = &self.rpc_password_file else { return Ok(None) };
        let text = std::fs::read_to_string(path)
            .with_context(|| format!("cannot read {}", path.display()))?;
        let password = text.trim_start_matches('\u{feff}').trim();
        ensure!(
            password.lines().count() == 1,
            "{} must hold a password, on one line",
            path.display()
        );
        Ok(Some(password.into()))
    }
}
