use super::say;
use crate::arguments::Init;

pub(crate) fn run(Init { dir, members, engine }: &Init) -> anyhow::Result<()> {
    hedgerow::init(dir, members, *engine)?;
    say!(
        "Wrote a new cluster to {}. Copy each member's directory to its machine, and run:",
        dir.display()
    );
    for (member, port) in members.iter().zip(6379..) {
        say!("  hedgerow serve {} --redis {port}", dir.join(member.name()).display());
    }
    say!("The cluster starts once all of its members have met.");
    Ok(())
}
