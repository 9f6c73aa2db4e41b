//! The payment network: on real processes, and simulated with thousands of nodes.

use std::num::NonZero;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use anyhow::ensure;
use hedgerow_ledger::bitcoin::secp256k1::{Message, PublicKey, Secp256k1, SecretKey};
use hedgerow_ledger::{Fate, Kind, Payment};
use hedgerow_sim::ledger::{Payer, Survey, mean_round_trip, survey};
use tokio::runtime::Builder;
use tokio::task::JoinSet;

use super::Lab;
use crate::report::{Plot, Table};
use crate::statistics::{median, medians, millis, quantile};
use crate::{Outcome, Validators};

const NODES: usize = 12;
const LONE_PAYMENTS: usize = 20;
const PAYMENTS: usize = 50_000;

/// One payment in this many has a second input, which makes their mean size 250 bytes.
const TWO_INPUTS_EVERY: usize = 5;

/// Each validator has this many clients, and each of those this many payments under way.
const CLIENTS_PER_NODE: usize = 6;
const PAYMENTS_PER_CLIENT: usize = 64;

const PATIENCE: Duration = Duration::from_secs(60);

/// Twelve validators, beside what the same cores do with nothing but signatures.
pub fn payments(lab: &Lab) -> anyhow::Result<Outcome> {
    let [lone, slowest, bytes, rate, ceiling, share] = medians(lab.rounds, || measure(lab))?;
    let mut table = Table::new(["12 validators", "Figure"]);
    for (name, figure) in [
        ("A lone payment is accepted on every node, median", format!("{lone:.0} ms")),
        ("The slowest of 20", format!("{slowest:.0} ms")),
        ("Size of a payment under load", format!("{bytes:.0} bytes")),
        ("Payments accepted on every node", format!("{rate:.0} a second")),
        ("Ceiling: every node verifies every signature", format!("{ceiling:.0} a second")),
        ("Share of the ceiling", format!("{:.0}%", share * 100.0)),
    ] {
        table.push([name.into(), figure]);
    }
    Ok(Outcome::real("Payments", table))
}

fn measure(lab: &Lab) -> anyhow::Result<[f64; 6]> {
    let (mut payer, signatures) =
        (Payer::new(Kind::Segwit), PAYMENTS + PAYMENTS / TWO_INPUTS_EVERY);
    let network =
        Validators::start(&lab.binary, &[1; NODES], payer.grants(LONE_PAYMENTS + signatures))?;
    let coins = Payer::first_coins(&network.genesis);
    let mut coins = coins.iter();
    let mut pay = |inputs| payer.pay(&Vec::from_iter(coins.by_ref().take(inputs)));
    let lone = Vec::from_iter((0..LONE_PAYMENTS).map(|_| pay(1)));
    let load =
        Vec::from_iter((0..PAYMENTS).map(|it| pay(1 + usize::from(it % TWO_INPUTS_EVERY == 0))));
    let bytes = load.iter().map(|it| it.bytes().len()).sum::<usize>() as f64 / PAYMENTS as f64;

    let runtime = Builder::new_current_thread().enable_all().build()?;
    lab.note("lone payments");
    let times = runtime.block_on(one_by_one(&network, &lone))?;
    lab.note("load");
    let (before, start) = (verifications_per_second(), Instant::now());
    runtime.block_on(saturate(&network, load))?;
    let all = (LONE_PAYMENTS + PAYMENTS) as u64;
    (0..NODES).try_for_each(|node| network.wait_for(node, |it| it.standing.accepted == all))?;
    let rate = PAYMENTS as f64 / start.elapsed().as_secs_f64();
    let is_verified_once =
        |node| network.status(node).is_some_and(|it| it.standing.verified == all);
    ensure!((0..NODES).all(is_verified_once), "a node did not verify each payment exactly once");
    drop(network);

    let verifications = (before + verifications_per_second()) / 2.0;
    let ceiling = verifications / (NODES * signatures) as f64 * PAYMENTS as f64;
    Ok([median(times.clone()), quantile(times, 1.0), bytes, rate, ceiling, rate / ceiling])
}

async fn one_by_one(network: &Validators, payments: &[Arc<Payment>]) -> anyhow::Result<Vec<f64>> {
    let (mut clients, mut times) =
        (Vec::from_iter((0..NODES).map(|it| network.client(it))), Vec::new());
    for (number, payment) in payments.iter().enumerate() {
        let start = Instant::now();
        let ids = clients[number % NODES].send(&[payment]).await?;
        for client in &mut clients {
            ensure!(
                client.wait_for(&ids, PATIENCE).await? == [Fate::Accepted],
                "a payment was not accepted"
            );
        }
        times.push(millis(start.elapsed()));
    }
    Ok(times)
}

