use std::path::Path;

use hedgerow::Administrator;

use super::say;
use crate::arguments::MemberCommand;

pub(crate) async fn run(command: MemberCommand) -> anyhow::Result<()> {
    match command {
        MemberCommand::Add { dir, member } => {
            Administrator::open(&dir)?.add(&member).await?;
            say!("Added {}.", member.name());
            explain_start(&dir, member.name());
        }
        MemberCommand::Remove { dir, name } => {
            Administrator::open(&dir)?.remove(&name).await?;
            say!("Removed {name}. It stops by itself, and its directory can then be deleted.");
        }
        MemberCommand::Replace { dir, name } => {
            let aside = Administrator::open(&dir)?.replace(&name).await?;
            say!("Replaced {name}, whose old keys are now refused.");
            aside.inspect(|aside| say!("Its old data is in {}.", aside.display()));
            explain_start(&dir, &name);
        }
    }
    Ok(())
}

fn explain_start(dir: &Path, name: &str) {
    let home = dir.join(name);
    say!("Copy {} to its machine, and run:\n  hedgerow serve {0}", home.display());
    say!("It gets its vote by itself, once it has caught up.");
}

pub(crate) fn renew(dir: &Path) -> anyhow::Result<()> {
    let names = hedgerow::renew(dir)?;
    say!("Renewed the administrator's keys, and these members': {}", names.join(", "));
    for member in
        hedgerow::members(dir)?.iter().filter(|it| !names.iter().any(|name| name == it.name()))
    {
        say!("Left out {}, whose directory is not here.", member.name());
    }
    say!("Copy each member.crt and member.key to its machine. No restart is needed.");
    say!("The old keys stay valid; `hedgerow member replace` revokes a member's.");
    Ok(())
}
