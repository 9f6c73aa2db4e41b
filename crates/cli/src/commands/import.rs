use anyhow::{Context, ensure};

use crate::arguments::Import;
use crate::import::{self, Report};
use crate::output::{progress_bar, say};

pub(crate) async fn run(arguments: Import) -> anyhow::Result<()> {
    let mut report = Report::default();
    let outcome = import::run(&arguments, &mut report, progress_bar("Importing")).await;
    if !report.has_begun {
        return outcome;
    }
    report.summary.iter().for_each(|line| say!("{line}"));
    report.missing.iter().for_each(|what| say!("Not copied: {what}"));
    outcome.context("the import stopped part way, and must be run again with --replace")?;
    ensure!(report.missing.is_empty(), "not everything was copied");
    Ok(())
}
