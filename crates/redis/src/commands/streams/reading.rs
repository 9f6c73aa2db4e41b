//! XREAD and XREADGROUP.

use std::ops::Range;

use super::groups::{Extent, attend, check_names, deliveries_max, pay_for_deliveries};
use super::{id, show_entry};
use crate::budget::cost;
use crate::commands::Call;
use crate::commands::popping::checked_timeout;
use crate::commands::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::item;
use crate::keyspace::Kind::Stream;
use crate::keyspace::registrations::{Wait, Want};
use crate::keyspace::{Database, Delivery, Edit, Group, StreamId};
use crate::migration::follows_valkey;
use crate::number::parse_integer;
use crate::resp::Reply;

/// The options of an XREAD or XREADGROUP.
#[derive(Default)]
struct Reading<'a> {
    count: usize,
    timeout: Option<i64>,
    /// And the consumer.
    group: Option<[&'a [u8]; 2]>,
    needs_no_ack: bool,
    /// Each with the id to read after. `>` is the highest id.
    streams: Vec<(&'a [u8], StreamId)>,
}

impl<'a> Reading<'a> {
    fn parse(db: &Database, call: Call<'a>) -> Result<Self, CommandError> {
        let (mut it, mut words) = (Self { count: usize::MAX, ..Self::default() }, call.args);
        let is_group = call.name == "xreadgroup";
        let (keys, ids) = loop {
            let name = keyword(words.split_off_first().ok_or(CommandError::SYNTAX)?);
            match (&name[..], words) {
                (b"BLOCK", [word, rest @ ..]) => {
                    let refusal = CommandError::BAD_TIMEOUT;
                    let timeout = checked_timeout(parse_integer(word).ok_or(refusal)?, call)?;
                    (it.timeout, words) = (Some(timeout), rest);
                }
                (b"COUNT", [word, rest @ ..]) => {
                    let count = Some(integer(word)?).filter(|&count| count > 0);
                    (it.count, words) = (count.map_or(usize::MAX, |count| count as usize), rest);
                }
                (b"STREAMS", [_, ..]) if words.len() % 2 == 0 => {
                    break words.split_at(words.len() / 2);
                }
                (b"STREAMS", [_, ..]) => {
                    let (name, sign) = (call.name, if is_group { '>' } else { '$' });
                    return Err(format!(
                        "ERR Unbalanced '{name}' list of streams: for each stream key an ID or \
                         '{sign}' must be specified."
                    )
                    .into());
                }
                (b"GROUP", [_, _, ..]) | (b"NOACK", _) if !is_group => {
                    let why = " option is only supported by XREADGROUP. You called XREAD instead.";
                    return Err(CommandError::quoting("ERR The ", &name, why));
                }
                (b"GROUP", [group, consumer, rest @ ..]) => {
                    (it.group, words) = (Some([*group, *consumer]), rest)
                }
                (b"NOACK", _) => it.needs_no_ack = true,
                _ => return Err(CommandError::SYNTAX),
            }
        };
        if is_group && it.group.is_none() {
            return Err(CommandError::new("ERR Missing GROUP option for XREADGROUP"));
        }
        if let Some([group, consumer]) = it.group {
            it.count = it.count.min(deliveries_max(group, consumer) / keys.len());
            if it.count == 0 {
                return Err(CommandError::new("ERR too many streams for one command"));
            }
        }
        for (key, word) in keys.iter().zip(ids) {
            it.streams.push((key, it.start(db, key, word, call)?));
        }
        Ok(it)
    }

    fn start(
        &self,
        db: &Database,
        key: &[u8],
        word: &[u8],
        call: Call<'_>,
    ) -> Result<StreamId, CommandError> {
        let stream = db.read(key, Stream, call.now)?;
        match (word, self.group) {
            (_, Some([group, _])) if stream.group(group).is_none() => {
                Err(CommandError::joining(&[
                    b"NOGROUP No such key '",
                    key,
                    b"' or consumer group '",
                    group,
                    b"' in XREADGROUP with GROUP option",
                ]))
            }
            (b"$", None) => Ok(stream.history().last_id),
            (b"+", None) if follows_valkey(call.version) => {
                let last = stream.entries(0..usize::MAX).next_back();
                Ok(last
                    .map_or(stream.history().last_id, |(id, _)| StreamId(id.0.saturating_sub(1))))
            }
            (b">", Some(_)) => Ok(StreamId::MAX),
            (b"$" | b"+", Some(_)) if word == b"$" || follows_valkey(call.version) => {
                let sign = char::from(word[0]);
                Err(format!(
                    "ERR The {sign} ID is meaningless in the context of XREADGROUP: you want to read the \
                     history of this consumer by specifying a proper ID, or use the > ID to get new \
                     messages. The {sign} ID would just return an empty result set."
                ).into())
            }
            (b">", None) => Err(CommandError::new(
                "ERR The > ID can be specified only when calling XREADGROUP using the GROUP \
                 <group> <consumer> option.",
            )),
            _ => id(word),
        }
    }

    fn limited(&self, ranks: Range<usize>) -> Range<usize> {
        ranks.start..ranks.start + ranks.len().min(self.count)
    }

    /// Starts the reply for this many streams. With none, a caller that may block waits.
    fn begin_reply(&self, streams: usize, call: Call<'_>, reply: &mut Reply) {
        if streams > 0 {
            return reply.map_or_pairs(streams);
        }
        reply.null_array();
        let Some((turn, timeout)) = call.turn.zip(self.timeout) else { return };
        let want =
            |after| self.group.map_or(Want::After(after), |[group, _]| Want::Group(group.to_vec()));
        let wants = self.streams.iter().map(|&(key, after)| (key.to_vec(), want(after))).collect();
        // `$` must go on meaning what it means now.
        let mut retry = Vec::new();
        if self.group.is_none() {
            let ids = Vec::from_iter(self.streams.iter().map(|(_, after)| after.to_string()));
            let mut words =
                [&[call.name.as_bytes()], &call.args[..call.args.len() - ids.len()]].concat();
            words.extend(ids.iter().map(String::as_bytes));
            item::push(&mut retry, &words);
        }
        turn.wait(Wait { wants, timeout, retry });
    }
}

pub(crate) fn xread(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (reading, mut found) = (Reading::parse(db, call)?, Vec::new());
    for &(key, after) in &reading.streams {
        let stream = db.read(key, Stream, call.now)?;
        let ranks = reading.limited(stream.entries_after(after));
        call.budget.admit_run(ranks.len())?;
        found.extend((!ranks.is_empty()).then_some((key, stream, ranks)));
    }
    reading.begin_reply(found.len(), call, reply);
    for (key, stream, ranks) in found {
        reply.map_pair();
        reply.bulk(key);
        reply.array(ranks.len());
        stream.entries(ranks).for_each(|(id, fields)| show_entry(id, Some(fields), reply));
    }
    Ok(())
}

pub(crate) fn xreadgroup(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let reading = Reading::parse(db, call)?;
    let names @ [name, consumer] = reading.group.unwrap_or_default();
    check_names(&names)?;
    call.budget.admit_run(0)?;
    for &(key, after) in reading.streams.iter().filter(|_| call.budget.is_allowance()) {
        let stream = db.read(key, Stream, call.now)?;
        let available = match after.next() {
            Some(first) => stream.pending(name, Some(consumer), first..=StreamId::MAX).0,
            None => stream.group(name).map_or(0, |it| stream.entries_after(it.last_id).len()),
        };
        call.budget.pay_ahead(available.min(reading.count), 2 * cost::CHANGE)?;
    }
    // A stream that is named twice has nothing new the second time, so the count comes last.
    reply.hold_back();
    let (mut streams, start) = (0, reply.len());
    for &(key, after) in &reading.streams {
        db.edit((key, Stream), &[], call.now, |stream| {
            let Some(group) = stream.group(name) else { return Ok(()) };
            let mut new = stream.entries_after(group.last_id);
            if let Some((turn, _)) = call.turn.zip(reading.timeout) {
                new.end = new.start + turn.share(key, Want::Group(name.to_vec()), new.len());
            }
            let takes_new = after == StreamId::MAX && !new.is_empty();
            attend(stream, names, takes_new && !reading.needs_no_ack, call.now);
            if takes_new || after != StreamId::MAX {
                streams += 1;
                reply.map_pair();
                reply.bulk(key);
            }
            let served = match after.next() {
                Some(first) => {
                    redeliver(stream, (name, consumer), (first, reading.count), call, reply)
                }
                None if takes_new => {
                    deliver(stream, (name, group), (&reading, reading.limited(new)), call, reply)
                }
                None => 0,
            };
            pay_for_deliveries(served, call);
            Ok(())
        })?;
    }
    reply.insert(start, |reply| reading.begin_reply(streams, call, reply));
    Ok(())
}

fn deliver(
    stream: &mut Edit<'_>,
    (name, mut group): (&[u8], Group),
    (reading, ranks): (&Reading<'_>, Range<usize>),
    call: Call<'_>,
    reply: &mut Reply,
) -> usize {
    let (extent, mut ids) = (Extent::of(stream), Vec::new());
    reply.array(ranks.len());
    for (id, fields) in stream.entries(ranks) {
        group = Group { last_id: id, entries_read: extent.read_through(id, group.entries_read) };
        show_entry(id, Some(fields), reply);
        ids.push(id);
    }
    stream.set_group(name, group);
    if let Some([_, consumer]) = reading.group.filter(|_| !reading.needs_no_ack) {
        let delivery = Delivery { consumer: consumer.to_vec(), at: call.now, count: 1 };
        ids.iter().for_each(|&id| stream.set_delivery(name, id, &delivery));
    }
    ids.len()
}

fn redeliver(
    stream: &mut Edit<'_>,
    (group, consumer): (&[u8], &[u8]),
    (first, count): (StreamId, usize),
    call: Call<'_>,
    reply: &mut Reply,
) -> usize {
    let ids =
        Vec::from_iter(stream.pending(group, Some(consumer), first..=StreamId::MAX).1.take(count));
    reply.array(ids.len());
    for &id in &ids {
        let is_there =
            stream.entry(id).inspect(|fields| show_entry(id, Some(fields), reply)).is_some();
        match stream.delivery(group, id).filter(|_| is_there) {
            Some(old) => {
                let delivery = Delivery { at: call.now, count: old.count.saturating_add(1), ..old };
                stream.set_delivery(group, id, &delivery);
            }
            None => show_entry(id, None, reply),
        }
    }
    ids.len()
}
