//! What has been stored or sent must be understood by every later version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;
use hedgerow_ledger::bitcoin::{Amount, TxOut, Txid};
use hedgerow_ledger::{
    Answer, Fault, Genesis, Input, Message, Output, Payment, Validator, Vertex, Wallet, Want, sign,
};
use hedgerow_settings::SettingsFile;
use hedgerow_store::{Options, Store};

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1").join(name)
}

fn genesis_text() -> String {
    std::fs::read_to_string(fixture("genesis.toml")).unwrap()
}

fn parse(text: &str) -> Result<Genesis, String> {
    Genesis::parse(&SettingsFile::new("genesis.toml", text))
}

/// From the genesis's coin of that number, back to its owner.
fn payment(coin: usize, satoshis: u64) -> Arc<Payment> {
    let key = Wallet::open(&fixture("wallet.toml")).unwrap().keys()[1].clone();
    let genesis = parse(&genesis_text()).unwrap();
    let (name, coin) = genesis.coins().nth(coin).unwrap();
    let output = TxOut { value: Amount::from_sat(satoshis), script_pubkey: key.script() };
    Payment::new(&sign(&[(name, coin.clone(), &key)], vec![output])).unwrap()
}

/// The validator with almost all the stake.
struct Alone {
    validator: Validator,
    store: Arc<Store>,
    now: Instant,
}

impl Alone {
    fn open(directory: &Path, genesis: &str, voter: u32) -> Result<Self, Fault> {
        let mut options = Options::default();
        (options.threads, options.memory_bytes, options.hash_key) = (false, 1 << 17, Some([1; 16]));
        let (store, now) = (Arc::new(Store::open(directory, options)?), Instant::default());
        let validator = Validator::open(
            parse(genesis).unwrap().into(),
            Voter(voter),
            store.clone(),
            [0; 32],
            now,
        )?;
        Ok(Self { validator, store, now })
    }

    fn run(&mut self, input: Option<Input>, millis: u32) {
        let mut inputs = Vec::from_iter(input);
        for _ in 0..millis {
            self.now = self.now + Duration::from_millis(1);
            inputs.drain(..).for_each(|input| self.validator.handle(self.now, input));
            let carry_out = |output| match output {
                Output::Verify(mut checks) => {
                    checks.iter_mut().for_each(|check| check.run(Payment::verify));
                    inputs.push(Input::Verified(checks));
                }
                Output::Write(batch) => {
                    inputs.push(self.store.write(&batch).map(|()| Input::Written).unwrap())
                }
                _ => {}
            };
            self.validator.poll(self.now, carry_out).unwrap();
        }
        inputs.into_iter().for_each(|input| self.validator.handle(self.now, input));
    }

    fn hear(&mut self, payments: &[Arc<Payment>], millis: u32) {
        let vertex = Vertex::new(0, Vec::new(), payments).unwrap();
        self.run(
            Some(Input::Message(Voter(1), Message::Vertex(vertex.bytes().clone()).encode())),
            millis,
        );
    }

    fn fates(&self, payments: &[Arc<Payment>]) -> Vec<Option<bool>> {
        payments.iter().map(|it| self.validator.accounts().is_accepted(it.id()).unwrap()).collect()
    }
}

