//! A data directory that this format's first release wrote must always open.

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use hedgerow_consensus::{AnyEngine, EngineKind, Instant, Realm, Scheme, Signer, Timing};
use hedgerow_disk::OsDirectory;
use hedgerow_replica::{
    Client, ClientId, ClientInput, ClientKey, ClientOutput, Config, Contact, Context, Input,
    Limits, LineId, Lineup, LogTime, Opened, Output, PeerId, Replica, RequestId, StateMachine,
    Time, Trust, Uptime, Version,
};

#[derive(Default)]
struct Text(Vec<u8>);

impl StateMachine for Text {
    fn apply(&mut self, command: &[u8], context: &mut Context) -> Vec<u8> {
        let (micros, random) = (context.now().as_micros(), context.random() % 100);
        self.0.extend([command, format!("@{micros}#{random} ").as_bytes()].concat());
        Vec::new()
    }

    fn query(&self, _: &[u8], _: LogTime) -> Vec<u8> {
        self.0.clone()
    }

    fn snapshot(&self) -> Box<dyn Read + Send> {
        Box::new(Cursor::new(self.0.clone()))
    }

    fn restore(&mut self, snapshot: &mut dyn Read) -> io::Result<()> {
        self.0.clear();
        snapshot.read_to_end(&mut self.0).map(drop)
    }
}

/// A cluster of one, whose jobs run at once and whose clock ticks with each poll.
struct Alone(Opened<AnyEngine, Text>, u64, Option<Client>);

/// The administrator and the client share one, and each member has its id's.
fn signer(holder: u8) -> Signer {
    Signer::new([holder; 32], Realm { cluster: 7, scheme: Scheme::Bls })
}

fn contact(id: u8, name: &str, address: &str, engine: EngineKind) -> Contact {
    let key = (engine == EngineKind::HotStuff).then(|| signer(id).public_key());
    Contact { id: PeerId(id.into()), name: name.into(), address: address.into(), key }
}

fn time(ticks: u64) -> Time {
    let uptime = Uptime { machine_boot: 1, now: Instant(ticks) };
    Time { now: Instant(ticks), wall: LogTime::from_micros(ticks), uptime }
}

impl Alone {
    fn open(directory: &Path, engine: EngineKind, session: u64) -> Self {
        let limits =
            Limits { segment_bytes: 16 << 10, checkpoint_bytes: 24 << 10, ..Limits::default() };
        let founders = vec![contact(3, "a", "host:1", engine)];
        let clients = vec![ClientKey { name: "default".into(), key: signer(0).public_key() }];
        let lineup = Lineup { epoch: 1, voters: founders.clone(), clients, ..Lineup::default() };
        let (administrator, rule) = (signer(0).public_key(), Default::default());
        let trust = Trust { signer: signer(3), rule, administrator, lineup };
        let trust = (engine == EngineKind::HotStuff).then_some(trust);
        let client =
            trust.as_ref().map(|it| Client::new(signer(0), it.lineup.clone(), time(0), session));
        let config = Config {
            cluster: 7,
            hash_key: [7; 16],
            me: PeerId(3),
            founders,
            engine,
            entropy: 1 << 70 | 9,
            limits,
            trust,
            is_salvaging: false,
        };
        let timing = Timing { window: 2, forced_delay: None };
        let engine = Box::new(move |terms| AnyEngine::new(terms, timing, [0; 32]));
        let directory = Arc::new(OsDirectory::lock(directory).unwrap());
        Self(
            Replica::open(config, engine, Text::default(), directory, || time(0)).unwrap(),
            0,
            client,
        )
    }

