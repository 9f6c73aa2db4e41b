//! Consumer groups: XGROUP and XACK.

use std::ops::Deref;

use hedgerow_machine::Table;

use super::{bound, id, ids};
use crate::budget::cost;
use crate::commands::Call;
use crate::commands::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::Stream;
use crate::keyspace::{Collection, Consumer, Database, Edit, Group, History, Millis, StreamId};
use crate::resp::Reply;

/// A name is stored with each delivery.
const NAME_BYTES_MAX: usize = 4096;

pub(crate) fn check_names(names: &[&[u8]]) -> Outcome {
    let fit = names.iter().all(|name| name.len() <= NAME_BYTES_MAX);
    fit.then_some(())
        .ok_or(CommandError::new("ERR a group's or consumer's name is longer than 4 KiB"))
}

/// Notes that a consumer, which may be new, has called.
pub(super) fn attend(
    stream: &mut Edit<'_>,
    [group, name]: [&[u8]; 2],
    is_active: bool,
    now: Millis,
) {
    let before = stream.consumer(group, name);
    if before.is_none() {
        stream.announce_as(&["xgroup-createconsumer"]);
    }
    let active_at = if is_active { Some(now) } else { before.and_then(|it| it.active_at) };
    stream.set_consumer(group, name, Consumer { seen_at: now, active_at });
}

/// How many entries one command may hand to a consumer. Each delivery holds both names twice.
pub(super) fn deliveries_max(group: &[u8], consumer: &[u8]) -> usize {
    const DELIVERY_BYTES: usize = 1024;
    (256 << 20) / (DELIVERY_BYTES + 2 * (group.len() + consumer.len()))
}

/// Afterwards, so that only the next command is refused.
pub(super) fn pay_for_deliveries(count: usize, call: Call<'_>) {
    _ = call.budget.spend_on_keys(10 * count);
}

/// What a group's progress is reckoned from. Deleting from the middle leaves it unknown.
#[derive(Clone, Copy)]
pub(super) struct Extent {
    history: History,
    pub(super) first_id: Option<StreamId>,
    len: i64,
}

impl Extent {
    pub(super) fn of(stream: &Collection<'_, impl Deref<Target = Table>>) -> Self {
        let first_id = stream.entries(0..1).next().map(|(id, _)| id);
        Self { history: stream.history(), first_id, len: stream.entry_count() as i64 }
    }

    fn has_holes_from(self, id: StreamId) -> bool {
        self.first_id.is_some_and(|first| self.history.max_deleted_id >= first.max(id))
    }

    /// How many entries were ever added up to `id`.
    fn added_through(self, id: StreamId) -> Option<i64> {
        let History { last_id, entries_added, .. } = self.history;
        match self.first_id {
            _ if entries_added == 0 || id == last_id => Some(entries_added),
            _ if id > last_id => None,
            None => Some(entries_added),
            Some(first) if id > first || self.has_holes_from(StreamId::MIN) => None,
            Some(first) => Some(entries_added - self.len + i64::from(id == first)),
        }
    }

    /// A group's count once it has read `id` too.
    pub(super) fn read_through(self, id: StreamId, before: Option<i64>) -> Option<i64> {
        let counted = before.filter(|_| !self.has_holes_from(id));
        counted.map(|read| read.saturating_add(1)).or_else(|| self.added_through(id))
    }

    pub(super) fn lag(self, group: Group) -> Option<i64> {
        let History { entries_added, max_deleted_id, .. } = self.history;
        if self.first_id.is_none_or(|first| group.last_id.max(max_deleted_id) < first) {
            return Some(self.len);
        }
        let counted = group.entries_read.filter(|_| !self.has_holes_from(group.last_id));
        counted.or_else(|| self.added_through(group.last_id)).map(|read| entries_added - read)
    }
}

pub(super) fn no_such_group(key: &[u8], group: &[u8]) -> CommandError {
    CommandError::joining(&[
        b"NOGROUP No such consumer group '",
        group,
        b"' for key name '",
        key,
        b"'",
    ])
}

