//! DUMP and RESTORE.

use super::Call;
use super::expiry::Timing;
use super::streams::groups::check_names;
use super::words::{check_sizes, integer, keyword};
use crate::budget::{check_copy, cost};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Class, Consumer, Database, Delivery, Edit, Kind, Millis, Use};
use crate::rdb::{self, Field, Object, Reader, StreamDump};
use crate::resp::Reply;

pub(super) fn dump(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let Some(entry) = db.get(call.args[0], call.now) else {
        reply.null();
        return Ok(());
    };
    check_copy([entry.string().map_or(entry.weight() as usize, |it| it.len())])?;
    call.budget.pay_ahead(entry.entries(), cost::LOOKUP)?;
    call.budget.pay_ahead(entry.weight() as usize / cost::BYTES_PER_STEP, 4)?;
    call.budget.admit_run(entry.entries())?;
    // A vector that grows holds its bytes up to three times.
    call.budget.gather(entry.weight() as usize, 3)?;
    reply.bulk(rdb::payload(call.date_offset, |writer| writer.object(None, entry)));
    Ok(())
}

/// The options of a RESTORE.
#[derive(Default)]
struct Options {
    replaces: bool,
    is_date: bool,
    idle_seconds: Option<i64>,
    frequency: Option<u8>,
}

impl Options {
    fn parse(words: &[&[u8]]) -> Result<Self, CommandError> {
        let (mut options, mut words, mut usage_option) = (Self::default(), words.iter(), None);
        while let Some(word) = words.next() {
            let name = keyword(word);
            let (range, refusal) = match &name[..] {
                b"REPLACE" => {
                    options.replaces = true;
                    continue;
                }
                b"ABSTTL" => {
                    options.is_date = true;
                    continue;
                }
                b"IDLETIME" => (0..=i64::MAX, "ERR Invalid IDLETIME value, must be >= 0"),
                b"FREQ" => (0..=255, "ERR Invalid FREQ value, must be >= 0 and <= 255"),
                _ => return Err(CommandError::SYNTAX),
            };
            let is_alone = usage_option.replace(name[0]).is_none_or(|earlier| earlier == name[0]);
            let number = integer(words.next().filter(|_| is_alone).ok_or(CommandError::SYNTAX)?)?;
            match &name[..] {
                _ if !range.contains(&number) => return Err(CommandError::new(refusal)),
                b"FREQ" => options.frequency = Some(number as u8),
                _ => options.idle_seconds = Some(number),
            }
        }
        Ok(options)
    }
}

pub(super) fn restore(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (key, payload, options) = (call.args[0], call.args[2], Options::parse(&call.args[3..])?);
    if !options.replaces && db.get(key, call.now).is_some() {
        return Err(CommandError::new("BUSYKEY Target key name already exists."));
    }
    let timing = if options.is_date { Timing::UNIX_MILLIS } else { Timing::MILLIS };
    let deadline = match integer(call.args[1])? {
        ..0 => return Err(CommandError::new("ERR Invalid TTL value, must be >= 0")),
        0 => None,
        amount => Some(timing.deadline(amount, call)?),
    };
    call.budget.pay_ahead(payload.len() / cost::BYTES_PER_STEP, 1)?;
    let object = Reader::new(&mut rdb::open(payload)?, call.budget).object()?;
    check_limits(&object, call)?;
    reply.ok();
    if deadline.is_some_and(|it| it <= db.horizon(call.now)) {
        db.delete(key, call.now);
        return Ok(());
    }
    store(db, key, object, call);
    if db.get(key, call.now).is_some() {
        if deadline.is_some() {
            db.set_deadline(key, deadline, call.now);
        }
        let first = Use::first(
            call.now.saturating_sub(options.idle_seconds.unwrap_or(0).saturating_mul(1000)).max(0),
        );
        db.set_use(key, Use { frequency: options.frequency.unwrap_or(first.frequency), ..first });
        db.notify(Class::Generic, "restore", key);
    }
    Ok(())
}

/// Refuses what the commands that build such a value would.
fn check_limits(object: &Object, call: Call<'_>) -> Outcome {
    match object {
        Object::String(_) => Ok(()),
        Object::List(elements) | Object::Set(elements) => {
            check_sizes(elements.iter().map(Vec::len))
        }
        Object::SortedSet(members) => check_sizes(members.iter().map(|(name, _)| name.len())),
        Object::Hash(fields) => {
            check_sizes(fields.iter().map(|field| field.name.len()))?;
            super::hashes::check_values(fields.iter().map(|field| &field.value[..]), call.version)
        }
        Object::Stream(StreamDump { entries, groups, .. }) => {
            check_sizes(entries.iter().map(|(_, item)| item.len()))?;
            let consumers = groups.iter().flat_map(|it| &it.consumers).map(|(name, _)| name);
            groups
                .iter()
                .map(|it| &it.name)
                .chain(consumers)
                .try_for_each(|name| check_names(&[name]))
        }
    }
}

fn store(db: &mut Database, key: &[u8], object: Object, call: Call<'_>) {
    let horizon = db.horizon(call.now);
    match object {
        Object::String(value) => db.put(key, &value, None),
        Object::List(elements) => db.replace((key, Kind::List), &[], |list| {
            elements
                .iter()
                .enumerate()
                .for_each(|(at, element)| list.splice(at..at, Some(element)));
        }),
        Object::Set(names) => db.replace((key, Kind::Set), &[], |set| {
            set.fill(&names.iter().map(|name| (&name[..], &[][..])).collect());
        }),
        Object::SortedSet(members) => db.replace((key, Kind::SortedSet), &[], |set| {
            members.iter().for_each(|(name, score)| set.set_score(name, None, *score));
        }),
        Object::Hash(fields) => db.replace((key, Kind::Hash), &[], |hash| {
            for Field { name, value, date } in fields {
                let deadline = date.map(|date| call.time_of(date));
                if deadline.is_none_or(|it| it > horizon) {
                    hash.put_field(&name, &value, deadline);
                }
            }
        }),
        Object::Stream(dump) => {
            db.replace((key, Kind::Stream), &[], |stream| fill_stream(stream, dump, call))
        }
    }
}

fn fill_stream(
    stream: &mut Edit<'_>,
    StreamDump { entries, history, groups }: StreamDump,
    call: Call<'_>,
) {
    let time_of = |date: Millis| call.past_time_of(date);
    stream.set_history(history);
    entries.iter().for_each(|(id, item)| stream.add_encoded_entry(*id, item));
    for dump in groups {
        stream.set_group(&dump.name, dump.group);
        for (name, Consumer { seen_at, active_at }) in dump.consumers {
            stream.set_consumer(
                &dump.name,
                &name,
                Consumer { seen_at: time_of(seen_at), active_at: active_at.map(time_of) },
            );
        }
        for (id, delivery) in dump.deliveries {
            stream.set_delivery(&dump.name, id, &Delivery { at: time_of(delivery.at), ..delivery });
        }
    }
}
