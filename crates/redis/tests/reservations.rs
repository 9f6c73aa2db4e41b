//! Commands that do not fit the allowance, which is made so small here that few do.

use std::collections::{BTreeSet, VecDeque};
use std::time::Duration;

use hedgerow_database::AdminCommand;
use hedgerow_machine::{Context, Request, RequestError, Response, StateMachine, VouchedReply};
use hedgerow_redis::{Session, SimpleUser, Slices};
use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::*;

const SLICES: Slices = Slices { allowance: 20_000, changes_per_piece: 4, reply_piece_bytes: 64 };

/// Takes more than the allowance, and does nothing.
const SLOWLY: &str = "for i = 1, 3e4 do end";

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

/// `#` is a number, and `@` one of a few keys for the type whose letter comes before it. Their replies depend on no
/// chance.
const COMMANDS: [&str; 44] = [
    "EVAL \"for i = #, # do redis.call('sadd', KEYS[1], i) end\" 1 s@",
    "EVAL \"for i = #, # do redis.call('zadd', 'z@', i % 7, i) end\" 0",
    "EVAL \"for i = 1, # do redis.call('rpush', KEYS[1], i % 9) end\" 1 l@",
    "EVAL \"for i = 1, # do redis.call('hset', 'h@', i, ('v'):rep(i)) end\" 0",
    "EVAL \"for i = 1, # do redis.call('xadd', KEYS[1], '0-*', 'f', i) end\" 1 x@",
    "EVAL \"for i = 1, # do redis.call('set', 'k' .. i, i, 'px', # * 50 + 1) end\" 0",
    "EVAL \"for i = 1, # do redis.call('setrange', KEYS[1], i * 999, i) end\" 1 b@",
    "EVAL \"redis.call('del', 's@', 'z@') for i = 1, #00 do end redis.call('rename', 'l@', 'l@')\" 0",
    "EVAL \"redis.call('select', 1) redis.call('flushdb') for i = 1, # do redis.call('sadd', 's', i) end\" 0",
    "EVAL_RO \"local n = 0 for i = 1, # do n = n + redis.call('zcard', 'z@') end return n\" 0",
    "MULTI; SWAPDB 2 3; COPY z@ z DB 2 REPLACE; LRANGE l@ 0 -1; INCR n; EXEC",
    "MULTI; SORT s@ STORE l@; DEL s@; ZUNIONSTORE z@ 2 z@ z@; ZRANGE z@ 0 -1; EXEC",
    "MULTI; ZRANGE z@ 0 -1; LRANGE l@ 0 -1; EXEC",
    "SUNIONSTORE s@ s@ s@",
    "SINTERSTORE s@ s@ s@",
    "SDIFFSTORE s@ s@ s@",
    "ZINTERSTORE z@ 2 z@ s@",
    "ZRANGESTORE z@ z@ # -1",
    "ZREMRANGEBYRANK z@ 1 #",
    "ZREMRANGEBYLEX z@ [# +",
    "ZPOPMIN z@ #",
    "BZMPOP 0.001 1 z@ MAX COUNT #",
    "LPOP l@ #",
    "LREM l@ 0 3",
    "LINSERT l@ AFTER 9 4",
    "LTRIM l@ 1 #",
    "SORT l@ DESC",
    "COPY h@ h@ REPLACE",
    "COPY b@ b@ REPLACE",
    "MOVE s@ 1",
    "BITOP XOR b@ b@ b@",
    "XGROUP CREATE x@ g 0 MKSTREAM",
    "XREADGROUP GROUP g c COUNT # STREAMS x@ >",
    "XAUTOCLAIM x@ g d 0 0 COUNT #",
    "XGROUP DELCONSUMER x@ g c",
    "XADD x@ MAXLEN # 0-* f v",
    "PEXPIRE z@ #0",
    "DEL s@ z@ l@ h@ x@ b@ k1 k2 k3",
    "ZRANGE z@ 0 -1 WITHSCORES",
    "XRANGE x@ - +",
    "XPENDING x@ g",
    "BITCOUNT b@",
    "HLEN h@",
    "DBSIZE",
];

