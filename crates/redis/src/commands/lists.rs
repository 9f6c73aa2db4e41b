//! List commands.

use super::Call;
use super::popping::{MultiPop, Sources, directed, end_of, first_ready, timeout};
use super::words::{
    NO_SUCH_KEY, at_least, check_elements, choice, count, integer, keyword, signed_count, span,
};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::List;
use crate::keyspace::{Database, Edit};
use crate::resp::Reply;

const ENDS: [&str; 2] = ["LEFT", "RIGHT"];

fn push_event(at_end: bool) -> &'static str {
    if at_end { "rpush" } else { "lpush" }
}

fn pop_event(from_end: bool) -> &'static str {
    if from_end { "rpop" } else { "lpop" }
}

fn push_onto(list: &mut Edit<'_>, at_end: bool, element: &[u8]) {
    list.splice(if at_end { list.len()..list.len() } else { 0..0 }, Some(element));
}

fn pop_from(list: &mut Edit<'_>, from_end: bool, count: usize, reply: &mut Reply) {
    let ranks = end_of(list.len(), from_end, count);
    if reply.is_wanted() {
        directed(list.elements(ranks.clone()), from_end).for_each(|it| reply.bulk(it));
    }
    list.splice(ranks, None);
}

/// LPUSH, RPUSH, LPUSHX and RPUSHX.
pub(super) fn push(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_elements(&call.args[1..])?;
    let at_end = call.name.starts_with('r');
    db.edit((call.args[0], List), &[push_event(at_end)], call.now, |list| {
        if !(list.is_empty() && call.name.ends_with('x')) {
            call.args[1..].iter().for_each(|it| push_onto(list, at_end, it));
        }
        reply.count(list.len());
        Ok(())
    })
}

/// LPOP and RPOP.
pub(super) fn pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if call.args.len() > 2 {
        return Err(CommandError::arity(call.name));
    }
    let count = call.args.get(1).map(|word| count(word)).transpose()?;
    db.edit((call.args[0], List), &[call.name], call.now, |list| {
        call.budget.pay_ahead(count.unwrap_or(0).min(list.len()), cost::ELEMENT)?;
        match (count, list.is_empty()) {
            (None, true) => reply.null(),
            (Some(_), true) => reply.null_array(),
            (Some(count), false) => reply.array(count.min(list.len())),
            (None, false) => {}
        }
        pop_from(list, call.name == "rpop", count.unwrap_or(1), reply);
        Ok(())
    })
}

/// BLPOP and BRPOP.
pub(super) fn blocking_pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (keys, seconds) = call.args.split_at(call.args.len() - 1);
    let from_end = call.name == "brpop";
    let sources = Sources { keys, kind: List, from_end };
    let Some((key, _)) = first_ready(db, sources, timeout(seconds[0], call)?, call)? else {
        reply.null_array();
        return Ok(());
    };
    reply.array(2);
    reply.bulk(key);
    db.edit((key, List), &[pop_event(from_end)], call.now, |list| {
        pop_from(list, from_end, 1, reply);
        Ok(())
    })
}

/// LMPOP and BLMPOP.
pub(super) fn multi_pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let MultiPop { key: Some(key), from_end, count } = MultiPop::choose(db, (List, ENDS), call)?
    else {
        reply.null_array();
        return Ok(());
    };
    call.budget.pay_ahead(count, cost::ELEMENT)?;
    db.edit((key, List), &[pop_event(from_end)], call.now, |list| {
        reply.array(2);
        reply.bulk(key);
        reply.array(count.min(list.len()));
        pop_from(list, from_end, count, reply);
        Ok(())
    })
}

/// LMOVE, RPOPLPUSH and their blocking forms.
pub(super) fn transfer(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (from_end, to_end, rest) = match &call.args[2..] {
        [from, to, rest @ ..] => (choice(from, ENDS)?, choice(to, ENDS)?, rest),
        rest => (true, false, rest),
    };
    let timeout = rest.first().map_or(Ok(0), |word| timeout(word, call))?;
    let sources = Sources { keys: &call.args[..1], kind: List, from_end };
    let Some((source, _)) = first_ready(db, sources, timeout, call)? else {
        // Redis has one null for a wait that has ended, and another for none.
        if call.turn.is_some() {
            reply.null_array()
        } else {
            reply.null()
        }
        return Ok(());
    };
    let list = db.read(source, List, call.now)?;
    let element =
        list.elements(end_of(list.len(), from_end, 1)).next().unwrap_or_default().to_vec();
    // Pushing first keeps a list of one, and its deadline, when it moves to itself.
    db.edit((call.args[1], List), &[push_event(to_end)], call.now, |list| {
        push_onto(list, to_end, &element);
        Ok(())
    })?;
    reply.bulk(&element);
    db.edit((source, List), &[pop_event(from_end)], call.now, |list| {
        list.splice(end_of(list.len(), from_end, 1), None);
        Ok(())
    })
}

pub(super) fn llen(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], List, call.now)?.len());
    Ok(())
}

pub(super) fn lindex(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let list = db.read(call.args[0], List, call.now)?;
    let at = if list.is_empty() { 0 } else { integer(call.args[1])? };
    reply.bulk_or_null(list.elements(span(at, at, list.len())).next());
    Ok(())
}

