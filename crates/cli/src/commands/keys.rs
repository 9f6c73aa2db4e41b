//! The keys of a HotStuff cluster.

use std::path::Path;

use hedgerow::{Administrator, PublicKey};

use crate::arguments::ClientCommand;
use crate::output::say;

pub(crate) fn keygen(file: &Path) -> anyhow::Result<()> {
    let public = hedgerow::keygen(file)?;
    say!("Wrote {}. Keep it, and give {} to the administrator.", file.display(), public.display());
    Ok(())
}

pub(crate) async fn client(command: ClientCommand) -> anyhow::Result<()> {
    match command {
        ClientCommand::Add { dir, name, key } => {
            let key = key.map(PublicKey::read).transpose()?;
            let home = Administrator::open(dir)?.add_client(&name, key.as_ref()).await?;
            let with_key = if key.is_some() { ", put its key there as client.key" } else { "" };
            say!("Added client {name}. Copy {} to its machine{with_key}, and run:", home.display());
            say!("  hedgerow proxy {} --redis 6379", home.display());
        }
        ClientCommand::Remove { dir, name } => {
            Administrator::open(dir)?.remove_client(&name).await?;
            say!("Removed client {name}, whose commands are now refused.");
            if name.trim() == "default" {
                say!(
                    "`backup`, `user` and `quota` sign as that client, so add one of that name again."
                );
            }
        }
        ClientCommand::List { dir } => {
            Administrator::open(dir)?.clients().await?.iter().for_each(|name| say!("{name}"));
        }
    }
    Ok(())
}
