//! What a validator is sent: its peers' messages, its clients' payments and a genesis.

use std::sync::{Arc, LazyLock};
use std::time::Duration;

use hedgerow_consensus::Instant;
use hedgerow_consensus::snow::Voter;
use hedgerow_disk::MemoryDirectory;
use hedgerow_ledger::{Genesis, Input, Message, Output, Payment, Validator, Vertex};
use hedgerow_settings::SettingsFile;
use hedgerow_store::{Options, Store};

use crate::{BREAK, Target, messages, pinned};

const GENESIS_TEXT: &str = include_str!("../../ledger/tests/format-1/genesis.toml");
const POLLS_PER_MESSAGE: usize = 4;
const PAUSE: Duration = Duration::from_millis(30);

static GENESIS: LazyLock<Arc<Genesis>> =
    LazyLock::new(|| parse(GENESIS_TEXT).expect("it is pinned").into());

pub(crate) const LEDGER: Target = Target { name: "ledger", seeds, run };

fn parse(text: &str) -> Result<Genesis, String> {
    Genesis::parse(&SettingsFile::new("genesis.toml", text))
}

fn seeds() -> Vec<Vec<u8>> {
    let all = Vec::from_iter(pinned(include_str!("../../ledger/tests/format-1/messages.txt")));
    let Some(Message::Vertex(vertex)) = Message::decode(&all[0]) else {
        unreachable!("the first is a vertex")
    };
    // A payment starts with its version, and the marks of a witness.
    let payment = vertex.windows(6).position(|it| it == [2, 0, 0, 0, 0, 1]).expect("it has one");
    let payments = [Payment::decode(vertex.slice(payment..)).expect("it ends the vertex")];
    let rooted = Vertex::new(0, Vec::new(), &payments).expect("it is small");
    let rooted = Message::Vertex(rooted.bytes().clone()).encode();
    vec![all.join(BREAK), rooted.into(), payments[0].bytes().to_vec(), GENESIS_TEXT.into()]
}

fn run(input: &[u8]) {
    _ = str::from_utf8(input).map(parse);
    let mut options = Options::default();
    (options.threads, options.memory_bytes, options.hash_key) = (false, 1 << 16, Some([1; 16]));
    let store = Store::open_in(Arc::new(MemoryDirectory::default()), options);
    let (store, mut now) = (Arc::new(store.expect("it is new")), Instant::default());
    let validator = Validator::open(GENESIS.clone(), Voter(0), store.clone(), [0; 32], now);
    let (mut validator, mut inputs) = (validator.expect("it is new"), Vec::new());
    for message in messages(input) {
        inputs.push(Input::Message(Voter(1), message.to_vec().into()));
        inputs
            .extend(Payment::decode(message.to_vec().into()).map(|it| Input::Submit(0, it, None)));
        for _ in 0..POLLS_PER_MESSAGE {
            now = now + PAUSE;
            inputs.drain(..).for_each(|input| validator.handle(now, input));
            let carry_out = |output| match output {
                Output::Verify(mut checks) => {
                    checks.iter_mut().for_each(|check| check.run(Payment::verify));
                    inputs.push(Input::Verified(checks));
                }
                Output::Write(batch) => {
                    store.write(&batch).expect("it is in memory");
                    inputs.push(Input::Written);
                }
                _ => {}
            };
            validator.poll(now, carry_out).expect("no input stops a validator");
        }
    }
}
