//! How reservations end: commits, aborts, kills and lapses.

use super::*;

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
fn a_transaction_that_is_broken_off_leaves_no_subscription() {
    let mut pair = Pair::new();
    let mut client =
        pair.connect(&format!("MULTI; SUBSCRIBE news; EVAL \"{SLOWLY}\" 0; EXEC; GET k"));
    let replies = pair.finish(&mut client);
    assert!(
        replies.ends_with("cannot log in or subscribe, and has changed nothing $-1"),
        "{replies}"
    );
    assert_eq!(pair.run("PUBLISH news m"), ":0");
    pair.assert_agreement();
}
