//! What each command does is pinned for each cluster version.
//!
//! `corpus/commands.txt` has one command on each line, and new ones go at its end. A version's file has a digest
//! for each line that there was by its release: of the reply, and of every table afterwards.

use std::sync::Arc;

use hedgerow_database::{AdminCommand, Database, SimpleUser, User};
use hedgerow_disk::MemoryDirectory;
use hedgerow_etcd::{Caller, Command};
use hedgerow_machine::{Context, Environment, LogTime, Request, StateMachine, Version};
use hedgerow_redis::{ServerInfo, Session, Verdict};
use hedgerow_store::{Checkpointer, Options};

const COMMANDS: &str = include_str!("corpus/commands.txt");
const PINNED: [(Version, &str); 2] = [
    (Version::V1, include_str!("corpus/version-1.txt")),
    (Version::V2, include_str!("corpus/version-2.txt")),
];

/// A member that applies everything, as it does a read that follows a write in a pipeline.
struct Member {
    database: Database,
    version: Version,
    server: Arc<ServerInfo>,
    session: Session,
    millis: u64,
}

impl Member {
    fn new(version: Version) -> Self {
        let mut options = Options::default();
        options.hash_key = Some([7; 16]);
        let store = Checkpointer::open(Arc::new(MemoryDirectory::default()), &options).unwrap();
        let mut database = Database::default();
        database.tables().into_iter().for_each(|(name, table)| *table = store.latest().table(name));
        database.set_environment(Environment::new(version, 0));
        let server = Arc::<ServerInfo>::default();
        Self {
            database,
            version,
            session: Session::new(1, server.clone()),
            server,
            millis: 1_700_000_000_000,
        }
    }

    fn apply(&mut self, command: &[u8]) -> Vec<u8> {
        self.millis += 1;
        let now = LogTime::from_micros(self.millis * 1000);
        self.database.advance(now);
        self.database.apply(command, &mut Context::new(now, [7; 32]).at_version(self.version))
    }

    /// Runs a Redis command in the inline form, or one of the directives that the corpus explains at its top.
    fn run(&mut self, line: &str) -> Vec<u8> {
        match Vec::from_iter(line.split(' '))[..] {
            [""] | ["#", ..] => {}
            ["!wait", millis] => self.millis += millis.parse::<u64>().unwrap(),
            ["!quota", bytes] => {
                _ = self.apply(&AdminCommand::SetQuota(bytes.parse().ok()).encode())
            }
            ["!user", name, rights, ref prefixes @ ..] => {
                let prefixes = prefixes.iter().map(|&prefix| prefix.into()).collect();
                let user = SimpleUser {
                    name: name.into(),
                    password_hash: "hash".into(),
                    is_read_only: rights == "reads",
                    prefixes,
                };
                self.apply(&AdminCommand::SetUser(user).encode());
            }
            ["!remove", name] => _ = self.apply(&AdminCommand::RemoveUser(name.into()).encode()),
            ["!grant", name] => {
                let grant =
                    AdminCommand::SetAdministrator { name: name.into(), is_administrator: true };
                self.apply(&grant.encode());
            }
            ["!reads"] => {
                let reports = self.server.registry.reads.take_reports();
                reports.iter().for_each(|report| _ = self.apply(report));
            }
            ["!login", "none"] => return self.send("RESET"),
            ["!login", id] => {
                self.send("AUTH user password");
                // The session is left to believe that it may do anything, so that the keyspace decides.
                let mut user = User::unrestricted();
                user.is_administrator = true;
                user.id = id.parse().unwrap();
                self.session.on_verdict(Verdict::Granted(user.into()));
                return self.send("");
            }
            ["!etcd", op, token, request, ..] => {
                let mut ops = (0..).map_while(|number| postcard::from_bytes(&[number]).ok());
                let op = ops.find(|known| format!("{known:?}") == op).unwrap();
                let caller = token
                    .parse()
                    .map(|byte| Caller::with_token_hash([byte; 16]))
                    .unwrap_or_default();
                let request = hex::decode(request.trim_start_matches('-')).unwrap();
                return self.apply(&Command { cluster: 1, op, caller }.encode(&request));
            }
            _ => return self.send(line),
        }
        Vec::new()
    }

