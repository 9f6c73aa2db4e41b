//! The users, as ACL shows them.

use super::Call;
use crate::User;
use crate::error::Outcome;
use crate::keyspace::Keyspace;
use crate::resp::Reply;

/// While there are no users, everybody is this one.
fn users(call: Call<'_>) -> Vec<User> {
    let anybody = User {
        name: "default".into(),
        password_hash: String::new(),
        is_read_only: false,
        prefixes: Vec::new(),
    };
    if call.users.is_empty() {
        vec![anybody]
    } else {
        call.users.iter().map(|(_, user)| user.clone()).collect()
    }
}

fn patterns(user: &User, sigil: char) -> String {
    let all = Vec::from_iter(user.prefixes.iter().map(|prefix| format!("{sigil}{prefix}*")));
    if all.is_empty() { format!("{sigil}*") } else { all.join(" ") }
}

fn commands(user: &User) -> &str {
    if user.is_read_only { "+@all -@write" } else { "+@all" }
}

fn flags(user: &User) -> &[&str] {
    if user.password_hash.is_empty() { &["on", "nopass"] } else { &["on"] }
}

pub(super) fn names(_: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    reply.bulks(&Vec::from_iter(users(call).into_iter().map(|user| user.name)));
    Ok(())
}

pub(super) fn list(_: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let line = |user: &User| {
        let (flags, [keys, channels]) =
            (flags(user).join(" "), ['~', '&'].map(|it| patterns(user, it)));
        format!("user {} {flags} {keys} {channels} {}", user.name, commands(user))
    };
    reply.bulks(&Vec::from_iter(users(call).iter().map(line)));
    Ok(())
}

pub(super) fn get(_: &Keyspace, call: Call<'_>, reply: &mut Reply) -> Outcome {
    let Some(user) = users(call).into_iter().find(|it| it.name.as_bytes() == call.args[0]) else {
        reply.null();
        return Ok(());
    };
    reply.map(6);
    reply.field("flags").set(flags(&user).len());
    flags(&user).iter().for_each(|flag| reply.bulk(flag));
    reply.field("passwords").array(0);
    reply.field("commands").bulk(commands(&user));
    reply.field("keys").bulk(patterns(&user, '~'));
    reply.field("channels").bulk(patterns(&user, '&'));
    reply.field("selectors").array(0);
    Ok(())
}
