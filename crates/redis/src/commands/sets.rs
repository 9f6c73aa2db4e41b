//! Set commands.

use super::Call;
use super::words::{at_least, check_elements, count, signed_count, upcoming};
use crate::budget::{BYTES_PER_KEY, check_copy, cost, memory};
use crate::error::{CommandError, Outcome};
use crate::keyspace::Kind::Set;
use crate::keyspace::{Database, PairList, View};
use crate::resp::Reply;

pub(super) fn sadd(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    check_elements(&call.args[1..])?;
    db.edit((call.args[0], Set), &[call.name], call.now, |set| {
        let (members, mut added) = (&call.args[1..], 0);
        for (at, member) in members.iter().enumerate() {
            upcoming(members, at).inspect(|next| set.prefetch(next.iter().copied()));
            added += usize::from(set.add(member, &[]));
        }
        reply.count(added);
        Ok(())
    })
}

pub(super) fn srem(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    db.edit((call.args[0], Set), &[call.name], call.now, |set| {
        reply.count(call.args[1..].iter().filter(|member| set.remove(member)).count());
        Ok(())
    })
}

pub(super) fn smove(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (from, to, member) = (call.args[0], call.args[1], call.args[2]);
    let source = db.read(from, Set, call.now)?;
    if !source.is_empty() {
        db.read(to, Set, call.now)?;
    }
    let is_there = source.get(member).is_some();
    if is_there && from != to {
        db.edit((from, Set), &["srem"], call.now, |set| Ok(set.remove(member)))?;
        db.edit((to, Set), &["sadd"], call.now, |set| Ok(set.add(member, &[])))?;
    }
    reply.integer(is_there.into());
    Ok(())
}

pub(super) fn scard(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(db.read(call.args[0], Set, call.now)?.len());
    Ok(())
}

/// SISMEMBER and SMISMEMBER.
pub(super) fn sismember(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let set = db.read(call.args[0], Set, call.now)?;
    if call.name == "smismember" {
        reply.array(call.args.len() - 1);
    }
    call.args[1..].iter().for_each(|member| reply.integer(set.get(member).is_some().into()));
    Ok(())
}

pub(super) fn smembers(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let set = db.read(call.args[0], Set, call.now)?;
    call.budget.admit_run(set.len())?;
    reply.set(set.len());
    set.names().for_each(|member| reply.bulk(member));
    Ok(())
}

fn optional<T>(
    call: Call<'_>,
    parse: fn(&[u8]) -> Result<T, CommandError>,
) -> Result<Option<T>, CommandError> {
    match call.args {
        [_] => Ok(None),
        [_, word] => parse(word).map(Some),
        _ => Err(CommandError::SYNTAX),
    }
}

pub(super) fn spop(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let count = optional(call, count)?;
    db.edit((call.args[0], Set), &[call.name], call.now, |set| {
        let draw_cost = 2 * cost::CHANGE + set.draw_reads() * cost::LOOKUP;
        call.budget.pay_ahead(count.unwrap_or(1).min(set.len()), draw_cost)?;
        let mut random = call.random;
        match count {
            Some(count) => reply.set(count.min(set.len())),
            None if set.is_empty() => reply.null(),
            None => {}
        }
        for _ in 0..count.unwrap_or(1).min(set.len()) {
            let member = set.draw(&mut random).unwrap_or_default().to_vec();
            set.remove(&member);
            reply.bulk(member);
        }
        Ok(())
    })
}

pub(super) fn srandmember(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let count = optional(call, signed_count)?;
    let set = db.read(call.args[0], Set, call.now)?;
    let members = call.pick_members(&set, count.unwrap_or(1))?;
    match count {
        Some(_) => reply.array(members.len()),
        None if set.is_empty() => reply.null(),
        None => {}
    }
    members.into_iter().for_each(|name| reply.bulk(name));
    Ok(())
}

/// How several sets are combined.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Operation {
    Union,
    Intersection,
    Difference,
}

impl Operation {
    /// By the second letter of a command's name.
    pub(super) fn of(call: Call<'_>) -> Self {
        match call.name.as_bytes()[1] {
            b'u' => Self::Union,
            b'i' => Self::Intersection,
            _ => Self::Difference,
        }
    }

