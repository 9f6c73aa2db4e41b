use anyhow::ensure;

use super::say;
use crate::arguments::Import;
use crate::import::{self, Report};
use crate::progress;

pub(crate) fn run(arguments: &Import) -> anyhow::Result<()> {
    let Report { copied, libraries, left } = import::run(arguments, progress::bar("Importing"))?;
    let kinds = String::from_iter(copied.iter().map(|(kind, keys)| format!("\n  {kind}: {keys}")));
    say!("Keys copied: {}{kinds}", copied.values().sum::<u64>());
    say!("Libraries of functions copied: {libraries}");
    left.iter().for_each(|what| say!("Not copied: {what}"));
    ensure!(left.is_empty(), "not everything was copied");
    Ok(())
}
