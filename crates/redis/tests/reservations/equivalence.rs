//! Random commands give the same results on a worker as inline.

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::*;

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
