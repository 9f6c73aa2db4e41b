//! Publishing and subscribing.

use super::Call;
use super::scan::matching;
use crate::error::{CommandError, Outcome};
use crate::glob;
use crate::guests::{Guest, Scope};
use crate::keyspace::Keyspace;
use crate::resp::Reply;

impl Scope {
    fn of(call: Call<'_>) -> Self {
        match call.name {
            "psubscribe" | "punsubscribe" => Self::Pattern,
            "ssubscribe" | "sunsubscribe" | "spublish" => Self::Shard,
            name if name.starts_with("pubsub|shard") => Self::Shard,
            _ => Self::Channel,
        }
    }
}

/// SUBSCRIBE, UNSUBSCRIBE and their kin. The confirmations go to the guest's mailbox, in their
/// place among its messages.
pub(crate) fn subscribe(keyspace: &mut Keyspace, guest: Guest, call: Call<'_>) -> Outcome {
    let (subscribers, scope) = (&mut keyspace.tally.guests.subscribers, Scope::of(call));
    let leaves = call.name.contains("unsub");
    let names = match call.args {
        [] => subscribers.topics_of(guest, scope),
        names => names.iter().map(|name| name.to_vec()).collect(),
    };
    if !leaves {
        subscribers.check_room(scope, &names, call.share())?;
    }
    let confirm = |name: Option<&[u8]>, count| {
        keyspace.switchboard.post(guest, |reply| {
            reply.push(3);
            reply.bulk(call.name);
            reply.bulk_or_null(name);
            reply.count(count);
        });
    };
    for name in &names {
        subscribers.set(guest, (scope, name), !leaves);
        confirm(Some(name), subscribers.count_beside(guest, scope));
    }
    if names.is_empty() {
        confirm(None, subscribers.count_beside(guest, scope));
    }
    Ok(())
}

/// PUBLISH and SPUBLISH.
pub(super) fn publish(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (subscribers, scope) = (&keyspace.tally.guests.subscribers, Scope::of(call));
    let (channel, message) = (call.args[0], call.args[1]);
    let mut patterns = Vec::new();
    for pattern in subscribers.topics(Scope::Pattern).filter(|_| scope == Scope::Channel) {
        call.budget.spend(1)?;
        patterns.extend(glob::matches((pattern, channel), 0, call.budget)?.then_some(pattern));
    }
    let mut receivers = 0;
    let mut send = |topic, words: &[&[u8]]| {
        for guest in subscribers.listening_to(topic) {
            receivers += 1;
            keyspace.switchboard.post(guest, |reply| {
                reply.push(words.len());
                words.iter().for_each(|word| reply.bulk(word));
            });
        }
    };
    let kind = if scope == Scope::Shard { "smessage" } else { "message" };
    send((scope, channel), &[kind.as_bytes(), channel, message]);
    patterns
        .into_iter()
        .for_each(|it| send((Scope::Pattern, it), &[b"pmessage", it, channel, message]));
    reply.count(receivers);
    Ok(())
}

pub(super) fn channels(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if call.args.len() > 1 {
        return Err(CommandError::subcommand_syntax(call.name));
    }
    let names = Vec::from_iter(keyspace.tally.guests.subscribers.topics(Scope::of(call)));
    call.budget.admit_run(names.len())?;
    reply.bulks(&matching(names, call.args.first().unwrap_or(&&b"*"[..]), call)?);
    Ok(())
}

pub(super) fn numsub(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.array(2 * call.args.len());
    for channel in call.args {
        reply.bulk(channel);
        reply.count(
            keyspace.tally.guests.subscribers.listening_to((Scope::of(call), channel)).len(),
        );
    }
    Ok(())
}

pub(super) fn numpat(keyspace: &Keyspace, _: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(keyspace.tally.guests.subscribers.topics(Scope::Pattern).count());
    Ok(())
}
