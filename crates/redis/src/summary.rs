//! What operators are told of an item that runs on a worker.

use hedgerow_machine::RequestSummary;

use crate::commands::Command;
use crate::item::{self, Words};
use crate::program::{Caller, Form, Transaction};

/// Of a transaction with more commands or keys the rest is not looked at.
const INSPECTED_MAX: usize = 1024;

/// Of the first of `items`, which is the one that did not fit the allowance.
pub(crate) fn summarize(caller: Caller, items: &[u8]) -> RequestSummary {
    let mut words = item::split(items).next().unwrap_or_default();
    if let Form::Visit { item, .. } | Form::Upload { outline: item } = Form::of(&words) {
        words = item::split(item).next().unwrap_or_default();
    }
    match Form::of(&words) {
        Form::Transaction(Transaction { items, .. }) => {
            let (mut names, mut keys) = (vec![&b"EXEC"[..]], Vec::new());
            for words in item::split(items).take(INSPECTED_MAX) {
                names.push(words[0]);
                keys.extend(keys_of(&words).into_iter().take(INSPECTED_MAX - keys.len()));
                if keys.len() == INSPECTED_MAX {
                    break;
                }
            }
            RequestSummary::new("EXEC", &keys).shown_to(caller.user, &names)
        }
        _ if words.is_empty() => RequestSummary::default(),
        Form::Command | Form::Visit { .. } | Form::Upload { .. } => {
            // The table's name is shown, since the status must hold no text of a client's.
            let name = Command::resolve(&words).map_or("", |command| command.name);
            RequestSummary::new(name.replace('|', " ").to_uppercase(), &keys_of(&words))
                .shown_to(caller.user, &words)
        }
    }
}

fn keys_of<'a>(words: &[&'a [u8]]) -> Words<'a> {
    Command::resolve(words).map(|command| command.keys.among(words)).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn attempts_within_attempts_are_not_followed() {
        let wrap = |item: Vec<u8>, _| item::encode(&[b"VISIT", &b""[..], &item]);
        let name = |depth| {
            summarize(
                Caller::default(),
                &(0..depth).fold(item::encode(&[b"LPOP", &b"k"[..]]), wrap),
            )
            .command
        };
        assert_eq!([0, 1, 2].map(name), ["LPOP", "LPOP", ""]);
    }
}
