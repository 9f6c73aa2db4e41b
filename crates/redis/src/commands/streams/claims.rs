//! Entries that have not been acknowledged: XPENDING, XCLAIM and XAUTOCLAIM.

use super::groups::{attend, check_names, deliveries_max, pay_for_deliveries};
use super::{bound, id, interval, show_entry, show_id};
use crate::budget::cost;
use crate::commands::Call;
use crate::commands::words::{integer, keyword};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::Stream;
use crate::keyspace::{Database, Delivery, Edit, Group, Millis, StreamId, View};
use crate::number::parse_integer;
use crate::resp::Reply;

/// XAUTOCLAIM looks at this many entries for each that it is asked for.
const ATTEMPTS_PER_CLAIM: usize = 10;

fn existing(group: Option<Group>, call: Call<'_>) -> Result<Group, CommandError> {
    let (key, name) = (call.args[0], call.args[1]);
    group.ok_or_else(|| {
        CommandError::joining(&[
            b"NOGROUP No such key '",
            key,
            b"' or consumer group '",
            name,
            b"'",
        ])
    })
}

fn summarize(stream: &View<'_>, group: &[u8], reply: &mut Reply) {
    let all = || StreamId::MIN..=StreamId::MAX;
    let (count, mut ids) = stream.pending(group, None, all());
    reply.array(4);
    reply.count(count);
    let Some(first) = ids.next() else {
        reply.null();
        reply.null();
        return reply.null_array();
    };
    [first, ids.next_back().unwrap_or(first)].into_iter().for_each(|id| show_id(id, reply));
    let counts = stream
        .consumers(group)
        .into_iter()
        .map(|(it, _)| (it, stream.pending(group, Some(it), all()).0));
    let counts = Vec::from_iter(counts.filter(|&(_, count)| count > 0));
    reply.array(counts.len());
    counts.into_iter().for_each(|(name, count)| reply.bulks(&[name, count.to_string().as_bytes()]));
}

pub(crate) fn xpending(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (idle_min, rest) = match &call.args[2..] {
        rest if matches!(rest.len(), 1 | 2 | 7..) => return Err(CommandError::SYNTAX),
        [name, word, rest @ ..] if name.eq_ignore_ascii_case(b"IDLE") => {
            (Some(integer(word)?), rest)
        }
        rest => (None, rest),
    };
    let listing = match rest {
        [] => None,
        [start, end, count, rest @ ..] => {
            Some((integer(count)?, interval(start, end)?, rest.first().copied()))
        }
        _ => return Err(CommandError::SYNTAX),
    };
    let (stream, group) = (db.read(call.args[0], Stream, call.now)?, call.args[1]);
    existing(stream.group(group), call)?;
    call.budget.walk(|| {
        let Some((count, ids, consumer)) = listing else {
            summarize(&stream, group, reply);
            return Ok(stream.consumers(group).len());
        };
        let mut passed = 0;
        let all = stream.pending(group, consumer, ids).1.inspect(|_| passed += 1);
        let all = all.take_while(|_| call.budget.affords(cost::LOOKUP));
        let all = all.filter_map(|id| Some((id, stream.delivery(group, id)?)));
        let idle = all.filter(|(_, it)| idle_min.is_none_or(|least| call.now - it.at >= least));
        let found = Vec::from_iter(idle.take(count.max(0) as usize));
        reply.array(found.len());
        for (id, delivery) in found {
            reply.array(4);
            show_id(id, reply);
            reply.bulk(delivery.consumer);
            reply.integer(call.now - delivery.at);
            reply.integer(delivery.count);
        }
        Ok(passed)
    })
}

/// The options of an XCLAIM or XAUTOCLAIM, and the entries that it has taken.
#[derive(Default)]
struct Claim {
    idle_min: i64,
    at: Millis,
    count: Option<i64>,
    forces: bool,
    ids_only: bool,
    claimed: Vec<StreamId>,
    deleted: Vec<StreamId>,
}

fn number(word: &[u8], what: &str, call: Call<'_>) -> Result<i64, CommandError> {
    let name = call.name.to_uppercase();
    parse_integer(word).ok_or_else(|| format!("ERR Invalid {what} argument for {name}").into())
}

impl Claim {
    fn new(call: Call<'_>) -> Result<Self, CommandError> {
        check_names(&call.args[2..3])?;
        call.budget.spend(0)?;
        Ok(Self {
            idle_min: number(call.args[3], "min-idle-time", call)?,
            at: call.now,
            ..Self::default()
        })
    }