pub(super) fn lrange(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (first, last) = (integer(call.args[1])?, integer(call.args[2])?);
    let list = db.read(call.args[0], List, call.now)?;
    let ranks = span(first, last, list.len());
    call.budget.admit_run(ranks.len())?;
    reply.array(ranks.len());
    list.elements(ranks).for_each(|element| reply.bulk(element));
    Ok(())
}

pub(super) fn lset(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_elements(&call.args[2..])?;
    db.edit((call.args[0], List), &[call.name], call.now, |list| {
        let at = if list.is_empty() { Err(NO_SUCH_KEY) } else { integer(call.args[1]) }?;
        let ranks = Some(span(at, at, list.len())).filter(|it| !it.is_empty());
        list.splice(ranks.ok_or(CommandError::new("ERR index out of range"))?, Some(call.args[2]));
        reply.ok();
        Ok(())
    })
}

pub(super) fn ltrim(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (first, last) = (integer(call.args[1])?, integer(call.args[2])?);
    let len = db.read(call.args[0], List, call.now)?.len();
    let kept = span(first, last, len);
    reply.ok();
    if kept.is_empty() {
        db.empty((call.args[0], List), call.name, call.now);
        return Ok(());
    }
    call.budget.pay_ahead(len - kept.len(), cost::CUT)?;
    db.edit((call.args[0], List), &[call.name], call.now, |list| {
        list.touch();
        [kept.end..len, 0..kept.start].into_iter().for_each(|ranks| list.splice(ranks, None));
        Ok(())
    })
}

/// A search for an element's positions.
#[derive(Clone, Copy)]
struct Search<'a> {
    element: &'a [u8],
    from_end: bool,
    /// How many elements to look at, and how many matches to stop at.
    reach: usize,
    matches: usize,
}

impl Search<'_> {
    fn run(self, db: &Database, call: Call<'_>) -> Result<Vec<usize>, CommandError> {
        let (list, mut passed) = (db.read(call.args[0], List, call.now)?, 0);
        call.budget.admit_run(0)?;
        let elements = directed(list.elements(0..list.len()), self.from_end).take(self.reach);
        let cost = cost::CUT + self.element.len() / cost::BYTES_PER_STEP;
        let elements = elements.take_while(|_| call.budget.affords(cost));
        let found = elements.inspect(|_| passed += 1).enumerate().filter(|it| it.1 == self.element);
        let position = |(at, _)| if self.from_end { list.len() - 1 - at } else { at };
        let positions = found.take(self.matches).map(position).collect();
        // An allowance has paid for them on the way.
        call.budget
            .admit_run(if call.budget.is_allowance() { 0 } else { passed })
            .map(|()| positions)
    }
}

fn unless_zero(limit: usize) -> usize {
    if limit == 0 { usize::MAX } else { limit }
}

pub(super) fn linsert(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_after = choice(call.args[1], ["BEFORE", "AFTER"])?;
    check_elements(&call.args[3..])?;
    let search = Search { element: call.args[2], from_end: false, reach: usize::MAX, matches: 1 };
    let at = search.run(db, call)?.pop().map(|pivot| pivot + usize::from(is_after));
    db.edit((call.args[0], List), &[call.name], call.now, |list| {
        at.into_iter().for_each(|at| list.splice(at..at, Some(call.args[3])));
        reply.integer(if at.is_some() || list.is_empty() { list.len() as i64 } else { -1 });
        Ok(())
    })
}

pub(super) fn lrem(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (count, element) = (signed_count(call.args[1])?, call.args[2]);
    let matches = unless_zero(count.unsigned_abs() as usize);
    let mut found =
        Search { element, from_end: count < 0, reach: usize::MAX, matches }.run(db, call)?;
    call.budget.pay_ahead(found.len(), cost::CHANGE)?;
    found.sort_unstable();
    reply.count(found.len());
    db.edit((call.args[0], List), &[call.name], call.now, |list| {
        let runs = found.chunk_by(|a, b| a + 1 == *b).rev();
        runs.for_each(|run| list.splice(run[0]..run[0] + run.len(), None));
        Ok(())
    })
}

pub(super) fn lpos(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (mut rank, mut count, mut reach) = (1, None, 0);
    for option in call.args[2..].chunks(2) {
        match (&keyword(option[0])[..], option.get(1)) {
            (b"RANK", Some(word)) => rank = signed_count(word)?,
            (b"COUNT", Some(word)) => {
                count = Some(at_least(0, word, "ERR COUNT can't be negative")?)
            }
            (b"MAXLEN", Some(word)) => reach = at_least(0, word, "ERR MAXLEN can't be negative")?,
            _ => return Err(CommandError::SYNTAX),
        }
        if rank == 0 {
            return Err(CommandError::new(
                "ERR RANK can't be zero: use 1 to start from the first match, 2 from the second \
                 ... or use negative to start from the end of the list",
            ));
        }
    }
    let skipped = rank.unsigned_abs() as usize - 1;
    let (reach, matches) =
        (unless_zero(reach), count.map_or(1, unless_zero).saturating_add(skipped));
    let found =
        Search { element: call.args[1], from_end: rank < 0, reach, matches }.run(db, call)?;
    let found = found.get(skipped..).unwrap_or_default();
    match count {
        Some(_) => reply.array(found.len()),
        None if found.is_empty() => reply.null(),
        None => {}
    }
    found.iter().for_each(|&position| reply.count(position));
    Ok(())
}
