use std::time::{Duration, Instant};

use anyhow::bail;
use hedgerow_ledger::bitcoin::{Amount, FeeRate};
use hedgerow_ledger::rpc::Client;
use hedgerow_ledger::{Fate, Key, Kind, Wallet};

use super::arguments::{self, WalletCommand};
use crate::output::say;

pub(super) async fn run(arguments: arguments::Wallet) -> anyhow::Result<()> {
    let node = &mut Client::new(arguments.rpc.to_string(), arguments.password.read()?);
    let open = || match arguments.file.exists() {
        true => Ok(Wallet::open(&arguments.file)?),
        false => bail!(
            "there is no wallet {}; `hedgerow ledger wallet new` makes one",
            arguments.file.display()
        ),
    };
    match arguments.command {
        WalletCommand::New { taproot, addresses } => {
            let kind = if taproot { Kind::Taproot } else { Kind::Segwit };
            say!(
                "{}",
                Wallet::add_key(&arguments.file, &Key::new(kind, &mut rand::rng()), addresses)?
            );
        }
        WalletCommand::Addresses => {
            open()?.addresses().iter().for_each(|address| say!("{address}"))
        }
        WalletCommand::Balance => {
            let coins = open()?.coins(node).await?;
            say!("{}", coins.iter().map(|(_, coin)| u128::from(coin.value.to_sat())).sum::<u128>());
        }
        WalletCommand::Pay { address, satoshis, fee_rate, timeout } => {
            let (wallet, fee_rate) = (open()?, FeeRate::from_sat_per_vb_u32(fee_rate));
            let (payment, fee) = wallet.pay(
                wallet.coins(node).await?,
                (&address, Amount::from_sat(satoshis)),
                fee_rate,
            )?;
            let (id, start) = (payment.id(), Instant::now());
            // Whoever loses the connection needs the id to find out what happened.
            say!("Paying {satoshis} satoshis, and a fee of {}, in {id}", fee.to_sat());
            node.send(&[payment]).await?;
            match node.wait_for(&[id], Duration::from_secs(timeout)).await?[..] {
                [Fate::Accepted] => say!("Accepted after {} ms", start.elapsed().as_millis()),
                [Fate::Rejected] => {
                    bail!("it was rejected, since another payment has spent one of its coins")
                }
                _ => bail!(
                    "it is undecided after {timeout} s, and may yet be accepted; do not pay again"
                ),
            }
        }
    }
    Ok(())
}
