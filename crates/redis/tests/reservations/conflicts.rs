//! Commands beside a reservation: who waits, and what is seen meanwhile.

use super::*;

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
fn a_watch_fails_for_a_key_that_a_worker_has_created_and_removed() {
    for (key, removal, reply) in [
        ("k", "'del', 'k'", "*-1"),
        ("k", "'flushdb'", "*-1"),
        ("j", "'flushdb'", "*1 +OK"),
        ("k", "'swapdb', 0, 1", "*-1"),
    ] {
        let mut pair = Pair::new();
        let mut watcher = pair.connect("SET other v; WATCH k");
        pair.finish(&mut watcher);
        pair.run(&format!(
            "EVAL \"{SLOWLY} redis.call('set', '{key}', 1) redis.call({removal})\" 1 k"
        ));
        assert_eq!(
            pair.finish(watcher.send("MULTI; SET x 1; EXEC")),
            format!("+OK +QUEUED {reply}"),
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
