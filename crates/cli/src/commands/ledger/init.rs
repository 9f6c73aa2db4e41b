use anyhow::Error;
use hedgerow_ledger::{Genesis, GenesisConfig};
use hedgerow_settings::SettingsFile;

use crate::arguments::ledger::Init;
use crate::output::say;

pub(super) fn run(init: Init) -> anyhow::Result<()> {
    let genesis = match &init.genesis {
        Some(path) => SettingsFile::read(path).and_then(|file| Genesis::parse(&file)),
        None => {
            let mut genesis_config = GenesisConfig::new(init.validators, init.fund);
            genesis_config.addresses = init.addresses.unwrap_or(genesis_config.addresses);
            genesis_config.snow = init.snow.parameters()?;
            Genesis::new(genesis_config)
        }
    };
    let genesis = genesis.map_err(Error::msg)?;
    hedgerow_ledger::init(&init.dir, &genesis)?;
    let first = init.dir.join(&genesis.genesis_config().validators[0].name);
    say!(
        "Wrote a new network to {}. Its coins are the outputs of {}.",
        init.dir.display(),
        genesis.txid()
    );
    say!("Copy each validator's directory to its machine, and run it like this:");
    say!("  hedgerow ledger serve {} --rpc 18443", first.display());
    Ok(())
}
