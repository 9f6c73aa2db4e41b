//! If this fails, members of two releases no longer understand each other: raise the version of
//! the peer protocol. The replica's fixtures pin the records.

use std::collections::BTreeMap;

use super::{A, B, C, Cluster, cut};
use crate::*;

/// The first message of each kind that three members send when one of them loses some.
fn one_of_each(kind: EngineKind) -> BTreeMap<String, String> {
    let (coin, mut found) = (Coin::new([0; 16], 1), BTreeMap::new());
    let make = move |seat| AnyEngine::new(Terms { kind, seat, coin }, Timing::default(), [0; 32]);
    let mut trio = Cluster::new(3, make);
    for step in 0..60 {
        let member = [A, B, C][step % 3];
        trio.give(&[A, B, C], &cut(member, step as Height / 6 + 1));
        trio.turn(member);
        for message in trio.wire.iter().filter_map(|letter| letter.message()) {
            let text = format!("{message:?}");
            let body = text.split("body: ").last().unwrap().split("statement: ").last().unwrap();
            let name = body.trim_start_matches("Rabia(").split(['(', ' ']).next().unwrap();
            let bytes = postcard::to_stdvec(message).unwrap();
            let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            found.entry(format!("{kind} {name}")).or_insert(hex);
        }
        match step {
            9 | 12 => trio.wire.retain(|letter| letter.to != C),
            20.. => trio.wire.retain(|letter| letter.from != A && letter.to != A),
            _ => {}
        }
        if !trio.hop(|_| true) {
            [A, B, C].into_iter().for_each(|member| _ = trio.wait(member));
        }
    }
    found
}

#[test]
fn the_engines_messages_are_pinned() {
    let messages = EngineKind::ALL.iter().flat_map(|&kind| one_of_each(kind));
    let lines = String::from_iter(messages.map(|(name, hex)| format!("{name} {hex}\n")));
    assert!(lines == include_str!("pinned.txt"), "they are now:\n{lines}");
}
