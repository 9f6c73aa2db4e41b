//! Sorted set commands, on single members and at the ends.

pub(super) mod algebra;
mod names;
pub(super) mod ranges;

use super::Call;
use super::popping::{MultiPop, Sources, end_of, first_ready, timeout};
use super::words::{check_sizes, count, double, keyword, random_count, upcoming};
use crate::budget::{check_copy, cost};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::SortedSet;
use crate::keyspace::{Database, Edit};
use crate::resp::Reply;

/// Writes `len` members, with or without their scores.
fn show<'a>(
    members: impl Iterator<Item = (&'a [u8], f64)>,
    len: usize,
    with_scores: bool,
    reply: &mut Reply,
) {
    if with_scores {
        reply.pairs(len)
    } else {
        reply.array(len)
    }
    for (name, score) in members {
        if with_scores {
            reply.pair();
            reply.bulk(name);
            reply.double(score);
        } else {
            reply.bulk(name);
        }
    }
}

/// ZADD and ZINCRBY.
pub(super) fn zadd(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let [mut nx, mut xx, mut gt, mut lt, mut counts_changes] = [false; 5];
    let (mut increments, mut words) = (call.name == "zincrby", &call.args[1..]);
    while let [option, rest @ ..] = words {
        *match &keyword(option)[..] {
            b"NX" => &mut nx,
            b"XX" => &mut xx,
            b"GT" => &mut gt,
            b"LT" => &mut lt,
            b"CH" => &mut counts_changes,
            b"INCR" => &mut increments,
            _ => break,
        } = true;
        words = rest;
    }
    let pairs = match words.as_chunks() {
        ([], _) | (_, [_]) => Err("ERR syntax error"),
        _ if nx && xx => Err("ERR XX and NX options at the same time are not compatible"),
        _ if u8::from(nx) + u8::from(gt) + u8::from(lt) > 1 => {
            Err("ERR GT, LT, and/or NX options at the same time are not compatible")
        }
        ([_, _, ..], _) if increments => {
            Err("ERR INCR option supports a single increment-element pair")
        }
        (pairs, _) => Ok(pairs),
    };
    let pairs =
        pairs.map_err(CommandError::new)?.iter().map(|[score, name]| Ok((*name, double(score)?)));
    let pairs = pairs.collect::<Result<smallvec::SmallVec<[_; 4]>, CommandError>>()?;
    add(db, Addition { nx, xx, gt, lt, counts_changes, increments }, &pairs, call, reply)
}

/// The options of a ZADD.
#[derive(Default)]
pub(super) struct Addition {
    pub(super) nx: bool,
    pub(super) xx: bool,
    pub(super) gt: bool,
    pub(super) lt: bool,
    pub(super) counts_changes: bool,
    pub(super) increments: bool,
}

/// Adds names with their scores to the call's first key.
#[inline]
pub(super) fn add(
    db: &mut Database,
    Addition { nx, xx, gt, lt, counts_changes, increments }: Addition,
    pairs: &[(&[u8], f64)],
    call: Call<'_>,
    reply: &mut Reply,
) -> Outcome {
    check_sizes(pairs.iter().map(|(name, _)| name.len()))?;
    let event = if increments { "zincr" } else { "zadd" };

    db.edit((call.args[0], SortedSet), &[event], call.now, |set| {
        let (mut counted, mut last_score) = (0, None);
        for (at, &(name, score)) in pairs.iter().enumerate() {
            upcoming(pairs, at).inspect(|next| set.prefetch(next.iter().map(|(name, _)| *name)));
            let old = set.score(name);
            let new = old.filter(|_| increments).map_or(score, |old| old + score);
            if new.is_nan() && !nx {
                return Err(CommandError::new("ERR resulting score is not a number (NaN)"));
            }
            if old.map_or(!xx, |old| !(nx || (gt && new <= old) || (lt && new >= old))) {
                last_score = Some(new);
                if old != Some(new) {
                    set.set_score(name, old, new);
                    counted += usize::from(old.is_none() || counts_changes);
                }
            }
        }
        if increments {
            reply.double_or_null(last_score)
        } else {
            reply.count(counted)
        }
        Ok(())
    })
}

pub(super) fn zrem(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], SortedSet), &[call.name], call.now, |set| {
        reply.count(call.args[1..].iter().filter(|name| set.remove_scored(name)).count());
        Ok(())
    })
}

pub(super) fn zcard(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], SortedSet, call.now)?.len());
    Ok(())
}

/// ZSCORE and ZMSCORE.
pub(super) fn zscore(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let set = db.read(call.args[0], SortedSet, call.now)?;
    if call.name == "zmscore" {
        reply.array(call.args.len() - 1);
    }
    call.args[1..].iter().for_each(|name| reply.double_or_null(set.score(name)));
    Ok(())
}

