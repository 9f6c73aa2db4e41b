//! The wallet never signs two spends of one coin, whatever its processes and its nodes do.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Output, Stdio};

use hedgerow_bench::{Validators, wait_until};
use hedgerow_ledger::Grant;
use hedgerow_ledger::bitcoin::consensus::encode::deserialize_hex;
use hedgerow_ledger::bitcoin::{OutPoint, Transaction};
use serde_json::Value;
use tempfile::TempDir;

use super::{post, said};
use crate::common::{BINARY, text};

/// At the default rate, for a payment with one input.
const FEE: u64 = 166;

/// A network whose coins all belong to one wallet, and an empty wallet to pay.
struct Scene {
    network: Validators,
    wallet: PathBuf,
    payee_wallet: PathBuf,
    payee: String,
    scratch: TempDir,
}

fn spawn(wallet: &Path, port: u16, words: &[&str]) -> Child {
    let mut command = Command::new(BINARY);
    command.args(["ledger", "wallet", "--file", text(wallet), "--rpc", &port.to_string()]);
    command.args(words).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
}

/// All that a command printed, once it has exited with `code`.
#[track_caller]
fn ended(child: Child, code: i32) -> String {
    let Output { status, stdout, stderr } = child.wait_with_output().unwrap();
    let printed = String::from_utf8([stdout, stderr].concat()).unwrap();
    assert_eq!(status.code(), Some(code), "{printed}");
    printed
}

#[track_caller]
fn assert_has(printed: &str, part: &str) {
    assert!(printed.contains(part), "no {part:?} in: {printed}");
}

impl Scene {
    fn new(stakes: &[u64], coins: &[u64]) -> Self {
        let scratch = tempfile::tempdir().unwrap();
        let [wallet, payee_wallet] =
            ["wallet.toml", "payee.toml"].map(|it| scratch.path().join(it));
        let [address, payee] = [&wallet, &payee_wallet]
            .map(|it| said(&["ledger", "wallet", "--file", text(it), "new"]));
        let grants = coins.iter().map(|&satoshis| Grant { address: address.clone(), satoshis });
        let network = Validators::start(BINARY.as_ref(), stakes, grants.collect()).unwrap();
        Self { network, wallet, payee_wallet, payee, scratch }
    }

    fn spawn(&self, wallet: &Path, node: usize, words: &[&str]) -> Child {
        spawn(wallet, self.network.rpc_ports[node], words)
    }

    fn pay(&self, wallet: &Path, node: usize, rest: &str) -> Child {
        let words = Vec::from_iter(["pay", &self.payee].into_iter().chain(rest.split(' ')));
        self.spawn(wallet, node, &words)
    }

    fn coins(&self, wallet: &Path, node: usize) -> String {
        ended(self.spawn(wallet, node, &["coins"]), 0)
    }

    /// It fails unless all of that is free.
    fn balance(&self, wallet: &Path, node: usize) -> u64 {
        ended(self.spawn(wallet, node, &["balance"]), 0).trim().parse().unwrap()
    }

    fn copy_wallet(&self, name: &str) -> PathBuf {
        let copy = self.scratch.path().join(name);
        std::fs::copy(&self.wallet, &copy).unwrap();
        copy
    }

    fn restart(&mut self, node: usize) {
        self.network.processes[node] = None;
        self.network.spawn(node).unwrap();
        self.network.wait_for(node, |status| status.standing.ready).unwrap();
    }

    fn wait_until_accepted(&self, node: usize, count: u64) {
        self.network.wait_for(node, |status| status.standing.accepted == count).unwrap();
    }
}

/// Stands between the wallet and the first node, and checks every payment that passes.
struct Relay<'a> {
    scene: &'a Scene,
    listener: TcpListener,
    /// The bytes that were sent for each coin.
    spends: BTreeMap<OutPoint, String>,
}

