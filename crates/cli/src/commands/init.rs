use std::path::Path;

use super::say;
use crate::arguments::Init;

pub(crate) fn run(init: &Init) -> anyhow::Result<()> {
    hedgerow::init(&init.dir, &init.members, init.engine)?;
    explain_start(init);
    Ok(())
}

pub(super) fn is_empty(dir: &Path) -> bool {
    std::fs::read_dir(dir).map_or(true, |mut files| files.next().is_none())
}

pub(super) fn explain_start(Init { dir, members, .. }: &Init) {
    say!(
        "Wrote a new cluster to {}. Copy each member's directory to its machine, and run:",
        dir.display()
    );
    for (member, port) in members.iter().zip(6379..) {
        say!("  hedgerow serve {} --redis {port}", dir.join(member.name()).display());
    }
    say!("The cluster starts once all of its members have met.");
}