/// ZRANK and ZREVRANK.
pub(super) fn zrank(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let with_score = match call.args[2..] {
        [] => false,
        [word] if word.eq_ignore_ascii_case(b"WITHSCORE") => true,
        [_] => return Err(CommandError::SYNTAX),
        _ => return Err(CommandError::arity(call.name)),
    };
    let set = db.read(call.args[0], SortedSet, call.now)?;
    let rank = |score| match set.rank(call.args[1], score) {
        rank if call.name == "zrank" => rank,
        rank => set.len().saturating_sub(rank + 1),
    };
    match (set.score(call.args[1]), with_score) {
        (None, false) => reply.null(),
        (None, true) => reply.null_array(),
        (Some(score), false) => reply.count(rank(score)),
        (Some(score), true) => {
            reply.array(2);
            reply.count(rank(score));
            reply.double(score);
        }
    }
    Ok(())
}

pub(super) fn zrandmember(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let counted = (call.args.len() > 1).then(|| random_count(&call.args[1..], "WITHSCORES"));
    let (count, with_scores) = counted.transpose()?.unzip();
    let set = db.read(call.args[0], SortedSet, call.now)?;
    let ranks = call.pick(set.len(), count.unwrap_or(1))?;
    let mut members = ranks.iter().flat_map(|&at| set.ranked(at..at + 1));
    match with_scores {
        Some(with_scores) => show(members, ranks.len(), with_scores, reply),
        None => reply.bulk_or_null(members.next().map(|(name, _)| name)),
    }
    Ok(())
}

fn pop_event(from_end: bool) -> &'static str {
    if from_end { "zpopmax" } else { "zpopmin" }
}

/// `before_each` starts the reply for one member.
fn pop_from(
    set: &mut Edit<'_>,
    (from_end, count): (bool, usize),
    before_each: fn(&mut Reply),
    reply: &mut Reply,
) -> Outcome {
    let ranks = end_of(set.len(), from_end, count);
    let is_reversed = reply.is_wanted() && from_end && ranks.len() > 1;
    let mut show = |name: &[u8], score| {
        before_each(reply);
        reply.bulk(name);
        reply.double(score);
    };
    if is_reversed {
        set.ranked(ranks.clone()).rev().for_each(|(name, score)| show(name, score));
        set.remove_ranked(ranks, |_, _| {});
    } else {
        set.remove_ranked(ranks, show);
    }
    Ok(())
}

/// ZPOPMIN and ZPOPMAX.
pub(super) fn pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (count, from_end) = match call.args[1..] {
        [] => (None, call.name == "zpopmax"),
        [word] => (Some(count(word)?), call.name == "zpopmax"),
        _ => return Err(CommandError::SYNTAX),
    };
    db.edit((call.args[0], SortedSet), &[call.name], call.now, |set| match count {
        Some(count) => {
            call.budget.pay_ahead(count.min(set.len()), cost::CHANGE)?;
            reply.pairs(count.min(set.len()));
            pop_from(set, (from_end, count), Reply::pair, reply)
        }
        None => {
            reply.array(2 * set.len().min(1));
            pop_from(set, (from_end, 1), |_| {}, reply)
        }
    })
}

/// BZPOPMIN and BZPOPMAX.
pub(super) fn blocking_pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (keys, seconds) = call.args.split_at(call.args.len() - 1);
    let from_end = call.name == "bzpopmax";
    let sources = Sources { keys, kind: SortedSet, from_end };
    let Some((key, _)) = first_ready(db, sources, timeout(seconds[0], call)?, call)? else {
        reply.null_array();
        return Ok(());
    };
    reply.array(3);
    reply.bulk(key);
    db.edit((key, SortedSet), &[pop_event(from_end)], call.now, |set| {
        pop_from(set, (from_end, 1), |_| {}, reply)
    })
}

/// ZMPOP and BZMPOP.
pub(super) fn multi_pop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let chosen = MultiPop::choose(db, (SortedSet, ["MIN", "MAX"]), call)?;
    let MultiPop { key: Some(key), from_end, count } = chosen else {
        reply.null_array();
        return Ok(());
    };
    call.budget.pay_ahead(count, cost::CHANGE)?;
    db.edit((key, SortedSet), &[pop_event(from_end)], call.now, |set| {
        reply.array(2);
        reply.bulk(key);
        reply.array(count.min(set.len()));
        pop_from(set, (from_end, count), |reply| reply.array(2), reply)
    })
}

/// Puts these members in place of whatever `key` holds.
pub(super) fn store(
    db: &mut Database,
    key: &[u8],
    event: &'static str,
    members: &[(Vec<u8>, f64)],
    reply: &mut Reply,
) -> Outcome {
    db.replace((key, SortedSet), &[event], |set| {
        members.iter().for_each(|(name, score)| set.set_score(name, None, *score));
    });
    reply.count(members.len());
    Ok(())
}

/// Copies members that are about to be stored.
pub(super) fn own(
    members: Vec<(&[u8], f64)>,
    call: Call<'_>,
) -> Result<Vec<(Vec<u8>, f64)>, CommandError> {
    let bytes: usize = members.iter().map(|(name, _)| 3 * name.len()).sum();
    check_copy([bytes])?;
    call.budget.gather_to_store(2 * members.len(), bytes)?;
    call.budget.pay_ahead(members.len(), 2 * cost::CHANGE)?;
    call.budget.pay_ahead(bytes / cost::BYTES_PER_STEP, 1)?;
    Ok(members.into_iter().map(|(name, score)| (name.to_vec(), score)).collect())
}