/// What the relay does with a request.
enum Action {
    Pass,
    Answer(Value),
    KillBefore,
    KillAfter,
    /// It passes the request on, and closes the connection without the reply.
    LoseReply,
}

impl<'a> Relay<'a> {
    fn new(scene: &'a Scene) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        listener.set_nonblocking(true).unwrap();
        Self { scene, listener, spends: BTreeMap::new() }
    }

    /// Runs a command until it has ended. `choose` is given each request's method.
    fn run(&mut self, words: &[&str], mut choose: impl FnMut(&str) -> Action) -> Child {
        let mut child =
            spawn(&self.scene.wallet, self.listener.local_addr().unwrap().port(), words);
        while let Some(mut stream) = self.accept(&mut child) {
            let body = read_body(&stream);
            let calls: Value = serde_json::from_str(&body).unwrap();
            let method = calls[0]["method"].as_str().unwrap();
            if method == "sendrawtransaction" {
                self.check(calls[0]["params"][0].as_str().unwrap());
            }
            let pass = || post(self.scene.network.rpc_ports[0], "", &body).unwrap().1;
            let reply = match choose(method) {
                Action::Pass => pass(),
                Action::Answer(reply) => reply,
                Action::LoseReply => {
                    pass();
                    continue;
                }
                action @ (Action::KillBefore | Action::KillAfter) => {
                    if matches!(action, Action::KillAfter) {
                        pass();
                    }
                    child.kill().unwrap();
                    child.wait().unwrap();
                    break;
                }
            };
            write!(stream, "HTTP/1.0 200 OK\r\n\r\n{reply}").unwrap();
        }
        child
    }

    /// `None` once the child has ended.
    fn accept(&self, child: &mut Child) -> Option<TcpStream> {
        let next = || match self.listener.accept() {
            Ok((stream, _)) => Some(Some(stream)),
            Err(_) => child.try_wait().unwrap().map(|_| None),
        };
        wait_until("the wallet asks or ends", next).unwrap()
    }

    fn check(&mut self, hex: &str) {
        let file = std::fs::read_to_string(&self.scene.wallet).unwrap();
        assert!(file.contains(hex), "a payment was sent before it was recorded");
        for input in deserialize_hex::<Transaction>(hex).unwrap().input {
            let first = self.spends.entry(input.previous_output).or_insert(hex.into());
            assert_eq!(first, hex, "a coin was spent twice");
        }
    }
}

fn read_body(stream: &TcpStream) -> String {
    let mut reader = BufReader::new(stream);
    let head = reader.by_ref().lines().map(Result::unwrap).take_while(|line| !line.is_empty());
    let lengths = head.filter_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
    let mut body = vec![0; lengths.last().unwrap()];
    reader.read_exact(&mut body).unwrap();
    String::from_utf8(body).unwrap()
}

#[test]
fn payments_at_once_from_one_coin_through_several_nodes_are_all_accepted() {
    let scene = Scene::new(&[1, 1, 1], &[100_000]);
    let link = scene.scratch.path().join("link.toml");
    std::os::unix::fs::symlink(&scene.wallet, &link).unwrap();
    // Equal orders are separate payments as long as each one's process lives.
    let pays = [0, 1, 2].map(|node| [&scene.wallet, &link].map(|it| scene.pay(it, node, "1000")));
    let new_key = scene.spawn(&scene.wallet, 0, &["new"]);
    pays.into_iter().flatten().for_each(|pay| _ = ended(pay, 0));

    let address = ended(new_key, 0);
    assert_has(&ended(scene.spawn(&scene.wallet, 0, &["addresses"]), 0), &address);
    scene.wait_until_accepted(0, 6);
    assert_eq!(scene.balance(&scene.payee_wallet, 0), 6000);
    assert_eq!(scene.balance(&scene.wallet, 0), 100_000 - 6 * (1000 + FEE));
    assert_eq!(std::fs::read_dir(scene.scratch.path()).unwrap().count(), 3, "locks are left");
}

