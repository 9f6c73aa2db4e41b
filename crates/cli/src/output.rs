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
