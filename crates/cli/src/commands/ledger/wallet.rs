//! `hedgerow ledger wallet`.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{anyhow, ensure};
use hedgerow_ledger::bitcoin::{Amount, FeeRate};
use hedgerow_ledger::rpc::Client;
use hedgerow_ledger::{
    Attempt, CoinState, Fate, Holdings, Key, Kind, Order, Outcome, Spender, Wallet,
};

use crate::arguments::ledger::{self as arguments, WalletCommand};
use crate::output::say;

/// What the owner can do about the coins in each state but the free one.
const ADVICE: [(CoinState, &str); 4] = [
    (
        CoinState::Pending,
        "Their change comes back once their payments are accepted. `wallet resend` sends this \
         wallet's payments again, and waits for them.",
    ),
    (
        CoinState::Contested,
        "Two payments spend one coin, and the validators are choosing. Once one wins, the other's \
         remaining coins are free again. Stop using any other copy of these keys.",
    ),
    (
        CoinState::Frozen,
        "The validators gave up on the payments that spend them. Sending one of those again starts \
         a new vote, which it wins if most of the stake prefers it. Use `wallet resend`, with \
         `--rpc` for each validator in turn. For a payment that this wallet has no record of, \
         repeat its `wallet pay` exactly, or send it again from the program that made it. If no \
         side has a majority, the coins cannot be recovered. Never sign another spend of them.",
    ),
    (CoinState::Spent, "This validator is behind. Wait, or ask another with `--rpc`."),
];

pub(super) async fn run(arguments: arguments::Wallet) -> anyhow::Result<()> {
    let node = &mut Client::new(arguments.rpc.to_string(), arguments.password.read()?);
    let path = &arguments.file;
    ensure!(
        path.exists() || matches!(arguments.command, WalletCommand::New { .. }),
        "there is no wallet {}; `hedgerow ledger wallet new` makes one",
        path.display()
    );
    match arguments.command {
        WalletCommand::New { taproot, addresses } => {
            let kind = if taproot { Kind::Taproot } else { Kind::Segwit };
            say!("{}", Wallet::add_key(path, &Key::new(kind, &mut rand::rng()), addresses)?);
        }
        WalletCommand::Addresses => {
            Wallet::open(path)?.addresses().iter().for_each(|address| say!("{address}"))
        }
        WalletCommand::Balance => show_balance(&Wallet::open(path)?.holdings(node).await?),
        WalletCommand::Coins => {
            let wallet = Wallet::open(path)?;
            show_coins(&wallet, &wallet.holdings(node).await?);
        }
        WalletCommand::Pay { address, satoshis, fee_rate, again, patience } => {
            let order = Order {
                to: &address,
                amount: Amount::from_sat(satoshis),
                fee_rate: FeeRate::from_sat_per_vb_u32(fee_rate),
                is_additional: again,
            };
            pay(Spender::new(path, node, Duration::from_secs(patience.timeout)), &order).await?;
        }
        WalletCommand::Resend { patience } => {
            resend(Spender::new(path, node, Duration::from_secs(patience.timeout)), path).await?;
        }
    }
    Ok(())
}

/// Scripts read the number, so all else goes to standard error.
fn show_balance(holdings: &Holdings) {
    say!("{}", holdings.balance().to_sat());
    for (state, _) in ADVICE {
        if let satoshis @ 1.. = holdings.total(state).to_sat() {
            eprintln!("note: {satoshis} of these satoshis are {state}; see `wallet coins`");
        }
    }
}

fn show_coins(wallet: &Wallet, holdings: &Holdings) {
    for coin in &holdings.coins {
        let own = coin.own_spend.map(|id| format!("in this wallet's payment {id}"));
        let other = coin.other_spend.map(|id| format!("in the unrecorded payment {id}"));
        let spends = Vec::from_iter(own.into_iter().chain(other)).join(" and ");
        let line = format!("{} {} {} {spends}", coin.name, coin.output.value.to_sat(), coin.state);
        say!("{}", line.trim_end());
    }
    for (signed, fate) in holdings.payments() {
        let fate = match fate {
            Fate::Accepted => "is accepted; `wallet resend` drops its record",
            Fate::Rejected => "is rejected; `wallet resend` drops its record",
            Fate::Pending => "is undecided",
            Fate::Unknown => "is not with this validator; `wallet resend` sends it",
        };
        let satoshis = signed.amount().to_sat();
        say!("\nThe payment {} of {satoshis} to {} {fate}.", signed.id(), wallet.payee(signed));
    }
    for (state, advice) in ADVICE {
        if let satoshis @ 1.. = holdings.total(state).to_sat() {
            say!("\n{satoshis} satoshis are {state}. {advice}");
        }
    }
}

async fn pay(mut spender: Spender<'_>, order: &Order<'_>) -> anyhow::Result<()> {
    let attempt = spender.begin(order).await?;
    if attempt.is_resumed {
        eprintln!(
            "note: an earlier run began this payment, so it is finished and not made twice; \
             `--again` makes a second one"
        );
    }
    complete(&mut spender, attempt).await
}

async fn resend(mut spender: Spender<'_>, path: &Path) -> anyhow::Result<()> {
    let ids = spender.resend().await?;
    if ids.is_empty() {
        say!("{} has no unfinished payment", path.display());
    }
    let mut failures = 0;
    for &id in &ids {
        let Some(attempt) = spender.resume(id)? else {
            say!("Another run has taken care of {id}, or is waiting for it");
            continue;
        };
        if let Err(failure) = complete(&mut spender, attempt).await {
            say!("Not accepted: {failure}");
            failures += 1;
        }
    }
    ensure!(failures == 0, "{failures} of {} payments were not accepted", ids.len());
    Ok(())
}

/// Sends a recorded payment, and fails unless it is accepted.
async fn complete(spender: &mut Spender<'_>, attempt: Attempt) -> anyhow::Result<()> {
    const KEPT: &str = "it stays in the wallet and may yet be accepted, so do not pay again: \
                        `wallet resend` finishes it, and `wallet coins` shows what holds it up";

    let signed = &attempt.signed;
    // Whoever loses the connection needs the id to find out what happened.
    say!(
        "Paying {} satoshis, and a fee of {}, in {}",
        signed.amount().to_sat(),
        signed.fee().to_sat(),
        signed.id()
    );
    let start = Instant::now();
    let outcome = spender.deliver(&attempt).await;
    let result = match &outcome {
        Outcome::Accepted => {
            say!("Accepted after {} ms", start.elapsed().as_millis());
            Ok(())
        }
        Outcome::Rejected { .. } => {
            Err(anyhow!("it was rejected, since another payment has spent one of its coins"))
        }
        Outcome::Invalid(cause) => Err(anyhow!("{cause}; nothing was paid, so raise --fee-rate")),
        Outcome::Undecided { obstacle: None } => Err(anyhow!("it is still undecided; {KEPT}")),
        Outcome::Undecided { obstacle: Some(cause) } => {
            Err(anyhow!("it is still undecided ({cause}); {KEPT}"))
        }
    };
    // The exit code must tell what became of the payment, whatever becomes of its record.
    if let Err(error) = spender.finish(attempt, &outcome) {
        eprintln!("warning: {error}; run `wallet resend` before the next payment");
    }
    result
}