#[test]
fn a_payment_that_is_killed_at_any_step_is_made_once_by_a_retry_and_blocks_no_other() {
    let scene = Scene::new(&[1], &[1_000_000]);
    let mut relay = Relay::new(&scene);
    // This is what a kill during a write leaves behind.
    let draft = scene.wallet.with_added_extension("0123abcd.part");
    std::fs::write(&draft, "format = 2\naddr").unwrap();
    let mut payments = 0;
    let mut retries_that_resumed = 0;
    'steps: for fatal_request in 1.. {
        for is_passed_on in [false, true] {
            let mut requests = 0;
            let mut first = relay.run(&["pay", &scene.payee, "1000"], |_| {
                requests += 1;
                match (requests == fatal_request, is_passed_on) {
                    (false, _) => Action::Pass,
                    (true, false) => Action::KillBefore,
                    (true, true) => Action::KillAfter,
                }
            });
            if first.wait().unwrap().success() {
                break 'steps;
            }
            // The other payment needs the change of the killed one, if that was recorded.
            ended(relay.run(&["pay", &scene.payee, "1"], |_| Action::Pass), 0);
            let retry = ended(relay.run(&["pay", &scene.payee, "1000"], |_| Action::Pass), 0);
            retries_that_resumed += usize::from(retry.contains("an earlier run"));
            payments += 1;
            assert_eq!(scene.balance(&scene.payee_wallet, 0), payments * 1001);
        }
    }
    // Those were killed before and after sending, and before and after hearing the decision.
    assert!(retries_that_resumed >= 4, "{retries_that_resumed}");
    assert!(!draft.exists());
    assert_has(&ended(scene.spawn(&scene.wallet, 0, &["resend"]), 0), "no unfinished payment");
}

#[test]
fn a_lost_reply_is_survived_and_a_node_that_lags_gets_no_second_spend() {
    let scene = Scene::new(&[1], &[100_000]);
    let mut relay = Relay::new(&scene);
    let address = ended(scene.spawn(&scene.wallet, 0, &["addresses"]), 0);
    let scan = format!(
        r#"[{{"method": "scantxoutset", "params": ["start", ["addr({})"]]}}]"#,
        address.trim()
    );
    let (_, old_coins) = post(scene.network.rpc_ports[0], "", &scan).unwrap();

    let mut sends = 0;
    let paying = relay.run(&["pay", &scene.payee, "1000"], |method| {
        sends += usize::from(method == "sendrawtransaction");
        if sends == 1 { Action::LoseReply } else { Action::Pass }
    });
    ended(paying, 0);

    let mut stale_scans = 3;
    let mut lag = |method: &str| match method {
        "scantxoutset" if stale_scans > 0 => {
            stale_scans -= 1;
            Action::Answer(old_coins.clone())
        }
        _ => Action::Pass,
    };
    let hasty = relay.run(&["pay", &scene.payee, "2000", "--timeout", "0"], &mut lag);
    assert_has(&ended(hasty, 1), "100000 are spent");
    ended(relay.run(&["pay", &scene.payee, "2000"], &mut lag), 0);
    assert_eq!(scene.balance(&scene.payee_wallet, 0), 3000);
}

