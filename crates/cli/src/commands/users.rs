//! Users and the quota.

use std::io::{BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hedgerow::Administrator;
use hedgerow_database::{AdminCommand, Overview, QuotaSetting, User};
use hedgerow_net::hash_password;

use crate::arguments::{Limit, UserCommand};
use crate::output::say;

const PASSWORD_BYTES_MAX: usize = 4096;

pub(super) async fn ask(
    administrator: &Administrator,
    command: AdminCommand,
) -> anyhow::Result<Overview> {
    let reply = match command.is_query() {
        true => administrator.query(command.encode()).await?,
        false => administrator.propose(command.encode()).await?,
    };
    Overview::decode(&reply).map_err(|refusal| anyhow!(refusal))
}

/// Never from an argument, which every user of the machine can see.
fn read_password() -> anyhow::Result<String> {
    let mut line = String::new();
    if std::io::stdin().is_terminal() {
        line = rpassword::prompt_password("Password: ")?;
    } else {
        let mut input = std::io::stdin().lock().take(2 * PASSWORD_BYTES_MAX as u64);
        input.read_line(&mut line).context("cannot read the password")?;
    }
    let password = line.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    ensure!(
        (1..=PASSWORD_BYTES_MAX).contains(&password.len()),
        "give a password of 1 to {PASSWORD_BYTES_MAX} bytes on standard input"
    );
    Ok(password.to_owned())
}

pub(crate) async fn user(command: UserCommand) -> anyhow::Result<()> {
    match command {
        UserCommand::Add { dir, name, read_only, prefixes, replace } => {
            let administrator = Administrator::open(dir)?;
            let exists = !ask(&administrator, AdminCommand::Show(Some(name.clone())))
                .await?
                .users
                .is_empty();
            ensure!(
                replace || !exists,
                "user {name} exists; to change it, give --replace and all its rights"
            );
            let password_hash = hash_password(read_password()?.as_bytes());
            let user = User { name, password_hash, is_read_only: read_only, prefixes };
            ask(&administrator, AdminCommand::SetUser(user.clone())).await?;
            say!("User {}. Every client must now log in.", describe(&user));
        }
        UserCommand::Remove { dir, name } => {
            let overview =
                ask(&Administrator::open(dir)?, AdminCommand::RemoveUser(name.clone())).await?;
            say!("Removed user {name}.");
            if !overview.has_users {
                say!("None is left, so a port without --require-auth needs no login.");
            }
        }
        UserCommand::List { dir } => {
            for (_, user) in &ask(&Administrator::open(dir)?, AdminCommand::Show(None)).await?.users
            {
                say!("{}", describe(user));
            }
        }
    }
    Ok(())
}

fn describe(User { name, is_read_only, prefixes, .. }: &User) -> String {
    let rights = if *is_read_only { "reads" } else { "reads and writes" };
    match prefixes.is_empty() {
        true => format!("{name} {rights} all keys"),
        false => format!("{name} {rights} keys that start with one of {prefixes:?}"),
    }
}

pub(crate) async fn quota(dir: &Path, limit: Option<Limit>) -> anyhow::Result<()> {
    let command = match limit {
        None => AdminCommand::Show(None),
        Some(Limit(QuotaSetting::Auto)) => AdminCommand::SetAutoQuota,
        Some(Limit(QuotaSetting::Fixed(bytes))) => AdminCommand::SetQuota(Some(bytes)),
        Some(Limit(QuotaSetting::Lifted)) => AdminCommand::SetQuota(None),
    };
    let overview = ask(&Administrator::open(dir)?, command).await?;
    match (ByteSize(overview.used_bytes), overview.quota.map(ByteSize)) {
        (used, Some(quota)) => say!("The data takes {used} of a quota of {quota}."),
        (used, None) => say!("The data takes {used}, and has no quota."),
    }
    match (overview.quota_setting, overview.quota) {
        (QuotaSetting::Auto, Some(_)) => {
            say!("The quota follows the size of the smallest voter's disk.")
        }
        (QuotaSetting::Auto, None) => say!(
            "It gets one once the disks' sizes are known, and it fits into a third of the smallest."
        ),
        _ => {}
    }
    Ok(())
}
