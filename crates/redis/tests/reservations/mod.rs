//! Commands that do not fit the allowance, which is made so small here that few do.

mod conflicts;
mod endings;
mod equivalence;
mod workers;

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hedgerow_database::AdminCommand;
use hedgerow_machine::{Context, Request, RequestError, Response, StateMachine, VouchedReply};
use hedgerow_redis::{Session, SimpleUser, Slices};

use crate::common::*;

const SLICES: Slices = Slices { allowance: 20_000, changes_per_piece: 4, reply_piece_bytes: 64 };

/// Takes more than the allowance, and does nothing.
const SLOWLY: &str = "for i = 1, 3e4 do end";

const FILL: &str = "for i = 1, 300 do redis.call('sadd', KEYS[1], i) end";

/// The member that clients talk to, and one that only applies and often starts again from a checkpoint.
struct Pair {
    origin: Server,
    other: Server,
    /// False where commands stand for those that a HotStuff proxy has signed.
    is_trusted: bool,
    longest_command: usize,
}

/// A session, and its requests that have run and whose replies it has yet to get.
struct Client {
    session: Session,
    answers: VecDeque<Response>,
}

fn member() -> Server {
    let mut server = Server::new();
    server.database.set_slices(SLICES);
    server
}

impl Client {
    fn send(&mut self, commands: &str) -> &mut Self {
        self.session.input().extend_from_slice((commands.replace(';', "\n") + "\n").as_bytes());
        self
    }

    fn output(&mut self) -> String {
        output(&mut self.session)
    }
}

impl Pair {
    fn new() -> Self {
        Self { origin: member(), other: member(), is_trusted: true, longest_command: 0 }
    }

    fn connect(&self, commands: &str) -> Client {
        let mut client = Client { session: self.origin.connect(), answers: VecDeque::new() };
        client.send(commands);
        client
    }

    fn pass(&mut self, millis: u64) {
        self.origin.pass(millis);
        self.other.pass(millis);
    }

    fn apply(&mut self, command: &[u8]) -> Response {
        self.pass(0);
        self.longest_command = self.longest_command.max(command.len());
        let context = || Context::new(self.origin.now(), [7; 32]);
        let (mut ours, mut theirs) = (context(), context().without_reply());
        ours.set_trusted(self.is_trusted);
        theirs.set_trusted(self.is_trusted);
        self.other.database.begin_command(command, &mut theirs);
        let response = self.origin.database.begin_command(command, &mut ours);
        self.origin.database.release_events();
        response
    }

    /// Runs the requests that the client has now. Workers do nothing yet.
    fn submit(&mut self, client: &mut Client) {
        client.session.set_time(Duration::from_millis(self.origin.millis));
        while let Some(request) = client.session.next_request() {
            client.answers.push_back(match request {
                Request::Command(command) => self.apply(&command),
                Request::Query(query) => {
                    self.origin.database.begin_query(&query, self.origin.now())
                }
                _ => unreachable!(),
            });
        }
    }

    /// One round trip of a client. Returns whether it had any request.
    fn step(&mut self, client: &mut Client) -> bool {
        self.submit(client);
        let had_requests = !client.answers.is_empty();
        client.answers.drain(..).for_each(|it| client.session.on_reply(Ok(it.finish())));
        had_requests
    }

    /// All that the client is told until it is done or waits.
    fn finish(&mut self, client: &mut Client) -> String {
        while self.step(client) {}
        client.output()
    }

    fn run(&mut self, commands: &str) -> String {
        self.finish(&mut self.connect(commands))
    }

    /// Starts a slow script with these keys, up to where its worker has its clone.
    fn start_script(&mut self, code: &str, keys: &str) -> Client {
        let count = keys.split_whitespace().count();
        let mut client = self.connect(&format!("EVAL \"{SLOWLY} {code}\" {count} {keys}"));
        self.step(&mut client);
        self.submit(&mut client);
        assert!(matches!(client.answers[0], Response::Slow(_)));
        client
    }

    /// Takes a client on until some of its changes are installed, and more are not.
    fn install_partly(&mut self, client: &mut Client) {
        let has_changed = |pair: &mut Self, before: &[u8]| pair.digest_of_keys() != before;
        let before = self.digest_of_keys();
        while !has_changed(self, &before) {
            assert!(self.step(client));
        }
        assert_eq!(client.output(), "");
    }

    fn digest_of_keys(&mut self) -> Vec<u8> {
        let tables = self.origin.database.tables().into_iter().filter(|it| it.0.ends_with("keys"));
        tables.flat_map(|(_, table)| table.digest().unwrap()).collect()
    }

    fn restart_other(&mut self) {
        self.other.restart().database.set_slices(SLICES);
    }

    fn assert_agreement(&mut self) {
        let state = |server: &mut Server| {
            let tables = server.database.tables().into_iter().map(|(_, it)| it.digest().unwrap());
            (Vec::from_iter(tables), server.database.digest())
        };
        assert!(state(&mut self.origin) == state(&mut self.other), "the members differ");
    }
}