fn random_command(rng: &mut ChaCha8Rng) -> String {
    let form = *COMMANDS.choose(rng).unwrap();
    let draw = |letter| match letter {
        '#' => rng.random_range(1..400).to_string(),
        '@' => rng.random_range(0..3).to_string(),
        other => other.to_string(),
    };
    form.chars().map(draw).collect()
}

#[test]
fn commands_do_on_a_worker_what_they_do_at_once_and_leak_nothing() {
    for seed in 0..12 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let (mut pair, mut plain) = (Pair::new(), Server::new());
        for round in 0..60 {
            let commands =
                Vec::from_iter((0..rng.random_range(1..6)).map(|_| random_command(&mut rng)));
            // Only the last may wait for its timeout.
            let commands =
                commands.split_inclusive(|it| it.starts_with("BZ")).next().unwrap().join(";");
            let (mut client, mut session) = (pair.connect(&commands), plain.connect());
            let (mut ours, mut theirs) =
                (pair.finish(&mut client), plain.on(&mut session, &commands));
            pair.pass(100);
            plain.pass(100);
            ours += &pair.finish(&mut client);
            theirs += &plain.on(&mut session, "");
            assert!(ours == theirs, "seed {seed}: {commands}\n{ours:.500}\n{theirs:.500}");
            if round % 7 == 0 {
                pair.restart_other();
            }
        }
        pair.assert_agreement();
        let usage = |server: &Server| {
            server.database.query(&AdminCommand::Show(None).encode(), server.now())
        };
        assert_eq!(usage(&pair.origin), usage(&plain), "seed {seed}");
        let delete_all = "EVAL \"for db = 0, 3 do redis.call('select', db) \
            for _, key in ipairs(redis.call('keys', '*')) do redis.call('del', key) end end\" 0; SCRIPT FLUSH";
        assert_eq!(pair.run(delete_all), "$-1 +OK");
        while pair.origin.database.next_deadline().is_some() {
            pair.pass(1000);
        }
        assert_eq!(pair.origin.records(), 0, "seed {seed}");
    }
}

const FILL: &str = "for i = 1, 300 do redis.call('sadd', KEYS[1], i) end";

#[test]
fn a_worker_and_quick_commands_share_no_part_count_or_deadline() {
    let mut pair = Pair::new();
    let mut script =
        pair.start_script(&format!("{FILL} redis.call('pexpire', KEYS[1], 900)"), "slow");
    for member in 0..300 {
        assert_eq!(pair.run(&format!("SADD quick m{member}; SET k{member} v PX 500")), ":1 +OK");
    }
    assert_eq!(pair.finish(&mut script), "$-1");
    assert_eq!(
        pair.run("SINTERCARD 1 slow; SINTERCARD 1 quick; SINTERCARD 2 slow quick; DBSIZE"),
        ":300 :300 :0 :302"
    );
    pair.pass(1000);
    assert_eq!(pair.run("KEYS *"), "*1 $5 quick");
    pair.assert_agreement();
}

#[test]
fn only_those_who_write_a_reserved_key_wait_and_their_later_commands_wait_with_them() {
    let mut pair = Pair::new();
    pair.run("SET k old");
    let mut script = pair.start_script("return redis.call('append', KEYS[1], '+script')", "k");
    // The reply to PING parts the pipeline into two programs, which are in flight together.
    let mut writer = pair.connect("SET a 1; APPEND k +writer; PING; SET b 1");
    assert_eq!(pair.finish(&mut writer), "+OK");
    assert_eq!(pair.run("SET other 1; MGET k a b"), "+OK *3 $3 old $1 1 $-1");
    assert_eq!(pair.finish(&mut script), ":10");
    assert_eq!(pair.finish(&mut writer), ":17 +PONG +OK");
    assert_eq!(pair.run("GET k"), "$17 old+script+writer");
}

#[test]
fn a_command_that_has_stopped_fails_rather_than_run_after_one_that_may_have() {
    let mut pair = Pair::new();
    let mut script = pair.start_script("return 1", "k");
    let mut writer = pair.connect("SET k v; PING; SET later v");
    pair.submit(&mut writer);
    writer.session.on_reply(Ok(writer.answers.pop_front().unwrap().finish()));
    writer.session.on_reply(Err(RequestError::OutcomeUnknown));
    writer.answers.clear();
    pair.finish(&mut script);
    let replies = pair.finish(&mut writer);
    assert!(replies.starts_with("-CLUSTERDOWN") && replies.contains("+PONG -UNKNOWN"), "{replies}");
    assert_eq!(pair.run("EXISTS k"), ":0");
}