    fn send(&mut self, line: &str) -> Vec<u8> {
        self.session.input().extend_from_slice(format!("{line}\n").as_bytes());
        // A blocked command's time is up at once.
        while let Some(request) = self.session.next_request().or_else(|| {
            let alarm = self.session.alarm()?;
            self.session.set_time(alarm);
            self.session.next_request()
        }) {
            let (Request::Command(program) | Request::Query(program)) = request else {
                unreachable!()
            };
            let reply = self.apply(&program);
            self.session.on_reply(Ok(reply));
        }
        self.session.output().take_all().to_vec()
    }

    fn digest_after(&mut self, line: &str) -> String {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&self.run(line));
        // A later version may add tables, which stay empty under this one.
        for (name, table) in self.database.tables() {
            for (key, value) in table.scan(0..=u64::MAX).map(Result::unwrap) {
                hasher.update(name.as_bytes()).update(key).update(value);
            }
        }
        hasher.finalize().to_hex()[..6].to_owned()
    }
}

/// The first line whose digest under `version` is not the pinned one, with its number.
fn first_difference(version: Version, commands: &str, pinned: &str) -> Option<String> {
    let mut member = Member::new(version);
    let mut lines = (1..).zip(commands.lines()).zip(pinned.split_whitespace());
    // Version 1 is only ever replayed, so a reply that no script can get matters to nobody. The next line checks the tables.
    let is_unseen = |line: &str| version == Version::V1 && line == "ACL LIST";
    let ((number, line), _) = lines
        .find(|&((_, line), digest)| member.digest_after(line) != digest && !is_unseen(line))?;
    Some(format!("line {number}: {line}"))
}

#[test]
fn no_command_has_changed_its_meaning_within_a_version() {
    for (version, pinned) in PINNED {
        assert_eq!(first_difference(version, COMMANDS, pinned), None, "under version {version}");
    }
}

#[test]
fn the_latest_version_pins_every_line() {
    let pinned =
        PINNED.iter().find(|(version, _)| *version == Version::LATEST).map_or("", |it| it.1);
    if pinned.split_whitespace().count() != COMMANDS.lines().count() {
        let mut member = Member::new(Version::LATEST);
        let digests = Vec::from_iter(COMMANDS.lines().map(|line| member.digest_after(line)));
        let file = String::from_iter(digests.chunks(10).map(|row| row.join(" ") + "\n"));
        panic!("the file of version {} should be:\n{file}", Version::LATEST);
    }
}

#[test]
fn every_command_that_reaches_the_redis_keyspace_is_in_the_corpus() {
    let mut member = Member::new(Version::LATEST);
    let listed = String::from_utf8(member.send("COMMAND LIST")).unwrap();
    let names =
        listed.lines().filter(|line| line.starts_with(char::is_alphabetic) && !line.contains('|'));
    let is_used = |name: &&str| {
        COMMANDS.lines().any(|line| line.split(' ').next().unwrap().eq_ignore_ascii_case(name))
    };
    let of_sessions = "asking auth bgrewriteaof bgsave client cluster clusterscan command commandlog hello info lastsave latency lolwut \
        monitor psubscribe punsubscribe quit readonly readwrite replconf role save sentinel slowlog ssubscribe \
        subscribe sunsubscribe sync unsubscribe wait waitaof";
    let missing =
        names.filter(|name| !is_used(name) && !of_sessions.split(' ').any(|it| it == *name));
    assert_eq!(Vec::from_iter(missing), [""; 0]);
}

#[test]
fn a_command_whose_effect_or_version_differs_is_found() {
    let [(_, version_1), (version, pinned)] = [PINNED[0], PINNED[PINNED.len() - 1]];
    let pushes_at_the_wrong_end = COMMANDS.replace("\nRPUSH ", "\nLPUSH ");
    assert!(first_difference(version, &pushes_at_the_wrong_end, pinned).unwrap().contains("LPUSH"));
    assert!(first_difference(version, COMMANDS, version_1).is_some());
}
