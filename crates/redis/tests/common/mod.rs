#![allow(dead_code, reason = "each test program uses a part")]

use std::sync::Arc;

use hedgerow::{Context, LogTime, Request, StateMachine};
use hedgerow_disk::MemoryDirectory;
use hedgerow_redis::{Keyspace, Session};
use hedgerow_store::{Checkpointer, Options};

pub(crate) struct Server {
    pub(crate) keyspace: Keyspace,
    pub(crate) store: Checkpointer,
    pub(crate) millis: u64,
}

pub(crate) fn session() -> Session {
    Session::new(1, Default::default())
}

pub(crate) fn requests(session: &mut Session, input: &str) -> Vec<Request> {
    session.input().extend_from_slice(input.as_bytes());
    std::iter::from_fn(|| session.next_request()).collect()
}

pub(crate) fn output(session: &mut Session) -> String {
    String::from_utf8_lossy(&session.output().split()).trim_end().replace("\r\n", " ")
}

impl Server {
    pub(crate) fn new() -> Self {
        let mut options = Options::default();
        options.hash_key = Some([7; 16]);
        let store = Checkpointer::open(Arc::new(MemoryDirectory::default()), &options).unwrap();
        let mut keyspace = Keyspace::default();
        keyspace.tables().into_iter().for_each(|(name, it)| *it = store.latest().table(name));
        Self { keyspace, store, millis: 1_000_000 }
    }

    pub(crate) fn now(&self) -> LogTime {
        LogTime::from_micros(self.millis * 1000)
    }

    pub(crate) fn feed(&mut self, session: &mut Session, input: &[u8]) {
        session.input().extend_from_slice(input);
        while let Some(request) = session.next_request() {
            let now = self.now();
            session.on_reply(Ok(match request {
                Request::Command(command) => {
                    self.keyspace.advance(now);
                    self.keyspace.apply(&command, &mut Context::new(now, [7; 32]))
                }
                Request::Query(query) => self.keyspace.query(&query, now),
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

    /// Goes on with nothing but a checkpoint.
    pub(crate) fn restart(&mut self) -> &mut Self {
        let changes = self.store.latest().freeze(self.keyspace.tables());
        self.store.save(&changes, &mut self.keyspace.snapshot(), 1).unwrap();
        let saved = self.store.latest();
        self.keyspace = Keyspace::default();
        self.keyspace.restore(&mut saved.note()).unwrap();
        self.keyspace.tables().into_iter().for_each(|(name, table)| *table = saved.table(name));
        self
    }

    pub(crate) fn stored_keys(&mut self) -> Vec<u64> {
        self.restart().store.latest().tables().map(|(_, keys)| keys).collect()
    }
}