#[test]
fn a_reserved_key_neither_expires_nor_goes_to_a_waiter() {
    let mut pair = Pair::new();
    pair.run("RPUSH list a; PEXPIRE list 100; SET free v PX 100");
    let mut script = pair.start_script("return redis.call('persist', KEYS[1])", "list");
    let mut waiter = pair.connect("BLPOP list 0");
    assert_eq!(pair.finish(&mut waiter), "");
    pair.pass(200);
    assert_eq!(pair.run("LLEN list; PTTL list; EXISTS free; DBSIZE"), ":1 :0 :0 :1");
    assert_eq!(pair.finish(&mut script), ":1");
    assert_eq!(pair.finish(&mut waiter), "*2 $4 list $1 a");
}

#[test]
fn a_deadline_that_is_gone_calls_for_no_batches_beside_a_reservation() {
    let mut pair = Pair::new();
    pair.run("SET lock x PX 100; DEL lock");
    let mut script = pair.start_script("return redis.call('set', KEYS[1], 1)", "held");
    pair.pass(200);
    assert!(pair.origin.database.next_deadline() > Some(pair.origin.now()));
    assert_eq!(pair.finish(&mut script), "+OK");
}

#[test]
fn a_script_that_writes_beyond_its_keys_starts_again_and_one_that_only_reads_there_does_not() {
    let mut pair = Pair::new();
    let copy =
        "redis.call('set', KEYS[1], redis.call('get', 'source')) return redis.call('incr', 'runs')";
    pair.run("SET source early");
    let mut script = pair.start_script(copy, "target");
    let mut reader = pair.start_script("return redis.call('get', 'source')", "");
    assert_eq!(pair.run("SET source late"), "+OK");
    assert_eq!(pair.finish(&mut reader), "$5 early");
    assert_eq!(pair.finish(&mut script), ":1");
    assert_eq!(pair.run("GET target"), "$4 late");
}

#[test]
fn nobody_sees_changes_half_installed_and_a_whole_database_is_read_as_it_was() {
    let fill = "for i = 1, 99 do redis.call('set', 'k' .. i, i) end";
    let keys = String::from_iter((1..100).map(|number| format!("k{number} ")));
    for (declared, meanwhile) in [("", ":0"), (&keys[..], "")] {
        let mut pair = Pair::new();
        let mut script = pair.start_script(fill, declared);
        pair.install_partly(&mut script);
        let (mut query, mut logged) = (pair.connect("DBSIZE"), pair.connect("PUBLISH c m; DBSIZE"));
        assert_eq!([pair.finish(&mut query), pair.finish(&mut logged)], [meanwhile, ":0"]);
        assert_eq!(pair.run("SELECT 1; INCR elsewhere"), "+OK :1");
        assert_eq!(pair.finish(&mut script), "$-1");
        assert_eq!(pair.finish(&mut logged), ":99");
    }
}

#[test]
fn members_finish_a_commit_without_its_origin_and_across_a_checkpoint() {
    let mut pair = Pair::new();
    let mut script =
        pair.start_script(&format!("{FILL} for i = 1, 50 do redis.call('set', i, i) end"), "set");
    pair.install_partly(&mut script);
    drop(script);
    assert!(pair.run("SCRIPT KILL").starts_with("-NOTBUSY"));
    while pair.origin.database.next_deadline().is_some() {
        pair.restart_other();
        pair.pass(100);
    }
    assert_eq!(pair.run("DBSIZE; SCARD set"), ":51 :300");
    pair.assert_agreement();
}

