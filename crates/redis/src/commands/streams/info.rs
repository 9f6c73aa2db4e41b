//! XINFO.

use super::groups::{Extent, no_such_group};
use super::{show_entry, show_id};
use crate::budget::cost;
use crate::commands::Call;
use crate::commands::words::{NO_SUCH_KEY, integer};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Database, Group, Kind, StreamId, View};
use crate::resp::Reply;

const FULL_COUNT_DEFAULT: usize = 10;

fn open<'a>(db: &'a Database, call: Call<'_>) -> Result<View<'a>, CommandError> {
    db.get(call.args[0], call.now).ok_or(NO_SUCH_KEY)?.collection(Kind::Stream)
}

fn pending(
    stream: &View<'_>,
    group: &[u8],
    consumer: Option<&[u8]>,
    most: usize,
) -> (usize, Vec<StreamId>) {
    let (count, ids) = stream.pending(group, consumer, StreamId::MIN..=StreamId::MAX);
    (count, ids.take(most).collect())
}

fn show_progress(stream: &View<'_>, group: Group, reply: &mut Reply) {
    show_id(group.last_id, reply.field("last-delivered-id"));
    reply.field("entries-read").integer_or_null(group.entries_read);
    reply.field("lag").integer_or_null(Extent::of(stream).lag(group));
}

pub(crate) fn groups(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let stream = open(db, call)?;
    call.budget.walk(|| {
        let groups = stream.groups();
        call.budget.pay_ahead(groups.len(), 4 * cost::LOOKUP)?;
        reply.array(groups.len());
        for (name, group) in groups {
            reply.map(6);
            reply.field("name").bulk(name);
            reply.field("consumers").count(stream.consumers(name).len());
            reply.field("pending").count(pending(&stream, name, None, 0).0);
            show_progress(&stream, group, reply);
        }
        Ok(stream.len())
    })
}

pub(crate) fn consumers(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (stream, group) = (open(db, call)?, call.args[1]);
    stream.group(group).ok_or_else(|| no_such_group(call.args[0], group))?;
    call.budget.walk(|| {
        let consumers = stream.consumers(group);
        call.budget.pay_ahead(consumers.len(), 2 * cost::LOOKUP)?;
        reply.array(consumers.len());
        for &(name, consumer) in &consumers {
            reply.map(4);
            reply.field("name").bulk(name);
            reply.field("pending").count(pending(&stream, group, Some(name), 0).0);
            reply.field("idle").integer(call.now - consumer.seen_at);
            reply.field("inactive").integer(consumer.active_at.map_or(-1, |at| call.now - at));
        }
        Ok(consumers.len())
    })
}

pub(crate) fn stream(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let stream = open(db, call)?;
    let is = |word: &[u8], name: &str| word.eq_ignore_ascii_case(name.as_bytes());
    let most = match call.args[1..] {
        [] => None,
        [full] if is(full, "FULL") => Some(FULL_COUNT_DEFAULT),
        [full, name, count] if is(full, "FULL") && is(name, "COUNT") => {
            Some(match integer(count)? {
                0 => usize::MAX,
                count => usize::try_from(count).unwrap_or(FULL_COUNT_DEFAULT),
            })
        }
        _ => return Err(CommandError::subcommand_syntax(call.name)),
    };
    let (len, history) = (stream.entry_count(), stream.history());
    call.budget.admit_run(most.map_or(0, |most| len.min(most) + stream.len()))?;
    reply.map(if most.is_some() { 9 } else { 10 });
    reply.field("length").count(len);
    // Clients expect these two, though there is no such tree.
    reply.field("radix-tree-keys").count(0);
    reply.field("radix-tree-nodes").count(0);
    show_id(history.last_id, reply.field("last-generated-id"));
    show_id(history.max_deleted_id, reply.field("max-deleted-entry-id"));
    reply.field("entries-added").integer(history.entries_added);
    show_id(
        Extent::of(&stream).first_id.unwrap_or_default(),
        reply.field("recorded-first-entry-id"),
    );
    let groups = stream.groups();
    if let Some(most) = most {
        reply.field("entries").array(len.min(most));
        stream.entries(0..most).for_each(|(id, fields)| show_entry(id, Some(fields), reply));
        reply.field("groups").array(groups.len());
        groups.into_iter().for_each(|group| show_group(&stream, group, most, call, reply));
        return Ok(());
    }
    reply.field("groups").count(groups.len());
    for (name, at) in [("first-entry", 0), ("last-entry", len.saturating_sub(1))] {
        match stream.entries(at..at + 1).next() {
            Some((id, fields)) => show_entry(id, Some(fields), reply.field(name)),
            None => reply.field(name).null(),
        }
    }
    Ok(())
}

fn show_group(
    stream: &View<'_>,
    (name, group): (&[u8], Group),
    most: usize,
    call: Call<'_>,
    reply: &mut Reply,
) {
    let show_pending = |consumer: Option<&[u8]>, reply: &mut Reply| {
        let (count, ids) = pending(stream, name, consumer, most);
        reply.field("pel-count").count(count);
        reply.field("pending").array(ids.len());
        for (id, delivery) in
            ids.into_iter().filter_map(|id| Some((id, stream.delivery(name, id)?)))
        {
            reply.array(if consumer.is_some() { 3 } else { 4 });
            show_id(id, reply);
            if consumer.is_none() {
                reply.bulk(delivery.consumer);
            }
            [call.date_of(delivery.at), delivery.count]
                .into_iter()
                .for_each(|number| reply.integer(number));
        }
    };
    reply.map(7);
    reply.field("name").bulk(name);
    show_progress(stream, group, reply);
    show_pending(None, reply);
    let consumers = stream.consumers(name);
    reply.field("consumers").array(consumers.len());
    for (name, consumer) in consumers {
        reply.map(5);
        reply.field("name").bulk(name);
        reply.field("seen-time").integer(call.date_of(consumer.seen_at));
        reply.field("active-time").integer(consumer.active_at.map_or(-1, |at| call.date_of(at)));
        show_pending(Some(name), reply);
    }
}