async fn saturate(network: &Validators, payments: Vec<Arc<Payment>>) -> anyhow::Result<()> {
    let batches = Vec::from_iter(payments.chunks(PAYMENTS_PER_CLIENT).map(<[_]>::to_vec));
    let (batches, mut clients) = (Arc::new(Mutex::new(batches)), JoinSet::new());
    for node in (0..NODES).cycle().take(NODES * CLIENTS_PER_NODE) {
        let (mut client, batches) = (network.client(node), batches.clone());
        let next = move || batches.lock().expect("no client panics").pop();
        clients.spawn(async move {
            while let Some(batch) = next() {
                let ids = client.send(&batch).await?;
                let fates = client.wait_for(&ids, PATIENCE).await?;
                ensure!(fates.iter().all(|&it| it == Fate::Accepted), "a payment was not accepted");
            }
            Ok(())
        });
    }
    clients.join_all().await.into_iter().collect()
}

/// Of bare ECDSA signatures, on all cores, with no script and no hashing.
fn verifications_per_second() -> f64 {
    const EACH: u32 = 20_000;
    let curve = Secp256k1::new();
    let signed = Vec::from_iter((1..=200).map(|it| {
        let (secret, message) = (
            SecretKey::from_slice(&[it; 32]).expect("it is a key"),
            Message::from_digest([!it; 32]),
        );
        (message, curve.sign_ecdsa(&message, &secret), secret.public_key(&curve).serialize())
    }));
    let verify = || {
        for (message, signature, key) in signed.iter().cycle().take(EACH as usize) {
            let key = PublicKey::from_slice(key).expect("it is a key");
            curve.verify_ecdsa(message, signature, &key).expect("it is signed");
        }
    };
    let (cores, start) =
        (std::thread::available_parallelism().map_or(1, NonZero::get), Instant::now());
    std::thread::scope(|scope| (0..cores).for_each(|_| drop(scope.spawn(verify))));
    f64::from(EACH) * cores as f64 / start.elapsed().as_secs_f64()
}

fn latency(survey: &Survey, share: f64) -> f64 {
    quantile(survey.latencies.iter().copied().map(millis), share)
}

/// The thesis's parameters, with 125 to 2,000 nodes in twenty cities.
pub fn thousands(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table = Table::new([
        "Nodes",
        "Messages a node sends for a payment",
        "To 125 nodes",
        "Bytes",
        "Median",
        "Slowest",
    ]);
    let (mut rows, mut first) = (Vec::new(), None);
    for nodes in [125, 250, 500, 1000, 2000] {
        lab.note(format!("{nodes} nodes"));
        let survey = survey(nodes, 0.0, 0)?;
        table.push([
            nodes.to_string(),
            format!("{:.2}", survey.messages),
            format!(
                "{:+.1}%",
                (survey.messages / *first.get_or_insert(survey.messages) - 1.0) * 100.0
            ),
            format!("{:.0}", survey.bytes),
            format!("{:.0} ms", latency(&survey, 0.5)),
            format!("{:.0} ms", latency(&survey, 1.0)),
        ]);
        rows.push((nodes as f64, survey));
    }
    let title = format!(
        "Twenty cities, with round trips of {:.0} ms on average",
        millis(mean_round_trip())
    );
    let mut plot = Plot::new(&title, "Nodes", "Seconds, or messages");
    plot.add(
        "Messages a node sends for a payment",
        rows.iter().map(|(nodes, it)| (*nodes, it.messages)),
    );
    plot.add(
        "Median seconds to acceptance",
        rows.iter().map(|(nodes, it)| (*nodes, latency(it, 0.5) / 1e3)),
    );
    Ok(Outcome::simulated("125 to 2,000 validators", table).and_plot(plot))
}

/// A simulated network of 250 nodes, where some payments have a rival.
pub fn double_spends(lab: &Lab) -> anyhow::Result<Outcome> {
    let mut table =
        Table::new(["Payments with a rival", "Median of the honest ones", "To none", "Slowest"]);
    let (mut rows, mut first) = (Vec::new(), None);
    for percent in [0.0, 10.0, 25.0] {
        lab.note(format!("{percent}%"));
        let survey = survey(250, percent / 100.0, 0)?;
        let [median, slowest] = [0.5, 1.0].map(|share| latency(&survey, share));
        let ratio = median / *first.get_or_insert(median);
        table.push([
            format!("{percent}%"),
            format!("{median:.0} ms"),
            format!("{ratio:.2}"),
            format!("{slowest:.0} ms"),
        ]);
        rows.push((percent, median, slowest));
    }
    let mut plot = Plot::new(
        "Honest payments beside double spends",
        "Percent of payments with a rival",
        "Milliseconds to acceptance",
    );
    plot.add("Slowest", rows.iter().map(|it| (it.0, it.2)));
    plot.add("Median", rows.iter().map(|it| (it.0, it.1)));
    Ok(Outcome::simulated("Double spends among 250 validators", table).and_plot(plot))
}