#[test]
fn a_store_of_format_1_opens_with_its_decisions_and_its_preferences() {
    let payments = [payment(0, 9000), payment(0, 8000), payment(1, 7000), payment(1, 6000)];
    if !fixture("data").exists() {
        let mut alone = Alone::open(&fixture("data"), &genesis_text(), 0).unwrap();
        alone.run(None, 1);
        alone.hear(&payments[..2], 500);
        alone.store.checkpoint().unwrap();
        alone.hear(&payments[3..], 5);
        alone.hear(&payments[2..3], 5);
        panic!("wrote the missing fixture");
    }
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(fixture("data")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let other_genesis = genesis_text().replace("pinned", "other");
    for (genesis, voter) in [(&genesis_text(), 1), (&other_genesis, 0)] {
        assert!(matches!(Alone::open(copy.path(), genesis, voter), Err(Fault::ForeignData)));
    }

    let mut alone = Alone::open(copy.path(), &genesis_text(), 0).unwrap();
    assert_eq!(alone.fates(&payments), [Some(true), Some(false), None, None]);
    alone.run(None, 500);
    assert_eq!(alone.fates(&payments), [Some(true), Some(false), Some(false), Some(true)]);
    let accounts = alone.validator.accounts();
    assert_eq!(accounts.payment(payments[0].id()).unwrap().unwrap().bytes(), payments[0].bytes());
    assert_eq!((accounts.coins().count(), accounts.burnt_satoshis().unwrap()), (2, 5000));
}

#[test]
fn a_genesis_keeps_its_id_however_it_is_saved_and_wherever_validators_move() {
    let text = genesis_text();
    let untidy = format!("\u{feff}{}", text.replace('\n', "  \r\n").replace("\"bcrt", "\" bcrt"));
    for text in [
        &text,
        &untidy,
        &text.replace("127.0.0.1", "elsewhere"),
        &parse(&text).unwrap().to_string(),
    ] {
        assert_eq!(
            parse(text).unwrap().txid().to_string(),
            "40cfa0cd2177c01f84593de8c99d73872ca164102ed542cffe3d711ad3259813"
        );
    }
    for (old, new, cause) in [
        ("format = 1", "format = 2", "has format 2"),
        ("stake = 1\n", "stake = 0\n", "every stake must be at least 1"),
        ("stake = 1\n", "steak = 1\n", "the nearest valid one is `stake`"),
        ("name = \"b\"", "name = \"A\"", "two validators have A in common"),
        ("name = \"b\"", "name = \"../b\"", "must be 1 to 240 letters"),
        ("k = 80", "k = 60", "alpha_confidence <= k must hold"),
        ("satoshis = 10000", "satoshis = 2100000000000000", "more than 21 million"),
        ("\"regtest\"", "\"bitcoin\"", "is not a bitcoin address"),
    ] {
        let error = parse(&text.replace(old, new)).unwrap_err();
        assert!(error.contains(cause) && error.lines().count() == 1, "{error}");
    }
}

#[test]
fn a_wallet_of_format_1_has_its_addresses() {
    let addresses = Wallet::open(&fixture("wallet.toml")).unwrap().addresses();
    // Those of the private key 1, which anybody can work out.
    assert_eq!(
        Vec::from_iter(addresses.iter().map(ToString::to_string)),
        [
            "bcrt1qw508d6qejxtdg4y5r3zarvary0c5xw7kygt080",
            "bcrt1pmfr3p9j00pfxjh0zmgp99y8zftmd3s5pmedqhyptwy6lm87hf5ssm803es"
        ]
    );
}

#[test]
fn a_wallet_of_either_format_keeps_all_that_it_has_when_it_is_written_again() {
    for format in ["format-1", "format-2"] {
        let original = fixture("..").join(format).join("wallet.toml");
        let scratch = tempfile::tempdir().unwrap();
        let copy = scratch.path().join("wallet.toml");
        std::fs::copy(&original, &copy).unwrap();
        Wallet::add_key(&copy, &Wallet::open(&copy).unwrap().keys()[0], None).unwrap();

        let read = |path| std::fs::read_to_string(path).unwrap().parse::<toml::Table>().unwrap();
        let mut written = read(&copy);
        written["keys"].as_array_mut().unwrap().pop();
        assert_eq!(written, read(&original), "{format}");
    }
}

#[test]
fn the_messages_of_protocol_1_keep_their_bytes() {
    let parent = Vertex::new(1, Vec::new(), &[payment(0, 9000)]).unwrap();
    let child = Vertex::new(2, vec![parent.id()], &[payment(1, 9000)]).unwrap();
    let id: Txid = payment(0, 9000).id();
    let messages = [
        Message::Vertex(child.bytes().clone()),
        Message::Fetch(vec![Want::Vertex(child.id()), Want::Payment(id)]),
        Message::Query(3, vec![parent.id()]),
        Message::Votes(3, vec![Answer { votes: 5, floor: 6 }, Answer::NONE], vec![child.id()]),
        Message::Offer(vec![child.id()]),
        Message::Standing { accepted: 300, asks: true },
        Message::List(4, 200),
        Message::Listed(4, vec![id], 201),
        Message::Confirm(5, vec![id]),
        Message::Confirmed(5, vec![true, false]),
    ];
    let text = String::from_iter(messages.iter().map(|it| hex::encode(it.encode()) + "\n"));
    if !fixture("messages.txt").exists() {
        std::fs::write(fixture("messages.txt"), &text).unwrap();
        panic!("wrote the missing fixture");
    }
    assert_eq!(std::fs::read_to_string(fixture("messages.txt")).unwrap(), text);
    assert!(messages.iter().all(|it| Message::decode(&it.encode()).as_ref() == Some(it)));
}
