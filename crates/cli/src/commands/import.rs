use anyhow::{Context, ensure};
use hedgerow_import::Report;

use crate::arguments::Import;
use crate::output::{progress_bar, say};

pub(crate) fn run(arguments: Import) -> anyhow::Result<()> {
    let Import { source, into, replace, cacert, cert, key } = arguments;
    let import = hedgerow_import::Import { source, into, replace, cacert, cert, key };
    let mut report = Report::default();
    let outcome = hedgerow_import::run(&import, &mut report, &mut progress_bar("Importing"));
    if !report.has_begun {
        return outcome;
    }
    report.summary.iter().for_each(|line| say!("{line}"));
    report.missing.iter().for_each(|what| say!("Not copied: {what}"));
    outcome.context("the import stopped part way, and must be run again with --replace")?;
    ensure!(report.missing.is_empty(), "not everything was copied");
    Ok(())
}
