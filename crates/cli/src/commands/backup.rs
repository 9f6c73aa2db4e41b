use std::path::Path;
use std::time::UNIX_EPOCH;

use hedgerow::{Administrator, Backup};

use super::init;
use crate::arguments::Init;
use crate::output::{progress_bar, say};
use crate::signal::unless_stopped;

pub(crate) async fn backup(dir: &Path, file: &Path) -> anyhow::Result<()> {
    let Backup { member, applied, .. } =
        unless_stopped(Administrator::open(dir)?.backup(file, progress_bar("Copying"))).await?;
    say!("Wrote {}, from member {member} at {applied} decisions.", file.display());
    Ok(())
}

pub(crate) fn restore(file: &Path, new: &Init) -> anyhow::Result<()> {
    let (members, protocol) = init::plan(new)?;
    hedgerow::restore(file, &new.dir, &members, protocol, progress_bar("Restoring"))?;
    init::explain_start(new);
    Ok(())
}

pub(crate) async fn rebuild(dir: &Path, new: &Init) -> anyhow::Result<()> {
    hedgerow_settings::files::check_vacant(&new.dir)?;
    init::plan(new)?;
    let file = dir.join(format!("salvaged-{}.backup", UNIX_EPOCH.elapsed()?.as_secs()));
    let Backup { member, applied, .. } =
        unless_stopped(Administrator::open(dir)?.salvage(&file, progress_bar("Copying"))).await?;
    say!("Saved the state of member {member} at {applied} decisions in {}.", file.display());
    say!("Any write that had not reached it is lost. Stop the old members for good.");
    restore(&file, new)
}