#[test]
fn an_abort_wins_over_a_later_commit_and_leaves_nothing_and_a_lapsed_command_starts_again() {
    for is_killed in [true, false] {
        for steps in 0..3 {
            let mut pair = Pair::new();
            let mut script = pair.start_script(
                &format!("redis.call('publish', 'c', 'm') {FILL} {FILL}").replace("300", "3000"),
                "set",
            );
            let mut subscriber = pair.connect("SUBSCRIBE c");
            pair.finish(&mut subscriber);
            (0..steps).for_each(|_| assert!(pair.step(&mut script)));
            match is_killed {
                true => assert_eq!(pair.run("FUNCTION KILL"), "+OK"),
                false => pair.pass(3001),
            }
            pair.assert_agreement();
            assert_eq!(pair.other.records(), 0);
            pair.other.database.set_slices(SLICES);
            let (reply, messages) = (pair.finish(&mut script), pair.finish(&mut subscriber));
            assert!(
                reply.starts_with(if is_killed { "-ERR Script killed" } else { "$-1" }),
                "{reply}"
            );
            assert_eq!(messages.matches("message").count(), usize::from(!is_killed));
            assert_eq!(pair.run("SCARD set"), if is_killed { ":0" } else { ":3000" });
        }
    }
}

#[test]
fn a_message_of_a_slow_script_comes_once_and_with_its_writes() {
    let mut pair = Pair::new();
    let mut subscriber = pair.connect("SUBSCRIBE c");
    pair.finish(&mut subscriber);
    let mut script =
        pair.connect(&format!("EVAL \"redis.call('publish', 'c', 'm') {FILL}\" 1 set"));
    pair.step(&mut script);
    assert_eq!(pair.finish(&mut subscriber), "");
    pair.finish(&mut script);
    assert_eq!(pair.finish(&mut subscriber), "*3 $7 message $1 c $1 m");
}

#[test]
fn renewals_keep_a_reservation_until_its_time_limit() {
    let mut pair = Pair::new();
    let mut script = pair.start_script("while true do end", "k");
    let (mut writer, began) = (pair.connect("SET k v"), pair.origin.millis);
    while pair.finish(&mut writer).is_empty() {
        let renewal =
            pair.origin.info.registry.slow_renewal(Duration::from_millis(pair.origin.millis));
        renewal.into_iter().for_each(|renewal| _ = pair.apply(&renewal));
        pair.pass(1000);
    }
    assert_eq!((pair.origin.millis - began) / 1000, 301);
    assert!(pair.finish(&mut script).contains("after 5 minutes"));
}

#[test]
fn a_watched_key_is_reserved_too_and_a_workers_write_fails_a_watch() {
    let mut pair = Pair::new();
    let mut watcher = pair.connect("WATCH set");
    let mut transaction = pair.connect("WATCH guard");
    [&mut watcher, &mut transaction].into_iter().for_each(|it| _ = pair.finish(it));
    pair.step(transaction.send(&format!("MULTI; EVAL \"{FILL}\" 1 set; EXEC")));
    let mut writer = pair.connect("SET guard 1");
    assert_eq!(pair.finish(&mut writer), "");
    assert_eq!(pair.finish(&mut transaction), "+OK +QUEUED *1 $-1");
    assert_eq!(pair.finish(watcher.send("MULTI; INCR n; EXEC")), "+OK +QUEUED *-1");
}

#[test]
fn a_read_only_script_is_a_query_once_it_is_cached_and_a_large_read_sees_its_place_in_the_log() {
    let mut pair = Pair::new();
    let script = format!("EVAL_RO \"{SLOWLY} return 7\" 0");
    assert_eq!(pair.run(&script), ":7");
    let before = pair.origin.database.digest();
    assert_eq!(pair.run(&script), ":7");
    assert!(pair.origin.database.digest() == before);

    pair.run(&format!("EVAL \"{FILL}\" 1 set"));
    let mut client = pair.connect("SADD set new; SINTERCARD 1 set; DEL set; SCARD set");
    pair.submit(&mut client);
    assert!(matches!(client.answers.make_contiguous(), [Response::Slow(_)]));
    assert_eq!(pair.finish(&mut client), ":1 :301 :1 :0");
}

#[test]
fn what_only_the_replying_member_has_read_decides_nothing() {
    let mut pair = Pair::new();
    pair.run(&format!("EVAL \"{FILL}\" 1 set"));
    let failures = "SELECT 99; PUBSUB CHANNELS a b; GET set; SINTERCARD 1 set";
    let replies = pair.run(&format!("MULTI; SINTERCARD 1 set; {failures}; INCR n; EXEC"));
    assert!(replies.contains("*6 :300 -ERR") && replies.ends_with(":300 :1"), "{replies}");
    pair.assert_agreement();
}

