//! What an item must reserve, as far as its words say.

use crate::commands::{Command, Handler};
use crate::item;
use crate::keyspace::{Claim, KeySet, Keyspace, Watch};
use crate::permissions::Policy;
use crate::program::{Caller, Form, Sending, Transaction};

/// Of a longer transaction the other keys are not looked at. It reserves its whole database instead.
const INSPECTED_COMMANDS_MAX: usize = 8192;

/// Each key that a transaction watches.
pub(super) fn watched<'a>(
    watches: &'a [u8],
    keyspace: &'a Keyspace,
) -> impl Iterator<Item = KeySet> {
    item::split(watches).filter_map(|words| {
        let Watch { db, .. } = Watch::decode(words.get(1)?)?;
        Some(KeySet::keys(db, [keyspace.hash(words[0])]))
    })
}

/// It looks at the first letter before the table, since it is asked of millions of commands at once.
fn names_script(words: &[&[u8]]) -> bool {
    matches!(words[0].first().map(u8::to_ascii_lowercase), Some(b'e' | b'f'))
        && Command::resolve(words)
            .is_ok_and(|command| matches!(command.handler, Handler::Script(_)))
}

/// What the commands of one item come to.
struct Needs<'a> {
    keyspace: &'a Keyspace,
    caller: Caller,
    keys: Vec<KeySet>,
    may_write: bool,
    has_script: bool,
}

impl Needs<'_> {
    fn add(&mut self, words: &[&[u8]]) {
        let Ok(command) = Command::resolve(words) else { return };
        let is_script = matches!(command.handler, Handler::Script(_));
        self.has_script |= is_script;
        self.may_write |= command.writes_data() || (is_script && !command.is_read_only_script());
        self.keys.push(command.footprint(words, self.caller.db, self.keyspace));
        self.caller.follow(command, words);
    }

    fn add_transaction(&mut self, Transaction { watches, items, .. }: Transaction<'_>) {
        let mut watched = watched(watches, self.keyspace);
        self.keys.extend(watched.by_ref().take(INSPECTED_COMMANDS_MAX));
        let mut items = item::split(items);
        items.by_ref().take(INSPECTED_COMMANDS_MAX).for_each(|words| self.add(&words));
        let mut rest = items.peekable();
        if rest.peek().is_some() || watched.next().is_some() {
            self.keys.push(KeySet::database(self.caller.db));
            self.may_write = true;
            self.has_script |= rest.any(|words| names_script(&words));
        }
    }
}

/// An item that cannot write claims no key. It needs its reservation only in order to publish or to be killed.
pub(crate) fn claim_of(
    words: &[&[u8]],
    caller: Caller,
    Sending { connection, breadth, .. }: Sending,
    policy: Policy<'_>,
    keyspace: &Keyspace,
) -> Claim {
    let mut needs =
        Needs { keyspace, caller, keys: Vec::new(), may_write: false, has_script: false };
    match Form::of(words) {
        Form::Transaction(transaction) => needs.add_transaction(transaction),
        Form::Visit { item, .. } | Form::Upload { outline: item } => {
            item::split(item).take(1).for_each(|words| needs.add(&words))
        }
        Form::Command => needs.add(words),
    }
    let is_reader = policy.is_read_only(caller.user);
    let keys = match needs.may_write && !is_reader {
        true => KeySet::covering(needs.keys, breadth),
        false => KeySet::NOTHING,
    };
    let is_compound = needs.has_script || matches!(Form::of(words), Form::Transaction(_));
    let is_intrusive = is_compound
        && keys.hashes().is_none()
        && policy.user(caller.user).is_ok_and(|it| it.is_confined());
    Claim { connection, keys, has_script: needs.has_script, is_reader, is_intrusive }
}
