//! SORT and SORT_RO.

use std::borrow::Cow;

use super::Call;
use super::popping::directed;
use super::words::{check_sizes, integer, keyword};
use crate::budget::{check_copy, cost, memory};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{Database, Kind};
use crate::number::parse_double_loosely;
use crate::resp::Reply;

type Found<'a> = Option<Cow<'a, [u8]>>;

/// The options of a SORT.
#[derive(Default)]
struct Sort<'a> {
    by: Option<&'a [u8]>,
    /// BY with no star in it.
    keeps_order: bool,
    gets: Vec<&'a [u8]>,
    limit: Option<(i64, i64)>,
    is_descending: bool,
    is_alphabetical: bool,
    store: Option<&'a [u8]>,
}

/// The value that `pattern` names once `element` stands for its star.
fn look_up<'a>(
    db: &'a Database,
    pattern: &[u8],
    element: &[u8],
    call: Call<'_>,
) -> Result<Found<'a>, CommandError> {
    call.budget.spend(element.len() / 4)?;
    if pattern == b"#" {
        return Ok(Some(element.to_vec().into()));
    }
    let Some(star) = pattern.iter().position(|&byte| byte == b'*') else { return Ok(None) };
    let after = &pattern[star + 1..];
    let arrow = after.windows(2).position(|it| it == b"->").filter(|at| at + 2 < after.len());
    let key = [&pattern[..star], element, &after[..arrow.unwrap_or(after.len())]].concat();
    db.check_not_lost(&key)?;
    let found: Found<'a> = match arrow {
        Some(at) => {
            let hash = db.read(&key, Kind::Hash, call.now).ok();
            hash.and_then(|hash| Some(hash.field(&after[at + 2..])?.to_vec().into()))
        }
        None => {
            let value = db.string(&key, call.now).ok().flatten();
            call.budget.pay_ahead(value.map_or(0, |it| it.len()) / cost::BYTES_PER_STEP, 1)?;
            value.map(|value| value.whole())
        }
    };
    // All of it is held until the reply is made.
    call.budget.spend(pattern.len() + found.as_ref().map_or(0, |it| it.len()) / 4)?;
    Ok(found)
}

impl<'a> Sort<'a> {
    fn parse(call: Call<'a>) -> Result<Self, CommandError> {
        let (mut sort, mut words) = (Self::default(), call.args[1..].iter().copied());
        while let Some(option) = words.next() {
            let mut next = || words.next().ok_or(CommandError::SYNTAX);
            match &keyword(option)[..] {
                name @ (b"ASC" | b"DESC") => sort.is_descending = name == b"DESC",
                b"ALPHA" => sort.is_alphabetical = true,
                b"STORE" if call.name == "sort" => sort.store = Some(next()?),
                b"GET" => sort.gets.push(next()?),
                b"BY" => sort.keeps_order |= !sort.by.insert(next()?).contains(&b'*'),
                b"LIMIT" => {
                    let (first, count) = (next()?, next()?);
                    sort.limit = Some((integer(first)?, integer(count)?));
                }
                _ => return Err(CommandError::SYNTAX),
            }
        }
        Ok(sort)
    }

    fn run<'d>(&self, db: &'d Database, call: Call<'_>) -> Result<Vec<Found<'d>>, CommandError> {
        let kind = match db.get(call.args[0], call.now).map(|entry| entry.kind()) {
            Some(Some(kind @ (Kind::Set | Kind::SortedSet))) => kind,
            _ => Kind::List,
        };
        let source = db.read(call.args[0], kind, call.now)?;
        let all = 0..source.len();
        let lookups = 1 + self.gets.len() + usize::from(self.by.is_some());
        call.budget.pay_ahead(all.len().saturating_mul(lookups), cost::LOOKUP)?;
        call.budget.pay_ahead(source.bytes() / cost::BYTES_PER_STEP, 4)?;
        call.budget.walk(|| Ok(all.len()))?;
        call.budget.gather(all.len(), memory::INDEXED + lookups * memory::LISTED)?;
        let is_reversed = self.keeps_order && self.is_descending;
        let mut elements: Vec<_> = match kind {
            Kind::List => directed(source.elements(all), is_reversed).collect(),
            Kind::SortedSet => directed(source.ranked(all), is_reversed).map(|it| it.0).collect(),
            _ => source.names().collect(),
        };
        if !self.keeps_order {
            elements = self.order(db, elements, call)?;
        } else if kind == Kind::Set {
            elements.sort_unstable();
            if is_reversed {
                elements.reverse();
            }
        }

        let (first, count) = self.limit.unwrap_or((0, -1));
        let elements = elements.into_iter().skip(first.max(0) as usize).take(count as usize);
        let gets = if self.gets.is_empty() { &[&b"#"[..]] } else { &self.gets[..] };
        call.budget.spend_on_keys(elements.len().saturating_mul(gets.len() - 1))?;
        elements.flat_map(|it| gets.iter().map(move |get| look_up(db, get, it, call))).collect()
    }

    fn order<'e>(
        &self,
        db: &Database,
        elements: Vec<&'e [u8]>,
        call: Call<'_>,
    ) -> Result<Vec<&'e [u8]>, CommandError> {
        let mut keyed = Vec::with_capacity(elements.len());
        for element in elements {
            let weight =
                self.by.map_or(Ok(Some(element.into())), |by| look_up(db, by, element, call))?;
            keyed.push(match self.is_alphabetical {
                true => (0.0, weight, element),
                false => {
                    let refusal = "ERR One or more scores can't be converted into double";
                    let score = weight.map_or(Some(0.0), |text| parse_double_loosely(&text, true));
                    (score.ok_or(CommandError::new(refusal))? + 0.0, Some(element.into()), element)
                }
            });
        }
        keyed.sort_by(|a, b| {
            let order = a.0.total_cmp(&b.0).then_with(|| a.1.cmp(&b.1));
            if self.is_descending { order.reverse() } else { order }
        });
        Ok(keyed.into_iter().map(|(.., element)| element).collect())
    }
}

pub(super) fn sort_ro(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let found = Sort::parse(call)?.run(db, call)?;
    reply.array(found.len());
    found.iter().for_each(|value| reply.bulk_or_null(value.as_deref()));
    Ok(())
}

pub(super) fn sort(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let sort = Sort::parse(call)?;
    let Some(key) = sort.store else { return sort_ro(db, call, reply) };
    let found = sort.run(db, call)?;
    call.budget.gather_to_store(found.len(), found.iter().flatten().map(|it| it.len()).sum())?;
    let found = Vec::from_iter(found.into_iter().map(|it| it.unwrap_or_default().into_owned()));
    check_sizes(found.iter().map(Vec::len))?;
    check_copy(found.iter().map(Vec::len))?;
    call.budget.pay_ahead(found.len(), cost::CHANGE)?;
    db.replace((key, Kind::List), &["sortstore"], |list| {
        found.iter().enumerate().for_each(|(at, element)| list.splice(at..at, Some(element)));
    });
    reply.count(found.len());
    Ok(())
}