    fn ask(&mut self, request: Input<Text>) -> String {
        let (Opened { replica, log, snapshots }, mut inputs) = (&mut self.0, Vec::new());
        match (request, &mut self.2) {
            (Input::Command(id, it), Some(client)) => {
                client.handle(time(self.1), ClientInput::Command(id, it))
            }
            (Input::Query(id, it), Some(client)) => {
                client.handle(time(self.1), ClientInput::Query(id, it))
            }
            (request, _) => inputs.push(request),
        }
        let (mut answer, client_id) = (None, ClientId::of(&signer(0).public_key()));
        while answer.is_none() || !inputs.is_empty() {
            self.1 += 100;
            let now = time(self.1);
            inputs.drain(..).for_each(|input| replica.handle(now, input));
            replica.poll(now, |output| match (output, &mut self.2) {
                (Output::Log(job), _) => inputs.push(Input::Completion(log.run(job))),
                (Output::Snapshot(job), _) => inputs.push(Input::Completion(snapshots.run(job))),
                (Output::Reply(_, reply), _) => answer = Some(reply.unwrap()),
                (Output::Tell(_, it, _), Some(client)) => {
                    client.handle(now, ClientInput::Message(PeerId(3), it))
                }
                (Output::Contacts(_) | Output::Send(..), _) => {}
                _ => panic!("the member stopped"),
            });
            let Some(client) = &mut self.2 else { continue };
            client.poll(now, |output| match output {
                ClientOutput::Send(_, it, _) => {
                    inputs.push(Input::Client(LineId(0), client_id, it))
                }
                ClientOutput::Reply(_, reply) => answer = Some(reply.unwrap()),
                ClientOutput::Lineup(_) => {}
            });
        }
        String::from_utf8(answer.unwrap()).unwrap()
    }

    fn read(&mut self) -> String {
        self.ask(Input::Query(RequestId(0), "".into()))
    }
}

fn files(directory: &Path) -> Vec<(std::ffi::OsString, Vec<u8>)> {
    let read = |file: std::fs::DirEntry| (file.file_name(), std::fs::read(file.path()).unwrap());
    let mut files: Vec<_> = std::fs::read_dir(directory).unwrap().flatten().map(read).collect();
    files.sort();
    files
}

/// A checkpoint holds the first commands, decisions in the log the next, and only the engine's
/// records the last. One change of members is in the checkpoint, and one in the log.
fn read_fixture(engine: EngineKind) -> String {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join(format!("tests/format-1/{engine}"));
    let copy = tempfile::tempdir().unwrap();
    for (name, bytes) in files(&fixture) {
        std::fs::write(copy.path().join(name), bytes).unwrap();
    }
    let founded_with = if engine == EngineKind::HotStuff { engine } else { EngineKind::default() };
    let mut member = Alone::open(copy.path(), founded_with, 2);
    let (text, status) = (member.read(), member.0.replica.status());
    let names = Vec::from_iter(status.members.iter().map(|member| &*member.contact.name));
    assert_eq!((status.engine_kind, names), (engine, vec!["a", "aa", "gg"]));
    // The step to the latest version takes one epoch more than the fixture has.
    assert_eq!((status.epoch, status.version), (4, Version::LATEST));
    text
}

#[test]
fn the_pinned_directory_of_format_1_opens_whole_under_quepaxa() {
    assert_eq!(
        read_fixture(EngineKind::QuePaxa),
        "a@200#43 b@1200#38 c@1400#58 d@1600#46 e@1800#97 f@2000#39 g@2500#18 h@3200#25 "
    );
}

#[test]
fn the_pinned_directory_of_format_1_opens_whole_under_racs() {
    assert_eq!(
        read_fixture(EngineKind::Racs),
        "a@200#43 b@1200#38 c@1400#58 d@1600#46 e@1800#97 f@2000#39 g@2200#18 h@3100#25 "
    );
}

#[test]
fn the_pinned_directory_of_format_1_opens_whole_under_rabia() {
    assert_eq!(
        read_fixture(EngineKind::Rabia),
        "a@200#43 b@700#38 c@900#58 d@1400#46 e@1600#97 f@1800#39 g@2000#18 h@2800#25 "
    );
}

#[test]
fn the_pinned_directory_of_format_1_opens_whole_under_hotstuff() {
    assert_eq!(
        read_fixture(EngineKind::HotStuff),
        "a@40300#26 b@41900#75 c@42900#38 d@43600#58 e@44600#46 f@45300#97 g@46300#39 h@47900#16 "
    );
}
