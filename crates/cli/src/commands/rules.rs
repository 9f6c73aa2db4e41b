//! Users and the quota.

use std::io::{BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hedgerow::Administrator;
use hedgerow_net::hash_password;
use hedgerow_redis::{Order, Receipt, User};

use crate::arguments::{Limit, UserCommand};
use crate::output::say;

const PASSWORD_BYTES_MAX: usize = 4096;

async fn give(administrator: &Administrator, order: Order) -> anyhow::Result<Receipt> {
    let reply = match order {
        Order::Show(_) => administrator.query(order.encode()).await?,
        _ => administrator.propose(order.encode()).await?,
    };
    Receipt::decode(&reply).map_err(|refusal| anyhow!(refusal))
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
            let exists =
                give(&administrator, Order::Show(Some(name.clone()))).await?.rules.users().count()
                    > 0;
            ensure!(
                replace || !exists,
                "user {name} exists; to change it, give --replace and all its rights"
            );
            let password_hash = hash_password(read_password()?.as_bytes());
            let user = User { name, password_hash, is_read_only: read_only, prefixes };
            give(&administrator, Order::SetUser(user.clone())).await?;
            say!("User {}. Every client must now log in.", describe(&user));
        }
        UserCommand::Remove { dir, name } => {
            let receipt = give(&Administrator::open(dir)?, Order::RemoveUser(name.clone())).await?;
            say!("Removed user {name}.");
            if !receipt.has_users {
                say!("None is left, so a port without --require-auth needs no login.");
            }
        }
        UserCommand::List { dir } => {
            for user in give(&Administrator::open(dir)?, Order::Show(None)).await?.rules.users() {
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
    let order = limit.map_or(Order::Show(None), |Limit(bytes)| Order::SetQuota(bytes));
    let rules = give(&Administrator::open(dir)?, order).await?.rules;
    match (ByteSize(rules.used_bytes), rules.quota.map(ByteSize)) {
        (used, Some(quota)) => say!("The data takes {used} of a quota of {quota}."),
        (used, None) => say!("The data takes {used}, and has no quota."),
    }
    Ok(())
}
