//! What the commands show.

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};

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

/// Prints a line, and unlike `println!` does not panic when the reader has gone.
macro_rules! say {
    ($($argument:tt)*) => {{
        use std::io::Write;
        let _ = writeln!(std::io::stdout(), $($argument)*);
    }};
}
pub(crate) use say;