/// Lets `change` work on the call's stream, which must exist unless `may_make`.
fn edit(
    db: &mut Database,
    call: Call<'_>,
    may_make: bool,
    change: impl FnOnce(&mut Edit<'_>, Option<Group>) -> Outcome,
) -> Outcome {
    let event = match call.name {
        "xgroup|create" => "xgroup-create",
        "xgroup|createconsumer" => "xgroup-createconsumer",
        "xgroup|delconsumer" => "xgroup-delconsumer",
        "xgroup|destroy" => "xgroup-destroy",
        _ => "xgroup-setid",
    };
    db.edit((call.args[0], Stream), &[event], call.now, |stream| {
        let group = stream.group(call.args[1]);
        if stream.is_empty() && !may_make {
            return Err(CommandError::new(
                "ERR The XGROUP subcommand requires the key to exist. Note that for CREATE you may \
                 want to use the MKSTREAM option to create an empty stream automatically.",
            ));
        } else if group.is_none() && !matches!(call.name, "xgroup|create" | "xgroup|destroy") {
            return Err(no_such_group(call.args[0], call.args[1]));
        }
        change(stream, group)
    })
}

/// XGROUP CREATE and XGROUP SETID.
pub(crate) fn place(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (creates, mut options) = (call.name == "xgroup|create", call.args[3..].iter());
    let (mut may_make, mut entries_read) = (false, None);
    while let Some(option) = options.next() {
        match (&keyword(option)[..], options.len()) {
            (b"MKSTREAM", _) if creates => may_make = true,
            (b"ENTRIESREAD", 1..) => match integer(options.next().unwrap_or(option))? {
                read @ -1.. => entries_read = Some(read).filter(|&read| read >= 0),
                _ => {
                    return Err(CommandError::new(
                        "ERR value for ENTRIESREAD must be positive or -1",
                    ));
                }
            },
            _ => return Err(CommandError::subcommand_syntax(call.name)),
        }
    }
    check_names(&call.args[1..2])?;
    edit(db, call, may_make, |stream, old| {
        let (history, word) = (stream.history(), call.args[2]);
        let last_id = match word {
            b"$" => history.last_id,
            b"-" | b"+" if !creates => bound(word, false)?,
            _ => id(word)?,
        };
        if creates && old.is_some() {
            return Err(CommandError::new("BUSYGROUP Consumer Group name already exists"));
        }
        stream.set_history(history);
        stream.set_group(call.args[1], Group { last_id, entries_read });
        reply.ok();
        Ok(())
    })
}

pub(crate) fn destroy(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    edit(db, call, false, |stream, group| {
        let (deliveries, _) = stream.pending(call.args[1], None, StreamId::MIN..=StreamId::MAX);
        call.budget.pay_ahead(2 * deliveries, cost::CUT)?;
        reply.integer(group.map(|_| stream.remove_group(call.args[1])).is_some().into());
        Ok(())
    })
}

pub(crate) fn create_consumer(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_names(&call.args[2..])?;
    edit(db, call, false, |stream, _| {
        let is_new = stream.consumer(call.args[1], call.args[2]).is_none();
        if is_new {
            attend(stream, [call.args[1], call.args[2]], false, call.now);
        }
        reply.integer(is_new.into());
        Ok(())
    })
}

pub(crate) fn delete_consumer(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    edit(db, call, false, |stream, _| {
        let all = StreamId::MIN..=StreamId::MAX;
        let (deliveries, _) = stream.pending(call.args[1], Some(call.args[2]), all);
        call.budget.pay_ahead(deliveries, 2 * cost::CHANGE)?;
        if stream.consumer(call.args[1], call.args[2]).is_none() {
            stream.announce_as(&[]);
        }
        reply.count(stream.remove_consumer(call.args[1], call.args[2]));
        Ok(())
    })
}

pub(crate) fn xack(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Stream), &[], call.now, |stream| {
        let ids = stream.group(call.args[1]).map(|_| ids(&call.args[2..])).transpose()?;
        reply.count(
            ids.iter().flatten().filter(|&&id| stream.remove_delivery(call.args[1], id)).count(),
        );
        Ok(())
    })
}
