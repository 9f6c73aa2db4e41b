//! Publishing and subscribing.

use std::cell::LazyCell;
use std::sync::Arc;

use super::Call;
use super::scan::matching;
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::events::{Events, Push, Word, confirm_subscription};
use crate::glob;
use crate::keyspace::Keyspace;
use crate::keyspace::registrations::{Registration, Scope, Subscribers};
use crate::resp::Reply;

impl Scope {
    /// That of the command with this name.
    pub(crate) fn of(command: &str) -> Self {
        match command {
            "psubscribe" | "punsubscribe" => Self::Pattern,
            "ssubscribe" | "sunsubscribe" | "spublish" => Self::Shard,
            name if name.starts_with("pubsub|shard") => Self::Shard,
            _ => Self::Channel,
        }
    }
}

/// Where the confirmations of a command that subscribes or unsubscribes go.
pub(crate) enum Confirmations<'a> {
    /// To the registration's mailbox, in their place among its messages.
    ByMail,
    /// Among the replies to a transaction.
    InReply(&'a mut Reply),
}

/// SUBSCRIBE, UNSUBSCRIBE and their kin.
pub(crate) fn subscribe(
    keyspace: &mut Keyspace,
    registration: Registration,
    call: Call<'_>,
    mut confirmations: Confirmations<'_>,
) -> Outcome {
    let subscribers = Arc::make_mut(&mut keyspace.metadata.registrations.subscribers);
    let scope = Scope::of(call.name);
    let leaves = call.name.contains("unsub");
    let names = match call.args {
        [] => subscribers.topics_of(registration, scope),
        names => names.iter().map(|name| name.to_vec()).collect(),
    };
    if let Confirmations::InReply(_) = confirmations {
        call.budget.pay_ahead(names.len(), cost::CHANGE)?;
    }
    if !leaves {
        subscribers.check_room(scope, &names, call.share())?;
        if scope == Scope::Pattern && keyspace.matching.has_stopped() {
            keyspace.events.interrupt(registration);
        }
    }
    let mut confirm = |topic: Option<&[u8]>, count| {
        let make = || Push::Confirmation { command: call.name, topic: topic.map(Vec::from), count };
        match &mut confirmations {
            Confirmations::ByMail => keyspace.events.push([registration], topic, make),
            Confirmations::InReply(reply) => confirm_subscription(call.name, topic, count, reply),
        }
    };
    for name in &names {
        if subscribers.set(registration, (scope, name), !leaves) {
            keyspace.savepoint.note_subscription(registration, scope, name, leaves);
        }
        confirm(Some(name), subscribers.count_beside(registration, scope));
    }
    if names.is_empty() {
        confirm(None, subscribers.count_beside(registration, scope));
    }
    Ok(())
}

/// PUBLISH and SPUBLISH.
pub(super) fn publish(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (subscribers, scope) = (&keyspace.metadata.registrations.subscribers, Scope::of(call.name));
    let (channel, message) = (call.args[0], call.args[1]);
    let mut patterns = Vec::new();
    for pattern in subscribers.topics(Scope::Pattern).filter(|_| scope == Scope::Channel) {
        call.budget.spend(1)?;
        patterns.extend(glob::matches((pattern, channel), 0, call.budget)?.then_some(pattern));
    }
    reply.count(send_message(
        subscribers,
        &mut keyspace.events,
        (scope, channel),
        &patterns,
        message,
    ));
    Ok(())
}

/// Sends a message to the subscribers of its channel and of `patterns`. Returns how many all members have.
pub(crate) fn send_message(
    subscribers: &Subscribers,
    events: &mut Events,
    (scope, channel): (Scope, &[u8]),
    patterns: &[&[u8]],
    message: &[u8],
) -> usize {
    let mut receivers = 0;
    // Every pattern's subscribers share one copy, which is made only if any of them is here.
    let shared = LazyCell::new(|| [channel, message].map(Word::from));
    let mut send = |topic, heading: &[&[u8]]| {
        let listening = subscribers.listening_to(topic);
        if listening.len() == 0 {
            return;
        }
        receivers += listening.len();
        let make = || {
            let heading = heading.iter().map(|&word| Word::from(word));
            Push::Message(heading.chain(shared.iter().cloned()).collect())
        };
        events.push(listening, heading.iter().copied().chain([channel, message]), make);
    };
    let kind = if scope == Scope::Shard { "smessage" } else { "message" };
    send((scope, channel), &[kind.as_bytes()]);
    patterns.iter().for_each(|&it| send((Scope::Pattern, it), &[b"pmessage", it]));
    receivers
}

pub(super) fn channels(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if call.args.len() > 1 {
        return Err(CommandError::subcommand_syntax(call.name));
    }
    let names =
        Vec::from_iter(keyspace.metadata.registrations.subscribers.topics(Scope::of(call.name)));
    call.budget.admit_run(names.len())?;
    reply.bulks(&matching(names, call.args.first().unwrap_or(&&b"*"[..]), call)?);
    Ok(())
}

pub(super) fn numsub(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.array(2 * call.args.len());
    for channel in call.args {
        reply.bulk(channel);
        reply.count(
            keyspace
                .metadata
                .registrations
                .subscribers
                .listening_to((Scope::of(call.name), channel))
                .len(),
        );
    }
    Ok(())
}

pub(super) fn numpat(keyspace: &Keyspace, _: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(keyspace.metadata.registrations.subscribers.topics(Scope::Pattern).count());
    Ok(())
}