#[test]
fn a_kill_ends_read_only_scripts_that_have_yet_to_start_and_a_full_queue_makes_more_wait() {
    let mut pair = Pair::new();
    pair.run("SCRIPT LOAD 'while true do end'");
    let mut clients =
        Vec::from_iter((0..257).map(|_| pair.connect("EVAL_RO 'while true do end' 0; GET k")));
    clients.iter_mut().for_each(|client| pair.submit(client));
    assert!(matches!(&clients.pop().unwrap().answers[0], Response::Slow(it) if it.is_refusal()));
    assert_eq!(pair.run("SCRIPT KILL"), "+OK");
    for mut client in clients {
        let replies = pair.finish(&mut client);
        assert!(
            replies.starts_with("-ERR Script killed") && replies.ends_with(" $-1"),
            "{replies}"
        );
    }
}

#[test]
fn a_script_cannot_gather_messages_without_end() {
    let script = "local m = 'm' for i = 1, 24 do m = m .. m end while true do redis.call('publish', 'c', m) end";
    assert!(Pair::new().run(&format!("EVAL \"{script}\" 0")).starts_with("-OOM"));
}

#[test]
fn a_script_that_is_killed_before_its_session_hears_of_its_reservation_does_not_start_again() {
    let mut pair = Pair::new();
    let mut script = pair.connect(&format!("EVAL \"{FILL}\" 1 set"));
    pair.submit(&mut script);
    assert_eq!(pair.run("SCRIPT KILL"), "+OK");
    assert!(pair.finish(&mut script).starts_with("-ERR Script killed"));
}

#[test]
fn a_command_whose_reservations_keep_lapsing_fails() {
    let mut pair = Pair::new();
    let mut script = pair.connect(&format!("EVAL \"{FILL}\" 1 set"));
    while pair.step(&mut script) {
        pair.pass(3001);
    }
    assert!(script.output().starts_with("-CLUSTERDOWN"));
}

#[test]
fn a_slow_reply_names_its_command_its_keys_and_whether_it_has_reserved_them() {
    let script = format!("\"{SLOWLY}\"");
    for (commands, expected) in [
        (format!("eval {script} 2 a b c"), ("EVAL", "a b", true)),
        (format!("GET x;EVAL_RO {script} 1 a"), ("EVAL_RO", "a", false)),
        (format!("MULTI;SET a 1;EVAL {script} 1 b;EXEC"), ("EXEC", "a b", true)),
    ] {
        let mut pair = Pair::new();
        let client = &mut pair.connect(&commands);
        let summary = loop {
            pair.submit(client);
            if let Some(Response::Slow(slow)) = client.answers.front() {
                break slow.handle().summary.clone();
            }
            assert!(pair.step(client), "{commands} was never slow");
        };
        let keys = String::from_utf8(summary.keys.join(&b' ')).unwrap();
        assert_eq!((&*summary.command, &*keys, summary.reserves_keys), expected);
    }
}

#[test]
fn a_kill_ends_a_very_long_transaction_only_if_it_has_a_script() {
    for (last, is_killed) in [("EXISTS k", false), ("EVAL 'return 1' 0", true)] {
        let mut pair = Pair::new();
        let mut client = pair.connect(&format!("MULTI; {} {last}; EXEC", "INCR k;".repeat(9000)));
        pair.submit(&mut client);
        assert_eq!(pair.run("SCRIPT KILL") == "+OK", is_killed);
        pair.finish(&mut client);
        assert_eq!(pair.run("EXISTS k"), if is_killed { ":0" } else { ":1" });
    }
}

