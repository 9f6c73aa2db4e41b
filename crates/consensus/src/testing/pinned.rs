//! If this fails, members of two releases no longer understand each other: raise the version of
//! the peer protocol. The replica's fixtures pin the records.

use std::collections::BTreeMap;

use super::{A, C, Cluster, cut, engine};
use crate::*;

/// The first message of each kind that members send when one of them loses some.
fn one_of_each(kind: EngineKind) -> BTreeMap<String, String> {
    let size = if kind == EngineKind::HotStuff { 4 } else { 3 };
    let mut cluster =
        Cluster::new(size, move |quorums| engine(kind, quorums, 0, Timing::default()));
    let (all, mut found) = (cluster.all(), BTreeMap::new());
    for step in 0..60 {
        let member = all[step % size];
        cluster.give(&all, &cut(member, step as Height / 6 + 1));
        cluster.turn(member);
        for message in cluster.wire.iter().filter_map(|letter| letter.message()) {
            let text = format!("{message:?}");
            let body = text.split("body: ").last().unwrap().split("statement: ").last().unwrap();
            let body = body.trim_start_matches("Rabia(").trim_start_matches("HotStuff(Message(");
            let name = body.split(['(', ' ']).next().unwrap();
            let bytes = postcard::to_stdvec(message).unwrap();
            let hex = String::from_iter(bytes.iter().map(|byte| format!("{byte:02x}")));
            found.entry(format!("{kind} {name}")).or_insert(hex);
        }
        match step {
            9 | 12 => cluster.wire.retain(|letter| letter.to != C),
            20.. => cluster.wire.retain(|letter| letter.from != A && letter.to != A),
            _ => {}
        }
        if !cluster.hop(|_| true) {
            all.iter().for_each(|&member| _ = cluster.wait(member));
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
