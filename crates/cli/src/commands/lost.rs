//! The keys that were damaged on every member.

use std::path::Path;

use hedgerow::Administrator;
use hedgerow_database::AdminCommand;

use super::users::ask;
use crate::output::say;

pub(crate) async fn run(dir: &Path, deletes: bool) -> anyhow::Result<()> {
    let administrator = Administrator::open(dir)?;
    let overview = ask(&administrator, AdminCommand::ShowLost).await?;
    overview.lost.iter().for_each(|line| say!("{line}"));
    let unshown = overview.lost_keys - overview.lost.len() as u64;
    if unshown > 0 {
        say!("and {unshown} more");
    }
    if overview.lost_keys == 0 {
        say!("No key is lost.");
    } else if deletes {
        while ask(&administrator, AdminCommand::DeleteLost).await?.lost_keys > 0 {}
        say!("They have been deleted, and their names can be used again.");
    }
    Ok(())
}
