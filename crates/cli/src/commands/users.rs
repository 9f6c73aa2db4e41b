//! Users and the quota.

use std::io::{BufRead, IsTerminal, Read};
use std::path::Path;

use anyhow::{Context, anyhow, ensure};
use bytesize::ByteSize;
use hedgerow::Administrator;
use hedgerow_database::{
    AdminCommand, EvictionPolicy, Overview, QuotaSetting, SimpleUser, UserRules,
};
use hedgerow_net::hash_password;
use hedgerow_redis::read_acl_file;

use crate::arguments::{ClientTls, Limit, UserCommand};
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
            let user = SimpleUser { name, password_hash, is_read_only: read_only, prefixes };
            let overview = ask(&administrator, AdminCommand::SetUser(user.clone())).await?;
            say!("User {}. {}", describe(&user), who_must_log_in(&overview));
        }
        UserCommand::Set { dir, name, rules } => {
            set(&Administrator::open(dir)?, &name, &rules).await?
        }
        UserCommand::Load { dir, file, tls } => {
            load(&Administrator::open(dir)?, &file, tls).await?
        }
        UserCommand::Grant { dir, name } => {
            let command =
                AdminCommand::SetAdministrator { name: name.clone(), is_administrator: true };
            let overview = ask(&Administrator::open(dir)?, command).await?;
            say!(
                "User {name} may change the users, the quota and eviction. {}",
                who_must_log_in(&overview)
            );
        }
        UserCommand::Revoke { dir, name } => {
            let command =
                AdminCommand::SetAdministrator { name: name.clone(), is_administrator: false };
            ask(&Administrator::open(dir)?, command).await?;
            say!("User {name} may not change the users, the quota or eviction.");
        }
        UserCommand::Remove { dir, name } => {
            let overview =
                ask(&Administrator::open(dir)?, AdminCommand::RemoveUser(name.clone())).await?;
            say!("Removed user {name}.");
            if !overview.has_users {
                say!("None is left, so a port without --require-auth needs no login.");
            }
        }
        UserCommand::List { dir } => show(&Administrator::open(dir)?, None).await?,
    }
    Ok(())
}

fn who_must_log_in(overview: &Overview) -> &'static str {
    match overview.requires_login {
        true => "Every client must log in.",
        false => "A client that does not log in is the user default.",
    }
}

async fn show(administrator: &Administrator, name: Option<String>) -> anyhow::Result<()> {
    for user in ask(administrator, AdminCommand::Show(name)).await?.users {
        let rights = match user.as_simple() {
            Some(simple) => describe(&simple),
            None => format!(
                "{}, passwords: {}",
                String::from_utf8_lossy(&user.describe(false)),
                user.passwords.count()
            ),
        };
        say!("{rights}{}", if user.is_administrator { ", and administers" } else { "" });
    }
    Ok(())
}

async fn set(administrator: &Administrator, name: &str, rules: &[String]) -> anyhow::Result<()> {
    ensure!(
        !rules.iter().any(|rule| rule.starts_with(['>', '<'])),
        "every user of this machine can see a password among the arguments; give its SHA-256 after # or !, or load a file"
    );
    let exists = !ask(administrator, AdminCommand::Show(Some(name.into()))).await?.users.is_empty();
    ensure!(exists, "there is no user {name:?}; `hedgerow user add` and `load` make one");
    let rules =
        UserRules::new(name.as_bytes(), &Vec::from_iter(rules.iter().map(String::as_bytes)))
            .map_err(|why| anyhow!(why))?;
    ask(administrator, AdminCommand::ChangeUsers(vec![rules])).await?;
    show(administrator, Some(name.into())).await
}

async fn load(administrator: &Administrator, source: &Path, tls: ClientTls) -> anyhow::Result<()> {
    // A URL may hold a password, so no message quotes one.
    let (name, text) = match source.to_str().filter(|it| hedgerow_import::is_url(it)) {
        Some(url) => ("the server's ACL LIST".into(), hedgerow_import::users_of(url, &tls.into())?),
        None => (
            source.display().to_string(),
            std::fs::read(source).with_context(|| format!("cannot read {}", source.display()))?,
        ),
    };
    let users = read_acl_file(&text).map_err(|why| anyhow!("{name}, {why}"))?;
    ensure!(!users.is_empty(), "{name} has no users");
    let names =
        Vec::from_iter(users.iter().map(|it| String::from_utf8_lossy(it.name()))).join(", ");
    let overview = ask(administrator, AdminCommand::ChangeUsers(users)).await?;
    say!("Loaded {names}. {}", who_must_log_in(&overview));
    Ok(())
}

fn describe(SimpleUser { name, is_read_only, prefixes, .. }: &SimpleUser) -> String {
    let rights = if *is_read_only { "reads" } else { "reads and writes" };
    match prefixes.is_empty() {
        true => format!("{name} {rights} all keys"),
        false => format!("{name} {rights} keys that start with one of {prefixes:?}"),
    }
}

pub(crate) async fn quota(
    dir: &Path,
    limit: Option<Limit>,
    evict: Option<EvictionPolicy>,
) -> anyhow::Result<()> {
    let administrator = Administrator::open(dir)?;
    // No key may go under the old policy for the new quota, nor under the new policy for the old quota.
    if limit.is_some() && evict.is_some() {
        ask(&administrator, AdminCommand::SetEviction(EvictionPolicy::default())).await?;
    }
    let command = match limit {
        None => AdminCommand::Show(None),
        Some(Limit(QuotaSetting::Auto)) => AdminCommand::SetAutoQuota,
        Some(Limit(QuotaSetting::Fixed(bytes))) => AdminCommand::SetQuota(Some(bytes)),
        Some(Limit(QuotaSetting::Lifted)) => AdminCommand::SetQuota(None),
    };
    let mut overview = ask(&administrator, command).await?;
    if let Some(policy) = evict {
        overview = ask(&administrator, AdminCommand::SetEviction(policy)).await?;
    }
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
    if overview.eviction != EvictionPolicy::default() {
        say!("At the quota, Redis keys are evicted by {}.", overview.eviction.name());
    }
    Ok(())
}