    fn attempt(&mut self, stream: &mut Edit<'_>, id: StreamId, call: Call<'_>) {
        let (group, consumer) = (call.args[1], call.args[2]);
        if stream.entry(id).is_none() {
            return self.deleted.extend(stream.remove_delivery(group, id).then_some(id));
        }
        let before = match stream.delivery(group, id) {
            Some(old) if call.now - old.at >= self.idle_min => old.count,
            None if self.forces => 1,
            _ => return,
        };
        let count = self.count.unwrap_or(before.saturating_add((!self.ids_only).into()));
        stream.set_delivery(
            group,
            id,
            &Delivery { consumer: consumer.to_vec(), at: self.at, count },
        );
        self.claimed.push(id);
    }

    fn finish(&self, stream: &mut Edit<'_>, call: Call<'_>, reply: &mut Reply) {
        attend(stream, [call.args[1], call.args[2]], !self.claimed.is_empty(), call.now);
        pay_for_deliveries(self.claimed.len(), call);
        reply.array(self.claimed.len());
        for &id in &self.claimed {
            if self.ids_only { show_id(id, reply) } else { show_entry(id, stream.entry(id), reply) }
        }
    }
}

pub(crate) fn xclaim(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Stream), &[], call.now, |stream| {
        let (group, mut claim) = (existing(stream.group(call.args[1]), call)?, Claim::new(call)?);
        let ids = Vec::from_iter(call.args[4..].iter().map_while(|word| id(word).ok()));
        let (mut words, mut last_id) = (&call.args[4 + ids.len()..], StreamId::MIN);
        while let Some(option) = words.split_off_first() {
            let name = keyword(option);
            let takes_value = matches!(&name[..], b"IDLE" | b"TIME" | b"RETRYCOUNT" | b"LASTID");
            match (&name[..], takes_value.then(|| words.split_off_first()).flatten()) {
                (b"FORCE", _) => claim.forces = true,
                (b"JUSTID", _) => claim.ids_only = true,
                (b"IDLE", Some(word)) => {
                    claim.at = call.now.saturating_sub(number(word, "IDLE option", call)?)
                }
                (b"TIME", Some(word)) => {
                    claim.at = call.time_of(number(word, "TIME option", call)?)
                }
                (b"RETRYCOUNT", Some(word)) => {
                    claim.count =
                        Some(number(word, "RETRYCOUNT option", call)?).filter(|&it| it >= 0);
                }
                (b"LASTID", Some(word)) => last_id = id(word)?,
                _ => {
                    return Err(CommandError::quoting(
                        "ERR Unrecognized XCLAIM option '",
                        option,
                        "'",
                    ));
                }
            }
        }
        if ids.len() > deliveries_max(call.args[1], call.args[2]) {
            return Err(CommandError::new("ERR too many IDs for one command"));
        }
        call.budget.pay_ahead(ids.len(), 3 * cost::CHANGE)?;
        if !(0..=call.now).contains(&claim.at) {
            claim.at = call.now;
        }
        stream.set_group(call.args[1], Group { last_id: last_id.max(group.last_id), ..group });
        ids.into_iter().for_each(|id| claim.attempt(stream, id, call));
        claim.finish(stream, call, reply);
        Ok(())
    })
}

pub(crate) fn xautoclaim(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (mut claim, start) = (Claim::new(call)?, bound(call.args[4], false)?);
    let (mut count, mut options) = (100, call.args[5..].iter());
    while let Some(option) = options.next() {
        match &keyword(option)[..] {
            b"JUSTID" => claim.ids_only = true,
            b"COUNT" => {
                let number = parse_integer(options.next().ok_or(CommandError::SYNTAX)?);
                let number = number.filter(|it| (1..=i64::MAX / 16).contains(it));
                count = number.ok_or(CommandError::new("ERR COUNT must be > 0"))? as usize;
            }
            _ => return Err(CommandError::SYNTAX),
        }
    }
    let count = count.min(deliveries_max(call.args[1], call.args[2]));
    db.edit((call.args[0], Stream), &[], call.now, |stream| {
        existing(stream.group(call.args[1]), call)?;
        let (available, pending) = stream.pending(call.args[1], None, start..=StreamId::MAX);
        call.budget.pay_ahead(available.min(count * ATTEMPTS_PER_CLAIM), cost::LOOKUP)?;
        call.budget.pay_ahead(available.min(count), 3 * cost::CHANGE)?;
        let ids = Vec::from_iter(pending.take(count * ATTEMPTS_PER_CLAIM + 1));
        call.budget.walk(|| Ok(ids.len()))?;
        let mut attempts = 0;
        while attempts < ids.len().min(count * ATTEMPTS_PER_CLAIM)
            && claim.claimed.len() + claim.deleted.len() < count
        {
            claim.attempt(stream, ids[attempts], call);
            attempts += 1;
        }
        reply.array(3);
        show_id(ids.get(attempts).copied().unwrap_or_default(), reply);
        claim.finish(stream, call, reply);
        reply.array(claim.deleted.len());
        claim.deleted.iter().for_each(|&id| show_id(id, reply));
        Ok(())
    })
}
