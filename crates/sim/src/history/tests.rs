//! Each check fails on the history that it exists for.

use super::*;

fn append(parts: &[&str]) -> Action {
    Action::Append { key: "list".into(), parts: parts.iter().map(|&part| part.into()).collect() }
}

fn get(key: &str) -> Action {
    Action::Get { key: key.into() }
}

fn bulk(value: &str) -> String {
    format!("${}\r\n{value}\r\n", value.len())
}

/// Plays exchanges one after another, each on a connection of its own.
fn check<const N: usize>(exchanges: [(Vec<Action>, String); N]) -> Result<(), Violation> {
    let mut history = History::default();
    for (index, (actions, replies)) in exchanges.into_iter().enumerate() {
        history.call(index, actions, Duration::from_secs(2 * index as u64));
        history.receive(index, replies.as_bytes(), Duration::from_secs(2 * index as u64 + 1));
    }
    history.check()
}

#[test]
fn a_write_must_count_as_its_client_was_told() {
    let after = |reply: &str, list| {
        check([(vec![append(&["a"])], reply.into()), (vec![get("list")], bulk(list))])
    };
    for (reply, list) in [(":1\r\n", "a"), ("", "a"), ("", ""), ("-CLUSTERDOWN no\r\n", "")] {
        assert_eq!(after(reply, list), Ok(()));
    }
    for (reply, list) in
        [(":1\r\n", ""), ("-UNKNOWN maybe\r\n", "aa"), ("-CLUSTERDOWN no\r\n", "a")]
    {
        assert!(matches!(after(reply, list), Err(Violation::Durability(_))), "{reply} {list}");
    }
}

#[test]
fn half_a_transaction_is_caught() {
    let outcome =
        check([(vec![append(&["a", "b"])], String::new()), (vec![get("list")], bulk("a"))]);
    assert!(matches!(outcome, Err(Violation::Durability(_))));
}

#[test]
fn a_stale_read_is_caught() {
    let (write, stale) =
        ((vec![append(&["a"])], ":1\r\n".into()), (vec![get("list")], "$-1\r\n".into()));
    let outcome = check([write, stale, (vec![get("list")], bulk("a"))]);
    assert!(matches!(outcome, Err(Violation::Linearizability(_))));
}

#[test]
fn a_key_that_comes_back_after_expiring_is_caught() {
    let set = Action::SetExpiring { key: "expiring".into(), token: "t".into(), millis: 1 };
    let (gone, back) =
        ((vec![get("expiring")], "$-1\r\n".into()), (vec![get("expiring")], bulk("t")));
    let outcome = check([(vec![set], "+OK\r\n".into()), gone, back]);
    assert!(matches!(outcome, Err(Violation::Linearizability(_))));
}

#[test]
fn a_read_that_overtakes_its_connections_write_is_caught() {
    let pipeline = (vec![append(&["a"]), get("list")], ":1\r\n$-1\r\n".into());
    assert!(matches!(check([pipeline, (vec![get("list")], bulk("a"))]), Err(Violation::Order(_))));
}

#[test]
fn a_reply_to_the_wrong_command_is_caught() {
    for replies in [":1\r\n", "$-1\r\n$-1\r\n"] {
        assert!(matches!(check([(vec![get("list")], replies.into())]), Err(Violation::Order(_))));
    }
}

#[test]
fn a_token_that_is_lost_or_popped_twice_is_caught() {
    let (token, nothing) = (format!("*1\r\n{}", bulk("<1>")), "*0\r\n");
    let after = |popped: &str, left: &str| {
        let push = (vec![Action::Push("<1>".into())], ":1\r\n".into());
        check([
            push,
            (vec![Action::Pop(1)], popped.into()),
            (vec![get(Action::QUEUE)], left.into()),
        ])
    };
    for (popped, left) in [(&*token, nothing), ("*-1\r\n", &token), ("", nothing)] {
        assert_eq!(after(popped, left), Ok(()));
    }
    for (popped, left) in [(&*token, &*token), ("*-1\r\n", nothing)] {
        assert!(matches!(after(popped, left), Err(Violation::Durability(_))));
    }
}
