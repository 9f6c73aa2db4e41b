//! IMPORT, which is Hedgerow's own. With it `hedgerow import` [follows](Follower) another server, and restores what no
//! other command can.

use std::sync::Arc;

use super::streams::groups::check_names;
use super::{Call, Command, Keys, integer};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::{ConnectionId, Consumer, Database, Delivery, Follower, Keyspace, Kind};
use crate::resp::Reply;

/// Every checkpoint has the notes.
const NOTES_BYTES_MAX: usize = 1 << 20;
const RUN_BYTES_MAX: usize = 64;

const CLOSED: CommandError = CommandError::new(
    "READONLY You can't write while an import follows another server. Stop it, or run `hedgerow import --end`.",
);
const SUPERSEDED: CommandError =
    CommandError::new("ERR the import has ended, or another has begun");

impl Follower {
    /// Refuses the writes of all connections but its own.
    pub(crate) fn admit(&self, command: &Command, connection: ConnectionId) -> Outcome {
        let is_allowed = connection == self.connection
            || !command.writes_data()
            || command.keys == Keys::None
            || matches!(command.name, "import|begin" | "import|resume" | "import|end");
        is_allowed.then_some(()).ok_or(CLOSED)
    }
}

/// The connection that the command came on. A change of follower waits for all reservations, and cannot be taken back.
fn lone_writer(keyspace: &Keyspace) -> Result<ConnectionId, CommandError> {
    let writer =
        keyspace.events.writer.filter(|_| !keyspace.has_savepoint() && !keyspace.is_of_a_worker());
    writer.ok_or(CommandError::new("ERR an import cannot begin or end inside a transaction"))
}

pub(super) fn notes(keyspace: &Keyspace, _: Call<'_>, reply: &mut Reply) -> Outcome {
    match &keyspace.metadata.follower {
        Some(follower) => {
            reply.map(follower.notes.len());
            follower
                .notes
                .iter()
                .flat_map(|(name, text)| [name, text])
                .for_each(|it| reply.bulk(it));
        }
        None => reply.null(),
    }
    Ok(())
}

/// Keeps the notes of the follower before, and replies with them.
pub(super) fn begin(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (connection, run, skew) = (lone_writer(keyspace)?, call.args[0], integer(call.args[1])?);
    if run.len() > RUN_BYTES_MAX {
        return Err(CommandError::new("ERR a run's name is longer than 64 bytes"));
    }
    let notes = keyspace.metadata.follower.as_ref().map(|it| it.notes.clone()).unwrap_or_default();
    keyspace.set_follower(Some(Follower { run: run.into(), connection, attempt: 0, skew, notes }));
    self::notes(keyspace, call, reply)
}

pub(super) fn resume(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (connection, run, attempt) = (lone_writer(keyspace)?, call.args[0], integer(call.args[1])?);
    let earlier =
        keyspace.metadata.follower.as_deref().filter(|it| it.run == run && it.attempt < attempt);
    keyspace.set_follower(Some(Follower {
        connection,
        attempt,
        ..earlier.ok_or(SUPERSEDED)?.clone()
    }));
    notes(keyspace, call, reply)
}

/// An empty text removes the note.
pub(super) fn note(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let follower = keyspace.metadata.follower.as_mut().ok_or(SUPERSEDED)?;
    let mut notes = follower.notes.clone();
    for &[name, text] in call.pairs(0)? {
        _ = if text.is_empty() {
            notes.remove(name)
        } else {
            notes.insert(name.into(), text.into())
        };
    }
    if notes.iter().map(|(name, text)| name.len() + text.len()).sum::<usize>() > NOTES_BYTES_MAX {
        return Err(CommandError::new("ERR the import's notes would take over 1 MiB"));
    }
    Arc::make_mut(follower).notes = notes;
    reply.ok();
    Ok(())
}

/// With a run's name it ends only that run. Replies with whether any import has ended.
pub(super) fn end(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    lone_writer(keyspace)?;
    match (&keyspace.metadata.follower, call.args) {
        (_, [_, _, ..]) => return Err(CommandError::SYNTAX),
        (Some(follower), [run]) if follower.run != *run => return Err(SUPERSEDED),
        (follower, _) => reply.integer(follower.is_some().into()),
    }
    keyspace.set_follower(None);
    Ok(())
}

/// Gives a group a consumer with these dates, and these pending entries. Unlike XCLAIM it takes deleted ones too.
pub(super) fn consumer(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (&[key, group, name, seen_at, active_at], rest) =
        call.args.split_first_chunk().expect("its arity is checked");
    let (triples, []) = rest.as_chunks() else { return Err(CommandError::SYNTAX) };
    check_names(&[name])?;
    let date = |word: &[u8]| integer(word).map(|date| (date >= 0).then(|| call.past_time_of(date)));
    let consumer = Consumer { seen_at: date(seen_at)?.unwrap_or(0), active_at: date(active_at)? };
    call.budget.pay_ahead(triples.len(), 3 * cost::CHANGE)?;
    let delivery = |&[id, at, count]: &[&[u8]; 3]| -> Result<_, CommandError> {
        let (at, count) = (date(at)?.unwrap_or(0), integer(count)?.max(0));
        Ok((super::streams::id(id)?, Delivery { consumer: name.into(), at, count }))
    };
    let deliveries = triples.iter().map(delivery).collect::<Result<Vec<_>, _>>()?;
    db.edit((key, Kind::Stream), &[], call.now, |stream| {
        stream.group(group).ok_or(CommandError::new("NOGROUP No such key or consumer group"))?;
        stream.set_consumer(group, name, consumer);
        deliveries.iter().for_each(|(id, delivery)| stream.set_delivery(group, *id, delivery));
        reply.ok();
        Ok(())
    })
}
