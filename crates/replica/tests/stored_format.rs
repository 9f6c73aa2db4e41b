//! A data directory that this format's first release wrote must always open.

use std::io::{self, Cursor, Read};
use std::path::Path;
use std::sync::Arc;

use hedgerow_consensus::{Instant, QuePaxa, Seat};
use hedgerow_disk::OsDirectory;
use hedgerow_replica::{
    Config, Context, Input, Limits, LogTime, Opened, Output, Replica, RequestId, StateMachine, Time,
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
struct Alone(Opened<QuePaxa, Text>, u64);

fn time(ticks: u64) -> Time {
    Time { now: Instant(ticks), wall: LogTime::from_micros(ticks) }
}

impl Alone {
    fn open(directory: &Path) -> Self {
        let seat = Seat::new(0, 1);
        let limits =
            Limits { segment_bytes: 16 << 10, checkpoint_bytes: 24 << 10, ..Limits::default() };
        let (config, engine) = (
            Config { cluster: 7, seat, entropy: 1 << 70 | 9, limits },
            QuePaxa::new(seat, 2, [0; 32]),
        );
        let directory = Arc::new(OsDirectory::lock(directory).unwrap());
        Self(Replica::open(config, engine, Text::default(), directory, || time(0)).unwrap(), 0)
    }

    fn ask(&mut self, request: Input<Text>) -> String {
        let (Opened { replica, log, snapshots }, mut inputs) = (&mut self.0, vec![request]);
        let mut answer = None;
        while answer.is_none() || !inputs.is_empty() {
            self.1 += 100;
            inputs.drain(..).for_each(|input| replica.handle(time(self.1), input));
            replica.poll(time(self.1), |output| match output {
                Output::Log(job) => inputs.push(Input::Completion(log.run(job))),
                Output::Snapshot(job) => inputs.push(Input::Completion(snapshots.run(job))),
                Output::Reply(_, reply) => answer = Some(reply.unwrap()),
                _ => panic!("a lone member sent or stopped"),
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

/// A checkpoint holds the first commands, decisions in the log the next, and only a register the last.
#[test]
fn the_pinned_directory_of_format_1_opens_whole() {
    let fixture = Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/format-1");
    if !fixture.exists() {
        let mut member = Alone::open(&fixture);
        for command in ["a", "b", "c", "d", "e", "f", "g", "h"] {
            member.ask(Input::Command(RequestId(0), command.into()));
        }
        panic!("wrote the missing fixture, which holds {}", member.read());
    }
    let copy = tempfile::tempdir().unwrap();
    for (name, bytes) in files(&fixture) {
        std::fs::write(copy.path().join(name), bytes).unwrap();
    }
    assert_eq!(
        Alone::open(copy.path()).read(),
        "a@200#38 b@600#23 c@800#90 d@1300#9 e@1500#91 f@1700#81 g@1900#22 h@2100#41 "
    );
}
