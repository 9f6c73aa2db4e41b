//! Ranges of a sorted set: by rank, by score and by name.

use std::ops::Range;

use super::names::{NameBound, Walk};
use super::{own, show, store};
use crate::budget::{cost, memory};
use crate::commands::Call;
use crate::commands::popping::directed;
use crate::commands::words::{integer, keyword, span};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::SortedSet;
use crate::keyspace::{Database, View};
use crate::migration;
use crate::number::parse_double_loosely;
use crate::resp::Reply;

/// What the bounds of a range are in.
#[derive(Clone, Copy, PartialEq)]
enum By {
    Rank,
    Score,
    Name,
}

/// A place in the order of scores.
#[derive(Clone, Copy)]
struct ScoreBound {
    score: f64,
    is_after: bool,
}

/// The two ends of a range.
enum Bounds<'a> {
    Ranks(i64, i64),
    Scores(ScoreBound, ScoreBound),
    Names(NameBound<'a>, NameBound<'a>),
}

impl By {
    /// What a command's name says.
    fn of(call: Call<'_>) -> Option<Self> {
        match call.name {
            "zrange" | "zrangestore" => None,
            "zrevrange" | "zremrangebyrank" => Some(Self::Rank),
            name if name.contains("lex") => Some(Self::Name),
            _ => Some(Self::Score),
        }
    }

    fn bounds<'a>(self, low: &'a [u8], high: &'a [u8]) -> Result<Bounds<'a>, CommandError> {
        Ok(match self {
            Self::Rank => Bounds::Ranks(integer(low)?, integer(high)?),
            Self::Score => Bounds::Scores(score_bound(low, false)?, score_bound(high, true)?),
            Self::Name => Bounds::Names(name_bound(low, false)?, name_bound(high, true)?),
        })
    }
}

fn score_bound(word: &[u8], is_upper: bool) -> Result<ScoreBound, CommandError> {
    let score = parse_double_loosely(word.strip_prefix(b"(").unwrap_or(word), false);
    let score = score.ok_or(CommandError::new("ERR min or max is not a float"))?;
    Ok(ScoreBound { score, is_after: word.starts_with(b"(") != is_upper })
}

fn name_bound(word: &[u8], is_upper: bool) -> Result<NameBound<'_>, CommandError> {
    match (word, is_upper) {
        (b"-", _) => Ok(NameBound::Start),
        (b"+", _) => Ok(NameBound::End),
        ([b'[', name @ ..], false) | ([b'(', name @ ..], true) => Ok(NameBound::Before(name)),
        ([b'(', name @ ..], false) | ([b'[', name @ ..], true) => Ok(NameBound::After(name)),
        _ => Err(CommandError::new("ERR min or max not valid string range item")),
    }
}

fn score_at(set: &View<'_>, rank: usize) -> Option<f64> {
    set.ranked(rank..rank + 1).next().map(|(_, score)| score)
}

impl<'a> Bounds<'a> {
    /// A walk, if the set's own order cannot find this range.
    fn walk(&self, set: &'a View<'a>, is_reversed: bool, call: Call<'_>) -> Option<Walk<'a>> {
        let Self::Names(low, high) = *self else { return None };
        let scores_differ = score_at(set, set.len().checked_sub(1)?) != score_at(set, 0);
        (scores_differ && migration::compares_names_across_scores(call.version))
            .then(|| Walk::new(set, low, high, is_reversed))
    }

    /// The range in the set's own order, which has names in order only within one score.
    fn ranks(&self, set: &View<'_>) -> Range<usize> {
        let by_score = |ScoreBound { score, is_after }| {
            if is_after { set.rank_after(score) } else { set.rank(&[], score) }
        };
        let rank_of = |name: &[u8]| score_at(set, 0).map_or(0, |score| set.rank(name, score));
        let by_name = |bound| match bound {
            NameBound::Start => 0,
            NameBound::End => set.len(),
            NameBound::Before(name) => rank_of(name),
            NameBound::After(name) => rank_of(&[name, &[0]].concat()),
        };
        let [start, end] = match *self {
            Self::Ranks(first, last) => return span(first, last, set.len()),
            Self::Scores(low, high) => [low, high].map(by_score),
            Self::Names(low, high) => [low, high].map(by_name),
        };
        start..end.max(start)
    }
}

/// The arguments of ZRANGE or one of its kin.
struct Selection<'a> {
    key: &'a [u8],
    bounds: Bounds<'a>,
    limit: (i64, i64),
    is_reversed: bool,
    with_scores: bool,
}

