//! A data directory that this format's first release wrote must always open.

use std::path::Path;
use std::sync::Arc;

use hedgerow_consensus::{EngineKind, Scheme, Signer, SigningDomain};
use hedgerow_disk::OsDirectory;
use hedgerow_machine::Version;
use hedgerow_replica::{
    ByzantineConfig, Client, ClientConnection, ClientId, ClientKey, ClientMessage, Config, Contact,
    Event, GroupId, MemberId, Operation, Status, ValidatorSet,
};

use crate::common::{Process, config, time};

const ME: u8 = 3;

/// The administrator and the client share one, and each member has its id's.
fn signer(holder: u8) -> Signer {
    Signer::new([holder; 32], SigningDomain { cluster: 7, scheme: Scheme::Bls })
}

/// Opens the only voter of a cluster, and returns its machine's text and its status.
fn read(directory: &Path, engine: EngineKind) -> (String, Status) {
    let (me, is_signed) = (MemberId(ME.into()), engine == EngineKind::HotStuff);
    let key = is_signed.then(|| signer(ME).public_key());
    let voters = vec![Contact { id: me, name: "a".into(), address: "host:1".into(), key }];
    let clients = vec![ClientKey { name: "default".into(), key: signer(0).public_key() }];
    let validator_set =
        ValidatorSet { epoch: 1, voters: voters.clone(), clients, ..ValidatorSet::default() };
    let (mut member, mut proxy) = (Process::default(), Process::default());
    let mut config = Config { engine, ..config(me, voters) };
    if is_signed {
        proxy.driver.add_client(Client::new(
            GroupId::ROOT,
            signer(0),
            validator_set.clone(),
            time(0),
            2,
        ));
        let (administrator, rule) = (signer(0).public_key(), Default::default());
        config.byzantine =
            Some(ByzantineConfig { signer: signer(ME), rule, administrator, validator_set });
    }
    member.open(config, Arc::new(OsDirectory::lock(directory).unwrap()));
    let asked = if is_signed { &mut proxy } else { &mut member };
    asked.driver.request(time(0), GroupId::ROOT, Operation::Query("".into()), ());

    let (connection, client) = (ClientConnection(0), ClientId::of(&signer(0).public_key()));
    for now in (100..).step_by(100).map(time) {
        member.take_turn(now);
        proxy
            .io
            .events
            .extend(member.io.sent_to_client.drain(..).map(|bytes| Event::Message(me, bytes)));
        proxy.take_turn(now);
        let requests =
            proxy.io.sent.drain(..).map(|(_, bytes)| ClientMessage { connection, client, bytes });
        member.io.events.extend(requests.map(Event::Client));
        if let Some(text) = member.io.answer.take().or(proxy.io.answer.take()) {
            return (text, member.driver.replica(GroupId::ROOT).unwrap().status());
        }
    }
    unreachable!("time does not end")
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
    let (text, status) = read(copy.path(), founded_with);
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
