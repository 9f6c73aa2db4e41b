//! Ranges of a sorted set: by rank, by score and by name.

use std::ops::Range;

use super::{own, show, store};
use crate::commands::Call;
use crate::commands::popping::directed;
use crate::commands::words::{integer, keyword, span};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::SortedSet;
use crate::keyspace::{Database, View};
use crate::number::parse_double_loosely;
use crate::resp::Reply;

#[derive(Clone, Copy, PartialEq)]
enum By {
    Rank,
    Score,
    Name,
}

/// A place between two members.
#[derive(Clone, Copy)]
enum Bound<'a> {
    Start,
    End,
    Score { score: f64, is_after: bool },
    Name { name: &'a [u8], is_after: bool },
}

enum Bounds<'a> {
    Ranks(i64, i64),
    Between(Bound<'a>, Bound<'a>),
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

    fn bound(self, word: &[u8], is_upper: bool) -> Result<Bound<'_>, CommandError> {
        let is_after = word.starts_with(b"(") != is_upper;
        match (self, word) {
            (Self::Name, b"-") => Ok(Bound::Start),
            (Self::Name, b"+") => Ok(Bound::End),
            (Self::Name, [b'(' | b'[', name @ ..]) => Ok(Bound::Name { name, is_after }),
            (Self::Name, _) => Err(CommandError::new("ERR min or max not valid string range item")),
            (_, [b'(', number @ ..] | number) => parse_double_loosely(number, false)
                .map(|score| Bound::Score { score, is_after })
                .ok_or(CommandError::new("ERR min or max is not a float")),
        }
    }

    fn bounds<'a>(self, low: &'a [u8], high: &'a [u8]) -> Result<Bounds<'a>, CommandError> {
        Ok(match self {
            Self::Rank => Bounds::Ranks(integer(low)?, integer(high)?),
            _ => Bounds::Between(self.bound(low, false)?, self.bound(high, true)?),
        })
    }
}

impl Bounds<'_> {
    fn ranks(&self, set: &View<'_>) -> Range<usize> {
        let rank = |bound| match bound {
            Bound::Start => 0,
            Bound::End => set.len(),
            Bound::Score { score, is_after: true } => set.rank_after(score),
            Bound::Score { score, .. } => set.rank(&[], score),
            // Names have an order only where all scores are the same.
            Bound::Name { name, is_after } => set.ranked(0..1).next().map_or(0, |(_, score)| {
                set.rank(&[name, if is_after { &[0] } else { &[] }].concat(), score)
            }),
        };
        match *self {
            Self::Ranks(first, last) => span(first, last, set.len()),
            Self::Between(low, high) => {
                let start = rank(low);
                start..rank(high).max(start)
            }
        }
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

    fn ranks(&self, set: &View<'_>) -> Range<usize> {
        let all = self.bounds.ranks(set);
        let (all, part) = match self.bounds {
            Bounds::Ranks(..) => (0..set.len(), all),
            // A negative offset skips all, and a negative count takes all.
            Bounds::Between(..) => {
                let skipped = all.len().min(self.limit.0 as usize);
                let taken = (all.len() - skipped).min(self.limit.1 as usize);
                (all, skipped..skipped + taken)
            }
        };
        match self.is_reversed {
            true => all.end - part.end..all.end - part.start,
            false => all.start + part.start..all.start + part.end,
        }
    }
}

/// ZRANGE, and its older forms with REV, BYSCORE and BYLEX in their names.
pub(crate) fn zrange(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let selection = Selection::parse(call)?;
    let set = db.read(selection.key, SortedSet, call.now)?;
    let ranks = selection.ranks(&set);
    call.budget.admit_run(ranks.len())?;
    let members = directed(set.ranked(ranks.clone()), selection.is_reversed);
    show(members, ranks.len(), selection.with_scores, reply);
    Ok(())
}

pub(crate) fn zrangestore(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let selection = Selection::parse(call)?;
    let set = db.read(selection.key, SortedSet, call.now)?;
    let ranks = selection.ranks(&set);
    call.budget.admit_run(ranks.len())?;
    let members = own(set.ranked(ranks).collect())?;
    store(db, &members, call, reply)
}

fn ranks(db: &Database, call: Call<'_>) -> Result<Range<usize>, CommandError> {
    let bounds = By::of(call).unwrap_or(By::Rank).bounds(call.args[1], call.args[2])?;
    Ok(bounds.ranks(&db.read(call.args[0], SortedSet, call.now)?))
}

/// ZCOUNT and ZLEXCOUNT.
pub(crate) fn zcount(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(ranks(db, call)?.len());
    Ok(())
}

/// ZREMRANGEBYRANK, ZREMRANGEBYSCORE and ZREMRANGEBYLEX.
pub(crate) fn zremrange(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let ranks = ranks(db, call)?;
    reply.count(ranks.len());
    if ranks.len() == db.read(call.args[0], SortedSet, call.now)?.len() {
        db.remove(call.args[0], call.now);
        return Ok(());
    }
    db.edit((call.args[0], SortedSet), call.now, |set| {
        set.remove_ranked(ranks);
        Ok(())
    })
}