#[test]
fn a_long_reply_reaches_its_client_while_the_worker_builds_it_and_in_its_place() {
    let mut pair = Pair::new();
    pair.run(&format!("EVAL \"{FILL}\" 1 set"));
    let commands = "PING; SCARD set; SORT_RO set; EXISTS set";
    let expected = pair.origin.run(commands);
    let mut client = pair.connect(commands);
    pair.submit(&mut client);
    let rest = client.answers.pop_front().unwrap().finish();
    client.session.collect_streamed();
    assert!(rest.len() < 100 && client.session.output().len() > 1000);
    client.session.on_reply(Ok(rest));
    assert_eq!(pair.finish(&mut client), expected);
    assert_eq!(client.session.cut_off(), None);

    pair.submit(client.send("SORT_RO set"));
    client.answers.pop_front().unwrap().finish();
    client.session.on_reply(Err(RequestError::NotExecuted));
    assert!(client.session.cut_off().is_some(), "an error cannot follow half a reply");

    let mut gone = pair.connect("SORT_RO set");
    pair.submit(&mut gone);
    drop(gone.session);
    assert!(
        gone.answers.pop_front().unwrap().finish().len() > 1000,
        "it is under the limits of a whole reply"
    );
}

#[test]
fn a_reply_that_may_be_taken_back_or_follows_an_unanswered_one_is_not_streamed() {
    let mut pair = Pair::new();
    pair.run(&format!("EVAL \"{FILL}\" 1 set"));
    for commands in ["MULTI; SORT_RO set; EXEC", "GET k; PING; SORT_RO set", "SORT_RO set; WATCH k"]
    {
        let mut client = pair.connect(commands);
        pair.submit(&mut client);
        assert!(
            client.answers.drain(..).map(|it| it.finish().len()).max() > Some(1000),
            "{commands}"
        );
    }
}

#[test]
fn a_proxys_pieces_commit_only_if_they_are_those_that_the_members_have_vouched_for() {
    let stored_after = |is_voucher_trusted, is_altered| {
        let mut pair = Pair { is_trusted: false, ..Pair::new() };
        let mut client = pair.start_script("redis.call('mset', KEYS[1], 'honest')", "k");
        let Some(Response::Slow(slow)) = client.answers.pop_front() else { panic!() };
        let VouchedReply { mut reply, vouched_command } = slow.build_vouched();
        if is_altered {
            let at = reply.windows(6).position(|it| it == b"honest").unwrap();
            reply[at..at + 6].copy_from_slice(b"forged");
        }
        pair.is_trusted = is_voucher_trusted;
        pair.apply(&vouched_command.unwrap());
        pair.is_trusted = false;
        client.session.on_reply(Ok(reply));
        pair.step(&mut client);
        pair.assert_agreement();
        pair.run("GET k")
    };
    assert_eq!(stored_after(true, false), "$6 honest");
    assert_eq!([stored_after(true, true), stored_after(false, false)], ["$-1"; 2]);
}

#[test]
fn a_set_that_a_worker_has_laid_out_can_be_read_drawn_from_and_emptied_even_if_its_hashes_are_crowded()
 {
    let mut pair = Pair::new();
    let fill = "for i = 1, 2e4 do redis.call('sadd', 'all', string.rep('x', i % 7 == 0 and 200 or 0) .. i) end";
    let crowd = "for _, it in ipairs(redis.call('sscan', 'all', 0, 'count', 400)[2]) do redis.call('sadd', 'few', it) end";
    pair.run(&format!("EVAL \"{fill} {crowd}\" 0"));
    for source in ["all", "few"] {
        let count = pair.run(&format!("SCARD {source}"));
        assert_eq!(
            pair.run(&format!("COPY {source} copy; SINTERCARD 2 {source} copy")),
            format!(":1 {count}")
        );
        let drawn = pair.run("SRANDMEMBER copy -200");
        assert!(BTreeSet::from_iter(drawn.split(' ')).len() > 100, "{drawn}");
        let empty = "local n = 0 for _, it in ipairs(redis.call('smembers', KEYS[1])) do n = n + redis.call('srem', 'copy', it) end return n";
        assert_eq!(
            pair.run(&format!("EVAL \"{empty}\" 1 {source}; EXISTS copy")),
            format!("{count} :0")
        );
    }
    pair.assert_agreement();
}

#[test]
fn a_blocking_command_with_too_many_keys_takes_what_is_there_and_otherwise_says_that_it_cannot_wait()
 {
    let mut pair = Pair::new();
    let pop = format!("BLPOP {} 0", Vec::from_iter((0..2000).map(|it| it.to_string())).join(" "));
    assert_eq!(pair.run(&format!("RPUSH 1999 x; {pop}")), ":1 *2 $4 1999 $1 x");
    assert!(pair.run(&pop).starts_with("-ERR a command cannot wait"));
}