#[test]
fn undecided_payments_are_shown_and_kept_until_the_network_is_back() {
    let mut scene = Scene::new(&[1, 1], &[30_000, 20_000, 10_000]);
    let copy = scene.copy_wallet("copy.toml");
    scene.network.processes[1] = None;
    let pay = |wallet, rest| ended(scene.pay(wallet, 0, rest), 1);
    let first = pay(&scene.wallet, "1000 --timeout 0");
    let announcement = first.lines().next().unwrap();
    assert_has(&pay(&scene.wallet, "1000 --timeout 0 --fee-rate 5"), announcement);
    assert!(!pay(&scene.wallet, "1000 --timeout 0 --again").contains(announcement));
    assert_has(&pay(&scene.wallet, "15000 --timeout 0"), "no more became free in time");
    // A copy has no records, and learns of the spends from the node.
    assert_has(&pay(&copy, "15000 --timeout 0"), "50000 are pending");
    assert_has(&pay(&scene.wallet, "59000"), "too few to pay");

    let balance = ended(scene.spawn(&scene.wallet, 0, &["balance"]), 0);
    assert_has(&balance, "60000\nnote: 50000 of these satoshis are pending");
    let coins = scene.coins(&scene.wallet, 0);
    for part in ["30000 pending", "20000 pending", "10000 free", "is undecided"] {
        assert_has(&coins, part);
    }

    // The only node that had the payments loses its disk.
    scene.network.processes[0] = None;
    std::fs::remove_dir_all(scene.network.home(0).join("data")).unwrap();
    scene.network.spawn(1).unwrap();
    scene.restart(0);
    assert_has(&scene.coins(&scene.wallet, 0), "is not with this validator");
    assert_has(&ended(scene.spawn(&scene.wallet, 0, &["resend"]), 0), announcement);
    assert_eq!(scene.balance(&scene.payee_wallet, 0), 2000);
}

#[test]
fn a_fee_that_is_refused_holds_no_coin() {
    let scene = Scene::new(&[1], &[100_000_000]);
    let before = std::fs::read(&scene.wallet).unwrap();
    for (rate, cause) in [("0", "raise --fee-rate"), ("20000", "lower the fee rate")] {
        let paying = scene.pay(&scene.wallet, 0, &format!("1000 --fee-rate {rate}"));
        assert_has(&ended(paying, 1), cause);
        assert_eq!(std::fs::read(&scene.wallet).unwrap(), before);
    }
    ended(scene.pay(&scene.wallet, 0, "1000"), 0);
}

#[test]
fn coins_that_copies_of_a_wallet_froze_are_shown_and_come_back_once_one_side_can_win() {
    let mut scene = Scene::new(&[1, 1, 1], &[30_000, 20_000, 10_000]);
    let copies = ["a.toml", "b.toml", "c.toml"].map(|name| scene.copy_wallet(name));
    // Each validator prefers another spend of the largest coin. The second takes two coins.
    for (node, satoshis) in [1000, 40_000, 3000].into_iter().enumerate() {
        scene.network.processes.fill_with(|| None);
        scene.restart(node);
        ended(scene.pay(&copies[node], node, &format!("{satoshis} --timeout 0")), 1);
    }
    (0..3).for_each(|node| scene.restart(node));
    let wait_for_state = |node, part| {
        let is_shown = || scene.coins(&scene.wallet, node).contains(part).then_some(());
        wait_until(part, is_shown).unwrap();
    };
    wait_for_state(0, "50000 satoshis are contested");
    (0..3).for_each(|node| wait_for_state(node, "50000 satoshis are frozen"));
    assert_has(&ended(scene.pay(&scene.wallet, 0, "15000"), 1), "50000 are frozen");
    ended(scene.pay(&scene.wallet, 0, "500"), 0);

    // A validator that has lost its preference gives the first side two thirds of the stake. The
    // wallet has no record of that payment, and makes the same bytes from the same order.
    (0..3).for_each(|node| scene.wait_until_accepted(node, 1));
    scene.network.processes[2] = None;
    std::fs::remove_dir_all(scene.network.home(2).join("data")).unwrap();
    scene.restart(2);
    assert_has(&ended(scene.pay(&scene.wallet, 0, "1000"), 0), "an earlier run");

    // The loser's other coin is free again, even on the validator that preferred the loser.
    scene.wait_until_accepted(1, 2);
    assert_has(&ended(scene.spawn(&copies[1], 1, &["resend"]), 1), "it was rejected");
    assert_eq!(scene.balance(&copies[1], 1), 60_000 - 1500 - 2 * FEE);
    ended(scene.pay(&copies[1], 1, "55000"), 0);
}
