//! Users that ACL rules have made.

use hedgerow_database::{AdminCommand, SimpleUser};
use hedgerow_machine::Request;
use hedgerow_redis::{ServerInfo, Session, Verdict, read_acl_file};

use crate::common::*;

/// A server whose clients all administer, and one of them.
fn administered() -> (Server, Session) {
    let mut server = Server::new();
    server.grant("default");
    let session = server.connect();
    (server, session)
}

/// A client of the user `app`, which has these rules.
fn app_with(server: &mut Server, root: &mut Session, rules: &str) -> Session {
    assert_eq!(server.on(root, &format!("ACL SETUSER app reset on >secret {rules}")), "+OK");
    server.log_in("app")
}

#[test]
fn only_a_user_that_the_administrator_has_chosen_changes_users_the_quota_or_eviction() {
    let changes = [
        "ACL SETUSER eve on",
        "ACL DELUSER eve",
        "CONFIG SET maxmemory 1mb",
        "CONFIG SET timeout 0 MAXMEMORY-policy allkeys-lru",
    ];
    let refuses_all = |server: &mut Server, session: &mut Session| {
        for change in changes {
            assert!(server.on(session, change).contains("`hedgerow user grant`"), "{change}");
            assert!(
                server.on(session, &format!("MULTI; {change}; EXEC")).contains("-EXECABORT"),
                "{change}"
            );
        }
        assert_eq!(
            server.on(session, "CONFIG SET maxmemory-policy noeviction notify-keyspace-events Ex"),
            "+OK"
        );
    };
    let mut open = Server::new();
    let mut anybody = open.connect();
    refuses_all(&mut open, &mut anybody);
    let revoke =
        |name: &str| AdminCommand::SetAdministrator { name: name.into(), is_administrator: false };
    assert!(open.administer(revoke("default")).is_err());

    let (mut server, mut root) = administered();
    let mut app = app_with(&mut server, &mut root, "~* &* +@all");
    refuses_all(&mut server, &mut app);
    server.grant("app");
    assert_eq!(server.on(&mut app, &changes.join(";")), "+OK :1 +OK +OK");
    server.administer(revoke("app")).unwrap();
    assert!(server.on(&mut app, changes[0]).starts_with("-NOPERM"));
}

#[test]
fn a_writer_can_be_denied_flushall_alone() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "~* +@all -flushall");
    assert_eq!(server.on(app, "SET k v; SCAN 0; FLUSHDB"), "+OK *2 $1 0 *1 $1 k +OK");
    let refusal = "User app has no permissions to run the 'flushall' command";
    assert_eq!(server.on(app, "FLUSHALL"), format!("-NOPERM {refusal}"));
    assert!(server.on(app, "EVAL \"return redis.call('flushall')\" 0").contains(refusal));
}

#[test]
fn one_selector_must_allow_all_of_a_command() {
    let (mut server, mut root) = administered();
    let rules = "+@all ~rw:* %R~r:* %W~w:? &news.* db=0,1 (+mset ~other:*) (db=2 +select +get ~*)";
    let app = &mut app_with(&mut server, &mut root, rules);
    let allowed = "GET r:1; SET w:1 v; STRLEN w:1; COPY r:1 w:2; MSET other:1 a other:2 b; PUBLISH news.x y; \
        SORT rw:1 BY nosort GET #; MOVE rw:1 1; SELECT 2; GET any; SELECT 0";
    assert!(!server.on(app, allowed).contains("NOPERM"));
    for (command, lacking) in [
        ("SET r:1 v", "a key"),
        ("GET w:1", "a key"),
        ("SET w:1 v GET", "a key"),
        ("SET w:12 v", "a key"),
        ("COPY w:1 rw:1", "a key"),
        ("MSET rw:1 a other:1 b", "a key"),
        ("EVAL 'return 1' 1 r:1", "a key"),
        ("SORT rw:1 BY secret*", "BY option"),
        ("PUBLISH sport x", "a channel"),
        ("PSUBSCRIBE new*", "a channel"),
        ("SELECT 3", "NOPERM"),
        ("MOVE rw:1 2", "NOPERM"),
        ("SWAPDB 0 2", "NOPERM"),
        ("COPY rw:1 rw:2 DB 2", "NOPERM"),
        ("FLUSHALL", "NOPERM"),
        ("MULTI; SELECT 2; SET rw:1 v; EXEC", "EXECABORT"),
        ("EVAL \"redis.call('select', 2) redis.call('del', 'rw:1')\" 0", "ACL failure"),
    ] {
        assert!(server.on(app, command).contains(lacking), "{command}");
    }
}

