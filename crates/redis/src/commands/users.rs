//! The subcommands of ACL that read or change the users. Only an administrator is shown the hashes of passwords.

use std::sync::Arc;

use super::{Call, Command, find};
use crate::budget::cost;
use crate::error::{CommandError, Outcome};
use crate::keyspace::Keyspace;
use crate::permissions::Request;
use crate::resp::Reply;
use crate::users::{DEFAULT_USER, Selector, User, UserRules, Users};

const STEPS_PER_DESCRIBED_BYTE: usize = 4;

/// A change may copy the list of all users.
const CHANGE_STEPS: usize = 20_000;

/// While there are no users, everybody is the default one.
fn shown_users(keyspace: &Keyspace) -> Vec<&User> {
    let users = match keyspace.users().all() {
        [] => std::slice::from_ref(Users::anybody()),
        all => all,
    };
    let mut users = Vec::from_iter(users.iter().map(|user| &**user));
    users.sort_by_key(|user| &user.name);
    users
}

fn named<'a>(keyspace: &'a Keyspace, name: &[u8]) -> Option<&'a User> {
    shown_users(keyspace).into_iter().find(|user| user.name.as_bytes() == name)
}

pub(super) fn names(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.spend_on_keys(keyspace.users().all().len())?;
    reply.bulks(&Vec::from_iter(shown_users(keyspace).into_iter().map(|user| &user.name)));
    Ok(())
}

pub(super) fn list(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let users = shown_users(keyspace);
    reply.array(users.len());
    for user in users {
        let line = user.describe(call.user.is_administrator);
        call.budget.spend(line.len() * STEPS_PER_DESCRIBED_BYTE)?;
        reply.bulk(line);
    }
    Ok(())
}

fn describe(selector: &Selector, reply: &mut Reply) {
    reply.field("commands").bulk(selector.commands.describe());
    reply.field("keys").bulk(selector.describe_keys());
    reply.field("channels").bulk(selector.describe_channels());
    reply.field("databases").bulk(selector.describe_databases().unwrap_or_default());
}

pub(super) fn get(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.spend_on_keys(keyspace.users().all().len())?;
    let Some(user) = named(keyspace, call.args[0]) else {
        reply.null();
        return Ok(());
    };
    let flags = user.flags();
    reply.map(7);
    reply.field("flags").set(flags.len());
    flags.iter().for_each(|flag| reply.bulk(flag));
    let digests = if call.user.is_administrator { &user.passwords.digests[..] } else { &[] };
    reply.field("passwords").bulks(digests);
    describe(&user.root, reply);
    reply.field("selectors").array(user.others.len());
    for selector in &user.others {
        reply.map(4);
        describe(selector, reply);
    }
    Ok(())
}

pub(super) fn dry_run(keyspace: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let (name, words) = (call.args[0], &call.args[1..]);
    call.budget.spend_on_keys(keyspace.users().all().len())?;
    let user = named(keyspace, name)
        .ok_or_else(|| CommandError::quoting("ERR User '", name, "' not found"))?;
    let is_known = |it: &&Command| {
        it.subcommands().is_empty() || words.get(1).is_none_or(|word| it.subcommand(word).is_some())
    };
    find(words[0])
        .filter(is_known)
        .ok_or_else(|| CommandError::quoting("ERR Command '", words[0], "' not found"))?;
    let command = Command::resolve_at(words, call.version)?;
    let request = Request { command, words, db: call.db, version: call.version };
    match user.denial_of(request, call.budget)? {
        Some(denial) => reply.bulk(denial.explain(user)),
        None => reply.ok(),
    }
    Ok(())
}

pub(super) fn set(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    // Each rule is compared with all that the user has.
    let old_bytes = keyspace.users().named(call.args[0]).map_or(0, |user| user.stored_bytes());
    call.budget.spend(
        CHANGE_STEPS + call.args.len() * (old_bytes / cost::BYTES_PER_STEP + call.args.len()),
    )?;
    let rules = UserRules::new(call.args[0], &call.args[1..]);
    rules
        .and_then(|rules| keyspace.users_mut().change(&[rules]))
        .map_err(|why| format!("ERR {why}"))?;
    reply.ok();
    Ok(())
}

pub(super) fn delete(keyspace: &mut Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    call.budget.spend(CHANGE_STEPS * call.args.len())?;
    if call.args.contains(&DEFAULT_USER.as_bytes()) {
        return Err(CommandError::new("ERR The 'default' user cannot be removed"));
    }
    let mut users = Users::clone(keyspace.users());
    let count = call.args.iter().filter(|name| users.remove(name)).count();
    if count > 0 && users.all().is_empty() {
        return Err(CommandError::new(
            "ERR the last user cannot be removed, since anybody could then connect",
        ));
    }
    keyspace.metadata.users = Arc::new(users);
    reply.count(count);
    Ok(())
}
