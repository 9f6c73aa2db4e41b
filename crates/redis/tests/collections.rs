//! Collections that outgrow their key's record, beside simple models.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use hedgerow_machine::{StateMachine, Version};
use rand::{RngExt, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::common::*;

const FILLERS: [&str; 5] = ["RPUSH k #", "SADD k #", "HSET k # v", "ZADD k # #", "XADD k * # v"];

fn fill(server: &mut Server, command: &str, count: usize) {
    server
        .run(&String::from_iter((0..count).map(|it| command.replace('#', &it.to_string()) + ";")));
}

fn bulks(items: impl IntoIterator<Item = impl ToString>) -> String {
    let items = Vec::from_iter(items.into_iter().map(|it| it.to_string()));
    items.iter().fold(format!("*{}", items.len()), |all, it| format!("{all} ${} {it}", it.len()))
}

#[test]
fn a_small_collection_is_one_record() {
    for command in FILLERS {
        let mut server = Server::new();
        fill(&mut server, command, 10);
        assert_eq!(server.records(), 1, "{command}");
    }
}

#[test]
fn a_large_collection_goes_at_once_and_its_parts_little_by_little() {
    for (command, removal) in
        FILLERS.into_iter().zip(["DEL k", "PEXPIRE k 0", "UNLINK k"].repeat(2))
    {
        let mut server = Server::new();
        fill(&mut server, command, 20_000);
        server.pass(1);
        assert_eq!(server.run(&format!("COPY k c; RENAME c k; {removal}; DBSIZE")), ":1 +OK :1 :0");
        assert!(server.records() > 0, "{command}");
        while server.database.next_deadline().is_some() {
            server.restart().pass(1);
        }
        assert_eq!(server.records(), 0, "{command}");
    }
}

#[test]
fn a_long_list_is_like_a_deque() {
    let (rng, mut server) = (&mut ChaCha8Rng::seed_from_u64(0), Server::new());
    let mut model = VecDeque::from_iter(0..3000);
    fill(&mut server, "RPUSH k #", model.len());
    for new in 3000..5000 {
        let at = rng.random_range(0..model.len());
        let old = model[at];
        server.run(&match rng.random_range(0..6) {
            0 => (model.push_front(new), format!("LPUSH k {new}")).1,
            1 => (model.insert(at, new), format!("LINSERT k BEFORE {old} {new}")).1,
            2 => (model[at] = new, format!("LSET k {at} {new}")).1,
            3 => (model.remove(at), format!("LREM k -1 {old}")).1,
            4 => (model.rotate_left(1), "LMOVE k k LEFT RIGHT".into()).1,
            _ => (model.pop_back(), "LTRIM k 0 -2".into()).1,
        });
        if new % 200 == 0 {
            assert_eq!(server.restart().run("LRANGE k 0 -1"), bulks(&model));
        }
    }
}

#[test]
fn a_large_sorted_set_is_like_a_sorted_map() {
    let (rng, mut server) = (&mut ChaCha8Rng::seed_from_u64(0), Server::new());
    let mut model = BTreeMap::new();
    for round in 1..=8000 {
        let (name, score) = (format!("m{}", rng.random_range(0..3000)), rng.random_range(-99..99));
        server.run(&match rng.random_range(0..1000) {
            0 => {
                (model.retain(|_, it| *it != score), format!("ZREMRANGEBYSCORE k {score} {score}"))
                    .1
            }
            1..300 => (model.remove(&name), format!("ZREM k {name}")).1,
            _ => (model.insert(name.clone(), score), format!("ZADD k {score} {name}")).1,
        });
        if round % 500 == 0 {
            let administer =
                Vec::from_iter(BTreeSet::from_iter(model.iter().map(|it| (it.1, it.0))));
            assert_eq!(
                server.restart().run("ZRANGE k 0 -1"),
                bulks(administer.iter().map(|it| it.1))
            );
            assert_eq!(server.run(&format!("ZRANK k {}", administer[99].1)), ":99");
        }
    }
}

#[test]
fn a_range_by_name_reaches_across_scores() {
    let mut server = Server::new();
    server.run("ZADD z 10 ant 20 bee 30 cat");
    assert_eq!(server.run("ZRANGEBYLEX z [ant [bee"), bulks(["ant", "bee"]));
    assert_eq!(server.run("ZRANGE z (ant + BYLEX LIMIT 1 5"), bulks(["cat"]));
    assert_eq!(server.run("ZREVRANGEBYLEX z (cat -"), bulks(["bee", "ant"]));
    assert_eq!(server.run("ZLEXCOUNT z [ant [bee; ZRANGESTORE c z [cat [b BYLEX REV"), ":2 :2");
    assert_eq!(server.run("ZREMRANGEBYLEX z [ant [bee; ZRANGE z 0 -1"), ":2 *1 $3 cat");
}

#[test]
fn a_range_over_names_that_are_out_of_order_ends_at_the_first_beyond_it() {
    let mut server = Server::new();
    server.run("ZADD z 1 a 2 c 3 b 4 z 5 d 6 e");
    assert_eq!(server.run("ZRANGEBYLEX z [c [e"), bulks(["c", "b"]));
    assert_eq!(server.run("ZRANGEBYLEX z [c [e LIMIT 3 9"), bulks(["d", "e"]));
    assert_eq!(server.run("ZREVRANGEBYLEX z [e [c"), bulks(["e", "d", "z"]));
    assert_eq!(server.run("ZLEXCOUNT z [c [e; ZLEXCOUNT z [d [e; ZLEXCOUNT z [y +"), ":2 :0 :0");
}

#[test]
fn a_large_set_whose_names_rise_with_its_scores_has_exact_ranges_by_name() {
    let (rng, mut server) = (&mut ChaCha8Rng::seed_from_u64(0), Server::new());
    let mut model = Vec::from_iter((1000..3000).step_by(2));
    server.run(&String::from_iter(model.iter().map(|it| format!("ZADD k {} {it};", it / 7))));
    for _ in 0..200 {
        let low = rng.random_range(1000..3000);
        let high = low + rng.random_range(0..30);
        let is_within = |name: &i32| (low..high).contains(name);
        let within = Vec::from_iter(model.iter().copied().filter(is_within));
        assert_eq!(server.run(&format!("ZRANGEBYLEX k [{low} ({high}")), bulks(&within));
        let reversed = server.run(&format!("ZREVRANGEBYLEX k ({high} [{low} LIMIT 2 3"));
        assert_eq!(reversed, bulks(within.iter().rev().skip(2).take(3)));
        let counts = format!("ZLEXCOUNT k [{low} ({high}; ZREMRANGEBYLEX k [{low} ({high}");
        assert_eq!(server.run(&counts), format!(":{0} :{0}", within.len()));
        model.retain(|name| !is_within(name));
    }
    assert_eq!(server.run("ZRANGEBYLEX k - +"), bulks(&model));
}

#[test]
fn a_range_by_name_from_a_log_of_version_1_keeps_to_the_lowest_score() {
    let mut server = Server::new();
    server.version = Version::V1;
    server.run("ZADD z 10 ant 20 bee 30 cat");
    let script = "return redis.call('SET', 'n', redis.call('ZLEXCOUNT', 'z', '[ant', '[bee'))";
    server.call(&["EVAL", script, "0"]);
    let writes = "ZRANGESTORE c z [ant [bee BYLEX; ZREMRANGEBYLEX z [ant [bee; GET n";
    assert_eq!(server.run(writes), ":1 :1 $1 1");
}

#[test]
fn a_hash_of_short_and_long_members_is_like_a_map_as_it_grows_and_shrinks() {
    let (rng, mut server) = (&mut ChaCha8Rng::seed_from_u64(0), Server::new());
    let mut model = BTreeMap::new();
    let name = |number: usize| format!("{number}{}", "n".repeat([0, 0, 157, 300][number % 4]));
    for round in 1..=12_000 {
        let (name, value) =
            (name(rng.random_range(0..1000)), "v".repeat([1, 5, 24, 160, 161][round % 5]));
        let (changed, reply) = match rng.random_ratio([9, 1, 5][round / 4001], 10) {
            true => (
                model.insert(name.clone(), value.clone()).is_none(),
                server.call(&["HSET", "k", &name, &value]),
            ),
            false => (model.remove(&name).is_some(), server.call(&["HDEL", "k", &name])),
        };
        assert_eq!(reply, format!(":{}", u8::from(changed)));
        if round % 500 == 0 {
            let all = server.restart().run("HGETALL k");
            let words = Vec::from_iter(all.split(' ').skip(2).step_by(2).map(String::from));
            let pairs = words.chunks(2).map(|it| (it[0].clone(), it[1].clone()));
            assert_eq!((words.len(), BTreeMap::from_iter(pairs)), (2 * model.len(), model.clone()));
        }
    }
    server.run("COPY k c; DEL c");
    model.keys().for_each(|name| _ = server.call(&["HDEL", "k", name]));
    server.pass(1);
    assert_eq!(server.records(), 0);
}

#[test]
fn random_members_are_about_equally_likely_and_pops_take_each_once() {
    let mut server = Server::new();
    fill(&mut server, "SADD k member#", 600);
    let mut members = |command: &str| {
        let replies = server.run(command);
        Vec::from_iter(replies.split(' ').filter(|it| it.starts_with('m')).map(String::from))
    };
    let mut counts = BTreeMap::<_, usize>::new();
    for member in members(&"SRANDMEMBER k -200;".repeat(600)) {
        *counts.entry(member).or_default() += 1;
    }
    assert!(counts.len() == 600 && counts.values().all(|it| (130..270).contains(it)), "{counts:?}");
    for (command, count) in
        [("SRANDMEMBER k 200", 200), ("SRANDMEMBER k 900", 600), ("SPOP k 900", 600)]
    {
        let members = members(command);
        assert_eq!((members.len(), BTreeSet::from_iter(members).len()), (count, count));
    }
    assert_eq!(server.records(), 0);
}

#[test]
fn members_that_are_crowded_into_a_few_hashes_keep_small_buckets_and_leave_nothing() {
    for ending in ["DEL k", "SPOP k 9999"] {
        let mut server = Server::new();
        fill(&mut server, "SADD k member#", 30_000);
        let all = server.run("SMEMBERS k");
        let all = Vec::from_iter(all.split(' ').skip(2).step_by(2));
        let (kept, removed) = all.split_at(1000);
        assert_eq!(server.call(&[&["SREM", "k"], removed].concat()), ":29000");
        let tables = server.database.tables();
        let sizes =
            tables.iter().flat_map(|it| it.1.scan(0..=u64::MAX)).map(|it| it.unwrap().1.len());
        assert!(sizes.max() <= Some(1024));
        let drawn = server.run("SRANDMEMBER k 300; SSCAN k 0 COUNT 9999");
        let drawn = Vec::from_iter(drawn.split(' ').filter(|it| it.starts_with('m')));
        assert_eq!(drawn.len(), 1300);
        assert_eq!(BTreeSet::from_iter(&drawn), BTreeSet::from_iter(kept));
        fill(&mut server, "SADD k other#", 100);
        assert!(server.run("SRANDMEMBER k 350").starts_with("*350 "));
        server.run(ending);
        server.pass(1);
        assert_eq!(server.records(), 0, "{ending}");
    }
}

#[test]
fn a_scan_misses_no_member_that_is_there_throughout() {
    let mut server = Server::new();
    fill(&mut server, "SADD k lasting#", 1000);
    let passing = String::from_iter((0..9000).map(|it| format!(" passing{it}")));
    let (mut cursor, mut seen) = ("0".to_owned(), BTreeSet::new());
    for round in 0.. {
        let reply = server.run(&format!("SSCAN k {cursor} MATCH lasting*"));
        seen.extend(reply.split(' ').filter(|word| word.starts_with("lasting")).map(String::from));
        cursor = reply.split(' ').nth(2).unwrap().to_owned();
        if cursor == "0" {
            break;
        }
        if round % 10 == 0 {
            let change = ["SADD", "SREM"][round / 10 % 2];
            server.run(&format!("{change} k{passing}; SUNIONSTORE k k"));
        }
    }
    assert_eq!(seen.len(), 1000);
}

#[test]
fn large_elements_go_little_by_little_too() {
    let mut server = Server::new();
    (0..20)
        .for_each(|it| _ = server.call(&["RPUSH", "k", &format!("{it}{}", "m".repeat(1 << 20))]));
    server.pass(1);
    server.run("DEL k");
    server.pass(1);
    assert!(server.records() > 10);
}

#[test]
fn naming_something_large_again_and_again_is_refused() {
    let (mut server, large) = (Server::new(), "a".repeat(8 << 20));
    server.call(&["SADD", "s", &large]);
    server.call(&["HSET", "h", &large, "v"]);
    assert!(server.run("HRANDFIELD h -3000000 WITHVALUES").starts_with('-'));
    let mut listener = server.connect();
    server.on(&mut listener, &format!("PSUBSCRIBE *{}b", &large[..55]));
    for words in [
        [vec!["SORT", "s", "ALPHA"], ["GET", "#"].repeat(10_000)].concat(),
        [vec!["SINTERSTORE", "d"], vec!["s"; 10_000]].concat(),
        vec!["PUBLISH", &large, "m"],
    ] {
        assert!(server.call(&words).ends_with("would take too long"), "{}", words[0]);
    }
}

#[test]
fn one_command_hands_a_consumer_only_so_much() {
    let (mut server, name) = (Server::new(), "n".repeat(4096));
    fill(&mut server, "XADD x * a b", 100);
    server.run(&format!("XGROUP CREATE x {name} 0"));
    let read = |server: &mut Server, times: usize| {
        let command = vec!["XREADGROUP", "GROUP", &name, &name, "STREAMS"];
        server.call(&[command, vec!["x"; times], vec![">"; times]].concat())
    };
    assert_eq!(read(&mut server, 20_000), "-ERR too many streams for one command");
    assert!(read(&mut server, 5000).starts_with("*34 *2 $1 x *3 "));
    let claim = [vec!["XCLAIM", "x", &name, &name, "0"], vec!["1-1"; 20_000]].concat();
    assert_eq!(server.call(&claim), "-ERR too many IDs for one command");
}

#[test]
fn a_watch_sees_a_key_that_came_with_a_swap_and_went() {
    let (mut server, mut watcher) = (Server::new(), session());
    server.run("SET a 1; SET a 2; SELECT 1; SET w 1");
    server.on(&mut watcher, "WATCH w");
    server.run("SWAPDB 0 1; DEL w");
    assert_eq!(server.on(&mut watcher, "MULTI; SET a 3; EXEC"), "+OK +QUEUED *-1");
}

#[test]
fn picks_are_even_after_most_members_were_removed_in_the_order_of_a_scan() {
    for (kept, added) in [(20, 20), (300, 300), (2000, 100), (20_000, 0)] {
        let mut server = Server::new();
        let prepare = format!(
            "for n = 1, 20000 do redis.call('sadd', 's', 'old' .. n) end \
             for n, name in ipairs(redis.call('smembers', 's')) do if n > {kept} then redis.call('srem', 's', name) end end \
             for n = 1, {added} do redis.call('sadd', 's', 'new' .. n) end"
        );
        assert_eq!(server.call(&["EVAL", &prepare, "0"]), "$-1");
        let members = Vec::from_iter(
            server.restart().run("SMEMBERS s").split(' ').skip(2).step_by(2).map(String::from),
        );
        for pick in ["redis.call('srandmember', 's')", "redis.call('spop', 's')"] {
            let script = format!(
                "local all = {{}} for n = 1, 4000 do all[n] = {pick} redis.call('sadd', 's', all[n]) end return all"
            );
            let picks = server.call(&["EVAL", &script, "0"]);
            // Each tenth of the members, in the order of their hashes, should have a tenth of the picks.
            for tenth in
                members.chunks(members.len() / 10).map(std::collections::BTreeSet::from_iter)
            {
                let count = picks.split(' ').filter(|&it| tenth.contains(&it.to_owned())).count();
                assert!((320..480).contains(&count), "{kept} and {added}, {pick}: {count}");
            }
        }
    }
}