#[test]
fn rules_hold_for_the_commands_that_a_member_answers_itself() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "~* +@transaction +get +client|id +select|0");
    for command in
        ["PING", "INFO", "CLIENT LIST", "CONFIG GET *", "CONFIG SET save ''", "MONITOR", "SELECT 1"]
    {
        assert!(server.on(app, command).starts_with("-NOPERM"), "{command}");
    }
    assert_eq!(
        server.on(app, "MULTI; CLIENT ID; SELECT 0; GET k; EXEC"),
        "+OK +QUEUED +QUEUED +QUEUED *3 :2 +OK $-1"
    );
    assert!(server.on(app, "SENTINEL MASTERS").starts_with("*1"));
}

#[test]
fn a_change_holds_at_once_for_connections_that_stay_logged_in() {
    let (mut server, mut root) = administered();
    let mut queuing = app_with(&mut server, &mut root, "~* &a* &b* +@all");
    let [mut idle, mut waiting, mut listening, mut caching, mut monitor] =
        [(); 5].map(|()| server.log_in("app"));
    server.on(&mut queuing, "MULTI; SET k v");
    server.on(&mut waiting, "BLPOP jobs 0");
    server.on(&mut listening, "SUBSCRIBE a");
    server.on(&mut caching, "HELLO 3; CLIENT TRACKING ON BCAST");
    server.on(&mut monitor, "MONITOR");

    server.on(&mut root, "ACL SETUSER app off >another &c* -ping; PUBLISH a first");
    assert!(server.on(&mut listening, "").ends_with("first"));
    assert!(server.on(&mut idle, "GET k; PING").starts_with("$-1 -NOPERM"));

    server
        .on(&mut root, "ACL SETUSER app resetkeys ~x resetchannels &b* -monitor; PUBLISH a second");
    assert!(server.on(&mut queuing, "EXEC").starts_with("-NOPERM"));
    assert!(server.on(&mut waiting, "").starts_with("-NOPERM"));
    for session in [&mut listening, &mut caching, &mut monitor] {
        assert!(!server.on(session, "").contains("second") && session.cut_off().is_some());
    }
    assert_eq!(server.on(&mut root, "ACL DELUSER app nobody"), ":1");
    assert!(server.on(&mut idle, "GET x").starts_with("-NOAUTH"));
}

#[test]
fn a_client_that_has_not_logged_in_is_the_default_user_while_that_needs_no_password() {
    let (mut server, mut root) = administered();
    let mut stranger = server.connect();
    server.on(&mut root, "AUTH default any");
    root.on_verdict(server.verdict_for("default"));
    assert_eq!(server.on(&mut root, "ACL SETUSER default -del"), "+OK +OK");
    assert!(server.on(&mut stranger, "GET k; DEL k").starts_with("$-1 -NOPERM"));
    for closing in ["off", ">secret"] {
        server.on(&mut root, &format!("ACL SETUSER default {closing}"));
        assert_eq!(server.on(&mut stranger, "GET k; PING").matches("-NOAUTH").count(), 2);
        assert!(server.run("GET k").starts_with("-NOAUTH"));
        server.on(&mut root, "ACL SETUSER default on nopass");
        assert_eq!(server.on(&mut stranger, "PING"), "+PONG");
    }
}

#[test]
fn no_client_can_open_the_port_by_removing_the_last_user() {
    let mut server = Server::new();
    server
        .administer(AdminCommand::ChangeUsers(read_acl_file(b"user root on >x ~* +@all").unwrap()))
        .unwrap();
    server.grant("root");
    let root = &mut server.log_in("root");
    assert!(server.on(root, "ACL DELUSER root").contains("the last user"));
}

#[test]
fn no_password_is_logged_and_only_an_administrator_sees_the_hashes() {
    for input in ["ACL SETUSER app >hunter2 <hunter2\n", "MULTI\nACL SETUSER app >hunter2\nEXEC\n"]
    {
        let sent = requests(&mut administered().1, input);
        let [Request::Command(program)] = &sent[..] else { panic!("{sent:?}") };
        assert!(!program.windows(7).any(|it| it == b"hunter2"));
    }
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, ">second +@all");
    let digest_of_secret = "2bb80d537b1da3e38bd30361aa855686bde0eacd7162fef6a25fe97bf527a25b";
    for command in ["ACL LIST", "ACL GETUSER app"] {
        assert!(server.on(&mut root, command).contains(digest_of_secret));
        assert!(!server.on(app, command).contains(digest_of_secret));
    }
    let user = server.restart().user("app");
    let passes = |password: &str| user.passwords.match_unsalted(password.as_bytes());
    assert_eq!(["secret", "second", "third", ""].map(passes), [true, true, false, false]);
}