#[test]
fn a_user_with_prefixes_keeps_others_off_a_whole_database_for_only_two_seconds() {
    let mut pair = Pair::new();
    for (name, prefixes) in [("tenant", vec!["t:".into()]), ("owner", Vec::new())] {
        let user = SimpleUser {
            name: name.into(),
            password_hash: String::new(),
            is_read_only: false,
            prefixes,
        };
        pair.apply(&AdminCommand::SetUser(user).encode());
    }
    let [mut tenant, mut owner] = [1, 2].map(|id| {
        let mut client = pair.connect("AUTH user secret");
        pair.step(&mut client);
        client.session.on_verdict(granted(id));
        assert_eq!(pair.finish(&mut client), "+OK");
        client
    });
    tenant.send(&format!("EVAL \"{SLOWLY} redis.call('set', 't:k', 1)\" 0"));
    // It is turned back for its undeclared key, and then reserves the database.
    (0..3).for_each(|_| _ = pair.step(&mut tenant));
    owner.send("SET k v");
    let replies = [1000, 1000, 1].map(|millis| {
        pair.pass(millis);
        pair.finish(&mut owner)
    });
    assert_eq!(replies, ["", "", "+OK"]);
    assert!(pair.finish(&mut tenant).contains("must declare the keys"));
}

#[test]
fn a_program_that_is_longer_than_any_sessions_is_interrupted_although_it_only_reads() {
    let mut pair = Pair::new();
    let program = [HEADER, b"\0", &b"\x02\x03GET\x01k".repeat(5000)].concat();
    let replies = pair.apply(&program).finish();
    assert_eq!(replies.chunks(5).take_while(|&it| it == b"$-1\r\n").count(), 1024);
}

#[test]
fn a_workers_notifications_come_once_and_in_order_with_its_commit() {
    let mut pair = Pair::new();
    let mut listener = pair.connect("CONFIG SET notify-keyspace-events EA");
    pair.finish(&mut listener);
    let code = "for i = 1, 5 do redis.call('rpush', 'l', i) redis.call('lpop', 'l') end redis.call('publish', '__keyevent@0__:own', 'x') \
        redis.call('hsetex', 'h', 'px', 100, 'fields', 1, 'a', 1)";
    let mut client = pair.start_script(code, "l h");
    pair.finish(listener.send("PSUBSCRIBE __keyevent@*"));
    assert_eq!(pair.origin.events(&mut listener.session), "");
    pair.finish(&mut client);
    let expected = "0:rpush(l) 0:lpop(l) 0:del(l) ".repeat(5) + "0:own(x) 0:hset(h) 0:hexpire(h)";
    assert_eq!(pair.origin.events(&mut listener.session), expected);
    pair.pass(101);
    assert_eq!(pair.origin.events(&mut listener.session), "0:hexpired(h) 0:del(h)");
    assert!(pair.origin.database.digest() == pair.other.database.digest());
}

#[test]
fn a_worker_starts_again_if_notifications_are_turned_on_meanwhile() {
    let mut pair = Pair::new();
    let mut client = pair.start_script("return redis.call('incr', 'k')", "k");
    let mut listener =
        pair.connect("CONFIG SET notify-keyspace-events EA; PSUBSCRIBE __keyevent@*");
    pair.finish(&mut listener);
    assert_eq!(pair.finish(&mut client), ":1");
    assert_eq!(pair.origin.events(&mut listener.session), "0:incrby(k)");
}

#[test]
fn an_old_value_that_is_cached_amid_an_installation_is_invalidated_at_its_end() {
    let mut pair = Pair::new();
    let mut reader = pair.connect("HELLO 3; CLIENT TRACKING ON");
    pair.finish(&mut reader);
    let mut client =
        pair.connect(&format!("EVAL \"{SLOWLY} for i = 1, 40 do redis.call('set', i, 1) end\" 0"));
    pair.install_partly(&mut client);
    let keys = String::from_iter((1..=40).map(|it| format!(" {it}")));
    assert_eq!(pair.finish(reader.send(&format!("EXISTS{keys}"))), ":0");
    pair.finish(&mut client);
    assert!(pair.finish(&mut reader).ends_with(">2 $10 invalidate _"));
}