impl<'a> Selection<'a> {
    fn parse(call: Call<'a>) -> Result<Self, CommandError> {
        let (mut by, stores) = (By::of(call), call.name == "zrangestore");
        let mut is_reversed = by.map(|_| call.name.starts_with("zrev"));
        let (mut limit, mut with_scores) = ((0, -1), false);
        let args = &call.args[stores.into()..];
        let mut options = args[3..].iter();
        while let Some(option) = options.next() {
            match (&keyword(option)[..], options.as_slice()) {
                (b"WITHSCORES", _) if !stores => with_scores = true,
                (b"REV", _) if is_reversed.is_none() => is_reversed = Some(true),
                (b"BYSCORE", _) if by.is_none() => by = Some(By::Score),
                (b"BYLEX", _) if by.is_none() => by = Some(By::Name),
                (b"LIMIT", [first, count, rest @ ..]) => {
                    (limit, options) = ((integer(first)?, integer(count)?), rest.iter());
                }
                _ => return Err(CommandError::SYNTAX),
            }
        }
        let (by, is_reversed) = (by.unwrap_or(By::Rank), is_reversed.unwrap_or(false));
        let bounds = match by {
            By::Rank if limit.1 != -1 => Err(CommandError::new(
                "ERR syntax error, LIMIT is only supported in combination with either BYSCORE or BYLEX",
            )),
            By::Name if with_scores => Err(CommandError::new(
                "ERR syntax error, WITHSCORES not supported in combination with BYLEX",
            )),
            By::Score | By::Name if is_reversed => by.bounds(args[2], args[1]),
            _ => by.bounds(args[1], args[2]),
        }?;
        Ok(Self { key: args[0], bounds, limit, is_reversed, with_scores })
    }

    /// Charges the call for the members.
    fn ranks(&self, set: &View<'_>, call: Call<'_>) -> Result<Range<usize>, CommandError> {
        // A walk takes time, which a spent budget does not have.
        call.budget.spend(0)?;
        // A negative offset skips all, and a negative count takes all.
        let (skipped, taken) = (self.limit.0 as usize, self.limit.1 as usize);
        let (all, part) = match (self.bounds.walk(set, self.is_reversed, call), &self.bounds) {
            (Some(walk), _) => (0..set.len(), walk.positions(skipped, taken, call.budget)?),
            (None, Bounds::Ranks(..)) => (0..set.len(), self.bounds.ranks(set)),
            (None, _) => {
                let all = self.bounds.ranks(set);
                let part = skipped.min(all.len())..skipped.saturating_add(taken).min(all.len());
                (all, part)
            }
        };
        call.budget.admit_run(part.len())?;
        Ok(match self.is_reversed {
            true => all.end - part.end..all.end - part.start,
            false => all.start + part.start..all.start + part.end,
        })
    }
}

/// ZRANGE, and its older forms with REV, BYSCORE and BYLEX in their names.
pub(crate) fn zrange(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let selection = Selection::parse(call)?;
    let set = db.read(selection.key, SortedSet, call.now)?;
    let ranks = selection.ranks(&set, call)?;
    let members = directed(set.ranked(ranks.clone()), selection.is_reversed);
    show(members, ranks.len(), selection.with_scores, reply);
    Ok(())
}

pub(crate) fn zrangestore(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let selection = Selection::parse(call)?;
    let set = db.read(selection.key, SortedSet, call.now)?;
    let ranks = selection.ranks(&set, call)?;
    call.budget.gather(ranks.len(), memory::LISTED)?;
    let members = own(set.ranked(ranks).collect(), call)?;
    store(db, call.args[0], call.name, &members, reply)
}

/// The bounds of a command that takes a key and two bounds.
fn bounds(call: Call<'_>) -> Result<Bounds<'_>, CommandError> {
    By::of(call).unwrap_or(By::Rank).bounds(call.args[1], call.args[2])
}

/// ZCOUNT and ZLEXCOUNT.
pub(crate) fn zcount(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (bounds, set) = (bounds(call)?, db.read(call.args[0], SortedSet, call.now)?);
    let walk = bounds.walk(&set, false, call);
    reply.count(walk.map_or_else(|| bounds.ranks(&set).len(), |walk| walk.count()));
    Ok(())
}

/// ZREMRANGEBYRANK, ZREMRANGEBYSCORE and ZREMRANGEBYLEX.
pub(crate) fn zremrange(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (bounds, set) = (bounds(call)?, db.read(call.args[0], SortedSet, call.now)?);
    let walk = bounds.walk(&set, false, call);
    let ranks = match walk {
        Some(walk) => walk.positions(0, usize::MAX, call.budget)?,
        None => bounds.ranks(&set),
    };
    let len = set.len();
    drop(set);
    reply.count(ranks.len());
    if ranks.len() == len {
        db.empty((call.args[0], SortedSet), call.name, call.now);
        return Ok(());
    }
    call.budget.pay_ahead(ranks.len(), cost::CHANGE)?;
    db.edit((call.args[0], SortedSet), &[call.name], call.now, |set| {
        set.remove_ranked(ranks, |_, _| {});
        Ok(())
    })
}