#[test]
fn a_bad_rule_changes_nothing() {
    let (mut server, mut root) = administered();
    app_with(&mut server, &mut root, "+get");
    let before = server.on(&mut root, "ACL LIST");
    let (long, many) = (format!("~{}", "x".repeat(40_000)), "on ".repeat(4097));
    for (rules, cause) in [
        ("+set +nothing", "'+nothing': Unknown command"),
        ("(+set", "Unmatched"),
        (&long, "64 KiB"),
        (&many, "4096 rules"),
    ] {
        let words = Vec::from_iter(
            ["ACL", "SETUSER", "app", &long[..30_000]].into_iter().chain(rules.split(' ')),
        );
        assert!(server.call_on(&mut root, &words).contains(cause), "{cause}");
    }
    assert_eq!(server.on(&mut root, "ACL LIST"), before);
}

#[test]
fn the_log_has_each_refusal_once_for_its_user_and_for_administrators() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "~a* +@all -del");
    server.on(app, "GET b; GET b");
    server.on(app, "MULTI; DEL a; DISCARD; EVAL \"redis.pcall('get', 'c')\" 0; AUTH app wrong");
    app.on_verdict(hedgerow_redis::Verdict::Denied);
    output(app);
    server.on(&mut root, "ACL SETUSER other on nopass +@all");
    let entries = |log: String| {
        let entry =
            |text: &str| Vec::from_iter(text.split(' ').skip(1).take(13).step_by(4)).join(" ");
        Vec::from_iter(log.split("count").skip(1).map(entry))
    };
    let expected =
        [":1 auth toplevel auth", ":1 key lua c", ":1 command multi del", ":2 key toplevel b"];
    assert_eq!(entries(server.on(&mut root, "ACL LOG")), expected);
    assert_eq!(entries(server.on(app, "ACL LOG 2")), expected[1..3]);
    let other = &mut server.log_in("other");
    assert_eq!(server.on(other, "ACL LOG; ACL LOG RESET"), "*0 +OK");
    assert_eq!(
        entries(server.on(&mut root, "CONFIG SET acllog-max-len 2; ACL LOG")),
        expected[..2]
    );
    assert!(server.on(&mut root, "INFO stats").contains("acl_access_denied_key:3 "));
}

#[test]
fn an_administrator_sees_and_ends_the_connections_of_other_users() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "+@all");
    assert_eq!(server.on(app, "CLIENT KILL USER default"), ":0");
    assert_eq!(server.on(&mut root, "CLIENT KILL USER app"), ":1");
}

#[test]
fn only_an_administrator_is_told_that_a_filter_names_neither_a_user_nor_a_connection() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "+@all");
    assert_eq!(server.on(app, "CLIENT KILL USER nobody"), ":0");
    assert_eq!(server.on(&mut root, "CLIENT KILL USER nobody"), "-ERR No such user 'nobody'");
    assert_eq!(server.on(&mut root, "ACL DELUSER app; CLIENT KILL USER app"), ":1 :1");
}

#[test]
fn the_rules_that_are_shown_for_a_simple_user_give_just_its_rights() {
    let (mut server, mut root) = administered();
    let listed = server.on(&mut root, "COMMAND LIST");
    for (is_read_only, prefixes) in
        [(true, vec![]), (false, vec!["1".into()]), (true, vec!["a*[".into()])]
    {
        let simple =
            SimpleUser { name: "a".into(), password_hash: "hash".into(), is_read_only, prefixes };
        server.administer(AdminCommand::SetUser(simple.clone())).unwrap();
        assert_eq!(server.user("a").as_simple().map(|it| it.prefixes), Some(simple.prefixes));
        let line =
            [b"user b resetpass", &server.user("a").describe(false)["user a".len()..]].concat();
        server.administer(AdminCommand::ChangeUsers(read_acl_file(&line).unwrap())).unwrap();
        for name in listed.split(' ').filter(|it| it.starts_with(char::is_alphabetic)) {
            for count in 0..7 {
                let command = format!("{}{}", name.replace('|', " "), " 1".repeat(count));
                let [a, b] = ["a", "b"]
                    .map(|user| server.on(&mut root, &format!("ACL DRYRUN {user} {command}")));
                assert_eq!(a, b.replace("User b", "User a"), "{command}");
            }
        }
    }
}

