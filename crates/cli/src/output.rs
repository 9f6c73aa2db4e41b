//! What the commands show.

use std::io::{ErrorKind, Write};
use std::sync::OnceLock;
use std::{fmt, io};

use anyhow::bail;
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

static FIRST_FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Takes how far some work has come and how far it goes, and shows that on a terminal.
pub(crate) fn progress_bar(doing: &'static str) -> impl FnMut(u64, u64) {
    let style = ProgressStyle::with_template("{msg} {wide_bar} {percent}% {elapsed}");
    let bar = ProgressBar::new(1).with_style(style.expect("the template is valid"));
    let bar = bar.with_message(doing).with_finish(ProgressFinish::AndClear);
    move |done, total| {
        bar.set_length(total);
        bar.set_position(done);
    }
}

/// Prints a line. Unlike `println!` it does not panic, so a command finishes its work first.
macro_rules! say {
    ($($argument:tt)*) => {
        $crate::output::print_line(format_args!($($argument)*))
    };
}
pub(crate) use say;

pub(crate) fn print_line(line: fmt::Arguments) {
    // A reader that has gone, such as `head`, has what it wanted.
    if let Err(error) = writeln!(io::stdout(), "{line}")
        && error.kind() != ErrorKind::BrokenPipe
    {
        FIRST_FAILURE.get_or_init(|| error);
    }
}

pub(crate) fn ensure_nothing_was_lost() -> anyhow::Result<()> {
    match FIRST_FAILURE.get() {
        Some(error) => bail!("cannot write to standard output: {error}"),
        None => Ok(()),
    }
}

/// An error and its causes, as one line. The library's errors name their own causes.
pub(crate) fn describe(error: &anyhow::Error) -> String {
    let shown = error
        .chain()
        .position(|cause| cause.is::<hedgerow::Error>())
        .map_or(usize::MAX, |at| at + 1);
    Vec::from_iter(error.chain().take(shown).map(ToString::to_string)).join(": ")
}

/// Prints a table whose columns are as wide as their cells need.
pub(crate) fn print_columns<const COLUMNS: usize>(
    header: [&str; COLUMNS],
    rows: impl Iterator<Item = [String; COLUMNS]>,
) {
    let rows = Vec::from_iter([header.map(String::from)].into_iter().chain(rows));
    let width = |column: usize| rows.iter().map(|row| row[column].len()).max().unwrap_or(0);
    for row in &rows {
        let cells = row.iter().enumerate().map(|(at, cell)| format!("{cell:0$}  ", width(at)));
        say!("{}", cells.collect::<String>().trim_end());
    }
}
