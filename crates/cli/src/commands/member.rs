use std::path::Path;

use anyhow::Context;
use hedgerow::{Administrator, Member, PublicKey};

use crate::arguments::MemberCommand;
use crate::output::say;

pub(crate) async fn run(command: MemberCommand) -> anyhow::Result<()> {
    match command {
        MemberCommand::Add { dir, member, key } => {
            let given = key.as_ref().map(PublicKey::read).transpose()?;
            let member = given.into_iter().fold(member, Member::with_key);
            Administrator::open(&dir)?.add(&member).await?;
            say!("Added {}.", member.name());
            explain_start(&dir, member.name(), key.is_some());
        }
        MemberCommand::Remove { dir, name } => {
            Administrator::open(&dir)?.remove(&name).await?;
            say!("Removed {name}. It stops by itself, and its directory can then be deleted.");
        }
        MemberCommand::Replace { dir, name, key } => {
            let given = key.as_ref().map(PublicKey::read).transpose()?;
            let aside = Administrator::open(&dir)?.replace_with_key(&name, given.as_ref()).await?;
            say!("Replaced {name}, whose old keys are now refused.");
            aside.inspect(|aside| say!("Its old data is in {}.", aside.display()));
            explain_start(&dir, &name, key.is_some());
        }
    }
    Ok(())
}

fn explain_start(dir: &Path, name: &str, has_own_key: bool) {
    let home = dir.join(name);
    let with_key = if has_own_key { ", put its key there as member.key" } else { "" };
    say!("Copy {} to its machine{with_key}, and run:\n  hedgerow serve {0}", home.display());
    say!("It gets its vote by itself, once it has caught up.");
}

pub(crate) async fn renew(dir: &Path) -> anyhow::Result<()> {
    let names = hedgerow::renew(dir)?;
    say!("Renewed the administrator's keys, and these members': {}", names.join(", "));
    for member in
        hedgerow::members(dir)?.iter().filter(|it| !names.iter().any(|name| name == it.name()))
    {
        say!("Left out {}, whose directory is not here.", member.name());
    }
    say!("Copy each member.crt and member.key to its machine. No restart is needed.");
    let behind = Administrator::open(dir)?.revoke_old_keys().await;
    let behind =
        behind.context("nothing is revoked yet, so run this again once there is a quorum")?;
    say!(
        "The administrator's old key is now refused, and so is each member's once it has its new one."
    );
    if !behind.is_empty() {
        say!("These refuse it only once they have caught up: {}", behind.join(", "));
    }
    Ok(())
}