#[test]
fn a_file_reads_alike_however_it_was_saved_and_an_error_names_its_line() {
    let users = |text: &str| read_acl_file(text.as_bytes()).map(|users| format!("{users:?}"));
    let clean = "user a on >x ~* +@all -debug\nuser b (+get ~b)\n";
    assert_eq!(
        users("\u{feff}# Ours\r\nuser a  on\t>x ~* +@all -debug \r\n\r\n user b (+get ~b)"),
        users(clean)
    );
    for (last, cause) in [
        ("user a", "twice"),
        ("requirepass x", "`user`"),
        ("user c +gett", "'+gett'"),
        ("user c on +get", "no password"),
    ] {
        let error = users(&format!("{clean}{last}")).unwrap_err();
        assert!(error.starts_with("line 3: ") && error.contains(cause), "{error}");
    }
}

#[test]
fn a_mistyped_rule_is_not_logged_since_it_may_hold_a_password() {
    for rules in ["'on >hunter2 ~*'", "'(>hunter2 +get)'", "on hunter2"] {
        assert_eq!(requests(&mut administered().1, &format!("ACL SETUSER app {rules}\n")), []);
    }
}

#[test]
fn a_port_that_requires_a_login_takes_no_default_user_without_a_password() {
    let (mut server, _) = administered();
    let info = ServerInfo { requires_auth: true, ..ServerInfo::default() };
    let stranger = &mut Session::new(1, info.into());
    server.on(stranger, "AUTH anything");
    stranger.on_verdict(server.verdict_for("default"));
    assert!(server.on(stranger, "GET k").ends_with("disabled. -NOAUTH Authentication required."));
}

#[test]
fn a_channel_that_is_taken_and_given_back_at_once_ends_the_subscriptions() {
    let (mut server, mut root) = administered();
    let app = &mut app_with(&mut server, &mut root, "&a +@all");
    server.on(app, "SUBSCRIBE a");
    server.on(
        &mut root,
        "MULTI; ACL SETUSER app resetchannels; PUBLISH a secret; ACL SETUSER app &a; EXEC",
    );
    assert_eq!(server.on(app, ""), "");
}

#[test]
fn matching_many_names_against_many_patterns_is_bounded_and_tracks_no_foreign_key() {
    let (mut server, mut root) = administered();
    let patterns = String::from_iter((0..1000).map(|number| format!("~j{number}* ")));
    let app = &mut app_with(&mut server, &mut root, &format!("{patterns} ~k* +@all"));
    let many = |first, count, last| [vec![first], vec!["k999"; count], vec![last]].concat();
    assert!(server.call_on(app, &many("BLPOP", 60_000, "0")).ends_with("would take too long"));
    server.on(app, "HELLO 3; CLIENT TRACKING ON");
    assert!(server.call_on(app, &many("MGET", 100, "secret")).starts_with("-NOPERM"));
    server.on(&mut root, "SET secret 1");
    assert_eq!(server.on(app, ""), "");
}

#[test]
fn a_login_in_a_transaction_holds_for_the_later_commands_and_only_if_that_runs() {
    let (mut server, mut root) = administered();
    server.on(&mut root, "ACL SETUSER a on >secret +@all ~a*");
    server.on(&mut root, "ACL SETUSER b on >secret +@all ~b* ~ab");
    for (before, verdict, last, outcome, user) in [
        ("PING", Some("b"), "INCR ab", "*4 :1 +OK $1 b :1", "b"),
        ("PING", None, "INCR a", "disabled. $1 a :3", "a"),
        ("PING", Some("b"), "INCR a", "-NOPERM No permissions to access a key", "a"),
        ("WATCH a; INCR a", Some("b"), "INCR ab", "*-1", "a"),
    ] {
        let mut client = server.log_in("a");
        server.on(&mut client, &format!("{before}; MULTI; INCR a; AUTH b secret"));
        client.on_verdict(verdict.map_or(Verdict::Denied, |name| server.verdict_for(name)));
        let replies = server.on(&mut client, &format!("ACL WHOAMI; {last}; EXEC"));
        assert!(replies.ends_with(outcome), "{replies}");
        assert_eq!(server.on(&mut client, "ACL WHOAMI"), format!("$1 {user}"));
        assert_eq!(server.on(&mut client, "GET b").starts_with("-NOPERM"), user == "a");
    }
}
