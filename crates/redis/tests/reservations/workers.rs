//! What workers run, and how their replies and messages arrive.

use super::*;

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
fn a_script_cannot_gather_messages_without_end() {
    let script = "local m = 'm' for i = 1, 24 do m = m .. m end while true do redis.call('publish', 'c', m) end";
    assert!(Pair::new().run(&format!("EVAL \"{script}\" 0")).starts_with("-OOM"));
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
fn a_script_that_asks_about_its_server_runs_once() {
    let mut pair = Pair::new();
    let script = "redis.call('incr', KEYS[1]) redis.call('set', KEYS[2], redis.call('info', 'clients')) \
                  return redis.call('command', 'count') > 200 and #redis.call('slowlog', 'get', 0)";
    assert_eq!(pair.run(&format!("EVAL \"{script}\" 2 n info; GET n")), ":0 $1 1");
    assert!(pair.run("GET info").contains("connected_clients:1 "));
    assert!(pair.run("EVAL_RO \"return redis.call('object', 'help')\" 0").contains("ENCODING"));
    pair.assert_agreement();
    let refusal = Server::new().run("EVAL \"return redis.call('lolwut')\" 0");
    assert!(refusal.starts_with("-ERR this script runs on every member"), "{refusal}");
}

#[test]
fn a_followers_large_transaction_moves_its_offset_only_with_its_data() {
    let pair = &mut Pair::new();
    let batch = |last: &str| {
        format!("MULTI; IMPORT NOTE offset 7; {} {last}; EXEC", "INCR count;".repeat(200))
    };
    let follower = &mut pair.connect("IMPORT BEGIN run 0");
    pair.finish(follower);
    assert!(
        pair.finish(follower.send(&batch("LPOP count"))).contains("-IMPORTFAILED 201 WRONGTYPE")
    );
    assert_eq!(pair.run("GET count; IMPORT NOTES"), "$-1 *0");
    assert!(pair.run(&batch("PING")).contains("-READONLY"));

    // Whoever takes over waits for what is being installed.
    pair.finish(
        follower.send(batch("MSET a 1 b 1 c 1 d 1 e 1 f 1 g 1 h 1").trim_end_matches("EXEC")),
    );
    pair.install_partly(follower.send("EXEC"));
    let successor = &mut pair.connect("IMPORT RESUME run 1; GET count");
    pair.step(successor);
    assert_eq!(successor.output(), "");
    pair.finish(follower);
    pair.pass(1000);
    assert_eq!(pair.finish(successor), "*2 $6 offset $1 7 $3 200");
    pair.assert_agreement();
}
