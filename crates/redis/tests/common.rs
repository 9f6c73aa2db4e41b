use std::cell::Cell;
use std::num::NonZeroU64;
use std::sync::Arc;
use std::time::Duration;

use hedgerow_database::{AdminCommand, Database, Overview, RedisSessions};
use hedgerow_disk::MemoryDirectory;
use hedgerow_machine::{Context, LogTime, Request, StateMachine, Version};
use hedgerow_redis::{ServerInfo, Session, User, Verdict};
use hedgerow_store::{Checkpointer, Options};

/// How the first program of a [`session`] starts, up to its user.
pub(crate) const HEADER: &[u8] =
    b"\x02\x02\0\x01\x80\x60\x7c\xc6\x96\x84\xa7\x32\x2f\0\0\0\0\0\0\0\0\0\0";

pub(crate) struct Server {
    pub(crate) database: Database,
    pub(crate) store: Checkpointer,
    pub(crate) millis: u64,
    pub(crate) version: Version,
    pub(crate) info: Arc<ServerInfo>,
    pub(crate) connections: Cell<u64>,
}

pub(crate) fn session() -> Session {
    Session::new(1, Default::default())
}

/// A login as the user with that id. The session believes that it may do anything, unless its member knows better.
pub(crate) fn granted(id: u32) -> Verdict {
    let mut user = User::unrestricted();
    user.id = id;
    user.name = "app".into();
    Verdict::Granted(user.into())
}

pub(crate) fn requests(session: &mut Session, input: &str) -> Vec<Request> {
    session.input().extend_from_slice(input.as_bytes());
    std::iter::from_fn(|| session.next_request()).collect()
}

pub(crate) fn output(session: &mut Session) -> String {
    String::from_utf8_lossy(&session.output().take_all()).trim_end().replace("\r\n", " ")
}

impl Server {
    pub(crate) fn new() -> Self {
        let mut options = Options::default();
        options.hash_key = Some([7; 16]);
        let store = Checkpointer::open(Arc::new(MemoryDirectory::default()), &options).unwrap();
        let sessions = RedisSessions::new(NonZeroU64::MIN);
        let mut database = Database::new(sessions.clone());
        database.tables().into_iter().for_each(|(name, it)| *it = store.latest().table(name));
        let info = Arc::new(ServerInfo {
            registry: sessions.registry,
            gauges: sessions.gauges,
            ..ServerInfo::default()
        });
        Self {
            database,
            store,
            millis: 1_000_000,
            version: Version::LATEST,
            info,
            connections: Cell::new(0),
        }
    }

    /// A session that can wait and listen, until the next restart.
    pub(crate) fn connect(&self) -> Session {
        self.connections.set(self.connections.get() + 1);
        Session::new(self.connections.get(), self.info.clone())
    }

    pub(crate) fn pass(&mut self, millis: u64) {
        self.millis += millis;
        self.database.advance(self.now());
        self.database.release_events();
    }

    pub(crate) fn now(&self) -> LogTime {
        LogTime::from_micros(self.millis * 1000)
    }

    pub(crate) fn apply(&mut self, command: &[u8]) -> Vec<u8> {
        let mut context = Context::new(self.now(), [7; 32]).at_version(self.version);
        let reply = self.database.apply(command, &mut context);
        self.database.release_events();
        reply
    }

    pub(crate) fn administer(&mut self, command: AdminCommand) -> Result<Overview, String> {
        Overview::decode(&self.apply(&command.encode()))
    }

    pub(crate) fn grant(&mut self, name: &str) {
        self.administer(AdminCommand::SetAdministrator {
            name: name.into(),
            is_administrator: true,
        })
        .unwrap();
    }

    pub(crate) fn user(&mut self, name: &str) -> Arc<User> {
        self.administer(AdminCommand::Show(Some(name.into()))).unwrap().users.remove(0)
    }

    pub(crate) fn verdict_for(&mut self, name: &str) -> Verdict {
        Verdict::Granted(self.user(name))
    }

    /// A session that can wait and listen, as that user.
    pub(crate) fn log_in(&mut self, name: &str) -> Session {
        let mut session = self.connect();
        self.on(&mut session, "AUTH user password");
        session.on_verdict(self.verdict_for(name));
        assert_eq!(output(&mut session), "+OK");
        session
    }

    pub(crate) fn report_reads(&mut self) {
        self.info.registry.reads.take_reports().iter().for_each(|report| _ = self.apply(report));
    }

    pub(crate) fn feed(&mut self, session: &mut Session, input: &[u8]) {
        session.input().extend_from_slice(input);
        session.set_time(Duration::from_millis(self.millis));
        while let Some(request) = session.next_request() {
            let now = self.now();
            session.on_reply(Ok(match request {
                Request::Command(command) => {
                    self.database.advance(now);
                    self.apply(&command)
                }
                Request::Query(query) => self.database.query(&query, now),
                _ => unreachable!(),
            }));
        }
    }

    /// Commands are parted by semicolons.
    pub(crate) fn on(&mut self, session: &mut Session, commands: &str) -> String {
        self.feed(session, (commands.replace(';', "\n") + "\n").as_bytes());
        output(session)
    }

    pub(crate) fn run(&mut self, commands: &str) -> String {
        self.on(&mut session(), commands)
    }

    /// One command, whose words may hold anything.
    pub(crate) fn call(&mut self, words: &[&str]) -> String {
        self.call_on(&mut session(), words)
    }

    pub(crate) fn call_on(&mut self, session: &mut Session, words: &[&str]) -> String {
        let bulks = String::from_iter(words.iter().map(|it| format!("${}\r\n{it}\r\n", it.len())));
        self.feed(session, format!("*{}\r\n{bulks}", words.len()).as_bytes());
        output(session)
    }

    /// A session in RESP3, with the greeting left out of its output.
    pub(crate) fn connect_with_resp3(&mut self) -> Session {
        let mut session = self.connect();
        self.on(&mut session, "HELLO 3");
        session
    }

    /// A session that hears of events with these `classes`.
    pub(crate) fn listen_for_events(&mut self, classes: &str) -> Session {
        let mut listener = self.connect();
        self.on(
            &mut listener,
            &format!("CONFIG SET notify-keyspace-events E{classes}; PSUBSCRIBE __keyevent@*"),
        );
        listener
    }

    /// What such a session has heard, as `DATABASE:EVENT(KEY)` for each.
    pub(crate) fn events(&mut self, listener: &mut Session) -> String {
        let heard = self.on(listener, "");
        let event = |words: &[&str]| {
            format!("{}({})", words[6].replace("__keyevent@", "").replace("__", ""), words[8])
        };
        Vec::from_iter(Vec::from_iter(heard.split_whitespace()).chunks(9).map(event)).join(" ")
    }

    /// Goes on with nothing but a checkpoint.
    pub(crate) fn restart(&mut self) -> &mut Self {
        let changes = self.store.latest().freeze(self.database.tables());
        self.store.save(&changes, &mut self.database.snapshot(), 1).unwrap();
        let saved = self.store.latest();
        self.database = Database::default();
        self.database.restore(&mut saved.note()).unwrap();
        self.database.tables().into_iter().for_each(|(name, table)| *table = saved.table(name));
        self
    }

    /// How many records all tables have.
    pub(crate) fn records(&mut self) -> u64 {
        self.restart().store.latest().tables().map(|(_, keys)| keys).sum()
    }
}
