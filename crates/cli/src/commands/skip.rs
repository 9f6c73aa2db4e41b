//! Skipping a command on which every member panics.

use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::bail;
use hedgerow::{Administrator, Halt};

use super::status::{Answer, are_ready};
use crate::output::say;

/// How long the members get to start again.
const PATIENCE: Duration = Duration::from_secs(60);
const POLL_INTERVAL: Duration = Duration::from_millis(100);

fn halts(answers: &[Answer]) -> impl Iterator<Item = &Halt> {
    answers.iter().filter_map(|(_, answer)| answer.as_ref().ok()?.halt.as_ref())
}

pub(crate) async fn run(dir: &Path, position: u64, force: bool) -> anyhow::Result<()> {
    let before = hedgerow::survey(dir).await?;
    let administrator = Administrator::open(dir)?;
    match force {
        true => administrator.skip_by_force(position).await?,
        false => administrator.skip(position).await?,
    }
    say!("Every member has promised to leave out the command at position {position}.");
    let deadline = Instant::now() + PATIENCE;
    while Instant::now() < deadline {
        let answers = hedgerow::survey(dir).await?;
        if are_ready(&answers) {
            say!("All members are ready again.");
            return Ok(());
        }
        if let Some(next) =
            halts(&answers).find(|halt| halts(&before).all(|it| it.command != halt.command))
        {
            bail!(
                "the members have halted again, at another command of position {}",
                next.position
            );
        }
        tokio::time::sleep(POLL_INTERVAL).await;
    }
    bail!("not every member has started again yet; see `hedgerow status`")
}
