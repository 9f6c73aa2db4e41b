//! A state machine that keeps its commands, and a host whose jobs and messages take no time.

use std::collections::BTreeMap;
use std::io::{self, Cursor, Read};
use std::sync::Arc;

use bytes::Bytes;
use hedgerow_consensus::{AnyEngine, EngineKind, Instant, Timing};
use hedgerow_disk::Directory;
use hedgerow_machine::{Context, LogTime, StateMachine, Version};
use hedgerow_replica::{
    Answer, ClientConnection, Config, Contact, Contacts, Driver, EngineMaker, Event, Fault,
    FoundersMet, GroupId, Host, Job, Limits, MemberId, Priority, Replica, Reply, Time, Uptime,
    ValidatorSet, Worker,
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

pub(crate) fn time(ticks: u64) -> Time {
    let uptime = Uptime { machine_boot: 1, now: Instant(ticks) };
    Time { now: Instant(ticks), wall: LogTime::from_micros(ticks), uptime }
}

pub(crate) fn config(me: MemberId, founders: Vec<Contact>) -> Config {
    Config {
        cluster: 7,
        group: GroupId::ROOT,
        hash_key: [7; 16],
        me,
        founders,
        engine: EngineKind::default(),
        entropy: 1 << 70 | 9,
        limits: Limits { segment_bytes: 16 << 10, checkpoint_bytes: 24 << 10, ..Limits::default() },
        byzantine: None,
        supported: Version::LATEST,
        is_salvaging: false,
        has_peers: true,
        owns_directory: true,
    }
}

#[derive(Default)]
pub(crate) struct Io {
    workers: BTreeMap<GroupId, [Worker; 3]>,
    /// What the driver is given at its next turn.
    pub(crate) events: Vec<Event>,
    pub(crate) sent: Vec<(MemberId, Bytes)>,
    pub(crate) sent_to_client: Vec<Bytes>,
    pub(crate) peers: Vec<MemberId>,
    pub(crate) answer: Option<String>,
}

impl Host for Io {
    type Caller = ();

    fn send(&mut self, to: MemberId, message: Bytes, _: Priority) {
        self.sent.push((to, message));
    }

    fn send_to_client(&mut self, _: ClientConnection, message: Bytes, _: Priority) {
        self.sent_to_client.push(message);
    }

    fn set_contacts(&mut self, contacts: Contacts) {
        self.peers = contacts.peers.iter().map(|peer| peer.id).collect();
    }

    fn start_job(&mut self, group: GroupId, job: Job) {
        let worker = &mut self.workers.get_mut(&group).unwrap()[job.worker() as usize];
        self.events.push(Event::Completion(group, worker.run(job)));
    }

    fn answer(&mut self, answer: Answer<()>) {
        let Reply::Machine(reply) = answer.result.unwrap() else { panic!("the machine was asked") };
        self.answer = Some(String::from_utf8(reply).unwrap());
    }

    fn record_founding(&mut self, group: GroupId, _: FoundersMet) {
        self.events.push(Event::Found(group));
    }

    fn record_validators(&mut self, _: ValidatorSet) {}

    fn pause_execution(&mut self, _: usize) -> Option<Instant> {
        None
    }

    fn on_stopped(&mut self, _: GroupId, outcome: Result<(), Fault>) {
        panic!("the member stopped: {outcome:?}");
    }
}

#[derive(Default)]
pub(crate) struct Process {
    pub(crate) driver: Driver<()>,
    pub(crate) io: Io,
}

impl Process {
    pub(crate) fn open(&mut self, config: Config, directory: Arc<dyn Directory>) {
        let (group, timing) = (config.group, Timing { window: 2, forced_delay: None });
        let make_engine: EngineMaker =
            Box::new(move |config| Box::new(AnyEngine::new(config, timing, [0; 32])));
        let opened =
            Replica::open(config, make_engine, Box::new(Text::default()), directory, &|| time(0))
                .unwrap();
        self.driver.add_replica(opened.replica);
        self.io.workers.insert(group, opened.workers);
    }

    pub(crate) fn take_turn(&mut self, now: Time) {
        self.io.events.drain(..).for_each(|event| self.driver.handle(now, event));
        self.driver.poll(now, &mut self.io);
    }
}
