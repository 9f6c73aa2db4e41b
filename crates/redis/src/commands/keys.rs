//! Commands on keys and databases, whatever they hold.

use super::Call;
use super::words::{NO_SUCH_KEY, choice, database, database_numbered, integer, keyword};
use crate::budget::{check_copy, cost};
use crate::error::{CommandError, Outcome};
use crate::keyspace::{
    Class, DATABASES, DISCARDED_MEMBERS_MAX, Database, DbIndex, Entry, Keyspace, PIECE_BYTES,
};
use crate::number::parse_integer;
use crate::resp::Reply;

/// RANDOMKEY chooses among this many neighbours, which evens out the gaps between hashes.
const RANDOM_NEIGHBOURS: usize = 8;

/// Counting what a deletion frees takes another read of each key, which a few are not worth.
const UNCOUNTED_DELETIONS_MAX: usize = 8;

const SAME_OBJECT: CommandError =
    CommandError::new("ERR source and destination objects are the same");

pub(super) fn del(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    if call.args.len() > UNCOUNTED_DELETIONS_MAX && call.budget.is_allowance() {
        for entry in call.args.iter().filter_map(|key| db.get(key, call.now)) {
            let pieces =
                if entry.kind().is_none() { entry.weight() as usize / PIECE_BYTES } else { 0 };
            call.budget
                .pay_ahead(entry.entries().min(DISCARDED_MEMBERS_MAX) + pieces, cost::ELEMENT)?;
        }
    }
    reply.count(
        call.args.iter().filter(|key| db.remove_lost(key) || db.delete(key, call.now)).count(),
    );
    Ok(())
}

pub(super) fn exists(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.count(call.args.iter().filter(|key| db.get(key, call.now).is_some()).count());
    Ok(())
}

pub(super) fn type_of(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.status(db.get(call.args[0], call.now).map_or("none", Entry::type_name));
    Ok(())
}

pub(super) fn memory_usage(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    for option in call.args[1..].chunks(2) {
        match option {
            [name, count] if name.eq_ignore_ascii_case(b"SAMPLES") && integer(count)? >= 0 => {}
            _ => return Err(CommandError::SYNTAX),
        }
    }
    match db.get(call.args[0], call.now) {
        Some(entry) => reply.count(call.args[0].len() + entry.weight() as usize),
        None => reply.null(),
    }
    Ok(())
}

pub(super) fn dbsize(db: &Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.pay_ahead(db.held_keys(), 4 * cost::LOOKUP)?;
    reply.count(db.count(call.now));
    Ok(())
}

pub(super) fn randomkey(db: &Database, mut call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.pay_ahead(db.held_keys(), 4 * cost::LOOKUP)?;
    call.budget.walk(|| {
        let (mut passed, wanted) = (0, db.count(call.now).min(RANDOM_NEIGHBOURS));
        let keys = db.keys_around(call.random.next(), call.now).inspect(|_| passed += 1);
        let keys = keys.take_while(|_| call.budget.affords(cost::ELEMENT));
        let keys = Vec::from_iter(keys.flatten().take(wanted));
        reply.bulk_or_null(keys.get(call.random.below(wanted.max(1))).copied());
        Ok(passed)
    })
}

/// RENAME and RENAMENX.
pub(super) fn rename(db: &mut Database, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (from, to, replaces) = (call.args[0], call.args[1], call.name == "rename");
    db.get(from, call.now).ok_or(NO_SUCH_KEY)?;
    let is_done = from != to && (replaces || db.get(to, call.now).is_none());
    if is_done {
        db.rename(from, to, call.now);
        db.notify(Class::Generic, "rename_from", from);
        db.notify(Class::Generic, "rename_to", to);
    }
    if replaces {
        reply.ok()
    } else {
        reply.integer(is_done.into())
    }
    Ok(())
}

/// Returns whether it copied the call's first key.
fn copy_to(
    keyspace: &mut Keyspace,
    (db, key): (DbIndex, &[u8]),
    replaces: bool,
    call: Call<'_>,
) -> Result<bool, CommandError> {
    if (db, key) == (call.db, call.args[0]) {
        return Err(SAME_OBJECT);
    }
    keyspace.db(db).check_not_lost(key)?;
    let is_free = replaces || keyspace.db(db).get(key, call.now).is_none();
    let Some(entry) = keyspace.db(call.db).get(call.args[0], call.now).filter(|_| is_free) else {
        return Ok(false);
    };
    check_copy([entry.copy_bytes()])?;
    call.budget.gather_to_store(entry.entries(), entry.weight() as usize)?;
    call.budget.pay_ahead(entry.entries(), cost::CHANGE)?;
    call.budget.pay_ahead(entry.weight() as usize / cost::BYTES_PER_STEP, 2)?;
    let (contents, deadline) = (entry.copy(), entry.deadline());
    keyspace.db_mut(db).paste(key, &contents, deadline);
    keyspace.db_mut(db).notify(
        Class::Generic,
        if call.name == "move" { "move_to" } else { "copy_to" },
        key,
    );
    // The interpreter looks at the selected database only.
    keyspace.db_mut(call.db).written_bytes +=
        std::mem::take(&mut keyspace.db_mut(db).written_bytes);
    Ok(true)
}

pub(super) fn copy(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (mut db, mut replaces, mut options) = (call.db, false, call.args[2..].iter());
    while let Some(option) = options.next() {
        match &keyword(option)[..] {
            b"REPLACE" => replaces = true,
            b"DB" => db = database(options.next().ok_or(CommandError::SYNTAX)?)?,
            _ => return Err(CommandError::SYNTAX),
        }
    }
    reply.integer(copy_to(keyspace, (db, call.args[1]), replaces, call)?.into());
    Ok(())
}

pub(super) fn move_key(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let is_copied = copy_to(keyspace, (database(call.args[1])?, call.args[0]), false, call)?;
    if is_copied {
        keyspace.db_mut(call.db).remove(call.args[0], call.now);
        keyspace.db_mut(call.db).notify(Class::Generic, "move_from", call.args[0]);
    }
    reply.integer(is_copied.into());
    Ok(())
}

pub(super) fn swapdb(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let number = |word, refusal| {
        parse_integer(word)
            .filter(|&it| i32::try_from(it).is_ok())
            .ok_or(CommandError::new(refusal))
    };
    let first = number(call.args[0], "ERR invalid first DB index")?;
    let second = number(call.args[1], "ERR invalid second DB index")?;
    keyspace.swap(database_numbered(first)?, database_numbered(second)?);
    reply.ok();
    Ok(())
}

/// FLUSHDB and FLUSHALL.
pub(super) fn flush(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    match call.args {
        [] => {}
        [mode] => _ = choice(mode, ["SYNC", "ASYNC"])?,
        _ => return Err(CommandError::SYNTAX),
    }
    match call.name {
        "flushdb" => keyspace.clear(call.db),
        _ => (0..DATABASES as DbIndex).for_each(|db| keyspace.clear(db)),
    }
    keyspace.invalidate_all();
    reply.ok();
    Ok(())
}