#[test]
fn a_reserved_hash_keeps_its_fields_and_a_reserved_sketch_its_bytes() {
    let mut pair = Pair::new();
    pair.run("HSETEX h PX 10 FIELDS 1 a 1; PFADD p a");
    let mut client = pair.start_script(
        "redis.call('pfadd', 'p', 'b') return redis.call('hincrby', 'h', 'a', 1)",
        "h p",
    );
    pair.pass(20);
    let before = pair.digest_of_keys();
    assert_eq!(pair.run("HGET h a; PFCOUNT p"), "$1 1 :1");
    assert!(pair.digest_of_keys() == before);
    assert_eq!(pair.finish(&mut client), ":2");
    pair.pass(1);
    assert_eq!(pair.run("EXISTS h; PFCOUNT p"), ":0 :2");
}

#[test]
fn a_string_too_large_for_the_log_goes_through_it_in_pieces() {
    let mut pair = Pair::new();
    for member in [&mut pair.origin, &mut pair.other] {
        member.database.set_slices(Slices::default());
    }
    let value = [b"first".to_vec(), vec![b'x'; 70 << 20], b"last".to_vec()].concat();
    let send = |pair: &mut Pair, before: &str, words: &[&[u8]], after: &str| {
        let mut client = pair.connect(before);
        let mut request = Vec::new();
        hedgerow_redis::client::push_command(&mut request, words);
        client.session.input().extend_from_slice(&request);
        pair.finish(client.send(after))
    };
    let reads =
        "GETRANGE k 0 4; GETRANGE k -4 -1; TTL k; SETBIT k 4294967295 1; STRLEN k; APPEND k x";
    let replies =
        send(&mut pair, "SET k old", &[b"SET", b"k", &value, b"GET", b"EX", b"100"], reads);
    assert!(
        replies.starts_with("+OK $3 old $5 first $4 last :100 :0 :536870912 -ERR string exceeds"),
        "{replies}"
    );
    assert!(pair.longest_command < 2 << 20);
    pair.assert_agreement();
    for (before, words) in [
        ("MULTI", [&b"SET"[..], b"k", &value]),
        ("PING", [b"SET", &value, b"v"]),
        ("PING", [b"PUBLISH", b"c", &value]),
    ] {
        let replies = send(&mut pair, before, &words, "ECHO next");
        assert!(replies.contains("larger than 64 MiB") && !replies.ends_with("keys"), "{replies}");
    }
}

#[test]
fn a_watch_fails_for_a_key_that_a_worker_has_created_and_removed() {
    for removal in ["'del', 'k'", "'flushdb'"] {
        let mut pair = Pair::new();
        let mut watcher = pair.connect("SET other v; WATCH k");
        pair.finish(&mut watcher);
        pair.run(&format!("EVAL \"{SLOWLY} redis.call('set', 'k', 1) redis.call({removal})\" 1 k"));
        assert_eq!(
            pair.finish(watcher.send("MULTI; SET x 1; EXEC")),
            "+OK +QUEUED *-1",
            "{removal}"
        );
        pair.assert_agreement();
    }
}

#[test]
fn a_watch_waits_while_changes_are_installed_and_a_worker_while_its_key_is_offered() {
    let mut pair = Pair::new();
    let mut writer =
        pair.connect(&format!("EVAL \"{SLOWLY} for n = 1, 99 do redis.call('set', n, n) end\" 0"));
    pair.install_partly(&mut writer);
    let mut watcher = pair.connect("WATCH 1");
    assert_eq!(pair.finish(&mut watcher), "");
    pair.finish(&mut writer);
    assert_eq!(pair.finish(&mut watcher), "+OK");

    let mut waiter = pair.connect("BLPOP q 0");
    pair.finish(&mut waiter);
    let mut thief =
        pair.connect(&format!("RPUSH q a; EVAL \"{SLOWLY} return redis.call('lpop', 'q')\" 1 q"));
    assert_eq!(pair.finish(&mut thief), ":1");
    assert_eq!(
        (pair.finish(&mut waiter), pair.finish(&mut thief)),
        ("*2 $1 q $1 a".into(), "$-1".into())
    );
}