    /// The most members that it can look at.
    fn lookups(self, sets: &[View<'_>]) -> usize {
        let sizes = sets.iter().map(|set| set.len() + set.bytes() / BYTES_PER_KEY);
        match self {
            Self::Union => sizes.sum(),
            Self::Intersection => sizes.min().unwrap_or(0) * sets.len(),
            Self::Difference => sizes.take(1).sum::<usize>() * sets.len(),
        }
    }

    /// The most members that the result can have.
    fn size_max(self, sets: &[View<'_>]) -> usize {
        let mut sizes = sets.iter().map(|set| set.len());
        match self {
            Self::Union => sizes.sum(),
            Self::Intersection => sizes.min().unwrap_or(0),
            Self::Difference => sizes.next().unwrap_or(0),
        }
    }

    /// The members of the result, each once, up to `limit`. The sets may be sorted ones.
    pub(super) fn apply<'a>(
        self,
        sets: &'a [View<'_>],
        limit: usize,
        call: Call<'_>,
    ) -> Result<Vec<&'a [u8]>, CommandError> {
        let all = |set: &'a View<'_>| set.names();
        call.budget.spend(0)?;
        call.budget.pay_ahead(self.lookups(sets), cost::LOOKUP)?;
        let bytes = if self == Self::Union { memory::INDEXED } else { memory::LISTED };
        call.budget.gather(self.size_max(sets).min(limit), bytes)?;
        let mut looked_at = 0;
        let mut has = |set: &View<'_>, name: &[u8]| {
            looked_at += 1 + name.len() / BYTES_PER_KEY;
            set.get(name).is_some()
        };
        let members: Vec<_> = match (self, sets.iter().min_by_key(|set| set.len())) {
            (Self::Intersection, Some(smallest)) => {
                let is_in_all = |name: &&'a [u8]| sets.iter().all(|set| has(set, name));
                all(smallest).filter(is_in_all).take(limit).collect()
            }
            (Self::Difference, _) => {
                all(&sets[0]).filter(|name| !sets[1..].iter().any(|set| has(set, name))).collect()
            }
            _ => {
                let mut seen = foldhash::HashSet::default();
                seen.reserve(sets.iter().map(View::len).max().unwrap_or(0));
                let names = sets
                    .iter()
                    .flat_map(all)
                    .inspect(|it| looked_at += 1 + it.len() / BYTES_PER_KEY);
                names.filter(|&name| seen.insert(name)).collect()
            }
        };
        call.budget.walk(|| Ok(looked_at + members.len())).map(|()| members)
    }
}

/// A key that is named again is read again, so a long list of one large key is charged for first.
pub(super) fn check_inputs(sets: &[View<'_>], call: Call<'_>) -> Outcome {
    const FREE_INPUTS: usize = 16;
    let size = |set: &View<'_>| set.len() + set.bytes() / BYTES_PER_KEY;
    let further = sets.len().saturating_sub(FREE_INPUTS);
    let work = match Operation::of(call) {
        Operation::Union => sets.iter().skip(FREE_INPUTS).map(size).sum(),
        Operation::Intersection => sets.iter().min_by_key(|it| it.len()).map_or(0, size) * further,
        Operation::Difference => size(&sets[0]) * further,
    };
    call.budget.spend_on_keys(work)
}

fn sets<'a>(
    db: &'a Database,
    keys: &[&[u8]],
    call: Call<'_>,
) -> Result<Vec<View<'a>>, CommandError> {
    let sets = keys.iter().map(|key| db.read(key, Set, call.now)).collect::<Result<Vec<_>, _>>()?;
    check_inputs(&sets, call).map(|()| sets)
}

/// SUNION, SINTER and SDIFF.
pub(super) fn combine(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let sets = sets(db, call.args, call)?;
    let members = Operation::of(call).apply(&sets, usize::MAX, call)?;
    reply.set(members.len());
    members.into_iter().for_each(|member| reply.bulk(member));
    Ok(())
}

/// Their forms with STORE.
pub(super) fn store(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let sets = sets(db, &call.args[1..], call)?;
    let members = Operation::of(call).apply(&sets, usize::MAX, call)?;
    let bytes = members.iter().map(|member| member.len()).sum();
    check_copy([bytes])?;
    call.budget.gather_to_store(members.len(), bytes)?;
    call.budget.pay_ahead(members.len(), cost::CHANGE)?;
    reply.count(members.len());
    let members = PairList::from_iter(members.into_iter().map(|name| (name, &[][..])));
    db.replace((call.args[0], Set), &[call.name], |set| set.fill(&members));
    Ok(())
}

pub(super) fn limit(word: &[u8]) -> Result<usize, CommandError> {
    at_least(0, word, "ERR LIMIT can't be negative").map(|it| if it == 0 { usize::MAX } else { it })
}

pub(super) fn sintercard(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let keys = at_least(1, call.args[0], "ERR numkeys should be greater than 0")?;
    let too_many = CommandError::TOO_MANY_KEYS;
    let (keys, options) = call.args[1..].split_at_checked(keys).ok_or(too_many)?;
    let mut most = usize::MAX;
    for option in options.chunks(2) {
        most = match option {
            [name, word] if name.eq_ignore_ascii_case(b"LIMIT") => limit(word)?,
            _ => return Err(CommandError::SYNTAX),
        };
    }
    reply.count(Operation::Intersection.apply(&sets(db, keys, call)?, most, call)?.len());
    Ok(())
}
